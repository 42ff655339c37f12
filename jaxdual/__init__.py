"""Expectations, networks and parameter estimates for stochastic differential equations."""

from . import metrics, models, observe
from .bases.generator import Generator
from .bases.plan import Plan
from .embedding import Fit, Network, embed, finetune
from .errors import AccuracyError
from .estimation import Estimate, estimate
from .filtering import LogLikelihood, States, log_likelihood, smooth
from .model.jumps import Jump
from .model.normal import Normal
from .model.reactions import reactions
from .model.sde import SDE
from .neural import Estimator, Posterior, train_estimator
from .quantities import (
    Correlation,
    Density,
    Expectation,
    FirstPassage,
    Moments,
    Spectrum,
    correlation,
    density,
    expectation,
    first_passage,
    generator,
    moments,
    spectrum,
)
from .sampling import MonteCarlo, monte_carlo, simulate
from .storage import load, save
from .sweeping import sweep
lazy from . import plot as plot  # It imports matplotlib.

__all__ = [
    "SDE",
    "AccuracyError",
    "Correlation",
    "Density",
    "Estimate",
    "Estimator",
    "Expectation",
    "FirstPassage",
    "Fit",
    "Generator",
    "Jump",
    "LogLikelihood",
    "Moments",
    "MonteCarlo",
    "Network",
    "Normal",
    "Plan",
    "Posterior",
    "Spectrum",
    "States",
    "correlation",
    "density",
    "embed",
    "estimate",
    "expectation",
    "finetune",
    "first_passage",
    "generator",
    "load",
    "log_likelihood",
    "metrics",
    "models",
    "moments",
    "monte_carlo",
    "observe",
    "reactions",
    "save",
    "simulate",
    "smooth",
    "spectrum",
    "sweep",
    "train_estimator",
]
