"""A self-contained HTML report: the scores, the curve and the errors on the worst images."""

import base64
import io
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit._utils.parallel import map_in_threads
from edgekit.images import Map
from edgekit.registry import __version__
from edgekit.reports.tables import build_score_table
from edgekit.scoring.class_result import ClassResult
from edgekit.scoring.evaluation import Case
from edgekit.scoring.result import SKIP_REASONS, Result
from edgekit.scoring.scorer import SCORE_TITLES

_WORST_IMAGE_COUNT = 6
_MAX_IMAGE_SIZE = 1280
# A color-blind-safe palette, in the order of `Scorer.compute_outcome_masks`.
_OUTCOME_COLORS = {
    "true positive": (0, 158, 115),
    "false negative": (0, 90, 255),
    "false positive": (230, 70, 0),
}


class _Example(NamedTuple):
    name: str
    score: float
    prediction_uri: str
    label_uri: str
    outcomes_uri: str


def render_html_report(result: Result, cases: Sequence[Case], title: str, plot: bytes) -> str:
    """Render the report, with all images embedded as data URIs and all names escaped.

    Args:
        result: The result.
        cases: The scored cases, or an empty sequence to omit the worst images.
        title: The page's title.
        plot: The precision-recall plot, as the contents of a PNG file.
    """
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = files("edgekit.reports").joinpath("html_report.html").read_text(encoding="utf-8")
    sections = [
        {
            "protocol": protocol,
            "threshold": "that of each class"
            if result.settings.class_names
            else f"{result.find_operating_point(protocol)['threshold']:.2f}",
            "score_title": SCORE_TITLES.get(scorer.image_ranking_score, "F"),
            "examples": _render_worst_examples(result, cases, protocol),
        }
        for protocol, scorer in result.settings.scorers.items()
        if cases
    ]
    notes = {
        "Scored although the model trained on them": result.included_training_images,
        "Excluded because the model trained on them": result.excluded_training_images,
        **{
            f"Skipped images {SKIP_REASONS[key]}": names
            for key, names in result.skipped_images.items()
        },
        **result.collect_notes(),
    }
    return environment.from_string(template).render(
        title=title,
        task=result.settings.task,
        has_fixed_threshold=result.settings.threshold is not None,
        table=build_score_table(result),
        notes={note: names for note, names in notes.items() if names},
        plot_uri=_to_data_uri(plot, "png"),
        colors=_OUTCOME_COLORS,
        sections=sections,
        version=__version__,
    )


def _render_worst_examples(result: Result, cases: Sequence[Case], protocol: str) -> list[_Example]:
    scorer = result.settings.scorers[protocol]
    results = result.class_results if isinstance(result, ClassResult) else {"": result}
    class_names, class_results = list(results), list(results.values())
    scores = np.array(
        [scorer.compute_image_scores(x.rows)[scorer.image_ranking_score] for x in class_results]
    )
    cases_by_name = {case.name: case for case in cases}

    def render_example(flat_index: int) -> _Example:
        class_index, image_index = divmod(flat_index, len(result.names))
        name, class_name = result.names[image_index], class_names[class_index]
        threshold = class_results[class_index].find_operating_point(protocol)["threshold"]
        arrays = result.settings.split_classes(*cases_by_name[name].read())[class_index]
        predictions, labels, _ = result.settings.prepare(*arrays)
        outcome_masks = scorer.compute_outcome_masks(predictions[protocol], labels, threshold)
        if (ignore := arrays[2]) is not None:
            outcome_masks = outcome_masks & ~ignore
        # The square root keeps a single annotator's pixels visible.
        vote_map = (255 * np.sqrt(labels.mean(axis=0))).astype(np.uint8)
        return _Example(
            f"{name}, {class_name}" if class_name else name,
            scores[class_index, image_index],
            _encode_map(predictions[protocol]),
            _encode_map(vote_map),
            _encode_outcomes(outcome_masks),
        )

    worst_indices = np.argsort(scores, axis=None, kind="stable")
    if isinstance(result, ClassResult):  # Absent classes come last, and among ties, small ones.
        label_counts = result.rows["label_pixels"].T.ravel()
        worst_indices = np.lexsort((-label_counts, scores.ravel(), label_counts == 0))
    return list(map_in_threads(render_example, worst_indices[:_WORST_IMAGE_COUNT]))


def _encode_map(pixels: Map) -> str:
    return _encode_image(Image.fromarray(_downsample(pixels)), "webp", quality=80, method=2)


def _encode_outcomes(outcome_masks: NDArray[np.bool_]) -> str:
    palette_indices = np.select(list(outcome_masks), [1, 2, 3]).astype(np.uint8)
    image = Image.fromarray(_downsample(palette_indices))
    image.putpalette([255, 255, 255, *(value for rgb in _OUTCOME_COLORS.values() for value in rgb)])
    return _encode_image(image, "png")


def _downsample(pixels: Map) -> Map:
    """Limit the size to `_MAX_IMAGE_SIZE` by max pooling, which preserves thin lines."""
    stride = math.ceil(max(pixels.shape) / _MAX_IMAGE_SIZE)
    for axis, size in enumerate(pixels.shape):
        pixels = np.maximum.reduceat(pixels, np.arange(0, size, stride), axis=axis)
    return pixels


def _encode_image(image: Image.Image, image_format: str, **options: int) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return _to_data_uri(buffer.getvalue(), image_format)


def _to_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
