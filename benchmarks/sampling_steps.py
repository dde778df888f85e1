"""Usage: python benchmarks/sampling_steps.py STORE MODEL COUNT STEPS[:ETA]...

Measures KID against the number of sampling steps, with timm's Inception v3. 0 steps is the composite itself. All rows
start from the same composites, so the error of a difference between rows is far smaller than that of one KID.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import Tensor

from cd_eval.metrics.features import FeatureExtractor
from cd_eval.metrics.image_quality import compute_kid
from changebridge.data.store import Store
from changebridge.settings import QualitySettings, Settings
from changebridge.synthesis.generate import generate
from changebridge.utils.devices import resolve_device

JACKKNIFE_GROUP_COUNT = 16


def create_settings(case: str) -> Settings:
    step_count, _, eta = case.partition(":")
    if int(step_count) == 0:
        return Settings().with_overrides({"method": "composed"})
    return Settings().with_overrides({"synthesis": {"sampling_steps": step_count, "eta": eta or 0}})


def compute_jackknife_kids(real_features: Tensor, features: Tensor) -> np.ndarray:
    """Return the KID without each group of `features` in turn, shape (JACKKNIFE_GROUP_COUNT,)."""
    groups = np.arange(len(features)) % JACKKNIFE_GROUP_COUNT
    return np.array([compute_kid(real_features, features[groups != group]) for group in range(JACKKNIFE_GROUP_COUNT)])


def main(store: Path, model: Path, pair_count: int, cases: list[str], directory: Path) -> None:
    extractor = FeatureExtractor(QualitySettings(extractor="timm/inception_v3.tv_in1k"), resolve_device())

    def extract_post_features(store: Path) -> Tensor:
        pairs = Store(store).get_split("train")
        features, _ = extractor((pair.layers["post"] for pair in pairs), len(pairs))
        return features

    real_features = extract_post_features(store)
    features_by_case = {}
    for index, case in enumerate(cases):
        synthetic_store = generate(store, directory / str(index), create_settings(case), model=model, count=pair_count)
        features_by_case[case] = extract_post_features(synthetic_store)
    reference_kids = compute_jackknife_kids(real_features, features_by_case[cases[-1]])
    print(f"| Steps | KID x 1000 | Standard error of its difference from {cases[-1]} |")
    for case, features in features_by_case.items():
        differences = compute_jackknife_kids(real_features, features) - reference_kids
        standard_error = differences.std() * (JACKKNIFE_GROUP_COUNT - 1) ** 0.5
        print(f"| {case} | {1000 * compute_kid(real_features, features):.1f} | {1000 * standard_error:.1f} |")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:], Path(temporary_directory))
