"""Builders of small procedural datasets in each supported layout, and other test utilities."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from changebridge.data.ingest import ingest
from changebridge.data.sources.specs import SECOND_PALETTE
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.settings import load_settings

REAL_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA_DIRECTORY.is_dir(), reason="requires the real samples in ../shared/data"
)

TINY_SETTINGS = load_settings(
    "demo",
    changes={
        "ingest.tile": 64,
        "bridge": {"widths": (16, 16), "steps": 3, "crop": 32, "batch": 4},
        "scout": {"steps": 3, "crop": 32, "batch": 4},
        "detector": {"steps": 3, "crop": 32, "batch": 4, "validations": 1},
    },
)
SPLIT_SIZES = {"train": 3, "val": 2, "test": 2}
PALETTE = np.array(list(SECOND_PALETTE.values()), np.uint8)
UTM = {"crs": "EPSG:32759", "transform": rasterio.Affine(0.5, 0, 600000, 0, -0.5, 5200000)}


def create_scene(seed, height=64, width=64):
    """Return pre and post, (H, W, 3) uint8 noise, and the (H, W) bool mask of a bright 12 x 16 px box in post."""
    rng = np.random.default_rng(seed)
    pre, post = rng.integers(40, 120, (2, height, width, 3), dtype=np.uint8)
    mask = np.zeros((height, width), bool)
    top, left = rng.integers(4, (height - 16, width - 20))
    mask[top : top + 12, left : left + 16] = True
    post[mask] += 120
    return pre, post, mask


def write_image(path, pixels, **options):
    """Save an array or a Pillow image with Pillow. A bool array is saved as 0/255."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(pixels, np.ndarray):
        pixels = Image.fromarray(pixels.astype(np.uint8) * 255 if pixels.dtype == bool else pixels)
    pixels.save(path, **options)
    return path


def write_tiff(path, pixels, **profile):
    """Save an (H, W) or (H, W, C) array with rasterio. A bool array is saved as 0/1."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = np.atleast_3d(pixels.astype(np.uint8) if pixels.dtype == bool else pixels).transpose(2, 0, 1)
    band_count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, band_count, dtype=bands.dtype, **profile) as dataset:
        dataset.write(bands)
    return path


def create_scenes(sizes=SPLIT_SIZES, size=64):
    """Return (split, index, pre, post, mask) for each scene. `sizes` is the scene count of each split."""
    splits = [split for split, scene_count in sizes.items() for _ in range(scene_count)]
    return [(split, index, *create_scene(index, size, size)) for index, split in enumerate(splits)]


def write_binary_dataset(
    root,
    directory_names=("A", "B", "label"),
    sizes=SPLIT_SIZES,
    size=64,
    suffix=".png",
    image=write_image,
    mask=write_image,
):
    """Write `root/<split>/<directory>/s<index><suffix>`. `image` and `mask` are the functions that save the files."""
    for split, index, *layers in create_scenes(sizes, size):
        for directory_name, pixels, write_file in zip(directory_names, layers, (image, image, mask), strict=True):
            write_file(root / split / directory_name / f"s{index}{suffix}", pixels)
    return root


def write_scene(root, seed):
    """Add the scene `s<seed>` to the A, B and label directories of `root`."""
    for directory_name, pixels in zip(("A", "B", "label"), create_scene(seed), strict=True):
        write_image(root / directory_name / f"s{seed}.png", pixels)


def write_s2looking_dataset(root, size=64):
    """Write scenes whose changed pixels are built in 10 of every 16 columns, and removed in the others."""
    write_binary_dataset(root, ("Image1", "Image2", "label"), size=size)
    blue, red = np.array([[0, 0, 255], [255, 0, 0]], np.uint8)
    for split, index, _, _, mask in create_scenes(size=size):
        built_mask = mask & (np.arange(size) % 16 < 10)
        removed_mask = mask & ~built_mask
        write_image(root / split / "label1" / f"s{index}.png", removed_mask[..., None] * blue)
        write_image(root / split / "label2" / f"s{index}.png", built_mask[..., None] * red)
    return root


def write_second_dataset(root, as_indices=False, count=10, size=64):
    """Write scenes in which ground becomes water or building, and trees become ground, each in its own color."""
    transitions = [(2, 1), (2, 5), (4, 2)]
    for index in range(count):
        images = create_scene(index, size, size)[:2]
        top, left = np.random.default_rng(index).integers(2, size // 3, 2)
        box = np.s_[top : top + 36, left : left + 36]
        for date_number, image, class_id in zip((1, 2), images, transitions[index % 3], strict=True):
            class_map = np.zeros((size, size), np.uint8)
            class_map[box] = class_id
            image[box] = PALETTE[class_id] * 0.8 + image[box] * 0.2
            filename = f"{index:05d}.png"
            write_image(root / f"im{date_number}" / filename, image)
            write_image(root / f"label{date_number}" / filename, class_map if as_indices else PALETTE[class_map])
    return root


CAPTIONS = ("the whole field turns bright", "the whole field turns dark")


def write_levir_cc_dataset(root, sizes=SPLIT_SIZES, size=64):
    """Write captioned pairs without masks. Pair `index` has the caption `CAPTIONS[index % 2]`."""
    entries = []
    for split, index, pre, _, _ in create_scenes(sizes, size):
        name = f"{split}_{index:06d}.png"
        write_image(root / "images" / split / "A" / name, pre)
        write_image(root / "images" / split / "B" / name, pre // 4 if index % 2 else pre + 100)
        sentences = [{"raw": f" {CAPTIONS[index % 2]} "}] * 5
        entries.append({"filepath": split, "filename": name, "split": split, "changeflag": 1, "sentences": sentences})
    (root / "LevirCCcaptions.json").write_text(json.dumps({"images": entries}))
    return root


def create_mosaic(seed, rows, columns, size=64):
    """Return the pre, post and mask of a grid of `rows` x `columns` scenes."""
    scenes = [[create_scene((seed, row, column), size, size) for column in range(columns)] for row in range(rows)]
    return [np.vstack([np.hstack([scene[layer] for scene in row]) for row in scenes]) for layer in range(3)]


def write_whu_dataset(root, size=64):
    """Write the newer WHU-CD layout: a training mosaic of 3 x 4 tiles, and a test mosaic of 3 x 2 to its east."""
    directory = root / "Building change detection dataset_add" / "1. The two-period image data"
    for seed, (split, first_column, column_count) in enumerate([("train", 0, 4), ("test", 4, 2)]):
        pre, post, mask = create_mosaic(seed, 3, column_count, size)
        profile = UTM | {"transform": UTM["transform"] * rasterio.Affine.translation(first_column * size, 0)}
        for year, image in (("2012", pre), ("2016", post)):
            write_tiff(directory / year / "whole_image" / split / "image" / f"{year}_{split}.tif", image, **profile)
            write_tiff(directory / year / "whole_image" / split / "label" / f"{year}_{split}.tif", ~mask, **profile)
            write_tiff(directory / year / "splited_images" / split / "image" / "0_0.tif", image[:size, :size])
        write_tiff(directory / "change_label" / split / "change_label.tif", mask, nbits=1, **profile)
    return root


def create_empty_files(root, *relative_paths):
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
    return root


def create_empty_pairs(root, *names):
    return create_empty_files(root, *(f"{directory}/{name}.png" for name in names for directory in ("A", "B", "label")))


def capture_ingest_errors(source, tmp_path, **options):
    """Assert that `ingest` fails and writes nothing, and return the lines of its message."""
    with pytest.raises(InputError) as exception_info:
        ingest(source, tmp_path / "store", TINY_SETTINGS, **options)
    assert not (tmp_path / "store").exists()
    return str(exception_info.value).splitlines()


def read_all_pairs(directory):
    store = Store(directory)
    return list(PairSequence(store, store.index))


def read_shard_bytes(directory):
    return {path.name: path.read_bytes() for path in sorted(directory.glob("*.tar"))}


def corrupt_file(path):
    """Flip one bit of the file."""
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
