"""Usage: python benchmarks/gpu.py [training] [generation] [paper]

Checks and times the GPU paths, by default all three sections. It needs no data, download, Prefect or DVC: scenes are
procedural, and networks start from random weights. It exits with status 1 if a check fails.

- training: each network's steps per second, loading included, eagerly and as a CUDA graph. The weights must be equal.
- generation: pairs per second to finished shards, in threads and in processes. The pairs must be equal.
- paper: the training step of the paper's network, and its sampling, against eager float32 PyTorch.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from generation import IS_CUDA, create_paper_bridge, measure_paper_recipe
from torch.utils.data import default_collate

from cd_eval.detectors import get_detector_spec, list_detectors
from cd_eval.train import train_detector
from changebridge.data.ingest import ingest
from changebridge.data.scenes import write_scenes
from changebridge.data.store import Store
from changebridge.settings import load_settings
from changebridge.synthesis.bridge_inputs import build_full_tile_inputs
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge.training.cuda_graph import GRAPHS_VARIABLE
from changebridge.training.loop import ACCELERATOR_SYNC_INTERVAL, Objective, Trainer, TrainingConfig
from changebridge.utils.devices import autocast, get_precision, resolve_device, use_deterministic_algorithms
from changebridge.utils.executors import get_cpu_count
from changebridge.utils.processes import get_default_process_count, map_in_processes

SECTIONS = ("training", "generation", "paper")
# Without a GPU, the sizes only exercise this script.
STEP_COUNT = 4 * ACCELERATOR_SYNC_INTERVAL if IS_CUDA else 3
THREADED_PAIR_COUNT = 256 if IS_CUDA else 4
PAIR_COUNT = 8192 if IS_CUDA else 8
PAPER_BATCH_SIZE = 16 if IS_CUDA else 1
PAPER_WARMUP_STEP_COUNT = 5 if IS_CUDA else 0
PAPER_STEP_COUNT = 20 if IS_CUDA else 1
GENERATOR_OVERRIDES = {
    "scout": {"pretrained": False, "steps": STEP_COUNT, "foundation_rounds": 1},
    "bridge": {"steps": STEP_COUNT},
    # A barely trained pseudo-labeler would reject at random. Every pair is still scored.
    "synthesis": {"gate": 0},
}


@contextmanager
def record_step_rates() -> Iterator[dict[str, float]]:
    """Yield a mapping that receives the steps per second of each network class that is trained in the block.

    A rate spans the first to the last reading of the losses, at which the host waits for the device.
    """
    rates: dict[str, float] = {}
    first_readings: dict[int, tuple[int, float]] = {}
    record_losses = Trainer.record_losses

    def record_rate(trainer: Trainer, output_directory: Path) -> None:
        is_first_reading = not trainer.history.losses
        record_losses(trainer, output_directory)
        if is_first_reading:
            first_readings[id(trainer)] = trainer.completed_steps, time.perf_counter()
            return
        first_step, start_time = first_readings[id(trainer)]
        step_rate = (trainer.completed_steps - first_step) / (time.perf_counter() - start_time)
        rates[type(trainer.network).__name__] = step_rate

    with patch.object(Trainer, "record_losses", record_rate):
        yield rates


def read_files(directory: Path, pattern: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in directory.glob(pattern)}


def measure_stage_training(name: str, stage: Callable[[Path], Path], directory: Path) -> bool:
    """Print a row for each network that `stage` trains, and return whether CUDA graphs leave the weights unchanged."""
    with patch.dict(os.environ, {GRAPHS_VARIABLE: "0"}), record_step_rates() as eager_rates:
        expected = read_files(stage(directory / f"{name}-eager"), "*.safetensors")
    with patch.dict(os.environ, {GRAPHS_VARIABLE: "1"}), record_step_rates() as graph_rates:
        is_equal = read_files(stage(directory / name), "*.safetensors") == expected
    for network_name, graph_rate in graph_rates.items():
        label = network_name if len(graph_rates) > 1 else name
        print(f"| {label} | {eager_rates[network_name]:.0f} | {graph_rate:.0f} | {is_equal} |", flush=True)
    return is_equal


def measure_training(store: Path, directory: Path) -> bool:
    print("\n| Network | Eager steps per second | With a CUDA graph | Equal weights |\n|---|---|---|---|")
    stages = {"generator": partial(train, store, settings=load_settings(changes=GENERATOR_OVERRIDES))}
    for name in list_detectors() if IS_CUDA else ["tiny"]:
        if not get_detector_spec(name).is_external:
            overrides = {"detector": {"name": name, "steps": STEP_COUNT, "pretrained": False, "validations": 0}}
            stages[name] = partial(train_detector, store, settings=load_settings(changes=overrides))
    results = [measure_stage_training(name, stage, directory) for name, stage in stages.items()]
    return all(results)


def measure_generation(store: Path, directory: Path) -> bool:
    """Print the generation rates, and return whether threads and processes generate the same first pair."""
    settings = load_settings(changes=GENERATOR_OVERRIDES)
    model = train(store, directory / "generator", settings)
    print("\n| Generation | Pairs | Pairs per second, start-up included | Second half only |\n|---|---|---|---|")
    cases = {
        "Threads": (THREADED_PAIR_COUNT, None),
        f"{get_default_process_count()} processes": (PAIR_COUNT, map_in_processes),
    }
    first_pairs = []
    for name, (pair_count, executor) in cases.items():
        start_time = time.perf_counter()
        output_directory = generate(store, directory / name, settings, model=model, count=pair_count, spread=executor)
        overall_rate = pair_count / (time.perf_counter() - start_time)
        shards = Store(output_directory).manifest.shards
        write_times = sorted((output_directory / shard_name).stat().st_mtime for shard_name in shards)
        late_times = write_times[len(write_times) // 2 :]
        late_rate = ""
        if executor and len(late_times) > 1:
            late_rate = f"{pair_count / len(shards) * (len(late_times) - 1) / (late_times[-1] - late_times[0]):.0f}"
        print(f"| {name} | {pair_count} | {overall_rate:.0f} | {late_rate} |", flush=True)
        first_pairs.append(Store(output_directory).get_split("train")[0].to_tar_members())
        shutil.rmtree(output_directory)
    return first_pairs[0] == first_pairs[1]


def measure_step_seconds(run_step: Callable[[], None]) -> float:
    synchronize = torch.cuda.synchronize if IS_CUDA else torch.cpu.synchronize
    for _ in range(PAPER_WARMUP_STEP_COUNT):
        run_step()
    synchronize()
    start_time = time.perf_counter()
    for _ in range(PAPER_STEP_COUNT):
        run_step()
    synchronize()
    return (time.perf_counter() - start_time) / PAPER_STEP_COUNT


def measure_paper_training(store: Path, directory: Path) -> None:
    """Print the seconds per training step of the paper's network. Only our step includes the EMA update."""
    device = resolve_device()
    bridge = create_paper_bridge(directory).train()
    layers = Store(store).get_split("train")[0].layers
    inputs = build_full_tile_inputs(layers, "layout", 4)
    example = {**inputs, "target": layers["post"], "valid": inputs["inpaint_mask"]}
    writable_example = {name: array.copy() for name, array in example.items()}
    batch = {name: tensor.to(device) for name, tensor in default_collate([writable_example] * PAPER_BATCH_SIZE).items()}
    with torch.no_grad(), autocast(device):
        latents = {name: tensor.float().contiguous() for name, tensor in bridge.encode(batch).items()}
    optimizer = torch.optim.AdamW([parameter for parameter in bridge.parameters() if parameter.requires_grad], 1e-5)

    def run_eager_step(encodes_images: bool) -> None:
        with torch.no_grad():
            step_latents = bridge.encode(batch) if encodes_images else latents
        optimizer.zero_grad()
        bridge.compute_loss(step_latents).backward()
        optimizer.step()

    step_seconds = {
        "Eager float32, encoding each batch": measure_step_seconds(partial(run_eager_step, True)),
        "Eager float32, cached latents": measure_step_seconds(partial(run_eager_step, False)),
    }
    optimizer.state.clear()
    config = TrainingConfig(1000, PAPER_BATCH_SIZE, 1e-5, 0.2, seed=0, ema_decay=0.995)
    with patch.dict(os.environ, {GRAPHS_VARIABLE: "1"}), use_deterministic_algorithms(device):
        trainer = Trainer([Objective("main", bridge, bridge.compute_loss)], config, device)
        step_seconds["Ours"] = measure_step_seconds(partial(trainer.run_step, latents))
    print(f"\n| The paper's training step, batch {PAPER_BATCH_SIZE} | Milliseconds | Multiple of ours |\n|---|---|---|")
    for name, seconds in step_seconds.items():
        print(f"| {name} | {1000 * seconds:.0f} | {seconds / step_seconds['Ours']:.2f} |", flush=True)


def ingest_procedural_scenes(directory: Path) -> Path:
    """Return a store of 64 training tiles and a pool of 64."""
    pool = write_scenes(directory / "pool-scenes", 1, size=1024) / "train"
    shutil.rmtree(pool / "label")
    return ingest(write_scenes(directory / "scenes", 0, size=1024), directory / "store", pool=pool)


def main(directory: Path, sections: list[str]) -> int:
    if set(sections) - set(SECTIONS):
        sys.exit(__doc__)
    start_time = time.perf_counter()
    os.environ["CHANGEBRIDGE_CACHE"] = str(directory / "cache")
    device_name = torch.cuda.get_device_name() if IS_CUDA else "CPU"
    precision = get_precision(resolve_device())
    print(f"{device_name} in {precision}, {get_cpu_count()} cores, PyTorch {torch.__version__}")
    store = ingest_procedural_scenes(directory)
    failures = []
    if "training" in sections and not measure_training(store, directory):
        failures.append("CUDA graphs changed the trained weights")
    if "generation" in sections and not measure_generation(store, directory):
        failures.append("threads and processes generated different pairs")
    if "paper" in sections:
        measure_paper_training(store, directory)
        print("\n| The paper's sampling | Pairs per second | Speedup | Note |\n|---|---|---|---|")
        measure_paper_recipe(store, directory, with_compilation=False)
    print(f"\nFinished in {time.perf_counter() - start_time:.0f} s", *failures, sep="\nFAILED: ")
    return int(bool(failures))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        sys.exit(main(Path(temporary_directory), sys.argv[1:] or list(SECTIONS)))
