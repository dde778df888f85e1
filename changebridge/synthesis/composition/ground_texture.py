"""Covers removed objects with a non-periodic texture of nearby ground. Array types are those of `image_ops`.

Training covers them with one mirrored patch, which repeats visibly in a hole larger than a training crop.
"""

from itertools import product

import cv2
import numpy as np

from changebridge.synthesis.composition.footprints import iterate_components
from changebridge.synthesis.composition.image_ops import (
    blend_images,
    compute_gradient_magnitude,
    dilate_mask,
    feather_mask,
    inpaint_holes,
)
from changebridge.synthesis.composition.instances import get_mask_window

# In units of the bank's margin.
HOLE_RADIUS = 0.9
PATCH_SIZE = 1.5
SEARCH_RADIUS = 16
MAX_PATCH_COUNT = 12
# A patch is used if its cost is at most this multiple of the lowest.
MAX_COST_RATIO = 1.3
GRADIENT_WEIGHT = 0.5
# In 8-bit levels. Soil and vegetation have less blue than red or green. Most roofs, which are smoother, do not.
MIN_BLUE_DEFICIT = 10


def select_patches(image: np.ndarray, ground_mask: np.ndarray, color: np.ndarray, size: int) -> list[np.ndarray]:
    """Return patches of `ground_mask`, each (size, size, 3) float32, that are smooth and close to `color`, (3,)."""
    errors = np.abs(image - color).mean(axis=2) + GRADIENT_WEIGHT * compute_gradient_magnitude(image)
    costs, ground_fractions = (
        cv2.blur(values.astype(np.float32), (size, size), anchor=(0, 0))[: 1 - size, : 1 - size]
        for values in (errors, ground_mask)
    )
    costs[ground_fractions < 1 - 0.5 / size**2] = np.inf
    max_cost = MAX_COST_RATIO * costs.min(initial=np.inf)
    patches: list[np.ndarray] = []
    while len(patches) < MAX_PATCH_COUNT and np.isfinite(max_cost) and costs.min() <= max_cost:
        top, left = map(int, np.unravel_index(costs.argmin(), costs.shape))
        patches.append(image[top : top + size, left : left + size].astype(np.float32))
        costs[max(top - size // 2, 0) : top + size // 2, max(left - size // 2, 0) : left + size // 2] = np.inf
    return patches


def _select_ground_patches(
    image: np.ndarray, ground_mask: np.ndarray, near_mask: np.ndarray, size: int
) -> list[np.ndarray]:
    """Return patches in the color of the ground under `near_mask`, of soil or vegetation if there is any."""
    colors = cv2.blur(image, (5, 5)).astype(np.int16)
    natural_mask = colors[..., :2].max(axis=2) - colors[..., 2] >= MIN_BLUE_DEFICIT
    for source_mask in (ground_mask & natural_mask, ground_mask):
        surroundings = image[source_mask & near_mask]
        if len(surroundings) and (patches := select_patches(image, source_mask, np.median(surroundings, axis=0), size)):
            return patches
    return []


def synthesize_texture(patches: list[np.ndarray], shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Overlap randomly oriented `patches` into a texture of `shape`, (H, W, 3) float32, with their variance."""
    size = len(patches[0])
    taper = np.hanning(size + 2)[1:-1].astype(np.float32)
    weights = np.outer(taper, taper)[..., None]
    height, width = shape[:2]
    weighted_sum = np.zeros((height + 3 * size, width + 3 * size, 3), np.float32)
    squared_weight_sum = np.zeros((*weighted_sum.shape[:2], 1), np.float32)
    mean_color = np.mean(patches, axis=(0, 1, 2))
    for origin in product(range(0, height + size, size // 2), range(0, width + size, size // 2)):
        top, left = origin + rng.integers(size // 4 + 1, size=2)
        rotation = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, rng.uniform(0, 360), 1)
        patch = patches[rng.integers(len(patches))]
        patch = cv2.warpAffine(patch, rotation, (size, size), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
        weighted_sum[top : top + size, left : left + size] += weights * (patch - patch.mean(axis=(0, 1)))
        squared_weight_sum[top : top + size, left : left + size] += weights**2
    window = np.s_[size : size + height, size : size + width]
    return mean_color + weighted_sum[window] / np.sqrt(squared_weight_sum[window])


def cover_with_ground(
    image: np.ndarray, removed_mask: np.ndarray, valid_mask: np.ndarray, margin: float, rng: np.random.Generator
) -> np.ndarray:
    """Return `image` with `removed_mask` and its shadows covered. No pixel outside `valid_mask` is a source."""
    covered_image = image.copy()
    hole_mask = dilate_mask(removed_mask, HOLE_RADIUS * margin)
    patch_size = max(round(PATCH_SIZE * margin), 4)
    for _, window, mask in iterate_components(hole_mask.astype(np.uint8), round(SEARCH_RADIUS * margin)):
        pixels, ground_mask = image[window], valid_mask[window] & ~hole_mask[window]
        if not ground_mask.any():
            continue
        alpha = feather_mask(mask, 0.5 * margin)
        hole_window = get_mask_window(alpha > 0, padding=0)
        destination = covered_image[window][hole_window]
        if patches := _select_ground_patches(pixels, ground_mask, dilate_mask(mask, 2 * margin), patch_size):
            ground = synthesize_texture(patches, destination.shape, rng)
        else:
            ground = inpaint_holes(pixels, ~ground_mask)[hole_window]
        destination[:] = blend_images(destination, ground, alpha[hole_window])
    return covered_image
