"""The training loop of every network, on Lightning Fabric.

A step is a pure function of the training state, the seed and its index, so a resumed run gives the same bytes.

With several devices, a step samples the same examples as with one. The result still depends on the device count
through rounding, through the noise and dropout that each rank draws, and, on CPUs, where PyTorch has no
SyncBatchNorm, through per-rank batch statistics.
"""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from changebridge.errors import InputError
from changebridge.ranks import broadcast_state_dict, get_rank, get_world_size, is_rank_zero, sum_over_ranks
from changebridge.settings.base import Schedule
from changebridge.training.batches import StepDataset, iterate_batches
from changebridge.training.checkpoint import Checkpoint
from changebridge.training.cuda_graph import GraphedStep, are_graphs_enabled
from changebridge.training.schedules import compute_ema_decay, compute_learning_rate_factor
from changebridge.utils.devices import (
    autocast,
    get_module_device,
    get_precision,
    move_to_device,
    translate_out_of_memory,
    use_deterministic_algorithms,
)
from changebridge.utils.executors import create_progress_bar
from changebridge.utils.output_directory import TEMPORARY_DIRECTORY_NAME

if TYPE_CHECKING:
    from lightning.fabric import Fabric

type Batch = dict[str, Tensor]
type ExampleSampler = Callable[[np.random.Generator], Mapping[str, Any]]
type LossFunction = Callable[[Batch], Tensor]

CHECKPOINT_SECONDS = 60
# Reading a loss makes the host wait for the accelerator, so losses are read once in this many steps.
ACCELERATOR_SYNC_INTERVAL = 25


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of one training run with AdamW.

    Attributes:
        batch_size: Examples in a step, summed over all devices.
        ema_decay: If positive, the trained network receives the exponential moving average of its parameters.
        learning_rate_multipliers: Factors on `learning_rate`, by the name of a direct submodule of the network.
        phase: Index of this run among several in one output directory. Each has its own checkpoint and random stream.
        is_last_phase: If false, the final state is checkpointed, so that resuming a later phase skips this one.
        is_capturable: Whether the losses meet the requirements of `GraphedStep`, which is then used on one CUDA device.
    """

    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int
    schedule: Schedule = "cosine"
    ema_decay: float = 0.0
    warmup_fraction: float = 0.05
    learning_rate_multipliers: Mapping[str, float] = field(default_factory=dict)
    phase: int = 0
    is_last_phase: bool = True
    betas: tuple[float, float] = (0.9, 0.999)
    is_capturable: bool = True

    def get_step_seed(self, step: int) -> tuple[int, int]:
        return self.seed, step + (self.phase << 31)

    def compute_learning_rate(self, step: int) -> float:
        factor = compute_learning_rate_factor(self.schedule, step, self.step_count, self.warmup_fraction)
        return self.learning_rate * factor


@dataclass(frozen=True)
class Objective:
    """A network with its own loss and optimizer, such as a discriminator."""

    name: str
    network: nn.Module
    compute_loss: LossFunction
    learning_rate_multiplier: float = 1.0


@dataclass
class History:
    """What a training run measured.

    Attributes:
        losses: The main network's loss at each step, averaged over ranks.
        scores: Validation scores, by the number of completed steps.
        auxiliary_losses: The loss at each step, by the name of the auxiliary objective.
    """

    losses: list[float] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    auxiliary_losses: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Validation:
    """Scores the network at `count` even intervals. The weights with the highest score are kept."""

    count: int
    compute_score: Callable[[], float]
    report_history: Callable[[History], None]

    def is_due(self, completed_steps: int, step_count: int) -> bool:
        return completed_steps * self.count // step_count > (completed_steps - 1) * self.count // step_count


class _LossModule(nn.Module):
    """Exposes an objective's loss as `forward`, the only method whose gradients DDP synchronizes."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        super().__init__()
        self.network = objective.network
        self.compute_loss = objective.compute_loss
        self.device = device

    def forward(self, batch: Batch) -> Tensor:
        with autocast(self.device):
            return self.compute_loss(batch)


def _create_fabric(device: torch.device) -> Fabric:
    """Attach to the processes that `ranks.on_devices` started, if any."""
    # Lightning takes seconds to import, and inference does not need it.
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy

    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    world_size = get_world_size()
    fabric = Fabric(
        accelerator=device.type,
        devices=world_size,
        strategy=DDPStrategy(find_unused_parameters=True) if world_size > 1 else SingleDeviceStrategy(device),
        # Otherwise Lightning treats the independent workers of a SLURM job as ranks.
        plugins=[LightningEnvironment()],
    )
    fabric.launch()
    return fabric


def _create_optimizer(objective: Objective, config: TrainingConfig) -> torch.optim.Optimizer:
    parameters_by_multiplier: dict[float, list[Tensor]] = defaultdict(list)
    for name, parameter in objective.network.named_parameters():
        if parameter.requires_grad:
            submodule_multiplier = config.learning_rate_multipliers.get(name.partition(".")[0], 1.0)
            parameters_by_multiplier[objective.learning_rate_multiplier * submodule_multiplier].append(parameter)
    groups = [{"params": group, "multiplier": multiplier} for multiplier, group in parameters_by_multiplier.items()]
    return torch.optim.AdamW(groups, config.learning_rate, config.betas, weight_decay=config.weight_decay, fused=True)


class Trainer:
    """The state of a training run, and the operations on it. The first objective is the main network's."""

    def __init__(self, objectives: Sequence[Objective], config: TrainingConfig, device: torch.device) -> None:
        self.objectives = objectives
        self.config = config
        self.network = objectives[0].network
        self.fabric = _create_fabric(device)
        for objective in objectives:
            if device.type == "cuda" and get_world_size() > 1:
                from timm.layers import convert_sync_batchnorm  # PyTorch's drops the activation of timm's BatchNormAct.

                convert_sync_batchnorm(objective.network)
            move_to_device(objective.network, device).train()
        self.loss_modules = [self.fabric.setup_module(_LossModule(objective, device)) for objective in objectives]
        self.optimizers = [_create_optimizer(objective, config) for objective in objectives]
        self.parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self.ema_parameters = [parameter.detach().clone() for parameter in self.parameters] if config.ema_decay else []
        self.best_state_dict: dict[str, Tensor] = {}
        self.history = History()
        self.pending_losses: list[Tensor] = []
        self.device = device
        self.graphed_step = None
        if config.is_capturable and are_graphs_enabled(device) and get_world_size() == 1:
            self.graphed_step = GraphedStep(self._update_networks, device)

    @property
    def completed_steps(self) -> int:
        return len(self.history.losses) + len(self.pending_losses)

    def _set_learning_rate(self, learning_rate: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group_rate = learning_rate * group["multiplier"]
                if self.device.type != "cuda":
                    group["lr"] = group_rate
                    continue
                # A CUDA graph can read the rate only from a tensor on the device.
                if not group["capturable"]:
                    group |= {"lr": torch.empty((), device=self.device), "capturable": True}
                group["lr"].fill_(group_rate)

    def _update_networks(self, batch: Batch) -> Tensor:
        """Update each objective's network in turn, and return their losses, (N,) float32."""
        losses = []
        for loss_module, optimizer in zip(self.loss_modules, self.optimizers, strict=True):
            optimizer.zero_grad()
            loss = loss_module(batch)
            self.fabric.backward(loss)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
                optimizer.step()
            losses.append(loss.detach().float().reshape(()))
        return torch.stack(losses)

    def run_step(self, batch: Batch) -> None:
        """Update each objective's network in turn, then the EMA, without synchronizing with the host."""
        step = self.completed_steps
        step_rng = np.random.default_rng(self.config.get_step_seed(step))
        torch.manual_seed(int(step_rng.integers(2**63)) + get_rank())
        self._set_learning_rate(self.config.compute_learning_rate(step))
        self.pending_losses.append((self.graphed_step or self._update_networks)(batch))
        if self.ema_parameters:
            update_ema = get_ema_multi_avg_fn(compute_ema_decay(self.config.ema_decay, self.completed_steps))
            update_ema(self.ema_parameters, self.parameters, None)

    def record_losses(self, output_directory: Path) -> None:
        """Move the pending losses to `history`, and raise `InputError` if one is not finite. All ranks must call it."""
        mean_losses = sum_over_ranks(torch.stack(self.pending_losses)) / get_world_size()
        self.pending_losses.clear()
        for step_losses in mean_losses.tolist():
            for loss in step_losses:
                if not math.isfinite(loss):
                    raise InputError(
                        f"{output_directory}: the loss is {loss} at step {self.completed_steps}; "
                        f"lower learning_rate from {self.config.learning_rate}"
                    )
            self.history.losses.append(step_losses[0])
            for objective, loss in zip(self.objectives[1:], step_losses[1:], strict=True):
                self.history.auxiliary_losses.setdefault(objective.name, []).append(loss)

    def run_validation(self, validation: Validation) -> None:
        self.network.eval()
        score = validation.compute_score()
        self.network.train()
        self.history.scores[self.completed_steps] = score
        if score == max(self.history.scores.values()):
            self.best_state_dict = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        if is_rank_zero():
            validation.report_history(self.history)

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": [objective.network.state_dict() for objective in self.objectives],
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "ema_parameters": self.ema_parameters,
            "best_state_dict": self.best_state_dict,
            "history": vars(self.history),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for objective, network_state in zip(self.objectives, state["networks"], strict=True):
            objective.network.load_state_dict(network_state)
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            for group in optimizer_state["param_groups"]:
                group["capturable"] = False  # A checkpoint from a GPU may be resumed on a CPU.
            optimizer.load_state_dict(optimizer_state)
        self.ema_parameters = self.fabric.to_device(state["ema_parameters"])
        self.best_state_dict = state["best_state_dict"]
        self.history = History(**state["history"])

    @torch.no_grad()
    def load_final_weights(self) -> None:
        """Give the main network its best-scoring weights or else its EMA, identically on every rank."""
        if self.best_state_dict:
            self.network.load_state_dict(self.best_state_dict)
        elif self.ema_parameters:
            for parameter, ema_parameter in zip(self.parameters, self.ema_parameters, strict=True):
                parameter.copy_(ema_parameter)
        broadcast_state_dict(self.network)
        self.graphed_step = None  # It refers to this object, so only the garbage collector would free its memory.
        self.network.zero_grad()
        self.network.eval()


def _open_checkpoint(config: TrainingConfig, output_directory: Path) -> Checkpoint:
    return Checkpoint(output_directory / TEMPORARY_DIRECTORY_NAME / f"checkpoint-{config.phase}.pt", CHECKPOINT_SECONDS)


def restore_finished_phase(network: nn.Module, config: TrainingConfig, output_directory: Path) -> bool:
    """Return whether a phase without EMA or validation has finished. If so, leave `network` as `train_network` did.

    A caller can then skip preparing that phase's examples.
    """
    state = _open_checkpoint(config, output_directory).load()
    if not state or len(state["history"]["losses"]) < config.step_count:
        return False
    move_to_device(network, get_module_device(network)).eval().load_state_dict(state["networks"][0])
    return True


def train_network(
    network: nn.Module,
    compute_loss: LossFunction,
    sample_example: ExampleSampler,
    config: TrainingConfig,
    output_directory: Path,
    validation: Validation | None = None,
    *,
    auxiliary_objectives: Sequence[Objective] = (),
) -> History:
    """Train `network` in place, and leave it in eval mode. It trains on the device that its weights are on.

    Args:
        network: The network whose parameters `compute_loss` depends on.
        compute_loss: Returns the scalar loss of a batch. It runs under autocast, and should avoid host synchronization.
        sample_example: Returns one example as a mapping of arrays, using only the random generator that it is given.
        config: The hyperparameters.
        output_directory: A locked output directory. Training resumes from the checkpoint in it, if there is one.
        validation: How to select the best weights. Without it, the last weights or their EMA are kept.
        auxiliary_objectives: Further networks. Each step updates them on the same batch, in order, after `network`.

    Raises:
        InputError: The batch does not divide among the devices or fit in memory, or a loss is not finite.
    """
    device = get_module_device(network)
    if config.batch_size % get_world_size():
        raise InputError(f"batch is {config.batch_size}, expected a multiple of the {get_world_size()} devices")
    checkpoint = _open_checkpoint(config, output_directory)
    dataset = StepDataset(sample_example, config.get_step_seed, config.batch_size)
    sync_interval = 1 if device.type == "cpu" else ACCELERATOR_SYNC_INTERVAL
    description = f"{output_directory.name}: training on {device} in {get_precision(device)}"

    with (
        translate_out_of_memory(str(output_directory), f"lower the batch of {config.batch_size}, or the crop"),
        use_deterministic_algorithms(device),
    ):
        trainer = Trainer([Objective("main", network, compute_loss), *auxiliary_objectives], config, device)
        if state := checkpoint.load():
            trainer.load_state_dict(state)
        steps = range(trainer.completed_steps, config.step_count)
        with (
            closing(iterate_batches(dataset, steps, device)) as batches,
            create_progress_bar(description, config.step_count, steps.start) as progress,
        ):
            for completed_steps, batch in enumerate(batches, steps.start + 1):
                trainer.run_step(batch)
                progress.update()
                is_validation_due = validation and validation.is_due(completed_steps, config.step_count)
                if is_validation_due or completed_steps % sync_interval == 0 or completed_steps == config.step_count:
                    trainer.record_losses(output_directory)
                    if validation and is_validation_due:
                        trainer.run_validation(validation)
                    if is_rank_zero() and checkpoint.is_due():
                        checkpoint.save(trainer.state_dict())
    if is_rank_zero() and not config.is_last_phase:
        checkpoint.save(trainer.state_dict())
    trainer.load_final_weights()
    return trainer.history
