import numpy as np
import pytest

from changebridge.synthesis.composition.image_ops import dilate_mask
from changebridge.synthesis.composition.sensor import apply_sensor_effects


@pytest.mark.parametrize("seed", range(5))
def test_hue_crosses_the_outline_and_only_drawn_pixels_change(seed):
    object_mask = np.zeros((50, 70), bool)
    object_mask[15:35, 21:45] = True
    drawn_mask = dilate_mask(object_mask, 1)
    image = np.where(object_mask[..., None], np.uint8([160, 100, 60]), np.uint8([60, 130, 160]))
    actual = apply_sensor_effects(image, object_mask, drawn_mask, np.random.default_rng(seed))
    np.testing.assert_array_equal(actual[~drawn_mask], image[~drawn_mask])
    assert np.abs(actual[20:30, 28:38].mean(axis=(0, 1)) - (160, 100, 60)).max() < 4
    warmth = actual[25, :, 0].astype(int) - actual[25, :, 2]
    assert 0 < warmth[21] - warmth[20] < 100  # The step was 200.
