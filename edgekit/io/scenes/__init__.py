"""Georeferenced rasters and vectors. These modules need the `geo` extra: rasterio and shapely."""

from edgekit.errors import explain_missing_packages

with explain_missing_packages():
    import rasterio  # noqa: F401
    import shapely  # noqa: F401
