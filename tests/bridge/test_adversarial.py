import math
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from changebridge.bridge import adversarial
from changebridge.bridge.adversarial import AdversarialLoss, raise_if_collapsed
from changebridge.errors import InputError
from changebridge.training import loop
from tests.bridge.builders import ADVERSARIAL_SETTINGS, HalfTileDataset, create_bridge, train_on_half_tiles

CHANCE_LOSS = 2 * math.log(2)


@pytest.fixture
def batch():
    return default_collate([HalfTileDataset().get_full_tile(index) for index in range(2)])


def has_gradients(network):
    return any(parameter.grad is not None and parameter.grad.any() for parameter in network.parameters())


def test_each_loss_updates_only_its_own_network(batch):
    bridge = create_bridge(**ADVERSARIAL_SETTINGS, pixel_weight=0, feature_weight=0)
    loss = AdversarialLoss(bridge)
    networks = (bridge, loss.discriminator, loss.feature_extractor)
    loss.compute_generator_loss(batch).backward()
    assert [has_gradients(network) for network in networks] == [True, False, False]
    bridge.zero_grad()
    loss.compute_discriminator_loss(batch).backward()
    assert [has_gradients(network) for network in networks] == [False, True, False]


def test_losses_match_closed_form_for_constant_logits(batch, monkeypatch):
    monkeypatch.setattr(
        torch, "rand_like", torch.zeros_like
    )  # Every example is at m = 1, where the output is the prior.
    loss = AdversarialLoss(
        create_bridge(**ADVERSARIAL_SETTINGS, pixel_weight=2, feature_weight=0, adversarial_weight=0.15)
    )
    monkeypatch.setattr(loss.discriminator, "forward", lambda pyramid, _: [torch.ones(len(pyramid[0]), 1, 4, 4)])
    pixel_error = 0.5 * 120 / 127.5
    expected = 2 * pixel_error + 0.15 * math.log1p(math.exp(-1))
    assert loss.compute_generator_loss(batch).item() == pytest.approx(expected, rel=1e-4)
    assert loss.compute_discriminator_loss(batch).item() == pytest.approx(math.log1p(math.exp(-1)) + math.log1p(math.e))


def test_invalid_pixels_contribute_no_loss(batch):
    batch["valid"][:] = False
    assert AdversarialLoss(create_bridge(**ADVERSARIAL_SETTINGS)).compute_generator_loss(batch).item() == 0


def test_resumed_training_gives_same_bytes(tmp_path, monkeypatch):
    settings = ADVERSARIAL_SETTINGS | {"steps": 6}
    expected = train_on_half_tiles(tmp_path / "uninterrupted", **settings).state_dict()
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "ACCELERATOR_SYNC_INTERVAL", 1)
    calls, compute_loss = [], AdversarialLoss.compute_discriminator_loss

    def interrupt_fourth_call(self, batch):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return compute_loss(self, batch)

    monkeypatch.setattr(AdversarialLoss, "compute_discriminator_loss", interrupt_fourth_call)
    with pytest.raises(KeyboardInterrupt):
        train_on_half_tiles(tmp_path / "resumed", **settings)
    actual = train_on_half_tiles(tmp_path / "resumed", **settings).state_dict()
    assert len(calls) == 7
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_divergent_training_is_reported_as_collapse(tmp_path):
    with pytest.raises(InputError, match="adversarial training collapsed, so no model was saved: the mean absolute"):
        train_on_half_tiles(tmp_path, **ADVERSARIAL_SETTINGS, learning_rate=0.5)


def test_constant_output_is_reported_as_collapse(batch, monkeypatch):
    bridge = create_bridge(**ADVERSARIAL_SETTINGS)
    latents = bridge.encode(batch)
    monkeypatch.setattr(bridge, "predict_from_noised_target", lambda *_, **__: (torch.zeros_like(latents["prior"]), 1))
    with pytest.raises(InputError, match="the output is almost constant"):
        raise_if_collapsed(bridge, latents, [CHANCE_LOSS], Path("model"))


def test_only_sustained_discriminator_win_is_reported_as_collapse(batch):
    bridge = create_bridge(**ADVERSARIAL_SETTINGS)
    latents = bridge.encode(batch)
    winning_losses = [0.001] * adversarial.DISCRIMINATOR_LOSS_WINDOW
    chance_losses = [CHANCE_LOSS] * adversarial.DISCRIMINATOR_LOSS_WINDOW
    raise_if_collapsed(bridge, latents, winning_losses + chance_losses, Path("model"))
    with pytest.raises(InputError, match="the discriminator rejects every generated patch"):
        raise_if_collapsed(bridge, latents, chance_losses + winning_losses, Path("model"))
