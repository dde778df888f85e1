import numpy as np
import pytest

from cd_eval.metrics.confusion import (
    ConfusionMatrix,
    compute_class_confusion,
    compute_mean_iou,
    compute_semantic_change_metrics,
)


def test_confusion_matrix_counts_only_valid_pixels():
    prediction = np.array([1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0], bool)
    ground_truth = np.array([1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1], bool)
    matrix = ConfusionMatrix.from_masks(prediction, ground_truth, valid=np.arange(12) < 10)
    assert matrix == (3, 1, 2, 4)
    expected = {"precision": 75, "recall": 60, "f1": 200 / 3, "iou": 50, "oa": 70}
    assert matrix.compute_metrics() == pytest.approx(expected)


def test_from_sum_pools_pixels_instead_of_averaging_scenes():
    assert ConfusionMatrix.from_sum([ConfusionMatrix(90, 0, 0, 10), ConfusionMatrix(0, 10, 10, 80)]).f1 == 90


def test_metrics_with_zero_denominator_are_zero():
    assert ConfusionMatrix(tn=5).compute_metrics() == {"precision": 0, "recall": 0, "f1": 0, "iou": 0, "oa": 100}


def test_mean_iou_skips_absent_classes():
    assert compute_mean_iou(np.array([[3, 1, 0], [0, 1, 0], [0, 0, 0]])) == pytest.approx(100 * (3 / 4 + 1 / 2) / 2)


def test_semantic_change_metrics_match_closed_form():
    ground_truth = np.array([0] * 10 + [0, 0] + [1] * 4 + [2] * 4)
    prediction = np.array([0] * 10 + [1, 2] + [1, 1, 1, 0] + [2, 2, 1, 1])
    matrix = compute_class_confusion(prediction, ground_truth, np.ones(20, bool), 3)
    assert matrix.tolist() == [[10, 1, 1], [1, 3, 0], [0, 2, 2]]
    # Without the true negatives there are 10 pixels: 5 agree, and chance agreement is (2*1 + 4*6 + 4*3) / 100.
    kappa = (0.5 - 0.38) / (1 - 0.38)
    precision, recall = 5 / 9, 5 / 8
    expected = {
        "miou": 100 * (10 / 13 + 7 / 10) / 2,
        "sek": 100 * kappa * np.exp(7 / 10 - 1),
        "fscd": 100 * 2 * precision * recall / (precision + recall),
    }
    assert compute_semantic_change_metrics(matrix) == pytest.approx(expected)
    assert compute_semantic_change_metrics(np.diag([5, 2, 3])) == pytest.approx(dict.fromkeys(expected, 100))
