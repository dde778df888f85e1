from pathlib import Path

import pytest

from cd_eval.experiments.aggregation import aggregate_row, aggregate_table
from cd_eval.experiments.formatting import build_sections
from cd_eval.experiments.latex import format_latex
from cd_eval.experiments.manifest import ManifestRow
from cd_eval.experiments.published import add_published_columns, get_published_label
from cd_eval.experiments.records import RunRecord, SyntheticDataInfo
from cd_eval.experiments.table_specs import TABLE_SPECS
from cd_eval.metrics.confusion import ConfusionMatrix

RELEASED_RECORD = (
    Path(__file__)
    .parents[1]
    .joinpath("released/format-1/results/boxes/records/boxes_augmentation_copy-paste_r1_tiny_seed0.json")
)
ROW = ManifestRow(section="WHU-CD", label="bit + bridge", run_names=["run0", "run1"], baseline_names=["base0", "base1"])


def create_record(*f1_by_block, pretrained=True):
    """Create a record with blocks of equal weight, so that its test F1 is the mean of `f1_by_block`."""
    record = RunRecord.read(RELEASED_RECORD)
    counts = {str(index): ConfusionMatrix(f1, 100 - f1, 100 - f1, 0) for index, f1 in enumerate(f1_by_block)}
    detector = record.detector.model_copy(update={"pretrained": pretrained})
    return record.model_copy(update={"counts": {"val": counts, "test": counts}, "detector": detector})


def format_row(table_name="changebridge-3", **records):
    return build_sections(TABLE_SPECS[table_name], [aggregate_row(ROW, records)])[0].frame.iloc[0].to_dict()


def test_row_shows_mean_deviation_and_paired_interval():
    # The seeds gain 10 and 12 on every block, so the interval is 11 ± t(1) x 1.
    actual = format_row(
        run0=create_record(60, 80), run1=create_record(66, 86), base0=create_record(50, 70), base1=create_record(54, 74)
    )
    assert (actual["Seeds"], actual["F1"], actual["Gain in F1"]) == ("2", "73.0 ± 4.2", "+11.0 (-1.7 to +23.7)")


def test_single_seed_interval_is_marked_and_uses_the_same_seed_as_baseline():
    # The blocks gain 10, 12 and 14, so the interval is 12 ± t(2) x 2 / sqrt(3).
    actual = format_row(run1=create_record(60, 62, 64), base0=create_record(0, 0, 0), base1=create_record(50, 50, 50))
    assert (actual["Seeds"], actual["F1"], actual["Gain in F1"]) == ("1", "62.0", "+12.0 (+7.0 to +17.0)†")
    assert format_row(run1=create_record(60, 62), base0=create_record(0, 0))["Gain in F1"] == "no baseline"


def test_runs_with_and_without_pretraining_are_not_compared():
    actual = format_row(run0=create_record(60, 60), base0=create_record(9, 9, pretrained=False))
    assert actual == {"Row": "bit + bridge (only some runs were pretrained)"}


@pytest.mark.parametrize(("pool_pair_count", "expected"), [(6, "75%"), (0, "0%"), (None, None)])
def test_row_shows_the_fraction_of_pairs_on_pool_tiles(pool_pair_count, expected):
    synthetic = SyntheticDataInfo(pairs=8, fingerprint="", pool_pair_count=pool_pair_count, generator_hash=None)
    record = create_record(60, 60).model_copy(update={"synthetic": synthetic})
    assert format_row("methods", run0=record).get("On pool tiles") == expected


def test_gap_closed_is_relative_to_a_bound_with_the_same_blocks():
    bound = ManifestRow(section="WHU-CD", label="all", run_names=["all0"], baseline_names=["base0"], is_bound=True)
    f1_by_run = {"base0": 58, "base1": 62, "run0": 74, "run1": 76, "all0": 80}
    records = {name: create_record(f1, f1) for name, f1 in f1_by_run.items()}
    row, bound_row = aggregate_table([ROW, bound], records)
    assert (row["val_gap_closed"], row["gap_closed"], bound_row["val_gain"]) == pytest.approx((0.75, 0.75, 22))
    assert "gap_closed" not in aggregate_table([ROW, bound], records | {"all0": create_record(61, 61)})[0]
    row, bound_row = aggregate_table([ROW, bound], records | {"all0": create_record(80, 80, 80)})
    assert "gap_closed" not in row
    assert "gain" not in bound_row


def test_latex_has_proper_names_and_aligns_decimal_points():
    records = {"run0": create_record(60, 62), "base0": create_record(70, 72)}
    rows = [aggregate_row(ROW, records) | {"row": label} for label in (ROW.label, "bit: opencd-stanet, R_1")]
    actual = format_latex("Title", build_sections(TABLE_SPECS["changebridge-4"], rows), [])
    assert r"\begin{tabular}{l r@{}l r@{}l r@{}l r@{}l r@{}l}" in actual
    assert "\nBIT + ChangeBridge & " in actual
    assert "\nbit: STANet (Open-CD), R\\_1 & " in actual
    assert r"{61} & {.0} & {$-$10} & {.0 ($-$10.0 to $-$10.0)$^\dagger$} \\" in actual


def test_published_values_join_only_a_dataset_of_the_same_name():
    rows = [{"dataset": dataset, "row": "bit", "f1": 1} for dataset in ("WHU-sample", "WHU-CD")]
    expected = [rows[0], rows[1] | {"published_f1": 83.98, "published_iou": 72.39}]
    assert add_published_columns("changebridge-3", rows) == expected


def test_published_label_is_the_detector_family():
    assert get_published_label("opencd-changeformer-b1 + Changen2") == "changeformer + Changen2"
