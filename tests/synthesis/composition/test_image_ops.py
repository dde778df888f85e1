import numpy as np

from changebridge.synthesis.composition.image_ops import compute_bounding_boxes, transfer_local_color


def test_transfer_local_color_takes_color_from_reference():
    image = np.full((64, 64, 3), 80, np.uint8)
    reference_image = image + np.uint8([0, 30, 0])
    np.testing.assert_array_equal(transfer_local_color(image, reference_image, 4), reference_image)


def test_transfer_local_color_preserves_edges():
    reference_image = np.full((64, 64, 3), 80, np.uint8)
    image = reference_image.copy()
    image[:, 30] += 120
    actual = transfer_local_color(image, reference_image, 4).astype(int)
    assert actual[32, 30, 0] - actual[32, 29, 0] > 0.8 * 120


def test_compute_bounding_boxes_returns_top_left_height_width():
    mask = np.zeros((20, 30), bool)
    assert compute_bounding_boxes(mask) == []
    mask[2:5, 7:18] = mask[10:20, 26:30] = True
    assert compute_bounding_boxes(mask) == [[2, 7, 3, 11], [10, 26, 10, 4]]
