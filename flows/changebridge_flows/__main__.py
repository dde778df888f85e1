"""`python -m changebridge_flows` runs the changebridge command."""

import sys

from changebridge_flows.cli import main

sys.exit(main())
