from unittest.mock import Mock

import pytest
import torch
import torchvision
from pytorch_fid import inception

from cd_eval.metrics.features import FeatureExtractor
from changebridge.errors import InputError, WeightsUnavailableError
from changebridge.settings import QualitySettings
from changebridge.utils.devices import CPU
from tests.builders import create_scene


@pytest.fixture(autouse=True)
def failing_download(monkeypatch):
    monkeypatch.setattr(inception, "load_state_dict_from_url", Mock(side_effect=ConnectionError))


def test_extractor_reports_a_failed_download_instead_of_falling_back():
    with pytest.raises(WeightsUnavailableError, match=r"^pytorch-fid: .*quality\.weights=FILE"):
        FeatureExtractor(QualitySettings(), CPU)


def test_extractor_rejects_an_unknown_name():
    with pytest.raises(InputError, match=r"quality\.extractor is 'vgg', expected pytorch-fid or timm/"):
        FeatureExtractor(QualitySettings(extractor="vgg"), CPU)


def test_extractor_loads_inception_weights_from_a_file(tmp_path):
    network = torchvision.models.Inception3(num_classes=1008, aux_logits=False, init_weights=False)
    torch.save(network.state_dict(), tmp_path / "inception.pth")
    features, logits = FeatureExtractor(QualitySettings(weights=tmp_path / "inception.pth"), CPU)(
        [create_scene(0)[0]], 1
    )
    assert features.shape == (1, 2048)
    torch.testing.assert_close(logits, features @ network.fc.weight.detach().T)
