"""Estimates the duration of the stages, by timing a few steps of each network on blank images."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cd_eval.detectors import build_detector, get_detector_spec
from cd_eval.detectors.base import compute_class_loss
from cd_eval.detectors.custom import is_class_reference
from cd_eval.metrics import alignment
from cd_eval.train import MAX_VALIDATION_PAIRS, resolve_detector_settings
from changebridge.bridge.adversarial import AdversarialLoss
from changebridge.bridge.codecs import PixelUnshuffleCodec, load_codec
from changebridge.bridge.conditioning import (
    CONTROL_SPECS,
    get_control_palette,
    get_control_spec,
    resolve_bridge_settings,
    select_control,
    select_map_control,
)
from changebridge.bridge.model import Bridge, ConditioningSpec
from changebridge.data.manifest import MANIFEST_FILENAME
from changebridge.data.pair import DATES
from changebridge.data.store import Store
from changebridge.nn.losses import Labels
from changebridge.settings import Settings
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.generate import MAX_COVERED_POOL_SIZE
from changebridge.synthesis.generator import GENERATOR_TYPE
from changebridge.synthesis.pseudo_labeler.foundation import FoundationEncoder
from changebridge.synthesis.pseudo_labeler.model import PseudoLabelerNetwork
from changebridge.synthesis.pseudo_labeler.pool_labeler import MAX_TRAINING_PIXELS
from changebridge.training.cuda_graph import WARMUP_STEP_COUNT
from changebridge.training.loop import Batch, Objective, Trainer, TrainingConfig
from changebridge.utils.devices import get_precision, resolve_device, use_deterministic_algorithms
from changebridge.utils.executors import get_cpu_count
from changebridge.utils.output_directory import validate_output_directory
from changebridge.utils.serialization import is_complete

# A shorter training run is not timed, because that would take about as long as the run.
MIN_TIMED_STEP_COUNT = 100
MIN_TIMING_SECONDS = 0.3
# On a CPU, a batch of more pixels is timed on fewer examples, and the result is scaled.
MAX_TIMED_CPU_PIXELS = 8 * 96**2
# The cost of inference, as a fraction of a training step on as many pixels.
INFERENCE_COST_RATIO = 1 / 3
# Typical costs on one core, for 256 px tiles.
SAMPLING_SECONDS_PER_EXAMPLE = 0.002
COMPOSITION_SECONDS_PER_PAIR = 0.08
TEXT_WIDTH = 512

logger = logging.getLogger(__name__)


def _measure_call_seconds(function: Callable[[], object]) -> float:
    """Return the mean seconds of a call, after the calls that initialize kernels and capture a CUDA graph."""
    device = resolve_device()

    def call_and_wait() -> None:
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    for _ in range(WARMUP_STEP_COUNT + 1 if device.type == "cuda" else 1):
        call_and_wait()
    call_count, start_time = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start_time) < MIN_TIMING_SECONDS:
        call_and_wait()
        call_count += 1
    return seconds / max(call_count, 1)


def _measure_example_seconds(
    objectives: list[Objective], example: dict[str, Tensor], batch_size: int, side: int, is_capturable: bool = True
) -> float:
    """Return the training time for each example of `side` x `side` pixels, in batches of `batch_size`."""
    device = resolve_device()
    if device.type == "cpu":
        batch_size = min(batch_size, max(MAX_TIMED_CPU_PIXELS // side**2, 2))
    batch = {name: torch.stack([tensor] * batch_size).to(device) for name, tensor in example.items()}
    config = TrainingConfig(10**6, batch_size, 1e-6, 0, seed=0, is_capturable=is_capturable)
    with use_deterministic_algorithms(device):
        trainer = Trainer(objectives, config, device)
        seconds = _measure_call_seconds(partial(trainer.run_step, batch))
        trainer.load_final_weights()
    return seconds / batch_size


def _measure_siamese_seconds(
    network: nn.Module, compute_loss: Callable[..., Tensor], batch_size: int, side: int, is_capturable: bool = True
) -> float:
    """Like `_measure_example_seconds`, where `compute_loss` takes `pre`, `post` and `Labels`."""

    def compute_batch_loss(batch: Batch) -> Tensor:
        images = batch["image"].permute(0, 3, 1, 2)
        return compute_loss(images, images, Labels(batch["mask"], batch["mask"]))

    example = {"image": torch.zeros(side, side, 3), "mask": torch.ones(side, side, dtype=torch.bool)}
    objectives = [Objective("main", network, compute_batch_loss)]
    return _measure_example_seconds(objectives, example, batch_size, side, is_capturable)


def _estimate_training_seconds(example_seconds: float, example_count: int) -> float:
    """Add the sampling of examples, which on a GPU runs on every core while the device computes."""
    if resolve_device().type == "cuda":
        return example_count * max(example_seconds, SAMPLING_SECONDS_PER_EXAMPLE / get_cpu_count())
    return example_count * (example_seconds + SAMPLING_SECONDS_PER_EXAMPLE)


def _estimate_labeler_seconds(store: Store, settings: Settings, pool_count: int) -> tuple[float, float]:
    """Return the time to train both labelers, and the time of one prediction for a tile."""
    labeler_settings = settings.scout
    if labeler_settings.steps < MIN_TIMED_STEP_COUNT:
        return 0, 0
    side = min(labeler_settings.crop, store.tile_size)
    network = PseudoLabelerNetwork(labeler_settings.backbone, pretrained=False)
    example_seconds = _measure_siamese_seconds(
        network, lambda pre, post, _: network(pre, post).mean(), labeler_settings.batch, side
    )
    prediction_seconds = INFERENCE_COST_RATIO * example_seconds * (store.tile_size / side) ** 2
    round_seconds = _estimate_training_seconds(example_seconds, labeler_settings.steps * labeler_settings.batch)
    if not (pool_count and labeler_settings.foundation and labeler_settings.backbone and labeler_settings.pretrained):
        return round_seconds * (labeler_settings.rounds if pool_count else 1), prediction_seconds

    # The pool labeler's network costs about as much as the pseudo-labeler's.
    encoder = FoundationEncoder(labeler_settings.foundation, pretrained=False).to(resolve_device())
    layers = dict.fromkeys(DATES, np.zeros((store.tile_size, store.tile_size, 3), np.uint8))
    extraction_seconds = _measure_call_seconds(partial(encoder.extract_features, layers))
    max_tile_count = MAX_TRAINING_PIXELS // store.tile_size**2
    tile_count = min(pool_count, max_tile_count) + min(len(store.get_split("train")), max_tile_count)
    round_count = labeler_settings.foundation_rounds
    labeling_seconds = tile_count * (extraction_seconds + round_count * prediction_seconds)
    # The pseudo-labeler is assumed to be downsampled: it takes half the steps, and predicts a quarter of the pixels.
    return labeling_seconds + (round_count + 0.5) * round_seconds, prediction_seconds / 4


def _estimate_bridge_seconds(store: Store, settings: Settings) -> tuple[float, float]:
    """Return the time to train the bridge, and the time to sample one tile."""
    bridge_settings = resolve_bridge_settings(settings.bridge, store)
    bridge_settings = bridge_settings.with_map_control(select_map_control(store, bridge_settings))
    example_count = bridge_settings.steps * bridge_settings.batch
    if bridge_settings.epochs:
        example_count = bridge_settings.epochs * len(store.get_split("train"))
    if example_count < MIN_TIMED_STEP_COUNT * bridge_settings.batch:
        return 0, 0
    is_spatial = get_control_spec(bridge_settings.control).is_spatial
    device = resolve_device()
    codec = load_codec(bridge_settings.codec, bridge_settings.patch, device)
    conditioning = ConditioningSpec(
        get_control_palette(store, bridge_settings.control), 0 if is_spatial else TEXT_WIDTH
    )
    bridge = Bridge(bridge_settings, codec, conditioning).to(device)
    side = store.tile_size
    if isinstance(codec, PixelUnshuffleCodec):
        side = min(bridge_settings.crop or side, side)
    bridge.validate_size(side)
    example = dict.fromkeys(("reference_image", "composite", "target"), torch.zeros(side, side, 3, dtype=torch.uint8))
    example |= dict.fromkeys(("inpaint_mask", "valid"), torch.ones(side, side, dtype=torch.bool))
    example["control"] = torch.zeros(side, side, dtype=torch.uint8) if is_spatial else torch.zeros(TEXT_WIDTH)
    if bridge_settings.objective == "adversarial":
        loss = AdversarialLoss(bridge, bool(settings.scout.backbone and settings.scout.pretrained))
        objectives = [
            Objective("main", bridge, loss.compute_generator_loss),
            Objective("discriminator", loss.discriminator, loss.compute_discriminator_loss),
        ]
    else:
        latents = bridge.encode({name: tensor[None].to(device) for name, tensor in example.items()})
        example = {name: tensor[0].detach() for name, tensor in latents.items()}
        objectives = [Objective("main", bridge, bridge.compute_loss)]
    example_seconds = _measure_example_seconds(objectives, example, bridge_settings.batch, side)
    # The losses and the discriminator take about half of an adversarial step.
    call_seconds = INFERENCE_COST_RATIO * example_seconds * (store.tile_size / side) ** 2 / len(objectives)
    sampling_seconds = call_seconds * bridge.get_sampling_steps(settings.synthesis.sampling_steps)
    return _estimate_training_seconds(example_seconds, example_count), sampling_seconds


def estimate_generator_seconds(store: Store, settings: Settings, pool_count: int) -> tuple[float, float]:
    """Return the estimated seconds of `train` with a pool of `pool_count` tiles, and of `generate` for each pair."""
    method_spec = METHOD_SPECS[settings.method]
    estimates = [(0.0, COMPOSITION_SECONDS_PER_PAIR / get_cpu_count())]
    control = select_control(store, settings.bridge.control)
    control = method_spec.control_fallbacks.get(control, control)  # type: ignore[assignment]
    if method_spec.is_trainable and CONTROL_SPECS[control].supports_pseudo_labels:
        estimates.append(_estimate_labeler_seconds(store, settings, pool_count))
    if method_spec.uses_bridge:
        estimates.append(_estimate_bridge_seconds(store, settings))
    training_seconds, pair_seconds = zip(*estimates, strict=True)
    return sum(training_seconds), sum(pair_seconds)


def estimate_detector_seconds(store: Store, settings: Settings) -> float:
    """Return the estimated seconds to train and score one detector; 0 for one that runs in another environment."""
    detector_settings = resolve_detector_settings(settings, store).detector
    step_count = detector_settings.steps or 0
    if step_count < MIN_TIMED_STEP_COUNT or get_detector_spec(detector_settings.name).is_external:
        return 0
    detector = build_detector(detector_settings.model_copy(update={"pretrained": False}))
    side = min(detector_settings.crop, store.tile_size)
    is_capturable = not is_class_reference(detector_settings.name)
    example_seconds = _measure_siamese_seconds(
        detector, detector.compute_loss, detector_settings.batch, side, is_capturable
    )
    split_sizes = store.index["split"].value_counts()
    validation_count = int(split_sizes.get("val", 0))
    tile_count = detector_settings.validations * min(validation_count, MAX_VALIDATION_PAIRS) + validation_count
    tile_count += int(split_sizes.get("test", 0))
    prediction_seconds = tile_count * INFERENCE_COST_RATIO * example_seconds * (store.tile_size / side) ** 2
    return _estimate_training_seconds(example_seconds, step_count * detector_settings.batch) + prediction_seconds


def estimate_segmenter_seconds(store: Store, settings: Settings) -> float:
    """Return the estimated seconds to train the segmenter that evaluates generated class maps."""
    step_count = settings.quality.segmenter_steps
    if step_count < MIN_TIMED_STEP_COUNT:
        return 0
    segmenter = alignment.Segmenter(len(store.classes))

    def compute_loss(images: Tensor, _post: Tensor, labels: Labels) -> Tensor:
        return compute_class_loss(segmenter(images), labels.mask.long())

    side = min(alignment.CROP_SIZE, store.tile_size)
    example_seconds = _measure_siamese_seconds(segmenter, compute_loss, alignment.BATCH_SIZE, side, is_capturable=False)
    return _estimate_training_seconds(example_seconds, step_count * alignment.BATCH_SIZE)


def format_duration(seconds: float) -> str:
    """Format `seconds` no more precisely than an estimate is known, as in `about 25 min`."""
    minutes = seconds / 60
    if minutes < 1:
        return "under 1 min"
    if minutes < 120:
        return f"about {round(minutes) if minutes < 20 else 5 * round(minutes / 5)} min"
    return f"about {minutes / 60:.0f} h" if minutes < 72 * 60 else f"about {minutes / 1440:,.0f} days"


def log_device() -> None:
    """Log the device and the precision in which networks run."""
    device = resolve_device()
    hardware = f"{get_cpu_count()} cores"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, {hardware}"
    logger.info(f"Running on {device} ({hardware}) in {get_precision(device)}")


def log_estimates(seconds_by_stage: dict[str, float]) -> None:
    """Log the total, followed by each stage's estimate if there are several."""
    message = f"Estimated time: {format_duration(sum(seconds_by_stage.values()))}"
    if len(seconds_by_stage) > 1:
        stages = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in seconds_by_stage.items())
        message += f" ({stages})"
    logger.info(message)


def count_pool_tiles(store: Store, pool: Path | None) -> int:
    """Return the size of the pool. Images that are not yet ingested count as one tile."""
    if pool and not (pool / MANIFEST_FILENAME).exists():
        return 1
    splits = Store(pool).index["split"] if pool else store.index["split"]
    return int((splits == "pool").sum() or (pool is not None and (splits == "train").sum()))


def log_training_estimate(real: Path, model: Path, settings: Settings, pool: Path | None) -> None:
    """Log the device, and the estimated time of `train` on one such device, unless there is nothing to train."""
    if not METHOD_SPECS[settings.method].is_trainable:
        return
    validate_output_directory(model, GENERATOR_TYPE, inputs=(real, pool))
    if not is_complete(model):
        store = Store(real)
        seconds, _ = estimate_generator_seconds(store, settings, count_pool_tiles(store, pool))
        log_device()
        log_estimates({"train": seconds})


def log_augment_estimate(real: Path, model: Path, settings: Settings, pool: Path | None) -> None:
    """Log the estimated time of each stage of `augment` after `ingest`, on one device. A complete `model` is free."""
    store = Store(real)
    real_count, pool_count = len(store.get_split("train")), count_pool_tiles(store, pool)
    ratios = settings.resolve_ratios(1 + -(-min(pool_count, MAX_COVERED_POOL_SIZE) // real_count))
    training_seconds, pair_seconds = estimate_generator_seconds(store, settings, pool_count)
    seconds_by_stage = {"train": training_seconds, "generate": pair_seconds * max(ratios) * real_count}
    if is_complete(model) or not METHOD_SPECS[settings.method].is_trainable:
        del seconds_by_stage["train"]
    if settings.verdict.enabled and "mask" in store.label_types:
        detector_count = (1 + len(ratios)) * settings.verdict.seeds
        seconds_by_stage["compare"] = detector_count * estimate_detector_seconds(store, settings)
    log_estimates(seconds_by_stage)
