"""Combinations of bridge settings, through the `train` and `generate` stages."""

import shutil

import numpy as np
import pytest

from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge.settings import BridgeSettings, load_settings
from changebridge.synthesis.composition.instances import get_padded_window
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from tests.bridge.builders import ADVERSARIAL_SETTINGS, save_autoencoder
from tests.builders import TINY_SETTINGS, corrupt_file, read_all_pairs


def get_base_pair(pair, store):
    return next(base for base in Store(store).get_split("train") if base.key == pair.metadata["host"])


def test_paper_recipe_keeps_pre_image_and_requires_its_autoencoder(real_store, tmp_path):
    codec = save_autoencoder("VQModel", tmp_path / "codec")
    overrides = {"bridge": {"codec": codec, "widths": (16, 16), "epochs": 1, "batch": 4}, "synthesis.sampling_steps": 3}
    settings = load_settings("paper", changes=overrides | {"ingest.tile": 64})
    model = train(real_store, tmp_path / "model", settings)
    (pair,) = read_all_pairs(generate(real_store, tmp_path / "pairs", settings, model=model, count=1))
    np.testing.assert_array_equal(pair.layers["pre"], get_base_pair(pair, real_store).layers["pre"])
    save_autoencoder("VQModel", tmp_path / "codec")
    with pytest.raises(InputError, match="not the autoencoder"):
        generate(real_store, tmp_path / "other", settings, model=model, count=1)


@pytest.mark.parametrize("start", ["composed", "pre", "noise"])
@pytest.mark.parametrize("repaint", ["changes", "tile"])
@pytest.mark.parametrize("variant", ["pixels", "autoencoder", "adversarial"])
def test_start_repaint_and_network_combine_freely(directional_store, tmp_path, start, repaint, variant):
    overrides = {"start": start, "repaint": repaint, "network": "unet", "objective": "preconditioned"}
    if variant == "autoencoder":
        overrides["codec"] = save_autoencoder("AutoencoderKL", tmp_path / "codec")
    elif variant == "adversarial":
        overrides |= ADVERSARIAL_SETTINGS | {"feature_backbone": None}
    settings = TINY_SETTINGS.with_overrides({"bridge": overrides})
    model = train(directional_store, tmp_path / "model", settings)
    pairs = read_all_pairs(generate(directional_store, tmp_path / "pairs", settings, model=model, count=3))
    assert len(pairs) == 3
    for pair in pairs:
        base_post = get_base_pair(pair, directional_store).layers["post"]
        unchanged_fraction = (pair.layers["post"] == base_post).all(axis=2).mean()
        assert unchanged_fraction > 0.2 if repaint == "changes" else unchanged_fraction < 0.1
        np.testing.assert_array_equal(pair.layers["mask"], pair.layers["built"] | pair.layers["removed"])


def test_corrupt_weights_file_is_named(real_store, generator_directory, tmp_path):
    model = shutil.copytree(generator_directory, tmp_path / "model")
    corrupt_file(model / "weights.safetensors")
    with pytest.raises(InputError, match=r"weights\.safetensors: "):
        generate(real_store, tmp_path / "pairs", TINY_SETTINGS, model=model, count=1)


def test_collapsed_bridge_is_not_saved(real_store, tmp_path):
    overrides = ADVERSARIAL_SETTINGS | {"feature_backbone": None, "steps": 3, "learning_rate": 0.5}
    with pytest.raises(InputError, match="adversarial training collapsed"):
        train(real_store, tmp_path / "model", TINY_SETTINGS.with_overrides({"bridge": overrides}))
    assert not list((tmp_path / "model").glob("*.safetensors"))
    assert not (tmp_path / "model" / "config.json").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ("filled", "compact", "adversarial", 1500)),
        ({"repaint": "tile"}, ("composed", "compact", "adversarial", 1500)),
        ({"codec": "an/autoencoder"}, ("composed", "unet", "preconditioned", 1000)),
        ({"cross_attention": True, "start": "pre", "steps": 7}, ("pre", "unet", "preconditioned", 7)),
    ],
)
def test_settings_that_the_drawing_bridge_cannot_serve_select_the_regression_bridge(overrides, expected):
    settings = BridgeSettings(**overrides).resolve_architecture()
    assert (settings.start, settings.network, settings.objective, settings.steps) == expected


def test_drawing_bridge_changes_only_the_surroundings_of_its_footprints(real_store, synthetic_store):
    generated_area = 0
    # A pair with `sources` has pasted neighborhoods, which the bridge does not draw.
    for pair in (pair for pair in read_all_pairs(synthetic_store) if not pair.metadata["sources"]):
        near_footprints = np.zeros_like(pair.layers["mask"])
        for box in pair.metadata["generated_boxes"]:
            near_footprints[get_padded_window(*box, padding=7)] = True
        base_layers = get_base_pair(pair, real_store).layers
        for name in ("pre", "post", "mask"):
            np.testing.assert_array_equal(pair.layers[name][~near_footprints], base_layers[name][~near_footprints])
        generated_area += (pair.layers["mask"] & ~base_layers["mask"]).sum()
    assert generated_area > 0
