"""The file formats of predictions. Each file embeds a signature and a checksum of its contents."""

import csv
import io
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from edgekit.errors import EdgekitError, suggest_name
from edgekit.geometry.graph import BRANCH_COLUMNS, Graph
from edgekit.geometry.graph_options import GraphOptions
from edgekit.images import RGB, Map
from edgekit.images.overlay import Color, Overlay
from edgekit.io.class_directories import ValuesByClass, build_class_records
from edgekit.io.csv_cells import escape_formula
from edgekit.io.pillow import open_image
from edgekit.io.trailers import has_trailer

if TYPE_CHECKING:
    from edgekit.geometry.polygons import Polygon
    from edgekit.geometry.polylines import Polyline

Format = Literal["png", "svg", "json", "csv", "tif", "geojson"]

_SIGNATURE = "edgekit predict"
_CHECKSUM_PLACEHOLDER = "crc32:00000000"
_CHECKSUM_PATTERN = re.compile(rb"crc32:[0-9a-f]{8}")
# A comment line would break CSV readers, so the header is the signature of a table.
_CSV_HEADER = ",".join(["image", *BRANCH_COLUMNS, "checksum"]).encode() + b"\r\n"


@dataclass(frozen=True)
class Style:
    """How a prediction is written.

    Attributes:
        format: "png" for a map, "svg" or "json" for polylines, or "csv" for a graph's branches. A
            georeferenced scene keeps its position as "tif" for a map, or "geojson" for vectors.
        overlay: Draw the result on the image.
        invert: Draw the map dark on white.
        graph: If set, a graph is written instead: as a table, as JSON, or drawn on the image.
        regions: Closed regions are written instead: as a label image, as polygons, or as borders.
        color: The overlay's color, or one for each class.
        width: The width of the overlay's lines, in pixels.
    """

    format: Format = "png"
    overlay: bool = False
    invert: bool = False
    graph: GraphOptions | None = None
    regions: bool = False
    color: Color | Sequence[Color] | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        if self.format not in get_args(Format):
            hint = suggest_name(self.format, get_args(Format))
            raise EdgekitError(f"Unknown format {self.format!r}. {hint}")
        if self.overlay and self.invert:
            raise EdgekitError("Choose one of --overlay and --invert.")
        if self.format != "png" and (self.overlay or self.invert):
            raise EdgekitError(f"--overlay and --invert are for png, not for {self.format}.")
        if self.regions and (self.graph or self.format == "csv" or self.invert):
            raise EdgekitError(
                "Regions are written as png, tif, svg, json or geojson, without --graph and "
                "--invert."
            )
        if self.format == "csv" and not self.graph:
            raise EdgekitError("The format csv holds a graph, so `graph` must be set.")
        if self.graph and (self.format in ("svg", "tif") or self.invert):
            raise EdgekitError("A graph is written as csv, json, geojson or png, without --invert.")
        if self.overlay_style != Overlay() and (self.graph or not self.overlay):
            raise EdgekitError("--color and --width need --overlay, and do not apply to a graph.")

    @property
    def is_geospatial(self) -> bool:
        """Whether `edgekit.inference.scenes` writes the format."""
        return self.format in ("tif", "geojson")

    @property
    def overlay_style(self) -> Overlay:
        """The appearance of the overlay."""
        return Overlay(self.color, self.width)

    def encode_image(self, pixels: Map | RGB) -> bytes:
        """Encode a uint8 map (H, W) or an overlay (H, W, 3) as PNG."""
        return _encode_png(Image.fromarray(np.invert(pixels) if self.invert else pixels))

    def encode_polylines(self, polylines: Sequence["Polyline"], height: int, width: int) -> bytes:
        """Encode the polylines of an image of this size as SVG or JSON."""
        format_text = _format_svg if self.format == "svg" else _format_json
        return _encode_text(format_text(polylines, height, width))

    def encode_graph(self, graph: Graph, image_name: str, pixels: RGB) -> bytes:
        """Encode the graph of the image `pixels` (H, W, 3) as CSV, as JSON, or as a PNG overlay."""
        if self.format == "png":
            return _encode_png(Image.fromarray(graph.draw_overlay(pixels)))
        if self.format == "json":
            return _encode_text(_format_json_document(**graph.to_dict()))
        rows = [[escape_formula(image_name), *record.values()] for record in graph.to_records()]
        return _encode_csv(rows, _compute_checksum(_encode_csv(rows, _CHECKSUM_PLACEHOLDER)))

    def encode_regions(self, regions: NDArray[np.int32], pixels: RGB, simplify: float) -> bytes:
        """Encode `regions` (H, W) as a 16-bit PNG, as polygons, or drawn on `pixels` (H, W, C)."""
        if self.overlay:
            is_border = np.diff(regions, axis=0, append=regions[-1:]) != 0
            is_border |= np.diff(regions, axis=1, append=regions[:, -1:]) != 0
            return self.encode_image(self.overlay_style.draw(pixels, is_border * np.uint8(255)))
        if self.format == "png":
            if regions.max() > np.iinfo(np.uint16).max:
                raise EdgekitError(
                    f"An image has {regions.max():,} regions, but a PNG holds at most 65,535 ids. "
                    "Use --format json, or a higher --level."
                )
            return _encode_png(Image.fromarray(regions.astype(np.uint16)))
        from edgekit.geometry.polygons import trace_polygons

        format_text = _format_polygon_svg if self.format == "svg" else _format_polygon_json
        return _encode_text(format_text(trace_polygons(regions, simplify), *regions.shape))


def encode_class_list(values_by_class: ValuesByClass) -> bytes:
    """Encode the file that names the class of each directory."""
    return _encode_text(_format_json_document(classes=build_class_records(values_by_class)))


def is_prediction(path: Path) -> bool:
    """Return whether the file has the signature of a prediction."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False
    return _SIGNATURE.encode() in start[:128] or start.startswith(_CSV_HEADER) or has_trailer(path)


def is_unmodified_prediction(path: Path) -> bool:
    """Return whether the file matches its checksum. An editor may preserve the signature."""
    if has_trailer(path):
        return has_trailer(path, verify=True)
    if not is_prediction(path):
        return False
    contents = path.read_bytes()
    if contents.startswith(_CSV_HEADER):
        return contents == _CSV_HEADER or _has_valid_csv_checksum(contents)
    if not (match := _CHECKSUM_PATTERN.search(contents, endpos=256)):
        return False
    stored_checksum = match[0].decode()
    if not contents.startswith(b"\x89PNG"):
        original = contents.replace(match[0], _CHECKSUM_PLACEHOLDER.encode(), 1)
        return stored_checksum == _compute_checksum(original)
    try:
        with open_image(io.BytesIO(contents), path) as image:
            return stored_checksum == _compute_checksum(image.tobytes())
    except (OSError, SyntaxError, ValueError):
        return False


def _has_valid_csv_checksum(contents: bytes) -> bool:
    """Every row ends with the checksum of the whole file."""
    row_end = contents[contents.rfind(b",") :]
    original = contents.replace(row_end, f",{_CHECKSUM_PLACEHOLDER}\r\n".encode())
    return row_end == f",{_compute_checksum(original)}\r\n".encode()


def _encode_csv(rows: Sequence[Sequence[object]], checksum: str) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([*row, checksum] for row in rows)
    return _CSV_HEADER + buffer.getvalue().encode(errors="backslashreplace")


def _encode_png(image: Image.Image) -> bytes:
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", _SIGNATURE)
    metadata.add_text("Checksum", _compute_checksum(image.tobytes()))
    buffer = io.BytesIO()
    image.save(buffer, format="PNG", compress_level=1, pnginfo=metadata)
    return buffer.getvalue()


def _encode_text(text: str) -> bytes:
    contents = text.encode()
    return contents.replace(_CHECKSUM_PLACEHOLDER.encode(), _compute_checksum(contents).encode(), 1)


def _compute_checksum(contents: bytes) -> str:
    return f"crc32:{zlib.crc32(contents):08x}"


def _round_points(polyline: "Polyline") -> list[list[float]]:
    return polyline.points.round(2).tolist()


def _format_svg(polylines: Sequence["Polyline"], height: int, width: int) -> str:
    def format_element(polyline: "Polyline") -> str:
        points = " ".join(f"{x},{y}" for x, y in _round_points(polyline))
        return f'<polyline stroke-opacity="{polyline.confidence:.3f}" points="{points}"/>\n'

    return _format_svg_document("".join(map(format_element, polylines)), height, width)


def _format_polygon_svg(polygons: Sequence["Polygon"], height: int, width: int) -> str:
    def format_element(polygon: "Polygon") -> str:
        path = "".join(
            f"M{' '.join(f'{x},{y}' for x, y in ring[:-1].tolist())}Z"
            for ring in (polygon.exterior, *polygon.holes)
        )
        return f'<path id="region-{polygon.id}" d="{path}"/>\n'

    return _format_svg_document("".join(map(format_element, polygons)), height, width)


def _format_svg_document(elements: str, height: int, width: int) -> str:
    # The translation moves integer coordinates to the pixel centers.
    return (
        f"<!-- {_SIGNATURE} {_CHECKSUM_PLACEHOLDER} -->\n"
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">\n'
        '<g transform="translate(0.5 0.5)" fill="none" stroke="black" stroke-linecap="round" '
        f'stroke-linejoin="round">\n{elements}</g>\n</svg>\n'
    )


def _format_json(polylines: Sequence["Polyline"], height: int, width: int) -> str:
    records = [
        {"confidence": round(polyline.confidence, 4), "points": _round_points(polyline)}
        for polyline in polylines
    ]
    return _format_json_document(width=width, height=height, polylines=records)


def _format_polygon_json(polygons: Sequence["Polygon"], height: int, width: int) -> str:
    records = [
        {
            "id": polygon.id,
            "area": polygon.area,
            "exterior": polygon.exterior.tolist(),
            "holes": [hole.tolist() for hole in polygon.holes],
        }
        for polygon in polygons
    ]
    return _format_json_document(width=width, height=height, regions=records)


def _format_json_document(**fields: object) -> str:
    document = {"software": _SIGNATURE, "checksum": _CHECKSUM_PLACEHOLDER} | fields
    return json.dumps(document, separators=(",", ":")) + "\n"
