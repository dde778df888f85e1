"""Samples the pairs that receive new changes: training pairs, and pool pairs with pseudo-labels."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from changebridge.data.pair import DATES, Layers, Pair, get_valid_mask
from changebridge.data.store import PairSequence
from changebridge.errors import InputError
from changebridge.settings import SynthesisSettings
from changebridge.synthesis.composition.composite import Composite, create_single_date_composite
from changebridge.synthesis.composition.image_ops import dilate_mask, feather_mask, match_color_statistics
from changebridge.synthesis.composition.instances import OTHER_DATE, assign_objects_to_dates, average_by_component
from changebridge.synthesis.pseudo_labeler.model import PseudoLabeler, PseudoLabels
from changebridge.synthesis.pseudo_labeler.pool_labeler import (
    PoolLabeler,
    limit_pixel_count,
    threshold_change_probability,
)

# Thresholds on the change probability: of a candidate's pixels, of its mask's pixels, and of the mask's mean.
CANDIDATE_THRESHOLD = 0.3
MASK_THRESHOLD = 0.75  # At 0.5, masks include shadows.
CONFIDENCE_THRESHOLD = 0.9


def compute_pool_fraction(training_pairs: PairSequence, pool: PairSequence | None) -> float:
    """Return the pool's fraction of all training and pool pairs."""
    return len(pool) / (len(pool) + len(training_pairs)) if pool else 0.0


def get_pool_probability(settings: SynthesisSettings) -> float:
    """Return the probability of a base pair from the pool: `settings.pool_share`, or 0.5 if it is unset."""
    return 0.5 if settings.pool_share is None else settings.pool_share


def should_cover_pool(pool: PairSequence | None, settings: SynthesisSettings, has_labeler: bool) -> bool:
    """Return whether base pairs cycle through all training and pool pairs, each once per cycle.

    That is the default for a pool of pairs that a model labels. Single images are sampled less often, because a
    simulated date lacks the real differences that a detector must learn to ignore.
    """
    if not (pool and has_labeler and settings.label_pool and settings.real_changes and settings.pool_share is None):
        return False
    return "post" in pool[0].layers


def threshold_pseudo_labels(labels: PseudoLabels) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Classify each connected component of likely change as confident or uncertain.

    Returns:
        By date, the confident objects that are present only then; and the uncertain components. All (H, W) bool.
    """
    candidate_mask = labels.change_probability > CANDIDATE_THRESHOLD
    change_mask = labels.change_probability > MASK_THRESHOLD
    _, component_labels = cv2.connectedComponents(candidate_mask.astype(np.uint8))
    confidence = average_by_component(component_labels, labels.change_probability, change_mask)
    is_confident = confidence >= CONFIDENCE_THRESHOLD
    object_difference = labels.object_probability["post"] - labels.object_probability["pre"]
    is_added = average_by_component(component_labels, object_difference, change_mask) >= 0
    confident_mask = change_mask & is_confident
    object_masks = {"pre": confident_mask & ~is_added, "post": confident_mask & is_added}
    return object_masks, candidate_mask & ~is_confident


@dataclass
class BasePairSampler:
    """Samples base pairs with their existing labels.

    Attributes:
        pseudo_labeler: Labels pool pairs if there is no `pool_labeler`.
        margin: The feathering width in pixels.
        pool_labeler: Labels pool pairs.
    """

    training_pairs: PairSequence
    pool: PairSequence | None
    pseudo_labeler: PseudoLabeler | None
    margin: float
    settings: SynthesisSettings
    pool_labeler: PoolLabeler | None = None

    @cached_property
    def _permutations(self) -> dict[PairSequence, np.ndarray]:
        """A fixed shuffle of each sequence, so that the first few base pairs span many scenes."""
        sequences = filter(None, (self.training_pairs, self.pool))
        return {pairs: np.random.default_rng(0).permutation(len(pairs)) for pairs in sequences}

    @cached_property
    def _label_names(self) -> list[str]:
        return ["mask", "built", "removed"] if "direction" in self.training_pairs.store.label_types else ["mask"]

    @cached_property
    def _union_permutation(self) -> np.ndarray:
        """A fixed shuffle of the training pairs followed by the pool."""
        return np.random.default_rng(0).permutation(len(self.training_pairs) + len(self.pool or ()))

    @cached_property
    def _covers_pool(self) -> bool:
        return should_cover_pool(self.pool, self.settings, bool(self.pseudo_labeler or self.pool_labeler))

    @cached_property
    def _unchanged_pairs(self) -> list[tuple[PairSequence, int]]:
        """A fixed shuffle of the training and pool pairs whose labels contain no change."""
        pairs = self.training_pairs
        candidates = [(pairs, int(index)) for index in np.flatnonzero(pairs.rows["changed_pixels"] == 0)]
        if self.pool:
            pool, rng = limit_pixel_count(self.pool), np.random.default_rng(0)
            labels = (self._label_pool_pair(pair, rng).layers for pair in pool)
            candidates += [(pool, index) for index, layers in enumerate(labels) if not layers["mask"].any()]
        if not candidates:
            raise InputError(
                f"{pairs.store.directory}: has no unchanged pair, which synthesis.real_changes=false needs"
            )
        return [candidates[index] for index in np.random.default_rng(0).permutation(len(candidates))]

    def _select_pair(self, pair_index: int, rng: np.random.Generator) -> tuple[PairSequence, int]:
        """Return the sequence that contains the base pair, and the base pair's index in it."""
        if not self.settings.real_changes:
            return self._unchanged_pairs[pair_index % len(self._unchanged_pairs)]
        if self.pool and self._covers_pool:
            index = int(self._union_permutation[pair_index % len(self._union_permutation)])
            training_count = len(self.training_pairs)
            return (self.training_pairs, index) if index < training_count else (self.pool, index - training_count)
        pairs = self.training_pairs
        if self.pool and rng.random() < get_pool_probability(self.settings):
            pairs = self.pool
        return pairs, int(self._permutations[pairs][pair_index % len(pairs)])

    def create_empty_labels(self, base_pair: Pair) -> Layers:
        """Return an all-false (H, W) mask for each label layer of the training pairs."""
        return {name: np.zeros(base_pair.layers["pre"].shape[:2], bool) for name in self._label_names}

    def sample_base_pair(self, pair_index: int, rng: np.random.Generator) -> Composite:
        """Return the base pair of synthetic pair `pair_index`, labeled with the changes that it already contains."""
        pairs, index = self._select_pair(pair_index, rng)
        base_pair = pairs[index]
        layers = base_pair.layers
        if pairs is self.training_pairs:
            layer_names = (*DATES, *self._label_names, "valid")
            return Composite(base_pair, {name: layers[name] for name in layer_names if name in layers})
        return self._label_pool_pair(base_pair, rng)

    def _label_pool_pair(self, base_pair: Pair, rng: np.random.Generator) -> Composite:
        layers = base_pair.layers
        if self.pool_labeler and "post" in layers and self.settings.label_pool:
            return self.apply_pool_labels(base_pair)
        if self.pseudo_labeler and "post" in layers and self.settings.label_pool:
            pseudo_labels = self.pseudo_labeler.predict_cached(base_pair, average_rotations=True)
            return self._apply_pseudo_labels(base_pair, pseudo_labels, rng)
        # An unlabeled pair may contain real change, so only one of its dates is used.
        date = rng.choice([date for date in DATES if date in layers])
        return create_single_date_composite(base_pair, date, self.create_empty_labels(base_pair), rng)

    def _create_model_labeled_composite(self, base_pair: Pair) -> Composite:
        layers = {name: base_pair.layers[name] for name in (*DATES, "valid") if name in base_pair.layers}
        return Composite(base_pair, layers | self.create_empty_labels(base_pair), metadata={"model_labelled": True})

    def apply_pool_labels(self, base_pair: Pair) -> Composite:
        """Label with `pool_labeler`. Uncertain pixels keep their likelier label, and are cleared in `valid`."""
        assert self.pool_labeler
        composite = self._create_model_labeled_composite(base_pair)
        change_mask, certain_mask = threshold_change_probability(self.pool_labeler.predict_cached(base_pair.layers))
        images = {date: base_pair.layers[date] for date in DATES}
        class_maps = assign_objects_to_dates(images | {"mask": change_mask & composite.layers["valid"]})
        for date in DATES:
            composite.label_change(class_maps[date] > 0, date)
        composite.layers["valid"] &= certain_mask
        return composite

    def _apply_pseudo_labels(self, base_pair: Pair, pseudo_labels: PseudoLabels, rng: np.random.Generator) -> Composite:
        composite = self._create_model_labeled_composite(base_pair)
        valid_mask, images = get_valid_mask(base_pair.layers), base_pair.layers
        object_masks, uncertain_mask = threshold_pseudo_labels(pseudo_labels)
        for date in DATES:
            composite.label_change(object_masks[date] & valid_mask, date)
        if uncertain_mask.any():
            # Copying one date over the other makes the "unchanged" label of an uncertain component correct.
            date = rng.choice(DATES)
            change_mask = composite.layers["mask"]
            alpha = feather_mask(uncertain_mask, self.margin) * ~dilate_mask(change_mask, 2) * valid_mask
            replacement = match_color_statistics(images[OTHER_DATE[date]], images[date], valid_mask & ~change_mask)
            composite.blend_pixels(replacement, alpha, date, base_pair.key)
        return composite
