"""The scores of a set of images, with the settings and the image selection that produced them."""

import hashlib
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.config.tolerance import compute_radius
from edgekit.errors import EdgekitError
from edgekit.images import SensorRange
from edgekit.io.files import write_atomically
from edgekit.labels import Encoding
from edgekit.registry import __version__
from edgekit.scoring.migrations import FORMAT_VERSION
from edgekit.scoring.scorer import FloatArray, Rows
from edgekit.scoring.settings import ScoreSettings

SCORES_FILE = "scores.json"
PLOT_STEM = "pr_curve"
EMPTY_LABELS_NOTE = "Labels are empty"

SKIP_REASONS = {
    "missing_prediction": "without a prediction",
    "missing_label": "without a label",
    "all_pixels_ignored": "with all pixels ignored",
}
"""The keys of `Result.skipped_images`, each with the phrase that describes such an image."""


def to_json_number(value: float) -> float | None:
    """Return None for NaN, which JSON cannot represent, and any other value unchanged."""
    return None if math.isnan(value) else value


def get_counts_path(scores_path: Path) -> Path:
    """Return the path of the per-image counts that accompany a scores file."""
    return scores_path.with_suffix(".npz")


@dataclass(frozen=True, eq=False)
class Result:
    """Per-image statistics, from which every score and curve is computed.

    Attributes:
        settings: The task, protocols, tolerance and thresholds.
        names: The names of the scored images.
        rows: One row of `settings.dtype` for each name.
        split: The data set split that the images belong to, if known.
        encoding: How the label files were decoded, if known.
        sensor_range: The range from which images of more than 8 bits were scaled.
        excluded_training_images: Images that were not scored because the model trained on them.
        included_training_images: Images that were scored although the model trained on them.
        skipped_images: Other images that were not scored, by a key of `SKIP_REASONS`.
    """

    settings: ScoreSettings
    names: tuple[str, ...]
    rows: Rows
    split: str | None = None
    encoding: Encoding | None = None
    sensor_range: SensorRange | None = None
    excluded_training_images: tuple[str, ...] = ()
    included_training_images: tuple[str, ...] = ()
    skipped_images: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_clean(self) -> bool:
        """False if the model is known to have trained on any scored image."""
        return not self.included_training_images

    @cached_property
    def totals(self) -> dict[str, FloatArray]:
        """Each protocol's terms, summed over the images."""
        return {
            protocol: scorer.compute_terms(self.rows).sum(axis=0)
            for protocol, scorer in self.settings.scorers.items()
        }

    def scores(self, protocol: str) -> dict[str, float]:
        """Return the scores under one of `settings.protocols`. An undefined score is NaN."""
        return self._compute_scores(protocol, self.totals[protocol], np.ones(len(self.rows)))

    def compute_weighted_scores(
        self, protocol: str, weight_batches: Iterable[NDArray]
    ) -> Iterator[dict[str, float]]:
        """Yield the scores of resamples of the images.

        Args:
            protocol: One of `settings.protocols`.
            weight_batches: (resamples, images) arrays of how often each image is drawn.
        """
        terms = self.settings.scorers[protocol].compute_terms(self.rows)
        for weight_batch in weight_batches:
            for totals, weights in zip(weight_batch @ terms, weight_batch, strict=True):
                yield self._compute_scores(protocol, totals, weights)

    def _compute_scores(
        self, protocol: str, totals: FloatArray, weights: NDArray
    ) -> dict[str, float]:
        scores = self.settings.scorers[protocol].scores(totals)
        if self.settings.is_thin and protocol == self.settings.final_protocol:
            scores["ac"] = float(np.average(self.rows["ac"], weights=weights))
        return scores

    def find_best_point(self, protocol: str) -> dict[str, float]:
        """Return the `threshold`, `recall` and `precision` that maximize the F-measure."""
        return self.settings.scorers[protocol].find_best_point(self.totals[protocol])

    def find_operating_point(self, protocol: str) -> dict[str, float]:
        """Return the point at `settings.threshold` if the task has one, or else the best point."""
        return self.settings.scorers[protocol].find_operating_point(self.totals[protocol])

    def curve(self, protocol: str) -> tuple[FloatArray, FloatArray]:
        """Return the recall and the precision, by ascending threshold."""
        return self.settings.scorers[protocol].curve(self.totals[protocol])[1:]

    @property
    def tolerance_pixels(self) -> list[float] | None:
        """The tolerance in pixels on the smallest and on the largest image, if the task has one."""
        if (tolerance := self.settings.tolerance) is None:
            return None
        diagonals = self.rows["diagonal"]
        return [
            compute_radius(tolerance, float(diagonal))
            for diagonal in (diagonals.min(), diagonals.max())
        ]

    def describe_settings(self) -> str:
        """Return text such as '200 images, tolerance 2.00 px, 99 thresholds'."""
        image_count = _format_count(len(self.rows), "image")
        if (radii := self.tolerance_pixels) is None:
            return image_count
        tolerance = " to ".join(dict.fromkeys(f"{radius:.2f}" for radius in radii)) + " px"
        if not isinstance(self.settings.tolerance, str):
            tolerance = f"{self.settings.tolerance:g} of the diagonal ({tolerance})"
        return f"{image_count}, tolerance {tolerance}, {self.settings.thresholds} thresholds"

    def describe(self) -> str:
        """Return `describe_settings`, followed by the counts of skipped and of training images."""
        sentences = [self.describe_settings()]
        if threshold := self.settings.threshold:
            sentences[0] += f", threshold {threshold:.4g}"
        sentences += [
            f"Skipped {_format_count(len(names), 'image')} {SKIP_REASONS[reason]}"
            for reason, names in self.skipped_images.items()
        ]
        if names := self.excluded_training_images:
            sentences.append(f"Excluded {_format_count(len(names), 'training image')}")
        if names := self.included_training_images:
            sentences.append(f"NOT CLEAN: includes {_format_count(len(names), 'training image')}")
        return ". ".join(sentences)

    def collect_notes(self) -> dict[str, list[str]]:
        """Return the notes on the scored images, each with the names that it applies to."""
        flags_by_note = {
            "Thick labels were thinned to one pixel for matching": self.rows["thick"],
            EMPTY_LABELS_NOTE: self.rows["label_pixels"] == 0,
            "Predictions are dark on white and were scored as they are": self.rows["inverted"],
        }
        return {
            note: [self.names[index] for index in np.flatnonzero(flags)]
            for note, flags in flags_by_note.items()
            if flags.any()
        }

    def serialize_scores(self) -> dict[str, Any]:
        """Return the scores and the operating point, by protocol for a task of lines."""
        settings = self.settings
        data: dict[str, Any] = {}
        if settings.is_thin:
            data["ac"] = self.scores(settings.final_protocol)["ac"]
        for protocol in settings.protocols:
            values = self.scores(protocol) | self.find_operating_point(protocol)
            scores = {key: to_json_number(value) for key, value in values.items() if key != "ac"}
            data |= {protocol: scores} if settings.is_thin else scores
        return data

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints, in which an undefined score is None."""
        settings = self.settings
        data: dict[str, Any] = {"images": len(self.rows)}
        if not self.is_clean:
            data["clean"] = False
        if settings.is_thin:
            data |= {
                "tolerance": settings.tolerance,
                "tolerance_pixels": self.tolerance_pixels,
                "thresholds": settings.thresholds,
            }
        data |= self.serialize_scores()
        optional_values = {
            "split": self.split,
            "sensor_range": list(self.sensor_range or ()),
            "excluded_training_images": list(self.excluded_training_images),
            "included_training_images": list(self.included_training_images),
            "skipped_images": {key: list(names) for key, names in self.skipped_images.items()},
        }
        data |= {key: value for key, value in optional_values.items() if value}
        return data | {
            "task": settings.task,
            "protocols": list(settings.protocols),
            "encoding": self.encoding and self.encoding.to_dict(),
            "ignored_pixels": int(self.rows["ignored_pixels"].sum()),
            "thinned_labels": int(self.rows["thick"].sum()),
            "empty_labels": int((self.rows["label_pixels"] == 0).sum()),
            "image_set": hashlib.sha256(json.dumps(sorted(self.names)).encode()).hexdigest()[:16],
            "format": FORMAT_VERSION,
            "edgekit": __version__,
        }

    def render_files(self, name: str = SCORES_FILE) -> dict[str, bytes]:
        """Return the contents of the per-image counts and of the scores file `name`, by name."""
        counts = io.BytesIO()
        np.savez_compressed(counts, names=np.array(self.names), rows=self.rows)
        scores = f"{json.dumps(self.as_json(), indent=2)}\n".encode()
        return {get_counts_path(Path(name)).name: counts.getvalue(), name: scores}

    def save_json(self, path: Path) -> None:
        """Write the scores to `path` and the counts beside it.

        Neither file replaces an existing one until both are complete.
        """
        with ExitStack() as stack:
            for name, content in self.render_files(Path(path).name).items():
                file = stack.enter_context(write_atomically(Path(path).with_name(name)))
                file.write(content)
                file.flush()


def merge_results(shards: Sequence[Result], names: Sequence[str]) -> Result:
    """Combine the results of disjoint shards of one image set.

    Args:
        shards: At least one result, all with the same settings. A shard may have no images.
        names: All image names, in the order in which one process would have scored them.

    Returns:
        The result that one process would have given. Other attributes are the first shard's.

    Raises:
        EdgekitError: No shard has a scored image.
    """
    name_indices = {name: index for index, name in enumerate(names)}
    scored_names = [name for shard in shards for name in shard.names]
    if not scored_names:
        raise EdgekitError("There are no images to score.")
    order = np.argsort([name_indices[name] for name in scored_names], kind="stable")
    skipped_images = {
        reason: tuple(sorted(skipped_names, key=name_indices.__getitem__))
        for reason in SKIP_REASONS
        if (
            skipped_names := [
                name for shard in shards for name in shard.skipped_images.get(reason, ())
            ]
        )
    }
    return replace(
        shards[0],
        names=tuple(scored_names[index] for index in order),
        rows=np.concatenate([shard.rows for shard in shards])[order],
        skipped_images=skipped_images,
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
