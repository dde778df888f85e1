import numpy as np
import pytest

from changebridge.bridge import training
from changebridge.bridge.codecs import PretrainedAutoencoder
from changebridge.utils.devices import DEVICE_VARIABLE
from tests.bridge.builders import (
    ADVERSARIAL_SETTINGS,
    TEXT_SETTINGS,
    HalfTileDataset,
    save_autoencoder,
    train_on_half_tiles,
)

CONTROL_CASES = {
    "concatenated": {"steps": 150, "learning_rate": 4e-3},
    "cross-attention": {"concatenate": False, "cross_attention": True, "steps": 900, "learning_rate": 1e-3},
    "text tokens": TEXT_SETTINGS | {"steps": 300, "learning_rate": 2e-3},
    "adversarial": ADVERSARIAL_SETTINGS | {"widths": (16, 16), "steps": 40, "learning_rate": 2e-3},
}


@pytest.mark.parametrize("case", CONTROL_CASES)
def test_true_control_gives_lower_error_than_shuffled_control(tmp_path, case):
    settings = {"start": "pre", "repaint": "tile", "widths": (32, 32)} | CONTROL_CASES[case]
    bridge = train_on_half_tiles(tmp_path, **settings)
    dataset = HalfTileDataset(is_text=not bridge.control_spec.is_spatial)
    examples = [dataset.get_full_tile(index) for index in range(20_000, 20_006)]
    shuffled = [example | {"control": examples[index - 1]["control"]} for index, example in enumerate(examples)]

    def compute_error(inputs):
        images = bridge.sample_images(inputs, range(len(inputs)), step_count=1, eta=0)
        return np.square(images.astype(float) - [example["target"] for example in examples]).mean()

    assert compute_error(examples) < 0.5 * compute_error(shuffled)


@pytest.mark.parametrize(("class_name", "channels"), [("VQModel", 3), ("AutoencoderKL", 4)])
def test_latents_are_encoded_once_in_batches(tmp_path, monkeypatch, class_name, channels):
    settings = {"codec": save_autoencoder(class_name, tmp_path / "codec"), "start": "pre", "repaint": "tile"}
    shapes, encode = [], PretrainedAutoencoder.encode

    def record_shape(codec, images):
        latents = encode(codec, images)
        shapes.append(latents.shape)
        return latents

    monkeypatch.setattr(PretrainedAutoencoder, "encode", record_shape)
    train_on_half_tiles(tmp_path / "first", **settings, drift=0.2)
    train_on_half_tiles(tmp_path / "other-seed", seed=1, **settings, drift=0.2)
    # The 12 tiles make two batches, each with a reference image, a control and a target.
    expected = [(8, channels, 8, 8)] * 3 + [(4, channels, 8, 8)] * 3
    assert shapes == expected
    train_on_half_tiles(tmp_path / "other-drift", **settings, drift=0.5)
    assert shapes == 2 * expected


def test_text_bridge_trains_on_cached_latents(tmp_path):
    bridge = train_on_half_tiles(
        tmp_path / "model", **TEXT_SETTINGS, codec=save_autoencoder("VQModel", tmp_path / "codec")
    )
    dataset = HalfTileDataset(is_text=True)
    example = dataset.get_full_tile(0)
    other_caption = example | {"control": dataset.get_full_tile(1)["control"]}
    assert bridge.text_mean.shape == example["control"].shape
    assert bridge.text_mean[1:].all()
    assert bridge.sample_images([example, other_caption], [0, 0], 2, eta=0).shape == (2, 32, 32, 3)


def test_large_network_on_cpu_logs_estimated_duration_before_training(tmp_path, monkeypatch):
    events = []
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    monkeypatch.setattr(training, "LARGE_PARAMETER_COUNT", 1000)
    monkeypatch.setattr(training.logger, "warning", events.append)
    monkeypatch.setattr(training, "train_network", lambda *_: events.append("started"))
    train_on_half_tiles(tmp_path, epochs=3000)
    assert events[0].startswith("No GPU: these 9,000 steps will take about")
    assert events[1:] == ["started"]
