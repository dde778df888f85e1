"""Scenes become padded tiles."""

import numpy as np
import pytest

from changebridge.data.sources.scene import Scene
from tests.builders import UTM, create_scene, write_image, write_tiff
from tests.data.raster.helpers import read_scan, read_scenes, scan_scenes, shift_georeferencing


@pytest.mark.parametrize(("height", "width"), [(40, 30), (65, 150), (130, 64)])
def test_edge_tiles_are_padded_and_keep_every_label(tmp_path, height, width):
    pre, post, mask = create_scene(0, height, width)
    mask[-1], mask[:, -1] = True, True
    layers = {"pre": pre, "post": post, "mask": mask}
    tiles = read_scenes({name: write_image(tmp_path / f"{name}.png", pixels) for name, pixels in layers.items()})
    assert sum(tile["mask"].sum() for tile in tiles) == mask.sum()
    assert sum(tile["valid"].sum() for tile in tiles) == height * width
    assert {tile["pre"].shape for tile in tiles} == {(64, 64, 3)}


def test_band_files_are_stacked_on_the_first_grid(tmp_path):
    pre, post, mask = create_scene(0)
    band_files = {
        date: tuple(write_tiff(tmp_path / f"{date}{band}.tif", image[..., band], **profile) for band in range(3))
        for date, image, profile in (("pre", pre, UTM), ("post", post, shift_georeferencing(2, 0)))
    }
    files = {date: paths[0] for date, paths in band_files.items()} | {"mask": write_image(tmp_path / "mask.png", mask)}
    (layers,) = read_scan(scan_scenes([Scene("city", "train", files, band_files=band_files)]))
    np.testing.assert_array_equal(layers["pre"][:, 2:], pre[:, 2:])
    np.testing.assert_array_equal(layers["post"][:, 2:], post[:, :-2])
