"""Hashing, atomic writes and JSON files. Files that users see are written through `outputs`."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from changebridge.errors import InputError


def hash_json(value: Any) -> str:
    """Compute the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Compute the SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_checksum(path: Path, sha256: str | None) -> bool:
    """Return whether `path` is a file whose SHA-256 is `sha256`."""
    return path.is_file() and hash_file(path) == sha256


@contextmanager
def attribute_os_errors(path: Path) -> Iterator[None]:
    """Name `path` in an `OSError` that names no file, as the error of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    It overwrites unconditionally, so it is for caches, checkpoints and other private files only.

    Args:
        path: The destination.
        temporary_directory: Where the temporary file is created, on the same file system. Default: beside `path`.
    """
    temporary_path = (temporary_directory or path.parent) / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        with attribute_os_errors(path):
            yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_json(value: Any) -> str:
    """Serialize a JSON value or a pydantic model as indented JSON."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any, temporary_directory: Path | None = None) -> None:
    """Write a private JSON file with `write_atomically`."""
    with write_atomically(path, temporary_directory) as temporary_path:
        temporary_path.write_text(format_json(value), encoding="utf-8")


def read_json(path: Path) -> Any:
    """Parse a JSON file, and raise `InputError` if it is malformed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


class NewerFormatError(InputError):
    """A later release wrote the file. It is never treated as damaged."""


def read_versioned_json(path: Path, expected_type: str, max_format: int) -> dict[str, Any]:
    """Read the JSON file that describes an output directory, and whose presence marks it as complete.

    Raises:
        InputError: The file is missing or malformed, or its `type` is not `expected_type`.
        NewerFormatError: Its `format` exceeds `max_format`.
    """
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such directory")
    if not path.is_file():
        raise InputError(f"{path.parent}: not a complete {expected_type} ({path.name} is missing)")
    document = read_json(path)
    if not isinstance(document, dict) or document.get("type") != expected_type:
        raise InputError(f"{path.parent}: not a {expected_type}")
    if not isinstance(document.get("format"), int):
        raise InputError(f"{path}: damaged (format: expected an integer)")
    if document["format"] > max_format:
        raise NewerFormatError(
            f"{path}: format {document['format']} is newer than this release's {max_format}; upgrade"
        )
    return document


def read_document[Document: BaseModel](path: Path, document_class: type[Document]) -> Document:
    """Read and validate a versioned JSON file.

    Args:
        path: The file.
        document_class: A model whose `type` and `format` defaults give the expected type and the newest format.

    Raises:
        InputError: As `read_versioned_json`, or a field is invalid.
    """
    fields = document_class.model_fields
    document = read_versioned_json(path, fields["type"].default, fields["format"].default)
    try:
        return document_class.model_validate(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{path}: damaged ({location}: {first_error['msg']}); rerun the command that wrote it"
        ) from None
