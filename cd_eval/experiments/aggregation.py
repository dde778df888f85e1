"""Aggregates the records of one table row. Every detection score is computed from the stored confusion counts."""

from collections.abc import Mapping
from statistics import mean, stdev

from cd_eval.experiments.manifest import ManifestRow
from cd_eval.experiments.records import DetectorInfo, RunRecord
from cd_eval.experiments.rows import REAL_DATA_LABEL, RowMetrics
from cd_eval.metrics.confusion import ConfusionMatrix
from cd_eval.metrics.quality_scores import ImageQuality
from cd_eval.metrics.statistics import estimate_paired_gain
from cd_eval.verdict import MIN_USEFUL_GAIN

STATUS_RUN = "run"
STATUS_NOT_RUN = "not run"
STATUS_MIXED_PRETRAINING = "only some runs were pretrained"
INTERVAL_LEVEL = 0.95


def _aggregate_scores(records: list[RunRecord], split: str) -> RowMetrics:
    """Return each score's mean over seeds and, with several seeds, its standard deviation as `<name>_sd`."""
    scores_by_seed = [ConfusionMatrix.from_sum(record.counts[split].values()).compute_metrics() for record in records]
    values_by_name = {name: [scores[name] for scores in scores_by_seed] for name in scores_by_seed[0]}
    metrics = {name: mean(values) for name, values in values_by_name.items()}
    if len(records) > 1:
        metrics |= {f"{name}_sd": stdev(values) for name, values in values_by_name.items()}
    return metrics


def _estimate_gain(record_pairs: list[tuple[RunRecord, RunRecord]], split: str) -> RowMetrics:
    # A bound is another dataset, and is comparable only if it holds out the same blocks.
    if not record_pairs or any(
        record.counts[split].keys() != baseline.counts.get(split, {}).keys() for record, baseline in record_pairs
    ):
        return {}
    treated = [record.counts[split] for record, _ in record_pairs]
    baseline = [record.counts[split] for _, record in record_pairs]
    gain = estimate_paired_gain(treated, baseline, INTERVAL_LEVEL, min_seed_count=1)
    return {"gain": gain.mean, "gain_low": gain.low, "gain_high": gain.high, "gain_seeds": len(record_pairs)}


def _describe_training_labels(row: ManifestRow, record: RunRecord) -> str:
    if row.training_labels is not None:
        return f"According to its author: {row.training_labels}"
    if record.synthetic is None:
        return "No generator"
    pool = ", and a pool without labels" if record.synthetic.pool_pair_count else ""
    return f"{record.real.scenes} training scene(s) of {record.run.dataset}{pool}"


def _compute_pool_fraction(record: RunRecord) -> RowMetrics:
    if record.synthetic is None or record.synthetic.pool_pair_count is None:
        return {}
    return {"on_pool": record.synthetic.pool_pair_count / record.synthetic.pairs}


def _count_steps(record: RunRecord, detector: DetectorInfo) -> int:
    phases = [record.settings[name] for name in ("start", "detector") if name in record.settings]
    return detector.steps or sum(phase["steps"] for phase in phases)


def _aggregate_quality(row: ManifestRow, record: RunRecord, quality: ImageQuality) -> RowMetrics:
    source = "real" if row.label == REAL_DATA_LABEL else "synthetic"
    metrics: RowMetrics = {"samples": getattr(quality.samples, source)}
    if row.label != REAL_DATA_LABEL:
        metrics |= {"fid": quality.fid, "kid": quality.kid} | _compute_pool_fraction(record)
    return metrics | {
        "is": getattr(quality.inception_score, source),
        "alignment": getattr(quality.alignment, source),
        "measure": f"{quality.alignment.measure} by {quality.alignment.evaluator}",
        "extractor": quality.extractor,
    }


def _aggregate_detection(
    row: ManifestRow, records: Mapping[str, RunRecord], row_records: list[RunRecord]
) -> RowMetrics:
    record_pairs = [
        (records[run_name], records[baseline_name])
        for run_name, baseline_name in zip(row.run_names, row.baseline_names, strict=False)
        if run_name in records and baseline_name in records
    ]
    compared_records = row_records + [baseline for _, baseline in record_pairs]
    detectors = [record.detector for record in compared_records if record.detector]
    # Otherwise the effect of pretraining would be reported as a gain.
    if len({detector.pretrained for detector in detectors}) > 1:
        return {"status": STATUS_MIXED_PRETRAINING}
    record, detector = row_records[0], detectors[0]
    split = "test" if "test" in record.counts else "val"
    metrics = {
        "split": split,
        "scenes": record.real.scenes,
        "pairs": record.real.pairs,
        "ratio": record.run.ratio,
        "steps": _count_steps(record, detector),
        "seeds": len(row_records),
        "pretrained": "yes" if detector.pretrained else "no",
        "weights": detector.parameter_count / 1e6,
        "saw": _describe_training_labels(row, record),
        **_compute_pool_fraction(record),
        **_aggregate_scores(row_records, split),
        **_estimate_gain(record_pairs, split),
    }
    if "val" in record.counts:
        validation = _aggregate_scores(row_records, "val") | _estimate_gain(record_pairs, "val")
        metrics |= {f"val_{name}": value for name, value in validation.items() if name.startswith(("f1", "gain"))}
    return metrics


def aggregate_row(row: ManifestRow, records: Mapping[str, RunRecord]) -> RowMetrics:
    """Compute a row's metrics from those of its runs that are in `records`, which is keyed by run name."""
    metrics = {"dataset": row.section, "row": row.label, "status": STATUS_RUN}
    row_records = [records[name] for name in row.run_names if name in records]
    if not row_records:
        return metrics | {"status": STATUS_NOT_RUN}
    if quality := row_records[0].quality:
        return metrics | _aggregate_quality(row, row_records[0], quality)
    return metrics | _aggregate_detection(row, records, row_records)


def aggregate_table(rows: list[ManifestRow], records: Mapping[str, RunRecord]) -> list[RowMetrics]:
    """Aggregate each row, and add `gap_closed`: its gain as a fraction of the gap to its all-label bound.

    A gap under `MIN_USEFUL_GAIN` gives no fraction, because seed noise would dominate the denominator.
    """
    table = [(row, aggregate_row(row, records)) for row in rows]
    bounds = {row.baseline_names[0]: metrics for row, metrics in table if row.is_bound}
    for row, metrics in table:
        bound = bounds.get(row.baseline_names[0], {}) if row.baseline_names and not row.is_bound else {}
        for prefix in ("val_", ""):
            if f"{prefix}gain" in metrics and f"{prefix}gain" in bound:
                # The bound may have fewer seeds, so its gap is measured from this row's own baseline.
                baseline_f1 = metrics[f"{prefix}f1"] - metrics[f"{prefix}gain"]
                if (gap := bound[f"{prefix}f1"] - baseline_f1) >= MIN_USEFUL_GAIN:
                    metrics[f"{prefix}gap_closed"] = metrics[f"{prefix}gain"] / gap
    return [metrics for _, metrics in table]
