"""Selects one pixel grid for the files of a scene, and reads each file on that grid."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from rasterio import warp, windows
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.transform import from_gcps
from rasterio.windows import Window

from changebridge.data.raster.grid import Grid
from changebridge.data.raster.io import Raster
from changebridge.errors import InputError

# Grids that agree within this many pixels are copied without resampling.
MAX_MISALIGNMENT = 0.5
WARP_BLOCK_SIZE = 256
MAX_SOURCE_BLOCK_SIZE = 2048

# Maps a window to its pixels, shape (H, W, C), and its valid mask, shape (H, W), bool.
type WindowReader = Callable[[Window], tuple[np.ndarray, np.ndarray]]


def _map_window(window: Window, source: Grid, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return 3x3 points that span `window` as (column, row), shape (9, 2): on `source`, and on `target`."""
    points = np.array(list(product((0, 0.5, 1), repeat=2))) * (window.width, window.height)
    points += (window.col_off, window.row_off)
    map_points = np.column_stack(source.transform * tuple(points.T))
    return points, target.convert_to_pixels(map_points, source.crs)


def _find_pixel_offset(source: Grid, target: Grid) -> tuple[int, int] | None:
    """Return the (column, row) on `source` of the origin of `target`; `None` unless they differ by only a shift."""
    if not (source.has_transform and target.has_transform):
        return 0, 0
    target_points, source_points = _map_window(target.full_window, target, source)
    shifts = source_points - target_points
    offset = shifts.mean(axis=0).round()
    return (int(offset[0]), int(offset[1])) if np.abs(shifts - offset).max() <= MAX_MISALIGNMENT else None


def _is_same_grid(first: Grid, second: Grid) -> bool:
    """Compare two grids, approximating control points by a transform."""
    first, second = (replace(grid, transform=from_gcps(grid.gcps)) if grid.gcps else grid for grid in (first, second))
    try:
        return first.shape == second.shape and _find_pixel_offset(first, second) == (0, 0)
    except InputError:
        return False


def select_reference_grid(rasters: Sequence[Raster], *, prefer_first: bool = False) -> Grid:
    """Select the grid to which the files of a scene are aligned: that of the first georeferenced one.

    A file without a transform cannot be resampled, so the reference must have its size.

    Args:
        rasters: The files, in order of preference.
        prefer_first: Whether such a file is known to lie on the first grid of its size, if there are several.

    Raises:
        InputError: The location of a file without a transform is unknown or ambiguous.
    """
    located = [raster for raster in rasters if raster.grid.has_transform]
    unlocated = [raster for raster in rasters if not raster.grid.has_transform]
    if not unlocated:
        return located[0].grid
    candidates = [raster for raster in located if raster.grid.shape == unlocated[0].grid.shape]
    georeferenced = [raster for raster in rasters if raster.grid.is_georeferenced]
    reference = (candidates or located or georeferenced or rasters)[0]
    for raster in unlocated:
        if raster.grid.shape != reference.grid.shape:
            raise InputError(
                f"{raster.path}: size is {raster.grid.width}x{raster.grid.height} px, "
                f"but {reference.path} is {reference.grid.width}x{reference.grid.height}"
            )
        if raster.grid.gcps and not _is_same_grid(raster.grid, reference.grid):
            raise InputError(
                f"{raster.path}: its control points disagree with the georeferencing of {reference.path}; "
                "orthorectify the files first, with gdalwarp for example"
            )
    for raster in candidates[1:]:
        if not prefer_first and not _is_same_grid(raster.grid, reference.grid):
            raise InputError(
                f"{unlocated[0].path}: has no georeferencing, and {reference.path} and {raster.path} lie on "
                "different grids of its size; give it the georeferencing of one of them"
            )
    return reference.grid


class AlignedReader:
    """Reads windows of the `target` grid from a file on the `source` grid.

    Decoded pixels are warped, rather than the file through a WarpedVRT: that would take a near infrared band for
    alpha, and would ignore the mask band of a file that also has a nodata value.

    Args:
        path: The file's path, for error messages.
        read_source: Reads a window of `source`.

    Raises:
        InputError: The grids do not overlap, or cannot be related.
    """

    def __init__(
        self, path: Path, read_source: WindowReader, source: Grid, target: Grid, resampling: Resampling
    ) -> None:
        self._read_source = read_source
        self._source = source
        self._target = target
        self._resampling = resampling
        if not (source.has_transform and target.has_transform):
            if source.shape != target.shape:
                raise InputError(
                    f"{path}: size is {source.width}x{source.height} px, expected {target.width}x{target.height}"
                )
            self._offset: tuple[int, int] | None = (0, 0)
            return
        try:
            self._offset = _find_pixel_offset(source, target)
            footprint = self._get_source_window(target.full_window)
        except InputError as error:
            raise InputError(f"{path}: its CRS {source.crs} cannot be aligned with the CRS {target.crs}") from error
        if not windows.intersect(footprint, source.full_window):
            raise InputError(f"{path}: does not overlap the other files of its scene; check its CRS and transform")
        self._scale = max(footprint.width, footprint.height) / max(target.shape)

    def _get_source_window(self, window: Window, margin: int = 0) -> Window:
        _, points = _map_window(window, self._target, self._source)
        left, top = (np.floor(points.min(axis=0)) - margin).astype(int).tolist()
        right, bottom = (np.ceil(points.max(axis=0)) + margin).astype(int).tolist()
        return Window(left, top, right - left, bottom - top)

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels, shape (H, W, C), and the valid mask, shape (H, W), which is false outside the file."""
        if self._offset is None:
            return self._read_warped(window)
        left, top = window.col_off + self._offset[0], window.row_off + self._offset[1]
        return self._read_padded(Window(left, top, window.width, window.height))

    def _allocate_output(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        first_pixel, _ = self._read_source(Window(0, 0, 1, 1))
        shape = (window.height, window.width)
        return np.zeros((*shape, first_pixel.shape[2]), first_pixel.dtype), np.zeros(shape, bool)

    def _read_padded(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Read a source window that may extend past the file."""
        if not windows.intersect(window, self._source.full_window):
            return self._allocate_output(window)
        overlap = window.intersection(self._source.full_window)
        pixels, valid = self._read_source(overlap)
        if overlap == window:
            return pixels, valid
        top, left = overlap.row_off - window.row_off, overlap.col_off - window.col_off
        padding = [(top, window.height - overlap.height - top), (left, window.width - overlap.width - left)]
        return np.pad(pixels, [*padding, (0, 0)]), np.pad(valid, padding)

    def _read_warped(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Warp fixed blocks, so that a pixel's value does not depend on `window` and memory use is bounded."""
        pixels, valid = self._allocate_output(window)
        size = int(np.clip(MAX_SOURCE_BLOCK_SIZE / self._scale, 1, WARP_BLOCK_SIZE))
        tops = range(window.row_off // size * size, window.row_off + window.height, size)
        lefts = range(window.col_off // size * size, window.col_off + window.width, size)
        for top, left in product(tops, lefts):
            block = Window(left, top, size, size)
            warped = self._warp_block(block)
            if warped is None:
                continue
            overlap = block.intersection(window)
            warped = warped[_get_relative_slices(overlap, block)]
            destination = _get_relative_slices(overlap, window)
            valid[destination] = ~np.isnan(warped).any(axis=2)
            warped = np.nan_to_num(warped)
            pixels[destination] = warped if pixels.dtype.kind == "f" else warped.round()
        return pixels, valid

    def _warp_block(self, block: Window) -> np.ndarray | None:
        """Return shape (H, W, C), float32, with NaN where there is no data; `None` if `block` is outside the file."""
        source_window = self._get_source_window(block, margin=int(self._scale) + 2)
        if not windows.intersect(source_window, self._source.full_window):
            return None
        source_window = source_window.intersection(self._source.full_window)
        pixels, valid = self._read_source(source_window)
        source = np.where(valid, pixels.transpose(2, 0, 1), np.nan).astype(np.float32)
        destination = np.empty((len(source), block.height, block.width), np.float32)
        # A file without a CRS shares the other's. If neither has one, any CRS gives the same result.
        default_crs = self._source.crs or self._target.crs or CRS.from_epsg(3857)
        warp.reproject(
            source,
            destination,
            src_transform=self._source.get_window_transform(source_window),
            src_crs=default_crs,
            src_nodata=np.nan,
            dst_transform=self._target.get_window_transform(block),
            dst_crs=self._target.crs or default_crs,
            dst_nodata=np.nan,
            resampling=self._resampling,
        )
        return destination.transpose(1, 2, 0)


def _get_relative_slices(window: Window, parent: Window) -> tuple[slice, slice]:
    """Return the slices that select `window` from the array of `parent`."""
    top, left = window.row_off - parent.row_off, window.col_off - parent.col_off
    return np.s_[top : top + window.height, left : left + window.width]
