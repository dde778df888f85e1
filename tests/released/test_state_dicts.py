"""Weights with the `state_dict` keys and shapes of release 0.4.0 must load. Never regenerate the snapshot."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from cd_eval.detector_config import migrate_state_dict
from cd_eval.inference import load_detector
from changebridge.synthesis.pseudo_labeler.pool_labeler import PoolLabeler
from changebridge.utils.devices import CPU
from changebridge.utils.filesystem import hash_file, hash_json, read_json, write_json
from tests.released.networks import DETECTOR_BUILDERS, NETWORK_BUILDERS

RELEASED_DIRECTORY = Path(__file__).parent
SNAPSHOT_FILE = RELEASED_DIRECTORY / "golden-0.4.0" / "state-dicts.json.gz"


@pytest.fixture(scope="module")
def snapshot():
    return json.loads(gzip.decompress(SNAPSHOT_FILE.read_bytes()))


def test_snapshot_has_one_entry_per_network(snapshot):
    assert snapshot and all(snapshot.values())
    assert snapshot.keys() == NETWORK_BUILDERS.keys()


@pytest.mark.parametrize("name", NETWORK_BUILDERS)
def test_network_loads_released_keys_and_shapes(snapshot, name):
    with torch.device("meta"):
        network = NETWORK_BUILDERS[name]()
        state_dict = {key: torch.empty(shape) for key, shape in snapshot[name].items()}
    if name in DETECTOR_BUILDERS:
        state_dict = migrate_state_dict(state_dict)
    assert network.load_state_dict(state_dict, strict=False) == ([], [])


def test_load_detector_migrates_renamed_keys(snapshot, tmp_path):
    model = shutil.copytree(RELEASED_DIRECTORY / "format-1" / "comparison" / "r0-seed0", tmp_path / "model")
    state_dict = {key: torch.rand(shape) for key, shape in snapshot["fc-ef"].items()}
    safetensors.torch.save_file(state_dict, model / "weights.safetensors")
    config = read_json(model / "config.json")
    config["detector"]["name"] = "fc-ef"
    config["files"]["weights.safetensors"] = hash_file(model / "weights.safetensors")
    write_json(model / "config.json", config)
    assert torch.equal(load_detector(model).network.upsample[2].weight.cpu(), state_dict["enlarge.2.weight"])


@pytest.mark.parametrize(("upsampling", "expected_hash"), [(1, "ad0ac5078ee313f1"), (4, "278ea8784513228d")])
def test_pool_labeler_keeps_keys_and_shapes_of_format_3(upsampling, expected_hash):
    pool_labeler = PoolLabeler("vit_small_patch14_dinov2.lvd142m", "resnet18.a1_in1k", False, CPU, upsampling)
    shapes = {key: list(tensor.shape) for key, tensor in pool_labeler.state_dict().items()}
    assert hash_json(shapes).startswith(expected_hash)
