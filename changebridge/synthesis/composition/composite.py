"""A synthetic pair as composed from real pixels, before a bridge renders it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from changebridge.data.pair import DATES, Layers, Pair, get_valid_mask
from changebridge.synthesis.composition.footprints import Shadow
from changebridge.synthesis.composition.image_ops import apply_appearance_shift, blend_images, to_uint8
from changebridge.synthesis.composition.instances import InstanceCrop, Window

FULL_WINDOW: Window = np.s_[:, :]


@dataclass
class Composite:
    """A mutable pair under composition.

    Attributes:
        base_pair: The real pair that is being edited.
        layers: Copies of the images, (H, W, 3) uint8, and of the labels and `valid`, (H, W).
        source_keys: The keys of the pairs that supplied pasted pixels or captions.
        metadata: Entries for the output pair's JSON.
        simulated_date: The date that was derived from the other, if only one image of `base_pair` is used.
        pasted_masks: By date, the pixels that pasting modified, including blended context. (H, W) bool.
        class_maps: By date, the class ID of each pasted instance, and 0 elsewhere. (H, W) uint8.
        generated_mask: The synthetic objects of both dates, including hard negatives. (H, W) bool.
        ground_images: By date, the image before its first object was added, if it has one. (H, W, 3) uint8.
        protected_mask: Existing objects, which a bridge that draws must not modify. (H, W) bool.
        shadows: By date, the shadow that such a bridge is asked for.
        needs_rendering: False if the images are final, so that a bridge must leave them unchanged.
    """

    base_pair: Pair
    layers: Layers
    source_keys: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    simulated_date: str | None = None

    def __post_init__(self) -> None:
        layers = self.layers | {"valid": get_valid_mask(self.layers)}
        self.layers = {name: array.copy() for name, array in layers.items()}
        shape = layers["valid"].shape
        self.pasted_masks = {date: np.zeros(shape, bool) for date in DATES}
        self.class_maps = {date: np.zeros(shape, np.uint8) for date in DATES}
        self.generated_mask = np.zeros(shape, bool)
        self.ground_images: dict[str, np.ndarray] = {}
        self.protected_mask = np.zeros(shape, bool)
        self.shadows: dict[str, Shadow] = {}
        self.needs_rendering = True

    def _record_object(self, mask: np.ndarray, date: str, class_id: int, window: Window = FULL_WINDOW) -> None:
        if date not in self.ground_images:
            self.ground_images[date] = self.layers[date].copy()
        self.class_maps[date][window][mask] = class_id
        self.generated_mask[window] |= mask

    def blend_pixels(
        self, image: np.ndarray, alpha: np.ndarray, date: str, source_key: str, window: Window = FULL_WINDOW
    ) -> None:
        """Blend `image`, (h, w, 3) uint8, into `window` of `date` with `alpha`, (h, w) float in [0, 1]."""
        self.layers[date][window] = blend_images(self.layers[date][window], image, alpha)
        self.pasted_masks[date][window] |= alpha > 0
        if source_key not in self.source_keys:
            self.source_keys.append(source_key)

    def paste_instance(self, crop: InstanceCrop, window: Window, date: str, class_id: int) -> None:
        """Blend `crop` into `window` of `date`, and record its class. The labels are not modified."""
        self._record_object(crop.mask, date, class_id, window)
        self.blend_pixels(crop.image, crop.alpha, date, crop.source_key, window)

    def fill_footprint(self, footprint: np.ndarray, color: np.ndarray, date: str, class_id: int) -> None:
        """Fill `footprint`, (H, W) bool, with `color`, (3,) or (N, 3), and record its class, but no label."""
        self._record_object(footprint, date, class_id)
        self.layers[date][footprint] = to_uint8(color)
        self.pasted_masks[date] |= footprint

    def label_change(self, object_mask: np.ndarray, date: str, window: Window = FULL_WINDOW) -> None:
        """Label `object_mask`, (h, w) bool within `window`, as objects that are present only at `date`."""
        direction_layer = "built" if date == "post" else "removed"
        for name in ("mask", direction_layer):
            if name in self.layers:
                self.layers[name][window] |= object_mask


# Maps a pair index and that pair's random generator to a composite.
Compositor = Callable[[int, np.random.Generator], Composite]


def clip_to_tile(crop: InstanceCrop, center: np.ndarray, allowed_mask: np.ndarray) -> tuple[InstanceCrop, Window]:
    """Position `crop` on a tile, and clip it to the tile's allowed pixels.

    Args:
        crop: The instance to position.
        center: The (row, column) of the crop's center in the tile, shape (2,).
        allowed_mask: (H, W) bool.

    Returns:
        The clipped crop, and its window in the tile.
    """
    crop_shape = np.array(crop.mask.shape)
    origin = center - crop_shape // 2
    top, left = origin.clip(0)
    bottom, right = np.minimum(origin + crop_shape, allowed_mask.shape)
    tile_window = np.s_[top:bottom, left:right]
    crop_window = np.s_[top - origin[0] : bottom - origin[0], left - origin[1] : right - origin[1]]
    alpha = crop.alpha[crop_window] * allowed_mask[tile_window]
    mask = crop.mask[crop_window] & allowed_mask[tile_window]
    return InstanceCrop(crop.source_key, crop.image[crop_window], alpha, mask), tile_window


def create_single_date_composite(
    base_pair: Pair, date: str, empty_labels: Layers, rng: np.random.Generator
) -> Composite:
    """Create an unchanged pair from the `date` image of `base_pair` and an appearance-shifted copy, in random order."""
    image = base_pair.layers[date]
    valid_mask = get_valid_mask(base_pair.layers)
    real_date, simulated_date = rng.permutation(DATES).tolist()
    simulated_image = apply_appearance_shift(image, rng) * valid_mask[..., None]
    layers = {real_date: image, simulated_date: simulated_image, "valid": valid_mask}
    return Composite(base_pair, layers | empty_labels, simulated_date=simulated_date)
