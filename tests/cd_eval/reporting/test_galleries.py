import numpy as np

from cd_eval.reporting import galleries
from changebridge.data.pair import Pair

WHITE = (255, 255, 255)


def test_error_overlay_colors_each_outcome_and_skips_invalid_pixels():
    image = np.full((1, 5, 3), 80, np.uint8)
    layers = {"pre": image, "post": image, "mask": np.array([[0, 0, 1, 1, 1]], bool)}
    layers["valid"] = np.array([[1, 1, 1, 1, 0]], bool)
    actual = galleries.render_error_overlay(layers, np.array([[0, 1, 0, 1, 0]], bool))
    colors = [galleries.FALSE_POSITIVE.color, galleries.FALSE_NEGATIVE.color, galleries.TRUE_POSITIVE.color]
    np.testing.assert_array_equal(actual, [[(40, 40, 40), *colors, (40, 40, 40)]])


def annotate_example(**metadata):
    """Annotate a pair with a changed pixel at (3, 5) and at (12, 12), and an invalid one at (15, 0)."""
    image = np.zeros((16, 16, 3), np.uint8)
    mask, valid = np.zeros((16, 16), bool), np.ones((16, 16), bool)
    mask[3, 5] = mask[12, 12] = True
    valid[15, 0] = False
    label = image.copy()
    label[mask] = WHITE
    pair = Pair("key", {"pre": image, "post": image, "mask": mask, "valid": valid}, metadata)
    return galleries.annotate_panels(pair, image, label, training_keys={"train-0"})


def test_annotation_separates_generated_model_labeled_and_ignored_regions():
    post, label = annotate_example(generated_boxes=[[1, 2, 5, 7]], model_labelled=True)
    expected_outline = np.zeros((16, 16), bool)
    expected_outline[1:6, 2:9] = True
    expected_outline[2:5, 3:8] = False
    for panel in (post, label):
        np.testing.assert_array_equal((panel == galleries.GENERATED.color).all(axis=2), expected_outline)
    assert tuple(label[3, 5]) == WHITE
    assert tuple(label[12, 12]) == galleries.MODEL_LABELED.color
    assert tuple(label[15, 0]) == galleries.IGNORED.color


def test_annotation_marks_no_change_as_model_labeled_on_a_labeled_base_pair():
    _, label = annotate_example(generated_boxes=[], model_labelled=False)
    assert tuple(label[12, 12]) == WHITE


def test_annotation_keeps_the_labels_of_a_training_pair_with_objects_from_the_pool():
    _, label = annotate_example(generated_boxes=[[1, 2, 5, 7]], model_labelled=True, host="train-0")
    assert tuple(label[12, 12]) == WHITE


def test_annotation_marks_no_change_if_generated_regions_are_unknown():
    post, label = annotate_example(model_labelled=True)
    assert not post.any()
    assert tuple(label[3, 5]) == tuple(label[12, 12]) == WHITE
