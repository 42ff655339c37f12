"""Pictures of results. Each function takes an optional `ax` and returns the axes that it drew on."""

from .functions import curve, heatmap, radial_error
from .hidden import likelihood, states
from .laws import correlation, density, first_passage, spectrum
from .paths import estimates, history, paths
from .residuals import residuals
from .search import convergence

__all__ = [
    "convergence",
    "correlation",
    "curve",
    "density",
    "estimates",
    "first_passage",
    "heatmap",
    "history",
    "likelihood",
    "paths",
    "radial_error",
    "residuals",
    "spectrum",
    "states",
]
