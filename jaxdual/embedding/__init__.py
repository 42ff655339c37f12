"""Expectations as small neural networks."""

from .embed import embed
from .finetune import finetune
from .network import Fit, Network

__all__ = ["Fit", "Network", "embed", "finetune"]
