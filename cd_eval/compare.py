"""The compare stage: trains detectors without and with synthetic pairs, and writes the verdict."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from cd_eval.detector_config import DetectorConfig, read_detector_config
from cd_eval.detectors import build_detector, get_detector_spec
from cd_eval.evaluate import evaluate_cached
from cd_eval.metrics.confusion import ConfusionMatrix
from cd_eval.metrics.features import FeatureExtractor
from cd_eval.metrics.statistics import (
    BlockConfusions,
    GainEstimate,
    compute_selection_level,
    estimate_paired_gain,
    select_ratio,
)
from cd_eval.quality import measure_image_quality
from cd_eval.train import CurveLogger, resolve_detector_settings, train_detector
from cd_eval.verdict import VERDICT_FILENAME, ComparedPairs, RatioScores, Verdict, format_detector_name, read_verdict
from changebridge.data.leakage.checks import check_synthetic_leakage
from changebridge.data.store import HELD_OUT_SPLITS, Store
from changebridge.errors import InputError
from changebridge.settings import Settings
from changebridge.utils.devices import CPU
from changebridge.utils.executors import Executor, map_sequentially
from changebridge.utils.filesystem import NewerFormatError
from changebridge.utils.output_directory import (
    lock_output_directory,
    remove_output_directory,
    validate_output_directory,
)
from changebridge.utils.outputs import remove_output, write_output_json
from changebridge.utils.serialization import is_complete

DETECTOR_NAME_PATTERN = re.compile(r"r\d+-seed\d+")

logger = logging.getLogger(__name__)


class _Arm(NamedTuple):
    """One detector of a comparison."""

    ratio: int
    seed: int

    @property
    def name(self) -> str:
        return format_detector_name(self.ratio, self.seed)


@dataclass(frozen=True)
class _Comparison:
    """The arguments that all arms share. It is sent to workers, so its paths are absolute."""

    real_directory: Path
    synthetic_directory: Path
    output_directory: Path
    settings: Settings
    ratios: tuple[int, ...]
    log_curves: CurveLogger
    replace_stale: bool
    device_name: str | None

    @property
    def seeds(self) -> range:
        return range(self.settings.seed, self.settings.seed + self.settings.verdict.seeds)

    def list_arms(self, ratios: Iterable[int]) -> list[_Arm]:
        """List the arms of the baseline and of `ratios`, ordered by ratio and then by seed."""
        return [_Arm(ratio, seed) for ratio, seed in product(sorted({0, *ratios}), self.seeds)]

    def read_config(self, arm: _Arm) -> DetectorConfig:
        """Read the config of the arm's detector, which must be complete."""
        return read_detector_config(self.output_directory / arm.name)

    def is_still_improving(self, ratio: int) -> bool:
        """Return whether the validation F1 of most detectors at `ratio` was still rising when training ended."""
        improving_seeds = [seed for seed in self.seeds if self.read_config(_Arm(ratio, seed)).is_still_improving]
        return 2 * len(improving_seeds) > len(self.seeds)

    def score_arm(self, arm: _Arm, split: str) -> BlockConfusions:
        """Score the arm's detector on `split`. The validation job, which runs first, also trains it."""
        # A worker may load a user's detector class only after the settings have named it.
        get_detector_spec(self.settings.detector.name)
        detector_directory = self.output_directory / arm.name
        if split == "val":
            train_detector(
                self.real_directory,
                detector_directory,
                self.settings.with_overrides({"seed": arm.seed}),
                synthetic=self.synthetic_directory,
                ratio=arm.ratio,
                log_curves=self.log_curves,
                replace_stale=self.replace_stale,
                device=self.device_name,
            )
        return evaluate_cached(detector_directory, Store(self.real_directory).get_split(split), self.device_name)

    def score_arms(self, ratios: Iterable[int], split: str, executor: Executor) -> dict[int, list[BlockConfusions]]:
        """Return, for the baseline and each of `ratios`, one run for each seed."""
        arms = self.list_arms(ratios)
        runs_by_ratio = defaultdict(list)
        pretrained_flags = set()
        for arm, run in zip(arms, executor(partial(self.score_arm, split=split), arms, "detectors"), strict=True):
            pretrained_flags.add(self.read_config(arm).pretrained)
            if len(pretrained_flags) > 1:
                raise InputError(
                    f"{self.output_directory}: pretrained weights were available for only some detectors; "
                    "run again with --replace-stale"
                )
            f1 = ConfusionMatrix.from_sum(run.values()).f1
            logger.info(f"R = {arm.ratio}, seed {arm.seed}: {split} F1 {f1:.1f}")
            runs_by_ratio[arm.ratio].append(run)
        return runs_by_ratio


def validate_comparison_inputs(real: str | Path, settings: Settings) -> None:
    """Raise `InputError` if `compare` cannot run on the store `real`. Call it before training a generator."""
    real_store = Store(real)
    if "mask" not in real_store.label_types:
        FeatureExtractor(settings.quality, CPU)
        return
    if not real_store.has_split("val") or not len(real_store.get_split("val").filter_changed()):
        raise InputError(f"{real}: has no validation pair with change to select a ratio on; add labeled scenes")
    build_detector(settings.detector)


def _resolve_ratios(settings: Settings, real_store: Store, synthetic_store: Store) -> tuple[int, ...]:
    """Return the nonzero ratios to compare, and raise `InputError` if there are too few pairs for the largest."""
    real_count, synthetic_count = len(real_store.get_split("train")), len(synthetic_store.get_split("train"))
    ratios = settings.resolve_ratios(synthetic_count // real_count)
    expected_count = max(ratios) * real_count
    if synthetic_count < expected_count:
        raise InputError(
            f"{synthetic_store.directory}: has {synthetic_count} pairs, but ratio {max(ratios)} needs {expected_count}"
        )
    return ratios


def _hash_compared_pairs(real_store: Store, synthetic_store: Store, max_synthetic_count: int) -> ComparedPairs:
    splits = filter(real_store.has_split, ("train", *HELD_OUT_SPLITS))
    synthetic_pairs = synthetic_store.get_split("train").select_first(max_synthetic_count)
    return ComparedPairs(
        real={split: real_store.get_split(split).fingerprint for split in splits},
        synthetic=synthetic_pairs.fingerprint,
        synthetic_count=len(synthetic_pairs),
    )


def _list_detector_directories(comparison: Path) -> list[Path]:
    return sorted(path for path in comparison.iterdir() if DETECTOR_NAME_PATTERN.fullmatch(path.name) and path.is_dir())


def _find_changed_stores(
    detector_directories: Iterable[Path], real_store: Store, synthetic_store: Store
) -> list[Store]:
    """List the stores whose training pairs are not the ones that the complete detectors were trained on."""
    changed_stores = []
    for directory in filter(is_complete, detector_directories):
        config = read_detector_config(directory)
        for store, pair_count, fingerprint in (
            (real_store, config.pairs.real, config.inputs.real),
            (synthetic_store, config.pairs.synthetic, config.inputs.synthetic),
        ):
            if pair_count and store.get_split("train").select_first(pair_count).fingerprint != fingerprint:
                changed_stores.append(store)
    return changed_stores


def validate_verdict_inputs(comparison: Path, real_store: Store, synthetic_store: Store) -> None:
    """Raise `InputError` unless `comparison` has a verdict that was computed from the pairs in these stores."""
    verdict = read_verdict(comparison)
    # Release 0.4.0 recorded the inputs in the detectors only.
    directories = [comparison / name for name in verdict.detector_names]
    changed_stores = _find_changed_stores(directories, real_store, synthetic_store)
    if verdict.inputs:
        actual = _hash_compared_pairs(real_store, synthetic_store, verdict.inputs.synthetic_count)
        if actual.real != verdict.inputs.real:
            changed_stores.append(real_store)
        if actual.synthetic != verdict.inputs.synthetic:
            changed_stores.append(synthetic_store)
    if changed_stores:
        raise InputError(
            f"{comparison}: is a comparison of other pairs than those in {changed_stores[0].directory}; "
            "run compare with --replace-stale, or with another output directory"
        )


def _has_readable_verdict(comparison: Path) -> bool:
    try:
        read_verdict(comparison)
    except NewerFormatError:
        raise
    except InputError:
        return False
    return True


def _remove_unused_detectors(comparison: Path, verdict: Verdict) -> None:
    for directory in _list_detector_directories(comparison):
        if directory.name not in verdict.detector_names:
            remove_output_directory(directory)


def _validate_previous_results(comparison: Path, real_store: Store, synthetic_store: Store) -> None:
    """Raise `InputError` if the verdict or any detector in `comparison` was made from other pairs."""
    if _has_readable_verdict(comparison):
        validate_verdict_inputs(comparison, real_store, synthetic_store)
    for directory in _list_detector_directories(comparison):
        if changed_stores := _find_changed_stores([directory], real_store, synthetic_store):
            raise InputError(
                f"{directory}: was trained on other pairs than those in {changed_stores[0].directory}; "
                "choose another output directory, or pass --replace-stale"
            )


def _summarize_runs(runs: Sequence[BlockConfusions], gain: GainEstimate | None) -> RatioScores:
    metrics_by_seed = [ConfusionMatrix.from_sum(run.values()).compute_metrics() for run in runs]
    means = {name: fmean(metrics[name] for metrics in metrics_by_seed) for name in metrics_by_seed[0]}
    return RatioScores(**means, f1_by_seed=[metrics["f1"] for metrics in metrics_by_seed], gain=gain)


def _compute_constant_f1(run: BlockConfusions) -> float:
    """Compute the F1 of predicting change at every pixel that `run` was scored on."""
    total = ConfusionMatrix.from_sum(run.values())
    return ConfusionMatrix(tp=total.tp + total.fn, fp=total.fp + total.tn).f1


def _compare_detectors(
    comparison: _Comparison, real_store: Store, synthetic_store: Store, executor: Executor
) -> Verdict:
    settings, seeds = comparison.settings, comparison.seeds
    confidence = settings.verdict.confidence
    validation_runs = comparison.score_arms(comparison.ratios, "val", executor)
    selected_ratio, gains = select_ratio(validation_runs, confidence)
    validation_scores = {ratio: _summarize_runs(runs, gains.get(ratio)) for ratio, runs in validation_runs.items()}
    block_counts = {"val": len(validation_runs[0][0])}
    interval_levels = {"val": compute_selection_level(confidence, len(gains))}

    test_scores = {}
    if settings.verdict.test and real_store.has_split("test"):
        test_runs = comparison.score_arms([selected_ratio], "test", executor)
        for ratio, runs in test_runs.items():
            test_scores[ratio] = _summarize_runs(
                runs, estimate_paired_gain(runs, test_runs[0], confidence) if ratio else None
            )
        block_counts["test"] = len(test_runs[0][0])
        interval_levels["test"] = confidence

    f1_by_seed = validation_scores[selected_ratio].f1_by_seed
    best_arm = _Arm(selected_ratio, seeds[f1_by_seed.index(max(f1_by_seed))])
    synthetic_count = max(comparison.ratios) * len(real_store.get_split("train"))
    return Verdict(
        ratio=selected_ratio,
        detector=best_arm.name,
        seeds=list(seeds),
        pretrained=comparison.read_config(best_arm).pretrained,
        scenes=block_counts,
        interval_levels=interval_levels,
        constant_f1=_compute_constant_f1(validation_runs[0][0]),
        still_improving=list(filter(comparison.is_still_improving, validation_runs)),
        val=validation_scores,
        test=test_scores,
        inputs=_hash_compared_pairs(real_store, synthetic_store, synthetic_count),
        settings=settings.model_dump(mode="json", include={"detector", "verdict"}),
    )


def _compare_images(real_store: Store, synthetic_store: Store, settings: Settings, device_name: str | None) -> Verdict:
    return Verdict(
        quality=measure_image_quality(synthetic_store, real_store, settings, device_name=device_name),
        inputs=_hash_compared_pairs(real_store, synthetic_store, settings.quality.samples),
        settings=settings.model_dump(mode="json", include={"quality"}),
    )


def compare(
    real: str | Path,
    synthetic: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    log_curves: CurveLogger = lambda *_: None,
    spread: Executor | None = None,
    replace_stale: bool = False,
    device: str | None = None,
) -> Path:
    """Train detectors at each ratio and seed, select a ratio on validation, and score it on test.

    Pairs without masks cannot train a detector, so their verdict is their image quality.

    Args:
        real: The real store. It needs validation pairs with change.
        synthetic: The synthetic store, with enough pairs for the largest ratio.
        out: The output directory, for `verdict.json` and one subdirectory for each detector. A rerun with more ratios
            or seeds reuses the detectors in it.
        settings: Its `ratios`, `seed`, `detector`, `verdict` and `quality` entries are used.
        log_curves: Receives each detector's directory and training curves.
        spread: The executor for the detectors. By default, they are trained sequentially in this process.
        replace_stale: Replace results of other pairs or settings, and remove the detectors of other ratios or seeds.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        `out`.
    """
    settings = settings or Settings()
    real_store, synthetic_store, output_directory = Store(real), Store(synthetic), Path(out)
    validate_output_directory(output_directory, "comparison", inputs=[real, synthetic])
    validate_comparison_inputs(real, settings)
    check_synthetic_leakage(synthetic_store, real_store)
    comparison = None
    if "mask" in synthetic_store.label_types:
        first_baseline = output_directory / format_detector_name(0, settings.seed)
        comparison = _Comparison(
            real_store.directory.absolute(),
            synthetic_store.directory.absolute(),
            output_directory.absolute(),
            resolve_detector_settings(settings, real_store, first_baseline),
            _resolve_ratios(settings, real_store, synthetic_store),
            log_curves,
            replace_stale,
            device,
        )
    # The cache key is empty because each detector has its own.
    with lock_output_directory(output_directory, "comparison", {}):
        if replace_stale:
            # An interrupted run must not leave the old verdict beside replaced detectors.
            remove_output(output_directory / VERDICT_FILENAME)
        else:
            _validate_previous_results(output_directory, real_store, synthetic_store)
        if comparison:
            verdict = _compare_detectors(comparison, real_store, synthetic_store, spread or map_sequentially)
        else:
            verdict = _compare_images(real_store, synthetic_store, settings, device)
        if replace_stale:
            _remove_unused_detectors(output_directory, verdict)
        write_output_json(output_directory / VERDICT_FILENAME, verdict)
    return output_directory
