"""The detector interface. The built-in detectors are loaded through the registry, like plugins."""

from edgekit.detectors.base import Detector, Step, Window

__all__ = ["Detector", "Step", "Window"]
