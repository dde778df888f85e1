"""Reads the images of one scene on one grid, and applies a preprocessing record to them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from rasterio.enums import Resampling
from rasterio.windows import Window

from changebridge.data.manifest import Preprocessing
from changebridge.data.pair import Layers
from changebridge.data.raster.alignment import AlignedReader, select_reference_grid
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.io import Raster, open_raster
from changebridge.data.raster.normalization import convert_to_rgb8, fit_value_range, sample_pixels, validate_units
from changebridge.errors import InputError
from changebridge.settings import IngestSettings

SAMPLE_SIZE = 1_000_000
SAMPLE_ROW_COUNT = 256


class AlignedImage:
    """One date's imagery on a reference grid, in its own dtype and range.

    Args:
        rasters: One file; or the red, green and blue files of an image that has a file for each band.
        bands: The 1-based red, green and blue bands of a single file. `None` selects them from its metadata.

    Attributes:
        bands: The bands that are read.
        is_8_bit: Whether the image needs no value range.
    """

    def __init__(self, rasters: Sequence[Raster], grid: Grid, bands: Sequence[int] | None) -> None:
        self.path = rasters[0].path
        self.bands = rasters[0].select_bands(bands) if len(rasters) == 1 else (1, 1, 1)
        self.is_8_bit = all(raster.dtype == np.uint8 for raster in rasters)
        self._readers = []
        for raster in rasters:
            read_source = partial(raster.read_rgb_and_valid_mask, bands=self.bands if len(rasters) == 1 else (1,))
            self._readers.append(AlignedReader(raster.path, read_source, raster.grid, grid, Resampling.bilinear))

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels, shape (H, W, 3) or (H, W, 1), and the valid mask, shape (H, W), bool."""
        if len(self._readers) == 1:
            return self._readers[0].read(window)
        band_pixels, band_masks = zip(*(reader.read(window) for reader in self._readers), strict=True)
        return np.concatenate(band_pixels, axis=2), np.logical_and.reduce(band_masks)


def read_images(images: Mapping[str, AlignedImage], window: Window) -> tuple[Layers, np.ndarray]:
    """Return the pixels of each image, and the mask, shape (H, W), bool, of where all of them have data."""
    layers = {}
    valid = np.ones((window.height, window.width), bool)
    for name, image in images.items():
        layers[name], has_data = image.read(window)
        valid &= has_data
    return layers, valid


class ImageryReader:
    """Reads windows of a model's input as the 8-bit RGB that it was trained on. `open_imagery` creates it.

    Attributes:
        grid: The grid that all windows refer to.
    """

    def __init__(
        self, images: Mapping[str, AlignedImage], grid: Grid, preprocessing: Preprocessing, is_user_range: bool
    ) -> None:
        self.grid = grid
        self._images = images
        self._requested = preprocessing
        self._is_user_range = is_user_range

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The record in effect. If the requested one has no value range, one is measured on these images.

        Raises:
            InputError: The images have no valid pixel in common, or one is in other units than the value range.
        """
        samples = self._sample_images()
        if not samples:
            return self._requested
        value_range = self._requested.value_range or fit_value_range(list(samples.values()))
        validate_units(samples, value_range, is_user_range=self._is_user_range)
        return Preprocessing(bands=self._requested.bands, value_range=value_range)

    def _sample_images(self) -> dict[Path, np.ndarray]:
        """Sample the valid pixels, shape (N, C), of each image that is not 8-bit."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name, image in self._images.items() if not image.is_8_bit}
        fraction = SAMPLE_SIZE / (self.grid.height * self.grid.width)
        has_data = False
        for window in self.grid.iterate_row_windows(SAMPLE_ROW_COUNT):
            layers, valid = read_images(self._images, window)
            if not valid.any():
                continue
            has_data = True
            if not parts:
                break
            for name, image_parts in parts.items():
                image_parts.append(sample_pixels(layers[name], valid, fraction))
        if not has_data:
            paths = " and ".join(str(image.path) for image in self._images.values())
            raise InputError(f"{paths}: no data; every pixel is nodata, transparent or outside the shared extent")
        return {self._images[name].path: np.concatenate(image_parts) for name, image_parts in parts.items()}

    def read(self, window: Window | None = None) -> Layers:
        """Read a window of `grid`; by default, all of it.

        Returns:
            For each image, shape (H, W, 3), uint8, with 0 at invalid pixels; and "valid", shape (H, W), bool.
        """
        value_range = self.preprocessing.value_range
        layers, valid = read_images(self._images, window or self.grid.full_window)
        return {name: convert_to_rgb8(pixels, valid, value_range) for name, pixels in layers.items()} | {"valid": valid}


@contextmanager
def open_imagery(
    paths: Mapping[str, Path], preprocessing: Preprocessing, settings: IngestSettings | None = None
) -> Iterator[ImageryReader]:
    """Open the input images of `detect` or `simulate`. Only their headers are read until the reader is used.

    Args:
        paths: The image files by layer name. The first georeferenced one defines the grid.
        preprocessing: The model's record.
        settings: Its `bands` and `stretch`, where set, override the record.

    Raises:
        InputError: A file is unreadable, lacks a requested band, or cannot be aligned with the others.
    """
    settings = settings or IngestSettings()
    requested = Preprocessing(
        bands=settings.bands or preprocessing.bands, value_range=settings.stretch or preprocessing.value_range
    )
    with ExitStack() as stack:
        rasters = {name: stack.enter_context(open_raster(path)) for name, path in paths.items()}
        grid = select_reference_grid(list(rasters.values()))
        images = {name: AlignedImage([raster], grid, requested.bands) for name, raster in rasters.items()}
        yield ImageryReader(images, grid, requested, is_user_range=settings.stretch is not None)
