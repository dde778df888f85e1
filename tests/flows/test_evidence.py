"""The run directory of `augment`, built from the stage functions so that no Prefect server is needed."""

import shutil
from functools import partial

import pytest

from cd_eval.compare import compare
from cd_eval.evaluate import evaluate
from cd_eval.report import report
from cd_eval.train import train_detector
from cd_eval.verdict import VERDICT_FILENAME, read_verdict
from changebridge.errors import InputError, StaleOutputError
from changebridge.synthesis.generate import generate
from changebridge.utils.output_directory import lock_output_directory
from changebridge_flows.evidence import publish_detector, remove_outdated_evidence, update_store
from changebridge_flows.run_directory import OUTPUT_TYPE, RunDirectory
from tests.builders import TINY_SETTINGS, read_shard_bytes

SETTINGS = TINY_SETTINGS.with_overrides({"method": "copy-paste", "ratios": [1], "verdict.seeds": 1})
OTHER_SETTINGS = SETTINGS.with_overrides({"seed": 1})


@pytest.fixture(scope="module")
def completed_run(real_store, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    with lock_output_directory(run.path, OUTPUT_TYPE, {}):
        shutil.copytree(real_store, run.real)
        generate(run.real, run.synthetic, SETTINGS)
        compare(run.real, run.synthetic, run.comparison, SETTINGS)
        publish_detector(run, read_verdict(run.comparison).detector)
        report(run.real, run.synthetic, run.comparison, run.report)
    return run


@pytest.fixture
def run(completed_run, tmp_path):
    return RunDirectory(shutil.copytree(completed_run.path, tmp_path / "run"))


def count_evidence(run):
    paths = (run.comparison / VERDICT_FILENAME, run.detector / "weights.safetensors", run.report)
    return sum(path.exists() for path in paths)


def test_published_detector_has_score_of_verdict(run):
    verdict = read_verdict(run.comparison)
    assert evaluate(run.real, run.detector)["f1"] == pytest.approx(verdict.val[verdict.ratio].f1)


def test_publish_detector_replaces_previous_selection(run):
    for name in ("r0-seed0", "r1-seed0"):
        publish_detector(run, name)
        expected = (run.comparison / name / "weights.safetensors").read_bytes()
        assert (run.detector / "weights.safetensors").read_bytes() == expected


def test_evidence_survives_additional_pairs(run):
    update_store(run, partial(generate, run.real, run.synthetic, SETTINGS, count=14), replace_stale=True)
    remove_outdated_evidence(run)
    assert count_evidence(run) == 3


def test_evidence_survives_refusal_of_stale_store(run):
    with pytest.raises(StaleOutputError):
        update_store(run, partial(generate, run.real, run.synthetic, OTHER_SETTINGS), replace_stale=False)
    assert count_evidence(run) == 3


def test_evidence_is_removed_before_pairs_are_replaced(run):
    (run.detector / "notes.txt").write_text("user data")
    evidence_counts = {}

    def generate_other_pairs(replace_stale):
        evidence_counts[replace_stale] = count_evidence(run)
        return generate(run.real, run.synthetic, OTHER_SETTINGS, replace_stale=replace_stale)

    update_store(run, generate_other_pairs, replace_stale=True)
    assert evidence_counts == {False: 3, True: 0}
    assert (run.detector / "notes.txt").read_text() == "user data"


def test_evidence_is_removed_after_another_command_replaces_pairs(run):
    generate(run.real, run.synthetic, OTHER_SETTINGS, replace_stale=True)
    remove_outdated_evidence(run)
    assert count_evidence(run) == 0


def test_edited_report_stops_run_and_is_kept(run):
    edited_page = run.report.read_text() + "<p>user data</p>"
    run.report.write_text(edited_page)
    expected_shards = read_shard_bytes(run.synthetic)
    with pytest.raises(InputError, match=r"report\.html: was edited"):
        run.prepare([])
    with pytest.raises(InputError, match=r"report\.html: was edited"):
        update_store(run, partial(generate, run.real, run.synthetic, OTHER_SETTINGS), replace_stale=True)
    assert run.report.read_text() == edited_page
    assert read_shard_bytes(run.synthetic) == expected_shards


def test_prepare_refuses_users_own_detector(run):
    shutil.rmtree(run.detector)
    train_detector(run.real, run.detector, SETTINGS)
    with pytest.raises(InputError, match="detector: is an output of train-detector"):
        run.prepare([])


def test_prepare_accepts_pulled_run_without_provenance(run):
    run.provenance.unlink()
    with pytest.raises(InputError, match="did not write"):
        run.prepare([])
    (run.path / "real.dvc").touch()
    run.prepare([])
    assert run.provenance.exists()


def test_prepare_asks_for_dvc_pull(tmp_path):
    (tmp_path / "real.dvc").touch()
    with pytest.raises(InputError, match="run `dvc pull` first"):
        RunDirectory(tmp_path).prepare([])
