"""Decodes class maps, from the colors of a palette or from class indices."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from changebridge.data.raster.decoding.pixels import LabelPixels, Unlabeled, pack_colors
from changebridge.errors import InputError

type Color = tuple[int, int, int]
# Colors by class name, in the order of the class indices. Class 0 is unchanged.
type Palette = dict[str, Color]

# In a lossy file, a color has the nearest class within this distance in every channel.
MAX_COLOR_DISTANCE = 48
MAX_UNMATCHED_FRACTION = 0.25
GOLDEN_RATIO_CONJUGATE = 0.618034


def create_palette(class_names: Sequence[str], colors: Sequence[Color] = ()) -> Palette:
    """Pair the names with `colors`; by default, with black for class 0 and distinct hues for the others."""
    if not colors:
        hues = (index * GOLDEN_RATIO_CONJUGATE % 1 for index in range(len(class_names) - 1))
        rgb_colors = (colorsys.hsv_to_rgb(hue, 1, 255) for hue in hues)
        colors = [(0, 0, 0), *((round(red), round(green), round(blue)) for red, green, blue in rgb_colors)]
    return dict(zip(class_names, colors, strict=True))


def _match_exact_colors(colors: np.ndarray, palette: Palette) -> np.ndarray:
    """Return class indices, shape (H, W), int16, with -1 where nothing matches. A color overrides an index."""
    is_8_bit = ((colors >= 0) & (colors <= 255) & (colors == colors.round())).all(axis=2)
    packed_colors = np.where(is_8_bit, pack_colors(np.where(is_8_bit[..., None], colors, 0)), -1)
    classes = np.full(packed_colors.shape, -1, np.int16)
    is_index = (packed_colors % 0x010101 == 0) & (packed_colors < len(palette) * 0x010101)
    classes[is_index] = packed_colors[is_index] // 0x010101
    for index, packed_color in enumerate(pack_colors(np.array(list(palette.values())))):
        classes[packed_colors == packed_color] = index
    return classes


def _match_nearest_colors(colors: np.ndarray, palette: Palette) -> np.ndarray:
    """Return class indices, shape (H, W), int16, with -1 where no color is within `MAX_COLOR_DISTANCE`."""
    classes = np.full(colors.shape[:2], -1, np.int16)
    best_distance = np.full(colors.shape[:2], MAX_COLOR_DISTANCE + 1, np.int32)
    for index, color in enumerate(palette.values()):
        distance = np.abs(colors - np.array(color, np.int32)).max(axis=2)
        classes[distance < best_distance] = index
        best_distance = np.minimum(distance, best_distance)
    return classes


def decode_class_map(path: Path, pixels: LabelPixels, palette: Palette, *, is_lossy: bool) -> np.ndarray:
    """Return label codes, shape (H, W), uint8: a class index or an `Unlabeled` member.

    A transparent pixel has class 0, and so has the color of class 0 if it is tagged as nodata. In a lossy file, the
    blended colors along edges are ignored.

    Raises:
        InputError: A labeled pixel matches neither a color of `palette` nor a class index.
    """
    colors = np.broadcast_to(pixels.colors, (*pixels.values.shape, 3))
    classes = _match_nearest_colors(colors, palette) if is_lossy else _match_exact_colors(colors, palette)
    is_unmatched = (classes < 0) & (pixels.status == 0)
    if pixels.indices is not None:
        # The file's palette has display colors of its own, so its indices are the classes.
        is_index = is_unmatched & (pixels.indices < len(palette))
        classes[is_index] = pixels.indices[is_index]
        is_unmatched &= ~is_index
    if is_unmatched.mean() > (MAX_UNMATCHED_FRACTION if is_lossy else 0):
        color = ",".join(f"{channel:g}" for channel in pixels.colors[is_unmatched][0].tolist())
        raise InputError(
            f"{path}: the color {color} is outside the palette of {len(palette)} classes; "
            "set ingest.class_names and ingest.class_colors, or ingest.ignore_values"
        )
    classes[is_unmatched] = Unlabeled.IGNORED
    codes = np.where(pixels.status == 0, classes, pixels.status).astype(np.uint8)
    codes[(codes == Unlabeled.TRANSPARENT) | (pixels.is_nodata & (classes == 0))] = 0
    return codes
