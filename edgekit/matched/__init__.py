"""MatchED (Cetinkaya, Kalkan and Akbas, 2026): a head that learns one-pixel-wide maps."""

from edgekit.matched.head import MatchEDHead
from edgekit.matched.loss import matching_loss, weigh_feedback
from edgekit.matched.target import matching_target

__all__ = ["MatchEDHead", "matching_loss", "matching_target", "weigh_feedback"]
