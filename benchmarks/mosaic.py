"""python benchmarks/mosaic.py OUTPUT_DIRECTORY WIDTH HEIGHT: writes pre, post and mask GeoTIFFs.

The images are noise, which is harder to compress than any real imagery. The mask is a grid of changed squares.
"""

import sys
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

PROFILE = {"dtype": "uint8", "crs": "EPSG:2193", "transform": rasterio.Affine(0.2, 0, 1560000, 0, -0.2, 5180000)}
STRIP_HEIGHT = 512


def write_mosaic(output_directory: Path, width: int, height: int) -> None:
    rng = np.random.default_rng(0)
    output_directory.mkdir()
    for layer, band_count in {"pre": 3, "post": 3, "mask": 1}.items():
        path = output_directory / f"{layer}.tif"
        with rasterio.open(path, "w", "GTiff", width, height, band_count, **PROFILE) as dataset:
            for top in range(0, height, STRIP_HEIGHT):
                row_count = min(STRIP_HEIGHT, height - top)
                pixels = rng.integers(60, 124, (band_count, row_count, width), np.uint8)
                if layer == "mask":
                    pixels[0] = 255 * np.outer(np.arange(row_count) % 200 < 40, np.arange(width) % 300 < 40)
                dataset.write(pixels, window=Window(0, top, width, row_count))


if __name__ == "__main__":
    write_mosaic(Path(sys.argv[1]), width=int(sys.argv[2]), height=int(sys.argv[3]))
