"""ChangeStar (Zheng et al., 2021): FarSeg on each date, and the ChangeMixin head on both."""

import torch
from torch import Tensor, nn

from cd_eval.detectors.base import Detector, compute_class_loss
from cd_eval.detectors.layers import concatenate_dates
from changebridge.nn.backbones import RESNET, Backbone
from changebridge.nn.layers import build_conv_block, build_segmentation_head, resize_like
from changebridge.nn.losses import Labels, compute_bce_dice_loss
from changebridge.nn.winograd import WinogradMode

PYRAMID_CHANNELS = 256
DECODER_CHANNELS = 128
MIXIN_CHANNELS = 96


class _FarSegLevel(nn.Module):
    """One pyramid level, weighted by its relation to the scene embedding and decoded to stride 4."""

    def __init__(self, in_channels: int, scene_channels: int, upsample_count: int) -> None:
        super().__init__()
        self.lateral = nn.Conv2d(in_channels, PYRAMID_CHANNELS, 1)
        self.smooth = nn.Conv2d(PYRAMID_CHANNELS, PYRAMID_CHANNELS, 3, padding=1)
        self.scene = nn.Sequential(
            nn.Conv2d(scene_channels, PYRAMID_CHANNELS, 1), nn.ReLU(), nn.Conv2d(PYRAMID_CHANNELS, PYRAMID_CHANNELS, 1)
        )
        self.content = build_conv_block(PYRAMID_CHANNELS, PYRAMID_CHANNELS, 1)
        self.recode = build_conv_block(PYRAMID_CHANNELS, PYRAMID_CHANNELS, 1)
        self.decode = nn.ModuleList([build_conv_block(PYRAMID_CHANNELS, DECODER_CHANNELS)])
        self.decode.extend(build_conv_block(DECODER_CHANNELS, DECODER_CHANNELS) for _ in range(upsample_count - 1))

    def forward(self, features: Tensor, scene_embedding: Tensor, finer_maps: list[Tensor]) -> Tensor:
        features = self.smooth(features)
        relation = (self.scene(scene_embedding) * self.content(features)).sum(1, keepdim=True).sigmoid()
        features = relation * self.recode(features)
        for block, reference in zip(self.decode, finer_maps[::-1] or [features], strict=True):
            features = resize_like(block(features), reference)
        return features


class ChangeStar(Detector):
    """ChangeStar on ResNet-18. With a nonzero `class_count`, it also predicts a class map for each date."""

    predicts_classes = True

    def __init__(self, pretrained: bool, class_count: int) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.encoder = Backbone(RESNET, pretrained, (1, 2, 3, 4))
        feature_channels = self.encoder.feature_channels
        self.levels = nn.ModuleList(
            _FarSegLevel(channels, feature_channels[-1], index) for index, channels in enumerate(feature_channels)
        )
        self.mixin = nn.Sequential(
            build_conv_block(2 * DECODER_CHANNELS, MIXIN_CHANNELS), build_segmentation_head(MIXIN_CHANNELS)
        )
        self.semantic_head = nn.Conv2d(DECODER_CHANNELS, class_count - 1, 1) if class_count else None

    def _extract_features(self, pre: Tensor, post: Tensor) -> Tensor:
        """Return FarSeg's features of the pre images and then the post images, (2B, C, H / 4, W / 4)."""
        feature_maps = self.encoder(torch.cat([pre, post]))
        scene_embedding = feature_maps[-1].mean((2, 3), keepdim=True)
        top_down = None
        decoded_maps = []
        for index, level in reversed(list(enumerate(self.levels))):
            lateral = level.lateral(feature_maps[index])  # type: ignore[operator]
            top_down = lateral if top_down is None else lateral + resize_like(top_down, lateral)
            decoded_maps.append(level(top_down, scene_embedding, feature_maps[:index]))
        return sum(decoded_maps[1:], decoded_maps[0]) / len(decoded_maps)

    def _predict_change(self, features: Tensor, reference: Tensor) -> Tensor:
        return resize_like(self.mixin(concatenate_dates(features)).float(), reference)[:, 0]

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        return self._predict_change(self._extract_features(pre, post), pre)

    def predict_logits(self, pre: Tensor, post: Tensor) -> Tensor:
        features = self._extract_features(pre, post)
        change_logits = self._predict_change(features, pre)[:, None]
        if self.semantic_head is None:
            return change_logits
        class_logits = resize_like(self.semantic_head(features).float(), pre)
        return torch.cat([change_logits, concatenate_dates(class_logits)], dim=1)

    def compute_loss(self, pre: Tensor, post: Tensor, labels: Labels) -> Tensor:
        """Average the change loss over both date orders (temporal symmetry), and add the class loss."""
        with WinogradMode():
            features = self._extract_features(pre, post)
            forward_loss = compute_bce_dice_loss(self._predict_change(features, pre), labels)
            reverse_loss = compute_bce_dice_loss(self._predict_change(features.roll(len(pre), 0), pre), labels)
        loss = (forward_loss + reverse_loss) / 2
        if self.semantic_head is None or labels.pre_classes is None or labels.post_classes is None:
            return loss
        class_maps = torch.cat([labels.pre_classes * labels.valid, labels.post_classes * labels.valid])
        return loss + compute_class_loss(resize_like(self.semantic_head(features).float(), pre), class_maps)
