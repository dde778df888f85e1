"""The annotations of a dataset: official splits, and captions in LEVIR-CC's schema."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from changebridge.data.raster.drivers import RASTER_SUFFIXES
from changebridge.data.sources.listing import Listing, describe_skipped_files
from changebridge.data.sources.scene import Scene, Source
from changebridge.errors import InputError
from changebridge.utils.filesystem import read_json

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_LIST_PATTERN = re.compile(rf"({'|'.join(SPLIT_NAMES)})(?:[_-]list)?\.txt", re.IGNORECASE)
_SPLIT_PREFIX_PATTERN = re.compile(rf"({'|'.join(SPLIT_NAMES)})(?![a-z])", re.IGNORECASE)


class _Sentence(BaseModel):
    raw: str


class _CaptionEntry(BaseModel):
    filename: str
    split: str
    changeflag: int
    sentences: list[_Sentence]


class _CaptionDocument(BaseModel):
    images: list[_CaptionEntry]


def normalize_name(name: str) -> str:
    """Normalize the letter case and Unicode form of a name, for comparison."""
    return unicodedata.normalize("NFC", name).lower()


def _parse_entry(entry: str) -> list[str]:
    """Return the normalized components of a path in a list or caption file, without its raster extension."""
    name = normalize_name(entry.strip().strip("\"'"))
    stem, dot, suffix = name.rpartition(".")
    return re.split(r"[/\\]", stem if dot + suffix in RASTER_SUFFIXES else name)


def assign_official_splits(source: Source, listing: Listing) -> list[Path]:
    """Set each scene's split from directories, else from list files, else from name prefixes.

    Returns:
        The list files that were read.
    """
    list_files = {
        path: SPLIT_NAMES[match[1].lower()] for path in listing if (match := _SPLIT_LIST_PATTERN.fullmatch(path.name))
    }
    if not any(scene.split for scene in source.scenes):
        if list_files:
            _apply_split_lists(source, list_files)
            return list(list_files)
        _apply_split_prefixes(source.scenes)
    if any(scene.split for scene in source.scenes):
        unassigned_scenes = [scene for scene in source.scenes if scene.split is None]
        for scene in unassigned_scenes:
            scene.split = "train"
        if unassigned_scenes:
            source.messages.append(
                f"Assigned {len(unassigned_scenes)} scene(s) without a split to train, "
                f"starting with {unassigned_scenes[0].files['pre']}"
            )
    return []


def _apply_split_prefixes(scenes: list[Scene]) -> None:
    matches = [_SPLIT_PREFIX_PATTERN.match(scene.name) for scene in scenes]
    splits = [SPLIT_NAMES[match[1].lower()] if match else None for match in matches]
    named_splits = list(filter(None, splits))
    # Two names among many, such as train_station and test_site, are a coincidence.
    is_convention = len(named_splits) > 2 or 2 * len(named_splits) > len(scenes)
    if is_convention and "train" in named_splits and len(set(named_splits)) > 1:
        for scene, split in zip(scenes, splits, strict=True):
            scene.split = split


def _apply_split_lists(source: Source, list_files: dict[Path, str]) -> None:
    scene_names = [normalize_name(scene.name) for scene in source.scenes]
    splits_by_name, errors = read_split_lists(list_files, scene_names)
    source.errors += errors
    listed_scenes: list[Scene] = []
    unlisted_paths: list[Path] = []
    for scene, name in zip(source.scenes, scene_names, strict=True):
        # A scene in two lists goes into both splits, where the leakage check finds it.
        listed_scenes += [replace(scene, split=split) for split in sorted(splits_by_name.get(name, ()))]
        if name not in splits_by_name:
            unlisted_paths += dict.fromkeys(scene.list_paths())
    source.scenes = listed_scenes
    source.messages += describe_skipped_files(unlisted_paths, "in no list file")


def read_split_lists(list_files: dict[Path, str], scene_names: list[str]) -> tuple[dict[str, set[str]], list[str]]:
    """Read list files, which have one entry per line or, like OSCD's, comma-separated entries.

    Args:
        list_files: The split of each list file.
        scene_names: The normalized name of every complete scene.

    Returns:
        The splits that list each scene name, and an error for each entry that does not identify one scene.
    """
    names_by_stem: dict[str, list[str]] = defaultdict(list)
    for name in scene_names:
        names_by_stem[name.rpartition("/")[2]].append(name)

    def find_scene_names(entry: str) -> list[str]:
        components = _parse_entry(entry)
        candidates = names_by_stem.get(components[-1], [])
        path_matches = [name for name in candidates if "/".join(["", *components]).endswith(f"/{name}")]
        return [max(path_matches, key=len)] if path_matches else candidates

    splits_by_name: dict[str, set[str]] = {}
    errors = []
    for path, split in list_files.items():
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            errors.append(f"{path}: not UTF-8 text; save it as UTF-8")
            continue
        for line_number, line in enumerate(lines, 1):
            entries = [line] if find_scene_names(line) else line.split(",")
            for entry in filter(None, map(str.strip, entries)):
                names = find_scene_names(entry)
                if len(names) == 1:
                    splits_by_name.setdefault(names[0], set()).add(split)
                else:
                    cause = f"matches both {names[0]} and {names[1]}" if names else "is not a complete pair"
                    errors.append(f"{path}: line {line_number} names {entry!r}, which {cause}")
    return splits_by_name, errors


def attach_captions(source: Source, path: Path) -> None:
    """Copy each scene's captions and change flag from the caption file `path` to its metadata."""
    captions = read_captions(path)
    for scene in source.scenes:
        if metadata := captions.get((scene.split, normalize_name(scene.name).rpartition("/")[2])):
            scene.metadata = metadata
        else:
            source.errors.append(f"{scene.files['pre']}: has no caption in {path.name}")


def read_captions(path: Path) -> dict[tuple[str | None, str], dict[str, Any]]:
    """Read the captions and the change flag of each pair, keyed by split and normalized file stem."""
    try:
        document = _CaptionDocument.model_validate(read_json(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "top level"
        raise InputError(f"{path}: not in LEVIR-CC's caption schema ({location}: {first_error['msg']})") from error
    metadata_by_pair = {}
    for entry in document.images:
        key = (SPLIT_NAMES.get(normalize_name(entry.split)), _parse_entry(entry.filename)[-1])
        if captions := [sentence.raw.strip() for sentence in entry.sentences if sentence.raw.strip()]:
            metadata_by_pair[key] = {"captions": captions, "changeflag": entry.changeflag}
    return metadata_by_pair


def build_caption_document(pairs: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """Build a document in LEVIR-CC's schema from each pair's filename and metadata."""
    images = []
    sentence_count = 0
    for image_id, (filename, metadata) in enumerate(pairs):
        sentences = [
            {"tokens": re.findall(r"\w+", raw.lower()), "raw": raw, "imgid": image_id, "sentid": sentence_id}
            for sentence_id, raw in enumerate(metadata["captions"], sentence_count)
        ]
        sentence_count += len(sentences)
        images.append(
            {
                "filepath": metadata["split"],
                "filename": filename,
                "imgid": image_id,
                "sentences": sentences,
                "split": metadata["split"],
                "changeflag": metadata["changeflag"],
                "sentids": [sentence["sentid"] for sentence in sentences],
            }
        )
    return {"images": images}
