"""Results on disk."""

from .archive import load, save

__all__ = ["load", "save"]
