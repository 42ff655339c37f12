"""Parameters from observations."""

from .interface import estimate
from .result import Estimate

__all__ = ["Estimate", "estimate"]
