"""Real DVC repositories: the versions that `augment` adds, the pipeline in `dvc.yaml`, and remotes."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
import yaml
from webdataset.tariterators import group_by_keys, tar_file_expander

from cd_eval.experiments.manifest import read_manifest
from cd_eval.experiments.records import read_records
from cd_eval.experiments.table_specs import TABLE_SPECS
from cd_eval.verdict import read_verdict
from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge_flows.versioning import version_with_dvc
from tests import builders
from tests.builders import TINY_SETTINGS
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
GIT_IDENTITY = {f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
DEMO_DIRECTORY = Path("data/runs/demo")


@pytest.fixture
def repository(tmp_path):
    """A git repository with this project's DVC configuration and a local remote, and without a pipeline."""
    directory = tmp_path / "repository"
    (directory / ".dvc").mkdir(parents=True)
    for name in (".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT_DIRECTORY / name, directory / name)
    run_process("git", "init", cwd=directory)
    run_process("dvc", "remote", "add", "--default", "local", tmp_path / "remote", cwd=directory)
    return directory


@pytest.fixture
def pipeline_repository(repository):
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copy(ROOT_DIRECTORY / name, repository / name)
    return repository


def run_offline(*command, cwd):
    return run_process(*command, cwd=cwd, HF_HUB_OFFLINE="1", **GIT_IDENTITY)


def commit_all(repository):
    run_offline("git", "add", ".", cwd=repository)
    run_offline("git", "commit", "-m", "Version", cwd=repository)


def clone_and_pull(repository):
    commit_all(repository)
    run_offline("dvc", "push", cwd=repository)
    clone = repository.with_name("clone")
    run_offline("git", "clone", repository, clone, cwd=repository)
    run_offline("dvc", "pull", cwd=clone)
    return clone


def list_versioned_outputs(run_directory):
    return {path.stem for path in run_directory.glob("*.dvc")}


def test_demo_needs_no_download_and_prints_next_command(repository):
    log = run_offline("changebridge", "demo", cwd=repository).stderr
    run_directory = repository / DEMO_DIRECTORY
    assert read_verdict(run_directory / "comparison").test[0].f1 > 60
    assert (run_directory / "report.html").read_text().count("<img") >= 4 * 16 + 4 * 6
    assert f"changebridge detect pre.tif post.tif --model {DEMO_DIRECTORY}" in log.splitlines()[-1]
    git_status = run_offline("git", "status", "--short", "--untracked-files", cwd=repository).stdout
    for name in (".changebridge.json", "model", "synthetic", "detector"):
        assert f"{DEMO_DIRECTORY}/{name}.dvc" in git_status


def test_augment_versions_evidence_and_resumes_in_clone(repository, tmp_path):
    source = builders.write_binary_dataset(tmp_path / "x")
    options = ("--method", "copy-paste", "--ratio", 1, *write_settings_option(tmp_path, TINY_SETTINGS))
    command = ("changebridge", "augment", source, "--out", "data/run", *options)
    pair_outputs = {".changebridge.json", "real", "synthetic"}

    log = run_offline(*command, cwd=repository).stderr
    assert log.index("Versioned with DVC") < log.index("R = 0, seed 0")
    assert list_versioned_outputs(repository / "data/run") == pair_outputs | {"comparison", "detector", "report.html"}

    clone = clone_and_pull(repository)
    run_directory = clone / "data/run"
    expected_mtimes = {path: path.stat().st_mtime_ns for path in run_directory.glob("comparison/*/*.safetensors")}
    assert len(expected_mtimes) == 4
    run_offline(*command, cwd=clone)
    assert {path: path.stat().st_mtime_ns for path in expected_mtimes} == expected_mtimes
    assert run_offline("git", "status", "--short", cwd=clone).stdout == ""

    run_offline(*command, "--seed", 1, "--set", "verdict.enabled=false", "--replace-stale", cwd=clone)
    assert Store(run_directory / "synthetic").manifest.seed == 1
    assert list_versioned_outputs(run_directory) == pair_outputs
    for name in ("comparison/verdict.json", "detector", "report.html"):
        assert not (run_directory / name).exists()


def test_version_with_dvc_skips_files_in_git_and_raises_on_failure(repository):
    report_path = repository / "report.html"
    report_path.write_text("in git")
    (repository / ".gitignore").write_text("/ignored/\n")
    commit_all(repository)
    assert version_with_dvc(repository, {report_path: True}) == {}

    store = repository / "ignored/store"
    store.mkdir(parents=True)
    with pytest.raises(InputError, match=r"`dvc add` failed: .*git-ignored"):
        version_with_dvc(store.parent, {store: True})


def test_pipeline_reruns_only_changed_stages(pipeline_repository):
    repository = pipeline_repository
    builders.write_binary_dataset(repository / "data/raw/my scenes")
    for date, image in zip("AB", builders.create_scene(99), strict=False):
        builders.write_image(repository / "data/raw/my pool" / date / "extra.png", image)

    def reproduce_stages(overrides, pool=""):
        settings = TINY_SETTINGS.with_overrides({"ratios": [1], **overrides}).model_dump(mode="json")
        params = {"source": "data/raw/my scenes", "pool": pool, "profile": "none", "profiles": {}}
        (repository / "params.yaml").write_text(yaml.safe_dump(params | {"settings": settings | {"recipe": "demo"}}))
        lines = run_offline("dvc", "repro", "scenes", "report", cwd=repository).stdout.splitlines()
        return {line.split("'")[1] for line in lines if line.startswith("Running stage")}

    all_stages = {"ingest", "train", "generate", "compare", "report"}
    assert reproduce_stages({}) == {"scenes", *all_stages}
    assert reproduce_stages({}) == {"ingest"}
    assert reproduce_stages({"detector.steps": 4}) == {"ingest", "compare", "report"}
    assert reproduce_stages({"method": "copy-paste"}, pool="data/raw/my pool") == all_stages
    assert len(Store(repository / "data/pipeline/real").get_split("pool")) == 1
    assert "test.0.f1" in run_offline("dvc", "metrics", "show", cwd=repository).stdout

    expected = builders.read_shard_bytes(repository / "data/pipeline/synthetic")
    pulled_store = clone_and_pull(repository) / "data/pipeline/synthetic"
    assert builders.read_shard_bytes(pulled_store) == expected
    assert Store(pulled_store).manifest.method == "copy-paste"


def test_pipeline_reproduces_demo_tables_and_compares_experiment(pipeline_repository):
    repository = pipeline_repository

    def run_dvc(*arguments):
        return run_offline("dvc", *arguments, cwd=repository).stdout

    run_dvc("repro", "tables")
    results_directory = repository / "results/demo"
    manifest = read_manifest(results_directory)
    assert manifest.tables.keys() == TABLE_SPECS.keys()
    assert read_records(results_directory).records.keys() == manifest.settings_hashes.keys()
    run_process("changebridge", "tables", "--check", cwd=repository)
    commit_all(repository)

    run_dvc("exp", "run", "tables", "-S", "profiles.demo.detectors.tiny.settings.steps=30")
    changed_metrics = json.loads(run_dvc("metrics", "diff", "--json"))["results/demo/metrics.json"]
    assert "few-labels.houses.houses_tiny.f1" in changed_metrics
    assert not any("smdnet" in name for name in changed_metrics)
    assert len(json.loads(run_dvc("plots", "diff", "--json"))["data"]) == 2


def test_shards_stream_from_s3_remote(repository, synthetic_store, monkeypatch):
    from dvc.api import DVCFileSystem

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.chdir(repository)
    port = find_free_port()
    endpoint_url = f"http://127.0.0.1:{port}"
    with start_process("moto_server", "--host", "127.0.0.1", "--port", port, cwd=repository.parent) as server:
        wait_until(lambda: is_port_open(port), server)
        httpx.put(f"{endpoint_url}/bucket").raise_for_status()
        run_process("dvc", "remote", "add", "--default", "s3", "s3://bucket/pairs", cwd=repository)
        run_process("dvc", "remote", "modify", "s3", "endpointurl", endpoint_url, cwd=repository)
        run_process("dvc", "add", shutil.copytree(synthetic_store, repository / "synthetic"), cwd=repository)
        run_process("dvc", "push", cwd=repository)
        shutil.rmtree(repository / "synthetic")
        shutil.rmtree(repository / ".dvc/cache")

        filesystem = DVCFileSystem()
        shard_paths = sorted(filesystem.glob("synthetic/train-*.tar"))
        streams = ({"url": path, "stream": filesystem.open(path)} for path in shard_paths)
        actual = [sample["post.png"] for sample in group_by_keys(tar_file_expander(streams))]

    expected = [
        pair.to_tar_members(compress_images=False)["post.png"] for pair in builders.read_all_pairs(synthetic_store)
    ]
    assert len(expected) == 36
    assert actual == expected
