from functools import partial

import numpy as np
import pytest
import torch

from changebridge.errors import InputError
from changebridge.ranks import get_rank, lock_output_directory_on_rank_zero, on_devices, sum_over_ranks
from changebridge.training.loop import Objective, TrainingConfig, train_network
from changebridge.utils.devices import DEVICE_VARIABLE, PRECISION_VARIABLE


def train_two_networks(directory):
    """Train with a loss that is a ratio of sums over the batch, as Dice is, and save each rank's results."""
    torch.manual_seed(0)
    network, auxiliary = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)

    def compute_loss(batch):
        probabilities = network(batch["x"]).sigmoid()[:, 0]
        return sum_over_ranks((probabilities * batch["x"][:, 0]).sum()) / sum_over_ranks(probabilities.sum())

    def sample_example(rng):
        return {"x": rng.random(2, np.float32)}

    objective = Objective("auxiliary", auxiliary, lambda batch: auxiliary(batch["x"]).square().mean())
    config = TrainingConfig(step_count=5, batch_size=4, learning_rate=0.1, weight_decay=0, seed=0, ema_decay=0.5)
    with lock_output_directory_on_rank_zero(directory, "test", {}, replace_stale=False):
        history = train_network(
            network, compute_loss, sample_example, config, directory, auxiliary_objectives=[objective]
        )
        results = [network.state_dict(), auxiliary.state_dict(), history.losses, history.auxiliary_losses]
        torch.save(results, directory / f"rank-{get_rank()}.pt")


def test_two_ranks_take_same_steps_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    monkeypatch.setenv(PRECISION_VARIABLE, "float32")
    on_devices(partial(train_two_networks, tmp_path / "one"), 1)
    on_devices(partial(train_two_networks, tmp_path / "two"), 2)
    expected = torch.load(tmp_path / "one" / "rank-0.pt")
    for rank in range(2):
        actual = torch.load(tmp_path / "two" / f"rank-{rank}.pt")
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("device", "count", "message"),
    [("cpu", 0, "at least 1"), ("cuda", 3, "at most the number of GPUs, 2"), ("cuda:1", 2, "CUDA_VISIBLE_DEVICES")],
)
def test_on_devices_rejects_invalid_count(monkeypatch, device, count, message):
    monkeypatch.setenv(DEVICE_VARIABLE, device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InputError, match=message):
        on_devices(print, count)
