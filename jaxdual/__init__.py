"""Expectations, networks and parameter estimates for stochastic differential equations."""

from . import models
from .bases.generator import Generator
from .bases.plan import Plan
from .errors import AccuracyError
from .model.jumps import Jump
from .model.normal import Normal
from .model.sde import SDE
from .quantities.expectation import Expectation, expectation
from .quantities.generator import generator

# These load on first use, with the libraries that only they need.
lazy from . import metrics, observe
lazy from . import plot as plot
lazy from . import training as training
lazy from .embedding.embed import embed
lazy from .embedding.finetune import finetune
lazy from .embedding.network import Fit, Network
lazy from .estimation import Estimate, estimate
lazy from .filtering import LogLikelihood, States, log_likelihood, smooth
lazy from .model.reactions import reactions
lazy from .neural import Estimator, Posterior, train_estimator
lazy from .quantities.correlation import Correlation, Spectrum, correlation, spectrum
lazy from .quantities.density import Density, density
lazy from .quantities.first_passage import FirstPassage, first_passage
lazy from .quantities.moments import Moments, moments
lazy from .sampling.monte_carlo import monte_carlo
lazy from .sampling.paths import simulate
lazy from .sampling.result import MonteCarlo
lazy from .storage import load, save
lazy from .sweeping import sweep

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
