"""The training set of a bridge with `start="filled"`: it draws real objects on the ground of the other date."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from changebridge.bridge.conditioning import REMOVED
from changebridge.bridge.model import BridgeExample
from changebridge.data.pair import Layers
from changebridge.data.transforms import apply_random_affine_crop, apply_random_d4
from changebridge.settings import BridgeSettings
from changebridge.synthesis.bridge_datasets import InstanceBankDataset, copy_arrays
from changebridge.synthesis.composition.footprints import (
    build_filled_inputs,
    erase_objects,
    estimate_shadow,
    vary_roof_color,
)
from changebridge.synthesis.composition.image_ops import (
    blend_images,
    dilate_mask,
    feather_mask,
    match_color_statistics,
    set_mean_color,
    transfer_local_color,
)
from changebridge.synthesis.composition.instances import InstanceImage

POOL_IMAGE_PROBABILITY = 0.5
OBJECT_CROP_PROBABILITY = 0.9
REMOVAL_PROBABILITY = 0.15
RECOLOR_PROBABILITY = 0.35
# Magnified crops stand in for large objects. The others are not resampled, so that their texture stays sharp.
MAGNIFICATION_PROBABILITY = 0.15
MAGNIFICATION_RANGE = (1.3, 3.0)
# In units of the bank's margin.
INPAINT_RADIUS_RANGE = (1.0, 2.5)


@dataclass
class FilledFootprintDataset(InstanceBankDataset):
    """The `BridgeDataset` of a bridge that draws footprints. Each labeled image is the target of its own layout.

    Attributes:
        instance_bank: The images with labeled objects.
        pool_images: Images of the pool with model-labeled objects. They add roofs and ground that the labels lack.
        settings: Supplies `crop` and `drift`.
        cache_key: Identifies the contents of `instance_bank` and `pool_images`.
    """

    pool_images: list[InstanceImage]
    settings: BridgeSettings
    cache_key: Any

    def _build_removal_example(self, layers: Layers, rng: np.random.Generator) -> BridgeExample:
        """Erase footprints from ground that has no object there: the other date's, or that between the objects."""
        target, removed_mask = layers["pre"], layers["mask"]
        if rng.random() < 0.5:
            target = layers["post"]
            removed_mask = np.rot90(removed_mask, 2) & ~dilate_mask(removed_mask, self.instance_bank.margin)
        inputs = build_filled_inputs(target, target, removed_mask * np.uint8(REMOVED), self.instance_bank)
        erased_image = erase_objects(target, removed_mask, self.instance_bank.margin)
        inputs["composite"] = np.where(inputs["inpaint_mask"][..., None], erased_image, target)
        return copy_arrays({**inputs, "target": target, "valid": layers["valid"]})

    def _build_example(self, layers: Layers, rng: np.random.Generator) -> BridgeExample:
        bank = self.instance_bank
        target, object_mask, valid_mask = layers["post"], layers["mask"], layers["valid"]
        shadow = None
        if (roof_mask := np.isin(layers["class_map"], bank.raised_classes)).any():
            if not bank.is_semantic and rng.random() < REMOVAL_PROBABILITY:
                return self._build_removal_example(layers, rng)
            shadow = estimate_shadow(target, roof_mask, bank.margin)
            if rng.random() < RECOLOR_PROBABILITY:
                color = vary_roof_color(target[roof_mask].mean(axis=0), rng)
                target = set_mean_color(target, roof_mask, color, contrast=1.0)
        ground_image = match_color_statistics(layers["pre"], layers["post"], valid_mask & ~object_mask)
        radius = rng.uniform(*INPAINT_RADIUS_RANGE)
        inputs = build_filled_inputs(ground_image, target, layers["class_map"], bank, shadow, radius)
        if not object_mask.any() or rng.random() < self.settings.drift:
            # Away from the objects the target keeps the other date's structures, so the bridge learns to move none.
            inputs["inpaint_mask"] = valid_mask
            background = transfer_local_color(ground_image, layers["post"], bank.margin)
            target = blend_images(background, target, feather_mask(object_mask, radius * bank.margin))
        inputs["composite"] = np.where(inputs["inpaint_mask"][..., None], inputs["composite"], target)
        return copy_arrays({**inputs, "target": target, "valid": valid_mask})

    def sample_example(self, rng: np.random.Generator) -> BridgeExample:
        if self.pool_images and rng.random() < POOL_IMAGE_PROBABILITY:
            source = self.pool_images[rng.integers(len(self.pool_images))]
        else:
            source = self._sample_labeled_image(rng)
        scale = rng.uniform(*MAGNIFICATION_RANGE) if rng.random() < MAGNIFICATION_PROBABILITY else 1
        crop_size = self.settings.crop or len(source.image)
        near_object = rng.random() < OBJECT_CROP_PROBABILITY
        crop = apply_random_affine_crop(self._get_layers(source), crop_size, rng, near_object, angle=0, scale=scale)
        return self._build_example(apply_random_d4(crop, rng), rng)
