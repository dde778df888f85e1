"""The report stage: a verdict and its evidence, as one self-contained HTML page."""

from importlib.metadata import version
from pathlib import Path

import jinja2

from cd_eval.compare import validate_verdict_inputs
from cd_eval.reporting import galleries
from cd_eval.reporting.charts import Point, render_gain_chart
from cd_eval.verdict import SPLIT_NAMES, Outcome, Verdict, format_detect_command, format_detector_name, read_verdict
from changebridge.data.leakage.checks import check_synthetic_leakage
from changebridge.data.sources.specs import format_attribution
from changebridge.data.store import MANIFEST_FILENAME, Store
from changebridge.data.summary import inspect
from changebridge.data.visualization import sample_example_pairs
from changebridge.errors import InputError
from changebridge.utils.filesystem import hash_file
from changebridge.utils.outputs import (
    is_modified,
    validate_output_file,
    validate_output_path,
    write_output_bytes,
    write_output_json,
)

GENERATOR_TAG = b'<meta name="generator" content="changebridge">'
HTML_HEAD_SIZE = 1000
SYNTHETIC_GALLERY_SIZE = 12
REAL_GALLERY_SIZE = 4
REJECTED_GALLERY_SIZE = 6
ERROR_GALLERY_SIZE = 6


def validate_report_path(path: Path) -> None:
    """Raise `InputError` unless `path` is absent, or is a report that is not known to have been edited.

    A report without a recorded checksum, from release 0.4.0 or another machine, is backed up when it is replaced.
    """
    validate_output_path(path)
    if path.is_file() and not is_modified(path):
        with path.open("rb") as file:
            if GENERATOR_TAG in file.read(HTML_HEAD_SIZE):
                return
        raise InputError(f"{path}: exists and is not a changebridge report; move it or choose another output path")
    validate_output_file(path, replace=True)


def _render_verdict_chart(verdict: Verdict) -> str | None:
    series: dict[str, list[Point]] = {}
    for split, scores_by_ratio in verdict.scores_by_split.items():
        name = f"{SPLIT_NAMES[split].capitalize()}, {verdict.format_interval_level(split)} interval"
        for ratio, scores in scores_by_ratio.items():
            if gain := scores.gain:
                series.setdefault(name, []).append(Point(ratio, gain.mean, gain.low, gain.high))
    return render_gain_chart(series) if series else None


def _build_error_gallery(verdict: Verdict, comparison: Path, real_store: Store) -> list[galleries.ErrorFigure]:
    if not verdict.val:
        return []
    detectors = {
        "Real only": comparison / format_detector_name(0, verdict.seeds[0]),
        f"R = {verdict.best_ratio}": comparison / format_detector_name(verdict.best_ratio, verdict.seeds[0]),
    }
    return galleries.build_error_gallery(real_store, detectors, ERROR_GALLERY_SIZE)


def _render_page(
    verdict: Verdict, comparison: Path, real_store: Store, synthetic_store: Store, model: str | Path | None
) -> str:
    detect_command = None
    if verdict.detector and verdict.outcome is not Outcome.NOT_LEARNED:
        detect_command = format_detect_command(model or comparison / verdict.detector)
    training_pairs = real_store.get_split("train")
    real_pairs = training_pairs.filter_changed() or training_pairs
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cd_eval.reporting", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html.jinja").render(
        verdict=verdict,
        split_names=SPLIT_NAMES,
        detect_command=detect_command,
        gain_chart=_render_verdict_chart(verdict),
        real_summary=inspect(real_store.directory),
        synthetic_summary=inspect(synthetic_store.directory),
        manifest=synthetic_store.manifest,
        synthetic_gallery=galleries.build_pair_gallery(
            sample_example_pairs(synthetic_store, SYNTHETIC_GALLERY_SIZE), set(training_pairs.rows["key"])
        ),
        real_gallery=galleries.build_pair_gallery(real_pairs.select_evenly(REAL_GALLERY_SIZE)),
        rejected_gallery=galleries.build_rejected_gallery(synthetic_store, REJECTED_GALLERY_SIZE),
        error_gallery=_build_error_gallery(verdict, comparison, real_store),
        label_legend=galleries.LABEL_LEGEND,
        error_legend=galleries.ERROR_LEGEND,
        attribution=format_attribution(real_store.manifest.dataset),
        version=version("changebridge"),
        manifest_checksums={
            "real": hash_file(real_store.directory / MANIFEST_FILENAME),
            "synthetic": hash_file(synthetic_store.directory / MANIFEST_FILENAME),
        },
    )


def report(
    real: str | Path,
    synthetic: str | Path,
    comparison: str | Path,
    out: str | Path,
    scores: str | Path | None = None,
    *,
    model: str | Path | None = None,
) -> Path:
    """Write the verdict, the next steps and the galleries as one HTML page.

    Args:
        real: The real store that was compared.
        synthetic: The synthetic store that was compared.
        comparison: The output directory of `compare`.
        out: The page's path. Only an unedited report is replaced.
        scores: A new JSON file for the scores alone, which DVC can read as metrics.
        model: The `--model` of the `detect` command that the page shows. By default, the selected detector's directory.

    Returns:
        `out`.

    Raises:
        InputError: If the verdict is of other pairs, or writing would replace another file.
    """
    comparison, page_path = Path(comparison), Path(out)
    scores_path = Path(scores) if scores else None
    validate_report_path(page_path)
    if scores_path:
        validate_output_file(scores_path)
        if scores_path.resolve() == page_path.resolve():
            raise InputError(f"{scores_path}: is both --out and --scores; expected two paths")
    verdict, real_store, synthetic_store = read_verdict(comparison), Store(real), Store(synthetic)
    validate_verdict_inputs(comparison, real_store, synthetic_store)
    check_synthetic_leakage(synthetic_store, real_store)
    write_output_bytes(page_path, _render_page(verdict, comparison, real_store, synthetic_store, model), backup=True)
    if scores_path:
        write_output_json(scores_path, verdict.model_dump(mode="json", include={"ratio", "val", "test", "quality"}))
    return page_path
