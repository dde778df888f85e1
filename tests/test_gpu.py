"""Tests that need a CUDA device. On a machine that has one, all other tests run on it too."""

import numpy as np
import pytest
import torch

from cd_eval.detectors import get_detector_spec, list_detectors
from cd_eval.metrics.features import FeatureExtractor
from cd_eval.train import train_detector
from changebridge.synthesis.train import train
from changebridge.training.cuda_graph import GRAPHS_VARIABLE
from changebridge.training.loop import Trainer
from changebridge.utils.devices import CPU, resolve_device
from tests.bridge.builders import ADVERSARIAL_SETTINGS, train_on_half_tiles
from tests.builders import TINY_SETTINGS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

BRIDGE_CASES = {
    "concatenated": {"network": "unet", "objective": "preconditioned"},
    "cross-attention": {"network": "unet", "objective": "preconditioned", "cross_attention": True},
    "adversarial": ADVERSARIAL_SETTINGS | {"feature_backbone": None},
}


def read_weight_files(model):
    files = {path.name: path.read_bytes() for path in model.glob("*.safetensors")}
    assert "weights.safetensors" in files
    return files


@pytest.mark.parametrize("name", [name for name in list_detectors() if not get_detector_spec(name).is_external])
def test_detector_training_gives_same_bytes_with_and_without_graphs(name, semantic_store, tmp_path, monkeypatch):
    settings = TINY_SETTINGS.with_overrides({"detector": {"name": name, "steps": 24, "crop": 64}})
    monkeypatch.setenv(GRAPHS_VARIABLE, "1")
    graphed = train_detector(semantic_store, tmp_path / "graphed", settings)
    monkeypatch.setenv(GRAPHS_VARIABLE, "0")
    eager = train_detector(semantic_store, tmp_path / "eager", settings)
    assert read_weight_files(graphed) == read_weight_files(eager)


@pytest.mark.parametrize("case", BRIDGE_CASES)
def test_generator_training_gives_same_bytes_with_and_without_graphs(case, real_store, tmp_path, monkeypatch):
    bridge = {"widths": (64, 128), "steps": 8, "crop": 64} | BRIDGE_CASES[case]
    pseudo_labeler = {"backbone": "resnet18", "pretrained": False, "crop": 64, "steps": 8}
    settings = TINY_SETTINGS.with_overrides({"bridge": bridge, "scout": pseudo_labeler})
    monkeypatch.setenv(GRAPHS_VARIABLE, "1")
    graphed = train(real_store, tmp_path / "graphed", settings)
    monkeypatch.setenv(GRAPHS_VARIABLE, "0")
    eager = train(real_store, tmp_path / "eager", settings)
    assert read_weight_files(graphed) == read_weight_files(eager)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("case", BRIDGE_CASES)
def test_bridge_step_does_not_synchronize_with_host(case, tmp_path, monkeypatch):
    run_step, checked_steps = Trainer.run_step, []

    def run_checked_step(trainer, batch):
        if trainer.completed_steps:  # The first step may copy constants to the device.
            torch.cuda.set_sync_debug_mode("error")
            checked_steps.append(trainer.completed_steps)
        try:
            run_step(trainer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "run_step", run_checked_step)
    train_on_half_tiles(tmp_path, **BRIDGE_CASES[case], steps=3)
    assert checked_steps == [1, 2]


def test_image_features_match_cpu(tiny_extractor):
    images = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3), dtype=np.uint8)
    settings = TINY_SETTINGS.with_overrides(tiny_extractor).quality
    actual, _ = FeatureExtractor(settings, resolve_device())(images, 4)
    expected, _ = FeatureExtractor(settings, CPU)(images, 4)
    assert (actual - expected).norm() < 1e-5 * expected.norm()
