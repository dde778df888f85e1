"""Reads windows of a raster file, upright, with the mask of the pixels that hold data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from changebridge.data.raster.drivers import open_dataset
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.metadata import find_rgb_bands, read_exif_orientation
from changebridge.errors import InputError

MAX_SIDE = 100_000
MAX_PIXELS = 2_000_000_000
# Conventional fill values, which count as nodata without a tag. So does any magnitude above MAX_MAGNITUDE.
FILL_VALUES = (-9999, -32767, -32768, -99999)
MAX_MAGNITUDE = 1e20
ALPHA_SAMPLE_SIZE = 2**20


class Raster:
    """An open raster file. Windows and arrays refer to the image after its EXIF orientation is applied.

    Attributes:
        grid: The size and the georeferencing.
        color_table: RGBA colors by palette index, shape (N, 4), uint8; `None` unless the file has a palette.
        dtype: The dtype that `read_rgb` returns.
    """

    def __init__(self, path: Path, dataset: DatasetReader) -> None:
        self.path = path
        self.dataset = dataset
        self.grid = Grid.from_dataset(dataset)
        # Georeferencing refers to the stored pixels, so it overrides the orientation.
        orientation = 1 if self.grid.is_georeferenced else read_exif_orientation(path, dataset)
        self._flips_rows = orientation in (3, 4, 6, 7)
        self._flips_columns = orientation in (2, 3, 7, 8)
        self._transposes = orientation >= 5
        if self._transposes:
            self.grid = replace(self.grid, height=dataset.width, width=dataset.height)
        self.dtype = np.dtype(dataset.dtypes[0])
        self.color_table: np.ndarray | None = None
        if dataset.colorinterp[0] == ColorInterp.palette:
            colors = dataset.colormap(1)
            self.color_table = np.zeros((max(256, len(colors)), 4), np.uint8)
            self.color_table[list(colors)] = list(colors.values())
            self.dtype = np.dtype(np.uint8)

    def select_bands(self, bands: Sequence[int] | None = None) -> tuple[int, ...]:
        """Return the 1-based `bands` after validating them; by default, the file's RGB bands or its gray band."""
        if not bands:
            return self._default_bands
        if max(bands) > self.dataset.count:
            raise InputError(
                f"{self.path}: has {self.dataset.count} band(s), but ingest.bands asks for band {max(bands)}"
            )
        return tuple(bands)

    @cached_property
    def _default_bands(self) -> tuple[int, ...]:
        return find_rgb_bands(self.dataset)

    @cached_property
    def alpha_band(self) -> int | None:
        """The index of the band that is tagged as alpha."""
        return self.dataset.count if self.dataset.colorinterp[-1] == ColorInterp.alpha else None

    def _get_stored_window(self, window: Window | None) -> Window:
        left, top, width, height = (window or self.grid.full_window).flatten()
        if self._transposes:
            left, top, width, height = top, left, height, width
        if self._flips_rows:
            top = self.dataset.height - top - height
        if self._flips_columns:
            left = self.dataset.width - left - width
        return Window(left, top, width, height)

    def _orient_array(self, array: np.ndarray) -> np.ndarray:
        if self._flips_rows:
            array = array[::-1]
        if self._flips_columns:
            array = array[:, ::-1]
        return np.ascontiguousarray(array.swapaxes(0, 1) if self._transposes else array)

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except RasterioError as error:
            raise InputError(f"{self.path}: truncated or damaged") from error

    def read_bands(self, bands: Sequence[int], window: Window | None = None) -> np.ndarray:
        """Read stored values, or palette indices: shape (H, W, len(bands)), in the file's dtype."""
        stored_window = self._get_stored_window(window)
        pixels = np.empty((stored_window.height, stored_window.width, len(bands)), self.dataset.dtypes[0])
        with self._translate_read_errors():
            self.dataset.read(list(bands), window=stored_window, out=pixels.transpose(2, 0, 1))
        return self._orient_array(pixels)

    def read_rgb(self, window: Window | None = None, bands: Sequence[int] | None = None) -> np.ndarray:
        """Read colors: shape (H, W, 3), or (H, W, 1) for grayscale, of `self.dtype` and in the file's range."""
        if self.color_table is not None:
            return self.color_table[:, :3].take(self.read_bands([1], window)[..., 0], axis=0, mode="clip")
        return self.read_bands(self.select_bands(bands), window)

    def read_alpha(self, window: Window | None = None) -> np.ndarray | None:
        """Read the alpha band or the palette's alpha, shape (H, W); `None` if the file has neither."""
        if self.alpha_band:
            return self.read_bands([self.alpha_band], window)[..., 0]
        if self.color_table is not None:
            return self.color_table[:, 3].take(self.read_bands([1], window)[..., 0], mode="clip")
        return None

    def read_mask_band(self, window: Window | None = None) -> np.ndarray | None:
        """Read the internal or sidecar mask: shape (H, W), bool, true for data; `None` if the file has none."""
        if self.dataset.mask_flag_enums[0] not in ([MaskFlags.per_dataset], []):
            return None
        with self._translate_read_errors():
            return self._orient_array(self.dataset.read_masks(1, window=self._get_stored_window(window)) > 0)

    def find_nodata(self, pixels: np.ndarray, bands: Sequence[int]) -> np.ndarray:
        """Find the pixels in which every band has its tagged nodata value.

        Args:
            pixels: The result of `read_bands(bands)`, shape (H, W, C).

        Returns:
            Shape (H, W), bool.
        """
        nodata_values = [self.dataset.nodatavals[band - 1] for band in bands]
        if None in nodata_values:
            return np.zeros(pixels.shape[:2], bool)
        return np.logical_and.reduce([pixels[..., index] == value for index, value in enumerate(nodata_values)])

    @cached_property
    def _alpha_is_transparency(self) -> bool:
        """GDAL tags any fourth 8-bit band as alpha, near infrared included. True alpha is mostly 0 or its maximum."""
        if not self.alpha_band:
            return True
        samples: list[np.ndarray] = []
        for window in self.grid.iterate_row_windows(256):
            alpha = self.read_bands([self.alpha_band], window)
            samples.append(alpha[alpha > 0])
            if sum(map(len, samples)) >= ALPHA_SAMPLE_SIZE:
                break
        values = np.concatenate(samples)
        return values.size == 0 or (values == values.max()).mean() > 0.25

    def read_rgb_and_valid_mask(
        self, window: Window | None = None, bands: Sequence[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read imagery.

        Returns:
            The colors, as `read_rgb` returns them; and the valid mask, shape (H, W), bool, which is false where any
            of nodata, a fill value, NaN, zero alpha or a mask band applies.
        """
        pixels = self.read_rgb(window, bands)
        bands = self.select_bands(bands)
        if self.color_table is None:
            valid = ~self.find_nodata(pixels, bands)
        else:
            valid = ~self.find_nodata(self.read_bands([1], window), [1])
        if pixels.dtype.kind != "u":
            valid &= ~_find_fill_values(pixels, self.dataset.nodata)
        alpha = None if self.alpha_band in bands else self.read_alpha(window)
        if alpha is not None and not alpha.all() and self._alpha_is_transparency:
            valid &= alpha > 0
        mask_band = self.read_mask_band(window)
        if mask_band is not None:
            valid &= mask_band
        return pixels, valid


def _find_fill_values(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Find the pixels, shape (H, W), in which any band has a value that is not a measurement."""
    is_fill = np.isin(pixels, [*FILL_VALUES, nodata] if nodata else FILL_VALUES)
    if pixels.dtype.kind == "f":
        is_fill |= ~(np.abs(pixels) < MAX_MAGNITUDE)  # The negation also selects NaN.
    return is_fill.any(axis=2)


def _validate_header(path: Path, dataset: DatasetReader) -> None:
    if dataset.count == 0:
        raise InputError(f"{path}: has {len(dataset.subdatasets)} subdatasets but no band; extract one to a GeoTIFF")
    if dataset.dtypes[0].startswith("complex"):
        raise InputError(f"{path}: has complex pixels ({dataset.dtypes[0]}); convert them to amplitude first")
    if max(dataset.shape) > MAX_SIDE or dataset.height * dataset.width > MAX_PIXELS:
        raise InputError(
            f"{path}: {dataset.width}x{dataset.height} px is past the limit of {MAX_SIDE:,} px a side "
            f"and {MAX_PIXELS:,} px in all; cut it into parts"
        )
    if dataset.transform.is_degenerate:
        raise InputError(f"{path}: its transform has a pixel size of 0; correct its georeferencing")


@contextmanager
def open_raster(path: Path) -> Iterator[Raster]:
    """Open a local raster file.

    Raises:
        InputError: The file is unreadable, has complex pixels, or exceeds `MAX_SIDE` or `MAX_PIXELS`.
    """
    with open_dataset(path) as dataset:
        _validate_header(path, dataset)
        yield Raster(path, dataset)


def read_grid(path: Path) -> Grid:
    """Read the size and the georeferencing of a raster file."""
    with open_raster(path) as raster:
        return raster.grid
