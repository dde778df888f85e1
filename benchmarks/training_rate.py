"""Usage: python benchmarks/training_rate.py RECIPE:NETWORK...

Measures training steps per second, loading included, on procedural scenes. NETWORK is a detector's name, or `bridge`.
Time does not depend on weights, so detectors and the autoencoder get random ones.
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from generation import IS_CUDA, write_vqgan

from cd_eval.train import train_detector
from changebridge.data.ingest import ingest
from changebridge.data.scenes import write_scenes
from changebridge.settings import load_settings
from changebridge.synthesis.train import train
from changebridge.training.loop import Trainer

STEP_COUNT = 120


def measure_step_rate(store: Path, directory: Path, recipe: str, network: str) -> float:
    """Return the steps per second between the last loss reading of the first half of training and the final one.

    The host waits for the device at those readings, and the first half includes the initialization of kernels.
    """
    completion_times, record_losses = {}, Trainer.record_losses

    def record_completion_time(trainer: Trainer, output_directory: Path) -> None:
        record_losses(trainer, output_directory)
        completion_times[trainer.completed_steps] = time.perf_counter()

    if network == "bridge":
        stage = train
        overrides = {"bridge.steps": STEP_COUNT, "bridge.epochs": None, "scout.steps": 0}
        if recipe == "paper":
            overrides["bridge.codec"] = str(write_vqgan(directory))
    else:
        stage = train_detector
        overrides = {"detector": {"name": network, "steps": STEP_COUNT, "pretrained": False, "validations": 0}}
    with patch.object(Trainer, "record_losses", record_completion_time), TemporaryDirectory() as output_directory:
        stage(store, Path(output_directory), load_settings(recipe, changes=overrides))
    first_step = max(step for step in completion_times if step <= STEP_COUNT // 2)
    last_step = max(completion_times)
    return (last_step - first_step) / (completion_times[last_step] - completion_times[first_step])


def main(directory: Path, cases: list[str]) -> None:
    os.environ["CHANGEBRIDGE_CACHE"] = str(directory / "cache")
    store = ingest(write_scenes(directory / "scenes", 0), directory / "store")
    for case in cases:
        recipe, _, network = case.partition(":")
        row = f"| {case} | {measure_step_rate(store, directory, recipe, network):.1f} |"
        if IS_CUDA:
            row += f" {torch.cuda.max_memory_allocated() / 1e9:.1f} GB |"
            torch.cuda.reset_peak_memory_stats()
        print(row, flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), sys.argv[1:])
