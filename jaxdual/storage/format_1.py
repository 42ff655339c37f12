"""Reads the objects of format 1, which named the modules and classes of its day.

Each is turned into the fields of a kind of today. The parts of an object have been read before it is.
"""

from collections.abc import Callable, Sequence

from ..analysis.lattice import powers_of_z
from ..bases.generator import bands, terms_of
from ..perceptron import as_activation
from .kinds import CONSTANTS, KINDS, Fields
from .kinds import build as build_kind

_KINDS = {
    "dual.results.Expectation": "expectation",
    "dual.results.Moments": "moments",
    "dual.series.Series": "series",
    "dual.series.Frame": "box",
    "dual.generator.Generator": "generator",
    "dual.planner.Attempt": "attempt",
    "dual.lattice.Lattice": "lattice",
    "dual.region.Region": "region",
    "dual.plan.Plan": "plan",
    "dual.plan.SteppedPlan": "stepped plan",
    "embedding.network.Network": "network",
    "embedding.network.Fit": "network fit",
    "estimation.result.Estimate": "estimate",
    "estimation.result.StoredModel": "fitted model",
    "estimation.patches.Patches": "patches",
    "neural.estimator.Estimator": "estimator",
    "neural.estimator.Posterior": "posterior",
    "neural.features.Summary": "time averages",
    "neural.features.Values": "raw values",
    "neural.features.Scaling": "scaling",
    "neural.network.Perceptron": "network with shortcut",
    "neural.familiarity.Familiar": "familiar ranges",
    "training.History": "history",
    "training.Training": "training",
}


def build(module: str, name: str, fields: Fields) -> object:
    """The object that a class of that module stood for."""
    kind = _KINDS.get(f"{module}.{name}".removeprefix("jaxdual."))
    if kind is None:
        raise ValueError(f"it holds a {module}.{name} that this version does not know")
    return build_kind(kind, _UPGRADES.get(kind, dict)(fields))


def _placement(basis: str, rows: Sequence[object]) -> object:
    """A placement was a table with one row for each of today's fields, in the same order."""
    kind = KINDS["walls" if basis == "legendre" else "frame"]
    return kind.build(dict(zip(kind.fields, rows, strict=True)))


def _expansion(fields: Fields) -> Fields:
    table = fields["placement"]  # A batch from `vmap` has leading axes.
    rows = [table[..., row, :] for row in range(table.shape[-2])]
    return fields | {"placement": _placement(fields["layout"].basis, rows)}


def _plan(fields: Fields) -> Fields:
    rows = fields["placement"]
    return fields | {"placement": None if rows is None else _placement(fields["basis"], rows)}


def _series(fields: Fields) -> Fields:
    """Every basis had a frame with walls, which were 0 unless it was a box."""
    basis, frame = fields["basis"], fields["frame"]
    frame = frame if basis == "legendre" else _placement(basis, [frame.origin, frame.scale])
    return fields | {"frame": frame, "basis": CONSTANTS[f"{basis} basis"]}


def _generator(fields: Fields) -> Fields:
    """It acted on monomials, and had a coefficient for each term where there is now a weight for each band."""
    stencil, lattice = fields["stencil"], fields["lattice"]
    weights = fields["coefficients"][..., terms_of(bands(stencil, lattice, powers_of_z))]
    return {"weights": weights, "stencil": stencil, "lattice": lattice, "family": powers_of_z}


def _patches(fields: Fields) -> Fields:
    return fields | {"placements": tuple(_placement("hermite", rows) for rows in fields["placements"])}


def _perceptron(fields: Fields) -> Fields:
    """Its layers were pairs of a transposed weight and a bias, and its activations had the names of Xie et al."""
    return {
        "weights": tuple(weight.T for weight, _ in fields["layers"]),
        "biases": tuple(bias for _, bias in fields["layers"]),
        "activation": as_activation(fields["transfer"], "transfer"),
        "shortcut": fields["shortcut"],
    }


_UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "expectation": _expansion,
    "moments": _expansion,
    "series": _series,
    "plan": _plan,
    "stepped plan": _plan,
    "generator": _generator,
    "patches": _patches,
    "network with shortcut": _perceptron,
    "estimator": lambda fields: {"familiar": None} | fields,  # The first estimators had no such ranges.
}
