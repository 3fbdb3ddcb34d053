"""Recognition of the files that GDAL reads, and the check that they refer only to local files.

GDAL follows references to URLs and to web services, in a VRT and in a raster's sidecar files. Each
file that it would open is therefore checked first. This module does not import rasterio.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from edgekit.errors import EdgekitError
from edgekit.io.files import read_text
from edgekit.io.image_files import CorruptFileError, detect_format

_DRIVERS = {"TIFF": "GTiff", "PNG": "PNG", "JPEG": "JPEG"}
_HEADER_LENGTH = 1024  # GDAL identifies a format by this many bytes.
_JP2_SIGNATURE = b"\0\0\0\x0cjP  \r\n\x87\n"
_VRT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<VRTDataset")
_MAX_VRT_BYTES = 200_000_000
_RASTER_SIDECAR_SUFFIXES = (".ovr", ".OVR", ".msk", ".MSK")
# These make GDAL compute a VRT's pixels from further files, or resolve its paths differently.
_UNSUPPORTED_VRT_KEYS = {"subclass", "openoptions", "sourcedataset"}
_NON_FILE_PATH = re.compile(r"[/\\]vsi|[/\\]{2}|[^/\\]{2,}:|.*(://|<)", re.DOTALL)


def detect_driver(path: Path) -> str | None:
    """Return the name of GDAL's driver for the file, or None if it cannot be read as a scene."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_LENGTH)
    except OSError:
        return None
    if is_vrt(header):
        return "VRT"
    if header.startswith(_JP2_SIGNATURE):
        return "JP2OpenJPEG"
    return _DRIVERS.get(detect_format(header) or "")


def is_vrt(header: bytes) -> bool:
    """Return whether `header` is the start of a GDAL virtual raster."""
    return _VRT_START.match(header) is not None


def list_scene_files(path: Path) -> dict[Path, str]:
    """List the raster files that GDAL opens to read a scene.

    Returns:
        The driver of each file, by absolute path: the scene, a VRT's sources, and the sidecar files
        that hold masks and overviews.

    Raises:
        EdgekitError: If one of them is not a local file in a supported format.
    """
    drivers: dict[Path, str] = {}
    pending, visited = [path.absolute()], set()
    while pending:
        file = pending.pop()
        if (identity := (file.parent.resolve(), file.name)) in visited:
            continue
        visited.add(identity)
        if not (driver := detect_driver(file)):
            problem = "is not a GeoTIFF, VRT, JPEG 2000, PNG or JPEG file"
            raise EdgekitError(
                f"Cannot read {path}: {file} {problem if file.exists() else 'does not exist'}."
            )
        drivers[file] = driver
        pending += list_raster_sidecars(file)
        if driver == "VRT":
            pending += _iterate_vrt_sources(file)
    return drivers


def list_raster_sidecars(path: Path) -> list[Path]:
    """List the existing files from which GDAL reads the overviews and the mask of `path`."""
    candidates = (f"{path}{suffix}" for suffix in _RASTER_SIDECAR_SUFFIXES)
    return list(map(Path, filter(os.path.exists, candidates)))


def create_reference_error(path: Path, reference: str) -> EdgekitError:
    """Create the error for the file `path`, whose `reference` is not the path of a local file."""
    return EdgekitError(
        f"{path} refers to {reference!r}, but only local files are read. Save a local copy of the "
        "scene, as `gdal_translate -co TILED=YES SCENE copy.tif` does."
    )


def _iterate_vrt_sources(path: Path) -> Iterator[Path]:
    from defusedxml import DefusedXmlException, ElementTree

    try:
        root = ElementTree.fromstring(read_text(path, _MAX_VRT_BYTES), forbid_dtd=True)
    except (ElementTree.ParseError, DefusedXmlException) as error:
        raise CorruptFileError.from_reason(path, f"invalid XML: {error}") from None
    for element in root.iter():
        # GDAL ignores case and namespaces, and accepts an attribute in place of a child element.
        tag = element.tag.rpartition("}")[2].lower()
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        if attributes.get("subclass") == "VRTSourcedRasterBand":  # This is the default.
            del attributes["subclass"]
        if _UNSUPPORTED_VRT_KEYS & {tag, *attributes} or "sourcefilename" in attributes:
            raise EdgekitError(
                f"{path} is a warped or derived VRT, but only mosaics and band stacks are read. "
                "Convert it, as `gdal_translate -co TILED=YES SCENE copy.tif` does."
            )
        if tag == "sourcefilename":
            name = (element.text or "").lstrip()
            if _NON_FILE_PATH.match(name):
                raise create_reference_error(path, name)
            is_relative = attributes.get("relativetovrt") == "1"
            yield path.resolve().parent / name if is_relative else Path(name).absolute()
