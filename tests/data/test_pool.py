import numpy as np
import pytest

from changebridge.data.ingest import ingest
from changebridge.data.pool import open_pool
from changebridge.data.store import Store
from changebridge.errors import InputError
from tests.builders import (
    TINY_SETTINGS,
    capture_ingest_errors,
    create_scene,
    write_binary_dataset,
    write_image,
    write_scene,
    write_tiff,
)


def read_pool(store, pool, settings=TINY_SETTINGS):
    with open_pool(Store(store), pool, settings.ingest) as pairs:
        return list(pairs)


def test_held_out_copy_in_pool_is_rejected_or_dropped(tmp_path):
    source = write_binary_dataset(tmp_path / "x")
    write_image(tmp_path / "pool/unrelated.png", create_scene(50)[0])
    write_image(tmp_path / "pool/copy.png", create_scene(3)[1][::-1] + 20)
    errors = capture_ingest_errors(source, tmp_path, pool=tmp_path / "pool")
    assert "pool/copy.png (pool): has the same pixels" in errors[0]

    store = ingest(source, tmp_path / "store", TINY_SETTINGS)
    with pytest.raises(InputError, match=r"\(copy\): has the same pixels as s3 \(val\)"):
        read_pool(store, tmp_path / "pool")
    pairs = read_pool(store, tmp_path / "pool", TINY_SETTINGS.with_overrides({"ingest.leaks": "drop"}))
    assert [pair.metadata["scene"] for pair in pairs] == ["unrelated"]


def test_open_pool_rejects_store_with_held_out_copy_in_other_value_range(tmp_path):
    def write_uint16(path, pixels):
        write_tiff(path, pixels.astype(np.uint16) * 13 + 100)

    store = ingest(write_binary_dataset(tmp_path / "x"), tmp_path / "store", TINY_SETTINGS)
    source = write_binary_dataset(tmp_path / "y", sizes={"train": 6}, suffix=".tif", image=write_uint16)
    with pytest.raises(InputError, match=r"same pixels as s3 \(val\)"):
        read_pool(store, ingest(source, tmp_path / "pool", TINY_SETTINGS))


@pytest.mark.parametrize("is_ingested_with_store", [True, False])
def test_swap_dates_swaps_the_pool(tmp_path, is_ingested_with_store):
    pool = tmp_path / "pool"
    write_scene(pool, 100)
    write_image(pool / "single.png", create_scene(101)[0])
    settings = TINY_SETTINGS.with_overrides({"ingest.swap_dates": True})
    source = write_binary_dataset(tmp_path / "x")
    store = ingest(source, tmp_path / "store", settings, pool=pool if is_ingested_with_store else None)
    pair, single = read_pool(store, None if is_ingested_with_store else pool)
    assert (sorted(pair.layers), sorted(single.layers)) == (["post", "pre"], ["pre"])
    np.testing.assert_array_equal(pair.layers["pre"], create_scene(100)[1])
