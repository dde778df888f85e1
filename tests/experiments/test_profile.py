import shutil
from pathlib import Path

import pytest
import yaml

from cd_eval.experiments.profile import load_profile
from cd_eval.experiments.published import get_published_label, list_published_rows
from cd_eval.experiments.table_specs import TABLE_SPECS, RunFilter, list_rows, list_runs
from changebridge.settings import DetectorSettings
from changebridge_flows.cli import main
from changebridge_flows.experiments.status import format_dry_run
from tests.experiments.profiles import create_profile, create_profile_values

REPOSITORY_ROOT = Path(__file__).parents[2]
PARAMS = REPOSITORY_ROOT / "params.yaml"
RELEASED_SAMPLE = REPOSITORY_ROOT / "tests/released/format-1/sample"


def test_paper_profile_covers_every_published_row_except_external_generators():
    profile = load_profile("paper", PARAMS)
    uncovered_methods = set()
    for name in profile.tables:
        labels = {(row.section or row.run.dataset, get_published_label(row.label)) for row in list_rows(profile, name)}
        for row in list_published_rows(name):
            if (row["dataset"], row["row"]) not in labels:
                uncovered_methods.add(row["row"].split(" + ")[-1])
    assert uncovered_methods == {"UNITE", "ControlNet", "Changen", "Changen2", "DreamBooth", "ELITE"}


def test_profiles_have_every_table_that_their_recipe_supports():
    assert load_profile("demo", PARAMS).tables.keys() == TABLE_SPECS.keys()
    # The paper recipe trains no pseudo-labeler, which the tables about the pool need.
    assert load_profile("paper", PARAMS).tables.keys() == TABLE_SPECS.keys() - {"ablation", "pools"}


def test_smdnet_tables_share_the_default_variant():
    profile = load_profile("demo", PARAMS)
    runs = list_runs(profile, [f"smdnet-{number}" for number in range(3, 7)])
    assert len(runs) == 3 + 4 + 4 + 3 - 3
    assert len({run.get_settings(profile).detector.smdnet for run in runs}) == len(runs)


def test_table_can_override_the_methods_of_its_datasets(tmp_path):
    boxes = {"datasets": ["boxes"]}
    tables = {"methods": boxes | {"methods": ["composed", "copy-paste"]}, "few-labels": boxes, "changebridge-1": boxes}
    assert [run.name for run in list_runs(create_profile(tmp_path, tables=tables))] == [
        "boxes_real_tiny_seed0",
        *(f"boxes_augmentation_{method}_r1_tiny_seed0" for method in ("composed", "copy-paste", "External")),
        *(f"boxes_quality_{method}_seed0" for method in ("copy-paste", "External")),
    ]


def test_ablation_has_a_row_for_each_stage(tmp_path):
    rows = list_rows(create_profile(tmp_path, tables={"ablation": {"datasets": ["boxes-2"]}}), "ablation")
    assert [row.label for row in rows] == ["tiny", "tiny + pseudo-label", "tiny + composed", "tiny + bridge"]
    assert {row.run.baseline for row in rows} == {rows[0].run}


def test_table_accepts_a_custom_detector(tmp_path):
    tables = {"smdnet-2": {"datasets": ["boxes"], "detectors": ["my_package.models:Net"]}}
    profile = create_profile(tmp_path, tables=tables)
    (run,) = list_runs(profile)
    assert run.name == "boxes_real_my_package.models-Net_seed0"
    assert run.get_settings(profile).detector.name == "my_package.models:Net"


def test_released_records_are_kept_unless_new_runs_would_join_them(tmp_path):
    results_directory = shutil.copytree(RELEASED_SAMPLE / "results/sample", tmp_path / "sample")
    profile = load_profile("sample", RELEASED_SAMPLE / "params.yaml")
    listing = format_dry_run(profile, results_directory)
    assert listing.endswith("9 runs: 9 cached")
    assert "other settings" not in listing

    changed_profile = profile.model_copy(update={"fine_tuning": 0.5})
    assert format_dry_run(changed_profile, results_directory).endswith("7 cached, 2 unusable")
    (results_directory / "records/LEVIR-2_real_siamese_seed0.json").unlink()
    assert format_dry_run(profile, results_directory).endswith("8 unusable")


def test_sample_ablation_is_selected_with_its_bound():
    profile = load_profile("sample", PARAMS)
    runs = list_runs(profile, ["ablation"], RunFilter(seeds=[0]))
    methods = ("pseudo-label", "composed", "bridge")
    assert [run.name for run in runs] == [
        "LEVIR-few_real_siamese_seed0",
        *(f"LEVIR-few_augmentation_{method}_r14_siamese_seed0" for method in methods),
        "LEVIR-all_real_siamese_seed0",
    ]
    assert {run.get_settings(profile).detector for run in runs} == {DetectorSettings(validations=0)}
    baselines = list_runs(profile, ["few-labels"], RunFilter(methods=["real"], seeds=[2]))
    assert [run.name for run in baselines] == ["LEVIR-few_real_siamese_seed2", "EGY-few_real_siamese_seed2"]


def test_datasets_share_generators_if_only_synthesis_differs():
    profile = load_profile("sample", PARAMS)
    assert profile.get_generator_dataset("LEVIR-generated") == "LEVIR-few"
    assert profile.get_generator_dataset("EGY-few") == "EGY-few"
    assert load_profile("demo", PARAMS).get_generator_dataset("elsewhere") == "elsewhere"


@pytest.mark.parametrize(
    ("overrides", "arguments", "expected_message"),
    [
        ({}, "other", "has no profile 'other'; choose from test"),
        ({}, "test --table 7", "has no table '7'"),
        ({}, "test --dataset other", "no selected run has the dataset 'other'; choose from boxes, boxes-2"),
        ({}, "test --method real --seed 1", "no selected run has the seed 1; choose from 0"),
        ({}, "test --in-process --workers 2", "--in-process excludes --workers"),
        ({"seedz": 2}, "test", "profiles.test.seedz"),
        ({"settings": {"detector.stepz": 1}}, "test", "unknown setting 'detector.stepz'"),
        ({"tables": {"few-labels": {"datasets": ["absent"]}}}, "test", "the dataset absent is not declared"),
        ({"tables": {"few-label": {"datasets": ["boxes"]}}}, "test", "unknown table 'few-label'"),
        ({"datasets": {"../up": {"source": "x"}}}, "test", "profiles.test.datasets.../up"),
        ({"folders": {"bridge": {"pairs": {}}}}, "test", "cannot be named bridge"),
    ],
)
def test_profile_error_is_one_line(tmp_path, monkeypatch, capsys, overrides, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    Path("params.yaml").write_text(yaml.safe_dump({"profiles": {"test": create_profile_values(tmp_path) | overrides}}))
    assert main(["experiment", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert [path.name for path in tmp_path.iterdir()] == ["params.yaml"]
