"""Sample paths, and expectations from them."""

from .averages import MonteCarlo, monte_carlo
from .paths import simulate

__all__ = ["MonteCarlo", "monte_carlo", "simulate"]
