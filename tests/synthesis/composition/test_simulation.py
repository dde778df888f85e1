import numpy as np
import pytest

from changebridge.bridge.conditioning import ADDED
from changebridge.synthesis.composition.ground_texture import cover_with_ground
from changebridge.synthesis.composition.image_ops import dilate_mask
from changebridge.synthesis.composition.instances import InstanceBank, InstanceImage
from changebridge.synthesis.composition.land_cover import paint_land_cover
from changebridge.synthesis.composition.seams import blend_seams
from changebridge.synthesis.composition.simulation import FilledPriorSimulation

MARGIN = 8
SHAPE = (160, 160)
VALID_MASK = np.ones(SHAPE, bool)
BLOCK_WINDOW = np.s_[40:120, 40:120]
BLOCK_MASK = np.zeros(SHAPE, bool)
BLOCK_MASK[BLOCK_WINDOW] = True


def create_block_image():
    """Return noise with a mean of 100 and a standard deviation of 10, under a white block."""
    ground = np.random.default_rng(0).normal(100, 10, (*SHAPE, 1)).round().astype(np.uint8).repeat(3, axis=2)
    return np.where(BLOCK_MASK[..., None], np.uint8(255), ground)


def cover_block(image, seed=0, valid_mask=VALID_MASK):
    return cover_with_ground(image, BLOCK_MASK, valid_mask, MARGIN, np.random.default_rng(seed))


def test_cover_has_the_mean_and_variance_of_the_ground_and_leaves_the_rest():
    image = create_block_image()
    actual = cover_block(image)
    assert actual[BLOCK_MASK].mean() == pytest.approx(100, abs=2)
    assert actual[BLOCK_MASK].std() == pytest.approx(10, rel=0.3)
    background_mask = ~dilate_mask(BLOCK_MASK, 1.5 * MARGIN)
    np.testing.assert_array_equal(actual[background_mask], image[background_mask])


def test_cover_prefers_soil_to_a_larger_and_smoother_roof():
    image = np.full((*SHAPE, 3), (120, 140, 160), np.uint8)
    image[:, :30] = create_block_image()[:, :30] + np.uint8((20, 10, 0))
    np.testing.assert_allclose(cover_block(image)[BLOCK_MASK].mean(axis=0), (120, 110, 100), atol=3)


def test_cover_is_not_periodic_and_varies_by_seed():
    first, second = (cover_block(create_block_image(), seed)[BLOCK_WINDOW][..., 0] for seed in (0, 1))
    correlations = [np.corrcoef(first[:, :-lag].ravel(), first[:, lag:].ravel())[0, 1] for lag in range(4, 50)]
    assert max(correlations) < 0.2
    assert np.corrcoef(first.ravel(), second.ravel())[0, 1] < 0.2


@pytest.mark.parametrize("valid_radius", [10, 30], ids=["no patch fits", "patches fit"])
def test_cover_copies_no_invalid_pixel(valid_radius):
    valid_mask = dilate_mask(BLOCK_MASK, valid_radius)
    actual = cover_block(create_block_image() * valid_mask[..., None], valid_mask=valid_mask)
    assert actual[BLOCK_MASK].mean() == pytest.approx(100, abs=5)


def test_seam_blending_removes_a_halo_and_antialiases_only_the_outline():
    prior = np.full((*SHAPE, 3), 100, np.uint8)
    image = prior - np.uint8(30) * dilate_mask(BLOCK_MASK, 1.5 * MARGIN)[..., None]
    image[BLOCK_MASK] = 200
    row = blend_seams(image, prior, BLOCK_MASK, BLOCK_MASK, MARGIN)[80, :80, 0].tolist()
    assert row[:39] == [100] * 39
    assert 100 < row[39] < row[40] < 200
    assert row[41:] == [200] * 39


def test_seam_blending_keeps_the_texture_of_a_removal_but_not_its_tint():
    prior = np.full((*SHAPE, 3), 100, np.uint8)
    image = prior + np.uint8(20)
    image[::2] += np.uint8(20)
    actual = blend_seams(image, prior, np.zeros(SHAPE, bool), BLOCK_MASK, MARGIN)
    np.testing.assert_allclose(actual[60:100:2, 60:100], 110, atol=1)
    np.testing.assert_allclose(actual[61:100:2, 60:100], 90, atol=1)


@pytest.mark.parametrize("roof_color", [(80, 110, 80), (110, 70, 110)], ids=["green", "purple"])
def test_simulated_roof_has_no_green_or_purple_tint(roof_color):
    image = np.full((*SHAPE, 3), roof_color, np.uint8)
    control_map = BLOCK_MASK * np.uint8(ADDED)
    instance_bank = InstanceBank([InstanceImage("tile", "post", image, image, control_map, VALID_MASK)], False)
    layers = {"pre": image, "valid": VALID_MASK}
    prior = FilledPriorSimulation(instance_bank, []).build_inputs(layers, control_map, np.random.default_rng(0))[
        "composite"
    ]
    assert np.ptp(prior[BLOCK_MASK], axis=1).max() <= 1


@pytest.mark.parametrize(("class_name", "has_shadow"), [("Building", True), ("low_vegetation", False)])
def test_land_cover_building_casts_a_shadow_and_other_classes_get_real_texture(class_name, has_shadow):
    texture = np.random.default_rng(0).normal(200, 10, (*SHAPE, 1)).round().astype(np.uint8).repeat(3, axis=2)
    control_map = BLOCK_MASK.astype(np.uint8)
    instance_bank = InstanceBank([InstanceImage("tile", "post", texture, texture, control_map, VALID_MASK)], True)
    layers = {"pre": np.full((*SHAPE, 3), 100, np.uint8), "valid": VALID_MASK}
    simulation = FilledPriorSimulation(instance_bank, ["unchanged", class_name])
    prior = simulation.build_inputs(layers, control_map, np.random.default_rng(0))["composite"]
    assert (prior.min() < 80) == has_shadow
    is_textured = np.abs(np.diff(prior[50:110, 50:110].astype(int), axis=0)).mean() > 5
    assert is_textured != has_shadow


def test_land_cover_texture_comes_from_the_image_of_the_closest_color():
    control_map = BLOCK_MASK.astype(np.uint8)
    images = [np.full((*SHAPE, 3), level, np.uint8) for level in (40, 120, 220)]
    sources = [InstanceImage("tile", "post", image, image, control_map, VALID_MASK) for image in images]
    for seed in range(5):
        actual = paint_land_cover(images[1] - 10, control_map, InstanceBank(sources, True), np.random.default_rng(seed))
        assert (actual[50:110, 50:110] == 120).all()
