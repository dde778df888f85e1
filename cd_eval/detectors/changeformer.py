"""ChangeFormer (Bandara and Patel, 2022), as Open-CD builds it: a siamese SegFormer."""

import logging

import torch
from torch import Tensor, nn

from cd_eval.detectors.base import Detector
from cd_eval.detectors.layers import concatenate_dates
from changebridge.errors import WeightsUnavailableError
from changebridge.nn.backbones import OFFLINE_HINT, ImageNetNormalization
from changebridge.nn.layers import build_conv_block, build_segmentation_head, resize_like
from changebridge.nn.losses import Labels, compute_bce_loss
from changebridge.settings import DetectorSettings
from changebridge.utils.serialization import translate_download_errors

MIT_CHANNELS = {"b0": [32, 64, 160, 256], "b1": [64, 128, 320, 512]}
HEAD_CHANNELS = 256

logger = logging.getLogger(__name__)


def build_mit_encoder(variant: str, checkpoint: str | None) -> nn.Module:
    """Build a Mix Transformer with transformers, since timm has none.

    Args:
        variant: A key of `MIT_CHANNELS`.
        checkpoint: A hub repository or a directory in the format of transformers; `None` for random weights.
    """
    from transformers import SegformerConfig, SegformerModel

    config = SegformerConfig(hidden_sizes=MIT_CHANNELS[variant])
    if not checkpoint:
        return SegformerModel(config)
    hint = f"name MiT-{variant.upper()} weights in detector.mit_weights, or {OFFLINE_HINT}"
    with translate_download_errors(checkpoint, hint):
        encoder, loading_info = SegformerModel.from_pretrained(checkpoint, config=config, output_loading_info=True)
    if missing_keys := loading_info["missing_keys"]:
        raise WeightsUnavailableError(f"{checkpoint}: has no weights for {min(missing_keys)}; {hint}")
    return encoder


class ChangeFormer(Detector):
    """A shared MiT encoder, and SegFormer's head on the concatenated features. See `build_mit_encoder`."""

    def __init__(self, variant: str, checkpoint: str | None) -> None:
        super().__init__()
        self.pretrained = checkpoint is not None
        self.normalize = ImageNetNormalization()
        self.encoder = build_mit_encoder(variant, checkpoint)
        self.project = nn.ModuleList(
            build_conv_block(2 * channels, HEAD_CHANNELS, 1) for channels in MIT_CHANNELS[variant]
        )
        # One 1 x 1 convolution over all levels, split by level so that each part runs before upsampling.
        self.fuse = nn.ModuleList(nn.Conv2d(HEAD_CHANNELS, HEAD_CHANNELS, 1, bias=False) for _ in self.project)
        self.classify = nn.Sequential(
            nn.BatchNorm2d(HEAD_CHANNELS), nn.ReLU(), nn.Dropout2d(0.1), build_segmentation_head(HEAD_CHANNELS)
        )

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        images = self.normalize(torch.cat([pre, post]))
        feature_maps = self.encoder(images, output_hidden_states=True).hidden_states
        fused = None
        for features, project, fuse in zip(feature_maps, self.project, self.fuse, strict=True):
            projected = fuse(project(concatenate_dates(features).contiguous(memory_format=torch.channels_last)))
            fused = projected if fused is None else fused + resize_like(projected, fused)
        return resize_like(self.classify(fused).float(), pre)[:, 0]

    def compute_loss(self, pre: Tensor, post: Tensor, labels: Labels) -> Tensor:
        return compute_bce_loss(self(pre, post), labels)


def build_changeformer(variant: str, settings: DetectorSettings) -> ChangeFormer:
    """Build a ChangeFormer. If the default checkpoint is unavailable, log a warning and use random weights."""
    if not settings.pretrained:
        return ChangeFormer(variant, None)
    if settings.mit_weights:
        return ChangeFormer(variant, settings.mit_weights)
    try:
        return ChangeFormer(variant, f"nvidia/mit-{variant}")
    except WeightsUnavailableError:
        logger.warning(f"{settings.name}: MiT weights are unavailable; using random weights, with pretrained=false")
        return ChangeFormer(variant, None)
