"""Format detection for JSON and XML annotation files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from edgekit._utils.paths import parse_user_path
from edgekit.errors import EdgekitError
from edgekit.io.files import read_text
from edgekit.io.image_files import CorruptFileError
from edgekit.io.shapes import MAX_ANNOTATION_BYTES, AnnotatedImage, ClassSelection, ShapeMap

SUPPORTED_FORMATS = (
    "images, .mat, .npy, LabelMe JSON, COCO JSON, YOLO polygons (.txt), CVAT XML for images and "
    "GeoJSON (.geojson)"
)


class UnsupportedLabelFormatError(EdgekitError):
    """A well-formed file is in none of the supported label formats."""


def create_unsupported_format_error(
    path: Path, format_name: str | None = None
) -> UnsupportedLabelFormatError:
    """Create the error for `path`, naming its format if that is known."""
    cause = f"is {format_name}, a label format that is not read" if format_name else None
    return UnsupportedLabelFormatError(
        f"{path} {cause or 'is not in a label format that is read'}. The supported formats are "
        f"{SUPPORTED_FORMATS}. Export the labels in one of them."
    )


def list_entries(path: Path) -> list[Path | AnnotatedImage]:
    """List the images that a JSON or XML file annotates.

    Returns:
        An entry per image for COCO and CVAT, or `[path]` for LabelMe.

    Raises:
        UnsupportedLabelFormatError: The file is in another format.
        EdgekitError: The file is unreadable, corrupt or too large.
    """
    document = _parse_file(path)
    return [path] if _is_labelme(document) else [*_parse_entries(document, path)]


def rasterize_file(path: Path, selection: ClassSelection) -> ShapeMap:
    """Draw the objects of a JSON or XML file that annotates a single image.

    Raises:
        EdgekitError: As for `list_entries`, or the file annotates several images.
    """
    document = _parse_file(path)
    if _is_labelme(document):
        from edgekit.io.labelme import rasterize_labelme

        return rasterize_labelme(document, path)
    entries = _parse_entries(document, path)
    if len(entries) != 1:
        raise EdgekitError(f"{path} annotates {len(entries)} images, but one is expected here.")
    return entries[0].rasterize(selection)


def read_source_image_path(path: Path) -> Path | None:
    """Return the image that a LabelMe file refers to, or None for any other file."""
    with suppress(EdgekitError, LookupError, TypeError):
        return path.parent / parse_user_path(parse_json(path)["imagePath"])
    return None


def _parse_file(path: Path) -> Any:
    return _parse_xml(path) if path.suffix.lower() == ".xml" else parse_json(path)


def parse_json(path: Path) -> Any:
    """Parse a JSON annotation file, or raise an `EdgekitError` that names the cause."""
    text = read_text(path, MAX_ANNOTATION_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        is_extra_data = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        if is_extra_data and text[error.pos] in "{[":  # type: ignore[union-attr]
            raise create_unsupported_format_error(path, "JSON Lines") from None
        raise CorruptFileError.from_reason(path, f"invalid JSON: {error}") from None


def _parse_xml(path: Path) -> Element:
    from defusedxml import DefusedXmlException, ElementTree

    try:
        if path.stat().st_size <= MAX_ANNOTATION_BYTES:
            return ElementTree.fromstring(path.read_bytes())
    except DefusedXmlException:
        raise EdgekitError(
            f"{path} declares XML entities, which are not expanded, since they can read other "
            "files or exhaust memory. Remove its DOCTYPE."
        ) from None
    except (ParseError, LookupError, ValueError) as error:  # The last two are for bad encodings.
        raise CorruptFileError.from_reason(path, f"invalid XML: {error}") from None
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None
    raise EdgekitError(f"{path} exceeds the limit of {MAX_ANNOTATION_BYTES:,} bytes for XML.")


def _is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def _parse_entries(document: Any, path: Path) -> list[AnnotatedImage]:
    if isinstance(document, Element) and document.tag == "annotations":
        from edgekit.io.cvat import parse_cvat

        return [*parse_cvat(document, path)]
    if isinstance(document, dict) and document.keys() >= {"images", "annotations"}:
        from edgekit.io.coco import parse_coco

        return [*parse_coco(document, path)]
    raise create_unsupported_format_error(path, _detect_unsupported_format(document))


def _detect_unsupported_format(document: Any) -> str | None:
    if isinstance(document, Element):
        return "PASCAL VOC XML" if document.tag == "annotation" else None
    if not isinstance(document, dict):
        return None
    first_value = next(iter(document.values()), None)
    if "_via_settings" in document or (isinstance(first_value, dict) and "regions" in first_value):
        return "VGG Image Annotator (VIA) JSON"
    is_geojson = document.get("type") == "FeatureCollection"
    return "GeoJSON without the suffix .geojson" if is_geojson else None
