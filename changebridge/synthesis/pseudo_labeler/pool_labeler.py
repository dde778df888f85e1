"""The pool labeler: a change detector on frozen foundation features, which labels the pairs of the pool."""

import hashlib
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from changebridge.data.pair import DATES, Layers
from changebridge.data.store import PairSequence
from changebridge.nn.backbones import Backbone
from changebridge.nn.layers import (
    build_conv_block,
    build_segmentation_head,
    flip_by_index,
    fuse_feature_pyramid,
    resize_like,
)
from changebridge.synthesis.composition.instances import average_by_component
from changebridge.synthesis.pseudo_labeler.foundation import FoundationEncoder
from changebridge.synthesis.pseudo_labeler.model import OFFLINE_HINT, quantize_probabilities
from changebridge.utils.cache import load_or_compute_array
from changebridge.utils.devices import (
    autocast,
    get_module_device,
    move_to_device,
    normalize_images,
    stack_to_tensor,
)
from changebridge.utils.serialization import hash_state_dict

# The CNN's feature maps at strides 2 and 4. They locate outlines, and the foundation features recognize objects.
DETAIL_LEVELS = (0, 1)
PROJECTION_CHANNELS = 128
HEAD_CHANNELS = 48
# Each token is decoded into a square of cells with this side.
TOKEN_UPSAMPLING = 4
TOKEN_CHANNELS = 192
CELL_CHANNELS = 16
FEATURE_DROPOUT = 0.2
# A pixel whose change probability lies between these two is uncertain.
UNCHANGED_THRESHOLD = 0.3
CHANGED_THRESHOLD = 0.7
# A connected component of change with a lower mean probability is more often a false alarm than an object.
MIN_OBJECT_CONFIDENCE = 0.8
# Applies to labeled and to pool tiles separately. It is 1024 tiles of 256 px, whose DINOv2-small features take 2 GB.
MAX_TRAINING_PIXELS = 1024 * 256**2


def limit_pixel_count(pairs: PairSequence) -> PairSequence:
    """Return an even subsample of `pairs` with at most `MAX_TRAINING_PIXELS` for each date."""
    return pairs.select_evenly(max(MAX_TRAINING_PIXELS // pairs.store.tile_size**2, 1))


def _pair_dates(features: Tensor) -> Tensor:
    """Map (2B, C, h, w) features, pre images first, to `[pre, post, |pre - post|]`, (B, 3C, h, w)."""
    pre, post = features.chunk(2)
    return torch.cat([pre, post, (pre - post).abs()], dim=1)


def _build_token_decoder(upsampling: int) -> nn.Sequential:
    """Build the map from paired tokens to `upsampling` x `upsampling` cells each, with `HEAD_CHANNELS` channels.

    A token encodes where in its patch an outline lies. Interpolation between tokens cannot recover that.
    """
    if upsampling == 1:
        return nn.Sequential(
            build_conv_block(3 * PROJECTION_CHANNELS, 2 * HEAD_CHANNELS, 1),
            build_conv_block(2 * HEAD_CHANNELS, HEAD_CHANNELS),
        )
    return nn.Sequential(
        build_conv_block(3 * PROJECTION_CHANNELS, TOKEN_CHANNELS, 1),
        build_conv_block(TOKEN_CHANNELS, TOKEN_CHANNELS),
        nn.Conv2d(TOKEN_CHANNELS, CELL_CHANNELS * upsampling**2, 1),
        nn.PixelShuffle(upsampling),
        nn.BatchNorm2d(CELL_CHANNELS),
        nn.ReLU(inplace=True),
        build_conv_block(CELL_CHANNELS, HEAD_CHANNELS),
    )


class PoolLabelerNetwork(nn.Module):
    """The trainable part of the pool labeler.

    Args:
        backbone: The name of the timm CNN that supplies the detail features.
        pretrained: Whether to load the pretrained weights of `backbone`.
        foundation_channels: The channel count of the foundation features.
        upsampling: The number of cells along a side of a token. Models of releases up to 0.6.0 have 1.
    """

    def __init__(self, backbone: str, pretrained: bool, foundation_channels: int, upsampling: int) -> None:
        super().__init__()
        self.upsampling = upsampling
        self.encoder = Backbone(backbone, pretrained, DETAIL_LEVELS, OFFLINE_HINT)
        self.projection = nn.Sequential(
            nn.Dropout2d(FEATURE_DROPOUT), build_conv_block(foundation_channels, PROJECTION_CHANNELS, 1)
        )
        self.coarse_decoder = _build_token_decoder(upsampling)
        lateral_blocks = [build_conv_block(3 * count, HEAD_CHANNELS, 1) for count in self.encoder.feature_channels]
        merge_blocks = [build_conv_block(HEAD_CHANNELS, HEAD_CHANNELS) for _ in DETAIL_LEVELS]
        self.lateral = nn.ModuleList([*lateral_blocks, nn.Identity()])
        self.merge = nn.ModuleList([*merge_blocks, nn.Identity()])
        self.head = build_segmentation_head(HEAD_CHANNELS)
        self.coarse_head = build_segmentation_head(HEAD_CHANNELS)

    def forward(self, pre: Tensor, post: Tensor, foundation_features: Tensor) -> tuple[Tensor, Tensor]:
        """Predict change.

        Args:
            pre: (B, 3, H, W) float in [-1, 1].
            post: The same for the later date.
            foundation_features: (B, 2, C, G, G), covering the same ground as the images.

        Returns:
            The logits, and auxiliary logits from the foundation features alone. Both are (B, H, W) float32.
        """
        projected = self.projection(torch.cat(foundation_features.float().unbind(1)))
        coarse_features = self.coarse_decoder(_pair_dates(projected))
        # Tokens cannot be flipped without falsifying the positions that they encode, but decoded cells can.
        augment = flip_by_index if self.training else nn.Identity()
        detail_features = map(_pair_dates, self.encoder(torch.cat([augment(pre), augment(post)])))
        fused = fuse_feature_pyramid([*detail_features, augment(coarse_features)], self.lateral, self.merge)
        logits = resize_like(augment(self.head(fused)).float(), pre)
        coarse_logits = resize_like(self.coarse_head(coarse_features).float(), pre)
        return logits[:, 0], coarse_logits[:, 0]


def threshold_change_probability(probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map a (H, W) uint8 probability in [0, 255] to the change mask and the mask of certain pixels, (H, W) bool."""
    probability = probability / np.float32(255)
    change_mask = probability > (UNCHANGED_THRESHOLD + CHANGED_THRESHOLD) / 2
    _, component_labels = cv2.connectedComponents(change_mask.astype(np.uint8))
    change_mask &= average_by_component(component_labels, probability, change_mask) >= MIN_OBJECT_CONFIDENCE
    return change_mask, (probability <= UNCHANGED_THRESHOLD) | (probability >= CHANGED_THRESHOLD)


class PoolLabeler(nn.Module):
    """A `FoundationEncoder` with its `PoolLabelerNetwork`, on `device`. Inference is thread-safe."""

    def __init__(
        self, foundation: str, backbone: str, pretrained: bool, device: torch.device, upsampling: int = TOKEN_UPSAMPLING
    ) -> None:
        super().__init__()
        self.foundation = FoundationEncoder(foundation, pretrained).to(device)
        self.network = PoolLabelerNetwork(backbone, pretrained, self.foundation.out_channels, upsampling)
        move_to_device(self.network, device).eval()

    @cached_property
    def _cache_key(self) -> list[str]:
        return [*self.foundation.cache_key, hash_state_dict(self.network.state_dict())]

    @torch.no_grad()
    def predict(self, layers: Layers, features: np.ndarray | None = None) -> np.ndarray:
        """Return a square pair's change probability, (H, W) uint8 in [0, 255].

        Args:
            layers: `pre` and `post`, (H, W, 3) uint8.
            features: The pair's foundation features, if they are already extracted.
        """
        device = get_module_device(self)
        if features is None:
            features = self.foundation.extract_features(layers)
        pre, post = (normalize_images(stack_to_tensor([layers[date]], device)) for date in DATES)
        with autocast(device):
            logits, _ = self.network(pre, post, stack_to_tensor([features], device))
        return quantize_probabilities(logits[0])

    def predict_cached(self, layers: Layers, features: np.ndarray | None = None) -> np.ndarray:
        """Like `predict`, with the result cached on disk. The weights must not change after the first call."""

        def write_probability(path: Path) -> None:
            with path.open("wb") as file:
                np.save(file, self.predict(layers, features))

        pixel_hashes = [hashlib.sha256(layers[date].tobytes()).hexdigest() for date in DATES]
        return load_or_compute_array("pool-labels", [*self._cache_key, *pixel_hashes], write_probability)
