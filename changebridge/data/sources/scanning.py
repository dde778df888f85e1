"""Reads a whole source before anything is written, so that all its errors are reported together."""

import hashlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from changebridge.data.leakage.signatures import compute_signature
from changebridge.data.manifest import Preprocessing
from changebridge.data.pair import CLASS_MAPS, DATES, Layers
from changebridge.data.raster.decoding.class_maps import Palette, create_palette
from changebridge.data.raster.decoding.masks import KnownValues
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.labels import ClassMapSet, LabelSet, MaskSet, map_collecting_errors
from changebridge.data.raster.normalization import fit_value_range, sample_pixels, validate_units
from changebridge.data.raster.tiling import SceneReader, Tile, TileOffset, open_scene_reader
from changebridge.data.raster.vectors import is_vector_file
from changebridge.data.sources.scene import Scene, Source
from changebridge.errors import collect_errors, raise_if_errors
from changebridge.settings import IngestSettings

# One task reads about this many tiles at most, so that a single mosaic still uses every core.
TILES_PER_TASK = 256
# The pixels that are sampled for the value range: about SAMPLE_SIZE for each date, and no fewer for each tile.
SAMPLE_SIZE = 1_000_000
MIN_TILE_SAMPLE_SIZE = 128
# The 8-bit tiles of a source up to this size stay in memory, at about 9 bytes a pixel, so they are decoded only once.
MAX_CACHED_PIXELS = 2**26


@dataclass(frozen=True)
class SceneHeader:
    """What the headers of a scene's files say."""

    grid: Grid
    bands: set[tuple[int, ...]]


class SourceScan:
    """Validates every file of a source, and lists its tiles.

    Args:
        preprocessing: The record of a store that the imagery must match. It overrides `bands` and `stretch`.

    Attributes:
        errors: One message for each problem, those of discovery included.
        tiles: One row for each tile that has data, with the columns scene_index, scene, split, top, left, height,
            width, changed_pixels, valid_pixels, digest, georeferencing and signatures. A tile outside its scene's
            labeled area has the split "pool".
        palette: The color of each class; empty if there are no class maps.
        bands: The distinct band selections of the images.
        messages: Lines for the summary.
    """

    def __init__(self, source: Source, settings: IngestSettings, preprocessing: Preprocessing | None = None) -> None:
        self.settings = settings
        self.scenes = source.scenes
        self.errors = list(source.errors)
        self.palette: Palette = {}
        self._requested = preprocessing or Preprocessing(bands=settings.bands, value_range=settings.stretch)
        self._is_user_range = settings.stretch is not None
        self._samples: dict[tuple[int, int, int], dict[str, np.ndarray]] = {}
        self._cached_tiles: dict[tuple[int, int, int], Tile] = {}
        self._label_sets = self._scan_labels(source)

        scene_indices = [index for index, scene in enumerate(self.scenes) if self._has_readable_labels(scene)]
        self._headers = dict(map_collecting_errors(self._read_header, scene_indices, "checking headers", self.errors))
        self.bands = sorted({bands for header in self._headers.values() for bands in header.bands})
        pixel_count = sum(header.grid.height * header.grid.width for header in self._headers.values())
        self._is_cacheable = pixel_count <= MAX_CACHED_PIXELS
        self._sample_fraction = max(SAMPLE_SIZE / max(pixel_count, 1), MIN_TILE_SAMPLE_SIZE / settings.tile**2)

        results = map_collecting_errors(self._scan_tiles, list(self._iterate_tasks()), "checking pixels", self.errors)
        self.tiles = pd.DataFrame([row for _, rows in results for row in rows])
        self.messages: list[str] = []
        if not self.tiles.empty:
            self.messages += self._describe_labeled_area()
            self._check_unchanged_pixels()

    def _scan_labels(self, source: Source) -> dict[str, LabelSet]:
        """Create the decoder of each label layer, and set `palette`."""
        settings, spec = self.settings, source.spec
        paths_by_layer: dict[str, list[Path]] = defaultdict(list)
        splits = {}
        for scene in self.scenes:
            for layer, path in scene.files.items():
                if layer not in DATES:
                    paths_by_layer[layer].append(path)
                    splits[path] = scene.split

        class_layers = [layer for layer in CLASS_MAPS if layer in paths_by_layer]
        palette = dict(spec.palette) if class_layers else {}
        if settings.class_names:
            palette = create_palette(settings.class_names, settings.rgb_class_colors)
        has_polygons = any(map(is_vector_file, paths_by_layer.get("mask", ())))
        has_class_attribute = has_polygons and settings.class_attribute and not settings.changed_values
        if not class_layers and (settings.class_names or has_class_attribute):
            class_layers = ["mask"]

        label_sets: dict[str, LabelSet] = {}
        for layer, paths in paths_by_layer.items():
            if layer in class_layers:
                label_sets[layer] = class_maps = ClassMapSet(paths, palette, settings)
                self.palette = class_maps.palette
            elif layer == "mask":
                known_values = KnownValues(spec.changed_values, spec.unchanged_values)
                label_sets[layer] = MaskSet(paths, settings, known_values=known_values, splits=splits)
            else:
                # These two layers mark an extent, to which the settings of label values do not apply.
                layer_settings = None if layer in ("valid", "labeled_area") else settings
                label_sets[layer] = MaskSet(paths, layer_settings, is_ground_truth=False, splits=splits)
            self.errors += label_sets[layer].errors
        return label_sets

    def _has_readable_labels(self, scene: Scene) -> bool:
        return all(
            self._label_sets[layer].is_readable(path) for layer, path in scene.files.items() if layer not in DATES
        )

    def _open_scene(self, scene_index: int) -> AbstractContextManager[SceneReader]:
        scene = self.scenes[scene_index]
        return open_scene_reader(scene.files, scene.band_files, self._label_sets, self._requested.bands)

    def _read_header(self, scene_index: int) -> SceneHeader:
        with self._open_scene(scene_index) as reader:
            return SceneHeader(reader.grid, {image.bands for image in reader.images.values()})

    def _iterate_tasks(self) -> Iterator[tuple[int, list[TileOffset]]]:
        tile_size = self.settings.tile
        for scene_index, header in self._headers.items():
            tops, lefts = range(0, header.grid.height, tile_size), range(0, header.grid.width, tile_size)
            for task_tops in batched(tops, max(TILES_PER_TASK // len(lefts), 1), strict=False):
                yield scene_index, [(top, left) for top in task_tops for left in lefts]

    def _scan_tiles(self, task: tuple[int, list[TileOffset]]) -> list[dict[str, Any]]:
        scene_index, offsets = task
        rows = []
        with self._open_scene(scene_index) as reader:
            for tile in reader.read_tiles(offsets, self.settings.tile):
                valid = tile.layers["valid"]
                if not valid.any():
                    continue
                rows.append(self._describe_tile(scene_index, tile))
                if self._is_cacheable and all(image.is_8_bit for image in reader.images.values()):
                    self._cached_tiles[scene_index, tile.top, tile.left] = tile
                self._samples[scene_index, tile.top, tile.left] = {
                    date: sample_pixels(tile.layers[date], valid, self._sample_fraction)
                    for date, image in reader.images.items()
                    if not image.is_8_bit
                }
        return rows

    def _describe_tile(self, scene_index: int, tile: Tile) -> dict[str, Any]:
        scene, layers, valid = self.scenes[scene_index], tile.layers, tile.layers["valid"]
        # This digest is part of every store's cache key, so changing it would make existing stores stale.
        digest = hashlib.sha256(repr((scene.name, scene.metadata, tile.georeferencing, valid.shape)).encode())
        for name in sorted(layers):
            digest.update(layers[name].data)
        return {
            "scene_index": scene_index,
            "scene": scene.name,
            "split": "pool" if tile.is_unlabeled else scene.split,
            "top": tile.top,
            "left": tile.left,
            "height": valid.shape[0],
            "width": valid.shape[1],
            "changed_pixels": np.count_nonzero(layers["mask"]) if "mask" in layers else 0,
            "valid_pixels": np.count_nonzero(valid),
            "digest": digest.hexdigest(),
            "georeferencing": tile.georeferencing,
            "signatures": {date: compute_signature(layers[date], tile.visible) for date in DATES if date in layers},
        }

    def _check_unchanged_pixels(self) -> None:
        """Report polygons or class maps that leave nothing unchanged. `MaskSet` does the same for mask files."""
        tiles = self.tiles[self.tiles["split"] != "pool"]
        is_all_changed = len(tiles) > 0 and (tiles["changed_pixels"] == tiles["valid_pixels"]).all()
        if is_all_changed and not self.errors and not self.settings.changed_values:
            files = self.scenes[tiles["scene_index"].iloc[0]].files
            path = files.get("mask") or files["pre_classes"]
            self.errors.append(
                f"{path}: the labels have no unchanged pixel; unchanged ground needs class 0 rather than nodata, "
                "and no polygon"
            )

    def _describe_labeled_area(self) -> Iterator[str]:
        """Yield how much ground polygons leave unchanged, and how much unlabeled ground becomes the pool."""
        tiles = self.tiles
        is_pool_scene = tiles["scene_index"].map(lambda index: self.scenes[index].split == "pool")
        is_pool = tiles["split"] == "pool"
        has_unbounded_polygons = tiles["scene_index"].map(lambda index: _has_unbounded_polygons(self.scenes[index]))
        if len(unbounded := tiles[has_unbounded_polygons]):
            unchanged_pixels = unbounded["valid_pixels"] - unbounded["changed_pixels"]
            fraction = unchanged_pixels.sum() / unbounded["valid_pixels"].sum()
            yield (
                f"All ground outside the polygons is taken as unchanged: {self._format_area(unchanged_pixels)}, "
                f"{fraction:.1%} of the imagery. If only part of it was labeled, give that part as --labeled-area"
            )
        if len(unlabeled := tiles[is_pool & ~is_pool_scene]):
            area = self._format_area(unlabeled["valid_pixels"])
            yield f"Ground outside the labeled area becomes the pool: {len(unlabeled)} tile(s), {area}"

    def _format_area(self, pixel_counts: pd.Series) -> str:
        """Format the total area of `pixel_counts`, which has the index of `tiles`."""
        square_meters = 0.0
        for scene_index, pixel_count in pixel_counts.groupby(self.tiles["scene_index"]).sum().items():
            pixel_area = self._headers[scene_index].grid.compute_pixel_area()
            if pixel_area is None:
                return f"{pixel_counts.sum():,} px"
            square_meters += pixel_count * pixel_area
        return f"{square_meters / 1e6:,.2f} km²" if square_meters >= 1e6 else f"{square_meters:,.0f} m²"

    def _collect_samples(self, tiles: pd.DataFrame) -> dict[int, dict[Path, np.ndarray]]:
        """Return, by scene index and file, the sampled pixels, shape (N, C), of the images that are not 8-bit."""
        parts: dict[int, dict[Path, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for scene_index, top, left in tiles[["scene_index", "top", "left"]].itertuples(index=False):
            for date, sample in self._samples[scene_index, top, left].items():
                parts[scene_index][self.scenes[scene_index].files[date]].append(sample)
        return {
            scene_index: {path: np.concatenate(samples) for path, samples in scene_parts.items()}
            for scene_index, scene_parts in parts.items()
        }

    def fit_preprocessing(self, tiles: pd.DataFrame) -> Preprocessing:
        """Determine the value range, from training tiles if there are any, so that held-out data does not affect it.

        Args:
            tiles: Rows of `self.tiles`, with their final splits.

        Raises:
            InputError: An image is in other units than the rest.
        """
        samples = self._collect_samples(tiles)
        if not samples:
            return Preprocessing(bands=self._requested.bands)
        value_range = self._requested.value_range
        if value_range is None:
            training_samples = self._collect_samples(tiles[tiles["split"] == "train"]) or samples
            value_range = fit_value_range([sample for scene in training_samples.values() for sample in scene.values()])
        errors: list[str] = []
        for scene_samples in samples.values():
            with collect_errors(errors):
                validate_units(scene_samples, value_range, is_user_range=self._is_user_range)
        raise_if_errors(errors)
        return Preprocessing(bands=self._requested.bands, value_range=value_range)

    def read_tiles(self, rows: pd.DataFrame, preprocessing: Preprocessing) -> Generator[Layers]:
        """Yield the layers of each of `rows`, padded to the tile size, with the dates as (H, W, 3) uint8."""
        tile_size = self.settings.tile
        locations = rows[["scene_index", "top", "left"]].to_numpy().tolist()
        if all(tuple(location) in self._cached_tiles for location in locations):
            for scene_index, top, left in locations:
                yield self._cached_tiles[scene_index, top, left].normalize(preprocessing.value_range, tile_size)
            return
        for scene_index, scene_locations in groupby(locations, lambda location: location[0]):
            with self._open_scene(scene_index) as reader:
                for tile in reader.read_tiles([(top, left) for _, top, left in scene_locations], tile_size):
                    yield tile.normalize(preprocessing.value_range, tile_size)


def _has_unbounded_polygons(scene: Scene) -> bool:
    return "mask" in scene.files and is_vector_file(scene.files["mask"]) and "labeled_area" not in scene.files
