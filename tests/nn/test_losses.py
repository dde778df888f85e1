import math

import pytest
import torch

from changebridge.nn import losses
from changebridge.nn.losses import Labels, compute_bce_dice_loss


def test_bce_dice_loss_matches_closed_form_over_valid_pixels():
    mask = torch.tensor([[[1, 0, 0, 0, 1, 1]]]).bool()
    valid = torch.tensor([[[1, 1, 1, 1, 0, 0]]]).bool()
    dice = (2 * 0.5 + 1) / (4 * 0.5 + 1 + 1)
    assert compute_bce_dice_loss(torch.zeros(1, 1, 6), Labels(mask, valid)) == pytest.approx(math.log(2) + 1 - dice)


def test_loss_without_valid_pixels_is_zero():
    mask = torch.ones(1, 4, 4, dtype=torch.bool)
    assert compute_bce_dice_loss(torch.randn(1, 4, 4), Labels(mask, ~mask)) == 0


def test_loss_on_one_rank_equals_loss_of_global_batch(monkeypatch):
    torch.manual_seed(0)
    logits = torch.randn(2, 8, 8)
    mask, valid = torch.rand(2, 2, 8, 8) < torch.tensor([0.2, 0.9]).view(2, 1, 1)
    expected = compute_bce_dice_loss(logits, Labels(mask, valid))

    other_rank_sums = []
    monkeypatch.setattr(losses, "sum_over_ranks", lambda sums: other_rank_sums.append(sums) or sums)
    assert compute_bce_dice_loss(logits[1:], Labels(mask[1:], valid[1:])) != pytest.approx(expected)
    monkeypatch.setattr(losses, "sum_over_ranks", lambda sums: sums + other_rank_sums.pop(0))
    assert compute_bce_dice_loss(logits[:1], Labels(mask[:1], valid[:1])) == pytest.approx(expected)
