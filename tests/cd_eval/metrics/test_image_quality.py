import pytest
import torch

from cd_eval.metrics.image_quality import compute_diversity, compute_fid, compute_inception_score, compute_kid


def test_fid_between_gaussians_matches_closed_form():
    torch.manual_seed(0)
    real, synthetic = torch.randn(2, 40_000, 4)
    # Each of 4 dimensions contributes its squared differences of means (3) and of standard deviations (1).
    assert compute_fid(real, 2 * synthetic + 3) == pytest.approx(4 * (9 + 1), rel=0.02)


def test_kid_matches_closed_form():
    # The kernel (x y + 1)^3 is 1 within the first set, 27 within the second, and (1 + 1 + 8 + 27) / 4 between them.
    actual = compute_kid(torch.tensor([[0.0], [1.0]]), torch.tensor([[1.0], [2.0]]))
    assert actual == pytest.approx(1 + 27 - 2 * 37 / 4)


def test_kid_is_unbiased_on_small_sets_where_fid_is_not():
    torch.manual_seed(0)
    real, synthetic = torch.randn(2, 50, 256)
    assert abs(compute_kid(real, synthetic)) < 0.02
    assert compute_fid(real, synthetic) > 100


def test_inception_score_counts_confidently_predicted_classes():
    assert compute_inception_score(100 * torch.eye(5)) == pytest.approx(5)
    assert compute_inception_score(torch.zeros(5, 5)) == pytest.approx(1)


def test_diversity_compares_samples_of_the_same_base_pair():
    features = torch.tensor([[1.0, 0], [0, 1], [1, 1], [2, 2]])
    assert compute_diversity(features, ["a", "a", "b", "b"]) == pytest.approx(0.5)
    assert compute_diversity(features, ["a", "b", "c", "d"]) is None
