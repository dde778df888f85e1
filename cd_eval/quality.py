"""The quality stage: the realism, diversity and label alignment of synthetic post images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cd_eval.inference import load_detector
from cd_eval.metrics.alignment import compute_change_iou, compute_clip_similarity, compute_post_miou, train_segmenter
from cd_eval.metrics.features import FeatureExtractor
from cd_eval.metrics.image_quality import compute_diversity, compute_fid, compute_inception_score, compute_kid
from cd_eval.metrics.quality_scores import Alignment, BySource, ImageQuality
from cd_eval.train import train_detector
from changebridge.data.leakage.checks import check_synthetic_leakage
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.nn.clip import ClipEncoder
from changebridge.settings import Settings
from changebridge.utils.devices import resolve_device

MIN_SAMPLE_COUNT = 2
# The progress bar shows the name of the directory that a network trains in.
EVALUATOR_DIRECTORY_NAME = "evaluator"


class _Evaluator(NamedTuple):
    measure: str
    description: str
    compute_score: Callable[[PairSequence], float]


def _create_class_evaluator(real_store: Store, settings: Settings, device: torch.device) -> _Evaluator:
    with TemporaryDirectory() as temporary_directory:
        checkpoint_directory = Path(temporary_directory) / EVALUATOR_DIRECTORY_NAME
        segmenter = train_segmenter(real_store.get_split("train"), settings, checkpoint_directory, device)
    return _Evaluator("mIoU", "a SegFormer-style network", partial(compute_post_miou, segmenter))


def _create_mask_evaluator(
    real_store: Store, settings: Settings, detector_directory: Path | None, device: torch.device
) -> _Evaluator:
    with TemporaryDirectory() as temporary_directory:
        if detector_directory is None:
            detector_directory = train_detector(
                real_store.directory, Path(temporary_directory) / EVALUATOR_DIRECTORY_NAME, settings, device=str(device)
            )
        detector = load_detector(detector_directory, device=str(device))
        if detector.config.saw_synthetic:
            raise InputError(
                f"{detector_directory}: was trained on synthetic pairs; expected a detector trained on real pairs only"
            )
    return _Evaluator("IoU", f"the {detector.config.detector.name} detector", partial(compute_change_iou, detector))


def _create_caption_evaluator(settings: Settings, device: torch.device) -> _Evaluator:
    clip = ClipEncoder(settings.bridge.text_encoder, device)
    description = Path(clip.name).name if clip.is_local else clip.name
    return _Evaluator("CLIP cosine", description, partial(compute_clip_similarity, clip))


def _measure_alignment(
    synthetic_pairs: PairSequence,
    real_store: Store,
    settings: Settings,
    detector_directory: Path | None,
    device: torch.device,
) -> Alignment:
    """Evaluate the most detailed label type that both stores have, on synthetic and on real validation pairs."""
    synthetic_store = synthetic_pairs.store
    label_types = set(synthetic_store.label_types) & set(real_store.label_types)
    if not label_types:
        raise InputError(
            f"{synthetic_store.directory}: has label types {synthetic_store.label_types}, "
            f"expected one of those of {real_store.directory}: {real_store.label_types}"
        )
    validation_pairs = real_store.get_split("val").select_evenly(settings.quality.samples)
    if "classes" in label_types:
        evaluator = _create_class_evaluator(real_store, settings, device)
    elif "mask" in label_types:
        evaluator = _create_mask_evaluator(real_store, settings, detector_directory, device)
    else:
        evaluator = _create_caption_evaluator(settings, device)
    return Alignment(
        measure=evaluator.measure,
        evaluator=evaluator.description,
        synthetic=evaluator.compute_score(synthetic_pairs),
        real=evaluator.compute_score(validation_pairs),
        samples=BySource[int](synthetic=len(synthetic_pairs), real=len(validation_pairs)),
    )


def _extract_post_features(extractor: FeatureExtractor, pairs: PairSequence) -> tuple[Tensor, Tensor]:
    return extractor((pair.layers["post"] for pair in pairs), len(pairs))


def measure_image_quality(
    synthetic_store: Store,
    real_store: Store,
    settings: Settings,
    detector_directory: Path | None = None,
    device_name: str | None = None,
) -> ImageQuality:
    """Compute the result of `quality` as a typed model."""
    check_synthetic_leakage(synthetic_store, real_store)
    # An even sample could skip the repeats of each base pair, which diversity needs.
    synthetic_pairs = synthetic_store.get_split("train").select_first(settings.quality.samples)
    real_pairs = real_store.get_split("train").select_evenly(settings.quality.samples)
    for pairs in (synthetic_pairs, real_pairs):
        if len(pairs) < MIN_SAMPLE_COUNT:
            raise InputError(
                f"{pairs.store.directory}: has {len(pairs)} training pair, expected at least {MIN_SAMPLE_COUNT}"
            )
    device = resolve_device(device_name)
    extractor = FeatureExtractor(settings.quality, device)
    alignment = _measure_alignment(synthetic_pairs, real_store, settings, detector_directory, device)
    synthetic_features, synthetic_logits = _extract_post_features(extractor, synthetic_pairs)
    real_features, real_logits = _extract_post_features(extractor, real_pairs)
    base_pair_keys = synthetic_pairs.rows.get("host", synthetic_pairs.rows["key"]).tolist()
    return ImageQuality(
        extractor=extractor.name,
        samples=BySource[int](synthetic=len(synthetic_pairs), real=len(real_pairs)),
        fid=compute_fid(real_features, synthetic_features),
        kid=compute_kid(real_features, synthetic_features),
        inception_score=BySource[float](
            synthetic=compute_inception_score(synthetic_logits), real=compute_inception_score(real_logits)
        ),
        diversity=compute_diversity(synthetic_features, base_pair_keys),
        alignment=alignment,
    )


def quality(
    store: str | Path,
    against: str | Path,
    settings: Settings | None = None,
    *,
    detector: str | Path | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Compare the post images of two stores' training splits.

    Args:
        store: The synthetic store.
        against: The real store. It needs a validation split.
        settings: Its `quality` section selects the extractor and the sample count.
        detector: A detector trained on real pairs only, to evaluate masks with. By default, one is trained.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        The fields of `ImageQuality`, under their JSON names.
    """
    detector_directory = Path(detector) if detector else None
    return measure_image_quality(
        Store(store), Store(against), settings or Settings(), detector_directory, device
    ).model_dump()
