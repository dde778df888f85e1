"""The layers that the pseudo-labeler and the detectors share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Change is rare. A bias near its log-odds saves about the first hundred training steps.
INITIAL_LOGIT = -2.0


def build_segmentation_head(in_channels: int, out_channels: int = 1, kernel_size: int = 1) -> nn.Conv2d:
    """Build a convolution that maps features to logits, with its bias initialized to `INITIAL_LOGIT`."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    nn.init.constant_(convolution.bias, INITIAL_LOGIT)  # type: ignore[arg-type]
    return convolution


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Build a convolution, batch normalization and ReLU. With `stride` 1, the block preserves the spatial size."""
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    """Resize `features`, (B, C, h, w), bilinearly to the spatial size of `reference`, (..., H, W)."""
    if features.shape[-2:] == reference.shape[-2:]:
        return features
    return F.interpolate(features, reference.shape[-2:], mode="bilinear")


def flip_by_index(images: Tensor) -> Tensor:
    """Flip each item of a (B, C, H, W) batch in one of four ways, by its index. A second call restores the batch.

    To a network, which does not know an item's index, the flip is random. It needs no random number on the host.
    """
    indices = torch.arange(len(images), device=images.device).view(-1, 1, 1, 1)
    images = torch.where(indices % 2 == 1, images.flip(3), images)
    return torch.where(indices % 4 >= 2, images.flip(2), images).contiguous(memory_format=torch.channels_last)


def fuse_feature_pyramid(
    feature_maps: list[Tensor], lateral_blocks: nn.ModuleList, merge_blocks: nn.ModuleList
) -> Tensor:
    """Fuse feature maps top-down, as a feature pyramid network does.

    Args:
        feature_maps: One (B, C_i, H_i, W_i) tensor per level, finest first.
        lateral_blocks: For each level, the projection from C_i to C channels.
        merge_blocks: For each level, the block applied after the coarser result is added.

    Returns:
        Features of shape (B, C, H_0, W_0).
    """
    fused = merge_blocks[-1](lateral_blocks[-1](feature_maps[-1]))
    for level in reversed(range(len(feature_maps) - 1)):
        projected = lateral_blocks[level](feature_maps[level])
        fused = merge_blocks[level](projected + resize_like(fused, projected))
    return fused
