"""The layout compositor of a bridge that draws. It reuses the outlines of real objects, and none of their pixels."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from changebridge.bridge.conditioning import ADDED
from changebridge.data.pair import DATES
from changebridge.synthesis.composition.composite import Composite
from changebridge.synthesis.composition.footprints import (
    sample_object_color,
    sample_shadow,
    shade_roof,
    vary_roof_color,
)
from changebridge.synthesis.composition.image_ops import dilate_mask
from changebridge.synthesis.composition.instances import MIN_INSTANCE_AREA, Instance, get_mask_window
from changebridge.synthesis.composition.layout import GROUP_RADII, LayoutCompositor, PlacementMaps

POSITION_CANDIDATE_COUNT = 8
LARGE_OBJECT_SCALES = (2.0, 6.0)
# In pixels. It removes the staircase of a rasterized outline, which magnification would expose.
OUTLINE_TOLERANCE = 1.2
# The fraction of a footprint that may lie on ground where nothing is built, such as roads.
MAX_EXCLUDED_FRACTION = 0.1


@dataclass
class StreetLayoutCompositor(LayoutCompositor):
    """Positions groups of real outlines as rigid bodies, so that rows keep their order, and gives each a color.

    Attributes:
        large_object_probability: That a group is one magnified outline. Few labels rarely include a large building.
    """

    large_object_probability: float = 0.15

    @cached_property
    def _outlines(self) -> dict[Instance, np.ndarray]:
        """By instance, the (x, y) vertices of its outline, (N, 2) int32."""
        outlines = {}
        for instance in self.instance_bank.instances_by_class[ADDED]:
            mask = self.instance_bank.component_maps[instance.image_index] == instance.component_label
            contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            outlines[instance] = cv2.approxPolyDP(contours[0], OUTLINE_TOLERANCE, closed=True)[:, 0]
        return outlines

    def _sample_outlines(self, is_large: bool, rng: np.random.Generator) -> list[np.ndarray]:
        """Return the mirrored, rotated and scaled outlines of a group around the origin, each (N, 2) float."""
        bank = self.instance_bank
        anchor = bank.sample_instance(ADDED, rng)
        radius = 0 if is_large else bank.typical_side_length * rng.choice(GROUP_RADII)
        min_scale, max_scale = LARGE_OBJECT_SCALES if is_large else self.settings.scale
        # Squaring favors the lower end of the range, at which the bridge has seen the most objects.
        scale = min_scale * (max_scale / min_scale) ** (rng.random() ** 2)
        linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)[:, :2] * [rng.choice((-1, 1)), 1]
        return [
            (self._outlines[neighbor] - anchor.center) @ linear.T
            for neighbor in bank.instances_by_image[anchor.image_index]
            if neighbor in self._outlines and np.hypot(*np.subtract(neighbor.center, anchor.center)) <= radius
        ]

    def _select_position(self, outlines: list[np.ndarray], centers: np.ndarray, maps: PlacementMaps) -> np.ndarray:
        """Return the feasible footprints at the best of `centers`, (H, W) int32: outline index + 1, or 0."""
        best_labels, best_score = np.zeros(maps.valid_mask.shape, np.int32), 0.0
        label_count = len(outlines) + 1
        blocked_mask = maps.occupied_mask | ~maps.valid_mask
        for center in centers:
            labels = np.zeros_like(best_labels)
            for label, outline in enumerate(outlines, 1):
                cv2.fillPoly(labels, [(outline + center[::-1]).round().astype(np.int32)], (label,))
            covered = labels > 0
            covered_labels = labels[covered]
            areas, blocked_areas, excluded_areas = (
                np.bincount(covered_labels, mask[covered], label_count)
                for mask in (covered, blocked_mask, maps.excluded_mask)
            )
            is_feasible = (areas >= MIN_INSTANCE_AREA) & (blocked_areas == 0)
            is_feasible &= excluded_areas <= MAX_EXCLUDED_FRACTION * areas
            if not is_feasible.any():
                continue
            edge_energy = maps.edge_energy[covered][is_feasible[covered_labels]].mean()
            score = areas[is_feasible].sum() / np.sqrt(edge_energy + 1)
            if score > best_score:
                best_labels, best_score = labels * is_feasible[labels], score
        return best_labels

    def __call__(self, pair_index: int, rng: np.random.Generator) -> Composite:
        composite, maps = self._sample_base_pair(pair_index, rng)
        hard_negative_probability = 1.0 if rng.random() < self.settings.unchanged else self.settings.decoys
        composite.shadows = {date: sample_shadow(self.instance_bank.margin, rng) for date in DATES}
        for _ in range(rng.integers(*self.settings.groups, endpoint=True)):
            free_pixels = np.argwhere(maps.valid_mask & ~maps.occupied_mask & ~maps.excluded_mask)
            if len(free_pixels) == 0:
                break
            is_large = rng.random() < self.large_object_probability
            centers = free_pixels[rng.integers(len(free_pixels), size=POSITION_CANDIDATE_COUNT)]
            labels = self._select_position(self._sample_outlines(is_large, rng), centers, maps)
            dates = self._sample_dates(hard_negative_probability, rng)
            color = sample_object_color(ADDED, self.instance_bank, rng)
            if is_large:
                color = vary_roof_color(color, rng)
            for label in np.unique(labels[labels > 0]):
                footprint = labels == label
                roof_color = color * np.exp(rng.normal(0, 0.12))
                for date in dates:
                    # The same roof differs in brightness between two acquisitions.
                    date_color = roof_color * np.exp(rng.normal(0, 0.1))
                    window = get_mask_window(footprint, padding=3)
                    roof = shade_roof(footprint[window], date_color, composite.shadows[date], self.instance_bank, rng)
                    composite.fill_footprint(footprint, roof, date, ADDED)
                if len(dates) == 1:
                    composite.label_change(footprint, dates[0])
            maps.occupied_mask |= dilate_mask(labels > 0, self.instance_bank.margin)
        return composite
