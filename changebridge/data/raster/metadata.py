"""Interprets the metadata of an image file: the colors of its bands, its orientation and its compression."""

import re
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin, WebPImagePlugin
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

RGB_INTERPRETATIONS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
# Words of a band description that do not identify the band, as in "Band 3: Red (665 nm)" or "SR_B4".
_GENERIC_WORD = re.compile(r"band|channel|sr|toa|surface|reflectance|nm|um|\d+(nm|um)?")


def _normalize_description(description: str | None) -> str:
    """Reduce a band description to a color name such as "red", or else to a band name such as "b4"."""
    words = re.findall(r"[a-z0-9]+", (description or "").lower())
    words = [re.sub(r"^b0+", "b", word) for word in words if not _GENERIC_WORD.fullmatch(word)]
    color_words = [word for word in words if not re.fullmatch(r"b\d+", word)]
    return " ".join(color_words or words)


def find_rgb_bands(dataset: DatasetReader) -> tuple[int, ...]:
    """Return the 1-based indices of the red, green and blue bands, or `(1,)` for a grayscale image.

    Descriptions take precedence over color interpretations, which GDAL assigns to 8-bit files by default.
    """
    if dataset.count < 3:
        return (1,)
    names = [_normalize_description(description) for description in dataset.descriptions]
    candidates = [("red", "green", "blue"), ("r", "g", "b")]
    # These are the colors of Sentinel-2 and Landsat 8. A list that only counts up from B1 identifies no sensor.
    if "b1" not in names or "b8a" in names:
        candidates.append(("b4", "b3", "b2"))
    for rgb_names in candidates:
        if set(rgb_names) <= set(names):
            return tuple(names.index(name) + 1 for name in rgb_names)
    interpretations = dataset.colorinterp
    if set(RGB_INTERPRETATIONS) <= set(interpretations):
        return tuple(interpretations.index(color) + 1 for color in RGB_INTERPRETATIONS)
    return (1, 2, 3)


def read_exif_orientation(path: Path, dataset: DatasetReader) -> int:
    """Return the EXIF orientation, from 1 (upright) to 8."""
    exif = Image.Exif()
    if dataset.driver == "JPEG":
        orientation = dataset.tags().get("EXIF_Orientation", "")
        return int(orientation) if orientation in list("12345678") else 1
    try:
        if dataset.driver == "GTiff":
            with path.open("rb") as file:
                header = file.read(8)
                file.seek(0)
                # Pillow's EXIF parser does not read BigTIFF, which cameras do not write.
                if b"*" in header[2:4]:
                    exif.load_from_fp(file)
                return _get_orientation(exif)
        if dataset.driver in ("PNG", "WEBP"):
            image_class = PngImagePlugin.PngImageFile if dataset.driver == "PNG" else WebPImagePlugin.WebPImageFile
            with image_class(path) as image:
                exif.load(image.info.get("exif", b""))
    except OSError, SyntaxError, ValueError:
        return 1  # Viewers also ignore damaged metadata.
    return _get_orientation(exif)


def _get_orientation(exif: Image.Exif) -> int:
    orientation: int = exif.get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def has_lossy_compression(dataset: DatasetReader) -> bool:
    """Return whether the stored values may differ from those that were saved."""
    structure = dataset.tags(ns="IMAGE_STRUCTURE")
    is_jpeg = dataset.driver == "JPEG" or structure.get("COMPRESSION", "").endswith("JPEG")
    return is_jpeg or structure.get("COMPRESSION_REVERSIBILITY") == "LOSSY"
