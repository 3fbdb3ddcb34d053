"""Reading of stored results for comparison: edgekit's score files and the toolbox's text files."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.config.tasks import get_task
from edgekit.errors import EdgekitError
from edgekit.io.files import read_text
from edgekit.labels import Encoding
from edgekit.reports import toolbox
from edgekit.scoring import curves
from edgekit.scoring.class_result import create_result
from edgekit.scoring.migrations import FORMAT_VERSION, migrate_scores
from edgekit.scoring.result import SCORES_FILE, SKIP_REASONS, Result, get_counts_path
from edgekit.scoring.scorer import SCORE_TITLES, FloatArray
from edgekit.scoring.settings import ScoreSettings

_MAX_JSON_BYTES = 64 << 20
_MAX_COUNTS_BYTES = 4 << 30
_MODEL_SUFFIXES = frozenset({".ckpt", ".onnx", ".pt", ".pt2", ".pth", ".safetensors"})
_MALFORMED_JSON_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    OverflowError,
)


@dataclass(frozen=True)
class ProtocolSummary:
    """The scores of a result under one protocol.

    Attributes:
        scores: The scores by name.
        best_point: The recall and precision at the fixed threshold, or at the maximum F-measure.
        curve: Recall and precision by threshold. Both are empty if no curve is stored.
        class_scores: The primary metric of each class, which is NaN for one without labels.
    """

    scores: dict[str, float]
    best_point: tuple[float, float]
    curve: tuple[FloatArray, FloatArray] = (np.empty(0), np.empty(0))
    class_scores: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredResult:
    """A result as its files record it. An attribute that they do not record is None or empty.

    Attributes:
        summaries: The scores under each protocol.
        settings: The task, protocols, tolerance and thresholds.
        image_count: The number of scored images.
        image_set: A digest of the image names.
        result: The per-image counts.
        excluded_training_images: As in `Result`.
        included_training_images: As in `Result`.
    """

    summaries: dict[str, ProtocolSummary]
    settings: ScoreSettings | None = None
    image_count: int | None = None
    image_set: str | None = None
    result: Result | None = None
    excluded_training_images: tuple[str, ...] = ()
    included_training_images: tuple[str, ...] = ()


def read_stored_result(path: Path, toolbox_protocols: tuple[str, ...]) -> StoredResult:
    """Read one result.

    Args:
        path: A result or run directory, a scores file, or a toolbox summary file.
        toolbox_protocols: The protocols to assume for toolbox files, which record none.

    Raises:
        EdgekitError: `path` holds no result, or its files are corrupt or inconsistent.
    """
    if not path.exists():
        raise EdgekitError(f"{path} does not exist. Pass a directory that `eval --out` wrote.")
    if path.is_file():
        if path.name.endswith(toolbox.SUMMARY_SUFFIX):
            prefix = path.name.removesuffix(toolbox.SUMMARY_SUFFIX)
            return _read_toolbox_result(path.parent, prefix, toolbox_protocols)
        if path.suffix.lower() in _MODEL_SUFFIXES:
            raise EdgekitError(
                f"{path} is a model, but `compare` reads stored scores. Score it with "
                f"`edgekit test {path} --out DIRECTORY`, and pass that directory."
            )
        return _read_scores_file(path)
    if (path / SCORES_FILE).exists():
        return _read_scores_file(path / SCORES_FILE)
    if (path / "last.ckpt").exists():
        raise EdgekitError(
            f"The run in {path} has not finished, so it has no {SCORES_FILE}. Continue it with "
            "--resume, or score its checkpoint with `edgekit test --out`."
        )
    return _read_toolbox_result(path, toolbox.DEFAULT_PREFIX, toolbox_protocols)


def summarize_result(result: Result) -> StoredResult:
    """Return `result` as `read_stored_result` would read it after it is saved."""
    return _parse_scores(result.as_json(), result)


def _read_toolbox_result(directory: Path, prefix: str, protocols: tuple[str, ...]) -> StoredResult:
    summary_path, curve_path, images_path = (
        directory / name for name in toolbox.get_file_names(prefix)
    )
    if not summary_path.exists():
        raise EdgekitError(
            f"{directory} holds neither {SCORES_FILE} nor {summary_path.name}. "
            "Score the predictions with `edgekit eval --out`, and pass that directory."
        )
    summary = ProtocolSummary(*toolbox.read_summary(summary_path))
    if curve_path.exists():
        curve = toolbox.read_curve(curve_path)
        curve_scores = {
            "iap": curves.compute_interpolated_ap(*curve),
            "r50": curves.compute_r50(*curve),
        }
        summary = ProtocolSummary(summary.scores | curve_scores, summary.best_point, curve)
    image_count = toolbox.count_images(images_path) if images_path.exists() else None
    return StoredResult(dict.fromkeys(protocols, summary), image_count=image_count)


def _read_scores_file(path: Path) -> StoredResult:
    try:
        data = json.loads(read_text(path, _MAX_JSON_BYTES))
        version = int(data["format"])
        is_supported = 1 <= version <= FORMAT_VERSION
        if is_supported:
            stored, metadata = _parse_scores(data), _parse_metadata(data)
    except _MALFORMED_JSON_ERRORS as error:
        if path.suffix.lower() != ".json":
            raise EdgekitError(
                f"{path} is not a scores file. Pass a result or run directory, its {SCORES_FILE}, "
                f"or a toolbox NAME{toolbox.SUMMARY_SUFFIX} file."
            ) from None
        raise EdgekitError(
            f"{path} is corrupt, or is not an edgekit scores file ({type(error).__name__}: "
            f"{error}). Score the predictions again with `edgekit eval --out`."
        ) from None
    if not is_supported:
        raise EdgekitError(
            f"{path} has format {version}, but this edgekit reads formats 1 to {FORMAT_VERSION}. "
            "Upgrade edgekit, or score the predictions again."
        )
    counts_path = get_counts_path(path)
    return _load_counts(stored, counts_path, version, metadata) if counts_path.exists() else stored


def _parse_scores(data: dict[str, Any], result: Result | None = None) -> StoredResult:
    threshold = data["threshold"] if get_task(data["task"]).has_fixed_threshold else None
    classes = data.get("classes", {})
    settings = ScoreSettings.create(
        data["task"],
        data["protocols"],
        data.get("tolerance"),
        data.get("thresholds"),
        data.get("class_thresholds", threshold),
        list(classes),
    )
    summaries = {}
    for protocol in settings.protocols:
        # AC, and all scores of a task with one protocol, are stored at the top level.
        values = (data if protocol == settings.final_protocol else {}) | data.get(protocol, {})
        scores = {
            name: math.nan if values[name] is None else float(values[name])
            for name in (*SCORE_TITLES, settings.primary_metric)
            if name in values or name == settings.primary_metric
        }
        class_scores = {
            name: float(entry.get(protocol, entry)[settings.primary_metric]) if entry else math.nan
            for name, entry in classes.items()
        }
        best_point = float(values["recall"]), float(values["precision"])
        summary = ProtocolSummary(scores, best_point, class_scores=class_scores)
        summaries[protocol] = replace(summary, curve=result.curve(protocol)) if result else summary
    return StoredResult(
        summaries,
        settings,
        int(data["images"]),
        str(data["image_set"]),
        result,
        tuple(data.get("excluded_training_images", ())),
        tuple(data.get("included_training_images", ())),
    )


def _parse_metadata(data: dict[str, Any]) -> dict[str, Any]:
    """Return the optional arguments of `Result` that a scores file records."""
    skipped_images = data.get("skipped_images", {})
    return {
        "split": data.get("split"),
        "encoding": Encoding.from_dict(data["encoding"]) if data.get("encoding") else None,
        "sensor_range": tuple(data.get("sensor_range", ())) or None,
        "excluded_training_images": tuple(data.get("excluded_training_images", ())),
        "included_training_images": tuple(data.get("included_training_images", ())),
        "skipped_images": {
            reason: tuple(skipped_images[reason])
            for reason in SKIP_REASONS
            if reason in skipped_images
        },
    }


def _load_counts(
    stored: StoredResult, path: Path, version: int, metadata: dict[str, Any]
) -> StoredResult:
    """Attach the per-image counts in `path`, after verifying that they give the stored scores."""
    assert stored.settings is not None
    hint = "Score the predictions again, or delete it to compare without curves and intervals."
    try:
        with np.load(path, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > _MAX_COUNTS_BYTES:
                raise ValueError(f"it decompresses to more than {_MAX_COUNTS_BYTES:,} bytes")
            names, rows = archive["names"], archive["rows"]
    except Exception as error:  # A corrupt archive raises many exception types.
        raise EdgekitError(f"Cannot read {path}: {error}. {hint}") from None
    rows = migrate_scores(rows, version, stored.settings.dtype)
    class_count = len(stored.settings.class_names)
    has_shape = rows.shape == (stored.image_count, class_count)[: 2 if class_count else 1]
    if rows.dtype == stored.settings.dtype and has_shape and names.shape == rows.shape[:1]:
        result = create_result(stored.settings, tuple(names.tolist()), rows, **metadata)
        recomputed = summarize_result(result)
        if recomputed.image_set == stored.image_set and all(
            np.allclose(recomputed.summaries[protocol].best_point, summary.best_point)
            for protocol, summary in stored.summaries.items()
        ):
            return recomputed
    raise EdgekitError(f"{path} does not hold the counts of the scores file beside it. {hint}")
