"""Data set readers, file layouts, splits and leak detection."""

from edgekit.datasets.base import Dataset, Sample, Source, Split

__all__ = ["Dataset", "Sample", "Source", "Split"]
