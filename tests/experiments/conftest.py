import shutil

import pytest

from changebridge_flows.experiments.running import run_experiment
from tests import builders
from tests.experiments.profiles import create_profile

SCENE_SEEDS = {"other/val": (100, 101), "other/test": (102, 103), "other/train": (104,), "external": range(200, 204)}


@pytest.fixture(scope="session")
def completed_experiment(tmp_path_factory):
    """A read-only directory with an experiment's sources (`raw`), stores and models (`work`), and `results`."""
    root = tmp_path_factory.mktemp("experiment")
    builders.write_binary_dataset(root / "raw/boxes")
    for directory, seeds in SCENE_SEEDS.items():
        for seed in seeds:
            builders.write_scene(root / "raw" / directory, seed)
    run_experiment(create_profile(root), root / "results/test", root / "work")
    return root


@pytest.fixture
def root(completed_experiment, tmp_path):
    """A writable copy of `completed_experiment`."""
    return shutil.copytree(completed_experiment, tmp_path / "root")
