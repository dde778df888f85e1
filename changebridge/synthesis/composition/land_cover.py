"""The prior of `simulate` for land-cover classes, as in SECOND. Array types are those of `image_ops`.

A small bridge cannot draw a field or a roof from one flat color, so regions start from real texture, and buildings
from the shaded roofs of a layout.
"""

import re

import cv2
import numpy as np

from changebridge.synthesis.composition.footprints import iterate_components
from changebridge.synthesis.composition.ground_texture import select_patches, synthesize_texture
from changebridge.synthesis.composition.image_ops import blend_images
from changebridge.synthesis.composition.instances import InstanceBank

BUILDING_CLASS_PATTERN = re.compile(r"\b(building|house|roof)s?\b", re.IGNORECASE)
# In pixels.
PATCH_SIZE = 16
BORDER_SIGMA = 1.5
# In 8-bit levels.
COLOR_DISTANCE_SCALE = 6


def is_land_cover(instance_bank: InstanceBank) -> bool:
    """Return whether the bridge of `instance_bank` was trained on classes that have no shading and no shadow."""
    return instance_bank.is_semantic and not instance_bank.raised_classes


def mark_building_classes(instance_bank: InstanceBank, class_names: list[str]) -> InstanceBank:
    """Return `instance_bank` with the classes that are named as buildings as its `raised_classes`."""
    class_ids = [
        index for index, name in enumerate(class_names) if BUILDING_CLASS_PATTERN.search(name.replace("_", " "))
    ]
    return InstanceBank(instance_bank.images, is_semantic=True, raised_classes=class_ids)


def _sample_patches(
    class_id: int, instance_bank: InstanceBank, color_distances: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return patches of one training region, or its mean color if it is narrower than a patch.

    Large regions are preferred, and so are those of images with a low value in `color_distances`.
    """
    instances = [instance for instance in instance_bank.instances if instance.class_id == class_id]
    distances = color_distances[[instance.image_index for instance in instances]]
    weights = np.exp(-distances / COLOR_DISTANCE_SCALE) * [instance.area for instance in instances]
    instance = instances[rng.choice(len(instances), p=weights / weights.sum())]
    crop, color = instance_bank.crop_instance(instance), instance_bank.compute_mean_color(instance)
    return select_patches(crop.image, crop.mask, color, PATCH_SIZE) or [
        np.full((PATCH_SIZE, PATCH_SIZE, 3), color, np.float32)
    ]


def paint_land_cover(
    image: np.ndarray, class_map: np.ndarray, instance_bank: InstanceBank, rng: np.random.Generator
) -> np.ndarray:
    """Return `image` with a texture of its class on each region of `class_map`, (H, W) uint8, and soft borders."""
    # An image of a similar mean color tends to have the same season and sensor.
    source_colors = np.array([cv2.mean(source.image) for source in instance_bank.images])
    color_distances = np.linalg.norm(source_colors - cv2.mean(image), axis=1)
    image = image.copy()
    for class_id, window, mask in iterate_components(class_map):
        texture = synthesize_texture(_sample_patches(class_id, instance_bank, color_distances, rng), mask.shape, rng)
        alpha = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), BORDER_SIGMA)
        image[window] = blend_images(image[window], texture, alpha)
    return image
