import os
import sys
from collections import Counter

import pytest
import torch

from cd_eval.detect import detect
from cd_eval.detectors.opencd.backend import PYTHON_VARIABLE, build_weighted_list
from cd_eval.detectors.opencd.worker import correct_dice_inputs
from cd_eval.evaluate import evaluate
from cd_eval.score import score
from cd_eval.train import train_detector
from changebridge.data.ingest import ingest
from changebridge.errors import InputError
from tests.builders import TINY_SETTINGS, write_binary_dataset

SETTINGS = TINY_SETTINGS.with_overrides({"detector": {"name": "opencd-bit", "steps": 80}})


@pytest.mark.skipif(not os.environ.get(PYTHON_VARIABLE), reason=f"{PYTHON_VARIABLE} is not set")
def test_opencd_detector_trains_and_predicts(tmp_path):
    source = write_binary_dataset(tmp_path / "source", sizes={"train": 12, "val": 3})
    real_store = ingest(source, tmp_path / "real", SETTINGS)
    model = train_detector(real_store, tmp_path / "model", SETTINGS)
    assert evaluate(real_store, model)["f1"] > 60
    masks = detect(source / "val/A", source / "val/B", model, tmp_path / "masks")
    assert score(masks, source / "val/label")["f1"] > 60
    assert {path.suffix for path in model.glob("[!.]*")} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("python", "message"),
    [("", f"set {PYTHON_VARIABLE}"), ("absent", "is not a program"), (sys.executable, "No module named")],
)
def test_environment_without_opencd_is_reported(real_store, tmp_path, monkeypatch, python, message):
    monkeypatch.setenv(PYTHON_VARIABLE, python)
    with pytest.raises(InputError, match=message):
        train_detector(real_store, tmp_path, SETTINGS)


def test_dice_hook_targets_changed_class_and_removes_ignored_pixels():
    logits = torch.zeros(1, 1, 1, 3, requires_grad=True)
    corrected_logits, target = correct_dice_inputs(None, (logits, torch.tensor([[[0, 1, 255]]])))
    assert target.tolist() == [[[[0, 1, 0]]]]
    assert corrected_logits.sigmoid().tolist() == [[[[0.5, 0.5, 0]]]]
    corrected_logits.sigmoid().sum().backward()
    assert logits.grad.tolist() == [[[[0.25, 0.25, 0]]]]


def test_weighted_list_gives_each_group_its_probability():
    assert Counter(build_weighted_list([(["a"], 0.5), (["x", "y", "z"], 0.5)])) == {"a": 3, "x": 1, "y": 1, "z": 1}
    assert build_weighted_list([(["a"], 0.25), (["x", "y", "z"], 0.75)]) == ["a", "x", "y", "z"]
