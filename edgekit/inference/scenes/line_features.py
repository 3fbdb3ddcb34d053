"""The lines and the graph of a scene, as GeoJSON features."""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise

import numpy as np

from edgekit.geometry.chains import Chains, trace_chains
from edgekit.geometry.graph_options import GraphOptions
from edgekit.geometry.line_stitching import Line, LineStitcher, Terminal
from edgekit.geometry.polylines import select_corners
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction
from edgekit.inference.scenes.prediction import WindowPredictions
from edgekit.io.scenes.coordinates import MapGrid
from edgekit.io.scenes.geojson_output import Feature, round_measurement


def iterate_line_features(
    predictions: WindowPredictions,
    postprocessor: PostProcessor,
    grid: MapGrid,
    graph_options: GraphOptions | None = None,
) -> Iterator[Feature]:
    """Yield a LineString for each polyline, or for each branch of the graph.

    Args:
        predictions: The result of `ScenePredictor.predict_with_margin`.
        postprocessor: The output options.
        grid: The scene's grid.
        graph_options: If set, the graph is extracted. Its `pixel_size` is in meters.
    """
    node_ids, class_names = count(), postprocessor.config.class_names
    stitchers = [LineStitcher(grid.size, node_ids) for _ in range(postprocessor.config.num_classes)]
    for window, prediction in predictions:
        origin = complex(window.box[1].start, window.box[0].start)
        for index, stitcher in enumerate(stitchers):
            arguments = postprocessor.select_class(index), prediction.select_class(index)
            lines = (
                _extract_branches(*arguments, graph_options)
                if graph_options
                else _extract_polylines(*arguments)
            )
            moved_lines = (line._replace(points=line.points + origin) for line in lines)
            if complete_lines := stitcher.add_window(moved_lines, window.core):
                labels = {"class": class_names[index]} if class_names else {}
                features = _create_features(
                    complete_lines, grid, postprocessor.simplify, bool(graph_options)
                )
                yield from (Feature(geometry, labels | values) for geometry, values in features)


def _extract_polylines(postprocessor: PostProcessor, prediction: Prediction) -> Iterator[Line]:
    """Yield lines whose values are confidences."""
    curves, confidence = postprocessor.locate_lines(prediction)
    chains = trace_chains(curves)
    points, values = curves.points[chains.path], confidence.ravel()[curves.pixels[chains.path]]
    for (start, stop), is_cycle in zip(
        pairwise(chains.bounds.tolist()), chains.is_cycle, strict=True
    ):
        node = Terminal(-1, "loop" if is_cycle else "endpoint")  # Polylines list no nodes.
        yield Line(points[start:stop], values[start:stop], node, node)


def _extract_branches(
    postprocessor: PostProcessor, prediction: Prediction, options: GraphOptions
) -> Iterator[Line]:
    """Yield lines whose values are widths in pixels, or NaN if the model predicts lines."""
    graph = postprocessor.extract_graph(prediction, options)
    nodes = [Terminal(index, node.kind) for index, node in enumerate(graph.nodes)]
    for branch in graph.branches:
        points = branch.points @ np.array([1, 1j])
        widths = np.full(len(points), np.nan) if branch.widths is None else branch.widths
        yield Line(
            points, widths / graph.pixel_size, nodes[branch.start_node], nodes[branch.end_node]
        )


def _create_features(
    lines: Sequence[Line], grid: MapGrid, simplify: float, is_graph: bool
) -> Iterator[Feature]:
    points = np.concatenate([line.points for line in lines])
    values = np.concatenate([line.values for line in lines]).astype(float)
    bounds = np.cumsum([0, *(len(line.points) for line in lines)])
    columns: dict[str, list] = {}
    if not is_graph:
        means = np.add.reduceat(values, bounds[:-1]) / np.diff(bounds)
        columns["confidence"] = means.round(4).tolist()
    if simplify:
        corners = np.flatnonzero(select_corners(points, bounds, float(simplify)))
        points, bounds = points[corners], np.searchsorted(corners, bounds)

    chains = Chains(np.arange(len(points)), bounds, np.zeros(len(lines), bool))
    pixel_coordinates = points.view(float).reshape(-1, 2)
    positions = grid.convert_to_meters(pixel_coordinates)
    steps = np.linalg.norm(np.diff(positions, axis=0, prepend=positions[:1]), axis=1)
    steps[bounds[:-1]] = 0
    lengths = chains.sum_values(steps)
    columns["length_m"] = list(map(round_measurement, lengths.tolist()))
    if is_graph:
        if not np.isnan(values[0]):
            pixel_areas = grid.measure_pixel_areas(
                pixel_coordinates[(bounds[:-1] + bounds[1:]) // 2]
            )
            columns |= _measure_widths(
                chains, values, chains.compute_steps(points), steps, pixel_areas
            )
        columns["start_node"], columns["start_kind"] = map(
            list, zip(*(x.start for x in lines), strict=True)
        )
        columns["end_node"], columns["end_kind"] = map(
            list, zip(*(x.end for x in lines), strict=True)
        )

    coordinates = grid.convert_to_map(pixel_coordinates).round(grid.decimals)
    for index, (start, stop) in enumerate(pairwise(bounds.tolist())):
        geometry = {"type": "LineString", "coordinates": coordinates[start:stop].tolist()}
        yield Feature(geometry, {name: column[index] for name, column in columns.items()})


def _measure_widths(
    chains: Chains,
    pixel_widths: np.ndarray,
    pixel_steps: np.ndarray,
    steps: np.ndarray,
    pixel_areas: np.ndarray,
) -> dict[str, list]:
    """Return the mean and maximum width of each chain, in meters.

    Pixels need not be square on the ground. The area of a stroke around a point is known there,
    and its width is that area divided by its length.
    """
    weights, pixel_weights = (x + np.roll(x, -1) for x in (steps, pixel_steps))
    areas = chains.broadcast_values(pixel_areas)
    has_length = weights > 0
    scales = np.divide(areas * pixel_weights, weights, out=np.sqrt(areas), where=has_length)
    widths, weights = pixel_widths * scales, np.where(has_length, weights, 1e-12)
    columns = {
        "mean_width_m": chains.sum_values(widths * weights) / chains.sum_values(weights),
        "max_width_m": np.maximum.reduceat(widths, chains.bounds[:-1]),
    }
    return {name: list(map(round_measurement, x.tolist())) for name, x in columns.items()}
