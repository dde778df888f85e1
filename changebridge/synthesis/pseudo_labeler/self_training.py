"""Trains the pool labeler: first on the labeled pairs, then also on its own confident predictions for the pool.

Pseudo-labels are predicted from unaugmented tiles and learned from crops with color jitter, blur and feature dropout.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from changebridge.data.pair import DATES, Layers, get_valid_mask
from changebridge.data.store import PairSequence
from changebridge.data.transforms import (
    apply_color_jitter,
    apply_random_blur,
    sample_anchor,
)
from changebridge.nn.losses import Labels, compute_bce_dice_loss
from changebridge.settings import Settings
from changebridge.synthesis.pseudo_labeler.foundation import FoundationEncoder
from changebridge.synthesis.pseudo_labeler.pool_labeler import (
    PoolLabeler,
    PoolLabelerNetwork,
    limit_pixel_count,
    threshold_change_probability,
)
from changebridge.synthesis.pseudo_labeler.varied_tiles import VariedTileSampler
from changebridge.training.loop import Batch, TrainingConfig, restore_finished_phase, train_network
from changebridge.utils.devices import limit_torch_threads, normalize_images
from changebridge.utils.executors import map_in_threads

POOL_TILE_PROBABILITY = 0.5
# Of the examples that are not from the pool.
VARIED_TILE_PROBABILITY = 0.75
STEPS_PER_VARIED_TILE = 2.5
MAX_VARIED_PIXELS = 512 * 256**2
CHANGE_CROP_PROBABILITY = 0.5
JITTER_STRENGTH = 0.5
BLUR_PROBABILITY = 0.25
COARSE_LOSS_WEIGHT = 0.4
WEIGHT_DECAY = 0.01
# Training phases from this index on are the pool labeler's. Each has its own checkpoint.
FIRST_PHASE = 1000


@dataclass
class _LabeledTiles:
    """Tiles with `pre`, `post`, `mask` and `valid`, and their foundation features, (N, 2, C, G, G) float16."""

    tiles: list[Layers]
    features: np.ndarray

    def __post_init__(self) -> None:
        self._changed_indices = [index for index, tile in enumerate(self.tiles) if (tile["mask"] & tile["valid"]).any()]

    def sample_index(self, near_change: bool, rng: np.random.Generator) -> int:
        if near_change and self._changed_indices:
            return int(rng.choice(self._changed_indices))
        return int(rng.integers(len(self.tiles)))


def sample_augmented_crop(
    tile: Layers, features: np.ndarray, crop_size: int, near_change: bool, rng: np.random.Generator
) -> Layers:
    """Crop whole tokens, and jitter and blur the images. A warp would falsify the positions that tokens encode.

    Args:
        tile: Square layers, with `mask` and `valid`.
        features: The tile's foundation features, (2, C, G, G).
        crop_size: The approximate side of the crop in pixels.
        near_change: Whether the crop must contain a changed pixel, if the tile has one.
        rng: Samples the position and the augmentation.

    Returns:
        The cropped layers, and their `features`, (2, C, g, g) float32.
    """
    tile_size, grid_size = len(tile["valid"]), features.shape[-1]
    stride = tile_size / grid_size
    token_count = min(max(round(crop_size / stride), 1), grid_size)
    anchor = sample_anchor(tile, rng, near_change)
    anchor_token = rng.integers(grid_size, size=2) if anchor is None else (anchor / stride).astype(int)
    border = token_count // 7
    first_token = (anchor_token - rng.integers(border, token_count - border, 2)).clip(0, grid_size - token_count)
    size = round(token_count * stride)
    top, left = np.minimum((first_token * stride).round().astype(int), tile_size - size)
    row, column = first_token

    crop = {name: pixels[top : top + size, left : left + size].copy() for name, pixels in tile.items()}
    crop = apply_random_blur(apply_color_jitter(crop, rng, JITTER_STRENGTH), rng, BLUR_PROBABILITY)
    return crop | {"features": features[..., row : row + token_count, column : column + token_count].astype(np.float32)}


def _sample_example(
    real_tiles: _LabeledTiles,
    varied_tiles: _LabeledTiles,
    pool_tiles: _LabeledTiles | None,
    crop_size: int,
    rng: np.random.Generator,
) -> Layers:
    if pool_tiles and rng.random() < POOL_TILE_PROBABILITY:
        source = pool_tiles
    else:
        source = varied_tiles if rng.random() < VARIED_TILE_PROBABILITY else real_tiles
    near_change = rng.random() < CHANGE_CROP_PROBABILITY
    index = source.sample_index(near_change, rng)
    return sample_augmented_crop(source.tiles[index], source.features[index], crop_size, near_change, rng)


def _compute_loss(network: PoolLabelerNetwork, batch: Batch) -> Tensor:
    logits, coarse_logits = network(normalize_images(batch["pre"]), normalize_images(batch["post"]), batch["features"])
    labels = Labels(batch["mask"], batch["valid"])
    return compute_bce_dice_loss(logits, labels) + COARSE_LOSS_WEIGHT * compute_bce_dice_loss(coarse_logits, labels)


def _label_pool(
    predict: Callable[[Layers, np.ndarray], np.ndarray], pool: PairSequence, features: np.ndarray
) -> _LabeledTiles:
    def label_tile(index: int) -> Layers:
        layers = pool[index].layers
        change_mask, certain_mask = threshold_change_probability(predict(layers, features[index]))
        images = {date: layers[date] for date in DATES}
        return images | {"mask": change_mask, "valid": get_valid_mask(layers) & certain_mask}

    with limit_torch_threads():
        return _LabeledTiles(list(map_in_threads(label_tile, range(len(pool)), "labeling the pool")), features)


def _create_varied_tiles(
    training_pairs: PairSequence, foundation: FoundationEncoder, settings: Settings
) -> _LabeledTiles:
    sample_tile = VariedTileSampler(training_pairs, settings.seed)
    max_tile_count = MAX_VARIED_PIXELS / training_pairs.store.tile_size**2
    tile_count = math.ceil(min(settings.scout.steps / STEPS_PER_VARIED_TILE, max_tile_count))
    tiles = [sample_tile(index) for index in range(tile_count)]
    with limit_torch_threads():
        features = list(map_in_threads(foundation.extract_features, tiles, "extracting features of varied tiles"))
    return _LabeledTiles(tiles, np.stack(features))


def select_training_pool(pool: PairSequence) -> PairSequence:
    """Return the pairs of `pool` that the pool labeler trains on and labels in advance. Single images are dropped."""
    pool = limit_pixel_count(pool)
    return PairSequence(pool.store, pool.rows[["post" in pair.layers for pair in pool]])


def train_pool_labeler(
    training_pairs: PairSequence, pool: PairSequence, settings: Settings, output_directory: Path, device: torch.device
) -> PoolLabeler | None:
    """Train a pool labeler for `settings.scout.foundation_rounds` rounds.

    Args:
        training_pairs: The labeled pairs.
        pool: Unlabeled pairs and single images. Only the pairs are used.
        settings: Supplies `seed` and the `scout` section.
        output_directory: A locked output directory, which receives the checkpoints.
        device: Where to train.

    Returns:
        The pool labeler, or `None` if the pool has no pair or the settings allow no pretrained networks.
    """
    labeler_settings = settings.scout
    if not (labeler_settings.foundation and labeler_settings.backbone and labeler_settings.pretrained):
        return None
    pool = select_training_pool(pool)
    if not pool:
        return None

    torch.manual_seed(settings.seed)
    pool_labeler = PoolLabeler(labeler_settings.foundation, labeler_settings.backbone, pretrained=True, device=device)
    real_pairs = limit_pixel_count(training_pairs)
    real_layers = [
        {name: pair.layers[name] for name in (*DATES, "mask")} | {"valid": get_valid_mask(pair.layers)}
        for pair in real_pairs
    ]
    real_tiles = _LabeledTiles(real_layers, pool_labeler.foundation.extract_features_cached(real_pairs))
    get_varied_tiles = cache(partial(_create_varied_tiles, training_pairs, pool_labeler.foundation, settings))
    pool_features = pool_labeler.foundation.extract_features_cached(pool)

    network = pool_labeler.network
    for round_index in range(labeler_settings.foundation_rounds):
        config = TrainingConfig(
            step_count=labeler_settings.steps,
            batch_size=labeler_settings.batch,
            learning_rate=labeler_settings.learning_rate,
            weight_decay=WEIGHT_DECAY,
            seed=settings.seed,
            phase=FIRST_PHASE + round_index,
            is_last_phase=False,
        )
        if restore_finished_phase(network, config, output_directory):
            continue
        pool_tiles = _label_pool(pool_labeler.predict, pool, pool_features) if round_index else None
        sample_example = partial(_sample_example, real_tiles, get_varied_tiles(), pool_tiles, labeler_settings.crop)
        train_network(network, partial(_compute_loss, network), sample_example, config, output_directory)
    # Filling the cache now spares `generate` a second extraction of these pairs' features.
    _label_pool(pool_labeler.predict_cached, pool, pool_features)
    return pool_labeler
