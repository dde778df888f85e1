"""The images of the report, encoded as data URIs so that the page is self-contained."""

import base64
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from cd_eval.evaluate import predict_pairs
from cd_eval.inference import load_detector
from changebridge.data.pair import Layers, Pair, encode_jpeg, get_valid_mask
from changebridge.data.store import PairSequence, Store
from changebridge.data.visualization import render_panels
from changebridge.errors import InputError

logger = logging.getLogger(__name__)


class LegendEntry(NamedTuple):
    """An RGB color and its meaning. The colors within one legend are distinguishable with color blindness."""

    label: str
    color: tuple[int, int, int]


FALSE_POSITIVE = LegendEntry("False alarm", (230, 100, 0))
FALSE_NEGATIVE = LegendEntry("Missed", (0, 140, 255))
TRUE_POSITIVE = LegendEntry("Found", (255, 255, 255))
ERROR_LEGEND = (FALSE_POSITIVE, FALSE_NEGATIVE, TRUE_POSITIVE)

GENERATED = LegendEntry("Generated region (outline)", (0, 220, 255))
MODEL_LABELED = LegendEntry("Model-labelled change", (255, 170, 0))
IGNORED = LegendEntry("Ignored: uncertain or no data", (120, 120, 120))
LABEL_LEGEND = (GENERATED, MODEL_LABELED, IGNORED)

# Outlines are one pixel wide for each this many pixels of tile height.
PIXELS_PER_OUTLINE_WIDTH = 85


class PairFigure(NamedTuple):
    """One pair of a gallery. The four images are data URIs."""

    key: str
    metadata: dict[str, Any]
    pre: str
    post: str
    annotated_post: str
    annotated_label: str


class RejectedFigure(NamedTuple):
    """A candidate that the quality filter rejected, and the key of the pair that replaced it."""

    key: str
    score: float
    image: str


class ErrorFigure(NamedTuple):
    """A validation pair. `images` maps each caption to a data URI."""

    key: str
    images: dict[str, str]


def encode_data_uri(image: np.ndarray | bytes) -> str:
    """Encode an (H, W, 3) uint8 RGB image, or the bytes of a JPEG, as a data URI."""
    jpeg = image if isinstance(image, bytes) else encode_jpeg(image)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def annotate_panels(
    pair: Pair, post: np.ndarray, label: np.ndarray, training_keys: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the regions of `LABEL_LEGEND` on copies of two panels.

    Args:
        pair: A pair without `generated_boxes` in its metadata, such as a real one, has only ignored pixels marked.
        post: The post image, (H, W, 3) uint8.
        label: The rendered label, (H, W, 3) uint8.
        training_keys: The keys of the real training pairs. On such a base pair, only pasted objects are model-labeled.

    Returns:
        The annotated `post` and `label`.
    """
    post, label = post.copy(), label.copy()
    boxes = pair.metadata.get("generated_boxes")
    has_model_labeled_base = pair.metadata.get("model_labelled") and pair.metadata.get("host") not in training_keys
    if boxes is not None and has_model_labeled_base and "mask" in pair.layers:
        model_labeled_mask = pair.layers["mask"].copy()
        for top, left, height, width in boxes:
            model_labeled_mask[top : top + height, left : left + width] = False
        label[model_labeled_mask] = MODEL_LABELED.color
    label[~get_valid_mask(pair.layers)] = IGNORED.color
    thickness = max(len(post) // PIXELS_PER_OUTLINE_WIDTH, 1)
    for top, left, height, width in boxes or ():
        for panel in (post, label):
            cv2.rectangle(panel, (left, top, width, height), GENERATED.color, thickness)
    return post, label


def build_pair_gallery(pairs: PairSequence, training_keys: Collection[str] = ()) -> list[PairFigure]:
    """Render each of `pairs`, with the annotations of `annotate_panels`."""
    figures = []
    for pair in pairs:
        pre, label, post = render_panels(pair.layers, pairs.store.manifest.palette)
        images = (pre, post, *annotate_panels(pair, post, label, training_keys))
        figures.append(PairFigure(pair.key, pair.metadata, *map(encode_data_uri, images)))
    return figures


def build_rejected_gallery(store: Store, pair_count: int) -> list[RejectedFigure]:
    """Collect at most `pair_count` of the candidates that the quality filter rejected."""
    if "dropped" not in store.index:
        return []
    replacements = PairSequence(store, store.index[store.index["dropped"] > 0]).select_evenly(pair_count)
    return [
        RejectedFigure(pair.key, pair.metadata["rejected_gate"], encode_data_uri(jpeg))
        for pair in replacements
        if (jpeg := store.read_rejected(pair.key))
    ]


def render_error_overlay(layers: Layers, prediction: np.ndarray) -> np.ndarray:
    """Color the darkened post image by `ERROR_LEGEND`.

    Args:
        layers: A pair with a mask. Its invalid pixels are not colored.
        prediction: The predicted change, (H, W) bool.

    Returns:
        An RGB image, (H, W, 3) uint8.
    """
    ground_truth, valid_mask = layers["mask"], get_valid_mask(layers)
    overlay = layers["post"] // 2
    overlay[valid_mask & prediction & ~ground_truth] = FALSE_POSITIVE.color
    overlay[valid_mask & ~prediction & ground_truth] = FALSE_NEGATIVE.color
    overlay[valid_mask & prediction & ground_truth] = TRUE_POSITIVE.color
    return overlay


def build_error_gallery(real_store: Store, detectors: Mapping[str, Path], pair_count: int) -> list[ErrorFigure]:
    """Render each detector's errors on validation pairs with change, which keeps the test split unseen.

    Args:
        real_store: The store with the validation split.
        detectors: By caption, a detector's directory. If one cannot be loaded, the gallery is empty.
        pair_count: The maximum number of pairs.
    """
    pairs = real_store.get_split("val").filter_changed().select_evenly(pair_count)
    figures = [
        ErrorFigure(
            pair.key, {"Before": encode_data_uri(pair.layers["pre"]), "After": encode_data_uri(pair.layers["post"])}
        )
        for pair in pairs
    ]
    for caption, directory in detectors.items():
        try:
            detector = load_detector(directory, device="cpu")  # A few tiles do not justify starting a GPU.
        except InputError as error:
            logger.warning(f"{error}; the report omits the error gallery")
            return []
        for figure, (pair, prediction) in zip(figures, predict_pairs(detector, pairs), strict=True):
            figure.images[caption] = encode_data_uri(render_error_overlay(pair.layers, prediction["mask"]))
    return figures
