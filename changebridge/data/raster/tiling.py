"""Cuts the files of a scene into tiles, one row of tiles at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from changebridge.data.pair import CLASS_MAPS, DATES, Layers
from changebridge.data.raster.alignment import select_reference_grid
from changebridge.data.raster.decoding.pixels import Unlabeled, is_changed, is_labeled
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.imagery import AlignedImage, read_images
from changebridge.data.raster.io import open_raster
from changebridge.data.raster.labels import ClassMapSet, CodeReader, LabelSet
from changebridge.data.raster.normalization import ValueRange, convert_to_rgb8
from changebridge.data.raster.sliding_window import pad_to_size
from changebridge.data.raster.vectors import is_vector_file

# (top, left), in pixels.
type TileOffset = tuple[int, int]


@dataclass(frozen=True)
class Tile:
    """An unpadded window of a scene.

    Attributes:
        layers: The dates, shape (H, W, C), in the files' dtype and range; the labels; and "valid", (H, W) bool.
        visible: Shape (H, W), bool: the valid pixels, and those that only `ingest.ignore_values` invalidates.
            The latter keep their imagery, because black outlines would reveal the labels to a detector.
        is_unlabeled: Whether the tile lies wholly outside the labeled area. It then has no label layers.
        georeferencing: "crs" and "transform", or nothing.
    """

    top: int
    left: int
    layers: Layers
    visible: np.ndarray
    is_unlabeled: bool
    georeferencing: dict[str, Any]

    def normalize(self, value_range: ValueRange | None, size: int) -> Layers:
        """Return the layers padded to `size`, with the dates as shape (size, size, 3), uint8."""
        images = {
            date: convert_to_rgb8(self.layers[date], self.visible, value_range) for date in DATES if date in self.layers
        }
        return {name: pad_to_size(pixels, size) for name, pixels in (self.layers | images).items()}


@dataclass(frozen=True)
class SceneReader:
    """The open files of a scene, aligned to `grid`. `open_scene_reader` creates it.

    Attributes:
        has_class_mask: Whether the "mask" layer is a class map, whose class then applies to both dates.
    """

    grid: Grid
    images: dict[str, AlignedImage]
    labels: dict[str, CodeReader]
    has_class_mask: bool

    def read_tiles(self, offsets: Sequence[TileOffset], size: int) -> Iterator[Tile]:
        """Yield the tiles at `offsets`, which are in row-major order."""
        crs = self.grid.crs.to_string() if self.grid.has_transform and self.grid.crs else None
        for top, row_offsets in groupby(offsets, lambda offset: offset[0]):
            lefts = [left for _, left in row_offsets]
            width = min(lefts[-1] + size, self.grid.width) - lefts[0]
            window = Window(lefts[0], top, width, min(size, self.grid.height - top))
            row_images, row_has_data = read_images(self.images, window)
            row_codes = {name: read_codes(window) for name, read_codes in self.labels.items()}
            for left in lefts:
                columns = np.s_[:, left - lefts[0] : left - lefts[0] + size]
                images = {date: np.ascontiguousarray(pixels[columns]) for date, pixels in row_images.items()}
                codes = {name: layer_codes[columns] for name, layer_codes in row_codes.items()}
                georeferencing = {}
                if self.grid.has_transform:
                    transform = self.grid.get_window_transform(Window(left, top, 1, 1))
                    georeferencing = {"crs": crs, "transform": list(transform)[:6]}
                yield self._create_tile((top, left), images, row_has_data[columns].copy(), codes, georeferencing)

    def _create_tile(
        self, offset: TileOffset, images: Layers, has_data: np.ndarray, codes: Layers, georeferencing: dict[str, Any]
    ) -> Tile:
        if "valid" in codes:
            has_data &= is_changed(codes.pop("valid"))
        visible = has_data.copy()
        if "labeled_area" in codes:
            visible &= is_changed(codes.pop("labeled_area"))
        for layer_codes in codes.values():
            visible &= layer_codes != Unlabeled.OUTSIDE.value
        if not visible.any():
            return Tile(*offset, images | {"valid": has_data}, has_data, True, georeferencing)

        valid = visible.copy()
        for layer_codes in codes.values():
            valid &= is_labeled(layer_codes)
            visible &= layer_codes != Unlabeled.NODATA.value
            visible &= layer_codes != Unlabeled.TRANSPARENT.value
        if self.has_class_mask:
            codes |= dict.fromkeys(CLASS_MAPS, codes["mask"])
        labels = {
            name: layer_codes * valid if name in CLASS_MAPS else (layer_codes > 0) & valid
            for name, layer_codes in codes.items()
        }
        if "mask" not in labels and "pre_classes" in labels:
            labels["mask"] = (labels["pre_classes"] > 0) | (labels["post_classes"] > 0)
        return Tile(*offset, images | labels | {"valid": valid}, visible, False, georeferencing)


@contextmanager
def open_scene_reader(
    files: Mapping[str, Path],
    band_files: Mapping[str, Sequence[Path]],
    label_sets: Mapping[str, LabelSet],
    bands: Sequence[int] | None,
) -> Iterator[SceneReader]:
    """Open the files of a scene and align them.

    Args:
        files: The file of each layer: the dates, the labels, and optionally "valid" and "labeled_area".
        band_files: The red, green and blue files of each date that has a file for each band.
        label_sets: The decoder of each layer other than the dates.
        bands: The 1-based red, green and blue bands; `None` selects them from each file's metadata.

    Raises:
        InputError: A file is unreadable, or cannot be aligned with the others.
    """
    with ExitStack() as stack:
        image_rasters = {
            date: [stack.enter_context(open_raster(path)) for path in band_files.get(date, [files[date]])]
            for date in files
            if date in DATES
        }
        label_paths = {name: path for name, path in files.items() if name not in DATES}
        label_rasters = {
            name: stack.enter_context(open_raster(path))
            for name, path in label_paths.items()
            if not is_vector_file(path)
        }
        rasters = [raster for date_rasters in image_rasters.values() for raster in date_rasters]
        # The labels of OSCD, which has a file for each band, have no georeferencing.
        grid = select_reference_grid([*rasters, *label_rasters.values()], prefer_first=bool(band_files))
        images = {date: AlignedImage(date_rasters, grid, bands) for date, date_rasters in image_rasters.items()}
        labels = {
            name: label_sets[name].create_reader(label_rasters.get(name, path), grid)
            for name, path in label_paths.items()
        }
        has_class_mask = "mask" in labels and isinstance(label_sets["mask"], ClassMapSet)
        yield SceneReader(grid, images, labels, has_class_mask)
