"""Every stage runs on the device of its `device` argument, whatever `CHANGEBRIDGE_DEVICE` says."""

import pytest

from cd_eval import compare, detect, evaluate, load_detector, quality, train_detector
from changebridge import InputError, generate, simulate, suggest, train
from changebridge.utils.devices import DEVICE_VARIABLE
from tests.builders import TINY_SETTINGS, create_scene, write_image

UNAVAILABLE_DEVICE = "cuda:99"


@pytest.fixture(autouse=True)
def select_unavailable_device(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, UNAVAILABLE_DEVICE)


def test_stages_ignore_the_variable_if_given_a_device(real_store, tiny_extractor, tmp_path):
    settings = TINY_SETTINGS.with_overrides(tiny_extractor | {"ratios": [1], "verdict.seeds": 1})
    pre, post, mask = (write_image(tmp_path / f"{index}.png", pixels) for index, pixels in enumerate(create_scene(0)))
    generator = train(real_store, tmp_path / "generator", settings, device="cpu")
    synthetic = generate(real_store, tmp_path / "synthetic", settings, model=generator, device="cpu")
    assert simulate(pre, generator, tmp_path / "simulated.png", layout=mask, device="cpu")[0].exists()
    assert len(suggest(real_store, settings, count=1, pool=synthetic, device="cpu")) == 1
    detector = compare(real_store, synthetic, tmp_path / "comparison", settings, device="cpu") / "r0-seed0"
    assert 0 <= evaluate(real_store, detector, device="cpu")["f1"] <= 100
    assert detect(pre, post, detector, tmp_path / "found.png", device="cpu").exists()
    assert quality(synthetic, real_store, settings, device="cpu")["fid"] > 0
    assert load_detector(detector, device="cpu")(*create_scene(0)[:2]).shape == (64, 64)


def test_stage_rejects_an_unavailable_device_before_writing(real_store, tmp_path):
    with pytest.raises(InputError, match=f"device is '{UNAVAILABLE_DEVICE}'"):
        train_detector(real_store, tmp_path / "detector", TINY_SETTINGS)
    assert not (tmp_path / "detector").exists()
