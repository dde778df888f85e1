"""Change detection metrics, in percent, computed from confusion matrices."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


def _compute_percentage(numerator: float, denominator: float) -> float:
    return 100 * numerator / denominator if denominator else 0.0


class ConfusionMatrix(NamedTuple):
    """Pixel counts, with change as the positive class."""

    tp: int = 0
    fp: int = 0
    fn: int = 0
    tn: int = 0

    @classmethod
    def from_masks(cls, prediction: np.ndarray, ground_truth: np.ndarray, valid: np.ndarray) -> ConfusionMatrix:
        """Count the pixels where `valid` is true. All three arrays are bool, with one shape."""
        tp = int(np.count_nonzero(prediction & ground_truth & valid))
        fp = int(np.count_nonzero(prediction & valid)) - tp
        fn = int(np.count_nonzero(ground_truth & valid)) - tp
        return cls(tp, fp, fn, int(np.count_nonzero(valid)) - tp - fp - fn)

    @classmethod
    def from_sum(cls, matrices: Iterable[ConfusionMatrix]) -> ConfusionMatrix:
        """Add matrices elementwise."""
        return cls(*map(sum, zip(*matrices, strict=True)))

    @property
    def f1(self) -> float:
        return _compute_percentage(2 * self.tp, 2 * self.tp + self.fp + self.fn)

    def compute_metrics(self) -> dict[str, float]:
        """Return precision, recall, F1, IoU and overall accuracy. A metric with a zero denominator is 0."""
        return {
            "precision": _compute_percentage(self.tp, self.tp + self.fp),
            "recall": _compute_percentage(self.tp, self.tp + self.fn),
            "f1": self.f1,
            "iou": _compute_percentage(self.tp, self.tp + self.fp + self.fn),
            "oa": _compute_percentage(self.tp + self.tn, sum(self)),
        }


def compute_class_confusion(
    prediction: np.ndarray, ground_truth: np.ndarray, valid: np.ndarray, class_count: int
) -> np.ndarray:
    """Count valid pixels by true and predicted class.

    Args:
        prediction: Integer class indices in [0, `class_count`), of any shape.
        ground_truth: The true indices, with the same shape.
        valid: bool, with the same shape.
        class_count: The number of classes, K.

    Returns:
        A (K, K) int64 matrix. Rows are true classes, and columns are predicted classes.
    """
    flat_indices = ground_truth[valid].astype(int) * class_count + prediction[valid]
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_semantic_change_metrics(matrix: np.ndarray) -> dict[str, float]:
    """Compute mIoU, separated kappa (SeK) and Fscd.

    SeK is the land-cover variant of Bi-SRNet and Open-CD. SECOND's own script uses from-to change types instead.

    Args:
        matrix: The sum of `compute_class_confusion` over both dates, (K, K). Class 0 is "unchanged".
    """
    change = ConfusionMatrix(
        tp=int(matrix[1:, 1:].sum()), fp=int(matrix[0, 1:].sum()), fn=int(matrix[1:, 0].sum()), tn=int(matrix[0, 0])
    )
    changed_iou = change.compute_metrics()["iou"]
    unchanged_iou = _compute_percentage(change.tn, change.tn + change.fp + change.fn)

    # SeK excludes the true negatives, which would dominate kappa.
    frequencies = matrix.astype(float)
    frequencies[0, 0] = 0
    frequencies /= max(frequencies.sum(), 1)
    chance_agreement = float(frequencies.sum(axis=0) @ frequencies.sum(axis=1))
    kappa = _compute_percentage(float(frequencies.trace()) - chance_agreement, 1 - chance_agreement)

    # Fscd is F1 in which a true positive must also have the correct class.
    correct_class_count = int(matrix[1:, 1:].trace())
    return {
        "miou": (unchanged_iou + changed_iou) / 2,
        "sek": kappa * math.exp(changed_iou / 100 - 1),
        "fscd": _compute_percentage(2 * correct_class_count, 2 * change.tp + change.fp + change.fn),
    }


def compute_mean_iou(matrix: np.ndarray) -> float:
    """Average IoU over the classes in the ground truth. `matrix` is the result of `compute_class_confusion`."""
    is_present = matrix.sum(axis=1) > 0
    union = matrix.sum(axis=0) + matrix.sum(axis=1) - matrix.diagonal()
    return float(100 * (matrix.diagonal()[is_present] / union[is_present]).mean())
