"""Dense features from a frozen vision transformer."""

from functools import cached_property, partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional as F

from changebridge.data.pair import DATES, Layers
from changebridge.data.store import PairSequence
from changebridge.nn.backbones import ImageNetNormalization
from changebridge.utils.cache import create_memory_map, load_or_compute_array
from changebridge.utils.devices import (
    autocast,
    get_module_device,
    get_precision,
    limit_torch_threads,
    normalize_images,
    stack_to_tensor,
)
from changebridge.utils.executors import map_in_threads
from changebridge.utils.serialization import hash_state_dict, translate_download_errors

# The features are the outputs of this many evenly spaced transformer blocks.
SAMPLED_BLOCK_COUNT = 4
OFFLINE_HINT = "connect once, or pass --set scout.foundation=null"


class FoundationEncoder(nn.Module):
    """A frozen timm vision transformer, applied at about the native resolution.

    Args:
        name: The timm model name, or `local-dir:DIRECTORY`.
        pretrained: Whether to load its pretrained weights.
    """

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        self.normalize = ImageNetNormalization()
        with translate_download_errors(name, OFFLINE_HINT):
            self.network = timm.create_model(name, pretrained, num_classes=0, dynamic_img_size=True)
        self.patch_size: int = self.network.patch_embed.patch_size[0]
        depth = len(self.network.blocks)
        block_numbers = np.linspace(0, depth, SAMPLED_BLOCK_COUNT + 1)[1:]
        self.block_indices = sorted(set((np.ceil(block_numbers).astype(int) - 1).tolist()))
        self.out_channels: int = self.network.embed_dim * len(self.block_indices)
        self.requires_grad_(False).eval()

    @cached_property
    def cache_key(self) -> list[str]:
        """Everything but the pixels that the features depend on."""
        device = get_module_device(self)
        return [hash_state_dict(self.state_dict()), device.type, get_precision(device)]

    def compute_grid_size(self, image_size: int) -> int:
        """Return the number of tokens along a side of `image_size` pixels."""
        return max(round(image_size / self.patch_size), 1)

    @torch.no_grad()
    def extract_features(self, layers: Layers) -> np.ndarray:
        """Map a square pair to standardized features, (2, out_channels, G, G) float16, pre first."""
        device = get_module_device(self)
        images = normalize_images(stack_to_tensor([layers[date] for date in DATES], device))
        input_size = self.compute_grid_size(images.shape[-1]) * self.patch_size
        images = F.interpolate(self.normalize(images), input_size, mode="bilinear")
        with autocast(device):
            feature_maps = self.network.forward_intermediates(images, self.block_indices, intermediates_only=True)
        tokens = torch.stack(feature_maps, dim=1).float().movedim(2, -1)
        standardized = F.layer_norm(tokens, tokens.shape[-1:])
        return standardized.movedim(-1, 2).flatten(1, 2).half().cpu().numpy()

    def _write_features(self, pairs: PairSequence, path: Path) -> None:
        grid_size = self.compute_grid_size(pairs.store.tile_size)
        shape = (len(pairs), len(DATES), self.out_channels, grid_size, grid_size)
        array = create_memory_map(path, np.float16, shape)
        with limit_torch_threads():
            results = map_in_threads(
                lambda index: self.extract_features(pairs[index].layers), range(len(pairs)), "extracting features"
            )
            for index, features in enumerate(results):
                array[index] = features
        array.flush()

    def extract_features_cached(self, pairs: PairSequence) -> np.ndarray:
        """Return a memory map of every pair's features, (N, 2, out_channels, G, G) float16, cached on disk."""
        cache_key = [*self.cache_key, pairs.fingerprint]
        return load_or_compute_array("foundation-features", cache_key, partial(self._write_features, pairs))
