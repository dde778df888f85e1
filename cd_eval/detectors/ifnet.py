"""IFNet (Zhang et al., 2020): VGG-16 on each date, and a deeply supervised decoder with attention."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from timm.layers.cbam import SpatialAttn
from torch import Tensor, nn

from cd_eval.detectors.base import Detector
from cd_eval.detectors.layers import ChannelAttention, concatenate_dates
from changebridge.nn.backbones import Backbone
from changebridge.nn.layers import build_conv_block, build_segmentation_head, resize_like
from changebridge.nn.losses import Labels, compute_bce_dice_loss

# The output channels of each decoder stage's convolutions, coarsest stage first.
STAGE_CHANNELS = ((512, 512), (512, 256, 256), (256, 128, 128), (128, 64, 64), (64, 64, 64))


class _DecoderStage(nn.Module):
    def __init__(self, encoder_channels: int, coarse_channels: int, block_channels: tuple[int, ...]) -> None:
        super().__init__()
        in_channels = 2 * encoder_channels + coarse_channels
        self.upsample = nn.ConvTranspose2d(coarse_channels, coarse_channels, 2, 2) if coarse_channels else None
        self.gate = ChannelAttention(in_channels, 8) if coarse_channels else None
        blocks = (build_conv_block(*pair) for pair in pairwise((in_channels, *block_channels)))
        self.body = nn.Sequential(*blocks, SpatialAttn(), nn.BatchNorm2d(block_channels[-1]))

    def forward(self, features: Tensor, coarse_features: Tensor | None) -> Tensor:
        if self.upsample and self.gate:
            features = torch.cat([resize_like(self.upsample(coarse_features), features), features], dim=1)
            features = features * self.gate(features)
        return self.body(features)


class IFNet(Detector):
    """The image fusion network. A pretrained encoder is frozen."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.encoder = Backbone("vgg16.tv_in1k", pretrained, (0, 1, 2, 3, 4))
        encoder_channels = self.encoder.feature_channels[::-1]
        out_channels = [block_channels[-1] for block_channels in STAGE_CHANNELS]
        coarse_channels = [0, *out_channels[:-1]]
        self.stages = nn.ModuleList(map(_DecoderStage, encoder_channels, coarse_channels, STAGE_CHANNELS, strict=True))
        self.classify = nn.ModuleList(map(build_segmentation_head, out_channels))

    def _predict_stage_logits(self, pre: Tensor, post: Tensor) -> list[Tensor]:
        """Return each decoder stage's logits, (B, H, W), coarsest stage first."""
        feature_maps = self.encoder(torch.cat([pre, post]))[::-1]
        decoded = None
        stage_logits = []
        for features, stage, head in zip(feature_maps, self.stages, self.classify, strict=True):
            decoded = stage(concatenate_dates(features), decoded)
            stage_logits.append(resize_like(head(decoded).float(), pre)[:, 0])
        return stage_logits

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        return self._predict_stage_logits(pre, post)[-1]

    def compute_loss(self, pre: Tensor, post: Tensor, labels: Labels) -> Tensor:
        losses = [compute_bce_dice_loss(logits, labels) for logits in self._predict_stage_logits(pre, post)]
        return torch.stack(losses).mean()

    def iterate_training_phases(self) -> Iterator[float]:
        # VGG has no normalization layers, so its pretrained weights diverge at the decoder's learning rate.
        self.encoder.requires_grad_(not self.pretrained)
        yield 1.0
