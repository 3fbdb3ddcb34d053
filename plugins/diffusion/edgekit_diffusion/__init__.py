"""DiffusionEdge (Ye et al., AAAI 2024) as an edgekit detector."""

from edgekit_diffusion.detector import DiffusionEdge

__all__ = ["DiffusionEdge"]
