import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from cd_eval import train as train_module
from cd_eval.detector_config import read_detector_config
from cd_eval.evaluate import evaluate
from cd_eval.experiments.records import RealDataInfo, read_records
from cd_eval.experiments.runs import EvaluationProtocol, RunSpec
from cd_eval.experiments.table_specs import RunFilter, list_runs
from cd_eval.metrics.confusion import ConfusionMatrix
from cd_eval.train import train_detector
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge_flows.cli import main
from changebridge_flows.experiments import duration, running, workspace
from changebridge_flows.experiments.jobs import Job, JobTracker
from changebridge_flows.experiments.running import run_experiment
from changebridge_flows.experiments.status import format_dry_run
from changebridge_flows.validation import JobError
from tests import builders
from tests.experiments.profiles import SETTINGS, TABLES, create_profile, create_profile_values

BASELINE = "boxes_real_tiny_seed0"
ZERO_SHOT = "boxes_zero-shot_copy-paste_r1_tiny_seed0"
ADAPTATION = "boxes_adaptation_copy-paste_r1_tiny_seed0"


def run_profile(root, profile=None, tables=(), **options):
    return run_experiment(profile or create_profile(root), root / "results/test", root / "work", tables, **options)


def get_records(root):
    return read_records(root / "results/test").records


def get_modification_times(root, pattern="results/test/records/*"):
    return {path.relative_to(root).as_posix(): path.stat().st_mtime_ns for path in root.glob(pattern)}


def remove_directories(root, *names):
    for name in names:
        shutil.rmtree(root / name)


def test_tables_share_runs_and_records_hold_the_detector_scores(completed_experiment):
    records, work = get_records(completed_experiment), completed_experiment / "work"
    # Ratios, zero-shot, adaptation, transfer, and the labeled subset.
    assert len(records) == 3 + 2 + 3 + 3 + 2
    assert len(list(work.glob("detectors/*"))) == len(records) - 3
    for name, dataset in ((BASELINE, "boxes"), (f"{BASELINE}_on-other", "other")):
        actual = ConfusionMatrix.from_sum(records[name].counts["test"].values()).compute_metrics()
        assert actual.items() <= evaluate(work / "stores" / dataset, work / "detectors" / BASELINE, "test").items()
    assert list(records[f"{BASELINE}_on-other"].counts["test"]) == ["s102", "s103"]
    assert records["boxes_augmentation_copy-paste_r2_tiny_seed0"].synthetic.pairs == 6
    assert records["boxes-2_real_tiny_seed0"].real == RealDataInfo(scenes=2, pairs=2)
    for path in completed_experiment.glob("results/**/*.*"):
        assert str(completed_experiment) not in path.read_text()


def test_each_seed_trains_its_own_generator(root):
    tables = {"methods": {"datasets": ["boxes"], "methods": ["composed"]}}
    run_profile(root, create_profile(root, seeds=2, tables=tables))
    records = get_records(root)
    composed = [records[f"boxes_augmentation_composed_r1_tiny_seed{seed}"].synthetic for seed in (0, 1)]
    external = [records[f"boxes_augmentation_External_r1_tiny_seed{seed}"].synthetic for seed in (0, 1)]
    assert composed[0].generator_hash != composed[1].generator_hash
    assert composed[0].fingerprint != composed[1].fingerprint
    assert external[0] == external[1]
    assert Store(root / "work/stores/boxes_composed_seed1").manifest.seed == 1
    page = (root / "results/test/README.md").read_text()
    assert "more than once" not in page
    assert "share one generator" not in page


def test_methods_without_a_bridge_share_the_bridge_generator(root):
    tables = {"ablation": {"datasets": ["boxes-2"]}}
    run_profile(root, create_profile(root, tables=tables), run_filter=RunFilter(methods=["pseudo-label", "composed"]))
    assert [path.name for path in root.glob("work/generators/*")] == ["boxes-2_bridge_seed0"]
    for method in ("pseudo-label", "composed"):
        assert Store(root / f"work/stores/boxes-2_{method}_seed0").manifest.method == method


@pytest.mark.parametrize(
    ("overrides", "expected_training_count"),
    [({"synthesis": {"decoys": 0}}, 0), ({"detector": {"steps": 5}}, 1), ({"ingest": {"swap_dates": True}}, 1)],
)
def test_dataset_with_the_same_source_trains_only_a_different_baseline(
    root, monkeypatch, overrides, expected_training_count
):
    trained_directories, run_training = [], train_module._run_training

    def record_training(*arguments):
        trained_directories.append(arguments[-2])
        return run_training(*arguments)

    monkeypatch.setattr(train_module, "_run_training", record_training)
    datasets = create_profile_values(root)["datasets"] | {"variant": {"source": "boxes", "settings": overrides}}
    tables = TABLES | {"smdnet-2": {"datasets": ["variant"], "detectors": ["tiny"]}}
    run_profile(root, create_profile(root, datasets=datasets, tables=tables), ["smdnet-2"])
    records = get_records(root)
    assert len(trained_directories) == expected_training_count
    has_equal_weights = records["variant_real_tiny_seed0"].detector.sha256 == records[BASELINE].detector.sha256
    assert has_equal_weights == (expected_training_count == 0)


def test_concurrent_subsets_share_directories_and_execute_a_common_run_once(root, monkeypatch):
    expected, executed_names, execute_run = get_records(root).keys(), [], running.execute_run
    remove_directories(root, "results")

    def record_execution(workspace, results_directory, run):
        executed_names.append(run.name)
        execute_run(workspace, results_directory, run)

    monkeypatch.setattr(running, "execute_run", record_execution)
    subsets = [["changebridge-2", "changebridge-4"], ["few-labels", "changebridge-5"]]
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda tables: run_profile(root, tables=tables), subsets))
    assert sorted(executed_names) == sorted(expected)
    assert "13 of 13 runs are recorded" in (root / "results/test/README.md").read_text()


def test_in_process_subset_needs_no_prefect_and_reuses_a_copied_detector(root, monkeypatch):
    detector_directory = train_detector(root / "work/stores/boxes", root / "detector", SETTINGS)
    shutil.copytree(detector_directory, root / "data/experiments/test/detectors" / BASELINE)
    remove_directories(root, "results")
    (root / "params.yaml").write_text(yaml.safe_dump({"profiles": {"test": create_profile_values(root)}}))
    monkeypatch.chdir(root)
    monkeypatch.setitem(sys.modules, "prefect", None)
    monkeypatch.setattr("cd_eval.train._run_training", None)
    command = "experiment test --in-process --table few-labels --dataset boxes --method real --seed 0"
    assert main(command.split()) == 0
    assert list(get_records(root)) == [BASELINE]


def test_adaptation_and_its_baseline_have_equal_steps(completed_experiment):
    for name, pretraining_name in ((ADAPTATION, ZERO_SHOT), ("boxes_adaptation_tiny_seed0", BASELINE)):
        config = read_detector_config(completed_experiment / "work/detectors" / name)
        pretraining_config = read_detector_config(completed_experiment / "work/detectors" / pretraining_name)
        assert config.inputs.start == pretraining_config.files["weights.safetensors"]
        assert (pretraining_config.detector.steps, config.detector.steps, config.pairs.synthetic) == (4, 2, 0)
        assert get_records(completed_experiment)[name].detector.steps == 6


def test_estimate_counts_each_missing_generator_store_and_detector_once(completed_experiment, monkeypatch):
    monkeypatch.setattr(duration, "estimate_generator_seconds", lambda *_: (1000, 1))
    monkeypatch.setattr(duration, "estimate_detector_seconds", lambda *_: 10)
    profile = create_profile(completed_experiment, seeds=2, tables={"ablation": {"datasets": ["boxes-2"]}})
    experiment_workspace = workspace.ExperimentWorkspace(profile, completed_experiment / "work", replace_stale=False)
    # Each seed has one generator and three stores of two pairs. The baseline of seed 0 is already trained.
    expected = {"generators": 2 * (1000 + 3 * 2), "detectors": 7 * 10}
    assert duration.estimate_experiment_seconds(experiment_workspace, list_runs(profile)) == expected


def test_estimate_counts_upstream_detectors_and_segmenters(semantic_store, tmp_path, monkeypatch):
    monkeypatch.setattr(duration, "estimate_generator_seconds", lambda *_: (0, 0))
    monkeypatch.setattr(duration, "estimate_detector_seconds", lambda *_: 10)
    monkeypatch.setattr(duration, "estimate_segmenter_seconds", lambda *_: 1000)
    datasets = {"land": {"source": str(semantic_store), "methods": ["bridge", "noise-to-image", "inpainting"]}}
    profile = create_profile(tmp_path, datasets=datasets, folders={}, tables={"changebridge-1": {"datasets": ["land"]}})
    experiment_workspace = workspace.ExperimentWorkspace(profile, tmp_path, replace_stale=False)
    # `inpainting` has no class maps, so a detector that the table does not list evaluates its masks.
    assert duration.estimate_experiment_seconds(experiment_workspace, list_runs(profile))["detectors"] == 2 * 1000 + 10


def test_fine_tuning_fraction_applies_to_the_default_step_count(tmp_path):
    profile = create_profile(tmp_path, {"detector.steps": None}, fine_tuning=0.25)
    run = RunSpec("boxes", EvaluationProtocol.ADAPTATION, detector="tiny")
    assert run.get_settings(profile, default_step_count=800).detector.steps == 200
    assert run.pretraining_run.get_settings(profile, default_step_count=800).detector.steps == 800
    assert run.get_effective_settings(profile)["fine_tuning"] == 0.25


def test_zero_shot_samples_no_real_pair_and_has_no_validation(root, monkeypatch):
    sampled_stores, sample_pair = set(), PairSequence.sample_pair

    def record_store(pairs, rng):
        sampled_stores.add(pairs.store.directory.name)
        return sample_pair(pairs, rng)

    monkeypatch.setattr(PairSequence, "sample_pair", record_store)
    profile = create_profile(root, {"detector.validations": 2, "detector.mix": "union", "detector.steps": 9})
    run = RunSpec("boxes", EvaluationProtocol.ZERO_SHOT, "copy-paste", 1, "tiny")
    detector_directory = workspace.ExperimentWorkspace(profile, root / "work", replace_stale=True).train_detector(run)
    assert sampled_stores == {"boxes_copy-paste_seed0"}
    assert read_detector_config(detector_directory).inputs.validation is None


def test_only_missing_runs_are_executed(root):
    weights_pattern, deleted_record = "work/detectors/*/weights.safetensors", f"results/test/records/{ZERO_SHOT}.json"
    record_times, weights_times = get_modification_times(root), get_modification_times(root, weights_pattern)
    (root / deleted_record).unlink()
    listing = format_dry_run(create_profile(root), root / "results/test")
    assert f"to run    {ZERO_SHOT}\n" in listing
    assert listing.endswith("13 runs: 12 cached, 1 to run")
    run_profile(root)
    assert {name for name, _ in get_modification_times(root).items() ^ record_times.items()} == {deleted_record}
    assert get_modification_times(root, weights_pattern) == weights_times


def test_complete_records_need_neither_sources_nor_models(root):
    remove_directories(root, "work", "raw")
    run_profile(root)
    assert not (root / "work/detectors").exists()


def test_deleted_upstream_detector_is_trained_again(root):
    expected = get_records(root)
    (root / f"results/test/records/{ADAPTATION}.json").unlink()
    remove_directories(root, "work")
    run_profile(root)
    assert get_records(root)[ADAPTATION].detector == expected[ADAPTATION].detector
    assert get_records(root)[ZERO_SHOT] == expected[ZERO_SHOT]


def test_changed_settings_are_refused_and_then_replace_only_affected_runs(root):
    profile = create_profile(root, {"synthesis.decoys": 0.9})
    original_times = get_modification_times(root, "results/**/*.*")
    with pytest.raises(InputError, match=rf"(?s){ZERO_SHOT}\.json: was made with other settings.*--replace-stale"):
        run_profile(root, profile)
    assert get_modification_times(root, "results/**/*.*") == original_times
    run_profile(root, profile, replace_stale=True)
    for name, modification_time in get_modification_times(root).items():
        assert (modification_time != original_times[name]) == ("copy-paste" in name)


def test_record_without_a_newer_setting_is_not_stale(root):
    record = get_records(root)[ZERO_SHOT]
    del record.settings["generator"]["synthesis"]["eta"]
    record.write(root / f"results/test/records/{ZERO_SHOT}.json")
    assert format_dry_run(create_profile(root), root / "results/test").endswith("13 runs: 13 cached")


def test_records_of_other_data_are_refused(root):
    builders.write_scene(root / "raw/other/test", 999)
    remove_directories(root, "work")
    with pytest.raises(InputError, match=r"on-other\.json: was made from other data") as error:
        run_profile(root)
    assert str(error.value).count("other data") == 3


def test_failed_run_skips_only_its_dependents(root, monkeypatch):
    all_names = get_records(root).keys()
    remove_directories(root, "results")

    def fail_zero_shot(store, out, *arguments, **options):
        return 1 / 0 if out.name == ZERO_SHOT else train_detector(store, out, *arguments, **options)

    monkeypatch.setattr(workspace, "train_detector", fail_zero_shot)
    with pytest.raises(InputError, match=rf"^{ZERO_SHOT}: ZeroDivisionError: division by zero$"):
        run_profile(root)
    assert all_names - get_records(root).keys() == {ZERO_SHOT, f"{ZERO_SHOT}_on-other", ADAPTATION}
    assert "boxes,tiny + copy-paste,not run" in (root / "results/test/tables/changebridge-5.csv").read_text()


def test_failed_job_returns_a_job_error_whose_traceback_survives_pickling(caplog):
    results = []

    def divide_by_zero():
        return 1 / 0

    def map_with_pickling(function, items, _description):
        results.extend(pickle.loads(pickle.dumps(function(item))) for item in items)
        return iter(results)

    JobTracker().run_jobs([Job("failing", divide_by_zero), Job("passing", dict)], "jobs", map_with_pickling)
    assert [type(result) for result in results] == [JobError, type(None)]
    assert "failing: failed\nTraceback" in caplog.text
    assert "in divide_by_zero" in caplog.text


def test_missing_input_is_named_and_other_runs_are_executed(root):
    remove_directories(root, "results", "raw/external")
    listing = format_dry_run(create_profile(root), root / "results/test")
    assert f"missing input: {root / 'raw/external'}" in listing
    assert listing.endswith("10 to run, 3 no input")
    assert not (root / "results").exists()
    with pytest.raises(InputError, match=r"raw/external: no such file or directory$"):
        run_profile(root)
    assert len(get_records(root)) == 10


@pytest.mark.parametrize(
    ("directory", "scene_seed", "refused_pattern"),
    [("external", 5, "*External*"), ("other/test", 0, "*on-other*"), ("external", 102, "*External*on-other*")],
    ids=["external-pairs", "transfer", "external-pairs-and-transfer"],
)
def test_training_on_scored_imagery_is_refused(root, directory, scene_seed, refused_pattern):
    remove_directories(root, "results", "work")
    builders.write_scene(root / "raw" / directory, scene_seed)
    with pytest.raises(InputError, match=rf"s{scene_seed}.* s{scene_seed} \(test\)"):
        run_profile(root, tables=["changebridge-5"])
    assert ZERO_SHOT in get_records(root)
    assert not list((root / "results/test/records").glob(refused_pattern))


@pytest.mark.parametrize("filename", ["README.md", "plan.json"])
def test_foreign_results_directory_is_refused(tmp_path, filename):
    path = tmp_path / "results/test" / filename
    path.parent.mkdir(parents=True)
    path.write_text("keep")
    with pytest.raises(InputError, match="choose a new or empty directory"):
        run_profile(tmp_path)
    assert path.read_text() == "keep"


@pytest.mark.parametrize(("name", "replace_stale"), [("plan.json", False), (f"records/{BASELINE}.json", True)])
def test_rerun_repairs_a_damaged_document_and_keeps_a_backup(root, name, replace_stale):
    path = root / "results/test" / name
    damaged_text = path.read_text()[:-9]
    path.write_text(damaged_text)
    run_profile(root, replace_stale=replace_stale)
    assert len(get_records(root)) == 13
    assert [backup.read_text() for backup in path.parent.glob(".changebridge-backup/*")] == [damaged_text]
