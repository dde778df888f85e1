"""The layout compositor that pastes neighborhoods: real objects with their yards, driveways and streets.

A detector that has seen objects only on untouched ground misses real ones, whose surroundings change with them.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from changebridge.bridge.conditioning import ADDED
from changebridge.data.pair import Pair, get_valid_mask
from changebridge.data.store import MAX_CACHED_PAIRS, PairSequence
from changebridge.synthesis.composition.base_pairs import compute_pool_fraction
from changebridge.synthesis.composition.composite import Composite
from changebridge.synthesis.composition.footprints import vary_roof_color
from changebridge.synthesis.composition.image_ops import dilate_mask, set_mean_color
from changebridge.synthesis.composition.instances import (
    MIN_INSTANCE_AREA,
    InstanceBank,
    InstanceCrop,
    find_instances,
    iterate_instance_images,
)
from changebridge.synthesis.composition.layout import GROUP_RADII, LayoutCompositor
from changebridge.synthesis.pseudo_labeler.pool_labeler import limit_pixel_count

# In units of the bank's margin: the width of the pasted surroundings.
CONTEXT_WIDTH = 3
# In pixels. This close to a labeled object, an uncertain pixel is its outline and not another object.
OUTLINE_WIDTH = 4
RECOLOR_PROBABILITY = 0.3
# A tile with fewer objects is sampled proportionally less often. An isolated detection is more often a false alarm.
FULL_WEIGHT_INSTANCE_COUNT = 10
MAX_SOURCE_ATTEMPTS = 32


@dataclass
class NeighborhoodCompositor(LayoutCompositor):
    """Pastes groups of objects from training pairs and from model-labeled pool pairs, without resampling them.

    Source tiles are indexed on demand, so start-up does not grow with the pool.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._index_source_cached = lru_cache(MAX_CACHED_PAIRS)(self._index_source)

    @cached_property
    def _changed_pairs(self) -> PairSequence:
        return self.base_pair_sampler.training_pairs.filter_changed()

    @cached_property
    def _source_pool(self) -> PairSequence | None:
        """The pool pairs whose labels `train` has cached. A pseudo-labeler's outlines are too coarse for pasting."""
        sampler = self.base_pair_sampler
        if sampler.pool and sampler.pool_labeler and self.settings.label_pool:
            return limit_pixel_count(sampler.pool)
        return None

    def _index_source(self, pairs: PairSequence, index: int) -> InstanceBank | None:
        """Index the objects of one pair, or return `None` if it has no complete one."""
        pair, sampler = pairs[index], self.base_pair_sampler
        if "post" not in pair.layers:
            return None
        labels = sampler.apply_pool_labels(pair).layers if pairs is self._source_pool else pair.layers
        if not labels["mask"].any():
            return None
        # Pasting an unchanged or uncertain object into one date would create an unlabeled change.
        unsafe_mask = ~get_valid_mask(labels)
        if sampler.pseudo_labeler:
            unsafe_mask |= np.maximum(*sampler.pseudo_labeler.predict_cached(pair).object_probability.values()) > 0.5
        valid_mask = get_valid_mask(pair.layers) & (dilate_mask(labels["mask"], OUTLINE_WIDTH) | ~unsafe_mask)
        labeled_pair = Pair(pair.key, labels | pair.layers | {"valid": valid_mask})
        images = list(iterate_instance_images([labeled_pair], is_semantic=False))
        instances = (instance for image in images for instance in find_instances(image, image_index=0)[1])
        if any(instance.is_complete and instance.area >= MIN_INSTANCE_AREA for instance in instances):
            return InstanceBank(images, is_semantic=False)
        return None

    def _sample_source(self, rng: np.random.Generator) -> InstanceBank | None:
        """Return the first accepted tile; else the last one with a complete object, if any."""
        source = None
        pool_probability = compute_pool_fraction(self._changed_pairs, self._source_pool)
        for _ in range(MAX_SOURCE_ATTEMPTS):
            pairs = self._source_pool if self._source_pool and rng.random() < pool_probability else self._changed_pairs
            if candidate := self._index_source_cached(pairs, int(rng.integers(len(pairs)))):
                source = candidate
                if rng.integers(FULL_WEIGHT_INSTANCE_COUNT) < len(source.instances):
                    break
        return source

    def _sample_crop(self, rng: np.random.Generator) -> InstanceCrop:
        source, bank = self._sample_source(rng), self.instance_bank
        if source is None:
            return super()._sample_crop(rng)
        radius = bank.typical_side_length * rng.choice(GROUP_RADII)
        crop = source.crop_instance(source.sample_instance(ADDED, rng), radius, CONTEXT_WIDTH * bank.margin)
        if rng.random() < RECOLOR_PROBABILITY:
            color = vary_roof_color(crop.image[crop.mask].mean(axis=0), rng)
            crop = replace(crop, image=set_mean_color(crop.image, crop.mask, color, contrast=1.0))
        turn_count, row_step = int(rng.integers(4)), rng.choice((-1, 1))
        arrays = (np.rot90(array[::row_step], turn_count).copy() for array in (crop.image, crop.alpha, crop.mask))
        return InstanceCrop(crop.source_key, *arrays)

    def _sample_shadow_parameters(self, rng: np.random.Generator) -> None:
        """The surroundings include the real shadows."""

    def __call__(self, pair_index: int, rng: np.random.Generator) -> Composite:
        composite = super().__call__(pair_index, rng)
        composite.needs_rendering = False
        if self._source_pool and self._source_pool.rows["key"].isin(composite.source_keys).any():
            composite.metadata["model_labelled"] = True
        return composite

    def compose_for_drawing(self, pair_index: int, rng: np.random.Generator) -> Composite:
        """Paste neighborhoods as the ground on which a bridge with the filled prior draws their objects again."""
        composite = self(pair_index, rng)
        composite.needs_rendering = True
        for date in composite.ground_images:
            composite.ground_images[date] = composite.layers[date].copy()
            composite.pasted_masks[date] = composite.class_maps[date] > 0
        return composite
