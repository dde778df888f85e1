"""FC-EF, FC-Siam-diff and FC-Siam-conc (Daudt, Le Saux and Boulch, 2018): a small UNet with three fusion types."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from cd_eval.detectors.base import Detector
from cd_eval.detectors.layers import compute_absolute_difference, concatenate_dates, downsample_2x
from changebridge.nn.layers import build_conv_block, build_segmentation_head

LEVEL_CHANNELS = (16, 32, 64, 128)
LEVEL_DEPTHS = (2, 2, 3, 3)
# How each fusion type computes a skip connection from encoder features.
SKIP_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "early": lambda features: features,
    "difference": compute_absolute_difference,
    "concatenation": concatenate_dates,
}


def _build_stage(channels: list[int]) -> nn.Sequential:
    return nn.Sequential(*(build_conv_block(*pair).append(nn.Dropout2d(0.2)) for pair in pairwise(channels)))


class FullyConvolutional(Detector):
    """A UNet on the stacked images (`early` fusion), or on each date with fused skip connections."""

    def __init__(self, fusion: Literal["early", "difference", "concatenation"]) -> None:
        super().__init__()
        self.fusion = fusion
        self.encoder, self.upsample, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        in_channels = 6 if fusion == "early" else 3
        for level, (channels, depth) in enumerate(zip(LEVEL_CHANNELS, LEVEL_DEPTHS, strict=True)):
            self.encoder.append(_build_stage([in_channels] + [channels] * depth))
            self.upsample.append(nn.ConvTranspose2d(channels, channels, 3, 2, padding=1, output_padding=1))
            skip_channels = 2 * channels if fusion == "concatenation" else channels
            decoder_channels = [channels + skip_channels] + [channels] * (depth - 1)
            if level > 0:
                decoder_channels.append(in_channels)
            self.decoder.append(_build_stage(decoder_channels))
            in_channels = channels
        self.classify = build_segmentation_head(LEVEL_CHANNELS[0], kernel_size=3)

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        features = torch.cat([pre, post], dim=1 if self.fusion == "early" else 0)
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(SKIP_FUNCTIONS[self.fusion](features))
            features = downsample_2x(features)
        features = features[-len(post) :]
        for skip, upsample, stage in reversed(list(zip(skips, self.upsample, self.decoder, strict=True))):
            height, width = skip.shape[2:]
            features = stage(torch.cat([upsample(features)[..., :height, :width], skip], dim=1))
        return self.classify(features).float()[:, 0]
