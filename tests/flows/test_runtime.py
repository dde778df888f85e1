import logging
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from changebridge.errors import InputError
from changebridge.utils.executors import create_progress_bar
from changebridge_flows import LOGGER_NAMES, cluster
from changebridge_flows.runtime import replace_option_names, run_context
from changebridge_flows.validation import FlowInputError, JobError


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("run/real: is stale; pass --replace-stale", "run/real: is stale; pass replace_stale=true"),
        ("give --labeled-area, or change --out.", "give labeled_area, or change out."),
        ("--workers is 0", "workers is 0"),
        ("unknown --detector 'x'", "unknown settings[\"detector.name\"] 'x'"),
    ],
)
def test_replace_option_names_gives_flow_parameters(message, expected):
    assert replace_option_names(message) == expected


@pytest.mark.parametrize("message", ["a--out/b.tif: unreadable", "data/--out: unreadable", "--out.tif: unreadable"])
def test_replace_option_names_keeps_file_names(message):
    assert replace_option_names(message) == message


def test_nested_run_contexts_keep_both_messages_through_pickling():
    with pytest.raises(FlowInputError) as raised, run_context(), run_context():
        raise InputError("pass --replace-stale")
    actual = pickle.loads(pickle.dumps(raised.value))
    assert str(actual) == "pass replace_stale=true"
    assert actual.command_line_message == "pass --replace-stale"


def test_run_context_forwards_progress_from_threads_once(monkeypatch):
    logs = []
    flow_run_id = str(uuid.uuid4())
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", flow_run_id)
    monkeypatch.setattr("prefect.logging.handlers.emit_api_log", logs.append)
    with run_context(), run_context(), ThreadPoolExecutor(1) as pool, create_progress_bar("shards", 4, 1) as progress:
        pool.submit(progress.display).result()
    (log,) = logs
    assert log["flow_run_id"] == flow_run_id
    assert log["message"].startswith("shards:") and "1/4" in log["message"]


def test_returned_job_error_fails_task_and_is_yielded():
    error = JobError("failed")
    run_task = partial(cluster._run_job.fn, lambda: error, Path.cwd())
    with pytest.raises(JobError):
        run_task()
    assert cluster._get_job_result(run_task) is error


def test_run_context_restores_loggers():
    def get_logger_states():
        return [(logger.level, list(logger.handlers)) for logger in map(logging.getLogger, LOGGER_NAMES)]

    expected = get_logger_states()
    with run_context():
        assert get_logger_states() != expected
    assert get_logger_states() == expected
