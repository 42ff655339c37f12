"""The verbs that solve the backward equation: one file for each, with its result."""

from .correlation import Correlation, Spectrum, correlation, spectrum
from .density import Density, density
from .expectation import Expectation, expectation
from .first_passage import FirstPassage, first_passage
from .generator import generator
from .moments import Moments, moments

__all__ = [
    "Correlation",
    "Density",
    "Expectation",
    "FirstPassage",
    "Moments",
    "Spectrum",
    "correlation",
    "density",
    "expectation",
    "first_passage",
    "generator",
    "moments",
    "spectrum",
]
