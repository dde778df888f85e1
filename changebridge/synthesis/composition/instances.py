"""The instance bank: the objects that training labels outline, indexed for pasting."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from changebridge.bridge.conditioning import ADDED
from changebridge.data.pair import DATES, Layers, Pair, get_valid_mask
from changebridge.data.store import PairSequence
from changebridge.errors import InputError
from changebridge.synthesis.composition.image_ops import (
    compute_distance_transform,
    feather_mask,
)

# In pixels. Smaller components are annotation artifacts.
MIN_INSTANCE_AREA = 16
# Bounds the bank's memory. Changed tiles past this count are subsampled evenly.
MAX_BANK_TILES = 1000
OTHER_DATE = {"pre": "post", "post": "pre"}
EROSION_KERNEL = np.ones((3, 3), np.uint8)
# An object has gradients across its outline. Texture, such as forest, has them along it too, which discounts them.
TEXTURE_WEIGHT = 0.7
# In a near tie, an object is taken to be added rather than removed.
ADDITION_BIAS = 0.13

Window = tuple[slice, slice]


@dataclass(frozen=True)
class InstanceImage:
    """One date of a tile, with the labeled objects present at that date.

    Attributes:
        key: The key of the source pair.
        date: "pre" or "post".
        image: The image of `date`, (H, W, 3) uint8.
        reference_image: The image of the other date, (H, W, 3) uint8.
        class_map: Each object's class ID, or `ADDED` for binary labels; 0 elsewhere. (H, W) uint8.
        valid_mask: (H, W) bool.
    """

    key: str
    date: str
    image: np.ndarray
    reference_image: np.ndarray
    class_map: np.ndarray
    valid_mask: np.ndarray


class Instance(NamedTuple):
    """One connected component of an `InstanceImage`. `center` is (x, y); `is_complete` is false if a border cuts it."""

    image_index: int
    component_label: int
    class_id: int
    area: int
    center: tuple[float, float]
    is_complete: bool


@dataclass(frozen=True)
class InstanceCrop:
    """One or more instances with their surroundings.

    Attributes:
        source_key: The key of the source pair.
        image: (h, w, 3) uint8.
        alpha: The blending weight, (h, w) float in [0, 1]. It is 1 under `mask`.
        mask: The instances' pixels, (h, w) bool.
    """

    source_key: str
    image: np.ndarray
    alpha: np.ndarray
    mask: np.ndarray


def _compute_gradient(values: np.ndarray) -> np.ndarray:
    """Return the Sobel gradient of (H, W) `values` as complex numbers x + iy."""
    return cv2.Sobel(values, cv2.CV_32F, 1, 0) + 1j * cv2.Sobel(values, cv2.CV_32F, 0, 1)


def _infer_added_mask(layers: Layers) -> np.ndarray:
    """Return the components of the change mask whose outline follows the edges of the post image, (H, W) bool."""
    change_mask = layers["mask"].astype(np.uint8)
    component_count, labels = cv2.connectedComponents(change_mask)
    component_labels = np.asarray(labels, np.int32)
    is_outline = change_mask > cv2.erode(change_mask, EROSION_KERNEL)
    normals = np.sign(_compute_gradient(cv2.GaussianBlur(change_mask.astype(np.float32), (0, 0), 1.5))[is_outline])
    scores = {}
    for date in DATES:
        gradient = _compute_gradient(cv2.cvtColor(layers[date], cv2.COLOR_RGB2GRAY))[is_outline] * normals.conj()
        strengths = []
        for values in (gradient.real, gradient.imag):
            sums = np.bincount(component_labels[is_outline], np.abs(values), component_count)
            # Neighboring objects mostly change in the same direction, so the tile's total breaks near ties.
            strengths.append(np.log(sums + 1) + np.log(sums.sum() + 1))
        across_outline, along_outline = strengths
        scores[date] = across_outline - TEXTURE_WEIGHT * along_outline
    is_added = scores["post"] - scores["pre"] > -ADDITION_BIAS
    return layers["mask"] & is_added[component_labels]


def assign_objects_to_dates(layers: Layers, is_semantic: bool = False) -> dict[str, np.ndarray]:
    """Determine at which date each labeled object is present.

    Args:
        layers: A labeled pair. Without `built` and `removed` masks, the date is inferred from the images' edges.
        is_semantic: Whether to return the pair's own class maps.

    Returns:
        By date, a (H, W) uint8 map of class IDs if `is_semantic`, else of `ADDED`. It is 0 outside objects.
    """
    if is_semantic:
        return {date: layers[f"{date}_classes"] for date in DATES}
    if "built" in layers and "removed" in layers:
        removed_mask, added_mask = layers["removed"], layers["built"]
    else:
        added_mask = _infer_added_mask(layers)
        removed_mask = layers["mask"] & ~added_mask
    return {"pre": removed_mask * np.uint8(ADDED), "post": added_mask * np.uint8(ADDED)}


def find_instances(image: InstanceImage, image_index: int) -> tuple[np.ndarray, list[Instance]]:
    """Return the component labels of `image`, (H, W) uint16 and unique across classes, and its instances."""
    component_map = np.zeros(image.class_map.shape, np.uint16)
    interior_mask = cv2.erode(image.valid_mask.astype(np.uint8), EROSION_KERNEL, borderValue=(0,)) > 0
    instances: list[Instance] = []
    for class_id in np.unique(image.class_map[image.class_map > 0]).tolist():
        class_mask = image.class_map == class_id
        label_count, labels, statistics, centers = cv2.connectedComponentsWithStats(class_mask.astype(np.uint8))
        label_offset = len(instances)
        component_map[class_mask] = labels[class_mask] + label_offset
        truncated_labels = set(labels[~interior_mask].tolist())
        for label in range(1, label_count):
            instance = Instance(
                image_index=image_index,
                component_label=label_offset + label,
                class_id=class_id,
                area=int(statistics[label, cv2.CC_STAT_AREA]),
                center=tuple(centers[label]),
                is_complete=label not in truncated_labels,
            )
            instances.append(instance)
    return component_map, instances


def average_by_component(component_labels: np.ndarray, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return, at each pixel, the mean of `values` under `mask` in its component. Tiny components shrink toward 0."""
    sums = np.bincount(component_labels.ravel(), (values * mask).ravel())
    areas = np.bincount(component_labels.ravel(), mask.ravel())
    return (sums / np.maximum(areas, MIN_INSTANCE_AREA))[component_labels]


def get_padded_window(top: int, left: int, height: int, width: int, padding: int) -> Window:
    """Return the row and column slices of a bounding box, extended by `padding` pixels on each side."""
    return np.s_[max(top - padding, 0) : top + height + padding, max(left - padding, 0) : left + width + padding]


def get_mask_window(mask: np.ndarray, padding: int) -> Window:
    """Return the padded bounding window of a nonempty (H, W) bool `mask`."""
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return get_padded_window(top, left, height, width, padding)


class InstanceBank:
    """An index of the instances in a set of images.

    Attributes:
        images: The source images.
        is_semantic: Whether instances are land-cover regions with class IDs, rather than objects.
        raised_classes: The classes that have a roof and cast a shadow. By default `ADDED`, and none if `is_semantic`.
        component_maps: For each image, its instances' `component_label`, (H, W) uint16.
        instances_by_image: For each image, all its instances.
        instances: The instances of at least `MIN_INSTANCE_AREA` pixels.
    """

    def __init__(
        self, images: Iterable[InstanceImage], is_semantic: bool, raised_classes: list[int] | None = None
    ) -> None:
        self.images = list(images)
        self.is_semantic = is_semantic
        self.raised_classes = raised_classes or ([] if is_semantic else [ADDED])
        self.component_maps: list[np.ndarray] = []
        self.instances_by_image: list[list[Instance]] = []
        self.instances: list[Instance] = []
        for image_index, image in enumerate(self.images):
            component_map, instances = find_instances(image, image_index)
            self.component_maps.append(component_map)
            self.instances_by_image.append(instances)
            self.instances += [instance for instance in instances if instance.area >= MIN_INSTANCE_AREA]
        if not self.instances:
            raise InputError(f"the training labels outline no change of {MIN_INSTANCE_AREA} px or more to learn from")

    @cached_property
    def typical_side_length(self) -> float:
        """The square root of the median instance area, in pixels."""
        return float(np.sqrt(np.median([instance.area for instance in self.instances])))

    @cached_property
    def margin(self) -> float:
        """The width of context pasted with an instance, in pixels. It covers an object's shadow and yard."""
        if not self.raised_classes:
            return 2.0
        tile_size = len(self.component_maps[0])
        return float(np.clip(0.3 * self.typical_side_length, 2, tile_size / 16))

    @cached_property
    def removed_fraction(self) -> float:
        """The fraction of instances that are present in the pre image."""
        return float(np.mean([self.images[instance.image_index].date == "pre" for instance in self.instances]))

    @cached_property
    def instances_by_class(self) -> dict[int, list[Instance]]:
        """By class ID, the complete instances; or all instances, if fewer than a quarter are complete."""
        instances_by_class = {}
        for class_id in sorted({instance.class_id for instance in self.instances}):
            instances = [instance for instance in self.instances if instance.class_id == class_id]
            complete_instances = [instance for instance in instances if instance.is_complete]
            has_enough_complete = 4 * len(complete_instances) >= len(instances)
            instances_by_class[class_id] = complete_instances if has_enough_complete else instances
        return instances_by_class

    def sample_instance(self, class_id: int, rng: np.random.Generator) -> Instance:
        """Sample uniformly from `instances_by_class[class_id]`."""
        instances = self.instances_by_class[class_id]
        return instances[rng.integers(len(instances))]

    def compute_mean_color(self, instance: Instance) -> np.ndarray:
        """Return the mean color of `instance`, (3,) float in [0, 255]."""
        mask = self.component_maps[instance.image_index] == instance.component_label
        return self.images[instance.image_index].image[mask].mean(axis=0)

    def crop_instance(self, instance: Instance, radius: float = 0, margin: float | None = None) -> InstanceCrop:
        """Crop `instance` with the complete instances of its class within `radius` pixels, which preserves rows.

        The crop includes `margin` pixels of their surroundings, by default the bank's.
        """
        margin = self.margin if margin is None else margin
        source = self.images[instance.image_index]
        component_map = self.component_maps[instance.image_index]
        neighbors = self.instances_by_image[instance.image_index]
        is_selected = np.zeros(len(neighbors) + 1, bool)
        for neighbor in neighbors:
            distance = np.hypot(*np.subtract(neighbor.center, instance.center))
            is_compatible = neighbor.is_complete and neighbor.class_id == instance.class_id
            is_selected[neighbor.component_label] = is_compatible and distance <= radius
        is_selected[instance.component_label] = True
        window = get_mask_window(is_selected[component_map], padding=int(margin) + 2)
        mask = is_selected[component_map[window]]
        # Pasting part of an unselected instance would create an unlabeled change.
        excluded_mask = ((component_map[window] > 0) & ~mask) | ~source.valid_mask[window]
        exclusion_weight = np.clip(compute_distance_transform(excluded_mask) / 3 - 0.3, 0, 1)
        alpha = np.maximum(feather_mask(mask, margin) * exclusion_weight, mask)
        return InstanceCrop(source.key, source.image[window], alpha, mask)


def iterate_instance_images(pairs: Iterable[Pair], is_semantic: bool) -> Iterator[InstanceImage]:
    """Yield each date of the labeled `pairs` at which an object is present."""
    for pair in pairs:
        layers = pair.layers
        for date, class_map in assign_objects_to_dates(layers, is_semantic).items():
            if class_map.any():
                reference_image = layers[OTHER_DATE[date]]
                yield InstanceImage(pair.key, date, layers[date], reference_image, class_map, get_valid_mask(layers))


def build_instance_bank(training_pairs: PairSequence, is_semantic: bool = False) -> InstanceBank:
    """Index the instances of at most `MAX_BANK_TILES` changed pairs, by class map if `is_semantic`."""
    pairs = training_pairs.filter_changed().select_evenly(MAX_BANK_TILES)
    return InstanceBank(iterate_instance_images(pairs, is_semantic), is_semantic)


def warp_instance(crop: InstanceCrop, matrix: np.ndarray, size: tuple[int, int]) -> InstanceCrop:
    """Apply the (2, 3) affine `matrix` to the image, alpha and mask of `crop`. `size` is the output's (w, h)."""
    image = cv2.warpAffine(crop.image, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    mask = cv2.warpAffine(crop.mask.astype(np.float32), matrix, size) > 0.5
    alpha = np.maximum(cv2.warpAffine(crop.alpha, matrix, size), mask)
    return InstanceCrop(crop.source_key, image, alpha, mask)


def rotate_and_scale_instance(crop: InstanceCrop, degrees: float, scale: float, mirror: bool) -> InstanceCrop:
    """Mirror, rotate and scale `crop` about its center, into a crop large enough for the result."""
    size = np.array(crop.mask.shape[::-1])
    reflection = np.diag([-1 if mirror else 1, 1])
    linear = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] @ reflection
    output_size = np.ceil(np.abs(linear) @ size).astype(int)
    translation = (output_size - 1) / 2 - linear @ ((size - 1) / 2)
    return warp_instance(crop, np.column_stack([linear, translation]), tuple(output_size.tolist()))
