"""An ordinary file, however it was saved, gives the same store as a plain PNG."""

import numpy as np
import pytest
from PIL import Image

from changebridge.data.ingest import ingest
from changebridge.data.store import Store
from tests import builders
from tests.builders import TINY_SETTINGS, create_scene, read_all_pairs, read_shard_bytes, write_image, write_tiff
from tests.data.raster.helpers import append_band


def create_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8), "P")
    image.putpalette(colors)
    return image


def get_tiff_path(path):
    return path.with_suffix(".tif")


MASK_WRITERS = {
    "0/1": lambda path, mask: write_image(path, mask.astype(np.uint8)),
    "1-bit PNG": lambda path, mask: write_image(path, Image.fromarray(mask)),
    "1-bit TIFF": lambda path, mask: write_image(get_tiff_path(path), Image.fromarray(mask)),
    "1-bit BMP": lambda path, mask: write_image(path.with_suffix(".bmp"), Image.fromarray(mask)),
    "white is zero": lambda path, mask: write_tiff(get_tiff_path(path), ~mask, nbits=1, photometric="MINISWHITE"),
    "palette": lambda path, mask: write_image(path, create_palette_image(mask, [0, 0, 0, 128, 0, 0])),
    "reversed palette": lambda path, mask: write_image(path, create_palette_image(~mask, [255, 255, 255, 0, 0, 0])),
    "RGB": lambda path, mask: write_image(path, Image.fromarray(mask).convert("RGB")),
    "RGBA": lambda path, mask: write_image(path, Image.fromarray(mask).convert("RGBA")),
    "transparent background": lambda path, mask: write_image(path, np.dstack([mask * np.uint8(255)] * 4)),
    "JPEG": lambda path, mask: write_image(path.with_suffix(".jpg"), mask, quality=75),
    "RGB JPEG": lambda path, mask: write_image(path.with_suffix(".JPEG"), Image.fromarray(mask).convert("RGB")),
    "JPEG saved again as PNG": lambda path, mask: write_image(
        path, Image.open(write_image(path, mask, format="JPEG")).copy()
    ),
    "16-bit": lambda path, mask: write_image(path, mask * np.uint16(65535)),
    "float": lambda path, mask: write_tiff(get_tiff_path(path), mask.astype(np.float32)),
    "nodata 0": lambda path, mask: write_tiff(get_tiff_path(path), mask, nodata=0),
    "white with the mask in alpha": lambda path, mask: write_image(
        path, append_band(np.full((*mask.shape, 3), 255, np.uint8), mask * 255)
    ),
    "transparent palette entry": lambda path, mask: write_image(
        path, create_palette_image(~mask, [255, 0, 0, 255, 255, 255]), transparency=1
    ),
}
IMAGE_WRITERS = {
    "BMP": lambda path, image: write_image(path.with_suffix(".BMP"), image),
    "LZW TIFF": lambda path, image: write_image(path.with_suffix(".tiff"), image, compression="tiff_lzw"),
    "alpha": lambda path, image: write_image(path, append_band(image, 255)),
    "infrared tagged as alpha": lambda path, image: write_tiff(
        get_tiff_path(path), append_band(image, image[..., 0] - 40)
    ),
    "five bands": lambda path, image: write_tiff(get_tiff_path(path), append_band(append_band(image, 0), 9)),
    "16-bit": lambda path, image: write_tiff(get_tiff_path(path), image * np.uint16(257)),
    "16-bit, shifted": lambda path, image: write_tiff(get_tiff_path(path), append_band(image * np.uint16(256), 7)),
    "8 bits in 16": lambda path, image: write_tiff(get_tiff_path(path), image.astype(np.uint16)),
    "float": lambda path, image: write_tiff(get_tiff_path(path), image / np.float32(255)),
    "lossless WebP": lambda path, image: write_image(path.with_suffix(".webp"), image, lossless=True),
}


@pytest.fixture(scope="module")
def expected_shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    source = builders.write_binary_dataset(directory / "source")
    return read_shard_bytes(ingest(source, directory / "store", TINY_SETTINGS))


@pytest.mark.parametrize("encoding", MASK_WRITERS)
def test_ingest_is_invariant_to_mask_encoding(tmp_path, expected_shards, encoding):
    source = builders.write_binary_dataset(tmp_path / "source", mask=MASK_WRITERS[encoding])
    assert read_shard_bytes(ingest(source, tmp_path / "store", TINY_SETTINGS)) == expected_shards


@pytest.mark.parametrize("encoding", IMAGE_WRITERS)
def test_ingest_is_invariant_to_image_encoding(tmp_path, expected_shards, encoding):
    source = builders.write_binary_dataset(tmp_path / "source", image=IMAGE_WRITERS[encoding])
    assert read_shard_bytes(ingest(source, tmp_path / "store", TINY_SETTINGS)) == expected_shards


def test_ingest_ignores_letter_case_parent_directories_and_system_files(tmp_path, expected_shards):
    root = builders.write_binary_dataset(
        tmp_path / "source" / "my data #1!" / "v1.0", ("a", "b", "LABEL"), suffix=".PNG"
    )
    (root / "train").rename(root / "Train")
    for system_file in (
        ".DS_Store",
        "val/a/._s3.PNG",
        "val/a/Thumbs.db",
        "val/b/s3.PNG.aux.xml",
        "__MACOSX/val/a/s3.PNG",
    ):
        (root / system_file).parent.mkdir(parents=True, exist_ok=True)
        (root / system_file).write_bytes(b"\0")
    assert read_shard_bytes(ingest(tmp_path / "source", tmp_path / "store", TINY_SETTINGS)) == expected_shards


def test_keys_are_distinct_and_ascii_for_any_scene_name(tmp_path):
    names = ["城区 1.v2", "郊区 1.v2", "a.b", "a-b"]
    for index, name in enumerate(names):
        for directory, pixels in zip(("A", "B", "label"), create_scene(index), strict=True):
            write_image(tmp_path / "source" / directory / f"{name}.png", pixels)
    pairs = read_all_pairs(ingest(tmp_path / "source", tmp_path / "store", TINY_SETTINGS))
    assert {pair.metadata["scene"] for pair in pairs} == set(names)
    assert len({pair.key for pair in pairs if "." not in pair.key and pair.key.isascii()}) == 4


@pytest.mark.parametrize("marker", ["nodata", "alpha", "nan", "mask nodata"])
def test_missing_data_is_marked_invalid(tmp_path, marker):
    pre, post, mask = create_scene(0)
    mask[:] = np.arange(64) % 2
    expected_valid = np.broadcast_to(np.arange(64) >= 10, (64, 64))
    files = [
        write_image(tmp_path / "pre.png", pre),
        write_image(tmp_path / "post.png", post),
        write_image(tmp_path / "mask.png", mask),
    ]
    if marker == "nodata":
        files[1] = write_tiff(tmp_path / "post.tif", post * expected_valid[..., None], nodata=0)
    elif marker == "alpha":
        files[1] = write_image(tmp_path / "post.png", append_band(post, expected_valid * 255))
    elif marker == "nan":
        files[1] = write_tiff(tmp_path / "post.tif", np.where(expected_valid[..., None], post, np.nan))
    else:
        files[2] = write_tiff(tmp_path / "mask.tif", np.where(expected_valid, mask, 255).astype(np.uint8), nodata=255)
    (pair,) = read_all_pairs(ingest(files, tmp_path / "store", TINY_SETTINGS))
    np.testing.assert_array_equal(pair.layers["valid"], expected_valid)
    np.testing.assert_array_equal(pair.layers["mask"], mask & expected_valid)


def test_bands_and_value_range_are_shared_and_recorded(tmp_path):
    pre = np.random.default_rng(0).integers(1000, 3000, (64, 64, 4), dtype=np.uint16)
    files = [
        write_tiff(tmp_path / f"{index}.tif", pixels)
        for index, pixels in enumerate((pre, pre + 1000, create_scene(0)[2]))
    ]
    store = Store(ingest(files, tmp_path / "store", TINY_SETTINGS.with_overrides({"ingest.bands": (3, 2, 1)})))
    low, high = store.manifest.preprocessing.value_range
    assert store.manifest.preprocessing.bands == (3, 2, 1)
    assert (low, high) == pytest.approx((1020, 3980), abs=20)
    for date, values in (("pre", pre), ("post", pre + 1000)):
        expected = ((values[..., 2::-1] - low) / (high - low) * 255).clip(0, 255)
        np.testing.assert_allclose(store.get_split("train")[0].layers[date], expected, atol=0.51)


def test_nearly_black_jpeg_mask_uses_the_threshold_of_its_split(tmp_path):
    source = builders.write_binary_dataset(tmp_path / "source", mask=MASK_WRITERS["JPEG"])
    write_image(source / "train/label/s0.jpg", np.ones((64, 64), np.uint8))
    index = Store(ingest(source, tmp_path / "store", TINY_SETTINGS)).index
    assert index["changed_pixels"].tolist()[:2] == [0, 192]
