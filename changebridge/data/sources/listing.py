"""Lists the files of a source directory, and describes those that are skipped."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from changebridge.data.raster.drivers import RASTER_SUFFIXES
from changebridge.errors import InputError
from changebridge.utils.provenance import PROVENANCE_FILENAME

SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini")
# GDAL reads these together with the raster that they describe.
SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".prj", ".hdr", ".wld", ".tfw", ".pgw", ".jgw", ".j2w")
MAX_NAMES_PER_MESSAGE = 10

# Each file's path, and its NFC-normalized POSIX path relative to the source directory.
type Listing = dict[Path, str]


def list_files(directory: Path) -> Listing:
    """List the files below `directory`, following links and omitting hidden, system and sidecar files.

    Raises:
        InputError: If `directory` is not a directory, or contains a link loop.
    """
    if not directory.is_dir():
        cause = "expected a directory, found a file" if directory.exists() else "no such directory"
        raise InputError(f"{format_path(directory)}: {cause}")
    return dict(_walk_directory(directory, "", ()))


def _walk_directory(directory: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[Path, str]]:
    target = directory.resolve()
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        raise InputError(f"{format_path(directory)}: link loop to {format_path(target)}; remove the link")
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        name = entry.name.lower()
        if name.startswith(".") or name in SYSTEM_NAMES or name.endswith(SIDECAR_SUFFIXES):
            continue
        path = directory / entry.name
        relative_path = prefix + unicodedata.normalize("NFC", entry.name)
        if path.is_dir():
            yield from _walk_directory(path, f"{relative_path}/", (*ancestors, target))
        else:
            yield path, relative_path


def select_images(listing: Listing) -> Listing:
    """Select the raster files, and remove the extension from their relative paths."""
    return {path: text.rpartition(".")[0] for path, text in listing.items() if path.suffix.lower() in RASTER_SUFFIXES}


def exclude_outputs(listing: Listing, directory: Path) -> Listing:
    """Remove the files in our own output directories below `directory`, unless they hold the only images."""
    subdirectories = {parent for path in {path.parent for path in listing} for parent in (path, *path.parents)}
    subdirectories -= {directory, *directory.parents}
    outputs = [path for path in subdirectories if (path / PROVENANCE_FILENAME).exists()]
    inputs = {path: text for path, text in listing.items() if not any(map(path.is_relative_to, outputs))}
    return inputs if select_images(inputs) else listing


def format_path(path: Path | str) -> str:
    """Format a path for a message, escaping the bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def validate_path_encoding(paths: Iterable[Path]) -> None:
    """Raise `InputError` if a path is not valid UTF-8, which GDAL and the store's index require."""
    invalid_paths = [path for path in paths if format_path(path.absolute()) != str(path.absolute())]
    if invalid_paths:
        raise InputError(
            f"{format_path(invalid_paths[0].absolute())}: the path is not valid UTF-8 "
            f"({len(invalid_paths)} file(s) affected); rename it, for example with convmv"
        )


def describe_skipped_files(paths: Iterable[Path], reason: str) -> list[str]:
    """Return one summary line for each directory that contains any of `paths`."""
    names_by_directory: dict[Path, list[str]] = defaultdict(list)
    for path in paths:
        names_by_directory[path.parent].append(format_path(path.name))
    messages = []
    for directory, names in names_by_directory.items():
        listed_names = ", ".join(names[:MAX_NAMES_PER_MESSAGE])
        if len(names) > MAX_NAMES_PER_MESSAGE:
            listed_names += f", ..., {names[-1]}"
        messages.append(f"Skipped {len(names)} file(s) in {format_path(directory)} ({reason}): {listed_names}")
    return messages
