"""Limits what a bridge that draws may change on a roof. Array types are those of `image_ops`."""

import numpy as np

from changebridge.synthesis.composition.footprints import iterate_components
from changebridge.synthesis.composition.image_ops import to_uint8
from changebridge.synthesis.composition.instances import InstanceBank

# The bridge's detail fades between these side lengths, in units of the bank's typical one. Training has few larger
# roofs, and the network draws stripes on them.
FADE_SIDE_LENGTHS = (1.5, 2.5)
LARGE_ROOF_DETAIL = 0.25


def constrain_roofs(
    image: np.ndarray,
    prior: np.ndarray,
    control_map: np.ndarray,
    instance_bank: InstanceBank,
    chroma_weight: float = 0,
    large_roof_detail: float = LARGE_ROOF_DETAIL,
) -> np.ndarray:
    """Return `image` with the mean hue of `prior` on each roof, and with weaker detail on large roofs.

    Args:
        image: The bridge's output.
        prior: The composite that it started from.
        control_map: Its control map, (H, W) uint8.
        instance_bank: Supplies the scale, and the classes that have roofs.
        chroma_weight: The fraction of the bridge's variation in hue within a roof that is kept.
        large_roof_detail: The fraction of its detail that is kept on the largest roofs.
    """
    image = image.copy()
    for _, window, mask in iterate_components(control_map * np.isin(control_map, instance_bank.raised_classes)):
        relative_side_length = np.sqrt(mask.sum()) / instance_bank.typical_side_length
        detail_weight = np.interp(relative_side_length, FADE_SIDE_LENGTHS, (1, large_roof_detail))
        prior_pixels = prior[window][mask]
        luminance_ratio = (image[window][mask].mean(axis=1) + 1) / (prior_pixels.mean(axis=1) + 1)
        roof = prior_pixels * (1 + detail_weight * (luminance_ratio[:, None] - 1))
        chroma = image[window][mask] - roof
        chroma -= chroma.mean(axis=1, keepdims=True)
        image[window][mask] = to_uint8(roof + chroma_weight * detail_weight * (chroma - chroma.mean(axis=0)))
    return image
