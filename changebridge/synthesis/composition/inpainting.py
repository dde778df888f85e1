"""The inpainting baseline: derives the other date from one real image by erasing labeled objects."""

from dataclasses import dataclass

import cv2
import numpy as np

from changebridge.synthesis.composition.base_pairs import BasePairSampler
from changebridge.synthesis.composition.composite import Composite
from changebridge.synthesis.composition.image_ops import (
    apply_appearance_shift,
    blend_images,
    dilate_mask,
    feather_mask,
    inpaint_holes,
)
from changebridge.synthesis.composition.instances import OTHER_DATE, InstanceBank, InstanceImage


def _erase_objects(source: InstanceImage, erased_mask: np.ndarray, margin: float) -> np.ndarray:
    """Inpaint `erased_mask`, (H, W) bool, and the shadows within `margin` pixels. Return (H, W, 3) uint8."""
    retained_mask = (source.class_map > 0) & ~erased_mask
    hole_mask = dilate_mask(erased_mask, margin) | retained_mask | ~source.valid_mask
    background = inpaint_holes(source.image, hole_mask).astype(np.float32)
    # Inpainted pixels are smooth, so they receive the high frequencies of the real other date.
    low_frequencies = cv2.GaussianBlur(source.reference_image.astype(np.float32), (0, 0), margin / 2)
    background += source.reference_image - low_frequencies
    return blend_images(source.image, background, feather_mask(erased_mask, 1.5 * margin) * ~retained_mask)


@dataclass
class InpaintingCompositor:
    """Erases a random subset of an image's objects. The rest are unchanged, so an object alone is no cue for change."""

    base_pair_sampler: BasePairSampler
    instance_bank: InstanceBank

    def __post_init__(self) -> None:
        keys = self.base_pair_sampler.training_pairs.rows["key"]
        self._index_by_key = {key: index for index, key in enumerate(keys)}

    def __call__(self, pair_index: int, rng: np.random.Generator) -> Composite:
        image_index = pair_index % len(self.instance_bank.images)
        source = self.instance_bank.images[image_index]
        component_map = self.instance_bank.component_maps[image_index]
        is_erased = rng.random(component_map.max() + 1) < rng.uniform(0.3, 1)
        erased_mask = is_erased[component_map] & (component_map > 0)
        erased_image = apply_appearance_shift(_erase_objects(source, erased_mask, self.instance_bank.margin), rng)

        base_pair = self.base_pair_sampler.training_pairs[self._index_by_key[source.key]]
        layers = {
            source.date: source.image,
            OTHER_DATE[source.date]: erased_image * source.valid_mask[..., None],
            "valid": source.valid_mask,
            **self.base_pair_sampler.create_empty_labels(base_pair),
        }
        composite = Composite(base_pair, layers, [source.key])
        composite.label_change(erased_mask, source.date)
        composite.generated_mask |= erased_mask
        return composite
