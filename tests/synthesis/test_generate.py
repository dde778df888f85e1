import gc
import os
import re
import resource
import shutil
import sys
import tarfile
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from changebridge.data import shards
from changebridge.data.ingest import ingest
from changebridge.data.store import Store, verify
from changebridge.errors import InputError
from changebridge.synthesis import generator
from changebridge.synthesis.generate import generate, iterate_shard_ranges
from changebridge.synthesis.pipeline import SynthesisPipeline
from changebridge.synthesis.train import train
from tests.builders import TINY_SETTINGS, create_scene, read_shard_bytes, write_binary_dataset, write_image

COPY_PASTE_SETTINGS = TINY_SETTINGS.with_overrides({"method": "copy-paste"})


@pytest.fixture
def generate_default(real_store, generator_directory):
    """`generate` with the inputs of the `synthetic_store` fixture."""
    return partial(generate, real_store, settings=TINY_SETTINGS, model=generator_directory)


@pytest.fixture
def expected_shards(synthetic_store):
    return read_shard_bytes(synthetic_store)


def test_shard_ranges_end_at_multiples_of_the_real_pair_count():
    expected = [range(64), range(64, 100), range(100, 164), range(164, 200), range(200, 230)]
    assert list(iterate_shard_ranges(230, 100)) == expected


def test_shard_bytes_depend_on_seed_but_not_on_thread_count(generate_default, expected_shards, tmp_path):
    torch.set_num_threads(2)
    try:
        assert read_shard_bytes(generate_default(tmp_path / "seed-0", workers=1)) == expected_shards
    finally:
        torch.set_num_threads(1)
    other_seed_store = generate_default(tmp_path / "seed-1", settings=TINY_SETTINGS.with_overrides({"seed": 1}))
    assert set(read_shard_bytes(other_seed_store).values()).isdisjoint(expected_shards.values())


def test_higher_count_adds_shards_and_lower_count_removes_none(generate_default, expected_shards, tmp_path):
    first_shard = generate_default(tmp_path, count=17) / "train-000000.tar"
    modification_time = first_shard.stat().st_mtime_ns
    assert read_shard_bytes(generate_default(tmp_path)) == expected_shards
    assert len(Store(generate_default(tmp_path, count=2)).index) == 36
    assert first_shard.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("overrides", "count", "message"),
    [
        ({}, 0, "at least 1 and at most 10,000,000, found 0"),
        ({}, 10**9, "at most 10,000,000, found 1,000,000,000"),
        ({"ratios": [10**9]}, None, "at most 10,000,000, found 12,000,000,000"),
        ({"method": "bridge"}, None, "needs --model"),
    ],
)
def test_invalid_request_is_refused_before_any_output(real_store, tmp_path, overrides, count, message):
    with pytest.raises(InputError, match=message):
        generate(real_store, tmp_path / "synthetic", COPY_PASTE_SETTINGS.with_overrides(overrides), count=count)
    assert not (tmp_path / "synthetic").exists()


def test_shard_count_past_the_limit_is_refused(real_store, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[generate.__module__], "MAX_SHARD_COUNT", 2)
    assert verify(generate(real_store, tmp_path, COPY_PASTE_SETTINGS, count=24)) == 2
    with pytest.raises(InputError, match="limit of 2 shards"):
        generate(real_store, tmp_path, COPY_PASTE_SETTINGS, count=25)


def test_bridge_is_loaded_once(generate_default, tmp_path, monkeypatch):
    load_bridge = Mock(wraps=generator.load_bridge)
    monkeypatch.setattr(generator, "load_bridge", load_bridge)
    generate_default(str(tmp_path), count=13, workers=2)
    assert load_bridge.call_count == 1


def test_following_out_of_memory_hint_keeps_finished_shards(real_store, tmp_path, monkeypatch):
    generate_pairs = SynthesisPipeline.generate_pairs

    def fail_after_first_shard(pipeline, pair_indices):
        if pair_indices.start > 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate_pairs(pipeline, pair_indices)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="rerun with fewer --workers"):
        patch.setattr(SynthesisPipeline, "generate_pairs", fail_after_first_shard)
        generate(real_store, tmp_path, COPY_PASTE_SETTINGS, workers=2)
    modification_time = (tmp_path / "train-000000.tar").stat().st_mtime_ns
    assert verify(generate(real_store, tmp_path, COPY_PASTE_SETTINGS, workers=1)) == 3
    assert (tmp_path / "train-000000.tar").stat().st_mtime_ns == modification_time


def test_interrupted_run_is_incomplete_and_resumes(generate_default, expected_shards, tmp_path, monkeypatch):
    write_tar, attempted_names = shards._write_tar, []

    def fail_on_third_write(path, *arguments):
        attempted_names.append(path.name)
        if len(attempted_names) == 3:
            raise OSError("No space left on device")
        return write_tar(path, *arguments)

    monkeypatch.setattr(shards, "_write_tar", fail_on_third_write)
    with pytest.raises(OSError, match="No space"):
        generate_default(tmp_path, workers=1)
    with pytest.raises(InputError, match="not a complete store"):
        verify(tmp_path)
    assert read_shard_bytes(generate_default(tmp_path)) == expected_shards
    assert attempted_names[3:] == ["train-000002.tar"]


def test_write_error_names_the_shard_and_leaves_no_partial_file(generate_default, expected_shards, tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard_limit))
    try:
        with pytest.raises(OSError, match=r"train-000000\.tar"):
            generate_default(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert not [*tmp_path.rglob("*.tar"), *tmp_path.rglob("*.partial")]
    assert read_shard_bytes(generate_default(tmp_path)) == expected_shards


def test_write_error_closes_sources_in_the_writing_thread(tmp_path, monkeypatch):
    source = write_binary_dataset(tmp_path / "source", size=256)
    unraisable_errors = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable_errors.append)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"train-000000\.tar"):
        patch.setattr(tarfile.TarFile, "addfile", lambda *_: os.write(-1, b""))
        ingest(source, tmp_path / "store", TINY_SETTINGS)
    gc.collect()
    assert not unraisable_errors


@pytest.mark.parametrize("changed_input", ["settings", "weights", "pairs"])
def test_shard_from_surviving_worker_of_stale_run_is_not_reused(
    real_store, generator_directory, generate_default, expected_shards, tmp_path, changed_input
):
    store, settings, model = real_store, TINY_SETTINGS, generator_directory
    if changed_input == "pairs":
        store = ingest(write_binary_dataset(tmp_path / "source", size=96), tmp_path / "store", TINY_SETTINGS)
    elif changed_input == "settings":
        settings = TINY_SETTINGS.with_overrides({"synthesis.decoys": 0.9})
    else:
        model = train(real_store, tmp_path / "model", TINY_SETTINGS.with_overrides({"bridge.steps": 9}))
    output_directory, stale_tasks = tmp_path / "synthetic", []

    def map_and_record_task(function, items, description):
        stale_tasks.append(partial(function, items[0]))
        return map(function, items)

    def map_after_stale_task(function, items, description):
        stale_tasks[0]()
        return map(function, items)

    generate(store, output_directory, settings, model=model, spread=map_and_record_task)
    with pytest.raises(InputError, match="other settings or inputs"):
        generate_default(output_directory)
    generate_default(output_directory, spread=map_after_stale_task, replace_stale=True)
    assert read_shard_bytes(output_directory) == expected_shards


def test_replace_stale_keeps_user_files(real_store, synthetic_store, tmp_path):
    output_directory = shutil.copytree(synthetic_store, tmp_path / "synthetic")
    (output_directory / "archive.tar").write_text("user data")
    generate(real_store, output_directory, COPY_PASTE_SETTINGS, count=1, replace_stale=True)
    assert sorted(path.name for path in output_directory.glob("*.tar")) == ["archive.tar", "train-000000.tar"]
    assert (output_directory / "archive.tar").read_text() == "user data"


def test_held_out_pixels_affect_neither_weights_nor_shards(generator_directory, expected_shards, tmp_path):
    source = write_binary_dataset(tmp_path / "source", size=128)
    for index, path in enumerate(sorted(source.glob("val/*/*")) + sorted(source.glob("test/*/*"))):
        image, _, mask = create_scene(100 + index, 128, 128)
        write_image(path, mask if path.parent.name == "label" else image)
    store = ingest(source, tmp_path / "store", TINY_SETTINGS)
    for path in [*store.glob("val-*.tar"), *store.glob("test-*.tar")]:
        path.unlink()
    model = train(store, tmp_path / "model", TINY_SETTINGS)
    assert (model / "weights.safetensors").read_bytes() == (generator_directory / "weights.safetensors").read_bytes()
    assert read_shard_bytes(generate(store, tmp_path / "synthetic", TINY_SETTINGS, model=model)) == expected_shards


def test_index_records_base_pair_sources_and_seed(real_store, tmp_path):
    index = Store(generate(real_store, tmp_path, COPY_PASTE_SETTINGS)).index
    training_keys = set(Store(real_store).get_split("train").rows["key"])
    assert set(index["host"]) == training_keys
    assert set() < set(np.concatenate(index["sources"].tolist())) <= training_keys
    assert index["number"].tolist() == list(range(36))
    assert set(index["seed"]) == {0}


def test_dataset_card_names_sources_and_its_example_loads_the_pairs(synthetic_store, monkeypatch):
    card = (synthetic_store / "README.md").read_text()
    assert "36 before/after pairs" in card
    assert re.search(r"12 labell?ed training tiles\. The scenes were not recogni[sz]ed", card)
    monkeypatch.chdir(synthetic_store)
    namespace = {}
    exec(card.split("```python")[1].split("```")[0], namespace)
    assert [metadata["number"] for *_, metadata in namespace["pairs"]] == list(range(36))


def test_only_the_images_of_a_synthetic_store_are_uncompressed(real_store, synthetic_store):
    def read_sizes(store):
        with tarfile.open(store / "train-000000.tar") as tar:
            return {member.name.partition(".")[2]: member.size for member in tar}

    real_sizes, synthetic_sizes = read_sizes(real_store), read_sizes(synthetic_store)
    assert real_sizes["post.png"] < 64 * 64 * 3 < synthetic_sizes["post.png"] == synthetic_sizes["pre.png"]
    assert synthetic_sizes["mask.png"] < 64 * 64 / 4
