import multiprocessing
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from changebridge.errors import InputError
from changebridge.training import batches, checkpoint, loop
from changebridge.training.loop import Objective, TrainingConfig, Validation, train_network
from changebridge.utils.output_directory import TEMPORARY_DIRECTORY_NAME, lock_output_directory

CONFIG = TrainingConfig(step_count=10, batch_size=4, learning_rate=0.1, weight_decay=0.01, seed=0)


class InterruptionError(Exception):
    pass


def sample_example(rng):
    return {"x": rng.random(2, np.float32)}


def train_linear(directory, config=CONFIG, interrupt_at=None, observed_weights=None, sample=sample_example):
    """Train a linear layer against a second one that imitates it, and return its weight."""
    torch.manual_seed(0)
    network, imitator = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    observed_weights = [] if observed_weights is None else observed_weights

    def compute_loss(batch):
        if len(observed_weights) == interrupt_at:
            raise InterruptionError
        observed_weights.append(network.weight.detach().cpu().clone())
        target = imitator(batch["x"]).detach() + torch.randn(1, device=batch["x"].device)
        return (network(batch["x"]).float() - target).square().mean()

    def compute_imitator_loss(batch):
        return (imitator(batch["x"]).float() - network(batch["x"]).detach()).square().mean()

    objective = Objective("imitator", imitator, compute_imitator_loss)
    with lock_output_directory(directory, "test", {}):
        train_network(network, compute_loss, sample, config, directory, auxiliary_objectives=[objective])
    return network.weight.detach().cpu()


@pytest.fixture
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "ACCELERATOR_SYNC_INTERVAL", 1)


def test_resumed_run_equals_uninterrupted_run(tmp_path, checkpoint_every_step):
    config, observed_weights = replace(CONFIG, ema_decay=0.9), []
    with pytest.raises(InterruptionError):
        train_linear(tmp_path / "resumed", config, interrupt_at=6)
    actual = train_linear(tmp_path / "resumed", config, observed_weights=observed_weights)
    assert len(observed_weights) == 4
    assert torch.equal(actual, train_linear(tmp_path / "uninterrupted", config))


@pytest.mark.parametrize("corruption", ["truncation", "bit flip", "older format"])
def test_unusable_checkpoint_is_reported_and_training_restarts(
    tmp_path, monkeypatch, checkpoint_every_step, corruption
):
    warnings, observed_weights = [], []
    monkeypatch.setattr(checkpoint.logger, "warning", warnings.append)
    with pytest.raises(InterruptionError):
        train_linear(tmp_path / "resumed", interrupt_at=6)
    path = tmp_path / "resumed" / TEMPORARY_DIRECTORY_NAME / "checkpoint-0.pt"
    content = bytearray(path.read_bytes())
    weight = torch.load(path)["state"]["networks"][0]["weight"].cpu()
    content[content.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(content[: len(content) // 2] if corruption == "truncation" else content)
    if corruption == "older format":
        torch.save({"network": {"weight": weight}}, path)

    actual = train_linear(tmp_path / "resumed", observed_weights=observed_weights)

    assert torch.equal(actual, train_linear(tmp_path / "uninterrupted"))
    assert len(observed_weights) == 10
    (warning,) = warnings
    assert warning.startswith(f"{path}: checkpoint")


@pytest.mark.parametrize(("write_seconds", "expected_steps"), [(1, [3, 6, 9, 12]), (9, [3, 11])])
def test_checkpoint_interval_grows_with_write_time(tmp_path, monkeypatch, write_seconds, expected_steps):
    observed_weights, saved_steps = [], []
    clock = SimpleNamespace(monotonic=lambda: 25 * len(observed_weights) + write_seconds * len(saved_steps))
    monkeypatch.setattr(loop, "ACCELERATOR_SYNC_INTERVAL", 1)
    monkeypatch.setattr(checkpoint, "time", clock)
    monkeypatch.setattr(torch, "save", lambda *_: saved_steps.append(len(observed_weights)))
    train_linear(tmp_path, replace(CONFIG, step_count=12), observed_weights=observed_weights)
    assert saved_steps == expected_steps


def test_each_objective_has_its_own_learning_rate_and_losses(tmp_path):
    network, auxiliary = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    torch.nn.init.zeros_(auxiliary.weight)
    config = replace(CONFIG, step_count=3, weight_decay=0, schedule="constant")
    objective = Objective("auxiliary", auxiliary, lambda _: -auxiliary.weight.sum(), learning_rate_multiplier=0.5)
    with lock_output_directory(tmp_path, "test", {}):
        history = train_network(
            network, lambda _: network.weight.sum(), sample_example, config, tmp_path, auxiliary_objectives=[objective]
        )
    # With a constant gradient, Adam moves a parameter by exactly the learning rate.
    assert history.losses == pytest.approx([0, -0.1, -0.2])
    assert history.auxiliary_losses == {"auxiliary": pytest.approx([0, -0.05, -0.1])}
    assert auxiliary.weight.item() == pytest.approx(0.15)


def test_out_of_memory_error_names_batch_size(tmp_path):
    with pytest.raises(InputError, match="too little memory; lower the batch of 4"):
        train_network(torch.nn.Linear(2, 1), lambda _: torch.empty(2**58), sample_example, CONFIG, tmp_path)


@pytest.mark.parametrize("process_count", [0, 1])
def test_input_error_from_sampler_keeps_its_message(tmp_path, monkeypatch, process_count):
    def raise_input_error(_):
        raise InputError("train-000000.tar: is truncated")

    monkeypatch.setattr(batches, "get_loader_process_count", lambda _: process_count)
    with pytest.raises(InputError) as caught:
        train_linear(tmp_path, sample=raise_input_error)
    assert str(caught.value) == "train-000000.tar: is truncated"


def test_loader_processes_start_in_daemonic_process_and_do_not_change_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "get_loader_process_count", lambda _: 0)
    expected = train_linear(tmp_path / "in-process")
    monkeypatch.setattr(batches, "get_loader_process_count", lambda _: 2)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert torch.equal(train_linear(tmp_path / "loader-processes"), expected)


def test_training_does_not_replace_sigterm_handler(tmp_path):
    network, handlers = torch.nn.Linear(2, 1), set()

    def compute_loss(_):
        handlers.add(signal.getsignal(signal.SIGTERM))
        return network.weight.sum()

    expected = signal.getsignal(signal.SIGTERM)
    train_network(network, compute_loss, sample_example, CONFIG, tmp_path)
    assert handlers == {expected}


def test_final_weights_are_exponential_moving_average(tmp_path):
    observed_weights = []
    last_weight = train_linear(tmp_path / "plain", observed_weights=observed_weights)
    expected = observed_weights[0]
    for step, weight in enumerate([*observed_weights[1:], last_weight], 1):
        expected = torch.lerp(weight, expected, min(0.2, step / (step + 9)))
    torch.testing.assert_close(train_linear(tmp_path / "averaged", replace(CONFIG, ema_decay=0.2)), expected)


def test_non_finite_loss_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"the loss is (nan|inf) at step 0; lower learning_rate"):
        train_linear(tmp_path, replace(CONFIG, learning_rate=1e30))


def test_validation_keeps_best_scoring_weights(tmp_path):
    network, observed_weights, scores = torch.nn.Linear(2, 1), [], iter([1, 5, 2])

    def compute_score():
        observed_weights.append(network.weight.detach().cpu().clone())
        return next(scores)

    validation = Validation(3, compute_score, lambda _: None)
    history = train_network(
        network, lambda batch: network(batch["x"]).sum(), sample_example, CONFIG, tmp_path, validation
    )
    assert history.scores == {4: 1, 7: 5, 10: 2}
    assert torch.equal(network.weight.cpu(), observed_weights[1])
    assert not torch.equal(observed_weights[1], observed_weights[2])


@pytest.mark.parametrize(
    ("schedule", "warmup_fraction", "expected"),
    [
        ("linear", 0.025, {499: 0.5, 1000: 1, 20_500: 0.5, 40_000: 0}),
        ("cosine", 0, {0: 1, 20_000: 0.5, 40_000: 0}),
        ("constant", 0.025, {0: 1, 39_999: 1}),
    ],
)
def test_learning_rate_follows_schedule(schedule, warmup_fraction, expected):
    config = replace(CONFIG, step_count=40_000, learning_rate=1, schedule=schedule, warmup_fraction=warmup_fraction)
    assert {step: config.compute_learning_rate(step) for step in expected} == pytest.approx(expected)
