"""Blends the bridge's output into its prior around each object. Array types are those of `image_ops`."""

import cv2
import numpy as np

from changebridge.synthesis.composition.footprints import iterate_components
from changebridge.synthesis.composition.image_ops import blend_images, compute_distance_transform, dilate_mask

# In pixels.
ANTIALIASING_SIGMA = 0.7


def _blend_window(
    image: np.ndarray, prior: np.ndarray, object_mask: np.ndarray, distance: np.ndarray, margin: float
) -> np.ndarray:
    weight = np.clip(1 - distance / margin, 0, 1) * ~object_mask
    kernel_size = (2 * int(margin) + 1,) * 2
    difference_sum = cv2.blur((image.astype(np.float32) - prior) * weight[..., None], kernel_size)
    mean_difference = difference_sum / (cv2.blur(weight, kernel_size)[..., None] + 1e-6)
    image = np.where(object_mask[..., None], image, blend_images(prior, image - mean_difference, weight))
    outline_mask = dilate_mask(object_mask, 1) & dilate_mask(~object_mask, 1)
    return np.where(outline_mask[..., None], cv2.GaussianBlur(image, (0, 0), ANTIALIASING_SIGMA), image)


def blend_seams(
    image: np.ndarray, prior: np.ndarray, object_mask: np.ndarray, change_mask: np.ndarray, margin: float
) -> np.ndarray:
    """Return the objects of the bridge's `image` on `prior`, with antialiased outlines and without a halo.

    Outside `object_mask`, the difference from `prior` loses its local mean, and fades to zero at `margin` pixels from
    `change_mask`, which contains the objects and the removals.
    """
    blended_image, distance = prior.copy(), compute_distance_transform(change_mask)
    for _, window, mask in iterate_components((distance <= margin).astype(np.uint8)):
        pixels = _blend_window(image[window], prior[window], object_mask[window], distance[window], margin)
        blended_image[window][mask] = pixels[mask]
    return blended_image
