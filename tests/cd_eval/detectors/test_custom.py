import re
import sys
from pathlib import Path

import pytest

from cd_eval.compare import compare
from cd_eval.detector_config import read_detector_config
from cd_eval.detectors import get_detector_spec
from cd_eval.inference import load_detector
from cd_eval.train import read_architecture_settings, train_detector
from cd_eval.verdict import read_verdict
from changebridge.errors import InputError
from changebridge.utils.executors import map_sequentially
from tests.builders import TINY_SETTINGS

MANUAL_FILE = Path(__file__).parents[3] / "docs" / "detectors.md"
MODULE_NAME = "my_detectors"
MODULE_SOURCE = """
from pathlib import Path

import torch

from cd_eval import Detector

Path(__file__).with_name("imported").touch()


class PixelDetector(Detector):
    def __init__(self, out_channels=1):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, out_channels, 1)

    def forward(self, pre, post):
        return self.conv(post - pre)[:, 0]


class UnsqueezedDetector(PixelDetector):
    def forward(self, pre, post):
        return self.conv(post - pre)


class ParameterizedDetector(PixelDetector):
    def __init__(self, width):
        super().__init__(width)


def build_detector():
    Path(__file__).with_name("called").touch()
"""
REFERENCE = f"{MODULE_NAME}:PixelDetector"


def unload_module():
    """Mimic a new process, in which the user's module has not been imported."""
    sys.modules.pop(MODULE_NAME, None)
    Path("imported").unlink(missing_ok=True)


def create_settings(reference):
    return TINY_SETTINGS.with_overrides({"detector.name": reference, "ratios": [1], "verdict.seeds": 1})


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / f"{MODULE_NAME}.py").write_text(MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setenv("CHANGEBRIDGE_CACHE", str(tmp_path / "cache"))
    yield
    unload_module()


def test_model_of_previously_named_detector_loads_in_new_process(real_store):
    model = train_detector(real_store, "model", create_settings(REFERENCE))
    unload_module()
    assert type(load_detector(model).network).__name__ == "PixelDetector"


@pytest.mark.parametrize("read_model", [load_detector, read_architecture_settings])
def test_model_from_another_user_imports_nothing_until_named(real_store, tmp_path, monkeypatch, read_model):
    model = train_detector(real_store, "model", create_settings(REFERENCE))
    unload_module()
    monkeypatch.setenv("CHANGEBRIDGE_CACHE", str(tmp_path / "other-cache"))
    with pytest.raises(InputError, match=f"needs the custom detector '{REFERENCE}'"):
        read_model(model)
    assert not Path("imported").exists()
    get_detector_spec(REFERENCE)
    unload_module()
    assert read_model(model)


def test_trust_does_not_extend_to_module_of_same_name_elsewhere(real_store, tmp_path, monkeypatch):
    model = train_detector(real_store, tmp_path / "model", create_settings(REFERENCE))
    unload_module()
    (model / f"{MODULE_NAME}.py").write_text(MODULE_SOURCE)
    monkeypatch.chdir(model)
    with pytest.raises(InputError, match="needs the custom detector"):
        load_detector(".")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (f"{MODULE_NAME}:build_detector", "expected a subclass of cd_eval.Detector"),
        (f"{MODULE_NAME}:Path", "expected a subclass of cd_eval.Detector"),
        (f"{MODULE_NAME}:Detector", "that implements forward"),
        (f"{MODULE_NAME}:Absent", "does not define Absent"),
        (f"{MODULE_NAME}:ParameterizedDetector", "'width'; give it a default, or override from_settings"),
        (f"{MODULE_NAME}:UnsqueezedDetector", r"returned shape \(4, 1, 32, 32\), expected .*\(4, 32, 32\)"),
        (f"./{MODULE_NAME}.py:PixelDetector", "expected the form package.module:ClassName"),
        ("absent_module:PixelDetector", "No module named 'absent_module'"),
        ("PixelDetector", "unknown detector 'PixelDetector'"),
    ],
)
def test_invalid_reference_is_refused(real_store, reference, message):
    with pytest.raises(InputError, match=message):
        train_detector(real_store, "model", create_settings(reference))
    assert not Path("called").exists()


def test_unet_from_manual_gets_verdict_on_fresh_workers(real_store, synthetic_store, tmp_path, monkeypatch):
    code_blocks = re.findall(r"```python\n(.*?)```", MANUAL_FILE.read_text(), re.DOTALL)
    [source] = [block for block in code_blocks if "segmentation_models_pytorch" in block]
    Path(f"{MODULE_NAME}.py").write_text(source)
    reference = f"{MODULE_NAME}:EarlyFusionUNet"

    def map_on_fresh_workers(function, items, *args):
        def run_job(item):
            unload_module()
            monkeypatch.setenv("CHANGEBRIDGE_CACHE", str(tmp_path / f"cache-{len(list(tmp_path.iterdir()))}"))
            return function(item)

        return map_sequentially(run_job, items, *args)

    comparison = compare(
        real_store, synthetic_store, "comparison", create_settings(reference), spread=map_on_fresh_workers
    )
    verdict = read_verdict(comparison)
    assert list(verdict.val) == [0, 1]
    assert 0 in verdict.test
    assert read_detector_config(comparison / verdict.detector).detector.name == reference
