import shutil
from importlib import import_module

import pytest

from cd_eval.compare import compare
from cd_eval.detector_config import read_detector_config
from cd_eval.evaluate import evaluate
from cd_eval.quality import quality
from cd_eval.report import report
from cd_eval.verdict import read_verdict
from changebridge.data.ingest import ingest
from changebridge.errors import InputError
from changebridge.synthesis.generate import generate
from tests import builders

SETTINGS = builders.TINY_SETTINGS.with_overrides({"method": "copy-paste", "ratios": [1, 2], "verdict.seeds": 2})
# The attributes `cd_eval.compare` and `cd_eval.evaluate` are the stage functions.
compare_module, evaluate_module = import_module("cd_eval.compare"), import_module("cd_eval.evaluate")


@pytest.fixture(scope="module")
def completed_run(real_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    compare(real_store, generate(real_store, directory / "synthetic", SETTINGS), directory / "comparison", SETTINGS)
    return directory


@pytest.fixture
def synthetic(completed_run):
    return completed_run / "synthetic"


@pytest.fixture(scope="module")
def other_synthetic(real_store, tmp_path_factory):
    return generate(real_store, tmp_path_factory.mktemp("other"), SETTINGS.with_overrides({"seed": 5}))


@pytest.fixture
def comparison(completed_run, tmp_path):
    return shutil.copytree(completed_run / "comparison", tmp_path / "comparison")


def list_detectors(comparison):
    return sorted(path.parent.name for path in comparison.glob("*/weights.safetensors"))


def test_verdict_names_the_best_detector_and_labels_its_intervals(real_store, comparison):
    verdict = read_verdict(comparison)
    expected_f1 = max(verdict.val[verdict.ratio].f1_by_seed)
    assert verdict.detector.startswith(f"r{verdict.ratio}-")
    assert evaluate(real_store, comparison / verdict.detector)["f1"] == expected_f1
    assert verdict.interval_levels == pytest.approx({"val": 0.95, "test": 0.95})
    # Each 128 px scene has one changed box of 12 x 16 px.
    assert verdict.constant_f1 == pytest.approx(200 * 192 / (192 + 128**2))


def test_only_the_selected_ratio_and_baseline_are_scored_on_test_once(real_store, synthetic, tmp_path, monkeypatch):
    select_ratio, compute_confusion = compare_module.select_ratio, evaluate_module.compute_confusion_by_block
    scored_splits = []

    def record_split(detector, pairs):
        scored_splits.append(pairs[0].metadata["split"])
        return compute_confusion(detector, pairs)

    monkeypatch.setattr(compare_module, "select_ratio", lambda *arguments: (2, select_ratio(*arguments)[1]))
    monkeypatch.setattr(evaluate_module, "compute_confusion_by_block", record_split)
    compare(real_store, synthetic, tmp_path, SETTINGS.with_overrides({"verdict.test": False}))
    assert read_verdict(tmp_path).test == {}
    assert scored_splits == ["val"] * 6
    for _ in range(2):
        verdict = read_verdict(compare(real_store, synthetic, tmp_path, SETTINGS))
        assert (list(verdict.val), list(verdict.test)) == ([0, 1, 2], [0, 2])
        assert scored_splits == ["val"] * 6 + ["test"] * 4


@pytest.mark.parametrize("has_verdict", [True, False])
def test_compare_refuses_other_pairs_and_keeps_its_results(real_store, other_synthetic, comparison, has_verdict):
    if not has_verdict:
        (comparison / "verdict.json").unlink()
    with pytest.raises(InputError, match=r"other pairs.*--replace-stale"):
        compare(real_store, other_synthetic, comparison, SETTINGS.with_overrides({"ratios": [1]}))
    assert (comparison / "verdict.json").exists() == has_verdict
    assert len(list_detectors(comparison)) == 6


def test_interrupted_replacement_leaves_no_verdict(real_store, other_synthetic, comparison, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(real_store, other_synthetic, comparison, SETTINGS, log_curves=interrupt, replace_stale=True)
    with pytest.raises(InputError, match=r"verdict\.json is missing"):
        report(real_store, other_synthetic, comparison, tmp_path / "report.html")


def test_replace_stale_removes_unused_detectors_but_not_user_files(real_store, synthetic, comparison):
    (comparison / "r2-seed1/notes.txt").write_text("keep")
    settings = SETTINGS.with_overrides({"ratios": [1]})
    compare(real_store, synthetic, comparison, settings)
    assert len(list_detectors(comparison)) == 6
    compare(str(real_store), str(synthetic), str(comparison), settings, replace_stale=True)
    assert list_detectors(comparison) == ["r0-seed0", "r0-seed1", "r1-seed0", "r1-seed1"]
    assert not (comparison / "r2-seed0").exists()
    assert (comparison / "r2-seed1/notes.txt").read_text() == "keep"


def test_compare_refuses_too_large_a_ratio_before_removing_anything(real_store, synthetic, comparison):
    with pytest.raises(InputError, match="has 24 pairs, but ratio 9 needs 108"):
        compare(real_store, synthetic, comparison, SETTINGS.with_overrides({"ratios": [9]}), replace_stale=True)
    assert list(read_verdict(comparison).val) == [0, 1, 2]


def test_rerun_repairs_a_damaged_verdict(real_store, synthetic, comparison):
    expected = (comparison / "verdict.json").read_bytes()
    (comparison / "verdict.json").write_bytes(expected[:100])
    compare(real_store, synthetic, comparison, SETTINGS)
    assert (comparison / "verdict.json").read_bytes() == expected


def test_every_stage_refuses_pairs_made_from_scenes_that_are_now_held_out(tiny_extractor, tmp_path):
    source = builders.write_binary_dataset(tmp_path / "source")
    real = ingest(source, tmp_path / "real", SETTINGS)
    synthetic = generate(real, tmp_path / "synthetic", SETTINGS)
    for path in list(source.glob("train/*/s0.png")):
        path.rename(source / "test" / path.relative_to(source / "train"))
    ingest(source, real, SETTINGS, replace_stale=True)
    with pytest.raises(InputError, match=rf"^{synthetic}.* s0 \(test\)"):
        compare(real, synthetic, tmp_path / "comparison", SETTINGS)
    with pytest.raises(InputError, match=rf"^{synthetic}.* s0 \(test\)"):
        quality(synthetic, real, SETTINGS.with_overrides(tiny_extractor))
    assert not (tmp_path / "comparison").exists()


@pytest.mark.parametrize(("improving_names", "expected"), [(["r1-seed0"], []), (["r1-seed0", "r1-seed1"], [1])])
def test_verdict_lists_ratios_at_which_most_detectors_were_improving(
    real_store, synthetic, comparison, monkeypatch, improving_names, expected
):
    def read_config_with_curve(directory):
        final_f1 = 70 if directory.name in improving_names else 50
        return read_detector_config(directory).model_copy(update={"curves": {"val_f1": [(1, 50), (2, final_f1)]}})

    monkeypatch.setattr(compare_module, "read_detector_config", read_config_with_curve)
    assert read_verdict(compare(real_store, synthetic, comparison, SETTINGS)).still_improving == expected


def test_default_step_count_is_equal_in_all_arms_and_recorded(real_store, synthetic, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("cd_eval.train"), "compute_default_step_count", lambda _pixel_count: 2)
    settings = SETTINGS.with_overrides({"detector.steps": None, "verdict.seeds": 1})
    verdict = read_verdict(compare(real_store, synthetic, tmp_path, settings))
    assert verdict.settings["detector"]["steps"] == 2
    assert [read_detector_config(tmp_path / name).detector.steps for name in verdict.detector_names] == [2, 2, 2]


def test_three_unsplit_scenes_give_an_interval_over_blocks(tmp_path):
    settings = SETTINGS.with_overrides({"ratios": [1]})
    source = builders.write_binary_dataset(tmp_path / "source", sizes={"": 3}, size=128)
    real = ingest(source, tmp_path / "real", settings)
    synthetic = generate(real, tmp_path / "synthetic", settings)
    comparison = compare(real, synthetic, tmp_path / "comparison", settings)
    assert read_verdict(comparison).val[1].gain.low is not None
    assert "The blocks lie in 1 scene(s)" in report(real, synthetic, comparison, tmp_path / "report.html").read_text()
