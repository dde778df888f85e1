"""SIGTERM, with which a job scheduler, a container runtime or `timeout` ends a command."""

import psutil
import pytest

from tests import builders
from tests.builders import TINY_SETTINGS
from tests.flows.processes import start_process, wait_until, write_settings_option

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("command_line", ["train REAL --out out/model --devices 2", "augment scenes --out out"])
def test_terminated_command_exits_130_and_stops_children(real_store, tmp_path, capfd, command_line):
    builders.write_binary_dataset(tmp_path / "scenes")
    arguments = [real_store if word == "REAL" else word for word in command_line.split()]
    options = write_settings_option(tmp_path, TINY_SETTINGS.with_overrides({"scout.steps": 10**6}))
    with start_process("changebridge", *arguments, *options, cwd=tmp_path) as process:
        wait_until((tmp_path / "out/model/.changebridge.json").exists, process)
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 130
    assert "Interrupted. Run the same command to resume." in capfd.readouterr().err
    _, remaining_children = psutil.wait_procs(children, timeout=5)
    assert [child for child in remaining_children if child.status() != psutil.STATUS_ZOMBIE] == []
