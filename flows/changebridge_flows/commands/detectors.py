"""The commands that train, run and compare detectors."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from changebridge_flows.commands.launching import run_stage
from changebridge_flows.commands.options import (
    DEFAULT,
    DEFAULT_DEVICE_OPTIONS,
    AnyStore,
    Configuration,
    Detector,
    DeviceOptions,
    Devices,
    Json,
    Out,
    Ratios,
    Real,
    ReplaceStale,
    Scheduler,
    Steps,
    Synthetic,
    Workers,
    print_metrics,
)

Model = Annotated[Path, Parameter(help="A detector from `train-detector`, or a run from `augment`.")]
TrustedDetector = Annotated[
    str | None, Parameter(help="The module:Class of a custom detector in someone else's model, to allow its import.")
]


def _import_detector(name: str | None) -> None:
    """Import the custom detector that the user named, which allows saved models to refer to it."""
    from cd_eval.detectors import get_detector_spec

    if name:
        get_detector_spec(name)


def train_detector(
    store: AnyStore,
    /,
    *,
    out: Out,
    synthetic: Annotated[Path | None, Parameter(help="A synthetic store to mix in.")] = None,
    ratio: Annotated[int | None, Parameter(help="Synthetic pairs per real pair. All of them by default.")] = None,
    detector: Detector = None,
    steps: Steps = None,
    start: Annotated[Path | None, Parameter(name="--from", help="A detector to take the initial weights from.")] = None,
    devices: Devices = 1,
    replace_stale: ReplaceStale = False,
    config: Configuration = DEFAULT,
) -> None:
    """Train a change detector on real pairs, synthetic pairs or both."""
    from cd_eval.train import read_architecture_settings, train_detector
    from changebridge.ranks import on_devices
    from changebridge_flows.curves import log_curves

    _import_detector(detector)
    architecture = read_architecture_settings(start) if start else None
    settings = config.resolve({"detector.name": detector, "detector.steps": steps}, architecture)
    stage = partial(
        train_detector,
        store,
        out,
        settings,
        synthetic=synthetic,
        ratio=ratio,
        start=start,
        log_curves=log_curves,
        replace_stale=replace_stale,
    )
    on_devices(stage, devices)


def evaluate(
    store: AnyStore,
    /,
    *,
    model: Model,
    split: Annotated[str, Parameter(help="val, test or train.")] = "val",
    detector: TrustedDetector = None,
    as_json: Json = False,
    device_options: DeviceOptions = DEFAULT_DEVICE_OPTIONS,
) -> None:
    """Score a detector on one split: percent, for the change class."""
    from cd_eval.evaluate import evaluate

    device_options.apply()
    _import_detector(detector)
    metrics = evaluate(store, model, split)
    # Standard output contains only the metrics, for programs that parse it.
    print(f"split: {split}", file=sys.stderr)
    print_metrics(metrics, as_json)


def detect(
    pre: Annotated[Path, Parameter(help="The earlier image, or a directory of them.")],
    post: Annotated[Path, Parameter(help="The later image, or a directory of them.")],
    /,
    *,
    model: Model,
    out: Annotated[
        Path,
        Parameter(
            help="A new mask (.tif, .png) or polygon file (.gpkg, .geojson, .shp); for directories, a directory."
        ),
    ],
    overlay: Annotated[Path | None, Parameter(help="Also draw the change on the post image (.tif, .png).")] = None,
    probability: Annotated[Path | None, Parameter(help="Also write the probability of change (.tif).")] = None,
    threshold: Annotated[float, Parameter(help="The probability above which a pixel has changed.")] = 0.5,
    detector: TrustedDetector = None,
    replace_stale: ReplaceStale = False,
    config: Configuration = DEFAULT,
) -> None:
    """Find the change between two images of any size, or two directories of them."""
    from cd_eval.detect import detect

    _import_detector(detector)
    output_path = detect(
        pre,
        post,
        model,
        out,
        config.resolve(),
        overlay=overlay,
        probability=probability,
        threshold=threshold,
        replace_stale=replace_stale,
    )
    print(output_path)


def score(
    predictions: Annotated[Path, Parameter(help="A mask or a polygon file, or a directory of masks.")],
    labels: Annotated[Path, Parameter(help="The ground truth: a file, or a directory with the same file names.")],
    /,
    *,
    grid: Annotated[
        Path | None, Parameter(help="An image whose pixels to count. Needed for two polygon files.")
    ] = None,
    labeled_area: Annotated[Path | None, Parameter(help="Polygons of the area to score. All of it by default.")] = None,
    as_json: Json = False,
    config: Configuration = DEFAULT,
) -> None:
    """Score masks or polygons against labels: percent, for the change class."""
    from cd_eval.score import score

    print_metrics(score(predictions, labels, config.resolve(), grid=grid, labeled_area=labeled_area), as_json)


def compare(
    real: Real,
    synthetic: Synthetic,
    /,
    *,
    out: Out,
    ratio: Ratios = None,
    detector: Detector = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    replace_stale: ReplaceStale = False,
    config: Configuration = DEFAULT,
) -> None:
    """Train detectors at each ratio, choose one on validation, and score it on test."""
    from cd_eval.compare import compare
    from cd_eval.verdict import Outcome, format_detect_command, read_verdict
    from changebridge_flows.curves import log_curves

    settings = config.resolve({"ratios": ratio, "detector.name": detector})
    stage = partial(compare, real, synthetic, out, settings, log_curves=log_curves, replace_stale=replace_stale)
    run_stage(stage, workers, scheduler, settings.detector)
    verdict = read_verdict(out)
    print(verdict.format_summary(), *verdict.list_recommendations(), sep="\n")
    if verdict.detector and verdict.outcome is not Outcome.NOT_LEARNED:
        print(format_detect_command(out / verdict.detector))


def report(
    real: Real,
    synthetic: Synthetic,
    comparison: Annotated[Path, Parameter(help="A directory from `compare`.")],
    /,
    *,
    out: Annotated[Path, Parameter(help="The HTML file.")],
    scores: Annotated[Path | None, Parameter(help="Also write the scores to this new JSON file.")] = None,
    detector: TrustedDetector = None,
) -> None:
    """Write the verdict and a gallery as one page."""
    from cd_eval.report import report

    _import_detector(detector)
    print(report(real, synthetic, comparison, out, scores))


COMMANDS = (train_detector, evaluate, detect, score, compare, report)
