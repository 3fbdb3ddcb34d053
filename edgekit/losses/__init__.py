"""The loss protocol. The built-in losses are loaded through the registry."""

from edgekit.losses.base import Loss, compute_total_loss

__all__ = ["Loss", "compute_total_loss"]
