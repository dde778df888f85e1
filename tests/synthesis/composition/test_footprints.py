from dataclasses import replace

import cv2
import numpy as np
import pytest

from changebridge.bridge.conditioning import ADDED, REMOVED
from changebridge.data.pair import DATES
from changebridge.data.store import Store
from changebridge.synthesis.composition.base_pairs import BasePairSampler
from changebridge.synthesis.composition.footprints import (
    Shadow,
    build_filled_inputs,
    erase_objects,
    estimate_shadow,
    shade_roof,
    vary_roof_color,
)
from changebridge.synthesis.composition.image_ops import add_shadow, dilate_mask
from changebridge.synthesis.composition.instances import InstanceBank, assign_objects_to_dates, build_instance_bank
from changebridge.synthesis.composition.street_layout import StreetLayoutCompositor
from changebridge.synthesis.footprint_dataset import FilledFootprintDataset
from tests.builders import TINY_SETTINGS
from tests.synthesis.stubs import ROAD_ROW_COUNT, OraclePseudoLabeler, segment_objects

GROUND = np.full((64, 64, 3), 100, np.uint8)
FIRST_WINDOW, SECOND_WINDOW = np.s_[8:20, 8:24], np.s_[40:52, 30:46]


@pytest.fixture(scope="module")
def instance_bank(real_store):
    return build_instance_bank(Store(real_store).get_split("train"))


def create_layout(first_value=ADDED, second_value=ADDED):
    layout = np.zeros((64, 64), np.uint8)
    layout[FIRST_WINDOW], layout[SECOND_WINDOW] = first_value, second_value
    return layout


def test_each_footprint_is_filled_with_its_own_mean_color(instance_bank):
    color_image = np.zeros_like(GROUND)
    color_image[8:20] = (100, 50, 25)
    color_image[12:16, 14:18] += np.uint8(12)  # A centered detail, which no shading explains.
    color_image[40:] = (10, 20, 30)
    inputs = build_filled_inputs(GROUND, color_image, create_layout(), instance_bank)
    expected = GROUND.copy()
    expected[FIRST_WINDOW], expected[SECOND_WINDOW] = (101, 51, 26), (10, 20, 30)
    np.testing.assert_array_equal(inputs["composite"], expected)
    np.testing.assert_array_equal(inputs["inpaint_mask"], dilate_mask(create_layout() > 0, 1.5 * instance_bank.margin))


def test_removed_object_leaves_no_trace_in_the_prior(instance_bank):
    image = GROUND.copy()
    image[FIRST_WINDOW] = 240
    np.testing.assert_array_equal(erase_objects(image, create_layout(REMOVED, 0) > 0, instance_bank.margin), GROUND)


def test_prior_reproduces_a_hip_roof_that_is_brighter_toward_the_sun(instance_bank):
    layout, shadow = create_layout(ADDED, 0), Shadow(np.array([3.0, 0.0]), 0.5)
    colors = np.zeros_like(GROUND)
    colors[layout > 0] = shade_roof(
        layout > 0, np.array([140, 120, 100]), shadow, instance_bank, np.random.default_rng(0)
    )
    prior = build_filled_inputs(GROUND, colors, layout, instance_bank, shadow)["composite"]
    np.testing.assert_allclose(prior[FIRST_WINDOW], colors[FIRST_WINDOW], atol=2)
    assert prior[14, 9].mean() > 1.05 * prior[14, 22].mean()
    np.testing.assert_allclose(prior[14, 25], (50, 50, 50), atol=2)


@pytest.mark.parametrize("offset", [(4, 0), (0, 4), (-4, 0), (0, -4)])
def test_estimate_shadow_recovers_offset_and_brightness(offset):
    object_mask = create_layout() > 0
    shadow = estimate_shadow(add_shadow(GROUND, object_mask, np.array(offset), 0.3), object_mask, margin=8)
    np.testing.assert_allclose(shadow.offset, offset, atol=1e-6)
    assert shadow.brightness == pytest.approx(0.37, abs=0.07)
    assert estimate_shadow(GROUND, object_mask, margin=8) is None


def test_varied_roof_colors_are_never_purple():
    rng = np.random.default_rng(0)
    colors = np.stack([vary_roof_color(rng.uniform(0, 255, 3), rng) for _ in range(500)])
    assert (colors[:, 1] >= colors[:, [0, 2]].min(axis=1)).all()
    assert colors.max() == pytest.approx(240)


@pytest.mark.parametrize("object_date", DATES)
def test_object_date_is_not_taken_from_forest_texture(object_date):
    rng = np.random.default_rng(0)
    mask = create_layout() > 0
    forest = cv2.resize(rng.integers(0, 200, (32, 32, 3), np.uint8), (64, 64))
    built = np.where(mask[..., None], 115, GROUND + rng.integers(0, 4, GROUND.shape, np.uint8))
    images = {date: built if date == object_date else forest for date in DATES}
    np.testing.assert_array_equal(assign_objects_to_dates(images | {"mask": mask})[object_date] > 0, mask)


def test_street_layouts_label_single_date_objects_and_avoid_objects_and_roads(pool_store):
    training_pairs = pool_store.get_split("train")
    bank = build_instance_bank(training_pairs)
    settings = TINY_SETTINGS.with_overrides({"synthesis.pool_share": 1}).synthesis
    sampler = BasePairSampler(training_pairs, pool_store.get_split("pool"), OraclePseudoLabeler(), 4, settings)
    compositor = StreetLayoutCompositor(sampler, bank)
    change_area = hard_negative_area = road_area = 0
    for index in range(30):
        composite = compositor(index, np.random.default_rng(index))
        pre_objects, post_objects = (composite.class_maps[date] > 0 for date in DATES)
        generated_mask = composite.generated_mask
        np.testing.assert_array_equal(composite.layers["mask"] & generated_mask, pre_objects != post_objects)
        assert not (generated_mask & segment_objects(composite.base_pair.layers["post"])).any()
        change_area += (pre_objects != post_objects).sum()
        hard_negative_area += (pre_objects & post_objects).sum()
        road_area += generated_mask[:ROAD_ROW_COUNT].sum()
    assert change_area > hard_negative_area > 0
    assert road_area < 0.03 * change_area


def test_training_prior_hides_the_roof_texture_and_equals_the_target_outside_the_mask(instance_bank):
    rng = np.random.default_rng(0)
    noisy_images = [
        replace(source, image=rng.integers(0, 256, source.image.shape, np.uint8)) for source in instance_bank.images
    ]
    dataset = FilledFootprintDataset(InstanceBank(noisy_images, False), [], TINY_SETTINGS.bridge, "key")
    examples = [dataset.sample_example(rng) for _ in range(40)]
    for example in examples:
        outside_mask = ~example["inpaint_mask"]
        np.testing.assert_array_equal(example["composite"][outside_mask], example["target"][outside_mask])
        if (roof_mask := example["control"] == ADDED).sum() > 100:
            assert (
                example["composite"][roof_mask].std(axis=0).max() < example["target"][roof_mask].std(axis=0).max() / 2
            )
    assert {int(example["control"].max()) for example in examples} >= {ADDED, REMOVED}
