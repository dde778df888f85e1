import os
import signal
from functools import partial

import pytest

from changebridge.errors import InputError, InsufficientMemoryError
from changebridge.utils.processes import map_in_processes

# Spawned processes cannot import a test module, so the jobs are expressions for the built-in `eval`.
evaluate_in_processes = partial(map_in_processes, eval, description="jobs")
KILL_EXPRESSION = f"__import__('os').kill(__import__('os').getpid(), {signal.SIGKILL.value})"
RAISE_EXPRESSION = "exec('from changebridge.errors import *; raise {}(\"cause\")')"


def test_results_are_ordered_and_computed_in_other_processes():
    results = list(evaluate_in_processes([f"{index}, __import__('os').getpid()" for index in range(20)], workers=2))
    indices, process_ids = zip(*results, strict=True)
    assert indices == tuple(range(20))
    assert os.getpid() not in process_ids


@pytest.mark.parametrize("failure", [KILL_EXPRESSION, RAISE_EXPRESSION.format("InsufficientMemoryError")])
def test_remaining_jobs_run_on_fewer_processes_after_memory_failure(failure, monkeypatch, caplog):
    monkeypatch.setenv("CHANGEBRIDGE_CORES", "2")
    expression = f"'b' if __import__('os').environ['CHANGEBRIDGE_CORES'] == '2' else {failure}"
    assert list(evaluate_in_processes(["'a'", expression, "'c'"], workers=2)) == ["a", "b", "c"]
    assert "process count of 1" in caplog.text


@pytest.mark.parametrize(
    ("expression", "error_type", "message"),
    [
        (KILL_EXPRESSION, InputError, "jobs: a process was killed"),
        (RAISE_EXPRESSION.format("InsufficientMemoryError"), InsufficientMemoryError, "^cause$"),
        (RAISE_EXPRESSION.format("InputError"), InputError, "^cause$"),
    ],
)
def test_failure_on_single_process_raises(expression, error_type, message):
    with pytest.raises(error_type, match=message):
        list(evaluate_in_processes([expression]))


def test_processes_exit_normally_after_the_last_job(tmp_path):
    marker = tmp_path / "exited"
    job = f"bool(__import__('multiprocessing.util').util.Finalize(None, open, ({str(marker)!r}, 'w'), exitpriority=0))"
    assert list(evaluate_in_processes([job], workers=1)) == [True]
    assert marker.exists()
