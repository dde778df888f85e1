"""A training step must not make the host wait for the accelerator. These tests need no accelerator.

On PyTorch's `meta` device, reading a value raises an error, and so does most arithmetic with a CPU tensor.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from cd_eval.detectors import build_detector, get_detector_spec, list_detectors
from cd_eval.metrics import alignment
from changebridge.bridge.adversarial import AdversarialLoss
from changebridge.data.store import Store
from changebridge.nn.losses import Labels
from changebridge.settings import DetectorSettings
from changebridge.synthesis.pseudo_labeler import training as pseudo_labeler_training
from changebridge.synthesis.train import train
from changebridge.training.loop import Objective, Trainer, TrainingConfig
from changebridge.utils.devices import CPU
from tests.bridge.builders import ADVERSARIAL_SETTINGS, TEXT_SETTINGS, HalfTileDataset, create_bridge
from tests.builders import TINY_SETTINGS

BRIDGE_CASES = {
    "preconditioned": {},
    "paper": {"objective": "paper", "start": "pre", "repaint": "tile", "cross_attention": True},
    "noise-to-image": {"start": "noise"},
    "text": TEXT_SETTINGS,
    "adversarial": ADVERSARIAL_SETTINGS,
}
DETECTOR_NAMES = [name for name in list_detectors() if not get_detector_spec(name).is_external]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator)
        return operator(*args, **kwargs or {})


class StepCompletedError(Exception):
    """Stops a stage after its first step."""


def assert_backward_runs_on_meta(network, loss):
    loss.backward()
    assert (loss.device.type, loss.shape) == ("meta", ())
    assert any(parameter.grad is not None for parameter in network.parameters())


def run_first_step_on_meta(network, compute_loss, sample_example, *_):
    """Replaces `train_network`."""
    rng = np.random.default_rng(0)
    batch = {name: tensor.to("meta") for name, tensor in default_collate([sample_example(rng)] * 2).items()}
    assert_backward_runs_on_meta(network.to("meta"), compute_loss(batch))
    raise StepCompletedError


def test_pseudo_labeler_step_runs_on_meta_device(real_store, tmp_path, monkeypatch):
    monkeypatch.setattr(pseudo_labeler_training, "train_network", run_first_step_on_meta)
    with pytest.raises(StepCompletedError):
        train(real_store, tmp_path / "model", TINY_SETTINGS.with_overrides({"scout.steps": 2}))


def test_segmenter_step_runs_on_meta_device(semantic_store, tmp_path, monkeypatch):
    monkeypatch.setattr(alignment, "train_network", run_first_step_on_meta)
    with pytest.raises(StepCompletedError):
        alignment.train_segmenter(Store(semantic_store).get_split("train"), TINY_SETTINGS, tmp_path / "segmenter", CPU)


@pytest.mark.parametrize("case", BRIDGE_CASES)
def test_bridge_step_runs_on_meta_device(case):
    bridge = create_bridge(**BRIDGE_CASES[case]).to("meta")
    dataset = HalfTileDataset(is_text=not bridge.control_spec.is_spatial)
    batch = {name: tensor.to("meta") for name, tensor in default_collate([dataset.get_full_tile(0)] * 2).items()}
    if case == "adversarial":
        loss = AdversarialLoss(bridge)
        assert_backward_runs_on_meta(bridge, loss.compute_generator_loss(batch))
        assert_backward_runs_on_meta(loss.discriminator, loss.compute_discriminator_loss(batch))
    else:
        assert_backward_runs_on_meta(bridge, bridge.compute_loss(bridge.encode(batch)))


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_detector_step_runs_on_meta_device(name):
    class_count = 4 if get_detector_spec(name).predicts_classes else 0
    with torch.device("meta"):
        detector = build_detector(DetectorSettings(name=name, pretrained=False, mit_weights=None), class_count)
        images = torch.zeros(2, 3, 64, 64)
        mask = torch.zeros(2, 64, 64, dtype=torch.bool)
    class_maps = [mask.byte()] * 2 if class_count else []
    detector.to("meta")
    for _ in detector.iterate_training_phases():
        assert_backward_runs_on_meta(detector, detector.compute_loss(images, images, Labels(mask, mask, *class_maps)))


def test_trainer_step_reads_no_scalar():
    network = torch.nn.Linear(2, 1)
    config = TrainingConfig(step_count=2, batch_size=1, learning_rate=0.1, weight_decay=0, seed=0, ema_decay=0.9)
    trainer = Trainer(
        [Objective("main", network, lambda batch: network(batch["x"]).sum())], config, torch.device("cpu")
    )
    with OperatorRecorder() as recorder:
        for _ in range(config.step_count):
            trainer.run_step({"x": torch.ones(1, 2)})
    assert torch.ops.aten._fused_adamw_.default in recorder.operators
    assert torch.ops.aten._local_scalar_dense.default not in recorder.operators
    assert trainer.history.losses == []
