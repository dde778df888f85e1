"""python benchmarks/ingest.py SOURCE: ingest against a Pillow loop, at ten times the size, and on a large mosaic.

SOURCE has {train,val,test}/{A,B,label} directories of PNG files.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import measure_command, measure_python, print_row, write_mosaic_in_child

TILE_SIZE = 256
COPY_COUNT = 10
WHU_WIDTH, WHU_HEIGHT = 32507, 15354


def run_pillow_loop(source: Path, output_directory: Path) -> None:
    """The baseline: crop every file into tiles, and save each as a PNG."""
    from PIL import Image

    for path in source.glob("*/*/*.png"):
        directory = output_directory / path.parent.relative_to(source)
        directory.mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            for top in range(0, image.height, TILE_SIZE):
                for left in range(0, image.width, TILE_SIZE):
                    tile = image.crop((left, top, left + TILE_SIZE, top + TILE_SIZE))
                    tile.save(directory / f"{path.stem}_{top}_{left}.png")


def link_copies(source: Path, output_directory: Path) -> Path:
    """Link every file of `source` under `COPY_COUNT` names in its own split."""
    for path in source.glob("*/*/*.png"):
        directory = output_directory / path.parent.relative_to(source)
        directory.mkdir(parents=True, exist_ok=True)
        for copy_index in range(COPY_COUNT):
            (directory / f"{path.stem}c{copy_index}.png").symlink_to(path.resolve())
    return output_directory


def main(source: Path, directory: Path) -> None:
    # Child processes run before the import below: on Linux, a child's peak memory starts from its parent's.
    print_row("Pillow loop", *measure_python(__file__, "pillow_loop", source, directory / "pillow"))
    print_row("changebridge ingest", *measure_command("ingest", source, "--out", directory / "store"))
    copies = link_copies(source, directory / "copies")
    print_row("ten times the scenes", *measure_command("ingest", copies, "--out", directory / "copies-store"))
    mosaic_files = write_mosaic_in_child(directory / "mosaic", WHU_WIDTH, WHU_HEIGHT)
    mosaic_result = measure_command("ingest", *mosaic_files, "--out", directory / "mosaic-store")
    print_row(f"{WHU_WIDTH}x{WHU_HEIGHT} GeoTIFFs", *mosaic_result)

    from changebridge.data.ingest import ingest

    start_time = time.perf_counter()
    ingest(source, directory / "python-store")
    print_row("ingest() from Python", time.perf_counter() - start_time)


if __name__ == "__main__":
    if sys.argv[1] == "pillow_loop":
        run_pillow_loop(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        with TemporaryDirectory() as temporary_directory:
            main(Path(sys.argv[1]), Path(temporary_directory))
