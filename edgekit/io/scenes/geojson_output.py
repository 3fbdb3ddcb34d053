"""Writing GeoJSON features as a stream."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rasterio.crs import CRS


class Feature(NamedTuple):
    """A GeoJSON geometry in map coordinates, and its properties."""

    geometry: dict[str, Any]
    properties: dict[str, Any]


def write_features(path: Path, features: Iterable[Feature], crs: CRS) -> None:
    """Write a FeatureCollection with one feature on each line, up to its trailer.

    Args:
        path: The temporary path from `write_with_trailer`, which closes the JSON object.
        features: The features.
        crs: Their reference system. It is written as the `crs` member that GDAL reads.
    """
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    crs_member = encode({"type": "name", "properties": {"name": _format_crs(crs)}})
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write(f'{{"type":"FeatureCollection","crs":{crs_member},"features":[')
        separator = "\n"
        for geometry, properties in features:
            feature = {"type": "Feature", "properties": properties, "geometry": geometry}
            file.write(separator + encode(feature))
            separator = ",\n"
        file.write("\n],")


def round_measurement(value: float) -> float:
    """Round a length or an area to seven significant digits."""
    return float(f"{value:.7g}")


def _format_crs(crs: CRS) -> str:
    code = crs.to_epsg(confidence_threshold=90)
    if code == 4326:  # This name states that longitude precedes latitude.
        return "urn:ogc:def:crs:OGC:1.3:CRS84"
    return f"urn:ogc:def:crs:EPSG::{code}" if code else crs.to_wkt()
