import numpy as np
import pytest

from cd_eval import sampling
from cd_eval.sampling import MixedPairSampler
from changebridge.data.store import PairSequence, Store
from changebridge.settings import load_settings
from tests.builders import TINY_SETTINGS


@pytest.mark.parametrize(("mix", "expected_fraction"), [("union", 0.75), ("share", 0.5)])
def test_sampler_mixes_stores_in_expected_fraction(real_store, synthetic_store, monkeypatch, mix, expected_fraction):
    real_pairs = Store(real_store).get_split("train")
    synthetic_pairs = Store(synthetic_store).get_split("train").select_first(3 * len(real_pairs))
    is_synthetic = []
    sample_pair = PairSequence.sample_pair

    def record_source(pairs, rng):
        is_synthetic.append(pairs.store is synthetic_pairs.store)
        return sample_pair(pairs, rng)

    monkeypatch.setattr(PairSequence, "sample_pair", record_source)
    sampler = MixedPairSampler(
        real_pairs, synthetic_pairs, TINY_SETTINGS.with_overrides({"detector.mix": mix}).detector
    )
    for seed in range(1000):
        sampler(np.random.default_rng(seed))
    assert np.mean(is_synthetic) == pytest.approx(expected_fraction, abs=0.05)


@pytest.mark.parametrize(
    ("recipe", "rotated_fraction", "scale_range"), [("fast", 1, (0.7, 1.6)), ("paper", 0.5, (1, 1))]
)
def test_recipe_determines_rotation_and_scale(real_store, monkeypatch, recipe, rotated_fraction, scale_range):
    parameters = []
    apply_crop = sampling.apply_random_affine_crop

    def record_parameters(*args):
        parameters.append(args[-2:])
        return apply_crop(*args)

    monkeypatch.setattr(sampling, "apply_random_affine_crop", record_parameters)
    sampler = MixedPairSampler(Store(real_store).get_split("train"), None, load_settings(recipe).detector)
    for seed in range(300):
        sampler(np.random.default_rng(seed))
    angles, scales = np.transpose(parameters)
    assert (angles != 0).mean() == pytest.approx(rotated_fraction, abs=0.08)
    assert np.ptp(angles) > 340
    assert (scales.min(), scales.max()) == pytest.approx(scale_range, abs=0.02)
