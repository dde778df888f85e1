"""The wheel, installed outside the checkout."""

import json
import shutil
import site
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from changebridge.data.store import verify
from tests import builders
from tests.builders import TINY_SETTINGS
from tests.flows.processes import run_process, write_settings_option

pytestmark = [pytest.mark.servers, pytest.mark.skipif(not shutil.which("uv"), reason="building the wheel needs uv")]
ROOT_DIRECTORY = Path(__file__).parents[2]
CUSTOM_DETECTOR_SOURCE = """
import torch

from cd_eval import Detector


class PixelDetector(Detector):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(6, 1, 1)

    def forward(self, pre, post):
        return self.conv(torch.cat([pre, post], dim=1))[:, 0]
"""


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_process("uv", "build", "--out-dir", directory, cwd=ROOT_DIRECTORY)
    (path,) = directory.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def run_installed(wheel_path, tmp_path_factory):
    """A function that runs a script of a new environment, which has the wheel and cannot import the checkout."""
    environment = tmp_path_factory.mktemp("environment")
    venv.create(environment, symlinks=True)  # A copied interpreter can lose its relative library path.
    run_process("uv", "pip", "install", "--no-deps", "--python", environment, wheel_path, cwd=ROOT_DIRECTORY)
    # This reuses our dependencies. Python does not process the .pth files of a directory that a .pth file adds,
    # so the editable install of the checkout stays invisible.
    site_packages = environment / Path(site.getsitepackages()[0]).relative_to(sys.prefix)
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    def run_script(name, *arguments, cwd):
        return run_process(environment / "bin" / name, *arguments, cwd=cwd, PYTHONPATH="").stdout

    code = "import changebridge_flows; print(changebridge_flows.__file__)"
    assert run_script("python", "-c", code, cwd=environment).startswith(str(site_packages))
    return run_script


def test_wheel_has_three_packages_and_type_markers(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        names = set(wheel.namelist())
    packages = {name.partition("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"changebridge", "cd_eval", "changebridge_flows"}
    assert {f"{package}/py.typed" for package in packages} <= names


@pytest.mark.parametrize("filenames", [["etl.py"], ["etl.py", "__init__.py"]])
def test_wheel_coexists_with_users_flows_directory(run_installed, tmp_path, filenames):
    (tmp_path / "flows").mkdir()
    for filename in filenames:
        (tmp_path / "flows" / filename).write_text("OWNER = 'user'\n")
    code = "import flows.etl, changebridge_flows.cli; print(flows.etl.OWNER)"
    assert run_installed("python", "-c", code, cwd=tmp_path) == "user\n"
    assert "augment" in run_installed("python", "-m", "changebridge_flows", "--help", cwd=tmp_path)


def test_wheel_runs_augment_on_workers_with_custom_detector(run_installed, tmp_path):
    # The module is in the user's own `flows` package, which only the working directory makes importable.
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows/__init__.py").touch()
    (tmp_path / "flows/networks.py").write_text(CUSTOM_DETECTOR_SOURCE)
    source = builders.write_binary_dataset(tmp_path / "x")
    detector_name = "flows.networks:PixelDetector"
    options = (
        "--workers",
        2,
        "--ratio",
        1,
        "--detector",
        detector_name,
        *write_settings_option(tmp_path, TINY_SETTINGS),
    )

    run_installed("changebridge", "augment", source, "--out", "run", *options, cwd=tmp_path)

    assert verify(tmp_path / "run/synthetic") == 1
    assert "Provenance" in (tmp_path / "run/report.html").read_text()
    assert json.loads((tmp_path / "run/detector/config.json").read_text())["detector"]["name"] == detector_name


def test_wheel_rebuilds_tables_of_released_records(run_installed, tmp_path):
    shutil.copytree(ROOT_DIRECTORY / "tests/released/format-1/results", tmp_path / "results")
    run_installed("changebridge", "tables", cwd=tmp_path)
    assert json.loads((tmp_path / "results/boxes/metrics.json").read_text())["few-labels"]
