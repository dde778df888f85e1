"""Measures what a mask file contains, as the evidence from which its encoding is inferred."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from rasterio.windows import Window

from changebridge.data.raster.decoding.pixels import Unlabeled, pack_colors, read_label_pixels
from changebridge.data.raster.io import Raster
from changebridge.data.raster.metadata import has_lossy_compression
from changebridge.settings import IngestSettings

ROW_COUNT = 512
MAX_DISTINCT_VALUES = 1000
# JPEG ringing and antialiasing stay within one 8 px block of an edge.
EDGE_RADIUS = 8
# Values up to MAX_INDEX_VALUE can be class indices. Those between the next two are gray.
MAX_INDEX_VALUE = 15
MAX_DARK_VALUE = 63
MIN_BRIGHT_VALUE = 192


@dataclass
class MaskStatistics:
    """The contents of one mask file.

    Attributes:
        value_counts: The pixel count of each labeled value.
        unlabeled_counts: The pixel count of each `Unlabeled` member.
        colors: The packed colors other than black, in windows that have a single nonzero value.
        solid_index_count: Pixels inside regions of possible class indices, as opposed to isolated noise.
        solid_gray_count: Pixels inside gray regions that are wider than an edge.
        wide_intermediate_count: Pixels that are neither 0 nor 255, in regions at least 2 px wide.
        off_edge_count: Pixels that are neither 0 nor 255, and lie on no edge between dark and bright.
    """

    path: Path
    is_lossy: bool
    has_palette: bool
    nodata: float | None
    value_counts: Counter[float] = field(default_factory=Counter)
    unlabeled_counts: Counter[float] = field(default_factory=Counter)
    colors: set[int] = field(default_factory=set)
    solid_index_count: int = 0
    solid_gray_count: int = 0
    wide_intermediate_count: int = 0
    off_edge_count: int = 0

    @property
    def nonzero_values(self) -> set[float]:
        return self.value_counts.keys() - {0}

    @property
    def has_8_bit_values(self) -> bool:
        return all(0 <= value <= 255 and float(value).is_integer() for value in self.value_counts)

    def count_pixels(self, low: float, high: float) -> int:
        """Count the labeled pixels whose value is in [low, high]."""
        return sum(count for value, count in self.value_counts.items() if low <= value <= high)

    def count_unlabeled(self, *reasons: Unlabeled) -> int:
        """Count the pixels that are unlabeled for one of `reasons`."""
        return sum(self.unlabeled_counts[reason] for reason in reasons)


def _count_values(values: np.ndarray) -> dict[float, int]:
    if values.dtype == np.uint8 and values.size:
        histogram = cv2.calcHist([np.ascontiguousarray(values)], [0], None, [256], [0, 256]).ravel()
        distinct_values = np.flatnonzero(histogram)
        counts = histogram[distinct_values].astype(int)
    else:
        distinct_values, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct_values[:MAX_DISTINCT_VALUES].tolist(), counts.tolist(), strict=False))


def _erode_mask(mask: np.ndarray, size: int) -> np.ndarray:
    return cv2.erode(mask.astype(np.uint8), np.ones((size, size), np.uint8))


def measure_intermediate_values(raster: Raster, settings: IngestSettings, statistics: MaskStatistics) -> None:
    """Fill in the counts that tell noise and soft edges from regions of a third class."""
    if statistics.nonzero_values in (set(), {1}, {255}) or not statistics.has_8_bit_values:
        return
    edge_kernel = np.ones((2 * EDGE_RADIUS + 1, 2 * EDGE_RADIUS + 1), np.uint8)
    for window in raster.grid.iterate_row_windows(ROW_COUNT):
        top = max(window.row_off - EDGE_RADIUS, 0)
        bottom = min(window.row_off + window.height + EDGE_RADIUS, raster.grid.height)
        pixels = read_label_pixels(raster, Window(0, top, window.width, bottom - top), settings)
        values = np.where(pixels.status == 0, pixels.values, 0).astype(np.uint8)
        is_index = (values > 0) & (values <= MAX_INDEX_VALUE)
        is_gray = (values > MAX_DARK_VALUE) & (values < MIN_BRIGHT_VALUE)
        is_near_bright = cv2.dilate(values, edge_kernel) >= MIN_BRIGHT_VALUE
        is_near_dark = cv2.erode(values, edge_kernel) <= MAX_DARK_VALUE
        is_intermediate = (values > 0) & (values < 255)
        is_off_edge = is_intermediate & ~(is_near_bright & is_near_dark)
        rows = slice(window.row_off - top, window.row_off - top + window.height)
        statistics.solid_index_count += int(_erode_mask(is_index, 2)[rows].sum())
        statistics.solid_gray_count += int(_erode_mask(is_gray, 5)[rows].sum())
        statistics.wide_intermediate_count += int(_erode_mask(is_intermediate, 2)[rows].sum())
        statistics.off_edge_count += int(is_off_edge[rows].sum())


def compute_mask_statistics(raster: Raster, settings: IngestSettings) -> MaskStatistics:
    """Count the values of a whole mask file, in windows. `measure_intermediate_values` completes the result."""
    has_palette = raster.color_table is not None
    statistics = MaskStatistics(raster.path, has_lossy_compression(raster.dataset), has_palette, raster.dataset.nodata)
    for window in raster.grid.iterate_row_windows(ROW_COUNT):
        pixels = read_label_pixels(raster, window, settings)
        values, is_visible = pixels.values, pixels.status == 0
        if not is_visible.all():
            statistics.unlabeled_counts.update(_count_values(pixels.status[~is_visible]))
            values = values[is_visible]
        value_counts = _count_values(values)
        if len(statistics.value_counts) < MAX_DISTINCT_VALUES:
            statistics.value_counts.update(value_counts)
        if pixels.colors.shape[2] == 3 and not statistics.is_lossy and len(value_counts.keys() - {0}) == 1:
            colors = pixels.colors[is_visible & (pixels.values > 0)]
            statistics.colors.update(np.unique(pack_colors(colors)).tolist())
    return statistics
