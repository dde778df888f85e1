import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from changebridge.errors import InputError
from changebridge.synthesis.generate import generate
from changebridge.synthesis.generator import (
    load_bridge,
    load_instance_bank,
    load_pseudo_labeler,
    read_generator_config,
)
from changebridge.synthesis.train import train
from changebridge.utils.devices import CPU
from changebridge.utils.filesystem import read_json, write_json
from tests.builders import TINY_SETTINGS, read_all_pairs

FORMAT_1_MODEL = Path(__file__).parents[1] / "released" / "format-1" / "model"
FORMAT_2_MODEL = Path(__file__).parents[1] / "released" / "format-2" / "model"


@pytest.mark.parametrize(("directory", "expected_drift"), [(FORMAT_1_MODEL, 0), (FORMAT_2_MODEL, 0.2)])
def test_released_config_migrates(directory, expected_drift):
    config = read_generator_config(directory)
    assert (config.bridge.drift, config.bridge.network, config.bridge.patch) == (expected_drift, "unet", 4)
    assert np.array(config.conditioning.palette).tolist() == [[0, 0, 0], [0, 0, 255], [255, 0, 0]]


def test_released_tensors_load_under_their_new_names():
    config = read_generator_config(FORMAT_2_MODEL)
    stored = {path.stem: safetensors.torch.load_file(path) for path in FORMAT_2_MODEL.glob("*.safetensors")}
    object_head = load_pseudo_labeler(FORMAT_2_MODEL, config, CPU).network.object_head
    assert torch.equal(object_head.weight.cpu(), stored["scout"]["name_ground.weight"])
    assert load_bridge(FORMAT_2_MODEL, config, CPU).sigma_data.item() == stored["weights"]["spread"].item() != 1
    images = load_instance_bank(FORMAT_2_MODEL, config, is_semantic=False).images
    np.testing.assert_array_equal([image.class_map for image in images], stored["exemplars"]["kinds"])


def test_config_without_its_bridge_section_is_reported_as_damaged(generator_directory, tmp_path):
    write_json(tmp_path / "config.json", read_json(generator_directory / "config.json") | {"bridge": None})
    with pytest.raises(InputError, match=r"config\.json: damaged"):
        read_generator_config(tmp_path)


@pytest.mark.parametrize("filename", ["weights.safetensors", "config.json"])
def test_train_rerun_repairs_damaged_file(real_store, generator_directory, tmp_path, filename):
    model = shutil.copytree(generator_directory, tmp_path / "model")
    os.truncate(model / filename, 100)
    with pytest.raises(InputError, match=filename):
        generate(real_store, tmp_path / "synthetic", TINY_SETTINGS, model=model)
    assert not (tmp_path / "synthetic").exists()
    train(str(real_store), str(model), TINY_SETTINGS)
    assert (model / filename).read_bytes() == (generator_directory / filename).read_bytes()


def test_train_replace_stale_keeps_user_files(real_store, generator_directory, tmp_path):
    model = shutil.copytree(generator_directory, tmp_path / "model")
    (model / "notes.txt").write_text("user data")
    train(real_store, model, TINY_SETTINGS.with_overrides({"method": "composed", "scout.steps": 1}), replace_stale=True)
    assert (model / "notes.txt").read_text() == "user data"
    assert [path.name for path in model.glob("*.safetensors")] == ["scout.safetensors"]
    with pytest.raises(InputError, match="holds no bridge"):
        load_bridge(model, read_generator_config(model), CPU)


def test_noise_to_image_differs_from_bridge_only_in_start(real_store, generator_directory, tmp_path):
    settings = TINY_SETTINGS.with_overrides({"method": "noise-to-image"})
    model = train(real_store, tmp_path / "model", settings)
    expected = read_generator_config(generator_directory).bridge.model_copy(update={"start": "noise"})
    assert read_generator_config(model).bridge == expected
    pairs = read_all_pairs(generate(real_store, tmp_path / "synthetic", TINY_SETTINGS, model=model, count=2))
    assert [pair.metadata["method"] for pair in pairs] == ["noise-to-image"] * 2
    with pytest.raises(InputError, match="was trained for the bridge method"):
        generate(real_store, tmp_path / "other", settings, model=generator_directory)
