"""Adapts stage functions to a Prefect run: sends their log records to the API, and rewords their errors."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run, task_run

from changebridge.errors import InputError
from changebridge.utils.executors import progress_logger
from changebridge_flows import LOGGER_NAMES
from changebridge_flows.validation import FlowInputError

OPTION_PATTERN = re.compile(r"(?<![^\s`(])--([a-z]+(?:-[a-z]+)*)(?![\w/=-]|[.:]\S)")
# The options whose flow parameter is not simply their name with underscores.
PARAMETER_BY_OPTION = {
    "replace-stale": "replace_stale=true",
    "set": "settings",
    "ratio": 'settings["ratios"]',
    "method": 'settings["method"]',
    "detector": 'settings["detector.name"]',
    "seed": 'settings["seed"]',
    "table": "tables",
}


class RunLogHandler(APILogHandler):
    """Sends records to the flow run that created the handler, also from threads that have no Prefect context."""

    def __init__(self) -> None:
        super().__init__()
        self.flow_run_id = flow_run.id

    def emit(self, record: logging.LogRecord) -> None:
        record.flow_run_id = self.flow_run_id
        record.task_run_id = task_run.id
        super().emit(record)


@contextmanager
def forward_logs() -> Iterator[None]:
    """Show the log records and the progress of our packages in the Logs tab of the current run. Reentrant."""
    loggers = [logging.getLogger(name) for name in LOGGER_NAMES]
    if any(isinstance(handler, RunLogHandler) for handler in loggers[0].handlers):
        yield
        return
    handler = RunLogHandler()
    with ExitStack() as stack:
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
            logger.addHandler(handler)
        stack.callback(progress_logger.setLevel, progress_logger.level)
        progress_logger.setLevel(logging.DEBUG)
        yield


def replace_option_names(message: str) -> str:
    """Replace each command-line option in `message`, such as `--labeled-area`, with its flow parameter."""
    return OPTION_PATTERN.sub(lambda match: PARAMETER_BY_OPTION.get(match[1], match[1].replace("-", "_")), message)


@contextmanager
def run_context() -> Iterator[None]:
    """Wrap the body of a flow or a task: forward its logs, and make an `InputError` name flow parameters.

    Raises:
        FlowInputError: If the body raises an `InputError` that names a command-line option.
    """
    try:
        with forward_logs():
            yield
    except InputError as error:
        message = replace_option_names(str(error))
        if message == str(error):
            raise
        raise FlowInputError(message, str(error)) from None


def create_task(name: str, function: Callable[[], Any]) -> Task[[], Any]:
    """Wrap `function`, whose arguments are already bound, as a task that runs in `run_context`."""

    def call_function() -> Any:
        with run_context():
            return function()

    # Each stage checks its own output for staleness. Prefect's cache cannot see that a directory has changed.
    return Task(call_function, name=name, cache_policy=NO_CACHE, persist_result=False)
