"""The Prefect flows, their executors and the command line."""

# Importing it disables telemetry, which must happen before Prefect or DVC is imported.
import changebridge  # noqa: F401

LOGGER_NAMES = ("changebridge", "cd_eval", "changebridge_flows")
