"""Segmentation losses. Each is a function of the global batch, so the device count does not change it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from changebridge.ranks import sum_over_ranks


class Labels(NamedTuple):
    """The targets of a batch, each of shape (B, H, W).

    Attributes:
        mask: bool, true where the pixel changed.
        valid: bool, false for padding, nodata and uncertain pseudo-labels. Those pixels contribute to no loss.
        pre_classes: uint8 class indices of the earlier date; 0 is unlabeled.
        post_classes: The same for the later date.
    """

    mask: Tensor
    valid: Tensor
    pre_classes: Tensor | None = None
    post_classes: Tensor | None = None


def _compute_global_sums(*tensors: Tensor) -> Tensor:
    """Sum each tensor over its elements and over all ranks. Every rank must make the same calls."""
    return sum_over_ranks(torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]))


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average `values` where the bool `mask` of the same shape is true. The result is 0 for an empty mask."""
    total, count = _compute_global_sums(values * mask, mask)
    return total / count.clamp(min=1)


def compute_bce_loss(logits: Tensor, labels: Labels) -> Tensor:
    """Compute the binary cross-entropy of `logits`, (B, H, W), over valid pixels."""
    pixel_losses = F.binary_cross_entropy_with_logits(logits.float(), labels.mask.float(), reduction="none")
    return compute_masked_mean(pixel_losses, labels.valid)


def compute_bce_dice_loss(logits: Tensor, labels: Labels) -> Tensor:
    """Add the batch's soft Dice loss to the binary cross-entropy of `logits`, (B, H, W), over valid pixels."""
    probability = logits.float().sigmoid() * labels.valid
    target = labels.mask & labels.valid
    intersection, predicted_area, target_area = _compute_global_sums(probability * target, probability, target)
    dice = (2 * intersection + 1) / (predicted_area + target_area + 1)
    return compute_bce_loss(logits, labels) + 1 - dice
