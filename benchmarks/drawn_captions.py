"""Usage: python benchmarks/drawn_captions.py STORE MODEL DETECTOR

Runs `simulate` with the text generator MODEL on pre images of STORE's validation split, and reports how often DETECTOR,
which must have seen real pairs only, finds the buildings that the caption asks for. Every check is applied to every
caption, so the other captions show each check's rate by chance.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from cd_eval.inference import load_detector
from changebridge import Store, load_settings, simulate

CAPTIONS = (
    "houses are built",
    "there is no difference",
    "some houses are built on the left",
    "some houses are built on the right",
)
IMAGE_COUNT = 40
# A smaller detected area, in pixels, is not a building.
MIN_BUILDING_AREA = 64


def check_detection(mask: np.ndarray) -> list[bool]:
    """Return whether `mask`, (H, W) bool, has a building; and has one with its centroid on the left, and the right."""
    if mask.sum() < MIN_BUILDING_AREA:
        return [False, False, False]
    offset = np.nonzero(mask)[1].mean() - (mask.shape[1] - 1) / 2
    return [True, offset < 0, offset > 0]


def main(store: Path, model: Path, detector_directory: Path, directory: Path) -> None:
    detector = load_detector(detector_directory)
    if detector.config.saw_synthetic:
        raise SystemExit(f"{detector_directory}: was trained on synthetic pairs, expected real pairs only")
    pairs = Store(store).get_split("val").select_evenly(IMAGE_COUNT)
    print(f"| Caption, on {len(pairs)} images | A building is found | On the left | On the right |\n|---|---|---|---|")
    for caption in CAPTIONS:
        results = []
        for seed, pair in enumerate(pairs):
            pre_path, post_path = directory / "pre.png", directory / f"{caption} {seed}.png"
            Image.fromarray(pair.layers["pre"]).save(pre_path)
            simulate(pre_path, model, post_path, load_settings(changes={"seed": seed}), text=caption)
            results.append(check_detection(detector(pair.layers["pre"], np.array(Image.open(post_path)))))
        print(f"| {caption} |", *(f"{rate:.0%} |" for rate in np.mean(results, axis=0)), flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(*map(Path, [*sys.argv[1:], temporary_directory]))
