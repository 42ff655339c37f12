"""Pictures of results. Each function takes an optional `ax` and returns the axes that it drew on."""

from .functions import curve, heatmap, radial_error
from .paths import estimates, history, paths
from .residuals import residuals
from .search import convergence

__all__ = ["convergence", "curve", "estimates", "heatmap", "history", "paths", "radial_error", "residuals"]
