"""Lines, polylines, graphs and closed regions, computed from arrays."""

from typing import TYPE_CHECKING

from edgekit._utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from edgekit.geometry.extraction import extract_graph
    from edgekit.geometry.graph import Branch, Graph, Node
    from edgekit.geometry.polygons import Polygon, trace_polygons
    from edgekit.geometry.regions import RegionHierarchy, build_region_hierarchy, segment_regions

__all__ = [
    "Branch",
    "Graph",
    "Node",
    "Polygon",
    "RegionHierarchy",
    "build_region_hierarchy",
    "extract_graph",
    "segment_regions",
    "trace_polygons",
]

# A plain prediction imports this package, and must not import numba, which loads slowly.
__getattr__ = make_lazy_getattr(
    __name__,
    {
        "Branch": "edgekit.geometry.graph",
        "Graph": "edgekit.geometry.graph",
        "Node": "edgekit.geometry.graph",
        "Polygon": "edgekit.geometry.polygons",
        "RegionHierarchy": "edgekit.geometry.regions",
        "build_region_hierarchy": "edgekit.geometry.regions",
        "extract_graph": "edgekit.geometry.extraction",
        "segment_regions": "edgekit.geometry.regions",
        "trace_polygons": "edgekit.geometry.polygons",
    },
)
