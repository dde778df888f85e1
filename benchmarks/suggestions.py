"""Usage: python benchmarks/suggestions.py FEW POOL ALL [--count N] [--seeds N]

Measures whether the tiles that `suggest` lists are more worth labeling than random ones. FEW and ALL have
{train,val}/{A,B,label} directories, and POOL has the images of ALL's training split, one tile in each file. The
selected tiles join FEW's training split with their labels from ALL, and the default detector is scored on validation.
"""

import argparse
import shutil
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from cd_eval import evaluate, train_detector
from changebridge import Store, ingest, load_settings, suggest


def score_selection(few_directory: Path, all_directory: Path, scene_names: Iterable[str], seed: int) -> float:
    """Return the validation F1 of a detector that is trained on `few_directory` and the named scenes."""
    settings = load_settings(changes={"seed": seed, "detector.validations": 0})
    with TemporaryDirectory() as temporary_directory:
        source, store, detector = (Path(temporary_directory, name) for name in ("source", "store", "detector"))
        shutil.copytree(few_directory, source, ignore=shutil.ignore_patterns("test"))
        for name in scene_names:
            for path in all_directory.glob(f"train/*/{Path(name).name}.*"):
                shutil.copy(path, source / path.relative_to(all_directory))
        ingest(source, store, settings)
        return evaluate(store, train_detector(store, detector, settings))["f1"]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("few", "pool", "all"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        store = ingest(arguments.few, Path(temporary_directory, "store"), pool=arguments.pool)
        suggested_names = suggest(store, count=arguments.count)["scene"]
        pool_names = Store(store).get_split("pool").rows["scene"]
    seeds = range(arguments.seeds)
    selections = {
        "suggested": [suggested_names for _ in seeds],
        "random": [pool_names.sample(arguments.count, random_state=seed) for seed in seeds],
    }
    print("| Tiles | Mean validation F1 | By seed |\n|---|---|---|")
    for name, names_by_seed in selections.items():
        scores = [score_selection(arguments.few, arguments.all, names_by_seed[seed], seed) for seed in seeds]
        print(f"| {name} | {fmean(scores):.1f} | {', '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
