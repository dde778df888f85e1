"""Starts flows from the command line."""

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from changebridge.utils.executors import Executor
from changebridge_flows.validation import validate_executor_options

if TYPE_CHECKING:
    from changebridge.settings import DetectorSettings

# Starting a process takes about as long as 15 training steps of the default detector on a CPU.
MIN_PROCESS_STEP_COUNT = 500


def prepare_prefect() -> None:
    """Configure Prefect for a run from the command line. Call it before Prefect is imported.

    Raises:
        InputError: If `PREFECT_API_URL` is set and that server does not respond.
    """
    os.environ.setdefault("PREFECT_SERVER_ALLOW_EPHEMERAL_MODE", "true")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
    # At any lower level, Prefect prints three tracebacks for each `InputError`.
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "CRITICAL")
    from changebridge_flows.serving import validate_configured_server

    validate_configured_server()


def select_local_executor(detector_settings: DetectorSettings | None = None) -> Executor | None:
    """Return an executor on local processes if they are faster than this process alone, or else `None`.

    Threads cannot keep a CUDA device busy. On a CPU, detectors train faster side by side than on all cores in turn.

    Args:
        detector_settings: The settings of the detectors, if the jobs train detectors rather than write shards.
    """
    from changebridge.utils.devices import resolve_device
    from changebridge.utils.processes import get_default_process_count, map_in_processes

    device_type = resolve_device().type
    is_long_training = detector_settings and (detector_settings.steps or math.inf) >= MIN_PROCESS_STEP_COUNT
    is_faster = device_type == "cuda" or (device_type == "cpu" and is_long_training)
    return map_in_processes if is_faster and get_default_process_count() > 1 else None


def run_stage(
    stage: Callable[..., Any],
    workers: int | None,
    scheduler: str | None,
    detector_settings: DetectorSettings | None = None,
) -> None:
    """Call `stage` on this machine, or as a flow on Dask if `workers` or `scheduler` is given.

    Args:
        stage: A stage function with every argument bound except `spread`.
        workers: Number of local Dask workers to start.
        scheduler: Address of a running Dask scheduler.
        detector_settings: The argument of `select_local_executor`.
    """
    validate_executor_options(workers, scheduler)
    if not (workers or scheduler):
        stage(spread=select_local_executor(detector_settings))
        return
    prepare_prefect()
    from changebridge_flows.cluster import run_distributed_stage

    run_distributed_stage(stage, workers, scheduler)
