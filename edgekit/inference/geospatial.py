"""`edgekit.predict_scene`, the Python counterpart of `edgekit predict --format tif` or geojson."""

import os
from pathlib import Path

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.geometry.graph_options import GraphOptions
from edgekit.inference.formats import Format, Style, is_unmodified_prediction
from edgekit.inference.planning import Job
from edgekit.inference.predictor import Predictor
from edgekit.inference.writing import create_output_postprocessor
from edgekit.io.ownership import check_replaceable

_FORMATS: dict[str, Format] = {".tif": "tif", ".tiff": "tif", ".geojson": "geojson"}


@explain_missing_packages()
def predict_scene(
    model: Predictor,
    scene: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    raw: bool = False,
    nms: bool = False,
    threshold: float | None = None,
    lines: bool = False,
    simplify: float = 0,
    graph: bool = False,
    max_gap: float = 0,
    min_branch_length: float = 0,
    regions: bool = False,
    level: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Predict a georeferenced raster of any size by windows, and write a GeoTIFF or GeoJSON.

    Args:
        model: The result of `edgekit.load`.
        scene: The raster's path.
        output: A path that ends in .tif for a map, or in .geojson for polylines.
        raw: Use the detector's map, without the head.
        nms: Thin a thick map by non-maximum suppression.
        threshold: The probability that makes a map binary, or the minimum one of a line.
        lines: Write the connected lines to the GeoTIFF, instead of the map.
        simplify: The tolerance in pixels with which polylines or polygons are simplified.
        graph: Write the branches of the graph to the GeoJSON.
        max_gap: The maximum length of a graph's closed gaps, in meters.
        min_branch_length: The minimum length of a branch with an endpoint, in meters.
        regions: Write closed regions, as ids or as polygons.
        level: From 0 to 1. A higher level gives fewer regions. Defaults to the model's.
        overwrite: Also replace a file that is not an unmodified prediction.

    Returns:
        The path of the output.

    Raises:
        EdgekitError: If an option is invalid, the scene is unreadable or does not fit the model,
            or a file would be lost.
    """
    from edgekit.inference.scenes.writing import write_scene

    path, output_path = expand_path(scene), expand_path(output)
    if output_path.suffix.lower() not in _FORMATS:
        raise EdgekitError(f"`output` must end in .tif or .geojson, got {output_path}.")
    if (max_gap or min_branch_length) and not graph:
        raise EdgekitError("`max_gap` and `min_branch_length` are for graphs. Set graph=True.")
    graph_options = GraphOptions.parse(1, max_gap, min_branch_length) if graph else None
    style = Style(_FORMATS[output_path.suffix.lower()], graph=graph_options, regions=regions)
    postprocessor = create_output_postprocessor(
        model, style, raw, nms, threshold, lines, simplify, level
    )
    if output_path.exists() and path.exists() and output_path.samefile(path):
        raise EdgekitError(f"`output` is the scene {path}, which would be lost. Choose another.")
    check_replaceable([output_path], overwrite, has_valid_signature=is_unmodified_prediction)
    write_scene(model, Job(path, output_path), style, postprocessor, lines)
    return output_path
