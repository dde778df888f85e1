"""SNUNet (Fang et al., 2021): a siamese UNet++ whose four outputs are weighted by ensemble channel attention."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from cd_eval.detectors.base import Detector
from cd_eval.detectors.layers import ChannelAttention, concatenate_dates, downsample_2x
from changebridge.nn.layers import build_conv_block, build_segmentation_head

CHANNELS = (32, 64, 128, 256, 512)
LEVEL_COUNT = len(CHANNELS)
# The (level, column) of each decoder node, in topological order.
NODE_INDICES = [(level, column) for column in range(1, LEVEL_COUNT) for level in range(LEVEL_COUNT - column)]


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.input_conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.rest = nn.Sequential(
            nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True), build_conv_block(out_channels, out_channels)[:2]
        )

    def forward(self, features: Tensor) -> Tensor:
        features = self.input_conv(features)
        return (features + self.rest(features)).relu()


class SNUNet(Detector):
    """SNUNet-CD with 32 base channels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(_ResidualBlock(*pair) for pair in pairwise((3, *CHANNELS)))
        self.upsample = nn.ModuleList(
            nn.ConvTranspose2d(CHANNELS[level + 1], CHANNELS[level + 1], 2, 2) for level, _ in NODE_INDICES
        )
        self.nodes = nn.ModuleList(
            _ResidualBlock((column + 1) * CHANNELS[level] + CHANNELS[level + 1], CHANNELS[level])
            for level, column in NODE_INDICES
        )
        self.within = ChannelAttention(CHANNELS[0], 4)
        self.between = ChannelAttention(4 * CHANNELS[0], 16)
        self.classify = build_segmentation_head(4 * CHANNELS[0])

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        # For each level: the inputs of its next node, and its latest output.
        skips: list[list[Tensor]] = []
        latest: list[Tensor] = []
        features = torch.cat([pre, post])
        for level in range(LEVEL_COUNT - 1):
            features = self.encoder[level](features)
            skips.append([concatenate_dates(features)])
            latest.append(features[len(pre) :])
            features = downsample_2x(features)
        # The last level encodes only the post images.
        latest.append(self.encoder[-1](features[len(pre) :]))

        for (level, _), upsample, node in zip(NODE_INDICES, self.upsample, self.nodes, strict=True):
            height, width = latest[level].shape[2:]
            upsampled = upsample(latest[level + 1])[..., :height, :width]
            latest[level] = node(torch.cat([*skips[level], upsampled], dim=1))
            skips[level].append(latest[level])

        outputs = skips[0][1:]
        concatenated = torch.cat(outputs, dim=1)
        intra_group_weights = self.within(sum(outputs)).repeat(1, len(outputs), 1, 1)
        weighted = self.between(concatenated) * (concatenated + intra_group_weights)
        return self.classify(weighted).float()[:, 0]
