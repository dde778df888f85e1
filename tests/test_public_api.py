import subprocess
import sys
from importlib.resources import files

import pytest

import changebridge


@pytest.mark.parametrize("name", changebridge.__all__)
def test_exported_name_resolves(name):
    assert getattr(changebridge, name).__name__ == name
    assert name in dir(changebridge)


def test_unknown_name_raises_attribute_error():
    assert not hasattr(changebridge, "unknown")


def test_import_loads_no_third_party_module():
    program = "import sys; loaded = set(sys.modules); import changebridge; print(*set(sys.modules) - loaded)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert {name.partition(".")[0] for name in output.split()} - sys.stdlib_module_names == {"changebridge"}


def test_package_has_typing_marker():
    assert files("changebridge").joinpath("py.typed").is_file()
