"""Usage: python benchmarks/realism.py REAL DETECTOR SYNTHETIC... [--prior MODEL] [--set NAME=VALUE]

Compares the generated changes of each synthetic store with the real changes of REAL's validation split:

- KID between crops around objects, at the date when each is present. The real row compares training objects with
  validation objects, as a reference.
- The IoU and recall of DETECTOR, which must have seen real pairs only, on those objects and their surroundings.

For pasted objects, pass a store of `generate --method composed`. `--prior` adds a row for the filled prior of the
generator MODEL: pairs in which every object would be drawn, with every step except the network.
"""

import argparse
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import numpy as np

from cd_eval.inference import TrainedDetector, decode_logits, load_detector, predict_logits
from cd_eval.metrics.features import FeatureExtractor
from cd_eval.metrics.image_quality import compute_kid
from changebridge import generate
from changebridge.bridge.model import Bridge
from changebridge.data.pair import Pair, get_valid_mask
from changebridge.data.store import PairSequence, Store
from changebridge.settings import load_settings
from changebridge.synthesis.composition.image_ops import compute_bounding_boxes, dilate_mask
from changebridge.synthesis.composition.instances import assign_objects_to_dates
from changebridge.utils.devices import resolve_device

MAX_PAIR_COUNT = 200
CROP_COUNT = 128
BATCH_SIZE = 8
# In pixels.
CROP_SIZE = 64
MIN_OBJECT_AREA = 64
SURROUNDING_RADIUS = 12


def find_objects(pair: Pair) -> np.ndarray:
    """Return the mask of the changed objects to measure, (H, W) bool. In a synthetic pair, only the generated ones."""
    mask = pair.layers["mask"] & get_valid_mask(pair.layers)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    is_selected = statistics[:, cv2.CC_STAT_AREA] >= MIN_OBJECT_AREA
    if "generated_boxes" in pair.metadata:
        # A base pair's own object can lie inside a generated box, but does not have the same box.
        generated_boxes = pair.metadata["generated_boxes"]
        is_selected[1:] &= np.array([box in generated_boxes for box in compute_bounding_boxes(mask)], bool)
    return mask & is_selected[labels]


def iterate_objects(pairs: PairSequence) -> Iterator[tuple[Pair, np.ndarray]]:
    for pair in pairs.filter_changed().select_evenly(MAX_PAIR_COUNT):
        if (object_mask := find_objects(pair)).any():
            yield pair, object_mask


def sample_crops(pairs: PairSequence) -> list[np.ndarray]:
    """Sample at most `CROP_COUNT` crops, each centered on an object as far as the tile allows."""
    crops = []
    for pair, object_mask in iterate_objects(pairs):
        for date, object_map in assign_objects_to_dates(pair.layers).items():
            for top, left, height, width in compute_bounding_boxes(object_mask & (object_map > 0)):
                origin = np.array([top + height // 2, left + width // 2]) - CROP_SIZE // 2
                row, column = origin.clip(0, max(len(object_mask) - CROP_SIZE, 0))
                crops.append(pair.layers[date][row : row + CROP_SIZE, column : column + CROP_SIZE])
    if len(crops) < 2:
        raise SystemExit(f"{pairs.store.directory}: has {len(crops)} objects to measure, expected at least 2")
    return [crops[index] for index in np.random.default_rng(0).permutation(len(crops))[:CROP_COUNT]]


def score_detector(detector: TrainedDetector, pairs: PairSequence) -> tuple[float, float]:
    """Return the IoU and the recall within `SURROUNDING_RADIUS` of the objects, without any other labeled change."""
    intersection = union = object_area = 0
    for batch in batched(iterate_objects(pairs), BATCH_SIZE, strict=False):
        batch_logits = predict_logits(detector, [pair.layers for pair, _ in batch])
        for (pair, object_mask), logits in zip(batch, batch_logits, strict=True):
            region = dilate_mask(object_mask, SURROUNDING_RADIUS) & get_valid_mask(pair.layers) & ~pair.layers["mask"]
            predicted_mask = decode_logits(logits)["mask"]
            intersection += int((predicted_mask & object_mask).sum())
            union += int((object_mask | (predicted_mask & region)).sum())
            object_area += int(object_mask.sum())
    return intersection / union, intersection / object_area


def generate_prior_pairs(real_store: Store, model: Path, output_directory: Path) -> Store:
    settings = load_settings(changes={"synthesis": {"real_changes": False, "neighborhoods": 0}})
    with patch.object(Bridge, "sample_images", lambda _, inputs, *__: [item["composite"] for item in inputs]):
        return Store(generate(real_store.directory, output_directory, settings, model=model, count=MAX_PAIR_COUNT))


def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("real", type=Store)
    parser.add_argument("detector", type=Path)
    parser.add_argument("synthetic", type=Store, nargs="+")
    parser.add_argument("--prior", type=Path)
    parser.add_argument("--set", action="append", default=["quality.extractor=timm/inception_v3.tv_in1k"])
    arguments = parser.parse_args()
    detector = load_detector(arguments.detector)
    if detector.config.saw_synthetic:
        raise SystemExit(f"{arguments.detector}: was trained on synthetic pairs, expected real pairs only")
    if arguments.prior:
        arguments.synthetic.append(generate_prior_pairs(arguments.real, arguments.prior, directory / "prior"))
    extractor = FeatureExtractor(load_settings(None, None, arguments.set).quality, resolve_device())
    validation_pairs = arguments.real.get_split("val")
    validation_crops = sample_crops(validation_pairs)
    validation_features, _ = extractor(validation_crops, len(validation_crops))
    real_iou, real_recall = score_detector(detector, validation_pairs)

    print("| Changes | Crops | KID x 1000 | IoU | Share of the real IoU | Recall |\n|---|---|---|---|---|---|")
    for store in [arguments.real, *arguments.synthetic]:
        pairs = store.get_split("train")
        crops = sample_crops(pairs)
        kid = compute_kid(validation_features, extractor(crops, len(crops))[0])
        is_real = store is arguments.real
        iou, recall = (real_iou, real_recall) if is_real else score_detector(detector, pairs)
        name = "real" if is_real else f"{store.directory.name} ({store.manifest.method})"
        share = f"{iou / real_iou:.0%}" if real_iou else ""
        print(f"| {name} | {len(crops)} | {1000 * kid:.1f} | {iou:.1%} | {share} | {recall:.1%} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
