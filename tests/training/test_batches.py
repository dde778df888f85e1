import pytest

from cd_eval.train import train_detector
from changebridge.synthesis.train import train
from changebridge.training import batches
from tests.builders import TINY_SETTINGS


@pytest.mark.parametrize("stage", [train, train_detector])
def test_loader_processes_do_not_change_weights_of_stage(stage, real_store, tmp_path, monkeypatch):
    def train_weights(process_count):
        monkeypatch.setattr(batches, "get_loader_process_count", lambda _: process_count)
        model = stage(real_store, tmp_path / str(process_count), TINY_SETTINGS)
        return {path.name: path.read_bytes() for path in model.glob("*.safetensors")}

    expected = train_weights(0)
    assert "weights.safetensors" in expected
    assert train_weights(2) == expected
