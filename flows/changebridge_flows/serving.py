"""Serves the deployments of the `augment` flow, on the user's Prefect server or on a local one."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import prefect
from prefect.settings import PREFECT_API_URL, PREFECT_RUNNER_POLL_FREQUENCY, get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType

from changebridge.errors import InputError

HOST = "127.0.0.1"
DEFAULT_PORT = 4200
STARTUP_TIMEOUT_SECONDS = 180
LOCAL_POLL_INTERVAL_SECONDS = 2
DATASET_BY_DEPLOYMENT = {
    "augment-whu": "WHU-CD",
    "augment-s2looking": "S2Looking",
    "augment-second": "SECOND",
    "augment-levir-cc": "LEVIR-CC",
    # The layout is detected from the source.
    "augment-custom": None,
}


def get_default_parameters(deployment_name: str) -> dict[str, str | None]:
    """Return the default flow parameters of a deployment. `prefect.yaml` declares the same values."""
    dataset = DATASET_BY_DEPLOYMENT[deployment_name]
    return {"source": f"data/raw/{dataset or 'custom'}", "out": f"data/runs/{deployment_name}", "dataset": dataset}


def validate_configured_server() -> None:
    """Raise `InputError` if `PREFECT_API_URL` is set, in the environment or a profile, and is not reachable."""
    api_url = get_current_settings().api.url
    if not api_url:
        return
    with prefect.get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error:
        raise InputError(
            f"PREFECT_API_URL={api_url}: the health check failed ({type(error).__name__}); "
            "start that server, or unset the variable to use a local one"
        )


def _is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def _start_local_server(port: int) -> Iterator[None]:
    """Run a Prefect server on loopback, and point this process and the flow runs that it starts at it."""
    if _is_port_open(port):
        raise InputError(f"port {port} is in use; change --port")
    api_url = f"http://{HOST}:{port}/api"
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", HOST, "--port", str(port)]
    environment = os.environ | {"PREFECT_API_URL": api_url}
    server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not _is_port_open(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise InputError(f"the Prefect server did not start on port {port}")
            time.sleep(0.5)
        with temporary_settings(
            {PREFECT_API_URL: api_url}, set_defaults={PREFECT_RUNNER_POLL_FREQUENCY: LOCAL_POLL_INTERVAL_SECONDS}
        ):
            yield
    finally:
        server.terminate()
        server.wait()


def _serve_deployments() -> None:
    # This imports PyTorch, which `validate_configured_server` does not need.
    from changebridge_flows.augment import augment

    deployments = [
        augment.to_deployment(name, parameters=get_default_parameters(name), entrypoint_type=EntrypointType.MODULE_PATH)
        for name in DATASET_BY_DEPLOYMENT
    ]
    print(
        f"Serving {', '.join(DATASET_BY_DEPLOYMENT)}. In another terminal:",
        f"  export PREFECT_API_URL={get_current_settings().api.url}",
        "  prefect deployment run augment/augment-custom -p source=DIRECTORY --watch",
        sep="\n",
        flush=True,
    )
    # One run already uses every core.
    prefect.serve(*deployments, limit=1, print_starting_message=False)  # type: ignore[arg-type]


def serve(port: int | None = None) -> None:
    """Serve the deployments until interrupted. Relative paths in their parameters start at the working directory.

    Args:
        port: Start a local server on this port. By default, use the server at `PREFECT_API_URL` if it is set, and
            otherwise start a local one on port 4200.
    """
    if port is None and get_current_settings().api.url:
        validate_configured_server()
        _serve_deployments()
        return
    with _start_local_server(port or DEFAULT_PORT):
        _serve_deployments()
