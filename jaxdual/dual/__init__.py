"""Expectations by the dual process: model → polynomials → lattice and generator → solve → checked result."""

from .generator import Generator
from .plan import Plan, SteppedPlan
from .results import Expectation, Moments
from .stepped import misread
from .verbs import expectation, generator, moments

__all__ = [
    "Expectation",
    "Generator",
    "Moments",
    "Plan",
    "SteppedPlan",
    "expectation",
    "generator",
    "misread",
    "moments",
]
