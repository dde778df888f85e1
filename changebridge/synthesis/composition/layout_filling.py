"""Composes a bridge's prior for a user's layout, by warping instances into its outlines."""

import cv2
import numpy as np

from changebridge.bridge.conditioning import REMOVED
from changebridge.synthesis.composition.image_ops import (
    blend_images,
    compute_distance_transform,
    feather_mask,
    inpaint_holes,
)
from changebridge.synthesis.composition.instances import InstanceBank, InstanceCrop, get_padded_window, warp_instance

INSTANCE_CANDIDATE_COUNT = 16
# The cost of a unit of log scale distortion, relative to IoU.
DISTORTION_WEIGHT = 0.15


def _compute_rectangle_corners(mask: np.ndarray) -> np.ndarray:
    """Return the (x, y) corners of the minimum-area rectangle around `mask`, (4, 2) float32."""
    return cv2.boxPoints(cv2.minAreaRect(cv2.findNonZero(mask.astype(np.uint8))))


def _select_best_instance(
    target_mask: np.ndarray, class_id: int, instance_bank: InstanceBank, rng: np.random.Generator
) -> InstanceCrop:
    """Warp random instances onto `target_mask`, (h, w) bool, and return the best by IoU and distortion."""
    target_corners = _compute_rectangle_corners(target_mask)
    candidates, costs = [], []
    for _ in range(INSTANCE_CANDIDATE_COUNT):
        crop = instance_bank.crop_instance(instance_bank.sample_instance(class_id, rng))
        corners = _compute_rectangle_corners(crop.mask)
        for quarter_turns in range(4):
            matrix = cv2.getAffineTransform(np.roll(corners, quarter_turns, axis=0)[:3], target_corners[:3])
            warped_mask = warp_instance(crop, matrix, target_mask.shape[::-1]).mask
            distortion = np.abs(np.log(np.linalg.svd(matrix[:, :2], compute_uv=False) + 1e-6)).sum()
            iou = (warped_mask & target_mask).sum() / (warped_mask | target_mask).sum()
            candidates.append((crop, matrix))
            costs.append(DISTORTION_WEIGHT * distortion - iou)
    crop, matrix = candidates[np.argmin(costs)]
    return warp_instance(crop, matrix, target_mask.shape[::-1])


def _extend_instance(crop: InstanceCrop, target_mask: np.ndarray) -> np.ndarray:
    """Inpaint the object of `crop` over the pixels of `target_mask` that it misses. Return (h, w, 3) uint8."""
    missing_mask = target_mask & ~crop.mask
    extended_image = inpaint_holes(crop.image, ~crop.mask & (compute_distance_transform(missing_mask) < 4))
    return np.where(missing_mask[..., None], extended_image, crop.image)


def fill_layout(
    image: np.ndarray, class_map: np.ndarray, instance_bank: InstanceBank, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Fill each connected component of `class_map` with an instance of its class, or inpaint it if it is `REMOVED`.

    Args:
        image: (H, W, 3) uint8.
        class_map: Class IDs for a semantic bank, else `ADDED` or `REMOVED`; 0 for no change. (H, W) uint8.
        instance_bank: Must contain every class to add.
        rng: Samples the candidate instances.

    Returns:
        The composite, (H, W, 3) uint8, and the mask of modified pixels, (H, W) bool.
    """
    composite = image.copy()
    modified_mask = np.zeros(class_map.shape, bool)
    margin = instance_bank.margin
    for class_id in np.unique(class_map[class_map > 0]).tolist():
        class_mask = (class_map == class_id).astype(np.uint8)
        label_count, component_labels, statistics, _ = cv2.connectedComponentsWithStats(class_mask)
        for label in range(1, label_count):
            left, top, width, height = statistics[label, :4]
            window = get_padded_window(top, left, height, width, padding=2 * int(margin) + 2)
            target_mask = component_labels[window] == label
            alpha = feather_mask(target_mask, margin) * (target_mask | (class_map[window] == 0))
            if class_id == REMOVED and not instance_bank.is_semantic:
                foreground = inpaint_holes(composite[window], compute_distance_transform(target_mask) < margin / 2)
            else:
                # Where the instance's shape differs from the user's outline, the outline takes precedence.
                crop = _select_best_instance(target_mask, class_id, instance_bank, rng)
                foreground = _extend_instance(crop, target_mask)
                alpha = np.maximum(alpha * crop.alpha * ~crop.mask, target_mask)
            composite[window] = blend_images(composite[window], foreground, alpha)
            modified_mask[window] |= alpha > 0
    return composite, modified_mask
