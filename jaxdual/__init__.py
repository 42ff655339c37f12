"""Expectations, networks and parameter estimates for stochastic differential equations."""

import importlib
from typing import TYPE_CHECKING, Any

from . import metrics, models
from .dual import Expectation, Generator, Moments, Plan, expectation, generator, moments
from .embedding import Fit, Network, embed, finetune
from .errors import AccuracyError
from .estimation import Estimate, estimate
from .neural import Estimator, Posterior, train_estimator
from .sampling import MonteCarlo, monte_carlo, simulate
from .sde import SDE
from .storage import load, save
from .sweeping import sweep

if TYPE_CHECKING:
    from . import plot as plot

__all__ = [
    "SDE",
    "AccuracyError",
    "Estimate",
    "Estimator",
    "Expectation",
    "Fit",
    "Generator",
    "Moments",
    "MonteCarlo",
    "Network",
    "Plan",
    "Posterior",
    "embed",
    "estimate",
    "expectation",
    "finetune",
    "generator",
    "load",
    "metrics",
    "models",
    "moments",
    "monte_carlo",
    "save",
    "simulate",
    "sweep",
    "train_estimator",
]


def __getattr__(name: str) -> Any:
    if name == "plot":  # Loaded on first use, since it imports matplotlib.
        return importlib.import_module(".plot", __name__)
    raise AttributeError(f"module 'jaxdual' has no attribute {name!r}")
