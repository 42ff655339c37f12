"""Hidden states: their likelihood and their law, given noisy or partial observations."""

from .likelihood import LogLikelihood, log_likelihood
from .smoothing import States, smooth

__all__ = ["LogLikelihood", "States", "log_likelihood", "smooth"]
