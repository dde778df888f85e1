"""The default detector, and a tiny one for the demo and tests."""

from cd_eval.detectors.base import Detector
from changebridge.nn.backbones import RESNET, Backbone, PlainEncoder, SiameseNetwork


class SiameseDetector(SiameseNetwork, Detector):
    """A `SiameseNetwork` on ResNet-18 up to stride 16."""

    is_fully_convolutional = True

    def __init__(self, pretrained: bool) -> None:
        super().__init__(Backbone(RESNET, pretrained, (0, 1, 2, 3)))
        self.pretrained = pretrained


class TinyDetector(SiameseNetwork, Detector):
    """A `SiameseNetwork` on a three-layer encoder."""

    def __init__(self) -> None:
        super().__init__(PlainEncoder())
