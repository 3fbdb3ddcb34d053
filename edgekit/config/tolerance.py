"""The matching tolerance: the maximum distance between a predicted and a labeled pixel."""

import math

from edgekit.errors import EdgekitError

type Tolerance = float | str
"""A fraction of the image's diagonal (0.0075), a number of pixels ("2px"), or the smaller of the
two for each image ("0.0075 up to 11px")."""

MAX_FRACTION = 0.1
MAX_PIXELS = 100
USER_DATA_MAX_RADIUS = 11
"""BIPED's radius in pixels. With a much larger one, almost any prediction matches."""

PRE_SEAL_TOLERANCE = 0.02
"""The tolerance of the pre-SEAL protocol, on every data set."""

_CAP_SEPARATOR = "up to"


def normalize_tolerance(tolerance: Tolerance) -> Tolerance:
    """Return the canonical form of `tolerance`.

    Raises:
        EdgekitError: If it is malformed, or exceeds `MAX_FRACTION` or `MAX_PIXELS`.

    >>> normalize_tolerance("2.0 px"), normalize_tolerance("0.01")
    ('2px', 0.01)
    """
    text = str(tolerance).strip().lower()
    if text.count(_CAP_SEPARATOR) == 1:
        fraction, cap = map(normalize_tolerance, text.split(_CAP_SEPARATOR))
        if isinstance(fraction, float) and isinstance(cap, str):
            return f"{fraction:g} {_CAP_SEPARATOR} {cap}"
    try:
        number = float(text.removesuffix("px"))
    except ValueError:
        number = math.nan
    if text.endswith("px") and 0 <= number <= MAX_PIXELS:
        return f"{number:g}px"
    if not text.endswith("px") and 0 < number <= MAX_FRACTION:
        return number
    raise EdgekitError(
        f"The tolerance is {tolerance}. Give a fraction of the image's diagonal, above 0 and at "
        f"most {MAX_FRACTION}, or a number of pixels like 2px, at most {MAX_PIXELS}px, or both: "
        f"'0.0075 {_CAP_SEPARATOR} 11px'."
    )


def compute_radius(tolerance: Tolerance, diagonal: float) -> float:
    """Return the matching radius in pixels, for an image whose diagonal is `diagonal` pixels."""
    return min(
        float(limit.removesuffix("px")) if limit.endswith("px") else float(limit) * diagonal
        for limit in str(tolerance).split(_CAP_SEPARATOR)
    )


def cap_tolerance(fraction: float, diagonal: float) -> Tolerance:
    """Cap `fraction` at `USER_DATA_MAX_RADIUS`, if that excludes any pixel pair at `diagonal`.

    >>> cap_tolerance(0.0075, 1469), cap_tolerance(0.0075, 5000)
    (0.0075, '0.0075 up to 11px')
    """
    exceeds_cap = (fraction * diagonal) ** 2 >= USER_DATA_MAX_RADIUS**2 + 1
    return f"{fraction:g} {_CAP_SEPARATOR} {USER_DATA_MAX_RADIUS}px" if exceeds_cap else fraction
