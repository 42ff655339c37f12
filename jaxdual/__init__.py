"""Expectations, networks and parameter estimates for stochastic differential equations."""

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
lazy from . import plot as plot  # It imports matplotlib.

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
