"""Scoring of a directory of label images or boundary maps against labeled regions."""

import csv
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit._utils.paths import expand_path
from edgekit.config.regions import check_region_level
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.geometry.regions import build_region_hierarchy
from edgekit.images import ImageFile, Map
from edgekit.io.csv_cells import escape_formula
from edgekit.labels import Encoding
from edgekit.labels.files import read_layers
from edgekit.labels.partitions import PartitionReader, is_fragmented
from edgekit.scoring.file_pairing import find_masks, pair_files
from edgekit.scoring.predictions import prefix_errors, read_prediction
from edgekit.scoring.regions import (
    CANDIDATE_LEVELS,
    REGION_SCORE_TITLES,
    compute_region_scores,
    find_best_level,
    measure_hierarchy,
    measure_partition,
)
from edgekit.scoring.result import SKIP_REASONS
from edgekit.scoring.scorer import FloatArray
from edgekit.scoring.validation import is_inverted

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RegionResult:
    """The region scores of a set of images.

    Attributes:
        names: The names of the scored images.
        rows: Their terms, (images, TERM_COUNT).
        level: The level at which boundary maps were cut, or None for label images.
    """

    names: Sequence[str]
    rows: FloatArray
    level: float | None = None

    @classmethod
    def select_level(
        cls, names: Sequence[str], rows: FloatArray, levels: Sequence[float | None]
    ) -> "RegionResult":
        """Return the result at the best of `levels`, from `rows` (images, levels, TERM_COUNT).

        Raises:
            EdgekitError: No image has a scored pixel.
        """
        index, is_scored = find_best_level(rows), rows[:, 0].any(axis=1)
        if ignored_names := [name for name, flag in zip(names, is_scored, strict=True) if not flag]:
            reason = SKIP_REASONS["all_pixels_ignored"]
            log.warning("Skipped images %s:%s", reason, format_bullet_list(ignored_names, 5))
        names = [name for name, flag in zip(names, is_scored, strict=True) if flag]
        return cls(names, rows[is_scored, index], levels[index])

    def to_dict(self) -> dict[str, Any]:
        """Return the number of images, the level and the scores."""
        return {"images": len(self.names), "level": self.level} | compute_region_scores(self.rows)

    def to_csv(self) -> str:
        """Return a table with the scores of each image."""
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(["image", *REGION_SCORE_TITLES])
        for name, row in zip(self.names, self.rows, strict=True):
            writer.writerow([escape_formula(name), *compute_region_scores(row[None]).values()])
        return buffer.getvalue()


def evaluate_regions(
    predictions: Path | str,
    labels: Path | str,
    level: float | Literal["best"] | None = None,
    *,
    subset: bool = False,
    invert: bool | None = None,
    encoding: Encoding | None = None,
    mask: Path | str | None = None,
    workers: int | None = None,
) -> RegionResult:
    """Score predicted regions. The arguments that are not listed are those of `pair_folders`.

    Args:
        predictions: Label images, or with a `level` boundary maps.
        labels: Region ids, or the boundaries between regions.
        level: The level at which the maps are segmented. "best" selects the one level with the
            highest covering over all images.
        workers: The number of threads. Defaults to one for each core.

    Returns:
        The result, which does not depend on `workers`.

    Raises:
        EdgekitError: An option is invalid, the files cannot be paired, or some cannot be scored.
    """
    if level is None and invert is not None:
        raise EdgekitError("--invert is for boundary maps. Omit it, or add --level.")
    if level is not None and level != "best":
        check_region_level(level)
    levels = CANDIDATE_LEVELS if level == "best" else () if level is None else (level,)
    pairing = pair_files(expand_path(predictions), expand_path(labels), subset)
    masks = find_masks(expand_path(mask), pairing.pairs) if mask else {}
    reader = PartitionReader.create(pairing.label_files, encoding or Encoding())
    log.info("The labels are read as: %s.", reader.describe())

    def measure_image(name: str) -> FloatArray | EdgekitError:
        file, label_files = pairing.pairs[name]
        try:
            label_ids = reader.read(label_files, masks.get(name))
            if not levels:
                regions = _read_label_image(file)
                with prefix_errors(file):
                    return measure_partition(regions, label_ids)[None]
            boundaries = _read_boundary_map(file, label_ids, invert)
            with prefix_errors(file):
                return measure_hierarchy(
                    build_region_hierarchy(boundaries), label_ids, None, levels
                )
        except EdgekitError as error:
            return error

    names = list(pairing.pairs)
    outcomes = list(
        track_progress(map_in_threads(measure_image, names, workers), len(names), "Scoring")
    )
    if errors := [outcome for outcome in outcomes if isinstance(outcome, EdgekitError)]:
        raise EdgekitError(
            f"No scores were computed, because {len(errors)} of {len(names)} images have errors:"
            f"{format_bullet_list(errors)}"
        )
    for reason, skipped_names in pairing.skipped_images.items():
        if skipped_names:
            bullet_list = format_bullet_list(skipped_names, 5)
            log.warning("Skipped images %s:%s", SKIP_REASONS[reason], bullet_list)
    return RegionResult.select_level(names, np.array(outcomes), levels or [None])


def _read_label_image(file: ImageFile) -> NDArray[np.integer]:
    layers = read_layers(file, ("regions", "labels"), Encoding())
    if len(layers) > 1:
        raise EdgekitError(f"{file} holds {len(layers)} maps. Save one label image (H, W).")
    ids = layers[0].values
    is_binary_map = ids.dtype == np.uint8 and np.unique(ids).tolist() == [0, 255]
    if is_binary_map or is_fragmented(ids):
        raise EdgekitError(
            f"{file} looks like a boundary map, not a label image with one id for each region. Add "
            "--level to segment the maps, or write them with `edgekit predict --regions`."
        )
    return ids


def _read_boundary_map(file: ImageFile, label_ids: NDArray, invert: bool | None) -> Map:
    boundaries = read_prediction(file)
    if invert is None and boundaries.shape == label_ids.shape[1:]:
        lines = np.diff(label_ids, append=label_ids[..., -1:]) != 0
        if is_inverted(boundaries, lines):
            raise EdgekitError(f"{file} is dark on white. Pass --invert or --no-invert.")
    return 255 - boundaries if invert else boundaries
