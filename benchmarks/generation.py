"""Usage: python benchmarks/generation.py [STORE MODEL]

Compares the generation rate with that of the paper's method, on the default device. It needs no Prefect, DVC, download
or data, and fails if reduced precision or compilation changes the images, so it also serves as a check of a GPU.

Time does not depend on weights, so the paper's networks get random ones. Without STORE and MODEL, a `fast` model is
trained briefly on procedural scenes.
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from diffusers import VQModel

from changebridge.bridge.codecs import load_codec
from changebridge.bridge.conditioning import LAYOUT_PALETTE
from changebridge.bridge.model import Bridge, BridgeInputs, ConditioningSpec
from changebridge.data.ingest import ingest
from changebridge.data.scenes import write_scenes
from changebridge.data.store import Store
from changebridge.settings import load_settings
from changebridge.synthesis.bridge_inputs import build_full_tile_inputs
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge.utils.devices import PRECISION_VARIABLE, resolve_device

IS_CUDA = resolve_device().type == "cuda"
BATCH_SIZE = 32 if IS_CUDA else 1
PAIR_COUNT = 4096 if IS_CUDA else 512
PAPER_STEP_COUNT = 200
MEASURED_STEP_COUNT = 10


def write_vqgan(directory: Path) -> Path:
    """Save a randomly initialized VQGAN of the paper's size in `directory`, and return its path."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    vqgan = VQModel(**blocks, block_out_channels=(128, 256, 512), layers_per_block=2, num_vq_embeddings=8192)
    vqgan.save_pretrained(directory / "vqgan")
    return directory / "vqgan"


def create_paper_bridge(directory: Path) -> Bridge:
    settings = load_settings("paper", changes={"bridge.control": "layout"}).bridge
    bridge = Bridge(
        settings, load_codec(str(write_vqgan(directory)), device=resolve_device()), ConditioningSpec(LAYOUT_PALETTE, 0)
    )
    # A zero-initialized output layer would hide every numerical error.
    torch.nn.init.normal_(bridge.get_parameter("denoiser.unet.conv_out.weight"), std=0.01)
    return bridge.to(resolve_device()).eval()


def measure_sampling(bridge: Bridge, inputs: BridgeInputs, step_count: int) -> tuple[float, np.ndarray]:
    """Return the seconds per image, and the images, (BATCH_SIZE, H, W, 3) uint8."""
    start_time = time.perf_counter()
    images = bridge.sample_images([inputs] * BATCH_SIZE, range(BATCH_SIZE), step_count, 1.0)
    return (time.perf_counter() - start_time) / BATCH_SIZE, images


def print_row(name: str, seconds_per_pair: float, baseline_seconds: float, note: str = "") -> None:
    print(f"| {name} | {1 / seconds_per_pair:.4f} | {baseline_seconds / seconds_per_pair:.1f} | {note} |", flush=True)


def measure_paper_recipe(store: Path, directory: Path, with_compilation: bool = IS_CUDA) -> float:
    """Print the rows of the paper's network, and return the baseline's seconds per pair."""
    bridge = create_paper_bridge(directory)
    inputs = build_full_tile_inputs(Store(store).get_split("train")[0].layers, "layout", 4)
    with patch.dict(os.environ, {PRECISION_VARIABLE: "float32"}):
        if IS_CUDA:
            measure_sampling(bridge, inputs, 1)  # Warmup.
        one_step_seconds, _ = measure_sampling(bridge, inputs, 1)
        seconds, expected = measure_sampling(bridge, inputs, MEASURED_STEP_COUNT)
    seconds_per_step = (seconds - one_step_seconds) / (MEASURED_STEP_COUNT - 1)
    baseline_seconds = one_step_seconds + seconds_per_step * (PAPER_STEP_COUNT - 1)
    note = f"extrapolated from 1 and {MEASURED_STEP_COUNT} steps"
    print_row(f"Eager float32, {PAPER_STEP_COUNT} steps", baseline_seconds, baseline_seconds, note)
    print_row(f"Eager float32, {MEASURED_STEP_COUNT} steps", seconds, baseline_seconds)

    def measure_variant(name: str) -> None:
        measure_sampling(bridge, inputs, 1)  # Warmup.
        seconds, actual = measure_sampling(bridge, inputs, MEASURED_STEP_COUNT)
        error = np.abs(actual.astype(int) - expected).mean()
        print_row(f"{name}, {MEASURED_STEP_COUNT} steps", seconds, baseline_seconds, f"mean error {error:.1f} of 255")
        if error > 0.5 * expected.std():
            sys.exit(f"{name}: the images differ from those of eager float32 by {error:.1f} of 255 on average")

    bridge.to(memory_format=torch.channels_last)
    measure_variant("Ours")
    if with_compilation:
        bridge.denoiser.compile()
        measure_variant("Ours, compiled")
    return baseline_seconds


def train_on_procedural_scenes(directory: Path) -> tuple[Path, Path]:
    """Return the directories of a store and of a briefly trained generator."""
    overrides = {"scout": {"pretrained": False, "steps": 100}, "bridge": {"steps": 100, "feature_backbone": None}}
    settings = load_settings(changes=overrides)
    store = ingest(write_scenes(directory / "scenes", 0), directory / "store", settings)
    return store, train(store, directory / "model", settings)


def main(directory: Path, arguments: list[str]) -> None:
    store, model = map(Path, arguments) if arguments else train_on_procedural_scenes(directory)
    device_name = torch.cuda.get_device_name() if IS_CUDA else "CPU"
    print(f"| {device_name} | Pairs per second | Speedup over the baseline | Note |")
    baseline_seconds = measure_paper_recipe(store, directory)
    settings = load_settings(changes={"synthesis.batch": BATCH_SIZE} if IS_CUDA else {})
    start_time = time.perf_counter()
    generate(store, directory / "fast", settings, model=model, count=PAIR_COUNT)
    seconds_per_pair = (time.perf_counter() - start_time) / PAIR_COUNT
    print_row(f"`fast`, {PAIR_COUNT} pairs to finished shards", seconds_per_pair, baseline_seconds)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), sys.argv[1:])
