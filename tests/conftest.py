import os

import pytest
import torch

from changebridge.data.ingest import ingest
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge_flows.experiments.stub_models import write_stub_models
from tests import builders
from tests.builders import TINY_SETTINGS

# More threads do not speed up networks this small.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    os.environ["CHANGEBRIDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))
    os.environ["DVC_SITE_CACHE_DIR"] = str(tmp_path_factory.mktemp("dvc"))
    os.environ.pop("PREFECT_API_URL", None)


def _ingest_dataset(tmp_path_factory, write_dataset, **options):
    """Write a dataset to `source`, and ingest it into the sibling directory `store`."""
    directory = tmp_path_factory.mktemp(write_dataset.__name__)
    return ingest(write_dataset(directory / "source", **options), directory / "store", TINY_SETTINGS)


@pytest.fixture(scope="session")
def real_store(tmp_path_factory):
    """12 training tiles, and 8 each for validation and test."""
    return _ingest_dataset(tmp_path_factory, builders.write_binary_dataset, size=128)


@pytest.fixture(scope="session")
def directional_store(tmp_path_factory):
    return _ingest_dataset(tmp_path_factory, builders.write_s2looking_dataset)


@pytest.fixture(scope="session")
def semantic_store(tmp_path_factory):
    return _ingest_dataset(tmp_path_factory, builders.write_second_dataset, count=18)


@pytest.fixture(scope="session")
def caption_store(tmp_path_factory):
    return _ingest_dataset(tmp_path_factory, builders.write_levir_cc_dataset, sizes={"train": 16, "val": 6, "test": 2})


@pytest.fixture(scope="session")
def generator_directory(real_store, tmp_path_factory):
    return train(real_store, tmp_path_factory.mktemp("model"), TINY_SETTINGS)


@pytest.fixture(scope="session")
def synthetic_store(real_store, generator_directory, tmp_path_factory):
    return generate(real_store, tmp_path_factory.mktemp("synthetic"), TINY_SETTINGS, model=generator_directory)


@pytest.fixture(scope="session")
def stub_model_settings(tmp_path_factory):
    return write_stub_models(tmp_path_factory.mktemp("stub-models"))


@pytest.fixture(scope="session")
def tiny_clip(stub_model_settings):
    """The path of a CLIP model whose random weights still give each caption a distinct embedding."""
    return stub_model_settings["bridge.text_encoder"]


@pytest.fixture(scope="session")
def tiny_extractor(stub_model_settings):
    return {name: value for name, value in stub_model_settings.items() if name.startswith("quality.")}
