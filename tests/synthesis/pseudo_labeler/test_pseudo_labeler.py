import numpy as np
import torch

from changebridge.data.pair import Pair
from changebridge.synthesis.generate import generate
from changebridge.synthesis.pseudo_labeler.model import PseudoLabeler, PseudoLabelerNetwork
from changebridge.synthesis.train import train
from changebridge.utils.devices import CPU
from tests.builders import TINY_SETTINGS, read_all_pairs
from tests.synthesis.stubs import segment_change


def test_pseudo_labeler_iou_on_pool_exceeds_threshold(pool_store, tmp_path):
    settings = TINY_SETTINGS.with_overrides(
        {"method": "composed", "scout": {"steps": 100, "batch": 8}, "synthesis": {"recolour": 0, "pool_share": 1}}
    )
    model = train(pool_store.directory, tmp_path / "model", settings)
    pairs = read_all_pairs(generate(pool_store.directory, tmp_path / "synthetic", settings, model=model))
    assert all(pair.metadata["model_labelled"] for pair in pairs)
    actual = np.stack([pair.layers["mask"] for pair in pairs])
    expected = np.stack([segment_change(pair.layers) for pair in pairs])
    assert expected.sum() > 150 * len(pairs)
    assert (actual & expected).sum() / (actual | expected).sum() > 0.85


def test_predict_cached_distinguishes_pairs_with_the_same_key():
    torch.manual_seed(0)
    network = PseudoLabelerNetwork(None, pretrained=False)
    network.classify.weight.data *= 1000
    black_pair, white_pair = (Pair("tile", {"pre": np.full((32, 32, 3), level, np.uint8)}) for level in (0, 255))
    pseudo_labeler = PseudoLabeler(network, CPU)
    black_probability = pseudo_labeler.predict_cached(black_pair).change_probability
    actual = pseudo_labeler.predict_cached(white_pair).change_probability
    expected = PseudoLabeler(network, CPU).predict_cached(white_pair).change_probability
    np.testing.assert_array_equal(actual, expected)
    assert (actual != black_probability).any()
