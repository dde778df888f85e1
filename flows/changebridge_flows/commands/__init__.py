"""The commands. Each calls one stage function, and imports it only when it runs, to keep `--help` fast."""
