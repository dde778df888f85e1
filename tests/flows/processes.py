"""Starts and monitors real processes, for the tests marked `servers`."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml

RUN_TIMEOUT_SECONDS = 900
WAIT_TIMEOUT_SECONDS = 400


def build_environment(**variables):
    """Return this process's environment, with `variables` added and the interpreter's scripts first on PATH."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": search_path} | variables


def run_process(*command, cwd, check=True, **variables):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=build_environment(**variables),
        text=True,
        capture_output=True,
        timeout=RUN_TIMEOUT_SECONDS,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@contextmanager
def start_process(*command, cwd, **variables):
    """Start a process. On exit, terminate it so that it stops its own children, and kill it if that times out."""
    # A shell's background jobs inherit an ignored SIGINT, which Prefect's worker needs in order to stop.
    restore_interrupt = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    environment = build_environment(**variables)
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, preexec_fn=restore_interrupt)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def wait_until(condition, process, interval=0.01):
    """Poll `condition` every `interval` seconds. Fail if `process` exits first, or on timeout."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, f"{process.args} exited with code {process.returncode}"
        assert time.monotonic() < deadline, f"timed out after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(interval)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_settings_option(directory, settings):
    """Write `settings` to a YAML file in `directory`, and return the command-line option that loads it."""
    path = directory / "settings.yaml"
    path.write_text(yaml.safe_dump({"settings": settings.model_dump(mode="json")}))
    return "--settings", path
