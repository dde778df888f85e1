"""Errors and argument checks that the command line and the flows share. They import no heavy library."""

import os
import re
from pathlib import Path

from changebridge.errors import InputError

# `Path` collapses "s3://bucket" to "s3:/bucket". A scheme of one letter is a Windows drive.
URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


class FlowInputError(InputError):
    """An `InputError` whose `message` names flow parameters where its `command_line_message` names options."""

    def __init__(self, message: str, command_line_message: str) -> None:
        # Both go into `args`, so that the error survives pickling between a Dask worker and the flow.
        super().__init__(message, command_line_message)
        self.message = message
        self.command_line_message = command_line_message

    def __str__(self) -> str:
        return self.message


class JobError(Exception):
    """A job returns this to fail its Prefect task without stopping other jobs. The executor yields it as the result."""


def validate_utf8(text: str) -> None:
    """Raise `InputError` if `text`, an argument or a path, was decoded from bytes that are not valid UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        escaped_text = os.fsencode(text).decode(errors="backslashreplace")
        raise InputError(f"{escaped_text}: not valid UTF-8; rename or retype it") from None


def validate_local_path(path: Path) -> None:
    """Raise `InputError` if `path` is a URL, or if its absolute form is not valid UTF-8."""
    if URL_PATTERN.match(path.as_posix()):
        url = path.as_posix().replace(":/", "://", 1)
        raise InputError(f"{url}: expected a local path, found a URL; transfer files with `dvc push` or `dvc pull`")
    validate_utf8(str(path.absolute()))


def validate_executor_options(workers: int | None, scheduler: str | None) -> None:
    """Raise `InputError` unless at most one of `workers` and `scheduler` is given, and `workers` is positive."""
    if workers is not None and scheduler:
        raise InputError("--workers and --scheduler are mutually exclusive")
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}, expected at least 1")
