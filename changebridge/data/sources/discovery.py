"""Finds the scenes of a dataset, of a pool, or of directories whose files are paired by name."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from natsort import natsorted

from changebridge.data.pair import CLASS_MAPS
from changebridge.data.sources.annotations import assign_official_splits, attach_captions, normalize_name
from changebridge.data.sources.listing import (
    Listing,
    describe_skipped_files,
    exclude_outputs,
    list_files,
    select_images,
    validate_path_encoding,
)
from changebridge.data.sources.matching import FileMatch, group_scenes, is_image_layer, match_roots
from changebridge.data.sources.scene import Scene, Source
from changebridge.data.sources.specs import (
    CAPTIONS_FILENAME,
    DATASET_SPECS,
    GENERIC_FILE_PATTERNS,
    GENERIC_SPEC,
    LABEL_DIRECTORY_PATTERN,
    DatasetSpec,
    FilePatterns,
    get_dataset_spec,
)
from changebridge.errors import InputError, raise_if_errors

_LABEL_PATH_PATTERN = re.compile(f"(?:^|/)(?:{LABEL_DIRECTORY_PATTERN})(?:/|$)", re.IGNORECASE)


def find_source(directory: Path, dataset: str | None = None) -> Source:
    """Find the labeled scenes in `directory`, with their official splits and captions.

    Args:
        directory: The dataset, below any number of wrapping directories.
        dataset: The name of an entry in `DATASET_SPECS`. By default, it is detected from the paths.

    Raises:
        InputError: If `directory` does not contain exactly one labeled dataset.
    """
    listing = exclude_outputs(list_files(directory), directory)
    caption_file = _find_file(listing, CAPTIONS_FILENAME)
    spec, patterns, matches = _detect_dataset(directory, listing, dataset, has_captions=caption_file is not None)
    validate_path_encoding(match.path for match in matches)

    found_layers = {match.layer for match in matches} - {"valid"}  # `export` writes it only where it is needed.
    layers = [layer for layer in patterns.layers if layer in found_layers]
    source = Source(spec, *group_scenes(matches, layers))
    used_paths = {match.path for match in matches} | set(assign_official_splits(source, listing))
    if caption_file:
        attach_captions(source, caption_file)
        used_paths.add(caption_file)
    skipped_paths = [path for path in listing if path not in used_paths]
    source.messages += describe_skipped_files(skipped_paths, "not part of a pair")
    return source


def _find_file(listing: Listing, filename: str) -> Path | None:
    return next((path for path in listing if path.name.lower() == filename.lower()), None)


def _list_candidates(directory: Path, listing: Listing, dataset: str | None) -> list[tuple[DatasetSpec, FilePatterns]]:
    """List the datasets and file patterns to try, in order of priority."""
    if dataset:
        spec = get_dataset_spec(dataset)
        return [(spec, patterns) for patterns in (*spec.file_patterns, *GENERIC_FILE_PATTERNS)]
    candidates = [
        (spec, patterns)
        for spec in DATASET_SPECS
        for patterns in spec.file_patterns
        if patterns.required_filename is None or _find_file(listing, patterns.required_filename)
    ]
    directory_name = directory.resolve().name
    paths = [f"{directory_name}/{text}".lower() for text in listing.values()]
    named_specs = (
        spec for spec in DATASET_SPECS if spec.path_pattern and any(map(re.compile(spec.path_pattern).search, paths))
    )
    spec = next(named_specs, GENERIC_SPEC)
    return candidates + [(spec, patterns) for patterns in GENERIC_FILE_PATTERNS]


def _detect_dataset(
    directory: Path, listing: Listing, dataset: str | None, has_captions: bool
) -> tuple[DatasetSpec, FilePatterns, list[FileMatch]]:
    """Return the first candidate that matches files for both dates and for its labels, and those matches."""
    images = select_images(listing)
    has_unlabeled_pairs = False
    for spec, patterns in _list_candidates(directory, listing, dataset):
        required_layers = patterns.layers.keys() - patterns.optional_layers
        labeled_roots, captioned_roots = {}, {}
        for root, matches in match_roots(patterns, images).items():
            has_unlabeled_pairs = True
            layers = {match.layer for match in matches}
            if required_layers <= layers and ("mask" in layers or layers.issuperset(CLASS_MAPS)):
                labeled_roots[root] = matches
            elif required_layers <= layers and has_captions:
                captioned_roots[root] = matches
        roots = labeled_roots or captioned_roots
        if len(roots) > 1:
            root_names = ", ".join(root or "./" for root in roots)
            raise InputError(f"{directory}: contains more than one dataset ({root_names}); pass one of them")
        if roots:
            return spec, patterns, next(iter(roots.values()))

    if has_unlabeled_pairs:
        raise InputError(
            f"{directory}: has image pairs, but no captions and no label directory (label, mask, or label1 and "
            "label2 beside im1 and im2); pass unlabeled imagery as --pool"
        )
    expected = f"the {dataset} layout" if dataset else "A, B and label directories, a known dataset, or three files"
    found = f"{len(images)} image(s)"
    if other_suffixes := sorted({path.suffix.lower() for path in listing.keys() - images.keys()} - {""}):
        found += f", and files in unsupported formats ({', '.join(other_suffixes[:10])})"
    raise InputError(f"{directory}: found no pairs; expected {expected}, found {found}")


def create_single_scene_source(pre: Path, post: Path, mask: Path, labeled_area: Path | None = None) -> Source:
    """Create the source of one scene from its images, its labels and, optionally, the polygons of its labeled area."""
    files = {"pre": pre, "post": post, "mask": mask}
    if labeled_area is not None:
        files["labeled_area"] = labeled_area
    validate_path_encoding(files.values())
    return Source(DatasetSpec("one scene"), [Scene(pre.stem, None, files)])


def find_pool(path: Path) -> Source:
    """Find unlabeled scenes in a directory of pairs, single images or both; or take one image file."""
    listing = {path: path.name} if path.is_file() else exclude_outputs(list_files(path), path)
    images = select_images(listing)
    scenes = _find_unlabeled_pairs(images)
    paired_paths = {file for scene in scenes for file in scene.list_paths()}
    band_directories = {files[0].parent for scene in scenes for files in scene.band_files.values()}
    # An image without its other date is a single image here, not an error.
    single_paths = [
        file
        for file, text in images.items()
        if file not in paired_paths and file.parent not in band_directories and not _LABEL_PATH_PATTERN.search(text)
    ]
    scenes += [Scene(file.stem, None, {"pre": file}) for file in natsorted(single_paths)]
    if not scenes:
        raise InputError(f"{path}: contains no images")

    used_paths = paired_paths.union(single_paths)
    validate_path_encoding(sorted(used_paths))
    messages = describe_skipped_files((file for file in listing if file not in used_paths), "not pool imagery")
    return Source(DatasetSpec("pool"), [replace(scene, split="pool") for scene in scenes], messages=messages)


def _find_unlabeled_pairs(images: Listing) -> list[Scene]:
    scenes = []
    dataset_patterns = [patterns for spec in DATASET_SPECS for patterns in spec.file_patterns]
    for patterns in (*GENERIC_FILE_PATTERNS, *dataset_patterns):
        layers = {layer: template for layer, template in patterns.layers.items() if is_image_layer(layer)}
        for matches in match_roots(FilePatterns(layers), images).values():
            scenes += group_scenes(matches, list(layers))[0]
        paired_paths = {path for scene in scenes for path in scene.list_paths()}
        images = {path: text for path, text in images.items() if path not in paired_paths}
    return scenes


def match_files(input_paths: dict[str, Path]) -> list[Scene]:
    """Pair the inputs of a command: one file for each role, or one directory for each.

    The images of directories are paired by relative path, whatever their extension and letter case.

    Raises:
        InputError: If an input is missing, or an image has no counterpart or more than one.
    """
    validate_path_encoding(input_paths.values())
    for path in input_paths.values():
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
    if not any(path.is_dir() for path in input_paths.values()):
        return [Scene(next(iter(input_paths.values())).stem, None, input_paths)]

    files_by_name: dict[str, dict[str, Path]] = defaultdict(dict)
    errors = []
    for role, directory in input_paths.items():
        # `detect` writes class maps to subdirectories beside its masks.
        images = select_images(list_files(directory))
        images = {path: text for path, text in images.items() if text.split("/")[0] not in CLASS_MAPS}
        if not images:
            raise InputError(f"{directory}: contains no images")
        validate_path_encoding(images)
        for path, text in images.items():
            first_path = files_by_name[normalize_name(text)].setdefault(role, path)
            if first_path != path:
                errors.append(f"{path}: has the same name as {first_path}")

    scenes = []
    for name in natsorted(files_by_name):
        files = files_by_name[name]
        role, path = next(iter(files.items()))
        for missing_role in input_paths.keys() - files.keys():
            errors.append(f"{path}: unpaired; {input_paths[missing_role]} has no file of that name")
        scenes.append(Scene(path.relative_to(input_paths[role]).with_suffix("").as_posix(), None, files))
    raise_if_errors(errors)
    return scenes
