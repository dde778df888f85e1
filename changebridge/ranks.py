"""Data-parallel training on one machine: every rank runs the whole stage, and only rank 0 writes."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, distributed, multiprocessing, nn

from changebridge.errors import InputError
from changebridge.utils.devices import DEVICE_VARIABLE, resolve_device
from changebridge.utils.executors import CORES_VARIABLE, allow_child_processes, get_cpu_count
from changebridge.utils.output_directory import lock_output_directory


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_rank_zero() -> bool:
    return get_rank() == 0


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Sum a floating-point `tensor` elementwise over all ranks, each of which must call this function.

    For a loss that is a function of such sums, the gradient that DDP averages equals the single-device gradient.
    """
    world_size = get_world_size()
    if world_size == 1:
        return tensor
    total = tensor.detach().clone()
    distributed.all_reduce(total)
    if not tensor.requires_grad:
        return total
    # The second term is 0. Its gradient cancels DDP's division by the world size.
    return total + world_size * (tensor - tensor.detach())


def broadcast_state_dict(network: nn.Module) -> None:
    """Overwrite the parameters and buffers of `network` with those of rank 0."""
    if distributed.is_initialized():
        for tensor in network.state_dict().values():
            contiguous_tensor = tensor.contiguous()
            distributed.broadcast(contiguous_tensor, src=0)
            tensor.copy_(contiguous_tensor)


def _wait_at_barrier() -> None:
    if distributed.is_initialized():
        distributed.barrier()


@contextmanager
def lock_output_directory_on_rank_zero(
    directory: Path, output_type: str, cache_key: dict[str, Any], replace_stale: bool, *, algorithm_version: int = 1
) -> Iterator[None]:
    """Hold `lock_output_directory` on rank 0 from before any rank enters the block until all have left it."""
    with ExitStack() as stack:
        if is_rank_zero():
            lock = lock_output_directory(
                directory, output_type, cache_key, replace_stale, algorithm_version=algorithm_version
            )
            stack.enter_context(lock)
        _wait_at_barrier()
        yield
        _wait_at_barrier()


def _run_rank(
    rank: int, stage: Callable[[], object], devices: list[str], rendezvous_file: Path, errors: SimpleQueue[Exception]
) -> None:
    device = torch.device(devices[rank])
    core_count = max(get_cpu_count() // len(devices), 1)
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ |= {
        DEVICE_VARIABLE: str(device),
        CORES_VARIABLE: str(core_count),
        "LOCAL_RANK": str(rank),  # Tells Lightning that the processes already exist.
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
    }
    torch.set_num_threads(core_count)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, rendezvous_file.as_uri(), rank=rank, world_size=len(devices))
    try:
        stage()
    except (InputError, OSError) as error:
        errors.put(error)
        raise
    distributed.destroy_process_group()


def _list_rank_devices(count: int) -> list[str]:
    device = resolve_device()
    if device.type == "cpu":
        return ["cpu"] * count
    if device != torch.device("cuda", 0):
        raise InputError(f"--devices {count}: cannot be combined with {device}; select GPUs with CUDA_VISIBLE_DEVICES")
    if count > torch.cuda.device_count():
        raise InputError(f"--devices {count}: expected at most the number of GPUs, {torch.cuda.device_count()}")
    return [f"cuda:{index}" for index in range(count)]


def on_devices(stage: Callable[[], object], count: int) -> None:
    """Run a training stage with one process for each device.

    Args:
        stage: A picklable call of `train` or `train_detector`.
        count: The number of GPUs or, without a GPU, of CPU processes.

    Raises:
        InputError: `count` is out of range, the stage raised it, or a process was killed.
    """
    if count < 1:
        raise InputError(f"--devices {count}: must be at least 1")
    if count == 1:
        stage()
        return
    devices = _list_rank_devices(count)
    allow_child_processes()
    errors = multiprocessing.get_context("spawn").SimpleQueue()
    with TemporaryDirectory() as temporary_directory:
        rendezvous_file = Path(temporary_directory) / "rendezvous"
        context = multiprocessing.spawn(_run_rank, (stage, devices, rendezvous_file, errors), count, join=False)
        try:
            while not context.join():
                pass
        except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException) as error:
            if not errors.empty():
                raise errors.get() from None
            if isinstance(error, multiprocessing.ProcessExitedException):
                raise InputError(f"training {error}; rerun the command to resume from the checkpoint") from None
            raise
        finally:
            for process in context.processes:
                process.kill()
