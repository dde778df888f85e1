import numpy as np
import pytest

from changebridge.data.transforms import (
    apply_color_jitter,
    apply_random_affine_crop,
    apply_random_blur,
    apply_random_d4,
)


def create_coordinate_tile(size=128):
    """Create a tile whose red and green values are each pixel's row and column, and whose blue value is 255."""
    rows, columns = np.indices((size, size), np.uint8)
    image = np.dstack([rows, columns, np.full_like(rows, 255)])
    return {"pre": image, "post": image, "mask": np.zeros((size, size), bool), "pre_classes": rows}


def test_d4_applies_all_eight_symmetries_to_every_layer():
    image = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    layers = {"pre": image, "mask": image[..., 0] > 20}
    results = [apply_random_d4(layers, np.random.default_rng(seed)) for seed in range(60)]
    assert all(np.array_equal(result["mask"], result["pre"][..., 0] > 20) for result in results)
    assert len({result["pre"].tobytes() for result in results}) == 8


@pytest.mark.parametrize(("angle", "scale"), [(0, 1), (30, 1), (-110, 0.7), (75, 1.6)])
def test_affine_crop_applies_angle_and_scale_to_every_layer(angle, scale):
    crop = apply_random_affine_crop(create_coordinate_tile(), 48, np.random.default_rng(0), False, angle, scale)
    rows = crop["pre"][..., 0].astype(int)
    assert np.abs(rows - crop["pre_classes"])[crop["valid"]].max() <= 1
    row_step, column_step = (crop["pre"][24, 44, :2].astype(int) - crop["pre"][24, 4, :2]) / 40
    assert np.hypot(row_step, column_step) == pytest.approx(1 / scale, abs=0.04)
    assert np.degrees(np.arctan2(row_step, column_step)) == pytest.approx(angle, abs=3)


def test_affine_crop_marks_pixels_outside_tile_invalid():
    tile = create_coordinate_tile(64) | {"mask": np.ones((64, 64), bool)}
    crop = apply_random_affine_crop(tile, 64, np.random.default_rng(0), False, 45, 0.5)
    assert crop["valid"].sum() == pytest.approx(32**2, rel=0.05)
    assert np.array_equal(crop["mask"], crop["valid"])


@pytest.mark.parametrize(("angle", "scale"), [(0, 1), (45, 0.7), (45, 1.6), (200, 1)])
def test_crop_near_change_contains_valid_change_even_in_corner(angle, scale):
    tile = create_coordinate_tile() | {"valid": np.ones((128, 128), bool)}
    tile["mask"][:3, :3] = True
    tile["mask"][64:, 64:] = True
    tile["valid"][64:, 64:] = False
    for seed in range(30):
        crop = apply_random_affine_crop(tile, 32, np.random.default_rng(seed), True, angle, scale)
        assert (crop["mask"] & crop["valid"]).any()


def test_jitter_strength_bounds_brightness_of_each_date():
    gray = np.full((4, 4, 3), 100, np.uint8)
    for strength in (0.25, 0.5):
        results = [
            apply_color_jitter({"pre": gray, "post": gray}, np.random.default_rng(seed), strength)
            for seed in range(100)
        ]
        pre, post = (np.array([result[date].mean() for result in results]) for date in ("pre", "post"))
        assert np.abs(pre - 100).max() == pytest.approx(100 * strength, abs=4)
        assert (pre != post).mean() > 0.8


def test_blur_changes_images_with_given_probability_and_no_labels():
    image = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    layers = {"pre": image, "post": image, "mask": image[..., 0] > 127}
    results = [apply_random_blur(layers, np.random.default_rng(seed), 0.25) for seed in range(400)]
    assert np.mean([(result["pre"] != image).any() for result in results]) == pytest.approx(0.25, abs=0.06)
    assert all(np.array_equal(result["mask"], layers["mask"]) for result in results)
