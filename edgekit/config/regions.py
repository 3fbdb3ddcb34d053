"""The level at which a hierarchy of closed regions is cut."""

from numbers import Real

from edgekit.errors import EdgekitError

DEFAULT_REGION_LEVEL = 0.3
"""The level for a boundary map of unknown origin, and for a model that stores none."""


def check_region_level(level: float) -> None:
    """Raise an `EdgekitError` unless `level` is a number from 0 to 1."""
    if not (isinstance(level, Real) and 0 <= level <= 1):
        raise EdgekitError(f"`level` must be a number from 0 to 1, got {level!r}.")
