"""Expectations, networks and parameter estimates for stochastic differential equations."""

import importlib
from typing import Any

from . import models
from .errors import AccuracyError
from .sde import SDE

_HOMES = {
    "dual": ["expectation", "moments", "generator", "Expectation", "Moments", "Plan"],
    "embedding": ["embed", "finetune", "Network", "Fit"],
    "sampling": ["simulate", "monte_carlo", "MonteCarlo"],
    "neural": ["train_estimator", "Estimator"],
    "estimation": ["estimate", "Estimate"],
    "storage": ["save", "load"],
    "sweeping": ["sweep"],
}


def __getattr__(name: str) -> Any:
    if name in ("plot", "metrics"):
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(name)


__all__ = ["SDE", "AccuracyError", "models"]
