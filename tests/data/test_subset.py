import numpy as np
import pytest

from changebridge.data.store import Store, verify
from changebridge.data.subset import create_labeled_subset
from changebridge.errors import InputError


def test_create_labeled_subset_moves_other_scenes_to_pool(real_store, tmp_path):
    original, subset = Store(real_store), Store(create_labeled_subset(real_store, tmp_path, ["s1"]))
    assert set(subset.get_split("train").rows["scene"]) == {"s1"}
    assert verify(tmp_path) == 4
    expected_pairs = [pair for pair in original.get_split("train") if pair.metadata["scene"] != "s1"]
    for actual, expected in zip(subset.get_split("pool"), expected_pairs, strict=True):
        assert actual.layers.keys() == {"pre", "post"}
        assert actual.metadata["changed_pixels"] == 0
        np.testing.assert_array_equal(actual.layers["post"], expected.layers["post"])
    for split in ("val", "test"):
        assert subset.get_split(split).fingerprint == original.get_split(split).fingerprint


def test_create_labeled_subset_samples_are_nested(semantic_store, tmp_path):
    samples = []
    for block_count in (2, 5, 9):
        subset = Store(create_labeled_subset(semantic_store, tmp_path / str(block_count), block_count))
        samples.append(set(subset.get_split("train").rows["block"]))
    assert list(map(len, samples)) == [2, 5, 9]
    assert samples[0] < samples[1] < samples[2]


def test_create_labeled_subset_removes_captions_from_pool(caption_store, tmp_path):
    pool = Store(create_labeled_subset(caption_store, tmp_path, 2)).get_split("pool")
    assert ["captions" in pair.metadata for pair in pool] == [False] * 14


@pytest.mark.parametrize(
    ("labeled", "message"), [(4, "has 3 training scenes, not 4"), (["s5"], "no training scene 's5'")]
)
def test_create_labeled_subset_rejects_scenes_outside_training_split(real_store, tmp_path, labeled, message):
    with pytest.raises(InputError, match=message):
        create_labeled_subset(real_store, tmp_path, labeled)
