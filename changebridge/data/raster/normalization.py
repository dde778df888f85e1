"""Maps imagery of any dtype to 8 bits, and detects images whose values are in other units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from changebridge.errors import InputError

type ValueRange = tuple[float, float]

RANGE_PERCENTILES = (0.5, 99.5)
# The factors by which 8-bit imagery is commonly converted to a wider dtype.
WIDENING_FACTORS = (1, 4, 16, 256, 257, 1 / 255)
# An image whose brightest pixels map below this 8-bit level is black.
BLACK_LEVEL = 16
# Magnitudes that differ by this factor indicate other units, unless the image is uniform, like water or snow.
UNIT_RATIO = 3.5
# No ground cover explains this factor.
CERTAIN_UNIT_RATIO = 30
MIN_RELATIVE_CONTRAST = 0.25


def sample_pixels(pixels: np.ndarray, valid: np.ndarray, fraction: float) -> np.ndarray:
    """Select about `fraction` of the valid pixels at a regular stride.

    Args:
        pixels: Shape (H, W, C), any dtype.
        valid: Shape (H, W), bool.

    Returns:
        Shape (N, C), with the dtype of `pixels`.
    """
    stride = int(1 / fraction) | 1  # An odd stride does not select the same columns in every row.
    return pixels.reshape(-1, pixels.shape[2])[np.flatnonzero(valid)[::stride]]


def remove_fill_pixels(sample: np.ndarray) -> np.ndarray:
    """Remove untagged borders and saturated pixels from one image's sample, shape (N, C)."""
    for find_extreme in (np.min, np.max, np.min, np.max):
        if len(sample):
            sample = sample[(sample != find_extreme(sample)).any(axis=1)]
    # The bands of a scene can end at different columns, which leaves fill in only some of them.
    is_filled = (sample == 0).any(axis=1)
    if sample.dtype.kind in "iu":
        is_filled |= (sample == np.iinfo(sample.dtype).max).any(axis=1)
    return sample if is_filled.all() else sample[~is_filled]


def _find_widened_range(values: np.ndarray) -> ValueRange | None:
    """Return the range that restores 8-bit imagery exactly, if `values` are multiples of a widening factor."""
    if values.size == 0 or values.min() < 0:
        return None
    for factor in WIDENING_FACTORS:
        if BLACK_LEVEL <= float(values.max()) / factor < 255.5:
            levels = values.astype(np.float64) / factor
            if np.abs(levels - levels.round()).max() < 1e-3:
                return 0.0, 255.0 * factor
    return None


def fit_value_range(samples: Sequence[np.ndarray]) -> ValueRange:
    """Compute the values that map to 0 and 255, for all bands, dates and scenes.

    Args:
        samples: For each image, its valid pixels from `sample_pixels`, shape (N, C). At least one is not empty.
    """
    values = np.concatenate([remove_fill_pixels(sample).ravel() for sample in samples])
    if values.size == 0:
        values = np.concatenate([sample.ravel() for sample in samples])
    if widened_range := _find_widened_range(values):
        return widened_range
    low, high = np.percentile(values.astype(np.float64), RANGE_PERCENTILES).tolist()
    return low, high if high > low else low + 1


@dataclass(frozen=True)
class ValueStatistics:
    """The distribution of one image's values, without fill.

    Attributes:
        low: The lower of `RANGE_PERCENTILES`.
        high: The upper one.
        is_uniform: Whether the brightness hardly varies over the image.
        widened_range: The range that restores it, if it is widened 8-bit imagery.
    """

    low: float
    median: float
    high: float
    is_uniform: bool
    widened_range: ValueRange | None

    @classmethod
    def from_sample(cls, sample: np.ndarray) -> Self:
        """Summarize a non-empty result of `remove_fill_pixels`, shape (N, C)."""
        values = sample.astype(np.float64)
        low, high = np.percentile(values, RANGE_PERCENTILES).tolist()
        dark, bright = np.percentile(values.mean(axis=1), (5, 95)).tolist()
        is_uniform = bright - dark < MIN_RELATIVE_CONTRAST * max(abs(dark), abs(bright))
        return cls(low, float(np.median(values)), high, is_uniform, _find_widened_range(values))

    def is_outside(self, value_range: ValueRange, max_ratio: float) -> bool:
        """Return whether `value_range` turns the image black or white, and magnitudes differ by over `max_ratio`."""
        low, high = value_range
        is_black = self.median < low or self.high < low + (high - low) * BLACK_LEVEL / 255
        is_white = self.median > high
        ratio = _compute_ratio(max(abs(self.low), abs(self.high)), max(abs(low), abs(high)))
        has_other_sign = self.high <= 0 < low or high <= 0 < self.low
        return (is_black or is_white) and (ratio > max_ratio or has_other_sign)

    def __str__(self) -> str:
        return f"{self.low:.5g} to {self.high:.5g}"


def _compute_ratio(first: float, second: float) -> float:
    return max(first, second) / max(min(first, second), 1e-30)


def validate_units(samples: Mapping[Path, np.ndarray], value_range: ValueRange, *, is_user_range: bool) -> None:
    """Raise `InputError` if an image of one scene is in other units than `value_range` or than the other date.

    Args:
        samples: For each date that is not 8-bit, its valid pixels from `sample_pixels`, shape (N, C).
        is_user_range: Whether `ingest.stretch` gave the range. Only `CERTAIN_UNIT_RATIO` is then refused.
    """
    statistics = {}
    for path, sample in samples.items():
        if len(sample := remove_fill_pixels(sample)):
            statistics[path] = ValueStatistics.from_sample(sample)
    if all(image.widened_range == value_range for image in statistics.values()):
        return
    remedy = "convert the files to the same units, or set ingest.stretch=[low,high] to a range that suits them all"
    for path, image in statistics.items():
        max_ratio = CERTAIN_UNIT_RATIO if is_user_range or image.is_uniform else UNIT_RATIO
        if image.is_outside(value_range, max_ratio):
            raise InputError(
                f"{path}: its values ({image}) are in other units than the value range "
                f"({value_range[0]:.5g} to {value_range[1]:.5g}); {remedy}"
            )
    if len(statistics) == 2 and not is_user_range:
        (first_path, first), (second_path, second) = statistics.items()
        is_comparable = not (first.is_uniform or second.is_uniform) and min(first.low, second.low) > 0
        ratios = (_compute_ratio(first.median, second.median), _compute_ratio(first.high, second.high))
        if is_comparable and min(ratios) > UNIT_RATIO:
            raise InputError(
                f"{second_path}: its values ({second}) are in other units "
                f"than those of {first_path} ({first}); {remedy}"
            )


def convert_to_rgb8(pixels: np.ndarray, valid: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Convert imagery to 8-bit RGB.

    Args:
        pixels: Shape (H, W, 3) or (H, W, 1), any real dtype. uint8 values are kept as they are.
        valid: Shape (H, W), bool.
        value_range: The values that map to 0 and 255. Required unless `pixels` is uint8.

    Returns:
        Shape (H, W, 3), uint8, with 0 where `valid` is false.
    """
    if not valid.all():
        pixels = np.where(valid[..., None], pixels, 0)
    if pixels.dtype != np.uint8:
        if value_range is None:
            raise ValueError(f"value_range is required for {pixels.dtype} pixels")
        low, high = value_range
        scaled = (pixels.astype(np.float32) - low) * (255 / (high - low))
        pixels = scaled.round().clip(0, 255).astype(np.uint8) * valid[..., None]
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
