"""Any local raster opens, and no file causes a network connection."""

import json
import os
import socket

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.vrt import WarpedVRT

from changebridge.data.raster.io import open_raster
from changebridge.data.raster.vectors import read_polygons
from changebridge.errors import InputError
from tests.builders import UTM, create_scene, write_tiff

WMS_TEMPLATE = """<GDAL_WMS><Service name="TMS"><ServerUrl>{url}/${{z}}/${{x}}/${{y}}.png</ServerUrl></Service>
<DataWindow><UpperLeftX>0</UpperLeftX><UpperLeftY>64</UpperLeftY><LowerRightX>64</LowerRightX>
<LowerRightY>0</LowerRightY><SizeX>64</SizeX><SizeY>64</SizeY><TileLevel>0</TileLevel></DataWindow></GDAL_WMS>"""


def write_vrt(path, source, tag="SourceFilename"):
    path.write_text(
        '<VRTDataset rasterXSize="64" rasterYSize="64"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f'<{tag} relativeToVRT="1">{source}</{tag}><SourceBand>1</SourceBand>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path


def read_image(path):
    with open_raster(path) as raster:
        return raster.read_rgb_and_valid_mask()[0]


@pytest.fixture
def url(monkeypatch):
    """The URL of a loopback socket. The test fails if anything connects to it."""
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("name", "driver", "options"),
    [
        ("a.jp2", "JP2OpenJPEG", {"reversible": "YES", "quality": 100}),
        ("a.vrt", "VRT", {}),
        ("a.img", "HFA", {}),
        ("a.bsq", "ENVI", {}),
        ("a.webp", "WEBP", {"lossless": "TRUE"}),
    ],
)
def test_open_raster_reads_other_formats(tmp_path, name, driver, options):
    expected = create_scene(0)[0]
    rasterio.shutil.copy(write_tiff(tmp_path / "source.tif", expected, **UTM), tmp_path / name, driver, **options)
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)


def test_open_raster_reads_warped_vrt(tmp_path):
    expected = create_scene(0)[0]
    with rasterio.open(write_tiff(tmp_path / "source.tif", expected, **UTM)) as source, WarpedVRT(source) as vrt:
        rasterio.shutil.copy(vrt, tmp_path / "a.vrt", "VRT")
    np.testing.assert_array_equal(read_image(tmp_path / "a.vrt"), expected)


@pytest.mark.parametrize("source", ["{url}/a.tif", "/vsicurl/{url}/a.tif", "WMS:{url}", "/vsizip//vsicurl/{url}/a.zip"])
@pytest.mark.parametrize("tag", ["SourceFilename", "sourcefilename"])
def test_open_raster_refuses_remote_vrt_source(tmp_path, url, source, tag):
    write_vrt(tmp_path / "inner.tif", source.format(url=url), tag)
    with pytest.raises(InputError, match=r"inner\.tif: its source .* is not a local file"):
        read_image(write_vrt(tmp_path / "outer.vrt", "inner.tif"))


@pytest.mark.parametrize("name", ["service.tif", "a.vrt", "a.tif"])
def test_open_raster_refuses_service_description(tmp_path, url, name):
    write_tiff(tmp_path / "a.tif", create_scene(0)[0])
    for service_name in ("service.tif", "a.tif.msk"):
        (tmp_path / service_name).write_text(WMS_TEMPLATE.format(url=url))
    write_vrt(tmp_path / "a.vrt", "service.tif")
    with pytest.raises(InputError, match="not a readable raster"):
        read_image(tmp_path / name)


def test_read_polygons_refuses_linked_crs(tmp_path, url):
    crs = {"type": "link", "properties": {"href": f"{url}/crs", "type": "proj4"}}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": []}))
    with pytest.raises(InputError, match="CRS is a link"):
        read_polygons(tmp_path / "a.geojson")


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp"])
def test_read_polygons_refuses_virtual_layer(tmp_path, url, name):
    layer = f'<OGRVRTLayer name="a"><SrcDataSource>{url}/a.geojson</SrcDataSource></OGRVRTLayer>'
    (tmp_path / name).write_text(f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
    with pytest.raises(InputError, match=name):
        read_polygons(tmp_path / name)


def test_open_raster_refuses_recursive_vrt(tmp_path):
    with pytest.raises(InputError, match="refers to itself"):
        read_image(write_vrt(tmp_path / "a.vrt", "a.vrt"))


def test_open_raster_names_non_utf8_path(tmp_path):
    path = write_tiff(tmp_path / "a.tif", create_scene(0)[0]).rename(tmp_path / os.fsdecode(b"M\xfcnchen.tif"))
    with pytest.raises(InputError, match=r"nchen\.tif: the path is not valid UTF-8"):
        read_image(path)
