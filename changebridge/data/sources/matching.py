"""Groups image files into scenes by a dataset's `FilePatterns`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from natsort import natsorted

from changebridge.data.pair import DATES
from changebridge.data.sources.annotations import SPLIT_NAMES
from changebridge.data.sources.listing import Listing
from changebridge.data.sources.scene import Scene
from changebridge.data.sources.specs import FilePatterns

# xBD calls its validation split "hold".
SPLIT_DIRECTORY_NAMES = SPLIT_NAMES | {"hold": "val"}
_PLACEHOLDERS = {
    "split": f"(?:(?P<split>{'|'.join(SPLIT_DIRECTORY_NAMES)})/)?",
    "name": "(?P<name>.+)",
    "directory": "(?P<name>[^/]+)",
}


@dataclass(frozen=True)
class FileMatch:
    """A file, and the layer, split and scene name that its path gives it."""

    path: Path
    layer: str
    split: str | None
    name: str


def is_image_layer(layer: str) -> bool:
    """Return whether a key of `FilePatterns.layers` is a date or one of its bands, rather than a label."""
    return layer.partition(".")[0] in DATES


def match_roots(patterns: FilePatterns, images: Listing) -> dict[str, list[FileMatch]]:
    """Match `images` below every possible wrapping directory.

    Returns:
        The matches of each wrapping directory that has both dates and is not just a part of an outer one.
    """
    matches_by_root: dict[str, list[FileMatch]] = defaultdict(list)
    for layer, template in patterns.layers.items():
        pattern = re.compile(template.format(**_PLACEHOLDERS), re.IGNORECASE)
        for path, text in images.items():
            for offset in _iterate_component_offsets(text):
                if match := pattern.fullmatch(text, offset):
                    matches_by_root[text[:offset].lower()].append(_parse_match(path, layer, match))

    roots = {}
    matched_paths: set[Path] = set()
    for root in sorted(matches_by_root, key=len):
        matches = matches_by_root[root]
        paths = {match.path for match in matches}
        has_both_dates = {match.layer.partition(".")[0] for match in matches}.issuperset(DATES)
        if has_both_dates and not paths <= matched_paths:
            roots[root] = matches
            matched_paths |= paths
    return roots


def _iterate_component_offsets(text: str) -> Iterator[int]:
    offset = 0
    for component in text.split("/"):
        yield offset
        offset += len(component) + 1


def _parse_match(path: Path, layer: str, match: re.Match[str]) -> FileMatch:
    groups = match.groupdict(default="")
    split, name = SPLIT_DIRECTORY_NAMES.get(groups.get("split", "").lower()), groups.get("name", "")
    # The split's directory may also be inside the layer's, as in A/train/1.png.
    subdirectory, _, remainder = name.partition("/")
    if split is None and remainder and subdirectory.lower() in SPLIT_NAMES:
        split, name = SPLIT_NAMES[subdirectory.lower()], remainder
    return FileMatch(path, layer, split, name)


def group_scenes(matches: list[FileMatch], layers: list[str]) -> tuple[list[Scene], list[str]]:
    """Group `matches` by split and case-insensitive name.

    Returns:
        The scenes that have exactly one file for each of `layers`, in natural order; and an error for each other one.
    """
    groups: dict[tuple[str, str], list[FileMatch]] = defaultdict(list)
    for match in _name_by_subdirectory(matches, layers):
        groups[match.split or "", match.name.lower()].append(match)

    scenes, errors = [], []
    for key in natsorted(groups):
        group = groups[key]
        files: dict[str, Path] = {}
        for match in group:
            if files.setdefault(match.layer, match.path) != match.path:
                errors.append(f"{files[match.layer]}: has the same name as {match.path}")
        if missing_layers := [layer for layer in layers if layer not in files]:
            errors.append(f"{group[0].path}: unpaired; it has no {' or '.join(missing_layers)} file")
        elif len(files) == len(group):
            scenes.append(_create_scene(group[0], files))
    return scenes, errors


def _name_by_subdirectory(matches: list[FileMatch], layers: list[str]) -> Iterator[FileMatch]:
    """Pair the files of a subdirectory that has one file per layer, even if their names differ."""
    groups: dict[tuple[str | None, str], list[FileMatch]] = defaultdict(list)
    for match in matches:
        groups[match.split, match.name.rpartition("/")[0].lower()].append(match)
    for (split, subdirectory), group in groups.items():
        is_one_scene = sorted(match.layer for match in group) == sorted(layers)
        if subdirectory and is_one_scene and len({match.name.lower() for match in group}) > 1:
            name = str(PurePosixPath(group[0].name).parent)
            yield from (FileMatch(match.path, match.layer, split, name) for match in group)
        else:
            yield from group


def _create_scene(first_match: FileMatch, files: dict[str, Path]) -> Scene:
    scene = Scene(first_match.name or "mosaic", first_match.split, {})
    for date in DATES:
        if f"{date}.red" in files:
            scene.band_files[date] = tuple(files.pop(f"{date}.{color}") for color in ("red", "green", "blue"))
            scene.files[date] = scene.band_files[date][0]
    scene.files |= files
    return scene
