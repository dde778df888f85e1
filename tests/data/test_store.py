import io
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import webdataset
from PIL import Image

from changebridge.data.ingest import ingest
from changebridge.data.manifest import Manifest
from changebridge.data.pair import Pair, encode_jpeg, get_valid_mask
from changebridge.data.shards import count_written_pairs, create_split_shards, write_store
from changebridge.data.store import Store, verify
from changebridge.data.summary import inspect
from changebridge.data.visualization import sample_example_pairs, write_contact_sheet
from changebridge.errors import InputError, StaleOutputError
from changebridge.utils.filesystem import read_json, write_json
from changebridge.utils.output_directory import lock_output_directory
from changebridge.utils.outputs import BACKUP_DIRECTORY_NAME
from tests import builders
from tests.builders import TINY_SETTINGS, corrupt_file, read_all_pairs, read_shard_bytes


def create_pair(split, index, **metadata):
    pre, post, mask = builders.create_scene(index)
    return Pair(f"{split}-{index}", {"pre": pre, "post": post, "mask": mask}, {"split": split, "scene": "s"} | metadata)


def write_pairs(directory, pairs, replace_stale=False, **options):
    manifest = Manifest(
        kind="synthetic", dataset="folders", tile=64, labels=["mask"], classes=[], palette=[], settings={}, inputs={}
    )
    shards = []
    for split in dict.fromkeys(pair.metadata["split"] for pair in pairs):
        members = [pair for pair in pairs if pair.metadata["split"] == split]
        shards += create_split_shards(split, len(members), lambda span, members=members: (p for p in members[span]))
    with lock_output_directory(directory, "synthetic store", {}, replace_stale, **options) as output:
        write_store(output, shards, manifest)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file() and path.suffix != ".lock"}


@pytest.fixture
def irregular_pairs():
    """Pairs whose optional layers and fields first occur after the five that `datasets` infers its schema from."""
    pairs = [create_pair("train", index, gate=0.5, dropped=0, generated_boxes=[[1, 2, 3, 4]]) for index in range(6)]
    pairs.append(create_pair("train", 6, gate=None, dropped=4, generated_boxes=[], rejected_gate=0.25))
    pairs[6].layers["valid"] = np.tri(64, dtype=bool)
    pairs[6].rejected = encode_jpeg(pairs[6].layers["pre"])
    pairs.append(Pair("pool-0", {"pre": pairs[0].layers["post"]}, {"split": "pool", "scene": "p", "top": 3}))
    return pairs


@pytest.fixture
def source(tmp_path):
    return builders.write_binary_dataset(tmp_path / "source")


@pytest.fixture
def store(source, tmp_path):
    return ingest(source, tmp_path / "store", TINY_SETTINGS)


@pytest.mark.parametrize("fixture_name", ["real_store", "synthetic_store", "semantic_store", "directional_store"])
def test_webdataset_reads_shards_with_uniform_members(request, fixture_name):
    directory = request.getfixturevalue(fixture_name)
    manifest = Store(directory).manifest
    samples = webdataset.WebDataset([str(directory / name) for name in manifest.shards], shardshuffle=False)
    for sample, pair in zip(samples.decode("pil"), read_all_pairs(directory), strict=True):
        assert {name.removesuffix(".png") for name in sample if name[0] != "_"} == {"json", *manifest.layer_names}
        assert (sample["__key__"], sample["json"]) == (pair.key, pair.metadata)
        np.testing.assert_array_equal(sample["post.png"], pair.layers["post"])
        np.testing.assert_array_equal(np.array(sample["mask.png"])[..., 0], pair.layers["mask"] * 255)


@pytest.mark.parametrize("use_config", [True, False])
def test_huggingface_datasets_loads_store(tmp_path, monkeypatch, irregular_pairs, use_config):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    directory = write_pairs(tmp_path / "store", irregular_pairs)
    cache_directory = str(tmp_path / "cache")
    if use_config:
        splits = datasets.load_dataset(str(directory), cache_dir=cache_directory)
        assert splits["train"][6]["json"]["rejected_gate"] == 0.25
        assert splits["pool"][0]["json"]["placeholders"] == ["mask", "post"]
    else:
        splits = datasets.load_dataset(
            "webdataset", data_files=str(directory / "train-*.tar"), cache_dir=cache_directory
        )
    for sample, pair in zip(splits["train"], irregular_pairs[:7], strict=True):
        np.testing.assert_array_equal(sample["pre.png"], pair.layers["pre"])
        np.testing.assert_array_equal(sample["valid.png"], get_valid_mask(pair.layers) * 255)


def test_store_returns_irregular_pairs_unchanged(tmp_path, irregular_pairs):
    store = Store(write_pairs(tmp_path, irregular_pairs))
    for actual, expected in zip(read_all_pairs(tmp_path), irregular_pairs, strict=True):
        np.testing.assert_equal(actual.layers, expected.layers)
        assert actual.metadata.items() >= expected.metadata.items()
        assert store.read_rejected(actual.key) == expected.rejected
    assert Image.open(io.BytesIO(store.read_rejected("train-6"))).size == (64, 64)
    assert store.index["top"].notna().tolist() == [False] * 7 + [True]
    assert "host" not in store.index


def test_inspect_counts_pairs_with_nothing_added(tmp_path, irregular_pairs):
    summary = inspect(write_pairs(tmp_path / "some", irregular_pairs[:7]))
    assert summary["gate"] == {"dropped": 4, "mean_score": 0.5, "failed_pairs": 1}
    assert summary["pairs_with_nothing_added"] == 1
    summary = inspect(write_pairs(tmp_path / "all", irregular_pairs[6:7]))
    assert summary["gate"] == {"dropped": 4, "mean_score": None, "failed_pairs": 1}


def test_inspect_summarizes_real_store(real_store):
    summary = inspect(real_store)
    assert (summary["bands"], summary["value_range"]) == ([[1, 2, 3]], [0, 255])
    train = summary["splits"]["train"]
    assert (train["pairs"], train["scenes"], train["changed_pixels"]) == (12, 3, 3 * 192)
    assert train["change_share"] == 192 / 128**2
    assert train["object_pixels"]["p90"] == 192


def test_store_of_other_algorithm_version_is_never_extended(tmp_path):
    pairs = [create_pair("train", index) for index in range(3)]
    expected = read_files(write_pairs(tmp_path, pairs[:2]))
    assert read_files(write_pairs(tmp_path, pairs[1:], replace_stale=True, algorithm_version=2)) == expected
    with pytest.raises(StaleOutputError, match="cannot grow to 3"):
        write_pairs(tmp_path, pairs, algorithm_version=2)
    assert len(Store(write_pairs(tmp_path, pairs, replace_stale=True, algorithm_version=2)).index) == 3


def test_count_written_pairs_survives_damaged_manifest(tmp_path, irregular_pairs):
    os.truncate(write_pairs(tmp_path, irregular_pairs) / "manifest.json", 100)
    assert count_written_pairs(tmp_path) == len(irregular_pairs)


def test_equal_sources_give_equal_bytes(store, source, tmp_path):
    other_store = ingest(shutil.copytree(source, tmp_path / "other/source"), tmp_path / "other/store", TINY_SETTINGS)
    assert read_files(other_store) == read_files(store)


def test_rerun_repairs_damaged_and_missing_shards(store, source):
    expected = read_files(store)
    corrupt_file(store / "train-000000.tar")
    damaged_bytes = (store / "train-000000.tar").read_bytes()
    (store / "val-000000.tar").unlink()
    with pytest.raises(InputError, match=r"train-000000.tar: damaged.*\n.*val-000000.tar: missing"):
        verify(store)
    with pytest.raises(InputError, match="damaged"):
        read_all_pairs(store)
    assert read_files(ingest(source, store, TINY_SETTINGS)) == expected
    assert [path.read_bytes() for path in (store / BACKUP_DIRECTORY_NAME).iterdir()] == [damaged_bytes]


@pytest.mark.parametrize("name", ["manifest.json", "index.parquet", ".changebridge.json"])
def test_rerun_repairs_truncated_file(store, source, name):
    expected = read_files(store)
    os.truncate(store / name, 100)
    assert read_files(ingest(source, store, TINY_SETTINGS)) == expected


@pytest.mark.parametrize("key", ["shards", "format", "tile", "settings", "sha256"])
def test_manifest_with_damaged_key_is_refused_and_repaired(store, source, key):
    expected = read_files(store)
    path = store / "manifest.json"
    path.write_text(path.read_text().replace(f'"{key}"', '"damaged"'))
    with pytest.raises(InputError, match=r"manifest\.json: damaged"):
        Store(store)
    assert read_files(ingest(source, store, TINY_SETTINGS)) == expected


def test_newer_format_is_refused_and_kept(store, source):
    write_json(store / "manifest.json", read_json(store / "manifest.json") | {"format": 99})
    with pytest.raises(InputError, match="format 99 is newer"):
        Store(store)
    with pytest.raises(InputError, match="format 99 is newer"):
        ingest(source, store, TINY_SETTINGS)


def test_stale_store_is_replaced_only_on_request_and_foreign_files_stay(store, source):
    expected = read_shard_bytes(store)
    smaller_tiles = TINY_SETTINGS.with_overrides({"ingest.tile": 32})
    with pytest.raises(StaleOutputError, match=r"other settings or inputs \(ingest.tile"):
        ingest(source, store, smaller_tiles)
    builders.write_image(source / "train/A/s0.png", builders.create_scene(77)[0])
    with pytest.raises(StaleOutputError, match=r"inputs.pixels"):
        ingest(source, store, TINY_SETTINGS)
    assert read_shard_bytes(store) == expected
    (store / "originals.tar").write_text("the user's")
    assert Store(ingest(source, store, smaller_tiles, replace_stale=True)).tile_size == 32
    assert (store / "originals.tar").read_text() == "the user's"
    assert verify(store) == 3


def test_read_only_copy_without_lock_file_is_ours(store, source, tmp_path):
    """This is what `dvc pull` restores with a linked cache."""
    copy = tmp_path / "pulled"
    copy.mkdir()
    for name in read_files(store):
        (store / name).chmod(0o444)
        (copy / name).symlink_to(store / name)
    expected = read_files(store)
    assert read_files(ingest(source, copy, TINY_SETTINGS)) == expected
    ingest(source, copy, TINY_SETTINGS.with_overrides({"ingest.tile": 32}), replace_stale=True)
    assert Store(copy).tile_size == 32
    assert not (copy / BACKUP_DIRECTORY_NAME).exists()
    assert read_files(store) == expected


def test_contact_sheet_shows_pre_label_and_post(real_store, tmp_path):
    sheet = np.array(Image.open(write_contact_sheet(real_store, tmp_path / "sheet.png")))
    layers = Store(real_store).get_split("train").filter_changed()[0].layers
    expected = np.hstack([layers["pre"], np.dstack([layers["mask"] * 255] * 3), layers["post"]])
    np.testing.assert_array_equal(sheet[4:68, 4:196], expected)
    with pytest.raises(InputError, match="already exists"):
        write_contact_sheet(real_store, tmp_path / "sheet.png")


def test_sample_example_pairs_covers_many_base_pairs():
    # As at R = 16, where every 64th pair has the same base pair.
    rows = pd.DataFrame({"key": range(1024), "changed_pixels": 1, "shard": "", "offset": 0, "size": 0})
    keys = sample_example_pairs(SimpleNamespace(index=rows), 16).rows["key"]
    assert len(keys) == 16
    assert keys.mod(64).nunique() >= 12
