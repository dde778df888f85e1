"""Training batches. Each is a pure function of its step's seed, so loader processes do not affect the result."""

import os
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from changebridge.errors import InputError
from changebridge.ranks import get_rank, get_world_size
from changebridge.utils.executors import allow_child_processes, get_cpu_count

MAX_LOADER_PROCESSES = 12


@dataclass
class StepDataset(Dataset):
    """Maps the index of a step to this rank's part of that step's batch.

    Each example has its own random generator, so the ranks together sample the same batch for any device count.
    """

    sample_example: Callable[[np.random.Generator], Mapping[str, Any]]
    get_step_seed: Callable[[int], tuple[int, ...]]
    batch_size: int

    def __getitem__(self, step: int) -> dict[str, Tensor] | InputError:
        example_indices = range(get_rank(), self.batch_size, get_world_size())
        generators = [np.random.default_rng((*self.get_step_seed(step), index)) for index in example_indices]
        try:
            return default_collate([self.sample_example(rng) for rng in generators])
        except InputError as error:
            return error  # If a loader process raised it, DataLoader would embed a traceback in the message.


def get_loader_process_count(device: torch.device) -> int:
    """Return 0 on a CPU, where loader processes would compete with the network, and on platforms without `fork`."""
    if device.type != "cuda" or not hasattr(os, "fork"):
        return 0
    return min(get_cpu_count() - 1, MAX_LOADER_PROCESSES)


def iterate_batches(dataset: StepDataset, steps: range, device: torch.device) -> Generator[dict[str, Tensor]]:
    """Yield the batch of each step on `device`. For a GPU, batches are prefetched into pinned memory."""
    process_count = get_loader_process_count(device)
    if process_count:
        allow_child_processes()
    is_pinned = device.type == "cuda"
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=steps,
        num_workers=process_count,
        pin_memory=is_pinned,
        # Other start methods pickle `sample_example`, which may be a closure, and import PyTorch in each process.
        multiprocessing_context="fork" if process_count else None,
    )
    for batch in loader:
        if isinstance(batch, InputError):
            raise batch
        yield {name: tensor.to(device, non_blocking=is_pinned) for name, tensor in batch.items()}
