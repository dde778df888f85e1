"""The train-detector stage."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cd_eval.detector_config import (
    Curves,
    DetectorConfig,
    PairCounts,
    TrainingInputs,
    find_detector_directory,
    read_detector_config,
    read_detector_weights,
)
from cd_eval.detectors import Detector, build_detector, get_detector_spec
from cd_eval.detectors.custom import check_detector_is_trusted, is_class_reference
from cd_eval.detectors.opencd.backend import OpenCDDetector
from cd_eval.evaluate import compute_metrics, predict_pairs
from cd_eval.inference import load_weights
from cd_eval.sampling import MixedPairSampler
from changebridge.data.leakage.checks import check_synthetic_leakage
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.nn.losses import Labels
from changebridge.ranks import get_world_size, is_rank_zero, lock_output_directory_on_rank_zero
from changebridge.settings import Settings
from changebridge.training.loop import Batch, History, TrainingConfig, Validation, train_network
from changebridge.utils.cache_key import list_differences
from changebridge.utils.devices import normalize_images, resolve_device
from changebridge.utils.output_directory import validate_output_directory
from changebridge.utils.serialization import is_complete, write_model

CurveLogger = Callable[[Path, Curves], None]

ALGORITHM_VERSION = 2
MAX_VALIDATION_PAIRS = 1024
MAX_LOSS_POINTS = 100
# The default step count is BASE_STEP_COUNT up to BASE_PIXEL_COUNT of imagery, and follows a power law above it.
BASE_STEP_COUNT = 700
BASE_PIXEL_COUNT = 64 * 256**2
STEP_COUNT_EXPONENT = 0.41
MAX_DEFAULT_STEP_COUNT = 6000


def compute_default_step_count(pixel_count: int) -> int:
    """Return the number of training steps, a multiple of 100, for `pixel_count` pixels of imagery per date."""
    growth = max(pixel_count / BASE_PIXEL_COUNT, 1) ** STEP_COUNT_EXPONENT
    return min(round(int(BASE_STEP_COUNT * growth), -2), MAX_DEFAULT_STEP_COUNT)


def resolve_detector_settings(settings: Settings, real: Store, previous_model: Path | None = None) -> Settings:
    """Return `settings` with a concrete `detector.steps`. Synthetic pairs have no effect, so all ratios agree.

    Args:
        settings: If `detector.steps` is `None`, it is computed from the training and pool tiles of `real`.
        real: The store whose training split is used.
        previous_model: The output directory of an earlier run. If it contains a legacy detector that was trained on
            `real` with the same settings, apart from defaults that have changed since, its settings are used.
    """
    if previous_model is not None:
        with suppress(InputError):  # There is no readable detector.
            previous = read_detector_config(previous_model)
            if previous.is_legacy and previous.inputs.real == real.get_split("train").fingerprint:
                previous_values = previous.detector.model_dump(mode="json")
                if not list_differences(previous_values, settings.detector, allow_previous_defaults=True):
                    return settings.with_overrides({"detector": previous_values})
    if settings.detector.steps is not None:
        return settings
    tile_count = int(real.index["split"].isin(["train", "pool"]).sum())
    return settings.with_overrides({"detector.steps": compute_default_step_count(tile_count * real.tile_size**2)})


def read_architecture_settings(model: str | Path) -> dict[str, Any]:
    """Return the settings overrides that a detector must have in order to start from the weights of `model`."""
    directory = find_detector_directory(model)
    saved_settings = read_detector_config(directory).detector
    check_detector_is_trusted(saved_settings.name, directory)
    spec = get_detector_spec(saved_settings.name)
    architecture: dict[str, Any] = {"name": saved_settings.name}
    if spec.settings_section:
        section = getattr(saved_settings, spec.settings_section)
        architecture[spec.settings_section] = section.model_dump(include=set(spec.architecture_keys))
    return {"detector": architecture}


def _select_synthetic_pairs(
    directory: Path, real_pairs: PairSequence, ratio: int | None, crop_size: int
) -> PairSequence:
    """Validate a synthetic store against the real one, and select `ratio` pairs per real pair, or all of them."""
    synthetic, real = Store(directory), real_pairs.store
    synthetic.validate_has_masks()
    if min(synthetic.tile_size, crop_size) != min(real.tile_size, crop_size):
        raise InputError(
            f"{directory}: has {synthetic.tile_size} px tiles, expected {real.tile_size}; lower detector.crop"
        )
    if synthetic.classes and real.classes and synthetic.classes != real.classes:
        raise InputError(f"{directory}: has the classes {synthetic.classes}, but {real.directory} has {real.classes}")
    check_synthetic_leakage(synthetic, real)
    pairs = synthetic.get_split("train")
    if ratio is None:
        return pairs
    required_count = ratio * len(real_pairs)
    if len(pairs) < required_count:
        raise InputError(f"{directory}: has {len(pairs)} pairs, but ratio {ratio} needs {required_count}")
    return pairs.select_first(required_count)


def _load_initial_detector(directory: Path, settings: Settings, classes: list[str]) -> Detector:
    """Build a detector with the weights in `directory`. If the classes differ, its class head is new."""
    config = read_detector_config(directory)
    if settings.with_overrides(read_architecture_settings(directory)) != settings:
        raise InputError(
            f"{directory}: is a {config.detector.name} detector, but the settings specify another architecture"
        )
    detector = build_detector(settings.detector.model_copy(update={"pretrained": False}), len(classes))
    state_dict = read_detector_weights(directory, config)
    if config.classes != classes:
        shared_weights = {key: tensor for key, tensor in state_dict.items() if not key.startswith("semantic_head.")}
        head_weights = {key: tensor for key, tensor in detector.state_dict().items() if key not in shared_weights}
        state_dict = shared_weights | head_weights
    load_weights(detector, state_dict, directory)
    detector.pretrained = config.pretrained
    return detector


def _build_curves(histories: list[History], step_count: int) -> Curves:
    """Concatenate the histories of the training phases, averaging the loss to about `MAX_LOSS_POINTS` points."""
    curves: Curves = {"loss": [], "val_f1": []}
    window_size = math.ceil(step_count / MAX_LOSS_POINTS)
    phase_offset = 0
    for history in histories:
        for start in range(0, len(history.losses), window_size):
            losses = history.losses[start : start + window_size]
            curves["loss"].append((phase_offset + start + len(losses), float(np.mean(losses))))
        curves["val_f1"] += [(phase_offset + step, f1) for step, f1 in history.scores.items()]
        phase_offset += len(history.losses)
    return curves


def _run_training(
    detector: Detector,
    sampler: MixedPairSampler,
    validation_pairs: PairSequence | None,
    seed: int,
    output_directory: Path,
    log_curves: CurveLogger,
) -> Curves:
    """Train `detector` in place through all its phases, and return the curves."""
    settings = sampler.settings
    step_count = settings.steps
    assert step_count is not None
    if isinstance(detector, OpenCDDetector):
        losses = detector.train_externally(sampler.sources, validation_pairs, seed, output_directory)
        return _build_curves([History(losses)], step_count)
    histories: list[History] = []

    def compute_loss(batch: Batch) -> Tensor:
        labels = Labels(**{name: batch[name] for name in Labels._fields if name in batch})
        return detector.compute_loss(normalize_images(batch["pre"]), normalize_images(batch["post"]), labels)

    def report_history(history: History) -> None:
        log_curves(output_directory, _build_curves([*histories, history], step_count))

    validation = None
    if validation_pairs:
        class_count = len(validation_pairs.store.classes)
        validation = Validation(
            settings.validations,
            lambda: compute_metrics(predict_pairs(detector, validation_pairs), class_count)["f1"],
            report_history,
        )
    for phase, end_fraction in enumerate(detector.iterate_training_phases()):
        completed_steps = sum(len(history.losses) for history in histories)
        config = TrainingConfig(
            step_count=int(end_fraction * step_count) - completed_steps,
            batch_size=settings.batch,
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
            seed=seed,
            schedule=settings.schedule,
            warmup_fraction=settings.warm_up,
            learning_rate_multipliers={"encoder": settings.encoder_rate},
            phase=phase,
            is_last_phase=end_fraction == 1,
            # A user's detector may branch on values, or draw random numbers on the host.
            is_capturable=not is_class_reference(settings.name),
        )
        histories.append(train_network(detector, compute_loss, sampler, config, output_directory, validation))
    return _build_curves(histories, step_count)


def train_detector(
    store: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    synthetic: str | Path | None = None,
    ratio: int | None = None,
    start: str | Path | None = None,
    log_curves: CurveLogger = lambda *_: None,
    replace_stale: bool = False,
    device: str | None = None,
) -> Path:
    """Train a change detector. An interrupted run resumes, and a complete one is kept.

    Args:
        store: The store to train and validate on.
        out: The model directory to write.
        settings: The `detector` section and the seed are used.
        synthetic: A synthetic store to mix in.
        ratio: The number of synthetic pairs per pair of `store`. By default, all synthetic pairs are used.
        start: A detector, or an `augment` run, to take the initial weights from.
        log_curves: Called with `out` and the curves so far, after each validation and at the end.
        replace_stale: Replace a model in `out` that was trained with other settings or inputs.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        `out`.

    Raises:
        InputError: An argument is invalid, `synthetic` derives from held-out imagery, or `out` is not writable.
    """
    output_directory = Path(out)
    start_directory = find_detector_directory(start) if start else None
    if ratio is not None and ratio < 0:
        raise InputError(f"ratio is {ratio}, expected 0 or more")
    if ratio and not synthetic:
        raise InputError(f"ratio {ratio} needs a synthetic store")
    validate_output_directory(output_directory, "detector", inputs=[store, synthetic, start_directory])
    source = Store(store)
    source.validate_has_masks()
    settings = resolve_detector_settings(settings or Settings(), source, output_directory)
    detector_settings = settings.detector
    spec = get_detector_spec(detector_settings.name)
    if spec.is_external and get_world_size() > 1:
        raise InputError(f"{detector_settings.name}: trains on one device only; remove --devices")

    real_pairs = source.get_split("train")
    synthetic_pairs = validation_pairs = None
    if synthetic and ratio != 0:
        synthetic_pairs = _select_synthetic_pairs(Path(synthetic), real_pairs, ratio, detector_settings.crop)
    if detector_settings.validations and source.has_split("val"):
        validation_pairs = source.get_split("val").select_evenly(MAX_VALIDATION_PAIRS)
    classes = source.classes if spec.predicts_classes else []

    torch_device = resolve_device(device)
    torch.manual_seed(settings.seed)
    start_config = None
    if start_directory:
        start_config = read_detector_config(start_directory)
        detector = _load_initial_detector(start_directory, settings, classes)
    else:
        detector = spec.build(detector_settings, len(classes))
    inputs = TrainingInputs(
        real=real_pairs.fingerprint,
        synthetic=synthetic_pairs.fingerprint if synthetic_pairs else None,
        validation=validation_pairs.fingerprint if validation_pairs else None,
        start=start_config.files["weights.safetensors"] if start_config else None,
    )
    cache_key: dict[str, Any] = {
        "detector": detector_settings,
        "pretrained": detector.pretrained,
        "seed": settings.seed,
        "inputs": inputs,
    }
    with lock_output_directory_on_rank_zero(
        output_directory, "detector", cache_key, replace_stale, algorithm_version=ALGORITHM_VERSION
    ):
        if is_complete(output_directory):
            return output_directory
        sampler = MixedPairSampler(real_pairs, synthetic_pairs, detector_settings, with_classes=bool(classes))
        curves = _run_training(
            detector.to(torch_device), sampler, validation_pairs, settings.seed, output_directory, log_curves
        )
        if is_rank_zero():
            log_curves(output_directory, curves)
            uses_synthetic = synthetic_pairs is not None or source.manifest.kind == "synthetic"
            config = DetectorConfig(
                **cache_key,
                pairs=PairCounts(real=len(real_pairs), synthetic=len(synthetic_pairs or ())),
                saw_synthetic=uses_synthetic or bool(start_config and start_config.saw_synthetic),
                classes=classes,
                tile=source.tile_size,
                preprocessing=source.manifest.preprocessing,
                curves=curves,
            )
            write_model(output_directory, config, weights=detector.state_dict())
    return output_directory
