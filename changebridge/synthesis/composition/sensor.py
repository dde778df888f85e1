"""Gives drawn pixels the optical blur and the compression of real imagery. Array types are those of `image_ops`.

Without them, a detector recognizes a drawn object by the sharp change of hue at its outline, and misses real objects.
"""

import cv2
import numpy as np

from changebridge.data.pair import encode_jpeg
from changebridge.synthesis.composition.image_ops import dilate_mask

# In pixels.
BLUR_SIGMA_RANGE = (0.1, 0.8)
BLUR_MARGIN = 1.5
JPEG_QUALITY_RANGE = (60, 95)


def apply_sensor_effects(
    image: np.ndarray, object_mask: np.ndarray, drawn_mask: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `image` with a random blur on the objects, and random compression. Only `drawn_mask` is modified."""
    blurred_image = cv2.GaussianBlur(image, (0, 0), rng.uniform(*BLUR_SIGMA_RANGE))
    blurred_image = np.where(dilate_mask(object_mask, BLUR_MARGIN)[..., None], blurred_image, image)
    encoded = encode_jpeg(blurred_image, int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True)))
    compressed_image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert compressed_image is not None
    return np.where(drawn_mask[..., None], compressed_image, image)
