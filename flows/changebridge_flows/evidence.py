"""A run's evidence: the verdict, the selected detector and the report. None of it may outlive the run's pairs."""

import shutil
from collections.abc import Callable
from pathlib import Path

from cd_eval.compare import validate_verdict_inputs
from cd_eval.report import validate_report_path
from cd_eval.verdict import VERDICT_FILENAME
from changebridge.data.store import Store
from changebridge.errors import InputError, StaleOutputError
from changebridge.utils.filesystem import NewerFormatError, hash_file
from changebridge.utils.output_directory import lock_output_directory, remove_output_directory
from changebridge.utils.outputs import remove_output, write_output
from changebridge.utils.serialization import CONFIG_FILENAME
from changebridge_flows.run_directory import SELECTED_DETECTOR_KEY, RunDirectory

WEIGHTS_FILENAME = "weights.safetensors"


def publish_detector(run: RunDirectory, detector_name: str) -> None:
    """Copy the weights and the config of `run.comparison / detector_name` to `run.detector`."""
    source = run.comparison / detector_name
    cache_key = {SELECTED_DETECTOR_KEY: hash_file(source / CONFIG_FILENAME)}
    with lock_output_directory(run.detector, "detector", cache_key, replace_stale=True):
        # The config marks a model as complete, so it is copied last.
        for filename in (WEIGHTS_FILENAME, CONFIG_FILENAME):
            with write_output(run.detector / filename) as temporary_path:
                shutil.copyfile(source / filename, temporary_path)


def remove_evidence(run: RunDirectory) -> None:
    """Delete the evidence. The comparison's detectors stay. Raises `InputError` if the user has edited the report."""
    validate_report_path(run.report)
    remove_output(run.report, backup=True)
    remove_output_directory(run.detector)
    remove_output(run.comparison / VERDICT_FILENAME)


def remove_outdated_evidence(run: RunDirectory) -> None:
    """Delete the evidence unless there is a verdict, and it is of the pairs that are now in the stores."""
    try:
        validate_verdict_inputs(run.comparison, Store(run.real), Store(run.synthetic))
    except NewerFormatError:
        raise
    except InputError:
        remove_evidence(run)


def update_store(run: RunDirectory, stage: Callable[..., Path], replace_stale: bool) -> None:
    """Call a stage that writes one of the run's stores, and delete the evidence before it replaces any pair.

    Args:
        run: The run directory.
        stage: `ingest` or `generate`, with every argument bound except `replace_stale`.
        replace_stale: Whether a stale store may be replaced.
    """
    try:
        stage(replace_stale=False)
    except StaleOutputError:
        if not replace_stale:
            raise
        remove_evidence(run)
        stage(replace_stale=True)
