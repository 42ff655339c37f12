"""Networks, trained on simulated paths, that map a path to the parameters behind it."""

from .estimator import Estimator, Posterior
from .fitting import train_estimator

__all__ = ["Estimator", "Posterior", "train_estimator"]
