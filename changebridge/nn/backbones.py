"""Image encoders, and the siamese network built on them."""

from itertools import pairwise
from typing import Any

import timm
import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from changebridge.nn.layers import build_conv_block, build_segmentation_head, fuse_feature_pyramid, resize_like
from changebridge.utils.serialization import translate_download_errors

RESNET = "resnet18.a1_in1k"
OFFLINE_HINT = "connect once, or pass --set detector.pretrained=false"


class ImageNetNormalization(nn.Module):
    """Standardizes images, (B, 3, H, W) float in [-1, 1], with the ImageNet mean and standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return ((images + 1) / 2 - self.mean) / self.std


class Backbone(nn.Module):
    """A timm feature extractor.

    Args:
        name: The timm model name.
        pretrained: Whether to load its pretrained weights.
        out_indices: The indices of the feature maps to return.
        hint: The remedy to show if the download fails.
        **model_kwargs: Passed to `timm.create_model`.
    """

    def __init__(
        self, name: str, pretrained: bool, out_indices: tuple[int, ...], hint: str = OFFLINE_HINT, **model_kwargs: Any
    ) -> None:
        super().__init__()
        self.normalize = ImageNetNormalization()
        with translate_download_errors(f"timm/{name}", hint):
            self.network = timm.create_model(
                name, pretrained, features_only=True, out_indices=out_indices, **model_kwargs
            )
        self.feature_channels: list[int] = self.network.feature_info.channels()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map `images`, (B, 3, H, W) float in [-1, 1], to feature maps (B, C_i, H_i, W_i), finest first."""
        return self.network(self.normalize(images))


class PlainEncoder(nn.ModuleList):
    """Three strided convolutions with the interface of `Backbone`. It needs no download, for the demo and tests."""

    def __init__(self) -> None:
        feature_channels = [16, 24, 32]
        super().__init__(build_conv_block(*channels, stride=2) for channels in pairwise([3, *feature_channels]))
        self.feature_channels = feature_channels

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [images]
        for stage in self:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


class SiameseNetwork(nn.Module):
    """One encoder for both dates, and a light top-down head on `[pre, post, |pre - post|]` features."""

    def __init__(self, encoder: Backbone | PlainEncoder) -> None:
        super().__init__()
        head_channels = 16 if isinstance(encoder, PlainEncoder) else 48
        self.encoder = encoder
        self.compare = nn.ModuleList(
            build_conv_block(3 * channels, head_channels, 1) for channels in encoder.feature_channels
        )
        self.merge = nn.ModuleList(build_conv_block(head_channels, head_channels) for _ in encoder.feature_channels)
        self.classify = build_segmentation_head(head_channels)

    def predict_change(self, feature_maps: list[Tensor], reference: Tensor) -> Tensor:
        """Compute change logits from encoder features.

        Args:
            feature_maps: One (2B, C_i, H_i, W_i) tensor per level: the pre images, then the post images.
            reference: A tensor with the output's spatial size, (..., H, W).

        Returns:
            Logits, (B, H, W) float32.
        """
        paired_maps = []
        for features in feature_maps:
            pre, post = features.chunk(2)
            paired_maps.append(torch.cat([pre, post, (pre - post).abs()], dim=1))
        logits = self.classify(fuse_feature_pyramid(paired_maps, self.compare, self.merge))
        return resize_like(logits.float(), reference)[:, 0]

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        """Map two (B, 3, H, W) float batches in [-1, 1] to change logits, (B, H, W) float32."""
        return self.predict_change(self.encoder(torch.cat([pre, post])), pre)
