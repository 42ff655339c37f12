"""Sample paths, and expectations from them."""

from .monte_carlo import monte_carlo
from .paths import simulate
from .result import MonteCarlo

__all__ = ["MonteCarlo", "monte_carlo", "simulate"]
