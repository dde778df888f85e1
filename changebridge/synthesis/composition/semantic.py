"""The compositor of the semantic control."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from changebridge.data.pair import CLASS_MAPS, DATES, get_valid_mask
from changebridge.data.store import PairSequence
from changebridge.settings import SynthesisSettings
from changebridge.synthesis.composition.composite import Composite, clip_to_tile, create_single_date_composite
from changebridge.synthesis.composition.instances import InstanceBank, rotate_and_scale_instance

LABEL_NAMES = ("mask", *CLASS_MAPS)
MAX_TRANSITION_TILES = 2000
MIN_REGION_COUNT, MAX_REGION_COUNT = 2, 6
# Dropping the base pair's real change gives change masks with new outlines.
SINGLE_DATE_PROBABILITY = 0.5


@dataclass
class SemanticCompositor:
    """Replaces regions of a known class with another class, at the transition frequencies of the training pairs."""

    training_pairs: PairSequence
    instance_bank: InstanceBank
    settings: SynthesisSettings

    @cached_property
    def _base_pairs(self) -> PairSequence:
        """The changed pairs. Classes are labeled only where there is change."""
        return self.training_pairs.filter_changed()

    @cached_property
    def transition_counts(self) -> np.ndarray:
        """Pixel counts by pre class (row) and post class (column), (C, C) int64. 0 for a class without instances."""
        class_count = len(self.training_pairs.store.classes)
        counts = np.zeros((class_count, class_count), np.int64)
        for pair in self._base_pairs.select_evenly(MAX_TRANSITION_TILES):
            codes = pair.layers["pre_classes"].astype(int) * class_count + pair.layers["post_classes"]
            counts += np.bincount(codes.ravel(), minlength=counts.size).reshape(counts.shape)
        counts[0] = 0
        return counts * np.isin(range(class_count), list(self.instance_bank.instances_by_class))

    def _sample_base_pair(self, pair_index: int, rng: np.random.Generator) -> tuple[Composite, np.ndarray]:
        """Return the initial composite, and the class map of its pre image, (H, W) uint8."""
        base_pair = self._base_pairs[pair_index % len(self._base_pairs)]
        if rng.random() >= SINGLE_DATE_PROBABILITY:
            layers = {name: base_pair.layers[name] for name in (*DATES, *LABEL_NAMES)}
            return Composite(base_pair, layers | {"valid": get_valid_mask(base_pair.layers)}), layers["pre_classes"]
        date = rng.choice(DATES)
        empty_labels = {name: np.zeros_like(base_pair.layers[name]) for name in LABEL_NAMES}
        return create_single_date_composite(base_pair, date, empty_labels, rng), base_pair.layers[f"{date}_classes"]

    def __call__(self, pair_index: int, rng: np.random.Generator) -> Composite:
        composite, pre_class_map = self._sample_base_pair(pair_index, rng)
        has_transition = self.transition_counts.sum(axis=1) > 0
        candidate_centers = np.argwhere(has_transition[pre_class_map])
        if len(candidate_centers) == 0:
            return composite
        for _ in range(rng.integers(MIN_REGION_COUNT, MAX_REGION_COUNT + 1)):
            center = candidate_centers[rng.integers(len(candidate_centers))]
            pre_class = pre_class_map[tuple(center)]
            counts = self.transition_counts[pre_class]
            post_class = int(rng.choice(len(counts), p=counts / counts.sum()))
            crop = self.instance_bank.crop_instance(self.instance_bank.sample_instance(post_class, rng))
            scale = np.exp(rng.uniform(*np.log(self.settings.scale)))
            crop = rotate_and_scale_instance(crop, degrees=rng.uniform(0, 360), scale=scale, mirror=rng.random() < 0.5)
            allowed_mask = (pre_class_map == pre_class) & ~composite.generated_mask
            crop, window = clip_to_tile(crop, center, allowed_mask)
            composite.paste_instance(crop, window, "post", post_class)
            composite.layers["mask"][window][crop.mask] = True
            composite.layers["pre_classes"][window][crop.mask] = pre_class
            composite.layers["post_classes"][window][crop.mask] = post_class
        return composite
