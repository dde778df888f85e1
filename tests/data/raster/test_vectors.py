"""Polygons as labels, as the labeled area and as a layout."""

import json

import numpy as np
import pytest
import shapely

from changebridge.data.raster.io import read_grid
from changebridge.data.raster.labels import read_class_map, read_layout
from changebridge.data.sources.scene import Scene
from changebridge.errors import InputError
from tests.builders import UTM, create_scene, write_tiff
from tests.data.raster.helpers import read_masks, read_scan, scan_scenes, shift_georeferencing, write_polygons

# The first has a hole, and the second crosses a tile boundary.
POLYGONS = [shapely.box(4, 10, 24, 30) - shapely.box(10, 14, 14, 18), shapely.box(50, 40, 80, 50)]
POLYGON_INDICES = np.zeros((64, 192), np.uint8)
POLYGON_INDICES[10:30, 4:24] = 1
POLYGON_INDICES[14:18, 10:14] = 0
POLYGON_INDICES[40:50, 50:80] = 2


@pytest.fixture
def images(tmp_path):
    pre, post, _ = create_scene(0, 64, 192)
    return {"pre": write_tiff(tmp_path / "pre.tif", pre, **UTM), "post": write_tiff(tmp_path / "post.tif", post, **UTM)}


def scan_files(files, **overrides):
    return scan_scenes([Scene("city", "train", files)], **overrides)


def join_tiles(tiles, layer):
    return np.hstack([layers[layer] for layers in tiles])


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".shp"])
@pytest.mark.parametrize("crs", [UTM["crs"], "EPSG:4326", "EPSG:3857"])
def test_polygons_are_rasterized_in_any_format_and_crs(tmp_path, images, suffix, crs):
    scan = scan_files(images | {"mask": write_polygons(tmp_path / f"changes{suffix}", POLYGONS, crs)})
    np.testing.assert_array_equal(join_tiles(read_scan(scan), "mask"), POLYGON_INDICES > 0)
    # 11,604 unchanged pixels of 0.25 m² on the map, at a UTM scale factor of 0.9997.
    assert "taken as unchanged: 2,903 m², 94.4%" in scan.messages[0]


def test_polygons_are_read_from_a_path_with_url_characters(tmp_path, images):
    write_polygons(tmp_path / "plain" / "changes.gpkg", POLYGONS)
    directory = (tmp_path / "plain").rename(tmp_path / "my data #1! a;b?")
    assert scan_files(images | {"mask": directory / "changes.gpkg"}).tiles["changed_pixels"].sum() == 684


@pytest.mark.parametrize("has_label_raster", [False, True])
def test_ground_outside_the_labeled_area_becomes_the_pool(tmp_path, images, has_label_raster):
    if has_label_raster:
        labels = {"mask": write_tiff(tmp_path / "mask.tif", POLYGON_INDICES[:, :100] > 0, **UTM)}
    else:
        labels = {
            "mask": write_polygons(tmp_path / "changes.gpkg", POLYGONS),
            "labeled_area": write_polygons(tmp_path / "area.geojson", [shapely.box(0, 0, 100, 64)], "EPSG:4326"),
        }
    scan = scan_files(images | labels)
    *labeled_tiles, pool_tile = read_scan(scan)
    assert scan.tiles["split"].tolist() == ["train", "train", "pool"]
    assert scan.tiles["valid_pixels"].tolist() == [64 * 64, 36 * 64, 64 * 64]
    np.testing.assert_array_equal(join_tiles(labeled_tiles, "mask"), POLYGON_INDICES[:, :128] > 0)
    assert pool_tile.keys() == {"pre", "post", "valid"}
    np.testing.assert_array_equal(pool_tile["post"], create_scene(0, 64, 192)[1][:, 128:])
    assert scan.messages == ["Ground outside the labeled area becomes the pool: 1 tile(s), 1,025 m²"]


@pytest.mark.parametrize(
    ("values", "class_names", "expected_names"),
    [
        (["building", "road"], None, ["unchanged", "building", "road"]),
        ([2.0, 10.0], None, ["unchanged", "2", "10"]),
        (["road", "building"], ["none", "road", "building"], ["none", "road", "building"]),
        ([1, 2], ["none", "road", "building"], ["none", "road", "building"]),
    ],
)
def test_class_attribute_gives_class_maps(tmp_path, images, values, class_names, expected_names):
    path = write_polygons(tmp_path / "changes.gpkg", POLYGONS, kind=values)
    scan = scan_files(images | {"mask": path}, class_attribute="kind", class_names=class_names)
    assert list(scan.palette) == expected_names
    np.testing.assert_array_equal(join_tiles(read_scan(scan), "post_classes"), POLYGON_INDICES)


def test_scene_outside_a_shared_labeled_area_becomes_the_pool(tmp_path, images):
    area = write_polygons(tmp_path / "area.gpkg", [shapely.box(0, 0, 192, 64)])
    files = images | {"mask": write_polygons(tmp_path / "changes.gpkg", POLYGONS), "labeled_area": area}
    distant_image = write_tiff(tmp_path / "distant.tif", create_scene(1)[0], **shift_georeferencing(900, 0))
    distant_files = files | {"pre": distant_image, "post": distant_image}
    scan = scan_scenes([Scene("near", "train", files), Scene("distant", "train", distant_files)])
    assert scan.tiles["split"].tolist() == ["train", "train", "train", "pool"]


def test_changed_values_select_polygons_by_attribute(tmp_path, images):
    path = write_polygons(tmp_path / "changes.gpkg", POLYGONS, grade=[1, 3])
    scan = scan_files(images | {"mask": path}, class_attribute="grade", changed_values=[2, 3])
    np.testing.assert_array_equal(join_tiles(read_scan(scan), "mask"), POLYGON_INDICES == 2)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("name", "geometries", "crs", "message"),
    [
        ("a.shp", POLYGONS, None, "has no CRS"),
        ("a.gpkg", POLYGONS, None, "has no CRS"),
        ("a.geojson", POLYGONS, None, "CRS is missing or wrong"),
        (
            "a.gpkg",
            [POLYGONS[0], shapely.Polygon([(0, 0), (9, 9), (9, 0), (0, 9)])],
            UTM["crs"],
            "feature 2 .*Self-inter",
        ),
        ("a.gpkg", [shapely.Point(3, 3)], UTM["crs"], "feature 1 is a Point"),
        ("a.gpkg", [shapely.box(900, 0, 950, 50)], UTM["crs"], "none of its polygons overlaps"),
    ],
)
def test_bad_polygons_are_named(tmp_path, images, name, geometries, crs, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        scan_files(images | {"mask": write_polygons(tmp_path / name, geometries, crs)})


def test_several_layers_are_refused(tmp_path, images):
    for layer in ("changes", "parcels"):
        path = write_polygons(tmp_path / "a.gpkg", POLYGONS, layer=layer)
    with pytest.raises(InputError, match=r"2 vector layers \(changes, parcels\)"):
        scan_files(images | {"mask": path})


def test_missing_attribute_is_named(tmp_path, images):
    path = write_polygons(tmp_path / "a.gpkg", POLYGONS, kind=["a", "b"])
    with pytest.raises(InputError, match=r"no attribute 'type' \(found: kind\)"):
        scan_files(images | {"mask": path}, class_attribute="type")


def test_polygons_need_georeferenced_imagery(tmp_path):
    with pytest.raises(InputError, match="need imagery with a CRS"):
        read_masks(write_polygons(tmp_path / "a.gpkg", POLYGONS))


def test_read_layout_takes_removal_from_the_change_attribute(tmp_path, images):
    path = write_polygons(tmp_path / "a.geojson", POLYGONS, change=["added", "removed"])
    np.testing.assert_array_equal(
        read_layout(path, read_grid(images["pre"])), [POLYGON_INDICES == 1, POLYGON_INDICES == 2]
    )


def test_read_layout_accepts_an_empty_layer(tmp_path, images):
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": []}))
    assert not np.any(read_layout(tmp_path / "a.geojson", read_grid(images["pre"])))


def test_read_class_map_takes_the_class_attribute(tmp_path, images):
    path = write_polygons(tmp_path / "a.gpkg", POLYGONS, **{"class": ["water", "tree"]})
    palette = {"unchanged": (255, 255, 255), "water": (0, 0, 255), "tree": (0, 255, 0)}
    np.testing.assert_array_equal(read_class_map(path, read_grid(images["pre"]), palette), POLYGON_INDICES)
