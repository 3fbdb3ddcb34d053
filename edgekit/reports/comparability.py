"""Checks that results were scored on the same data with the same settings."""

from collections.abc import Callable, Mapping

import numpy as np

from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.reports.methods import Method
from edgekit.reports.stored_results import StoredResult


def _describe_image_count(stored: StoredResult) -> str | None:
    return f"{stored.image_count} images" if stored.image_count else None


def _sum_row_field(stored: StoredResult, field: str) -> int | None:
    return None if stored.result is None else int(stored.result.rows[field].sum())


def _compute_label_checksum(stored: StoredResult) -> int | None:
    """Return a checksum of all labels, or None for a format that does not store it."""
    if stored.result is None:
        return None
    order = np.argsort(stored.result.names, kind="stable")
    checksums = stored.result.rows["label_checksum"][order].ravel().tolist()
    return hash(tuple(checksums)) % 2**32 if any(checksums) else None


# The properties that must be equal among all results that record them. None means unrecorded.
_PROPERTIES: dict[str, Callable[[StoredResult], object]] = {
    "tasks": lambda stored: stored.settings and stored.settings.task,
    "classes": lambda stored: (
        stored.settings and (", ".join(stored.settings.class_names) or "none")
    ),
    "tolerances": lambda stored: stored.settings and stored.settings.tolerance,
    "numbers of thresholds": lambda stored: stored.settings and stored.settings.thresholds,
    "image sets": _describe_image_count,
    "image sets (digest of the names)": lambda stored: stored.image_set,
    "labels (pixel count)": lambda stored: _sum_row_field(stored, "label_pixels"),
    "numbers of ignored pixels": lambda stored: _sum_row_field(stored, "ignored_pixels"),
    "labels (checksum)": _compute_label_checksum,
}


class IncomparableResultsError(EdgekitError):
    """Results differ in a property that their scores depend on."""

    @classmethod
    def from_values(
        cls, property_name: str, values: Mapping[str, object]
    ) -> "IncomparableResultsError":
        """Build the error from each result's value of the property."""
        lines = format_bullet_list(f"{name}: {value}" for name, value in values.items())
        return cls(
            f"These results have different {property_name}, so their scores are not comparable. "
            f"Score them again on the same data with the same settings:{lines}"
        )


def index_stored_results(
    methods: Mapping[str, Method], draw: str | None = None
) -> dict[str, StoredResult]:
    """Return the results of one split draw, or of all, by method name or, for seeds, by path."""
    return {
        str(path) if len(method.paths) > 1 else name: stored
        for name, method in methods.items()
        for path, stored, run in zip(method.paths, method.stored_results, method.runs, strict=True)
        if draw in (None, run.draw)
    }


def validate_comparable(methods: Mapping[str, Method]) -> None:
    """Check that all methods share their task, settings, images and labels.

    Each draw of a random split has its own test images, so every method needs the same draws, and
    results are checked within each draw.

    Raises:
        IncomparableResultsError: A recorded property differs.
    """
    draws = {name: sorted({run.draw for run in method.runs}) for name, method in methods.items()}
    draw_lists = {name: ", ".join(method_draws) for name, method_draws in draws.items()}
    if len(set(draw_lists.values())) > 1:
        raise IncomparableResultsError.from_values("draws of the split", draw_lists)
    for property_name, get_property in _PROPERTIES.items():
        for draw in next(iter(draws.values())):
            stored_results = index_stored_results(methods, draw)
            values = {
                name: value
                for name, stored in stored_results.items()
                if (value := get_property(stored)) is not None
            }
            if len(set(values.values())) > 1:
                raise IncomparableResultsError.from_values(
                    property_name,
                    {
                        name: f"{value}{_describe_exclusions(stored_results[name])}"
                        for name, value in values.items()
                    },
                )


def _describe_exclusions(stored: StoredResult) -> str:
    count = len(stored.excluded_training_images)
    return f" (excluding {count} that the model trained on)" if count else ""


def find_shared_protocols(
    stored_results: Mapping[str, StoredResult], requested_protocol: str | None
) -> tuple[str, ...]:
    """Return `requested_protocol`, or else all protocols that every result was scored under.

    Raises:
        IncomparableResultsError: There is no such protocol.
    """
    protocols = {name: list(stored.summaries) for name, stored in stored_results.items()}
    candidates = [requested_protocol] if requested_protocol else next(iter(protocols.values()))
    shared_protocols = tuple(
        candidate
        for candidate in candidates
        if all(candidate in available for available in protocols.values())
    )
    if not shared_protocols:
        descriptions = {name: " or ".join(available) for name, available in protocols.items()}
        if not requested_protocol:
            raise IncomparableResultsError.from_values("protocols", descriptions)
        lines = format_bullet_list(f"{name}: {text}" for name, text in descriptions.items())
        raise IncomparableResultsError(
            f"Not every result was scored under the protocol {requested_protocol!r}:{lines}"
        )
    # Toolbox files have the same scores under every assumed protocol, so one table is enough.
    has_settings = any(stored.settings for stored in stored_results.values())
    return shared_protocols if has_settings else shared_protocols[:1]
