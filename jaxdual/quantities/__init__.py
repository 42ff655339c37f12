"""The verbs that solve the backward equation: one file for each, with its result."""

from .expectation import Expectation, expectation
from .generator import generator
from .moments import Moments, moments

__all__ = ["Expectation", "Moments", "expectation", "generator", "moments"]
