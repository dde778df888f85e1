"""Metrics that compare real and synthetic images through the outputs of a feature extractor."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.image.fid import _compute_fid
from torchmetrics.image.kid import poly_kernel

# Bounds the number of sample pairs, which is quadratic in the size of a group.
MAX_DIVERSITY_GROUP_SIZE = 8


def compute_fid(real_features: Tensor, synthetic_features: Tensor) -> float:
    """Compute the Frechet distance between Gaussians fitted to two sets of features.

    Args:
        real_features: Float, shape (N, D), with N >= 2.
        synthetic_features: Float, shape (M, D), with M >= 2.
    """
    real, synthetic = real_features.double(), synthetic_features.double()
    return float(_compute_fid(real.mean(0), real.T.cov(), synthetic.mean(0), synthetic.T.cov()))


def _compute_off_diagonal_kernel_mean(features: Tensor) -> Tensor:
    kernel = poly_kernel(features, features)
    sample_count = len(features)
    return (kernel.sum() - kernel.trace()) / (sample_count * (sample_count - 1))


def compute_kid(real_features: Tensor, synthetic_features: Tensor) -> float:
    """Compute the kernel Inception distance over all samples. Unlike FID, it is unbiased at any sample size.

    Args:
        real_features: Float, shape (N, D), with N >= 2.
        synthetic_features: Float, shape (M, D), with M >= 2.
    """
    real, synthetic = real_features.double(), synthetic_features.double()
    within_sets = _compute_off_diagonal_kernel_mean(real) + _compute_off_diagonal_kernel_mean(synthetic)
    between_sets = poly_kernel(real, synthetic).mean()
    return float(within_sets - 2 * between_sets)


def compute_inception_score(logits: Tensor) -> float:
    """Compute the Inception score, in [1, C], over one split of float class `logits` of shape (N, C)."""
    probabilities = logits.double().softmax(1)
    marginal_entropy = torch.special.entr(probabilities.mean(0)).sum()
    conditional_entropy = torch.special.entr(probabilities).sum(1).mean()
    return float((marginal_entropy - conditional_entropy).exp())


def compute_diversity(features: Tensor, base_pair_keys: Sequence[str]) -> float | None:
    """Compute the mean cosine distance between samples that were generated from the same base pair.

    Args:
        features: Float, shape (N, D).
        base_pair_keys: The key of each sample's base pair, of length N.

    Returns:
        A distance in [0, 2], or `None` if no two samples share a base pair.
    """
    groups = defaultdict(list)
    for key, feature_vector in zip(base_pair_keys, features, strict=True):
        groups[key].append(feature_vector)
    distances = [
        1 - F.cosine_similarity(first, second, dim=0).item()
        for group in groups.values()
        for first, second in combinations(group[:MAX_DIVERSITY_GROUP_SIZE], 2)
    ]
    return fmean(distances) if distances else None
