"""Paired augmentation for training. The only module that imports albumentations.

Every function takes and returns `Layers`: images are (H, W, 3) uint8, masks (H, W) bool, class maps (H, W) uint8.
"""

from functools import cache

import albumentations as A
import cv2
import numpy as np

from changebridge.data.pair import DATES, Layers, get_valid_mask

MILD_JITTER = 0.25
HUE_PER_JITTER = 0.12
JITTER_PROBABILITY = 0.8
BLUR_SIGMA_RANGE = (0.3, 1.2)


def sample_anchor(layers: Layers, rng: np.random.Generator, near_change: bool) -> np.ndarray | None:
    """Sample the (row, column) of a pixel that the crop must contain. `None` means that any crop will do."""
    candidates = get_valid_mask(layers)
    if near_change and (valid_change := layers["mask"] & candidates).any():
        candidates = valid_change
    if candidates.all() or not candidates.any():
        return None
    return np.array(divmod(rng.choice(np.flatnonzero(candidates)), candidates.shape[1]))


def apply_random_crop(layers: Layers, size: int, rng: np.random.Generator, near_change: bool) -> Layers:
    """Crop a square of at most `size` px around a valid pixel; with `near_change`, around a changed one.

    The result always has a `valid` layer.
    """
    layers = {**layers, "valid": get_valid_mask(layers)}
    height, width = layers["valid"].shape
    size = min(size, height, width)
    anchor = sample_anchor(layers, rng, near_change)
    if anchor is None:
        top, left = rng.integers(0, (height - size + 1, width - size + 1))
    else:
        offset = rng.integers(size // 8, size - size // 8, 2)
        top, left = (anchor - offset).clip(0, (height - size, width - size))
    return {name: pixels[top : top + size, left : left + size] for name, pixels in layers.items()}


def apply_random_affine_crop(
    layers: Layers, size: int, rng: np.random.Generator, near_change: bool, angle: float, scale: float
) -> Layers:
    """Rotate, scale and crop in one warp, which computes only the pixels of the crop.

    Args:
        layers: The tile.
        size: The side of the crop in pixels. It is limited to the side of the tile.
        rng: Samples the position of the crop.
        near_change: Whether the crop must contain a valid changed pixel, if the tile has one.
        angle: The counterclockwise rotation in degrees.
        scale: The magnification. Above 1, objects become larger.

    Returns:
        The crop, with a `valid` layer. Outside the tile, images are reflected and all other layers are zero.
    """
    if angle == 0 and scale == 1:
        return apply_random_crop(layers, size, rng, near_change)
    layers = {**layers, "valid": get_valid_mask(layers)}
    tile_shape = np.array(layers["valid"].shape)
    size = min(size, *layers["valid"].shape)

    # Centers in this range keep an unrotated crop inside the tile.
    source_size = size / scale
    min_center = (np.minimum(source_size, tile_shape) - 1) / 2
    max_center = tile_shape - 1 - min_center
    anchor = sample_anchor(layers, rng, near_change)
    if anchor is None:
        center = rng.uniform(min_center, max_center)
    else:
        center = (anchor + rng.uniform(-1 / 3, 1 / 3, 2) * source_size).clip(min_center, max_center)
        # A rotated crop is only certain to contain its inscribed circle.
        distance, radius = np.linalg.norm(center - anchor), source_size / 2 - 1
        if distance > radius:
            center = anchor + (center - anchor) * radius / distance

    center_xy = center[::-1]
    matrix = cv2.getRotationMatrix2D(center_xy.tolist(), angle, scale)
    matrix[:, 2] += (size - 1) / 2 - center_xy
    crop = {}
    for name, pixels in layers.items():
        if name in DATES:
            crop[name] = cv2.warpAffine(pixels, matrix, (size, size), borderMode=cv2.BORDER_REFLECT_101)
        else:
            warped = cv2.warpAffine(pixels.view(np.uint8), matrix, (size, size), flags=cv2.INTER_NEAREST)
            crop[name] = warped.view(pixels.dtype)
    return crop


@cache
def _get_d4_transform() -> A.D4:
    return A.D4(p=1)


@cache
def _get_jitter_transform(strength: float) -> A.ColorJitter:
    return A.ColorJitter(
        brightness=strength, contrast=strength, saturation=strength, hue=HUE_PER_JITTER * strength, p=JITTER_PROBABILITY
    )


def apply_random_d4(layers: Layers, rng: np.random.Generator) -> Layers:
    """Apply one of the eight flips and quarter turns of the square to every layer."""
    element = rng.choice(A.core.type_definitions.d4_group_elements)
    transform = _get_d4_transform()
    return {name: np.array(transform.apply(pixels, element), order="C") for name, pixels in layers.items()}


def apply_color_jitter(layers: Layers, rng: np.random.Generator, strength: float = MILD_JITTER) -> Layers:
    """Scale the brightness, contrast and saturation of each date independently by up to 1 ± `strength`."""
    transform = _get_jitter_transform(strength)
    transform.set_random_seed(int(rng.integers(2**31)))
    return {name: transform(image=pixels)["image"] if name in DATES else pixels for name, pixels in layers.items()}


def apply_random_blur(layers: Layers, rng: np.random.Generator, probability: float) -> Layers:
    """Apply a Gaussian blur to each date independently, with the given `probability`."""
    result = dict(layers)
    for date in DATES:
        if rng.random() < probability:
            result[date] = cv2.GaussianBlur(layers[date], (0, 0), rng.uniform(*BLUR_SIGMA_RANGE))
    return result
