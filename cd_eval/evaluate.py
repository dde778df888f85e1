"""The evaluate stage: a detector's metrics on one split of a store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from cd_eval.detectors import Detector
from cd_eval.inference import TrainedDetector, decode_logits, get_batch_size, load_detector, predict_logits
from cd_eval.metrics.confusion import ConfusionMatrix, compute_class_confusion, compute_semantic_change_metrics
from changebridge.data.pair import CLASS_MAPS, Layers, Pair, get_valid_mask
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.utils.devices import get_module_device
from changebridge.utils.executors import create_progress_bar
from changebridge.utils.outputs import is_modified, write_output_json


def predict_pairs(detector: Detector | TrainedDetector, pairs: PairSequence) -> Iterator[tuple[Pair, Layers]]:
    """Yield each pair with its predicted layers, in the format of `decode_logits`."""
    with create_progress_bar("predicting", len(pairs), leave=False) as progress_bar:
        for batch in pairs.iterate_batches(get_batch_size(pairs.store.tile_size, get_module_device(detector))):
            logits = predict_logits(detector, [pair.layers for pair in batch])
            yield from zip(batch, map(decode_logits, logits), strict=True)
            progress_bar.update(len(batch))


def _compute_confusion(pair: Pair, prediction: Layers) -> ConfusionMatrix:
    return ConfusionMatrix.from_masks(prediction["mask"], pair.layers["mask"], get_valid_mask(pair.layers))


def compute_confusion_by_block(detector: Detector | TrainedDetector, pairs: PairSequence) -> dict[str, ConfusionMatrix]:
    """Predict `pairs`, and sum their confusion matrices by spatial block."""
    matrices_by_block = defaultdict(list)
    for pair, prediction in predict_pairs(detector, pairs):
        matrices_by_block[pair.metadata["block"]].append(_compute_confusion(pair, prediction))
    return {block: ConfusionMatrix.from_sum(matrices) for block, matrices in matrices_by_block.items()}


def evaluate_cached(model: Path, split: PairSequence, device_name: str | None = None) -> dict[str, ConfusionMatrix]:
    """Return `compute_confusion_by_block`, cached in the `model` directory so that a split is predicted only once."""
    cache_path = model / f"{split.rows['split'][0]}-{split.fingerprint[:16]}.json"
    if cache_path.exists() and not is_modified(cache_path):
        with suppress(ValidationError):  # A damaged cache file is computed again.
            return TypeAdapter(dict[str, ConfusionMatrix]).validate_json(cache_path.read_bytes())
    matrices = compute_confusion_by_block(load_detector(model, device=device_name), split)
    write_output_json(cache_path, matrices, backup=True)
    return matrices


def compute_metrics(predictions: Iterable[tuple[Pair, Layers]], class_count: int) -> dict[str, float]:
    """Score the result of `predict_pairs`. Add the semantic metrics if pairs and predictions have class maps."""
    change_matrices = []
    class_matrix = np.zeros((class_count, class_count), int)
    for pair, prediction in predictions:
        change_matrices.append(_compute_confusion(pair, prediction))
        valid = get_valid_mask(pair.layers)
        for name in CLASS_MAPS:
            if name in prediction and name in pair.layers:
                class_matrix += compute_class_confusion(prediction[name], pair.layers[name], valid, class_count)
    metrics = ConfusionMatrix.from_sum(change_matrices).compute_metrics()
    if class_matrix.any():
        metrics |= compute_semantic_change_metrics(class_matrix)
    return metrics


def evaluate(
    store: str | Path, model: str | Path, split: str = "val", *, device: str | None = None
) -> dict[str, float]:
    """Score a detector on one split.

    Args:
        store: A store with change masks.
        model: A directory from `train_detector`, or an `augment` run.
        split: `val`, `test` or `train`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        `precision`, `recall`, `f1`, `iou` and `oa`, in percent. With class maps, also `miou`, `sek` and `fscd`.
    """
    source = Store(store)
    source.validate_has_masks()
    pairs = source.get_split(split)
    detector = load_detector(model, device=device)
    model_classes = detector.config.classes
    if model_classes and source.classes and model_classes != source.classes:
        raise InputError(f"{model}: was trained on the classes {model_classes}, but {store} has {source.classes}")
    return compute_metrics(predict_pairs(detector, pairs), len(source.classes))
