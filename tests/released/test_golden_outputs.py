"""Outputs computed by release 0.4.0 on a CPU in float32, from procedural inputs. Never regenerate the golden files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cd_eval.inference import load_detector, predict_logits
from changebridge.bridge.model import BridgeInputs
from changebridge.data.store import Store
from changebridge.settings import load_settings
from changebridge.synthesis.generate import generate
from changebridge.synthesis.simulate import simulate
from tests.released.networks import (
    BRIDGE_BUILDERS,
    DETECTOR_BUILDERS,
    PSEUDO_LABELER_BUILDERS,
    TEXT_EMBEDDING_SIZE,
    create_seeded_network,
)

RELEASED_DIRECTORY = Path(__file__).parent
GOLDEN_DIRECTORY = RELEASED_DIRECTORY / "golden-0.4.0"
REAL_STORE = RELEASED_DIRECTORY / "format-1" / "real"
FORMAT_1_MODEL = RELEASED_DIRECTORY / "format-1" / "model"
FORMAT_2_MODEL = RELEASED_DIRECTORY / "format-2" / "model"
SYNTHESIS_SETTINGS = {
    "sampling_steps": 1,
    "eta": 0.0,
    "compile": False,
    "batch": 8,
    "scale": (0.75, 2.0),
    "recolour": 0.7,
    "decoys": 0.25,
    "pool_share": None,
    "groups": (2, 6),
    "unchanged": 0.1,
    "label_pool": True,
    "shadows": 0.6,
    "gate": 0.9,
}
# The method, model directory and synthesis overrides of each case.
GENERATION_CASES = {
    "bridge-format-1": ("bridge", FORMAT_1_MODEL, {}),
    "bridge-format-2": ("bridge", FORMAT_2_MODEL, {}),
    "bridge-format-2-unfiltered": ("bridge", FORMAT_2_MODEL, {"gate": 0.0, "sampling_steps": 3, "eta": 1.0}),
    "composed-format-2": ("composed", FORMAT_2_MODEL, {"neighborhoods": 0}),
    "composed": ("composed", None, {"neighborhoods": 0}),
    "copy-paste": ("copy-paste", None, {}),
    "inpainting": ("inpainting", None, {}),
}
FORWARD_CASES = (*DETECTOR_BUILDERS, *PSEUDO_LABELER_BUILDERS, "segmenter")
PAIR_COUNT = 3
# In 8-bit levels. Rounding differs between instruction sets, but only at a few pixels.
MAX_PIXEL_ERROR = 2
MAX_MEAN_PIXEL_ERROR = 0.05
# Relative to the standard deviation of the expected logits.
MAX_LOGIT_ERROR = 0.01


@pytest.fixture(autouse=True)
def float32_cpu(monkeypatch):
    """Disable bfloat16 and CUDA. A tolerance wide enough for bfloat16 would hide changes in the arithmetic."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def load_golden_array(group, name):
    with np.load(GOLDEN_DIRECTORY / f"{group}.npz") as arrays:
        return arrays[name]


def assert_images_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = np.abs(actual.astype(int) - expected)
    assert error.max() <= MAX_PIXEL_ERROR
    assert error.mean() <= MAX_MEAN_PIXEL_ERROR


def assert_logits_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=MAX_LOGIT_ERROR * expected.std(), strict=True)


def create_settings(method, **synthesis_overrides):
    overrides = {
        "seed": 0,
        "method": method,
        "bridge.control": "layout",
        "ingest": {"bands": None, "stretch": None},
        "synthesis": SYNTHESIS_SETTINGS | synthesis_overrides,
    }
    return load_settings("fast", changes=overrides)


def generate_layers(name, output_directory):
    """Return `pre` and `post`, (N, H, W, 3) uint8, and `mask`, (N, H, W) bool, of one generation case."""
    method, model, overrides = GENERATION_CASES[name]
    settings = create_settings(method, **overrides)
    store = generate(REAL_STORE, output_directory, settings, model=model, count=PAIR_COUNT, workers=1)
    pairs = list(Store(store).get_split("train"))
    return {layer: np.stack([pair.layers[layer] for pair in pairs]) for layer in ("pre", "post", "mask")}


def simulate_image(directory):
    """Add one object and remove another in an image two windows wide. Return (64, 96, 3) uint8."""
    first_pair, second_pair, _ = Store(REAL_STORE).get_split("train")
    image = np.hstack([first_pair.layers["post"], second_pair.layers["pre"][:, :32]])
    layout = np.zeros_like(image)
    layout[:, :64][first_pair.layers["mask"]] = (255, 0, 0)
    layout[24:40, 52:76] = (0, 0, 255)
    image_file, layout_file = directory / "pre.png", directory / "layout.png"
    Image.fromarray(image).save(image_file)
    Image.fromarray(layout).save(layout_file)
    settings = create_settings("bridge", sampling_steps=2)
    [output_file] = simulate(image_file, FORMAT_2_MODEL, directory / "post.png", settings, layout=layout_file)
    with Image.open(output_file) as output:
        return np.array(output)


def sample_seeded_bridge(name):
    """Return one image, (1, 32, 32, 3) uint8. The released bridges trained for 3 steps, so their UNets add little."""
    random_state = np.random.RandomState(0)
    reference_image, composite = random_state.randint(64, 192, (2, 32, 32, 3)).astype(np.uint8)
    inpaint_mask = np.zeros((32, 32), bool)
    inpaint_mask[6:26, 3:22] = True
    if name == "bridge-text":
        control = random_state.randn(TEXT_EMBEDDING_SIZE).astype(np.float32)
    else:
        control = (random_state.randint(1, 3, (32, 32)) * inpaint_mask).astype(np.uint8)
    inputs = BridgeInputs(
        reference_image=reference_image, composite=composite, inpaint_mask=inpaint_mask, control=control
    )
    return create_seeded_network(name).sample_images([inputs], [0], 3, 0.5)


def predict_released_logits():
    """Return the released detector's logits at every other pixel of the validation split, (2, 1, 32, 32) float32."""
    detector = load_detector(RELEASED_DIRECTORY / "format-1" / "comparison" / "r0-seed0")
    return predict_logits(detector, [pair.layers for pair in Store(REAL_STORE).get_split("val")])[..., ::2, ::2]


@torch.inference_mode()
def predict_seeded_logits(name):
    """Return a seeded network's logits on a 4 x 4 grid of pixels, (1, C, 4, 4) float32."""
    network = create_seeded_network(name)
    pre, post = torch.rand(2, 1, 3, 64, 64, generator=torch.Generator().manual_seed(1)) * 2 - 1
    if name in DETECTOR_BUILDERS:
        logits = network.predict_logits(pre, post)
    elif name in PSEUDO_LABELER_BUILDERS:
        logits = network(pre, post)
    else:
        logits = network(post)
    return logits[..., ::21, ::21].numpy()


@pytest.mark.parametrize("name", GENERATION_CASES)
def test_generate_matches_golden_pairs(tmp_path, name):
    actual = generate_layers(name, tmp_path)
    np.testing.assert_array_equal(actual["mask"], load_golden_array("pairs", f"{name}.mask"), strict=True)
    for date in ("pre", "post"):
        assert_images_close(actual[date], load_golden_array("pairs", f"{name}.{date}"))


def test_simulate_matches_golden_image(tmp_path):
    assert_images_close(simulate_image(tmp_path), load_golden_array("images", "simulate"))


@pytest.mark.parametrize("name", BRIDGE_BUILDERS)
def test_seeded_bridge_matches_golden_image(name):
    assert_images_close(sample_seeded_bridge(name), load_golden_array("images", name))


def test_released_detector_matches_golden_logits():
    assert_logits_close(predict_released_logits(), load_golden_array("logits", "released-detector"))


@pytest.mark.parametrize("name", FORWARD_CASES)
def test_seeded_network_matches_golden_logits(name):
    assert_logits_close(predict_seeded_logits(name), load_golden_array("logits", name))
