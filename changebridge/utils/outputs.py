"""Writes and deletes the files that users see, without ever destroying bytes that changebridge did not write.

The checksum of each written file is recorded: in the provenance file of its output directory, or for a standalone
file in the per-user cache. A file is overwritten or deleted only while it has its recorded checksum. Otherwise the
operation is refused, except that a damaged data file, or a file of release 0.4.0, is moved to a backup directory.
"""

import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from changebridge.errors import InputError
from changebridge.utils.cache import get_cache_directory
from changebridge.utils.filesystem import attribute_os_errors, format_json, has_checksum, hash_file, hash_json
from changebridge.utils.provenance import (
    FILE_PATTERNS,
    LOCK_FILENAME,
    PROVENANCE_FILENAME,
    SCORE_CACHE_PATTERNS,
    TEMPORARY_DIRECTORY_NAME,
    UNVERIFIED,
    append_to_journal,
    matches_any,
    read_checksums,
    read_provenance,
    write_provenance,
)

logger = logging.getLogger(__name__)

BACKUP_DIRECTORY_NAME = ".changebridge-backup"
# Only programs write these files, so a checksum mismatch means damage, which a rerun repairs.
DATA_FILE_PATTERNS = (
    *("*.tar", "*.parquet", "*.safetensors", "manifest.json", "config.json", "verdict.json"),
    *SCORE_CACHE_PATTERNS,
)
LOCK_TIMEOUT_SECONDS = 60
# `Path` collapses "s3://bucket" to "s3:/bucket".
URL_PATTERN = re.compile(r"(^|/)[A-Za-z][A-Za-z0-9+.-]+:/|^/vsi[a-z0-9_]+/")


@dataclass(frozen=True)
class OutputFile:
    """A destination path, and the output directory that records it (`None` for a standalone file)."""

    path: Path
    directory: Path | None

    @classmethod
    def locate(cls, path: Path) -> OutputFile:
        """Assign `path` to the nearest output directory if that is being written, or has files of this name."""
        path = path.parent.resolve() / path.name  # The file itself may be a link into the DVC cache.
        for directory in path.parents:
            if (directory / PROVENANCE_FILENAME).exists():
                if (directory / TEMPORARY_DIRECTORY_NAME).is_dir():
                    return cls(path, directory)
                member, provenance = cls(path, directory), read_provenance(directory)
                patterns = FILE_PATTERNS.get(provenance.kind, ()) if provenance else ()
                if provenance and (member.name in provenance.files or matches_any(member.name, patterns)):
                    return member
                break
        return cls(path, None)

    @property
    def name(self) -> str:
        """The POSIX path relative to the output directory."""
        return self.path.relative_to(self.directory or self.path.parent).as_posix()

    @property
    def temporary_directory(self) -> Path | None:
        """The output directory's temporary directory, while a run is in progress."""
        if self.directory and (self.directory / TEMPORARY_DIRECTORY_NAME).is_dir():
            return self.directory / TEMPORARY_DIRECTORY_NAME
        return None

    @property
    def _standalone_record(self) -> Path:
        return get_cache_directory("written") / hash_json(str(self.path))

    def read_checksums(self) -> list[str]:
        """Return the SHA-256 of each recorded version of this file."""
        if self.directory:
            return read_checksums(self.directory).get(self.name, [])
        with suppress(OSError):
            return self._standalone_record.read_text().split()
        return []

    def record_checksum(self, sha256: str) -> None:
        """Record the SHA-256 of a new version of this file."""
        if self.directory is None:
            with suppress(OSError):  # Without a writable cache, a later replacement is refused.
                self._standalone_record.write_text("\n".join([*self.read_checksums()[-1:], sha256]))
        elif self.temporary_directory:
            append_to_journal(self.directory, self.name, sha256)
        else:
            with FileLock(self.directory / LOCK_FILENAME, timeout=LOCK_TIMEOUT_SECONDS):
                if provenance := read_provenance(self.directory):
                    provenance.files[self.name] = sha256
                    write_provenance(self.directory, provenance)

    def needs_backup(self, checksums: list[str], backup: bool = False) -> bool:
        """Return whether the existing file must be backed up before it is replaced or deleted.

        Args:
            checksums: The recorded checksums of this file.
            backup: Allow a backup of a file that has no record.

        Raises:
            InputError: The file must stay where it is.
        """
        if not self.path.is_file():
            raise InputError(f"{self.path}: exists and is not a regular file; choose another output path")
        if hash_file(self.path) in checksums:
            return False
        if not checksums and not backup:
            raise InputError(f"{self.path}: exists, and changebridge did not write it; move it or choose another path")
        if not checksums or UNVERIFIED in checksums or (self.directory and matches_any(self.name, DATA_FILE_PATTERNS)):
            return True
        raise InputError(f"{self.path}: was edited after changebridge wrote it; move it or choose another output path")

    def move_to_backup(self) -> None:
        """Move the file into the backup directory, under a name that includes its checksum."""
        backup_directory = (self.directory or self.path.parent) / BACKUP_DIRECTORY_NAME
        destination = backup_directory / f"{self.name}.{hash_file(self.path)[:12]}"
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.path.replace(destination)
        _log_backup_once(backup_directory)


@cache
def _log_backup_once(backup_directory: Path) -> None:
    logger.warning(f"{backup_directory}: holds replaced files that were damaged or had no recorded checksum")


def validate_output_path(path: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    """Raise `InputError` if `path` is a URL, is not valid UTF-8, or is one of `inputs`."""
    if URL_PATTERN.search(path.as_posix()):
        raise InputError(f"{path}: expected a local output path, found a URL; write locally, then upload")
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(f"{str(path)!a}: the output path is not valid UTF-8; choose another") from None
    for input_path in map(Path, filter(None, inputs)):
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise InputError(f"{path}: is both an input and the output; choose another output path")


def validate_output_file(path: Path, inputs: Iterable[Path | str | None] = (), *, replace: bool = False) -> None:
    """Check a single output file before the work that produces it.

    Args:
        path: The destination.
        inputs: The command's input paths. `None` entries are ignored.
        replace: Accept an existing file that `write_output` would replace.

    Raises:
        InputError: `path` fails `validate_output_path`, or exists and may not be replaced.
    """
    validate_output_path(path, inputs)
    if os.path.lexists(path):
        if not replace:
            raise InputError(f"{path}: already exists")
        output_file = OutputFile.locate(path)
        output_file.needs_backup(output_file.read_checksums())


@contextmanager
def write_output(path: Path, *, backup: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which becomes `path` if the block succeeds.

    Parent directories are created. Any thread, process or host may call this.

    Args:
        path: The destination: a file in an output directory, or a standalone file.
        backup: Move an existing file that has no record to the backup directory, instead of refusing it.

    Raises:
        InputError: `path` has other contents, which the user wrote or edited.
    """
    validate_output_path(path)
    output_file = OutputFile.locate(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    parent = output_file.temporary_directory or path.parent
    with attribute_os_errors(path), tempfile.TemporaryDirectory(".partial", ".", parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        sha256 = hash_file(temporary_path)
        is_conflict = os.path.lexists(path) and not has_checksum(path, sha256)
        if is_conflict and output_file.needs_backup(output_file.read_checksums(), backup):
            output_file.move_to_backup()
        output_file.record_checksum(sha256)
        temporary_path.replace(path)


def write_output_bytes(path: Path, content: bytes | str, *, backup: bool = False) -> None:
    """Write bytes, or text as UTF-8, with `write_output`."""
    with write_output(path, backup=backup) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_output_json(path: Path, value: Any, *, backup: bool = False) -> None:
    """Write a JSON value or a pydantic model with `write_output`."""
    write_output_bytes(path, format_json(value), backup=backup)


def write_missing_output(path: Path, content: bytes | str) -> None:
    """Write `path` unless it exists. For a directory whose cache key determines `content`, so edits are kept."""
    if not path.exists():
        write_output_bytes(path, content)


def remove_output(path: Path, *, backup: bool = False) -> None:
    """Delete a file, if it exists, under the same conditions as `write_output` replaces one."""
    if not os.path.lexists(path):
        return
    output_file = OutputFile.locate(path)
    if output_file.needs_backup(output_file.read_checksums(), backup):
        output_file.move_to_backup()
    else:
        path.unlink()


def is_modified(path: Path) -> bool:
    """Return whether the file `path` has a recorded checksum, and no longer matches it."""
    checksums = OutputFile.locate(path).read_checksums()
    return bool(checksums) and UNVERIFIED not in checksums and path.is_file() and hash_file(path) not in checksums
