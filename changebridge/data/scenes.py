"""Procedural aerial scenes for the demo: fields, roads, trees and houses, in summer and then in autumn."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from changebridge.data.pair import Layers, encode_png
from changebridge.data.sources.annotations import build_caption_document
from changebridge.data.sources.specs import CAPTIONS_FILENAME, SECOND_PALETTE
from changebridge.errors import InputError
from changebridge.utils.filesystem import format_json
from changebridge.utils.output_directory import lock_output_directory
from changebridge.utils.outputs import write_missing_output

SCENE_COUNTS = {"train": 4, "val": 3, "test": 3}
DEFAULT_SIZE = 512
LABEL_TYPES = ("mask", "classes", "captions")
FIELD_COUNT = 9
# The RGB color of each crop, by date.
FIELD_COLORS = np.array(
    [
        [(88, 120, 62), (136, 124, 76)],
        [(158, 148, 92), (116, 94, 70)],
        [(108, 132, 74), (112, 116, 72)],
        [(128, 108, 84), (100, 118, 70)],
    ],
    np.float32,
)
TREE_COLORS = ((42, 74, 40), (104, 78, 40))
ROOF_COLORS = ((150, 78, 60), (92, 94, 100), (176, 174, 168), (70, 72, 80), (128, 104, 88))
# The (x, y) offset in pixels, by date.
SHADOW_OFFSETS = ((2, 2), (3, 5))
# The color and the width in pixels of a road's shoulder, and of its surface.
ROAD_STROKES = (((160, 154, 140), 12), ((112, 112, 114), 8))
HOUSE_SPACING = 38


class House(NamedTuple):
    """A rectangle's (4, 2) int32 corners, its (3,) RGB roof color, and the dates (0, 1) at which it exists."""

    corners: np.ndarray
    color: np.ndarray
    dates: tuple[int, ...]


def _sample_texture(size: int, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Sample blurred noise of unit variance, shape (size, size, 1)."""
    noise = cv2.GaussianBlur(rng.standard_normal((size, size), np.float32), (0, 0), sigma)
    return (noise / noise.std())[..., None]


def _render_fields(size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Render a Voronoi partition into fields, as one (size, size, 3) float32 image for each date."""
    rows, columns = np.mgrid[:size, :size].astype(np.float32)
    centers = rng.uniform(0, size, (FIELD_COUNT, 2))
    field_map = np.argmin([np.abs(rows - y) + np.abs(columns - x) for y, x in centers], axis=0)
    angle = rng.uniform(0, np.pi, FIELD_COUNT)[field_map]
    crop_map = rng.integers(len(FIELD_COLORS), size=FIELD_COUNT)[field_map]
    furrows = np.sin((rows * np.cos(angle) + columns * np.sin(angle)) * 1.3)[..., None] * 4
    soil = 5 * _sample_texture(size, 9, rng) + rng.normal(0, 7, (FIELD_COUNT, 1))[field_map]
    images = []
    for date in (0, 1):
        image = FIELD_COLORS[crop_map, date] + furrows + soil + 3 * _sample_texture(size, 1.5, rng)
        images.append(image.astype(np.float32))
    return images


def _sample_houses(
    origin: np.ndarray, direction: np.ndarray, occupied_mask: np.ndarray, rng: np.random.Generator
) -> list[House]:
    """Sample houses on both sides of a road, and add their plots to `occupied_mask`."""
    normal = np.array([-direction[1], direction[0]])
    houses = []
    for distance in range(-len(occupied_mask), len(occupied_mask), HOUSE_SPACING):
        for side in (-1, 1):
            center = origin + distance * direction + side * rng.uniform(25, 31) * normal
            length, depth = rng.uniform(10, 15) * direction, rng.uniform(8, 11) * normal
            corners = center + np.array([-length - depth, length - depth, length + depth, -length + depth])
            plot_corners = (center + 1.2 * (corners - center)).astype(np.int32)
            plot_mask = cv2.fillPoly(np.zeros_like(occupied_mask), [plot_corners], (1,))
            if rng.random() < 0.5 and plot_mask.any() and not (plot_mask & occupied_mask).any():
                occupied_mask |= plot_mask
                dates = [(0, 1), (1,), (0,)][rng.choice(3, p=(0.5, 0.42, 0.08))]
                color = rng.choice(ROOF_COLORS) + rng.normal(0, 6, 3)
                houses.append(House(corners.round().astype(np.int32), color, dates))
    return houses


def _sample_trees(occupied_mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample trees away from roads and houses, as (N, 3) integers: x, y and radius."""
    free_mask = cv2.dilate(occupied_mask, np.ones((13, 13), np.uint8)) == 0
    forest_mask = (_sample_texture(len(occupied_mask), 14, rng)[..., 0] > 0.9) & free_mask
    centers = np.argwhere(forest_mask & (rng.random(forest_mask.shape) < 0.012))[:, ::-1]
    return np.column_stack([centers, rng.integers(3, 7, len(centers))])


def _draw_objects(image: np.ndarray, date: int, houses: list[House], trees: np.ndarray) -> None:
    shadow_x, shadow_y = SHADOW_OFFSETS[date]
    shadow_mask = np.zeros(image.shape[:2], np.float32)
    for house in houses:
        points = np.vstack([house.corners, house.corners + SHADOW_OFFSETS[date]]).astype(np.int32)
        cv2.fillConvexPoly(shadow_mask, cv2.convexHull(points), (1,))
    for x, y, radius in trees.tolist():
        cv2.circle(shadow_mask, (x + shadow_x, y + shadow_y), radius, (1,), -1)
    image *= 1 - 0.55 * cv2.GaussianBlur(shadow_mask, (0, 0), 0.8)[..., None]
    for x, y, radius in trees.tolist():
        cv2.circle(image, (x, y), radius, TREE_COLORS[date], -1)
        cv2.circle(image, (x - 1, y - 1), radius // 2, [1.25 * channel for channel in TREE_COLORS[date]], -1)
    for house in houses:
        a, b, c, d = house.corners
        shaded_half = np.array([a, b, (b + c) // 2, (a + d) // 2])
        cv2.fillPoly(image, [house.corners], house.color.tolist())
        cv2.fillPoly(image, [shaded_half], (0.78 * house.color).tolist())


def create_scene(size: int, rng: np.random.Generator) -> Layers:
    """Create one procedural scene.

    Returns:
        `pre` and `post`, (size, size, 3) uint8 RGB. `mask`, the houses that exist at only one date, and `built`,
        those that exist only at the second; both (size, size) bool.
    """
    images = _render_fields(size, rng)
    occupied_mask = np.zeros((size, size), np.uint8)
    roads = []
    for angle in rng.uniform(0, np.pi, 2):
        origin, direction = rng.uniform(0.2, 0.8, 2) * size, np.array([np.cos(angle), np.sin(angle)])
        roads.append((origin, direction))
        start, end = ((origin + distance * direction).astype(int).tolist() for distance in (-2 * size, 2 * size))
        cv2.line(occupied_mask, start, end, (1,), 14)
        for image in images:
            for color, width in ROAD_STROKES:
                cv2.line(image, start, end, color, width)
    houses = [house for road in roads for house in _sample_houses(*road, occupied_mask, rng)]
    trees = _sample_trees(occupied_mask, rng)
    for date, image in enumerate(images):
        _draw_objects(image, date, [house for house in houses if date in house.dates], trees)
        gain = rng.uniform(0.9, 1.1)
        images[date] = cv2.GaussianBlur(image, (0, 0), 0.6) * gain + 3 * _sample_texture(size, 0.6, rng)
    change_map = np.zeros((size, size), np.uint8)  # 1 where removed, 2 where built.
    for house in houses:
        if len(house.dates) == 1:
            cv2.fillPoly(change_map, [house.corners], (1 + house.dates[0],))
    pre, post = (image.clip(0, 255).astype(np.uint8) for image in images)
    return {"pre": pre, "post": post, "mask": change_map > 0, "built": change_map == 2}


def _create_class_maps(scene: Layers) -> Layers:
    building, vegetation = (list(SECOND_PALETTE).index(name) for name in ("building", "low vegetation"))
    pre_classes = np.where(scene["built"], vegetation, building) * scene["mask"]
    post_classes = np.where(scene["built"], building, vegetation) * scene["mask"]
    return {"pre_classes": pre_classes.astype(np.uint8), "post_classes": post_classes.astype(np.uint8)}


def _write_scene(split_directory: Path, filename: str, scene: Layers, label_type: str) -> None:
    arrays = {"A": scene["pre"], "B": scene["post"]}
    if label_type == "mask":
        arrays["label"] = scene["mask"]
    elif label_type == "classes":
        arrays |= _create_class_maps(scene)
    for directory_name, pixels in arrays.items():
        write_missing_output(split_directory / directory_name / filename, encode_png(pixels))


def write_scenes(
    out: Path | str, seed: int = 0, labels: str = "mask", size: int = DEFAULT_SIZE, *, replace_stale: bool = False
) -> Path:
    """Write a small procedural dataset in the A/B/label layout.

    Args:
        out: The output directory.
        seed: The random seed.
        labels: "mask", "classes" or "captions".
        size: The height and width of each scene, in pixels.
        replace_stale: Replace scenes that were written with other arguments.

    Returns:
        The output directory.
    """
    if labels not in LABEL_TYPES:
        raise InputError(f"labels is {labels!r}, expected one of {', '.join(LABEL_TYPES)}")
    output_directory = Path(out)
    rng = np.random.default_rng(seed)
    captions = []
    cache_key = {"seed": seed, "form": None if (labels, size) == ("mask", DEFAULT_SIZE) else [labels, size]}
    with lock_output_directory(output_directory, "made-up scenes", cache_key, replace_stale):
        for split, scene_count in SCENE_COUNTS.items():
            for scene_index in range(scene_count):
                scene, filename = create_scene(size, rng), f"made-up-{scene_index}.png"
                _write_scene(output_directory / split, filename, scene, labels)
                caption = "houses are built along the road" if scene["built"].any() else "no house is built"
                metadata = {"split": split, "captions": [caption], "changeflag": int(scene["mask"].any())}
                captions.append((filename, metadata))
        if labels == "captions":
            write_missing_output(output_directory / CAPTIONS_FILENAME, format_json(build_caption_document(captions)))
    return output_directory
