"""Training of a bridge on a dataset of examples."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from changebridge.bridge.adversarial import ADAM_BETAS, AdversarialLoss, raise_if_collapsed
from changebridge.bridge.codecs import PixelUnshuffleCodec
from changebridge.bridge.model import Bridge, BridgeExample
from changebridge.training.loop import Batch, ExampleSampler, Objective, TrainingConfig, train_network
from changebridge.utils.cache import create_memory_map, load_or_compute_array
from changebridge.utils.devices import autocast, get_precision
from changebridge.utils.executors import create_progress_bar

CALIBRATION_EXAMPLE_COUNT = 64
ENCODING_BATCH_SIZE = 8
MIN_SIGMA_DATA = 0.01
MIN_TEXT_DEVIATION = 1e-3
# Above this many parameters, training on a CPU starts with a warning that estimates its duration.
LARGE_PARAMETER_COUNT = 50_000_000

logger = logging.getLogger(__name__)


class BridgeDataset(Protocol):
    """The training examples of a bridge. `cache_key` is JSON-serializable, and identifies the underlying data."""

    cache_key: Any

    def __len__(self) -> int: ...

    def sample_example(self, rng: np.random.Generator) -> BridgeExample:
        """Sample an augmented crop, using only `rng` for randomness."""

    def get_full_tile(self, index: int) -> BridgeExample:
        """Return the whole tile at `index`, the same on every call."""

    def sample_caption(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """Sample the embedding of one caption of the tile at `index`."""


def _collate_examples(examples: Sequence[Any], device: torch.device) -> Batch:
    return {name: tensor.to(device) for name, tensor in default_collate(list(examples)).items()}


def _write_latents(bridge: Bridge, dataset: BridgeDataset, path: Path) -> None:
    """Write a .npy file with one float16 record for each tile, whose fields are the outputs of `bridge.encode`."""
    records = None
    with create_progress_bar("encoding latents", len(dataset)) as progress:
        for start in range(0, len(dataset), ENCODING_BATCH_SIZE):
            indices = range(len(dataset))[start : start + ENCODING_BATCH_SIZE]
            with autocast(bridge.device):
                latents = bridge.encode(
                    _collate_examples([dataset.get_full_tile(index) for index in indices], bridge.device)
                )
            if not bridge.control_spec.is_spatial:
                del latents["control"]  # A caption is sampled for each example.
            if records is None:
                record_type = np.dtype(
                    [(name, np.float16, tuple(tensor.shape[1:])) for name, tensor in latents.items()]
                )
                records = create_memory_map(path, record_type, (len(dataset),))
            for name, tensor in latents.items():
                records[name][indices.start : indices.stop] = tensor.cpu().numpy()
            progress.update(len(indices))


def _create_latent_sampler(bridge: Bridge, dataset: BridgeDataset) -> ExampleSampler:
    """Encode each tile once, into the cache, because an autoencoder costs more than the denoiser."""
    cache_key = {
        "dataset": dataset.cache_key,
        "codec": bridge.codec.fingerprint,
        "precision": get_precision(bridge.device),
        "settings": bridge.settings.model_dump(mode="json", include={"control", "start", "repaint", "drift"}),
    }
    records = load_or_compute_array("latents", cache_key, lambda path: _write_latents(bridge, dataset, path))

    def sample_latents(rng: np.random.Generator) -> dict[str, np.ndarray]:
        index = int(rng.integers(len(records)))
        latents = {name: records[index][name].astype(np.float32) for name in records.dtype.names or ()}
        if not bridge.control_spec.is_spatial:
            latents["control"] = np.array(dataset.sample_caption(index, rng))
        return latents

    return sample_latents


def _calibrate_statistics(bridge: Bridge, latents: Batch) -> None:
    """Set the buffers that normalize the denoiser's inputs and output."""
    squared_difference = (latents["target"] - latents["prior"]).square().mean(dim=1, keepdim=True)
    weight = latents["loss_weight"]
    variance = (squared_difference * weight).sum() / weight.sum().clamp(min=1)
    bridge.sigma_data.copy_(variance.sqrt().clamp(min=MIN_SIGMA_DATA))
    if not bridge.control_spec.is_spatial:
        # CLIP embeds all captions close together, so the information is in their offsets from the mean.
        embeddings = latents["control"].float()
        bridge.text_mean.copy_(embeddings.mean(dim=0))
        bridge.text_deviation.copy_((embeddings - bridge.text_mean).std().clamp(min=MIN_TEXT_DEVIATION))


def _log_estimated_duration(bridge: Bridge, dataset: BridgeDataset, config: TrainingConfig) -> None:
    device = bridge.device
    with autocast(device):
        latents = bridge.encode(_collate_examples([dataset.get_full_tile(0)], device))
    for _ in range(2):  # The first pass also initializes kernels.
        start_time = time.perf_counter()
        with autocast(device):
            loss = bridge.compute_loss(latents)
        loss.backward()
    seconds = (time.perf_counter() - start_time) * config.batch_size * config.step_count
    bridge.zero_grad()
    duration = timedelta(seconds=round(seconds))
    logger.warning(f"No GPU: these {config.step_count:,} steps will take about {duration} on this CPU")


def _create_training_config(bridge: Bridge, tile_count: int, seed: int) -> TrainingConfig:
    settings = bridge.settings
    steps_per_epoch = math.ceil(tile_count / settings.batch)
    return TrainingConfig(
        step_count=settings.epochs * steps_per_epoch if settings.epochs else settings.steps,
        batch_size=settings.batch,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        seed=seed,
        schedule=settings.schedule,
        ema_decay=settings.ema,
    )


def _train_adversarially(
    loss: AdversarialLoss, dataset: BridgeDataset, config: TrainingConfig, probe_latents: Batch, output_directory: Path
) -> None:
    bridge = loss.bridge
    discriminator = Objective(
        "discriminator", loss.discriminator, loss.compute_discriminator_loss, bridge.settings.discriminator_rate
    )
    history = train_network(
        bridge,
        loss.compute_generator_loss,
        dataset.sample_example,
        replace(config, betas=ADAM_BETAS),
        output_directory,
        auxiliary_objectives=[discriminator],
    )
    torch.manual_seed(config.seed)
    raise_if_collapsed(bridge, probe_latents, history.auxiliary_losses[discriminator.name], output_directory)


def train_bridge(
    bridge: Bridge, dataset: BridgeDataset, seed: int, output_directory: Path, pretrained: bool = True
) -> None:
    """Train `bridge` in place with the objective and budget of `bridge.settings`.

    Args:
        bridge: A newly initialized bridge, on the device to train on.
        dataset: The training examples.
        seed: The seed of the examples, the noise and the discriminator.
        output_directory: A locked output directory. Training resumes from the checkpoint in it, if there is one.
        pretrained: Whether the adversarial objective may download `feature_backbone`.

    Raises:
        InputError: A loss is not finite, or adversarial training collapsed.
    """
    device = bridge.device
    config = _create_training_config(bridge, len(dataset), seed)
    if device.type == "cpu" and sum(parameter.numel() for parameter in bridge.parameters()) > LARGE_PARAMETER_COUNT:
        _log_estimated_duration(bridge, dataset, config)
    is_pixel_codec = isinstance(bridge.codec, PixelUnshuffleCodec)
    sample_example = dataset.sample_example if is_pixel_codec else _create_latent_sampler(bridge, dataset)

    def get_latents(batch: Batch) -> Batch:
        return bridge.encode(batch) if is_pixel_codec else batch

    def compute_loss(batch: Batch) -> Tensor:
        return bridge.compute_loss(get_latents(batch))

    rng = np.random.default_rng(seed)
    latents = get_latents(_collate_examples([sample_example(rng) for _ in range(CALIBRATION_EXAMPLE_COUNT)], device))
    _calibrate_statistics(bridge, latents)
    if bridge.settings.objective == "adversarial":
        torch.manual_seed(seed)  # A resumed run must initialize a frozen random feature extractor identically.
        _train_adversarially(AdversarialLoss(bridge, pretrained), dataset, config, latents, output_directory)
    else:
        train_network(bridge, compute_loss, sample_example, config, output_directory)
