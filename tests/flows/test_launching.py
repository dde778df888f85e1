import pytest

from changebridge.settings import DetectorSettings
from changebridge.utils import processes
from changebridge.utils.devices import DEVICE_VARIABLE
from changebridge_flows.commands.launching import select_local_executor


@pytest.mark.parametrize(
    ("detector_settings", "process_count", "expected"),
    [
        (DetectorSettings(), 2, processes.map_in_processes),
        (DetectorSettings(), 1, None),
        (DetectorSettings(steps=100), 2, None),
        (None, 2, None),
    ],
)
def test_cpu_uses_processes_only_for_long_detector_runs(detector_settings, process_count, expected, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    monkeypatch.setattr(processes, "get_default_process_count", lambda: process_count)
    assert select_local_executor(detector_settings) is expected
