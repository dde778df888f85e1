"""Trains the pseudo-labeler on real and composed pairs. Each round composes with the previous round's network."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from changebridge.data.pair import DATES, Layers
from changebridge.data.store import PairSequence
from changebridge.data.transforms import apply_color_jitter, apply_random_crop, apply_random_d4
from changebridge.nn.losses import Labels, compute_bce_dice_loss, compute_masked_mean
from changebridge.settings import Settings, SynthesisSettings
from changebridge.synthesis.composition.base_pairs import BasePairSampler, compute_pool_fraction
from changebridge.synthesis.composition.composite import Composite, Compositor
from changebridge.synthesis.composition.image_ops import dilate_mask
from changebridge.synthesis.composition.instances import InstanceBank, assign_objects_to_dates
from changebridge.synthesis.composition.layout import LayoutCompositor
from changebridge.synthesis.pseudo_labeler.model import PseudoLabeler, PseudoLabelerNetwork
from changebridge.synthesis.pseudo_labeler.pool_labeler import PoolLabeler
from changebridge.training.loop import Batch, TrainingConfig, restore_finished_phase, train_network
from changebridge.utils.devices import limit_torch_threads, normalize_images
from changebridge.utils.executors import map_in_threads

# Bounds memory. It applies to real and to composed tiles separately.
MAX_TILES_PER_ROUND = 512
REAL_TILE_PROBABILITY = 0.35
CHANGE_CROP_PROBABILITY = 0.5
WEIGHT_DECAY = 0.01
# Change labels do not describe unchanged ground, so it is a negative with a low loss weight. It rarely contains an
# object, but could often receive one, so the placement weight is the lower.
UNKNOWN_OBJECT_WEIGHT = 0.15
UNKNOWN_PLACEMENT_WEIGHT = 0.02
# In pixels. Objects with at least this typical side length are still recognizable at half the resolution.
MIN_DOWNSAMPLED_SIDE_LENGTH = 20


def _build_example(composite: Composite, margin: float) -> Layers:
    """Return the pair's images, `mask` and `valid`, with the targets of the object head.

    The targets are `objects` and `placement`, (H, W, 2) bool with a channel for each date; and `near_object`, (H, W)
    bool, the pixels within `margin` of a known object.
    """
    layers = composite.layers
    real_change_mask = layers["mask"] & ~composite.generated_mask
    real_labels = {name: layers[name] & real_change_mask for name in ("mask", "built", "removed") if name in layers}
    real_objects = assign_objects_to_dates(layers | real_labels)
    objects = np.dstack([(real_objects[date] > 0) | (composite.class_maps[date] > 0) for date in DATES])
    targets = {
        "objects": objects,
        # Only real change shows which ground gets built on.
        "placement": real_change_mask[..., None] & ~objects,
        "near_object": dilate_mask(objects.max(axis=2), margin),
    }
    return {name: layers[name] for name in (*DATES, "mask", "valid")} | targets


def _compute_loss(network: PseudoLabelerNetwork, batch: Batch) -> Tensor:
    logits = network(normalize_images(batch["pre"]), normalize_images(batch["post"]))
    change_loss = compute_bce_dice_loss(logits[:, 0], Labels(batch["mask"], batch["valid"]))

    objects, placement = batch["objects"], batch["placement"]
    near_object = batch["near_object"][..., None].expand_as(objects)
    # An object's road and yard are known negatives for placement, but only at the date that has the object.
    date_has_object = objects.flatten(1, 2).any(1)[:, None, None]
    object_weight = torch.where(near_object, 1.0, UNKNOWN_OBJECT_WEIGHT)
    placement_weight = torch.where(placement | (near_object & date_has_object), 1.0, UNKNOWN_PLACEMENT_WEIGHT)

    # (B, H, W, 4), in the network's channel order.
    target = torch.stack([objects, placement], dim=-1).flatten(3).float()
    weight = torch.stack([object_weight, placement_weight], dim=-1).flatten(3) * batch["valid"][..., None]
    pixel_losses = F.binary_cross_entropy_with_logits(logits[:, 1:].permute(0, 2, 3, 1), target, reduction="none")
    return change_loss + compute_masked_mean(pixel_losses, weight)


@dataclass
class _CropSampler:
    """Samples augmented crops of real and composed examples."""

    real_examples: list[Layers]
    composed_examples: list[Layers]
    crop_size: int

    def __post_init__(self) -> None:
        self._changed_real = [example for example in self.real_examples if example["mask"].any()]
        self._changed_composed = [example for example in self.composed_examples if example["mask"].any()]

    def __call__(self, rng: np.random.Generator) -> Layers:
        near_change = rng.random() < CHANGE_CROP_PROBABILITY
        if rng.random() < REAL_TILE_PROBABILITY:
            examples, changed_examples = self.real_examples, self._changed_real
        else:
            examples, changed_examples = self.composed_examples, self._changed_composed
        if near_change and changed_examples:
            examples = changed_examples
        crop = apply_random_crop(examples[rng.integers(len(examples))], self.crop_size, rng, near_change)
        return apply_color_jitter(apply_random_d4(crop, rng), rng)


def _compose_example(compositor: Compositor, margin: float, round_seed: tuple[int, int], pair_index: int) -> Layers:
    rng = np.random.default_rng((*round_seed, pair_index))
    return _build_example(compositor(pair_index, rng), margin)


def select_downsampling(instance_bank: InstanceBank, has_pool_labeler: bool) -> int:
    """Return 2 if the pseudo-labeler serves only placement and the filter, which need no exact outlines; else 1."""
    return 2 if has_pool_labeler and instance_bank.typical_side_length >= MIN_DOWNSAMPLED_SIDE_LENGTH else 1


def train_pseudo_labeler(
    training_pairs: PairSequence,
    pool: PairSequence | None,
    instance_bank: InstanceBank,
    settings: Settings,
    output_directory: Path,
    device: torch.device,
    pool_labeler: PoolLabeler | None = None,
) -> PseudoLabelerNetwork:
    """Train a pseudo-labeler for `settings.scout.rounds` rounds, if it must label a pool, or else for one round.

    Args:
        training_pairs: The labeled pairs.
        pool: Unlabeled pairs, used as base pairs.
        instance_bank: The objects to paste.
        settings: Supplies `seed` and the `scout` section.
        output_directory: A locked output directory, which receives the checkpoints.
        device: Where to train.
        pool_labeler: Labels the pool instead of the previous round's network.
    """
    labeler_settings, margin = settings.scout, instance_bank.margin
    torch.manual_seed(settings.seed)
    downsampling = select_downsampling(instance_bank, has_pool_labeler=pool_labeler is not None)
    network = PseudoLabelerNetwork(labeler_settings.backbone, labeler_settings.pretrained, downsampling).to(device)
    real_pairs = training_pairs.select_evenly(MAX_TILES_PER_ROUND)
    real_examples = [_build_example(Composite(pair, pair.layers), margin) for pair in real_pairs]
    # The defaults, not `settings.synthesis`: changing that section must not make the model stale.
    synthesis_settings = SynthesisSettings(pool_share=compute_pool_fraction(training_pairs, pool))
    pair_indices = range(min(MAX_TILES_PER_ROUND, labeler_settings.steps))
    round_count = labeler_settings.rounds if pool and not pool_labeler else 1
    for round_number in range(1, round_count + 1):
        config = TrainingConfig(
            # A downsampled crop of the same cost covers more ground, so fewer steps suffice.
            step_count=math.ceil(labeler_settings.steps / downsampling),
            batch_size=labeler_settings.batch,
            learning_rate=labeler_settings.learning_rate,
            weight_decay=WEIGHT_DECAY,
            seed=settings.seed,
            phase=round_number,
            is_last_phase=False,
        )
        if restore_finished_phase(network, config, output_directory):
            continue
        pseudo_labeler = PseudoLabeler(network, device) if round_number > 1 else None
        base_pair_sampler = BasePairSampler(
            training_pairs, pool, pseudo_labeler, margin, synthesis_settings, pool_labeler
        )
        compositor = LayoutCompositor(base_pair_sampler, instance_bank)
        compose = partial(_compose_example, compositor, margin, (settings.seed, round_number))
        with limit_torch_threads():
            composed_examples = list(map_in_threads(compose, pair_indices, "composing pseudo-labeler examples"))
        sampler = _CropSampler(real_examples, composed_examples, labeler_settings.crop * downsampling)
        train_network(network, partial(_compute_loss, network), sampler, config, output_directory)
    return network
