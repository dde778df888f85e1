import shutil
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import timm
import torch

from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge.synthesis.composition.base_pairs import BasePairSampler
from changebridge.synthesis.generate import generate
from changebridge.synthesis.generator import load_pseudo_labeler, read_generator_config
from changebridge.synthesis.pseudo_labeler import self_training, training
from changebridge.synthesis.pseudo_labeler.pool_labeler import PoolLabelerNetwork, threshold_change_probability
from changebridge.synthesis.pseudo_labeler.self_training import sample_augmented_crop
from changebridge.synthesis.pseudo_labeler.training import select_downsampling
from changebridge.synthesis.pseudo_labeler.varied_tiles import VariedTileSampler
from changebridge.synthesis.train import train
from changebridge.utils.cache import get_cache_directory
from changebridge.utils.devices import CPU
from tests.builders import TINY_SETTINGS, read_all_pairs, read_shard_bytes
from tests.synthesis.stubs import create_pool_store, segment_change, segment_objects

TRAINING_PAIR_COUNT = 12
POOL_PAIR_COUNT = 6


def save_random_model(architecture, directory):
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model(architecture), directory, safe_serialization=True)
    return f"local-dir:{directory}"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    scout = {
        "foundation": save_random_model("test_vit", tmp_path_factory.mktemp("foundation")),
        "backbone": save_random_model("test_resnet", tmp_path_factory.mktemp("backbone")),
        "foundation_rounds": 2,
        "steps": 30,
    }
    return TINY_SETTINGS.with_overrides({"method": "pseudo-label", "scout": scout})


@pytest.fixture(scope="module")
def model_directory(pool_store, settings, tmp_path_factory):
    return train(pool_store.directory, tmp_path_factory.mktemp("model"), settings)


def generate_one_cycle(pool_store, output_directory, settings, model_directory):
    pair_count = TRAINING_PAIR_COUNT + POOL_PAIR_COUNT
    return generate(pool_store.directory, output_directory, settings, model=model_directory, count=pair_count)


def test_pool_labeler_labels_each_pool_pair_once(pool_store, settings, model_directory, tmp_path):
    pairs = read_all_pairs(generate_one_cycle(pool_store, tmp_path, settings, model_directory))
    assert len({pair.metadata["host"] for pair in pairs}) == len(pairs)
    assert all(pair.metadata["generated_boxes"] == [] and "gate" not in pair.metadata for pair in pairs)
    pool_pairs = [pair for pair in pairs if pair.metadata["model_labelled"]]
    assert len(pool_pairs) == POOL_PAIR_COUNT
    actual = np.stack([pair.layers["mask"] for pair in pool_pairs])
    expected = np.stack([segment_change(pair.layers) for pair in pool_pairs])
    # The labeled pairs have no unchanged object, so the label of the pool's unchanged box is undetermined.
    is_determined = ~np.stack([segment_objects(pair.layers["pre"]) for pair in pool_pairs])
    assert (actual & expected).sum() / ((actual | expected) & is_determined).sum() > 0.7


def test_resumed_training_prepares_no_finished_phase(pool_store, settings, model_directory, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[train.__module__], "save_generator", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train(pool_store.directory, tmp_path, settings)
    monkeypatch.setattr(self_training, "_create_varied_tiles", Mock(side_effect=AssertionError))
    monkeypatch.setattr(training, "_compose_example", Mock(side_effect=AssertionError))
    train(pool_store.directory, tmp_path, settings)
    assert read_generator_config(tmp_path).files == read_generator_config(model_directory).files


def test_generate_gives_equal_shards_without_the_label_cache(pool_store, settings, model_directory, tmp_path):
    expected = read_shard_bytes(generate_one_cycle(pool_store, tmp_path / "cached", settings, model_directory))
    cache_directory = get_cache_directory("pool-labels")
    assert len(list(cache_directory.glob("*.npy"))) >= POOL_PAIR_COUNT
    shutil.rmtree(cache_directory)
    actual = read_shard_bytes(generate_one_cycle(pool_store, tmp_path / "recomputed", settings, model_directory))
    assert actual == expected


def test_generate_default_ratio_covers_the_pool(pool_store, settings, model_directory, tmp_path, monkeypatch):
    get_split = Store.get_split

    def get_split_with_two_training_pairs(store, name):
        pairs = get_split(store, name)
        return pairs.filter_changed().select_first(2) if name == "train" else pairs

    with monkeypatch.context() as patch:
        patch.setattr(Store, "get_split", get_split_with_two_training_pairs)
        generate(pool_store.directory, tmp_path, settings, model=model_directory)
    index = Store(tmp_path).index
    assert len(index) == index["host"].nunique() == 2 + POOL_PAIR_COUNT


def test_pseudo_label_method_requires_a_pool(real_store, settings, model_directory, tmp_path):
    with pytest.raises(InputError, match="needs a pool"):
        generate(real_store, tmp_path, settings, model=model_directory)


def test_train_skips_the_pool_labeler_for_single_images(settings, tmp_path):
    store = create_pool_store(tmp_path, single_date=True)
    model_directory = train(store, tmp_path / "model", settings.with_overrides({"scout.steps": 1}))
    assert list(read_generator_config(model_directory).files) == ["scout.safetensors"]


def test_base_pair_marks_uncertain_pixels_invalid(pool_store):
    class ConstantLabeler:
        def predict_cached(self, layers):
            return np.tile(np.repeat(np.uint8([0, 100, 170, 255]), 16), (64, 1))

    settings = TINY_SETTINGS.with_overrides({"synthesis.pool_share": 1}).synthesis
    pool = pool_store.get_split("pool")
    sampler = BasePairSampler(pool_store.get_split("train"), pool, None, 4, settings, ConstantLabeler())
    composite = sampler.sample_base_pair(0, np.random.default_rng(0))
    assert composite.layers["mask"][0, ::16].tolist() == [False, False, True, True]
    assert composite.layers["valid"][0, ::16].tolist() == [True, False, False, True]
    np.testing.assert_array_equal(composite.layers["post"], composite.base_pair.layers["post"])


def test_component_with_a_low_mean_probability_is_not_change():
    probability = np.zeros((32, 32), np.uint8)
    probability[2:10, 2:10], probability[20:28, 20:28] = 190, 220
    change_mask, _ = threshold_change_probability(probability)
    np.testing.assert_array_equal(change_mask, probability == 220)


@pytest.mark.parametrize(("tile_size", "grid_size"), [(64, 5), (64, 4), (256, 18), (512, 37)])
@pytest.mark.parametrize("seed", range(8))
def test_crop_contains_the_change_and_the_tokens_of_its_pixels(tile_size, grid_size, seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros((tile_size, tile_size), bool)
    mask[*rng.integers(tile_size, size=2)] = True
    image = np.zeros((tile_size, tile_size, 3), np.uint8)
    rows, columns = np.indices(mask.shape) + 0.5
    tile = {"pre": image, "post": image, "mask": mask, "valid": np.ones_like(mask), "rows": rows, "columns": columns}
    token_centers = (np.indices((grid_size, grid_size)) + 0.5) * tile_size / grid_size
    crop = sample_augmented_crop(tile, np.stack([token_centers] * 2), 96, True, rng)
    assert crop["mask"].any()
    expected = [crop["rows"].mean(), crop["columns"].mean()]
    np.testing.assert_allclose(crop["features"][1].mean(axis=(1, 2)), expected, atol=1)


def test_network_reverses_its_training_flips(settings):
    network = PoolLabelerNetwork(settings.scout.backbone, False, foundation_channels=8, upsampling=4).eval()
    images, features = torch.zeros(4, 3, 128, 128), torch.zeros(4, 2, 8, 8, 8)
    network.training = True  # Only the flips: dropout and batch normalization stay in eval mode.
    with torch.no_grad():
        background, _ = network(images, images, features)
        images[..., :8, :8], features[..., 0, 0] = 1, 1
        logits, _ = network(images, images, features)
    is_affected = (logits - background).abs() > 1e-6
    assert is_affected[:, :8, :8].flatten(1).any(1).all()
    assert not is_affected[:, 96:].any() and not is_affected[..., 96:].any()


def test_varied_tiles_label_larger_objects_than_the_training_pairs(pool_store):
    sample_tile = VariedTileSampler(pool_store.get_split("train"), seed=0)
    tiles = [sample_tile(index) for index in range(30)]
    areas = [cv2.connectedComponentsWithStats(tile["mask"].astype(np.uint8))[2][1:, -1] for tile in tiles]
    assert np.concatenate(areas).max() > 4 * 12 * 16
    # The scenes' objects are brighter than their ground, which the labels must still follow.
    brightness_gains = [(tile["post"].astype(int) - tile["pre"]).mean(axis=2) for tile in tiles]
    masks = np.stack([tile["mask"] for tile in tiles])
    assert np.stack(brightness_gains)[masks].mean() > np.stack(brightness_gains)[~masks].mean() + 60
    np.testing.assert_equal(sample_tile(7), tiles[7])


@pytest.mark.parametrize(
    ("side_length", "has_pool_labeler", "expected"), [(24, True, 2), (12, True, 1), (24, False, 1)]
)
def test_pseudo_labeler_is_downsampled_only_if_it_labels_nothing(side_length, has_pool_labeler, expected):
    assert select_downsampling(SimpleNamespace(typical_side_length=side_length), has_pool_labeler) == expected


def test_saved_generator_keeps_the_downsampling_of_its_pseudo_labeler(pool_store, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MIN_DOWNSAMPLED_SIDE_LENGTH", 1)
    model = train(pool_store.directory, tmp_path, settings.with_overrides({"scout.steps": 1}))
    pseudo_labeler = load_pseudo_labeler(model, read_generator_config(model), CPU)
    assert pseudo_labeler.network.downsampling == 2
    assert pseudo_labeler.predict_cached(pool_store.get_split("pool")[0]).change_probability.shape == (64, 64)
