"""Small bridges, autoencoders and a procedural dataset for the tests of `changebridge.bridge`."""

from dataclasses import dataclass

import diffusers
import numpy as np
import torch

from changebridge.bridge.codecs import load_codec
from changebridge.bridge.conditioning import LAYOUT_PALETTE
from changebridge.bridge.model import Bridge, ConditioningSpec
from changebridge.bridge.training import train_bridge
from changebridge.settings import BridgeSettings
from changebridge.utils.devices import CPU, resolve_device
from changebridge.utils.output_directory import lock_output_directory

TILE_SIZE = 32
TEXT_WIDTH = 8
TEXT_TOKEN_COUNT = 3
UNET_SETTINGS = {
    "control": "layout",
    "network": "unet",
    "objective": "preconditioned",
    "patch": 4,
    "widths": (16, 16),
    "feature_backbone": None,
    "steps": 3,
    "batch": 4,
}
ADVERSARIAL_SETTINGS = {"network": "compact", "objective": "adversarial", "patch": 2}
TEXT_SETTINGS = {"control": "text", "start": "pre", "repaint": "tile", "cross_attention": True, "concatenate": False}


def create_bridge(device=CPU, **overrides):
    settings = BridgeSettings(**UNET_SETTINGS | overrides)
    text_shape = (TEXT_WIDTH, TEXT_TOKEN_COUNT) if settings.control == "text" else (0, 0)
    torch.manual_seed(0)
    codec = load_codec(settings.codec, settings.patch, device)
    return Bridge(settings, codec, ConditioningSpec(LAYOUT_PALETTE, *text_shape)).to(device)


def randomize_weights(bridge):
    """Replace the zero-initialized output layer, with which the output would not depend on the inputs."""
    for parameter in bridge.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    return bridge.eval()


def save_autoencoder(class_name, directory):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    getattr(diffusers, class_name)(**blocks, block_out_channels=(8, 8, 8), norm_num_groups=4).save_pretrained(directory)
    return str(directory)


@dataclass
class HalfTileDataset:
    """The upper half brightens in even tiles and the lower half in odd ones. Only the control says which.

    With `is_text`, every caption has the same pooled embedding, so only its tokens tell the halves apart.
    """

    is_text: bool = False
    cache_key: str = "half-tile"

    def __len__(self):
        return 12

    def sample_example(self, rng):
        return self.get_full_tile(int(rng.integers(10_000)))

    def sample_caption(self, index, rng):
        embedding = np.zeros((1 + TEXT_TOKEN_COUNT, TEXT_WIDTH), np.float32)
        embedding[1:] = np.random.default_rng(index % 2).normal(size=(TEXT_TOKEN_COUNT, TEXT_WIDTH))
        return embedding

    def get_full_tile(self, index):
        rng = np.random.default_rng(index)
        image = rng.integers(40, 90, (TILE_SIZE, TILE_SIZE, 3), dtype=np.uint8)
        layout = np.zeros((TILE_SIZE, TILE_SIZE), np.uint8)
        layout[slice(TILE_SIZE // 2, None) if index % 2 else slice(TILE_SIZE // 2)] = 1
        return {
            "reference_image": image,
            "composite": image,
            "inpaint_mask": np.ones_like(layout, bool),
            "control": self.sample_caption(index, rng) if self.is_text else layout,
            "target": image + 120 * layout[..., None],
            "valid": np.ones_like(layout, bool),
        }


def train_on_half_tiles(directory, seed=0, dataset=None, **overrides):
    bridge = create_bridge(resolve_device(), **overrides)
    with lock_output_directory(directory, "test", {}):
        train_bridge(bridge, dataset or HalfTileDataset(is_text=not bridge.control_spec.is_spatial), seed, directory)
    return bridge
