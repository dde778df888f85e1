"""Builds a bridge's inputs from a pair. Training and generation share these functions, so that they agree."""

import numpy as np

from changebridge.bridge.conditioning import build_control_map
from changebridge.bridge.model import BridgeInputs
from changebridge.data.pair import Layers, get_valid_mask
from changebridge.settings import Control
from changebridge.synthesis.composition.image_ops import blend_images, feather_mask


def build_full_tile_inputs(layers: Layers, control: Control, margin: float) -> BridgeInputs:
    """Build the inputs that render a full post image with the pair's labeled changes.

    Args:
        layers: A labeled pair, with images (H, W, 3) uint8.
        control: A spatial control.
        margin: The width in pixels over which the changes are feathered into the pre image.
    """
    return BridgeInputs(
        reference_image=layers["pre"],
        composite=blend_images(layers["pre"], layers["post"], feather_mask(layers["mask"], margin)),
        inpaint_mask=get_valid_mask(layers),
        control=build_control_map(layers, control),
    )


def build_text_inputs(layers: Layers, embedding: np.ndarray) -> BridgeInputs:
    """Build the inputs that render a post image from `layers["pre"]`, (H, W, 3) uint8, and a caption's embedding."""
    pre = layers["pre"]
    return BridgeInputs(reference_image=pre, composite=pre, inpaint_mask=get_valid_mask(layers), control=embedding)
