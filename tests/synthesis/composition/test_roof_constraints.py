from types import SimpleNamespace

import numpy as np
import pytest

from changebridge.bridge.conditioning import ADDED
from changebridge.synthesis.composition.roof_constraints import constrain_roofs


@pytest.mark.parametrize(("side_length", "expected_factor"), [(10, 1.4), (20, 1.25), (40, 1.1)])
def test_roof_keeps_its_hue_and_loses_detail_with_size(side_length, expected_factor):
    control_map = np.zeros((64, 64), np.uint8)
    control_map[4 : 4 + side_length, 4 : 4 + side_length] = ADDED
    prior_color = np.uint8([120, 100, 80])
    prior, image = (np.full((64, 64, 3), color, np.uint8) for color in (prior_color, [100, 220, 100]))
    instance_bank = SimpleNamespace(typical_side_length=10, raised_classes=[ADDED])
    actual = constrain_roofs(image, prior, control_map, instance_bank)
    assert np.abs(actual[control_map > 0] - expected_factor * prior_color).max() <= 1
    np.testing.assert_array_equal(actual[control_map == 0], image[control_map == 0])


@pytest.mark.parametrize("chroma_weight", [0, 0.5, 1])
def test_roof_keeps_its_mean_hue_and_a_fraction_of_the_variation(chroma_weight):
    control_map = np.full((10, 10), ADDED, np.uint8)
    prior = np.full((10, 10, 3), 100, np.uint8)
    variation = np.where(np.arange(10) < 5, 8, -8)[:, None, None] * np.array([1, -1, 0])
    image = (prior + np.array([10, -20, 10]) + variation).astype(np.uint8)
    instance_bank = SimpleNamespace(typical_side_length=10, raised_classes=[ADDED])
    actual = constrain_roofs(image, prior, control_map, instance_bank, chroma_weight)
    np.testing.assert_array_equal(actual, prior + chroma_weight * variation)
