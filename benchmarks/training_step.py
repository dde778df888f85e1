"""Measures a training step of each baseline, in our implementation and Open-CD's, and our sampler.

Usage: python benchmarks/training_step.py STORE

A step is forward, backward and AdamW on four random 256 px pairs, in each implementation's default precision. Memory
is the peak of a process that runs only those steps. Open-CD runs in the Python that CHANGEBRIDGE_OPENCD_PYTHON names.
"""

import json
import os
import resource
import runpy
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
BATCH_SIZE = 4
TILE_SIZE = 256
REPEAT_COUNT = 2
SAMPLED_BATCH_COUNT = 200


def build_native_model(name: str):
    import torch

    from cd_eval.detectors import build_detector
    from changebridge.nn.losses import Labels
    from changebridge.settings import DetectorSettings
    from changebridge.utils.devices import autocast, normalize_images, resolve_device

    device = resolve_device()
    model = build_detector(DetectorSettings(name=name, pretrained=False)).to(device, memory_format=torch.channels_last)
    pre, post = torch.randint(256, (2, BATCH_SIZE, TILE_SIZE, TILE_SIZE, 3), dtype=torch.uint8, device=device)
    mask = torch.rand(BATCH_SIZE, TILE_SIZE, TILE_SIZE, device=device) < 0.1

    def compute_loss():
        with autocast(device):
            return model.compute_loss(
                normalize_images(pre), normalize_images(post), Labels(mask, torch.ones_like(mask))
            )

    return model, compute_loss


def build_opencd_model(config: str):
    import torch
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    worker = runpy.run_path(str(REPOSITORY_ROOT / "cd_eval/detectors/opencd/worker.py"))
    model = worker["build_model"](worker["load_config"](config))
    images = list(torch.randint(256, (BATCH_SIZE, 6, TILE_SIZE, TILE_SIZE), dtype=torch.uint8))
    masks = (torch.rand(BATCH_SIZE, 1, TILE_SIZE, TILE_SIZE) < 0.1).long()

    def compute_loss():
        samples = [SegDataSample(gt_sem_seg=PixelData(data=mask)) for mask in masks]
        data = model.data_preprocessor({"inputs": images, "data_samples": samples}, True)
        return model.parse_losses(model(**data, mode="loss"))[0]

    return model, compute_loss


def measure_steps(model, compute_loss) -> None:
    """Print the parameter count, the fastest step in seconds, and the peak memory in megabytes, as JSON."""
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters())
    durations = []
    for _ in range(1 + REPEAT_COUNT):
        start_time = time.perf_counter()
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        loss.item()  # Waits for the device.
        durations.append(time.perf_counter() - start_time)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    print(json.dumps([parameter_count, min(durations[1:]), megabytes]))


def measure_sampler(store: str) -> None:
    import numpy as np

    from cd_eval.sampling import MixedPairSampler
    from changebridge.data.store import Store
    from changebridge.settings import DetectorSettings

    settings = DetectorSettings()
    sampler = MixedPairSampler(Store(store).get_split("train"), None, settings)
    start_time = time.perf_counter()
    for seed in range(SAMPLED_BATCH_COUNT * settings.batch):
        sampler(np.random.default_rng(seed))
    milliseconds = (time.perf_counter() - start_time) * 1000 / SAMPLED_BATCH_COUNT
    print(f"| a batch of crops, over the first {SAMPLED_BATCH_COUNT} | {milliseconds:.0f} ms |")


def main(store: str) -> None:
    # A child process does the import, because on Linux a child's peak memory starts from its parent's.
    script = (
        "import json; from cd_eval.detectors.opencd.backend import OPENCD_CONFIGS; "
        "print(json.dumps({name: config.path for name, config in OPENCD_CONFIGS.items()}))"
    )
    config_paths = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    print("| Model | Parameters | Step | Memory | Open-CD: parameters | Step | Memory |")
    for name, config_path in config_paths.items():
        commands = [
            [sys.executable, __file__, "native", name],
            [os.environ["CHANGEBRIDGE_OPENCD_PYTHON"], __file__, "opencd", config_path],
        ]
        cells = [name]
        for command in commands:
            parameter_count, seconds, megabytes = json.loads(subprocess.check_output(command).splitlines()[-1])
            cells += [f"{parameter_count:,}", f"{seconds:.2f} s", f"{megabytes:.0f} MB"]
        print("|", *(f"{cell} |" for cell in cells), flush=True)
    measure_sampler(store)


if __name__ == "__main__":
    if build_model := {"native": build_native_model, "opencd": build_opencd_model}.get(sys.argv[1]):
        measure_steps(*build_model(sys.argv[2]))
    else:
        main(sys.argv[1])
