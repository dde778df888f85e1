"""The layers that only detectors share. Unless stated otherwise, features have shape (B, C, H, W)."""

from collections.abc import Callable

import torch
from timm.layers import EcaModule
from timm.layers.cbam import SpatialAttn
from torch import Tensor, nn
from torch.nn import functional as F


def downsample_2x(features: Tensor) -> Tensor:
    """Max-pool to half the height and width, rounded up."""
    return F.max_pool2d(features, 2, ceil_mode=True)


def concatenate_dates(features: Tensor) -> Tensor:
    """Reshape (2B, C, ...) features, of the pre images and then the post images, to (B, 2C, ...)."""
    return torch.cat(features.chunk(2), dim=1)


def compute_absolute_difference(features: Tensor) -> Tensor:
    """Reduce (2B, C, ...) features, of the pre images and then the post images, to |pre - post|, (B, C, ...)."""
    pre, post = features.chunk(2)
    return (pre - post).abs()


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute scaled dot-product attention with the fused kernel, which never stores the (N, M) matrix.

    Args:
        query: Shape (B, G, N, D), for G independent groups.
        key: Shape (B, G, M, D).
        value: Shape (B, G, M, C), with C >= D.

    Returns:
        Shape (B, G, N, C).
    """
    scale = query.shape[-1] ** -0.5
    # The fused kernel requires D = C. Zero padding does not change a dot product.
    padding = (0, value.shape[-1] - query.shape[-1])
    query, key = F.pad(query, padding).contiguous(), F.pad(key, padding).contiguous()
    return F.scaled_dot_product_attention(query, key, value.contiguous(), scale=scale)


class AxialAttention(nn.Module):
    """Self-attention along rows, then along columns (Ho et al., 2019)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.axes = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels)) for _ in range(2)
        )

    def forward(self, features: Tensor) -> Tensor:
        grid = features.permute(0, 2, 3, 1)
        for projection in self.axes:
            query, key, value = projection(grid).chunk(3, dim=-1)
            grid = (grid + compute_attention(query, key, value)).transpose(1, 2)
        return grid.permute(0, 3, 1, 2)


class NonLocalBlock(nn.Module):
    """The embedded Gaussian non-local block, with subsampled keys and values (Wang et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Conv2d(channels, channels // 2, 1) for _ in range(3))
        self.out = nn.Conv2d(channels // 2, channels, 1)
        nn.init.zeros_(self.out.weight)

    def forward(self, features: Tensor) -> Tensor:
        projections = self.query(features), downsample_2x(self.key(features)), downsample_2x(self.value(features))
        query, key, value = (projection.flatten(2).mT[:, None] for projection in projections)
        attended = compute_attention(query, key, value)[:, 0]
        return features + self.out(attended.mT.unflatten(2, features.shape[2:]))


class ChannelAttention(nn.Module):
    """CBAM's channel weights, (B, C, 1, 1) in (0, 1) (Woo et al., 2018)."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden_channels = channels // reduction
        self.mlp = nn.Sequential(nn.Linear(channels, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, channels))

    def forward(self, features: Tensor) -> Tensor:
        pooled = torch.stack([features.mean((2, 3)), features.amax((2, 3))])
        return self.mlp(pooled).sum(0).sigmoid()[..., None, None]


# Builders that take the channel count, by the value of `detector.smdnet.attention`.
ATTENTION_BLOCKS: dict[str, Callable[[int], nn.Module]] = {
    "sa": lambda _: SpatialAttn(),
    "eca": EcaModule,
    "axial": AxialAttention,
    "non-local": NonLocalBlock,
    "none": nn.Identity,
}
