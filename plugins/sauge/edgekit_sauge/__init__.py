"""SAUGE (Liufu et al., AAAI 2025) as an edgekit detector."""

from edgekit_sauge.detector import SAUGE

__all__ = ["SAUGE"]
