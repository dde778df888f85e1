"""Measures `detect` and `score` on procedural GeoTIFF pairs.

Usage: python benchmarks/detect.py MODEL [SIDE_LENGTH...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import measure_command, print_row, write_mosaic_in_child

DEFAULT_SIDE_LENGTHS = (1000, 10_000, 20_000)


def measure_pair(model: Path, side_length: int, directory: Path) -> None:
    pre, post, labels = write_mosaic_in_child(directory / "mosaic", side_length, side_length)
    mask = directory / "mask.tif"
    variants = {
        "mask and overlay": ["--out", mask, "--overlay", directory / "overlay.png"],
        "polygons and probability": [
            "--out",
            directory / "changes.gpkg",
            "--probability",
            directory / "probability.tif",
        ],
    }
    for name, options in variants.items():
        measurement = measure_command("detect", pre, post, "--model", model, *options)
        print_row(f"detect, {side_length} px square, {name}", *measurement)
    print_row(f"score, {side_length} px square", *measure_command("score", mask, labels))


def main(model: str, *side_lengths: str) -> None:
    for side_length in list(map(int, side_lengths)) or DEFAULT_SIDE_LENGTHS:
        with TemporaryDirectory() as directory:
            measure_pair(Path(model), side_length, Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
