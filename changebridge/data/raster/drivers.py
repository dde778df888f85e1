"""Opens local files with GDAL, and refuses those that would read from the network."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from changebridge.errors import InputError

# The files that count as rasters in a directory. A file that is named directly may have any suffix.
RASTER_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".jp2", ".j2k", ".vrt", ".webp", ".gif", ".tga"),
    *(".ppm", ".pgm", ".pnm", ".img", ".ntf", ".nitf", ".pix", ".ers", ".bil", ".bip", ".bsq", ".rst", ".asc", ".nc"),
)
# Clients of web services, and catalogs or pipelines whose entries may be URLs.
REMOTE_DRIVERS = {
    *("DAAS", "EEDA", "EEDAI", "HTTP", "NGW", "OGCAPI", "PLMOSAIC", "PostGISRaster", "WCS", "WMS", "WMTS"),
    *("DERIVED", "GDALG", "GTI", "KMLSUPEROVERLAY", "MAP", "MRF", "STACIT", "STACTA"),
}
# VRT elements and attributes that name datasets in ways that `_list_vrt_sources` does not follow.
UNSUPPORTED_VRT_NAMES = {"dempath", "geoloctransformer", "ooi", "processingsteps", "pixelfunctioncode"}
VRT_SOURCE_NAMES = {"sourcefilename", "sourcedataset"}
GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 * 2**20,
    # Listing the directory at each open is quadratic in the number of files.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    # The whole-image path reads a truncated PNG without an error.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",
    # No URL equals this name, which disables /vsicurl/, /vsis3/ and the other network file systems.
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@cache
def _list_local_drivers() -> list[str]:
    """List the drivers that read local files only. VRT is added for each file, after its sources are validated."""
    with rasterio.Env() as environment:
        return [name for name in environment.drivers() if name not in REMOTE_DRIVERS and name != "VRT"]


def validate_input_file(path: Path) -> None:
    """Raise `InputError` unless `path` is an existing file whose name GDAL can represent."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        printable_path = str(path).encode(errors="backslashreplace").decode()
        raise InputError(f"{printable_path}: the path is not valid UTF-8; rename it") from None


def _list_vrt_sources(path: Path) -> list[Path]:
    """List the files that a VRT reads. GDAL matches XML names in any letter case, as elements or as attributes."""
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: not a readable VRT ({error})") from error
    sources = []
    for element in root.iter():
        tag = element.tag.rpartition("}")[2].lower()
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        unsupported = UNSUPPORTED_VRT_NAMES & {tag, *attributes} or VRT_SOURCE_NAMES & attributes.keys()
        if unsupported:
            raise InputError(f"{path}: the VRT feature {min(unsupported)!r} is unsupported; convert it to a GeoTIFF")
        text = (element.text or "").strip()
        if tag.endswith("srs") and text.lower().startswith(("http", "/vsi")):
            raise InputError(f"{path}: its CRS is the URL {text!r}; only local files are read")
        if tag in VRT_SOURCE_NAMES:
            is_relative = attributes.get("relativetovrt") == "1"
            source = path.resolve().parent / text if is_relative else Path(text)
            if "://" in text or text.startswith("/vsi") or not source.is_file():
                raise InputError(f"{path}: its source {text!r} is not a local file; only local files are read")
            sources.append(source)
    return sources


def _open_local_dataset(path: Path, parents: tuple[Path, ...] = ()) -> DatasetReader:
    """Open `path` after validating every file that GDAL would open on its behalf, with any driver."""
    validate_input_file(path)
    with path.open("rb") as file:
        is_vrt = b"<VRTDataset" in file.read(1024)
    dependencies = _list_vrt_sources(path) if is_vrt else []
    sidecars = (Path(f"{path}{suffix}") for suffix in (".msk", ".MSK", ".ovr", ".OVR"))
    dependencies += filter(Path.exists, sidecars)
    for dependency in dict.fromkeys(dependencies):
        if dependency.resolve() in parents:
            raise InputError(f"{path}: the VRT refers to itself through {dependency}")
        _open_local_dataset(dependency, (*parents, dependency.resolve())).close()
    try:
        return DatasetReader(str(path.absolute()), driver=["VRT"] if is_vrt else _list_local_drivers())
    except RasterioError as error:
        raise InputError(f"{path}: not a readable raster file (damaged, unknown format, or a web service)") from error


@contextmanager
def open_dataset(path: Path) -> Iterator[DatasetReader]:
    """Open a local raster in any format that GDAL reads.

    Raises:
        InputError: The file is missing or unreadable, or it refers to data that is not in local files.
    """
    with rasterio.Env(**GDAL_OPTIONS), _open_local_dataset(path) as dataset:
        yield dataset
