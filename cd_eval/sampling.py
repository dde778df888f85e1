"""Training examples for a detector: crops of real and synthetic pairs, with identical augmentation."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from changebridge.data.pair import CLASS_MAPS, DATES, Layers
from changebridge.data.store import PairSequence
from changebridge.data.transforms import (
    apply_color_jitter,
    apply_random_affine_crop,
    apply_random_blur,
    apply_random_d4,
)
from changebridge.settings import DetectorSettings


@dataclass
class MixedPairSampler:
    """Samples augmented crops from real pairs and, optionally, synthetic pairs.

    Attributes:
        real_pairs: The real training split.
        synthetic_pairs: The synthetic pairs to mix in, or `None`.
        settings: The crop size, the augmentation and the mixing rule.
        with_classes: Whether examples include class maps.
    """

    real_pairs: PairSequence
    synthetic_pairs: PairSequence | None
    settings: DetectorSettings
    with_classes: bool = False

    @cached_property
    def synthetic_probability(self) -> float:
        """The probability that an example comes from `synthetic_pairs`."""
        if self.synthetic_pairs is None:
            return 0.0
        if self.settings.mix == "share":
            return self.settings.synthetic_share
        return len(self.synthetic_pairs) / (len(self.synthetic_pairs) + len(self.real_pairs))

    @property
    def sources(self) -> list[tuple[PairSequence, float]]:
        """The pairs that can be sampled, and the probability of each source."""
        sources = [
            (self.real_pairs, 1 - self.synthetic_probability),
            (self.synthetic_pairs, self.synthetic_probability),
        ]
        return [(pairs, probability) for pairs, probability in sources if pairs and probability]

    @cached_property
    def _changed_pairs(self) -> dict[PairSequence, PairSequence]:
        return {pairs: pairs.filter_changed() or pairs for pairs, _ in self.sources}

    def __call__(self, rng: np.random.Generator) -> Layers:
        """Sample one example of side S, the smaller of the crop and tile sizes.

        Returns:
            `pre` and `post`, (S, S, 3) uint8; `mask` and `valid`, (S, S) bool; and class maps, (S, S) uint8.
        """
        settings = self.settings
        is_synthetic = rng.random() < self.synthetic_probability
        pairs = self.synthetic_pairs if is_synthetic and self.synthetic_pairs else self.real_pairs
        near_change = rng.random() < settings.near_change
        if near_change:
            pairs = self._changed_pairs[pairs]
        tile = pairs.sample_pair(rng).layers

        angle = rng.uniform(-180, 180) if rng.random() < settings.rotate else 0.0
        min_scale, max_scale = settings.scale
        scale = math.exp(rng.uniform(math.log(min_scale), math.log(max_scale)))
        crop = apply_random_affine_crop(tile, settings.crop, rng, near_change, angle, scale)

        example = {name: crop[name] for name in (*DATES, "mask", "valid")}
        if self.with_classes:
            # The class loss ignores class 0, so a pair without class maps contributes only to the change loss.
            unlabeled = np.zeros(crop["mask"].shape, np.uint8)
            example |= {name: crop.get(name, unlabeled) for name in CLASS_MAPS}
        example = apply_color_jitter(apply_random_d4(example, rng), rng, settings.jitter)
        return apply_random_blur(example, rng, settings.blur)
