"""Reads the values of a label raster, and which of its pixels are unlabeled."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from rasterio.windows import Window

from changebridge.data.raster.io import Raster
from changebridge.settings import IngestSettings


class Unlabeled(IntEnum):
    """Why a pixel has no label. In an array of label codes (uint8), every lower value is a class index."""

    TRANSPARENT = 252  # Zero alpha, or a nodata value of 0. Both often stand for the unchanged background.
    IGNORED = 253  # In ingest.ignore_values.
    NODATA = 254  # Any other nodata value, NaN, or a mask band.
    OUTSIDE = 255  # Beyond the extent of the file.


def is_labeled(codes: np.ndarray) -> np.ndarray:
    """Return where label codes (uint8, any shape) are class indices."""
    return codes < min(Unlabeled).value


def is_changed(codes: np.ndarray) -> np.ndarray:
    """Return where label codes (uint8, any shape) are classes other than 0."""
    return (codes > 0) & is_labeled(codes)


@dataclass(frozen=True)
class LabelPixels:
    """A window of a label raster.

    Attributes:
        colors: Shape (H, W, 3), or (H, W, 1) for grayscale, in the file's range.
        values: Shape (H, W): the brightest channel, so that pure red or blue counts as fully as white.
        status: Shape (H, W), uint8: an `Unlabeled` member, or 0 where the value counts.
        is_nodata: Shape (H, W), bool: where the value is the tagged nodata value.
        indices: The palette indices, shape (H, W), if the file has a palette.
    """

    colors: np.ndarray
    values: np.ndarray
    status: np.ndarray
    is_nodata: np.ndarray
    indices: np.ndarray | None


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Convert 8-bit colors, shape (..., 3), to one int32 each."""
    return colors.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def read_label_pixels(raster: Raster, window: Window | None, settings: IngestSettings) -> LabelPixels:
    """Read a window of a label raster.

    A value in `settings.changed_values` is labeled even if it is tagged as nodata. In a file with a palette, the
    values are indices if the settings list one of its indices.
    """
    bands = raster.select_bands() if raster.color_table is None else (1,)
    colors = raster.read_bands(bands, window)
    is_nodata = raster.find_nodata(colors, bands)
    indices = None
    if raster.color_table is not None:
        indices = colors[..., 0]
        colors = raster.color_table[:, :3].take(indices, axis=0, mode="clip")
    values = colors[..., 0]
    if colors.shape[2] == 3:
        values = np.maximum(np.maximum(values, colors[..., 1]), colors[..., 2])
    listed_values = {*(settings.changed_values or ()), *(settings.ignore_values or ())}
    if indices is not None and listed_values and not listed_values.isdisjoint(raster.dataset.colormap(1)):
        values = indices

    status = np.zeros(values.shape, np.uint8)
    alpha = raster.read_alpha(window)
    if alpha is not None:
        status[alpha <= alpha.max() / 2] = Unlabeled.TRANSPARENT
    if raster.dataset.nodata is not None:
        # GDAL reports the transparent color of these formats as nodata.
        is_transparency = raster.dataset.driver in ("PNG", "GIF") and indices is not None
        is_background = is_transparency or raster.dataset.nodata == 0
        status[is_nodata] = Unlabeled.TRANSPARENT if is_background else Unlabeled.NODATA
        status[is_nodata & np.isin(values, settings.changed_values or ())] = 0
    if values.dtype.kind == "f":
        status[~np.isfinite(values)] = Unlabeled.NODATA
    if settings.ignore_values:
        status[np.isin(values, settings.ignore_values)] = Unlabeled.IGNORED
    mask_band = raster.read_mask_band(window)
    if mask_band is not None:
        status[~mask_band] = Unlabeled.NODATA
    return LabelPixels(colors, values, status, is_nodata, indices)
