"""The compositor of the layout control. It labels exactly the pixels that it pastes."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from changebridge.bridge.conditioning import ADDED
from changebridge.data.pair import DATES
from changebridge.synthesis.composition.base_pairs import BasePairSampler
from changebridge.synthesis.composition.composite import Composite, clip_to_tile
from changebridge.synthesis.composition.footprints import Shadow, sample_shadow
from changebridge.synthesis.composition.image_ops import (
    add_shadow,
    compute_gradient_magnitude,
    dilate_mask,
    recolor_instance,
)
from changebridge.synthesis.composition.instances import InstanceBank, InstanceCrop, Window, rotate_and_scale_instance

PLACEMENT_CANDIDATE_COUNT = 24
# The radii of a group of neighbors, in units of the typical side length of an object.
GROUP_RADII = (0, 2, 4, 6)
PASTED_GROUP_RADII = (0, 2, 4)
# Every pixel under a pasted object must have at least this placement probability.
MIN_PLACEMENT_PROBABILITY = 0.1


@dataclass
class PlacementMaps:
    """The constraints on where a tile can receive objects. All arrays are (H, W).

    Attributes:
        valid_mask: The pixels that have data.
        occupied_mask: Existing objects, which neither a new object nor its blended context may cover.
        excluded_mask: Ground that a new object may not cover, such as roads.
        edge_energy: The cost of covering a pixel, float32. It is low on open ground.
    """

    valid_mask: np.ndarray
    occupied_mask: np.ndarray
    excluded_mask: np.ndarray
    edge_energy: np.ndarray

    def select_placement(self, crop: InstanceCrop, centers: np.ndarray) -> tuple[InstanceCrop, Window] | None:
        """Return the feasible placement with the least edge energy among `centers`, (N, 2) rows and columns."""
        best_placement, best_cost = None, np.inf
        for center in centers:
            clipped_crop, window = clip_to_tile(crop, center, self.valid_mask)
            # A sliver at the tile's border fits anywhere, and would outcompete complete objects.
            if 2 * clipped_crop.mask.sum() <= crop.mask.sum():
                continue
            if self.occupied_mask[window][clipped_crop.alpha > 0].any():
                continue
            if self.excluded_mask[window][clipped_crop.mask].any():
                continue
            cost = self.edge_energy[window][clipped_crop.mask].mean()
            if cost < best_cost:
                best_placement, best_cost = (clipped_crop, window), cost
        return best_placement


@dataclass
class LayoutCompositor:
    """Pastes objects into the post image (added), the pre image (removed), or both (hard negatives).

    Attributes:
        post_only: Paste only into the post image. A bridge that renders full tiles keeps the pre image real.
        augment: Recolor, rotate and scale instances, and add shadows and hard negatives. False is plain copy-paste.
    """

    base_pair_sampler: BasePairSampler
    instance_bank: InstanceBank
    post_only: bool = False
    augment: bool = True

    def __post_init__(self) -> None:
        self.settings = self.base_pair_sampler.settings

    def _sample_crop(self, rng: np.random.Generator) -> InstanceCrop:
        instance = self.instance_bank.sample_instance(ADDED, rng)
        radius = self.instance_bank.typical_side_length * rng.choice(PASTED_GROUP_RADII)
        crop = self.instance_bank.crop_instance(instance, radius)
        if not self.augment:
            return crop
        if rng.random() < self.settings.recolour:
            crop = replace(crop, image=recolor_instance(crop.image, crop.mask, rng))
        tile_size = self.base_pair_sampler.training_pairs.store.tile_size
        max_scale = max(tile_size / max(crop.mask.shape), 1)
        scale = min(np.exp(rng.uniform(*np.log(self.settings.scale))), max_scale)
        return rotate_and_scale_instance(crop, degrees=rng.uniform(0, 360), scale=scale, mirror=rng.random() < 0.5)

    def _sample_dates(self, hard_negative_probability: float, rng: np.random.Generator) -> tuple[str, ...]:
        if self.post_only:
            return ("post",)
        if self.augment and rng.random() < hard_negative_probability:
            return DATES
        return ("pre",) if rng.random() < self.instance_bank.removed_fraction else ("post",)

    def _sample_shadow_parameters(self, rng: np.random.Generator) -> Shadow | None:
        if not self.augment or rng.random() >= self.settings.shadows:
            return None
        return sample_shadow(self.instance_bank.margin, rng)

    def _compute_placement_maps(self, composite: Composite) -> PlacementMaps:
        layers = composite.layers
        # Buildings and roads have strong edges in at least one date. Open ground has none.
        edges = np.maximum(compute_gradient_magnitude(layers["pre"]), compute_gradient_magnitude(layers["post"]))
        edge_energy = cv2.blur(edges, (5, 5)) ** 2
        object_mask, excluded_mask = layers["mask"], ~layers["valid"]
        if pseudo_labeler := self.base_pair_sampler.pseudo_labeler:
            # A base pair that this network labeled already has its rotation-averaged prediction in the cache.
            is_pseudo_labeled = "model_labelled" in composite.metadata and not self.base_pair_sampler.pool_labeler
            labels = pseudo_labeler.predict_cached(composite.base_pair, average_rotations=is_pseudo_labeled)
            object_mask = object_mask | (np.maximum(*labels.object_probability.values()) > 0.5)
            excluded_mask = np.minimum(*labels.placement_probability.values()) < MIN_PLACEMENT_PROBABILITY
        return PlacementMaps(layers["valid"], dilate_mask(object_mask, 2), excluded_mask, edge_energy)

    def _sample_base_pair(self, pair_index: int, rng: np.random.Generator) -> tuple[Composite, PlacementMaps]:
        composite = self.base_pair_sampler.sample_base_pair(pair_index, rng)
        maps = self._compute_placement_maps(composite)
        composite.protected_mask |= maps.occupied_mask
        return composite, maps

    def __call__(self, pair_index: int, rng: np.random.Generator) -> Composite:
        composite, maps = self._sample_base_pair(pair_index, rng)
        free_pixels = np.argwhere(maps.valid_mask & ~maps.occupied_mask & ~maps.excluded_mask)
        hard_negative_probability = 1.0 if rng.random() < self.settings.unchanged else self.settings.decoys
        shadow_parameters = {date: self._sample_shadow_parameters(rng) for date in DATES}
        if len(free_pixels) == 0:
            return composite
        group_count = rng.integers(*self.settings.groups, endpoint=True)
        for _ in range(group_count):
            crop = self._sample_crop(rng)
            candidate_centers = free_pixels[rng.integers(len(free_pixels), size=PLACEMENT_CANDIDATE_COUNT)]
            placement = maps.select_placement(crop, candidate_centers)
            if placement is None:
                continue
            crop, window = placement
            dates = self._sample_dates(hard_negative_probability, rng)
            for date in dates:
                image = crop.image
                if shadow := shadow_parameters[date]:
                    image = add_shadow(image, crop.mask, shadow.offset, shadow.brightness)
                composite.paste_instance(replace(crop, image=image), window, date, ADDED)
            maps.occupied_mask[window] |= crop.alpha > 0.5
            if len(dates) == 1:
                composite.label_change(crop.mask, dates[0], window)
        return composite
