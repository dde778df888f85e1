"""The pseudo-labeler: predicts change, the objects present at each date, and the ground that could receive one."""

import hashlib
from dataclasses import dataclass
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from cachetools import LRUCache, cachedmethod
from torch import Tensor, nn
from torch.nn import functional as F

from changebridge.data.pair import DATES, Layers, Pair
from changebridge.nn.backbones import Backbone, PlainEncoder, SiameseNetwork
from changebridge.nn.layers import build_conv_block, build_segmentation_head, fuse_feature_pyramid, resize_like
from changebridge.utils.devices import autocast, move_to_device, normalize_images, stack_to_tensor

OBJECT_HEAD_CHANNELS = 32
# About 330 MB for 256 px tiles.
MAX_CACHED_PREDICTIONS = 1024
OFFLINE_HINT = "connect once, or pass --set scout.pretrained=false"


class PseudoLabelerNetwork(SiameseNetwork):
    """A siamese change detector with a second head that segments each date on its own.

    Args:
        backbone: The name of a timm model, or `None` for a small encoder without pretrained weights.
        pretrained: Whether to load the pretrained weights of `backbone`.
        downsampling: The factor by which images are reduced before the encoder. The outputs keep the full size.
    """

    def __init__(self, backbone: str | None, pretrained: bool, downsampling: int = 1) -> None:
        super().__init__(Backbone(backbone, pretrained, (0, 1, 2, 3), OFFLINE_HINT) if backbone else PlainEncoder())
        self.downsampling = downsampling
        feature_channels = self.encoder.feature_channels[1:]
        self.lateral = nn.ModuleList(build_conv_block(count, OBJECT_HEAD_CHANNELS, 1) for count in feature_channels)
        self.fuse = nn.ModuleList(build_conv_block(OBJECT_HEAD_CHANNELS, OBJECT_HEAD_CHANNELS) for _ in self.lateral)
        self.object_head = build_segmentation_head(OBJECT_HEAD_CHANNELS, 2)
        self.register_load_state_dict_pre_hook(_migrate_state_dict)

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        """Predict five maps from two batches of images, each (B, 3, H, W) in [-1, 1].

        Returns:
            Logits, (B, 5, H, W) float32: change, pre object, pre placement, post object and post placement.
        """
        images = torch.cat([pre, post])
        if self.downsampling > 1:
            images = F.avg_pool2d(images, self.downsampling, ceil_mode=True)
        feature_maps = self.encoder(images)
        features = fuse_feature_pyramid(feature_maps[1:], self.lateral, self.fuse)
        pre_logits, post_logits = resize_like(self.object_head(features).float(), pre).chunk(2)
        change_logits = self.predict_change(feature_maps, pre)[:, None]
        return torch.cat([change_logits, pre_logits, post_logits], dim=1)


def _migrate_state_dict(_module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Release 0.4.0 stored `object_head` as `name_ground`."""
    for key in list(state_dict):
        if key.startswith(f"{prefix}name_ground."):
            state_dict[key.replace("name_ground", "object_head")] = state_dict.pop(key)


@dataclass(frozen=True)
class PseudoLabels:
    """The probabilities for one pair, each (H, W) float32 in [0, 1].

    Attributes:
        change_probability: That the pixel changed.
        object_probability: By date, that an object is present.
        placement_probability: By date, that the ground is of a type on which objects are built.
    """

    change_probability: np.ndarray
    object_probability: dict[str, np.ndarray]
    placement_probability: dict[str, np.ndarray]

    @classmethod
    def from_quantized(cls, probabilities: np.ndarray) -> Self:
        """Unpack (5, H, W) uint8 probabilities in [0, 255], in the network's channel order."""
        change, pre_object, pre_placement, post_object, post_placement = probabilities / np.float32(255)
        return cls(change, {"pre": pre_object, "post": post_object}, {"pre": pre_placement, "post": post_placement})


def quantize_probabilities(logits: Tensor) -> np.ndarray:
    """Map logits of any shape to uint8 probabilities in [0, 255]."""
    return (logits.sigmoid() * 255).round().byte().cpu().numpy()


def _compute_cache_key(_self: object, pair: Pair, rotation_count: int) -> tuple[object, ...]:
    """Hash the pixels, because pairs of different stores may have the same key."""
    digests = [hashlib.sha256(pair.layers[date].tobytes()).digest() for date in DATES if date in pair.layers]
    return (rotation_count, *digests)


class PseudoLabeler:
    """Thread-safe inference with a `PseudoLabelerNetwork`, on `device`."""

    def __init__(self, network: PseudoLabelerNetwork, device: torch.device) -> None:
        self.device = device
        self.network = move_to_device(network, device).eval()
        self._cache: LRUCache = LRUCache(MAX_CACHED_PREDICTIONS)
        self._lock = Lock()

    @torch.inference_mode()
    def _predict_logits(self, pairs: list[Layers]) -> Tensor:
        device = self.device
        with autocast(device):
            pre = normalize_images(stack_to_tensor([pair["pre"] for pair in pairs], device))
            post = normalize_images(stack_to_tensor([pair["post"] for pair in pairs], device))
            return self.network(pre, post)

    def predict_batch(self, pairs: list[Layers]) -> list[PseudoLabels]:
        """Predict for pairs of one size, each with `pre` and `post`, (H, W, 3) uint8, in one forward pass."""
        batch_probabilities = quantize_probabilities(self._predict_logits(pairs))
        return [PseudoLabels.from_quantized(probabilities) for probabilities in batch_probabilities]

    @cachedmethod(lambda self: self._cache, key=_compute_cache_key, lock=lambda self: self._lock)
    def _predict_quantized(self, pair: Pair, rotation_count: int) -> np.ndarray:
        pre = pair.layers["pre"]
        post = pair.layers.get("post", pre)
        views = [{"pre": np.rot90(pre, turns), "post": np.rot90(post, turns)} for turns in range(rotation_count)]
        aligned_logits = [logits.rot90(-turns, (1, 2)) for turns, logits in enumerate(self._predict_logits(views))]
        return quantize_probabilities(torch.stack(aligned_logits).mean(0))

    def predict_cached(self, pair: Pair, average_rotations: bool = False) -> PseudoLabels:
        """Predict for one square pair, and cache the result. A single image serves as both dates.

        Args:
            pair: A pair with a `pre` layer, (H, W, 3) uint8.
            average_rotations: Average the logits of four quarter turns. Labels justify the cost; placement does not.
        """
        return PseudoLabels.from_quantized(self._predict_quantized(pair, 4 if average_rotations else 1))
