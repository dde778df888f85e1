"""The ingest stage: converts a dataset on disk to a store."""

import logging
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from changebridge.data.leakage.checks import describe_scanned_tiles, find_leaks, has_placeholder_georeferencing
from changebridge.data.manifest import Manifest, Preprocessing
from changebridge.data.pair import Pair, PairStream
from changebridge.data.shards import create_split_shards, write_store
from changebridge.data.sources.discovery import create_single_scene_source, find_pool, find_source
from changebridge.data.sources.scanning import SourceScan
from changebridge.data.sources.scene import Scene, Source
from changebridge.data.sources.specs import DatasetSpec, get_authors
from changebridge.data.splits import assign_splits, find_buffer_tiles
from changebridge.data.store import HELD_OUT_SPLITS, SPLITS, Store
from changebridge.errors import InputError, raise_if_errors
from changebridge.settings import IngestSettings, Settings
from changebridge.utils.filesystem import hash_json
from changebridge.utils.output_directory import OutputDirectory, lock_output_directory, validate_output_directory

OUTPUT_TYPE = "real store"
LEAK_HINT = "to drop the tiles that overlap held-out ones, pass --set ingest.leaks=drop"
METADATA_COLUMNS = ("split", "scene", "block", "top", "left", "height", "width")
MAX_KEY_STEM_LENGTH = 60
MAX_LISTED_LEAKS = 5
# Version 2 fits the value range differently, which does not affect 8-bit imagery.
VALUE_RANGE_ALGORITHM_VERSION = 2
# An earlier release's store is stale if its value range is off by more than this fraction of today's.
VALUE_RANGE_TOLERANCE = 0.1

logger = logging.getLogger(__name__)


def ingest(
    source: str | Path | Sequence[str | Path],
    out: str | Path,
    settings: Settings | None = None,
    *,
    pool: str | Path | None = None,
    labeled_area: str | Path | None = None,
    replace_stale: bool = False,
) -> Path:
    """Validate a dataset, cut it into tiles, and write them as a store. Nothing is written if any file is invalid.

    Args:
        source: A dataset's directory; or the pre image, the post image and the labels (a mask or polygons) of one
            scene.
        out: The store's directory.
        settings: Only the `ingest` section is used.
        pool: Unlabeled imagery, as a directory or one image.
        labeled_area: Polygons around the ground that is labeled, for a source of three files. The ground outside
            them joins the pool.
        replace_stale: Replace a store in `out` that was made from other inputs or settings.

    Returns:
        `out`.

    Raises:
        InputError: With one line for each invalid file.
    """
    ingest_settings = (settings or Settings()).ingest
    source_paths = [Path(source)] if isinstance(source, str | Path) else [Path(path) for path in source]
    output_directory = Path(out)
    validate_output_directory(output_directory, OUTPUT_TYPE, [*source_paths, pool, labeled_area])
    dataset = find_dataset(source_paths, ingest_settings, Path(labeled_area) if labeled_area else None)
    if pool:
        pool_source = find_pool(Path(pool))
        dataset.scenes += pool_source.scenes
        dataset.messages += pool_source.messages
    write_source(dataset, output_directory, ingest_settings, replace_stale=replace_stale)
    return output_directory


def find_dataset(paths: Sequence[Path], settings: IngestSettings, labeled_area: Path | None = None) -> Source:
    """Find the scenes of one directory or of three files, without reading any pixel."""
    if len(paths) == 3:
        pre, post, mask = paths
        return create_single_scene_source(pre, post, mask, labeled_area)
    if len(paths) != 1:
        raise InputError(f"expected one directory, or three files (pre, post and labels); found {len(paths)} paths")
    if labeled_area:
        raise InputError(f"{labeled_area}: a labeled area requires three files (pre, post and labels), not a directory")
    return find_source(paths[0], settings.dataset)


def write_source(
    source: Source,
    output_directory: Path,
    settings: IngestSettings,
    *,
    preprocessing: Preprocessing | None = None,
    replace_stale: bool = False,
) -> None:
    """Scan, split and write the scenes of `source`, and log a summary.

    Args:
        source: The result of discovery.
        output_directory: The store's directory.
        settings: How to read, tile and split the scenes.
        preprocessing: The record of the store that a pool must match. By default, it is fitted to `source`.
        replace_stale: Replace a store that was made from other inputs or settings.
    """
    if settings.swap_dates:
        source = replace(source, scenes=[scene.swap_dates() for scene in source.scenes])
    scan = SourceScan(source, _apply_mask_classes(settings, source.spec), preprocessing)
    if scan.tiles.empty:
        raise_if_errors(scan.errors or [f"{output_directory}: nothing to ingest; no listed pair has a valid pixel"])
    is_placeholder = has_placeholder_georeferencing(scan.tiles)
    descriptors = describe_scanned_tiles(scan.tiles, use_footprints=not is_placeholder)
    tiles = assign_splits(scan.tiles.assign(descriptor=descriptors, source_split=scan.tiles["split"]), settings)
    leak_errors, dropped_leaks = _classify_leaks(source, tiles, settings)
    raise_if_errors([*scan.errors, *leak_errors])
    tiles = tiles.drop(index=list(dropped_leaks))
    buffer_tiles = find_buffer_tiles(tiles, settings.tile)
    tiles = tiles.drop(index=buffer_tiles)
    label_types = _list_label_types(source.scenes[0], has_class_maps=bool(scan.palette))
    _validate_training_split(source, tiles, label_types, dropped_leaks)

    tiles = tiles.assign(key=_build_keys(tiles))
    manifest = Manifest.model_validate(
        {
            "kind": "real" if label_types else "pool",
            "dataset": source.spec.name,
            "tile": settings.tile,
            "labels": label_types,
            "classes": list(scan.palette),
            "palette": list(scan.palette.values()),
            "settings": settings.model_dump(mode="json"),
            "inputs": {"pixels": hash_json(tiles[["key", "digest"]].to_numpy().tolist())},
            "preprocessing": scan.fit_preprocessing(tiles),
            "bands": scan.bands,
            "dropped_as_leaks": len(dropped_leaks),
            "placeholder_georeferencing": is_placeholder,
        }
    )
    shards = []
    for split in SPLITS:
        rows = tiles[tiles["split"] == split]
        iterate_pairs = partial(_iterate_pairs, source, scan, rows, manifest.preprocessing)
        shards += create_split_shards(split, len(rows), iterate_pairs)

    cache_key = {"ingest": settings, "inputs": manifest.inputs}
    version = VALUE_RANGE_ALGORITHM_VERSION if manifest.preprocessing.value_range else 1
    with lock_output_directory(
        output_directory, OUTPUT_TYPE, cache_key, replace_stale, algorithm_version=version
    ) as output:
        if output.is_outdated:
            _check_stored_value_range(output, manifest.preprocessing)
        # A pool keeps the members of format 1, because its fingerprint is in the cache keys of existing models.
        write_store(output, shards, manifest, uniform_members=manifest.kind == "real")

    messages = [
        *_describe_store(source, tiles, Store(output_directory).manifest, scan.bands),
        *scan.messages,
        *source.messages,
        *_describe_dropped_tiles(dropped_leaks, len(buffer_tiles)),
    ]
    for message in messages:
        logger.info(message)
    if is_placeholder:
        logger.warning("All scenes have identical georeferencing, so leakage is checked by content only")


def _apply_mask_classes(settings: IngestSettings, spec: DatasetSpec) -> IngestSettings:
    """Use the dataset's classes, unless the settings say how to read the masks."""
    if not spec.mask_classes or settings.class_names or settings.changed_values:
        return settings
    names, values = zip(*spec.mask_classes.items(), strict=True)
    return settings.model_copy(update={"class_names": names, "class_colors": values})


def _classify_leaks(source: Source, tiles: pd.DataFrame, settings: IngestSettings) -> tuple[list[str], dict[int, str]]:
    """Return the errors for the leaks to refuse, and a message for each row label of `tiles` to drop."""
    drops_leaks = should_drop_leaks(settings, source.spec.name)
    splits, scene_indices = tiles["split"].to_dict(), tiles["scene_index"].to_dict()
    source_splits = tiles["source_split"].fillna("train").to_dict()

    def format_tile(label: int, date: str) -> str:
        return f"{source.scenes[scene_indices[label]].files[date]} ({splits[label]})"

    errors: dict[int, str] = {}
    dropped: dict[int, str] = {}
    for leak in find_leaks(tiles):
        query, reference = leak.query_index, leak.reference_index
        query_date, reference_date = leak.dates or ("pre", "pre")
        message = leak.describe(format_tile(query, query_date), format_tile(reference, reference_date))
        # The user cannot correct an overlap that our own split or pool has created.
        is_carved = source_splits[query] == source_splits[reference] or scene_indices[query] == scene_indices[reference]
        (dropped if drops_leaks or is_carved else errors).setdefault(query, message)
    return ([*errors.values(), LEAK_HINT] if errors else []), dropped


def should_drop_leaks(settings: IngestSettings, dataset: str) -> bool:
    """Return whether leaking tiles are dropped rather than refused. A published dataset must ingest as it is."""
    return settings.leaks == "drop" or get_authors(dataset) is not None


def _list_label_types(scene: Scene, has_class_maps: bool) -> list[str]:
    is_present = {
        "mask": "mask" in scene.files or has_class_maps,
        "direction": "built" in scene.files and "removed" in scene.files,
        "classes": has_class_maps,
        "captions": bool(scene.metadata),
    }
    return [label_type for label_type in is_present if is_present[label_type]]


def _validate_training_split(
    source: Source, tiles: pd.DataFrame, label_types: list[str], dropped_leaks: dict[int, str]
) -> None:
    """Raise `InputError` if no labeled tile is left, or if the training tiles have no change."""
    training = tiles[tiles["split"] == "train"]
    if training.empty and dropped_leaks and any(scene.split in (None, "train") for scene in source.scenes):
        example = next(reversed(dropped_leaks.values()))
        raise InputError(f"{example}; no training tile is left without the {len(dropped_leaks)} that leak")
    if "mask" not in label_types:
        return
    scene = source.scenes[training["scene_index"].iloc[0] if len(training) else 0]
    label_path = scene.files.get("mask") or scene.files["post_classes"]
    if (tiles["split"] == "pool").all():
        raise InputError(f"{scene.files.get('labeled_area', label_path)}: covers no valid pixel of the images")
    if len(training) and not training["changed_pixels"].any():
        location = label_path.parent if len(source.scenes) > 1 else label_path
        raise InputError(f"{location}: the training split has no change at all")


def _build_keys(tiles: pd.DataFrame) -> pd.Series:
    """Build unique keys that are valid filenames and contain no dot, which WebDataset reads as the end of a key."""
    stems: dict[int, str] = {}
    used_stems: set[tuple[str, str]] = set()
    scenes = tiles.groupby("scene_index", sort=False).agg(name=("scene", "first"), splits=("split", set))
    for scene_index, name, splits in scenes.itertuples():
        stem = re.sub(r"[^A-Za-z0-9_-]", "-", name)[:MAX_KEY_STEM_LENGTH]
        if stem != name:
            stem = f"{stem}-{hash_json(name)[:8]}"
        if any((split, stem.lower()) in used_stems for split in splits):
            stem = f"{stem}-{scene_index}"
        stems[scene_index] = stem
        used_stems.update((split, stem.lower()) for split in splits)
    offsets = tiles["top"].map("_{:05d}".format) + tiles["left"].map("_{:05d}".format)
    return tiles["split"] + "-" + tiles["scene_index"].map(stems) + offsets


def _iterate_pairs(
    source: Source, scan: SourceScan, tiles: pd.DataFrame, preprocessing: Preprocessing, span: slice
) -> PairStream:
    rows = tiles.iloc[span]
    with closing(scan.read_tiles(rows, preprocessing)) as tile_layers:
        for row, layers in zip(rows.itertuples(), tile_layers, strict=True):
            metadata = {name: getattr(row, name) for name in METADATA_COLUMNS}
            yield Pair(row.key, layers, metadata | row.georeferencing | source.scenes[row.scene_index].metadata)


def _check_stored_value_range(output: OutputDirectory, preprocessing: Preprocessing) -> None:
    """Discard an earlier release's store if it mapped the imagery to 8 bits with a wrong range."""
    stored_range, fitted_range = Store(output.path).manifest.preprocessing.value_range, preprocessing.value_range
    if stored_range is None or fitted_range is None:
        return
    (stored_low, stored_high), (low, high) = stored_range, fitted_range
    if max(abs(stored_low - low), abs(stored_high - high)) > VALUE_RANGE_TOLERANCE * (high - low):
        output.discard(f"was made with the value range {stored_low:g} to {stored_high:g}, expected {low:g} to {high:g}")


def _describe_store(
    source: Source, tiles: pd.DataFrame, manifest: Manifest, bands: Sequence[Sequence[int]]
) -> list[str]:
    tile_counts = tiles["split"].value_counts()
    split_sizes = ", ".join(f"{tile_counts[split]} {split}" for split in SPLITS if split in tile_counts)
    label_types = ", ".join(manifest.labels) or "none"
    band_names = " or ".join(", ".join(map(str, indices)) for indices in bands)
    if source.scenes[0].band_files:
        band_names = ", ".join(path.stem.rpartition("_")[2] for path in source.scenes[0].band_files["pre"])
    value_range = manifest.preprocessing.value_range
    range_name = "{:g} to {:g}, mapped to 8 bits".format(*value_range) if value_range else "0 to 255"
    messages = [
        f"Found {manifest.dataset}: {len(source.scenes)} scene(s), {split_sizes} tiles; labels: {label_types}",
        f"Bands: {band_names}; value range: {range_name}",
    ]
    source_splits = set(tiles["source_split"])
    if carved_splits := [split for split in HELD_OUT_SPLITS if split in tile_counts and split not in source_splits]:
        messages.append(f"Carved {' and '.join(carved_splits)} from whole scenes or blocks, as the source has none")
    return messages


def _describe_dropped_tiles(dropped_leaks: dict[int, str], buffer_tile_count: int) -> list[str]:
    messages = []
    if dropped_leaks:
        messages.append(f"Dropped {len(dropped_leaks)} tile(s) that overlap held-out tiles, including:")
        messages += [f"  {message}" for message in list(dict.fromkeys(dropped_leaks.values()))[:MAX_LISTED_LEAKS]]
    if buffer_tile_count:
        messages.append(f"Dropped {buffer_tile_count} pool tile(s) that touch held-out tiles")
    return messages
