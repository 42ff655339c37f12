"""Expectations, networks and parameter estimates for stochastic differential equations."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import metrics, models
from .bases.generator import Generator
from .bases.plan import Plan
from .embedding import Fit, Network, embed, finetune
from .errors import AccuracyError
from .estimation import Estimate, estimate
from .model.sde import SDE
from .neural import Estimator, Posterior, train_estimator
from .quantities import Expectation, Moments, expectation, generator, moments
from .sampling import MonteCarlo, monte_carlo, simulate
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


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # Loaded on first use, since it imports matplotlib.
        return importlib.import_module(".plot", __name__)
    raise AttributeError(f"module 'jaxdual' has no attribute {name!r}")
