"""The prior of a bridge with `start="filled"`: unedited ground, with each footprint filled with a shaded color.

The prior fixes what an object's surroundings cannot tell the bridge: its color, its shading and its shadow.
Training measures them in a real image, and generation samples them. Array types are those of `image_ops`.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from changebridge.bridge.conditioning import ADDED
from changebridge.bridge.model import BridgeInputs
from changebridge.synthesis.composition.image_ops import (
    add_shadow,
    blend_images,
    compute_distance_transform,
    dilate_mask,
    feather_mask,
    to_uint8,
)
from changebridge.synthesis.composition.instances import InstanceBank, Window, get_padded_window

# In units of the bank's margin: how far around a footprint the bridge draws, and how far a shadow reaches.
INPAINT_RADIUS = 1.5
SHADOW_LENGTHS = (0.25, 0.5, 0.9)
MIN_INPAINT_PIXELS = 4
SHADOW_DIRECTION_COUNT = 12
# A pixel is in shadow if it is darker than this fraction of the mean luminance around the objects.
SHADOW_LUMINANCE_RATIO = 0.7
MAX_ROOF_LEVEL = 240
# The relative brightness of the roof plane that faces the sun, above the roof's mean.
ROOF_SHADING_RANGE = (0.1, 0.35)
# In units of the margin: the side of the sample of ground that replaces an object, and how far away it may lie.
GROUND_PATCH_SIZE = 3
GROUND_SEARCH_RADIUS = 8


class Shadow(NamedTuple):
    """The arguments of `add_shadow`, shared by all objects of one image."""

    offset: np.ndarray
    brightness: float


def sample_shadow(margin: float, rng: np.random.Generator) -> Shadow:
    """Sample a shadow in any direction, shorter than `margin` pixels."""
    angle = rng.uniform(0, 2 * np.pi)
    length = margin * rng.uniform(0.3, 0.9)
    return Shadow(length * np.array([np.cos(angle), np.sin(angle)]), rng.uniform(0.25, 0.65))


def estimate_shadow(image: np.ndarray, object_mask: np.ndarray, margin: float) -> Shadow | None:
    """Return the shadow of `object_mask` that covers the most darkness in `image`, or `None` if none is dark."""
    surroundings = dilate_mask(object_mask, 2 * margin) & ~object_mask
    if not surroundings.any():
        return None
    luminance = image.mean(axis=2, dtype=np.float32)
    relative_luminance = luminance / (luminance[surroundings].mean() + 1)
    silhouette = object_mask.astype(np.uint8)
    angles = np.linspace(0, 2 * np.pi, SHADOW_DIRECTION_COUNT, endpoint=False)
    best_shadow, best_darkness = None, 0.0
    for angle, length in product(angles, SHADOW_LENGTHS):
        offset = margin * length * np.array([np.cos(angle), np.sin(angle)])
        translation = np.column_stack([np.eye(2), offset])
        shifted = cv2.warpAffine(silhouette, translation, silhouette.shape[::-1], flags=cv2.INTER_NEAREST)
        values = relative_luminance[shifted > silhouette]
        darkness = float((SHADOW_LUMINANCE_RATIO - values).sum())
        if darkness > best_darkness:
            best_shadow, best_darkness = Shadow(offset, float(values.mean())), darkness
    return best_shadow


def vary_roof_color(color: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `color`, (3,) RGB in [0, 255], with another brightness and a warm or cool tint. It is never purple."""
    warmth = rng.choice([rng.normal(0, 0.02), rng.uniform(0.05, 0.3), rng.uniform(-0.12, 0)], p=(0.7, 0.22, 0.08))
    level = color.mean() + 1
    # Bright roofs are nearly neutral, so the color cast is not scaled with the brightness.
    brightened_color = (color - level) / 2 + level * np.exp(rng.uniform(-0.35, 1.1)) + 1
    red, green, blue = brightened_color.clip(1) * np.exp(warmth * np.array([1, 0, -1]))
    varied_color = np.array([red, max(green, min(red, blue)), blue])
    return varied_color * min(MAX_ROOF_LEVEL / varied_color.max(), 1)


def sample_object_color(class_id: int, instance_bank: InstanceBank, rng: np.random.Generator) -> np.ndarray:
    """Sample the mean color of an instance of `class_id`, (3,) in [0, 255]. Half of the roofs' colors are varied."""
    color = instance_bank.compute_mean_color(instance_bank.sample_instance(class_id, rng))
    if class_id in instance_bank.raised_classes and rng.random() < 0.5:
        return vary_roof_color(color, rng)
    return color


def iterate_components(class_map: np.ndarray, padding: int = 3) -> Iterator[tuple[int, Window, np.ndarray]]:
    """Yield the class ID of each connected component, its padded window, and its mask in that window."""
    for class_id in np.unique(class_map[class_map > 0]).tolist():
        count, labels, statistics, _ = cv2.connectedComponentsWithStats((class_map == class_id).astype(np.uint8))
        for label in range(1, count):
            left, top, width, height = statistics[label, :4]
            window = get_padded_window(top, left, height, width, padding)
            yield class_id, window, labels[window] == label


def get_object_map(control_map: np.ndarray, instance_bank: InstanceBank) -> np.ndarray:
    """Return `control_map` without the objects that a layout removes."""
    return control_map if instance_bank.is_semantic else control_map * (control_map == ADDED)


def _compute_roof_slopes(footprint: np.ndarray) -> np.ndarray:
    """Return the uphill (x, y) direction of a hip roof at the N pixels of `footprint`, (N, 2), with a mean of 0."""
    outside_mask = cv2.GaussianBlur(footprint.astype(np.float32), (0, 0), 1) < 0.5
    if not outside_mask.any():
        return np.zeros((footprint.sum(), 2), np.float32)
    heights = cv2.distanceTransform((~outside_mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    # The last bit of these distances depends on the buffer's alignment. Their squares are integers.
    heights = cv2.GaussianBlur(np.sqrt(np.rint(heights**2)), (0, 0), 0.8)
    slopes = np.stack([cv2.Sobel(heights, cv2.CV_32F, *order, scale=1 / 8)[footprint] for order in ((1, 0), (0, 1))], 1)
    return slopes - slopes.mean(axis=0)


def _fit_roof(pixels: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Return the hip roof that best explains `pixels`, (N, 3): their mean color, shaded by a least-squares fit."""
    color = pixels.mean(axis=0)
    slopes = _compute_roof_slopes(footprint)
    relative_brightness = pixels.mean(axis=1) / max(color.mean(), 1) - 1
    # The ridge term keeps a sliver, whose slopes barely vary, from fitting its noise.
    light = np.linalg.solve(slopes.T @ slopes + np.eye(2), slopes.T @ relative_brightness)
    return color * (1 + slopes @ light)[:, None]


def compute_roof_pitch(footprint: np.ndarray, instance_bank: InstanceBank) -> float:
    """Return the relative pitch of a roof, in [0, 1]. It is 0 for one much wider than the bank's typical object."""
    half_width = compute_distance_transform(~footprint).max()
    return float(np.clip(2 - half_width / instance_bank.typical_side_length * 1.5, 0, 1))


def shade_roof(
    footprint: np.ndarray, color: np.ndarray, shadow: Shadow, instance_bank: InstanceBank, rng: np.random.Generator
) -> np.ndarray:
    """Return the N pixels of a roof of `color` on `footprint`, (N, 3) float, lit from the side opposite `shadow`."""
    pitch = compute_roof_pitch(footprint, instance_bank)
    light = shadow.offset / np.linalg.norm(shadow.offset) * rng.uniform(*ROOF_SHADING_RANGE) * pitch
    return color * (1 + _compute_roof_slopes(footprint) @ light)[:, None]


def erase_objects(image: np.ndarray, removed_mask: np.ndarray, margin: float) -> np.ndarray:
    """Cover `removed_mask` and its shadows with the nearby ground that best matches its surroundings."""
    image = image.copy()
    hole_mask = dilate_mask(removed_mask, 0.6 * margin)
    patch_size = round(GROUND_PATCH_SIZE * margin)
    for _, window, mask in iterate_components(hole_mask.astype(np.uint8), round(GROUND_SEARCH_RADIUS * margin)):
        pixels, holes = image[window], hole_mask[window]
        surroundings = dilate_mask(mask, 2 * margin) & ~holes
        if not surroundings.any():
            continue
        errors = np.abs(pixels - np.median(pixels[surroundings], axis=0)).mean(axis=2) + 1000 * holes
        size = min(patch_size, *mask.shape)
        costs = cv2.blur(errors, (size, size), anchor=(0, 0))[: len(mask) - size + 1, : mask.shape[1] - size + 1]
        top, left = np.unravel_index(costs.argmin(), costs.shape)
        padding = ((top, len(mask) - top - size), (left, mask.shape[1] - left - size), (0, 0))
        ground = np.pad(pixels[top : top + size, left : left + size], padding, "symmetric")
        image[window] = blend_images(pixels, ground, feather_mask(mask, 0.5 * margin))
    return image


def paint_footprints(
    control_map: np.ndarray,
    instance_bank: InstanceBank,
    rng: np.random.Generator,
    shadow: Shadow | None = None,
    sample_color: Callable[[int, InstanceBank, np.random.Generator], np.ndarray] = sample_object_color,
) -> np.ndarray:
    """Return a `color_image` for `build_filled_inputs`: a sampled color for each component, shaded by `shadow`."""
    color_image = np.zeros((*control_map.shape, 3), np.uint8)
    for class_id, window, mask in iterate_components(get_object_map(control_map, instance_bank)):
        color = sample_color(class_id, instance_bank, rng)
        if shadow and class_id in instance_bank.raised_classes:
            color = shade_roof(mask, color, shadow, instance_bank, rng)
        color_image[window][mask] = to_uint8(color)
    return color_image


def compute_inpaint_mask(control_map: np.ndarray, margin: float, radius: float = INPAINT_RADIUS) -> np.ndarray:
    """Return the pixels within `radius` times `margin` of a change of `control_map`."""
    return dilate_mask(control_map > 0, max(radius * margin, MIN_INPAINT_PIXELS))


def build_filled_inputs(
    ground_image: np.ndarray,
    color_image: np.ndarray,
    control_map: np.ndarray,
    instance_bank: InstanceBank,
    shadow: Shadow | None = None,
    radius: float = INPAINT_RADIUS,
) -> BridgeInputs:
    """Build the inputs that draw `control_map` on `ground_image`.

    Args:
        ground_image: The image before the change, with any removed objects already erased.
        color_image: Each component of `control_map` is filled with its mean color and its shading in this image.
        control_map: (H, W) uint8. Class IDs for a semantic bank. Else `ADDED`, or `REMOVED` for erased objects.
        instance_bank: Supplies the margin, and the type of `control_map`.
        shadow: The shadow of the added objects.
        radius: How far the inpainting mask extends beyond the footprints, in units of the margin.
    """
    prior = ground_image.copy()
    inpaint_mask = compute_inpaint_mask(control_map, instance_bank.margin, radius)
    object_map = get_object_map(control_map, instance_bank)
    if shadow:
        prior = add_shadow(prior, np.isin(object_map, instance_bank.raised_classes), *shadow)
    for _, window, mask in iterate_components(object_map):
        prior[window][mask] = to_uint8(_fit_roof(color_image[window][mask], mask))
    return BridgeInputs(reference_image=ground_image, composite=prior, inpaint_mask=inpaint_mask, control=control_map)
