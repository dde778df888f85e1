"""Dask on loopback, training in two processes, and recovery from SIGKILL."""

import os
import signal
import sys
from pathlib import Path

import pytest
import yaml
from distributed import Client
from natsort import natsorted

from cd_eval.evaluate import evaluate
from cd_eval.verdict import read_verdict
from changebridge.data.store import verify
from changebridge.errors import InputError
from changebridge.synthesis.generate import generate
from tests import builders
from tests.builders import TINY_SETTINGS, read_shard_bytes
from tests.experiments.profiles import create_profile_values
from tests.flows.killing import STAGES
from tests.flows.processes import (
    find_free_port,
    is_port_open,
    run_process,
    start_process,
    wait_until,
    write_settings_option,
)

pytestmark = pytest.mark.servers
ROOT_DIRECTORY = Path(__file__).parents[2]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
PAIR_COUNT = 240
SHARD_COUNT = 20


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def build_generate_command(real_store, generator_directory, directory):
    """Return a command that generates `PAIR_COUNT` pairs in `directory/out`."""
    options = ("--model", generator_directory, "--count", PAIR_COUNT, "--out", directory / "out")
    return ["changebridge", "generate", real_store, *options, *write_settings_option(directory, TINY_SETTINGS)]


@pytest.fixture(scope="module")
def expected_shards(real_store, generator_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    return read_shard_bytes(generate(real_store, directory, TINY_SETTINGS, model=generator_directory, count=PAIR_COUNT))


@pytest.fixture
def dask_client(tmp_path):
    """The client of a scheduler with two stock workers: daemon processes, each under a nanny."""
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    loopback_options = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    worker_command = ("dask", "worker", address, "--nworkers", 2, "--nthreads", 1, *loopback_options)
    with start_process("dask", "scheduler", "--port", port, *loopback_options, cwd=tmp_path) as scheduler:
        wait_until(lambda: is_port_open(port), scheduler)
        with start_process(*worker_command, cwd=tmp_path, **ONE_THREAD), Client(address) as client:
            client.wait_for_workers(2, 120)
            yield client


@pytest.mark.parametrize("stage_name", STAGES)
def test_stage_killed_at_any_change_resumes_to_same_bytes(stage_name, real_store, generator_directory, tmp_path):
    arguments = (stage_name, real_store, generator_directory, tmp_path)
    run_process(sys.executable, "-m", "tests.flows.killing", *arguments, cwd=ROOT_DIRECTORY, **ONE_THREAD)
    *killed_outputs, uninterrupted_output = natsorted(tmp_path.iterdir())
    assert len(killed_outputs) >= 5

    expected = read_visible_files(uninterrupted_output)
    for output_directory in killed_outputs:
        STAGES[stage_name](real_store, generator_directory, output_directory)
        assert read_visible_files(output_directory) == expected


def test_killed_generation_keeps_shards_and_resumes_on_workers(
    real_store, generator_directory, expected_shards, tmp_path
):
    command = build_generate_command(real_store, generator_directory, tmp_path)
    store = tmp_path / "out"
    with start_process(*command, cwd=tmp_path) as process:
        wait_until((store / ".unfinished/train-000000.tar.json").exists, process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="in use by another run"):
            generate(real_store, store, TINY_SETTINGS, model=generator_directory)
        process.kill()
    with pytest.raises(InputError, match="not a complete store"):
        verify(store)
    expected_mtime = (store / "train-000000.tar").stat().st_mtime_ns

    run_process(*command, "--workers", 2, cwd=tmp_path)

    assert read_shard_bytes(store) == expected_shards
    assert verify(store) == SHARD_COUNT
    assert (store / "train-000000.tar").stat().st_mtime_ns == expected_mtime


def test_cluster_survives_killed_worker_and_trains_detectors(
    real_store, generator_directory, expected_shards, dask_client, tmp_path
):
    store = tmp_path / "out"
    scheduler_option = ("--scheduler", dask_client.scheduler.address)
    worker_pid = min(dask_client.run(os.getpid).values())
    command = build_generate_command(real_store, generator_directory, tmp_path)
    with start_process(*command, *scheduler_option, cwd=tmp_path) as process:
        wait_until(lambda: len(list(store.glob("*.tar"))) >= 4, process)
        os.kill(worker_pid, signal.SIGKILL)
        assert not (store / "manifest.json").exists()
        assert process.wait(240) == 0
    assert read_shard_bytes(store) == expected_shards
    assert verify(store) == SHARD_COUNT

    options = ("--ratio", 1, *scheduler_option, *write_settings_option(tmp_path, TINY_SETTINGS))
    run_process("changebridge", "compare", real_store, store, "--out", "comparison", *options, cwd=tmp_path)
    assert len(read_verdict(tmp_path / "comparison").val[1].f1_by_seed) == 2


def test_experiment_runs_on_cluster_started_in_another_directory(dask_client, tmp_path):
    project = tmp_path / "project"
    builders.write_binary_dataset(project / "raw/boxes")
    tables = {"changebridge-4": {"datasets": ["boxes"], "detectors": ["tiny"]}}
    profile = create_profile_values(Path(), folders={}, tables=tables)
    (project / "params.yaml").write_text(yaml.safe_dump({"profiles": {"custom": profile}}))
    run_process("changebridge", "experiment", "custom", "--scheduler", dask_client.scheduler.address, cwd=project)
    assert "2 of 2 runs are recorded" in (project / "results/custom/README.md").read_text()


def test_two_processes_train_detector_and_generator(real_store, tmp_path):
    settings = TINY_SETTINGS.with_overrides({"detector.steps": 80, "detector.batch": 8})
    options = ("--devices", 2, *write_settings_option(tmp_path, settings))
    run_process("changebridge", "train-detector", real_store, "--out", "detector", *options, cwd=tmp_path)
    assert evaluate(real_store, tmp_path / "detector")["f1"] > 80

    train_command = ("changebridge", "train", real_store, "--out", "model", *options)
    run_process(*train_command, cwd=tmp_path)
    assert verify(generate(real_store, tmp_path / "out", TINY_SETTINGS, model=tmp_path / "model")) == 3

    result = run_process(*train_command, "--steps", 9, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "made with other settings" in result.stderr
