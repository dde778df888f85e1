"""Detectors that classify each pixel alone, so that the correct output is known for any image."""

import numpy as np
import torch

from cd_eval.detector_config import DetectorConfig, PairCounts, TrainingInputs
from cd_eval.detectors import Detector
from changebridge.data.manifest import Preprocessing
from changebridge.settings import DetectorSettings
from changebridge.utils.serialization import write_model

TILE_SIZE = 64


class BrightnessDetector(Detector):
    """Predicts change where the post image is brighter."""

    def forward(self, pre, post):
        return (post - pre).mean(1) - 1e-3


class DominantColorDetector(BrightnessDetector):
    """Also predicts class 1 where red exceeds green, and class 2 elsewhere."""

    predicts_classes = True

    def predict_logits(self, pre, post):
        return torch.cat([self(pre, post)[:, None], pre[:, :2], post[:, :2]], dim=1)


def write_oracle_model(directory, detector_class=BrightnessDetector, **config_overrides):
    values = {
        "detector": DetectorSettings(name=f"{__name__}:{detector_class.__name__}"),
        "pretrained": False,
        "seed": 0,
        "inputs": TrainingInputs(real=""),
        "pairs": PairCounts(real=0, synthetic=0),
        "saw_synthetic": False,
        "classes": [],
        "tile": TILE_SIZE,
        "preprocessing": Preprocessing(),
        "curves": {},
    }
    write_model(directory, DetectorConfig(**values | config_overrides), weights={})
    return directory


def create_noise_pair(height, width):
    """Return two random (H, W, 3) uint8 images without zeros, and the mask that `BrightnessDetector` predicts."""
    pre, post = np.random.default_rng(height).integers(1, 256, (2, height, width, 3), dtype=np.uint8)
    return pre, post, post.sum(2, dtype=int) > pre.sum(2, dtype=int)


def compute_oracle_probability(pre, post):
    """Return the probability that `BrightnessDetector` predicts, (H, W) float64."""
    logits = (post.astype(float) - pre).mean(2) / 127.5 - 1e-3
    return 1 / (1 + np.exp(-logits))
