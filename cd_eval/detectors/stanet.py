"""STANet (Chen and Shi, 2020): change is the distance between the embeddings of two dates."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cd_eval.detectors.base import Detector
from cd_eval.detectors.layers import compute_attention
from changebridge.nn.backbones import RESNET, Backbone
from changebridge.nn.layers import build_conv_block, resize_like
from changebridge.nn.losses import Labels, compute_masked_mean
from changebridge.nn.winograd import WinogradMode

LATERAL_CHANNELS = 96
EMBEDDING_DIM = 256
MARGIN = 2.0
PYRAMID_GRID_SIZES = (1, 2, 4, 8)


class GridAttention(nn.Module):
    """Self-attention over the pixels of both dates, within each cell of a `grid_size` x `grid_size` grid."""

    def __init__(self, grid_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.query, self.key = (build_conv_block(EMBEDDING_DIM, EMBEDDING_DIM // 8, 1)[:2] for _ in range(2))
        self.value = nn.Conv2d(EMBEDDING_DIM, EMBEDDING_DIM, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Map (2B, C, H, W) features, of the pre images and then the post images, to the same shape."""
        height, width = features.shape[2:]
        grid_size = self.grid_size
        features = F.pad(features, (0, -width % grid_size, 0, -height % grid_size), "replicate")
        batch_size = len(features) // 2
        cell_height, cell_width = features.shape[2] // grid_size, features.shape[3] // grid_size

        def group_by_cell(projected: Tensor) -> Tensor:
            cells = projected.permute(0, 2, 3, 1).reshape(
                2, batch_size, grid_size, cell_height, grid_size, cell_width, -1
            )
            return cells.permute(1, 2, 4, 0, 3, 5, 6).reshape(
                batch_size, grid_size**2, 2 * cell_height * cell_width, -1
            )

        query, key, value = (group_by_cell(projection(features)) for projection in (self.query, self.key, self.value))
        attended = compute_attention(query, key, value)
        attended = attended.reshape(batch_size, grid_size, grid_size, 2, cell_height, cell_width, EMBEDDING_DIM)
        attended = attended.permute(3, 0, 1, 4, 2, 5, 6).reshape(2 * batch_size, *features.shape[2:], EMBEDDING_DIM)
        return attended[:, :height, :width].permute(0, 3, 1, 2)


class _PyramidAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(map(GridAttention, PYRAMID_GRID_SIZES))
        self.merge = nn.Conv2d(len(PYRAMID_GRID_SIZES) * EMBEDDING_DIM, EMBEDDING_DIM, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.merge(torch.cat([branch(features) for branch in self.branches], dim=1))


class STANet(Detector):
    """STANet on ResNet-18, optionally with the pyramid attention module (PAM). Its logit is distance - margin / 2."""

    def __init__(self, pretrained: bool, pyramid_attention: bool) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.encoder = Backbone(RESNET, pretrained, (1, 2, 3, 4))
        self.lateral = nn.ModuleList(
            build_conv_block(channels, LATERAL_CHANNELS, 1) for channels in self.encoder.feature_channels
        )
        output_block = build_conv_block(EMBEDDING_DIM, EMBEDDING_DIM)
        # With unit variance, the initial distance between embeddings would be about six margins.
        nn.init.constant_(output_block[1].weight, MARGIN / EMBEDDING_DIM**0.5)  # type: ignore[arg-type]
        self.embed = nn.Sequential(build_conv_block(4 * LATERAL_CHANNELS, EMBEDDING_DIM), output_block)
        if pyramid_attention:
            self.embed.append(_PyramidAttention())

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        feature_maps = self.encoder(torch.cat([pre, post]))
        projected_maps = [
            resize_like(lateral(features), feature_maps[0])
            for lateral, features in zip(self.lateral, feature_maps, strict=True)
        ]
        pre_embedding, post_embedding = self.embed(torch.cat(projected_maps, dim=1)).chunk(2)
        distance = torch.linalg.vector_norm((pre_embedding - post_embedding).float(), dim=1, keepdim=True)
        return resize_like(distance, pre)[:, 0] - MARGIN / 2

    def compute_loss(self, pre: Tensor, post: Tensor, labels: Labels) -> Tensor:
        """Compute the batch-balanced contrastive loss."""
        with WinogradMode():
            distance = self(pre, post) + MARGIN / 2
        unchanged_loss = compute_masked_mean(distance.square(), ~labels.mask & labels.valid)
        changed_loss = compute_masked_mean((MARGIN - distance).relu().square(), labels.mask & labels.valid)
        return unchanged_loss + changed_loss
