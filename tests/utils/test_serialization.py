import hashlib
import os
from typing import Literal
from urllib.error import URLError

import pytest
import torch

from changebridge.errors import InputError, WeightsUnavailableError
from changebridge.utils.output_directory import PROVENANCE_FILENAME, lock_output_directory
from changebridge.utils.outputs import write_output_json
from changebridge.utils.serialization import (
    ModelConfig,
    hash_state_dict,
    is_complete,
    read_model_config,
    read_model_tensors,
    translate_download_errors,
    write_model,
)


class ExampleConfig(ModelConfig):
    type: Literal["detector"] = "detector"
    seed: int


def train_example_model(directory, seed=3):
    """Return whether it had to write the model."""
    with lock_output_directory(directory, "detector", {"seed": seed}):
        if is_complete(directory):
            return False
        write_model(directory, ExampleConfig(seed=seed), weights={"bias": torch.arange(4.0)})
        return True


@pytest.mark.parametrize("name", ["weights.safetensors", "config.json"])
def test_rerun_repairs_truncated_file(tmp_path, name):
    assert train_example_model(tmp_path)
    assert not train_example_model(tmp_path)
    os.truncate(tmp_path / name, 20)
    with pytest.raises(InputError, match=name):
        read_model_tensors(tmp_path, read_model_config(tmp_path, ExampleConfig), "weights")
    assert train_example_model(tmp_path)
    config = read_model_config(tmp_path, ExampleConfig)
    assert config.seed == 3
    assert read_model_tensors(tmp_path, config, "weights")["bias"].tolist() == [0, 1, 2, 3]


def test_rerun_repairs_config_with_damaged_key(tmp_path):
    train_example_model(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace('"seed"', '"seet"'))
    with pytest.raises(InputError, match=r"config\.json: damaged \(seed"):
        read_model_config(tmp_path, ExampleConfig)
    assert train_example_model(tmp_path)
    assert read_model_config(tmp_path, ExampleConfig).seed == 3


def test_repair_removes_scores_of_previous_weights(tmp_path):
    train_example_model(tmp_path)
    write_output_json(tmp_path / "val-0123.json", {})
    (tmp_path / "val-notes.json").write_text("the user's")
    os.truncate(tmp_path / "weights.safetensors", 20)
    train_example_model(tmp_path)
    assert [path.name for path in tmp_path.glob("val-*")] == ["val-notes.json"]


def test_damaged_provenance_is_rebuilt_from_config(tmp_path):
    train_example_model(tmp_path)
    os.truncate(tmp_path / PROVENANCE_FILENAME, 0)
    with pytest.raises(InputError, match=r"other settings or inputs \(seed\)"):
        train_example_model(tmp_path, seed=4)
    assert not train_example_model(tmp_path)


def test_hash_state_dict_hashes_bytes_in_logical_order():
    matrix = torch.tensor([[1, 3], [2, 4]], dtype=torch.uint8)
    state_dict = {"weight": matrix.T, "count": torch.tensor(5, dtype=torch.uint8)}
    assert hash_state_dict(state_dict) == hashlib.sha256(bytes([1, 2, 3, 4, 5])).hexdigest()


def test_translate_download_errors_finds_wrapped_network_error():
    expected_message = r"net: .*downloaded.*; go online"
    with pytest.raises(WeightsUnavailableError, match=expected_message), translate_download_errors("net", "go online"):
        raise RuntimeError("failed") from URLError("no route")


def test_translate_download_errors_reports_other_causes_as_they_are():
    expected_message = r"net: could not be loaded .*Unknown model"
    with pytest.raises(InputError, match=expected_message) as error, translate_download_errors("net", "go online"):
        raise RuntimeError("Unknown model (net)")
    assert not isinstance(error.value, WeightsUnavailableError)
