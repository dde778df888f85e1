"""python benchmarks/many_pairs.py: time and memory of `generate` at two pair counts, both beyond every cache size.

Procedural 64 px tiles and the demo's networks keep it short, and make the per-pair overhead more visible.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import measure_command, print_row

PAIR_COUNTS = (1_500, 15_000)
OPTIONS = ("--recipe=demo", "--set=ingest.tile=64", "--set=bridge.steps=20", "--set=scout.steps=100")


def main(directory: Path) -> None:
    source, real_store, model = directory / "scenes", directory / "real", directory / "model"
    measure_command("scenes", "--out", source)
    measure_command("ingest", source, "--out", real_store, *OPTIONS)
    measure_command("train", real_store, "--out", model, *OPTIONS)
    for pair_count in PAIR_COUNTS:
        output_options = ("--count", pair_count, "--out", directory / str(pair_count))
        seconds, megabytes = measure_command("generate", real_store, "--model", model, *output_options, *OPTIONS)
        print_row(f"{pair_count} pairs", seconds, megabytes)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
