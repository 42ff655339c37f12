"""The kinds of object that a file can hold, with the names that the file gives to them and to their fields.

These names are the format, and never change. A class may move or be renamed freely, since only this table names it. A
change to the fields needs a new format number, and a reader for the old one.
"""

from typing import Any, NamedTuple

from ..analysis.lattice import Lattice, powers_of_z
from ..bases import BASES
from ..bases.chart import Chart
from ..bases.count_plan import CountPlan, Window
from ..bases.elements import Elements
from ..bases.generator import Generator
from ..bases.hermite import monic_hermite
from ..bases.on_mesh import MeshPlan
from ..bases.patch import SteppedPlan
from ..bases.piecewise import Mesh, Piecewise
from ..bases.plan import Plan
from ..bases.series import Frame, Series
from ..bases.spacing import Spacing
from ..bases.states import Cells, Layout, Table
from ..bases.walls import Walls
from ..embedding.network import Fit, Network
from ..errors import Attempt
from ..estimation.bundle_fit import Bundles
from ..estimation.patches import Patches
from ..estimation.profile import Profile
from ..estimation.result import Estimate, StoredModel
from ..filtering import LogLikelihood, States
from ..filtering.axes import Axis, Stretch
from ..filtering.bounded import BoundedPlan
from ..filtering.counts import CountFilterPlan
from ..filtering.gaussian import GaussianPlan
from ..filtering.grid import GridPlan
from ..filtering.kalman import KalmanPlan
from ..filtering.particles import ParticlePlan
from ..filtering.plan import Start
from ..model.box import Box
from ..model.region import Region
from ..neural.estimator import Estimator, Posterior
from ..neural.familiarity import Familiar
from ..neural.features import Scaling, Summary, Values
from ..neural.network import ShortcutNetwork
from ..quantities.correlation import Correlation, Spectrum
from ..quantities.count_laws import CountLaw
from ..quantities.density import CountDensity, Density
from ..quantities.expectation import Expectation
from ..quantities.first_passage import Exits, FirstPassage, NonNegative
from ..quantities.laws import Law
from ..quantities.mean_time import MeanTime
from ..quantities.moments import LinearMoments, Moments
from ..training import History, Training

Fields = dict[str, Any]


class Kind(NamedTuple):
    """A class, and the attributes that make up one of its objects."""

    cls: type
    fields: tuple[str, ...]

    def build(self, values: Fields) -> object:
        """An object with these fields. None of the class's code runs."""
        if set(values) != set(self.fields):
            raise ValueError(f"its {self.cls.__name__} has the fields {sorted(values)}")
        if issubclass(self.cls, tuple):
            return tuple.__new__(self.cls, [values[field] for field in self.fields])
        result: object = object.__new__(self.cls)
        for field in self.fields:
            object.__setattr__(result, field, values[field])
        return result


def _kind(cls: type, fields: str) -> Kind:
    return Kind(cls, tuple(fields.split()))


_EXPANSION = "series checks region placement precision rtol tolerance bound ok layout shape"
_CURVE = "at value error ok plan"
_PLAN = "basis lattice depth dense placement checked"

RESULTS = {
    "expectation": _kind(Expectation, _EXPANSION),
    "moments": _kind(Moments, _EXPANSION),
    "moments of a linear model": _kind(LinearMoments, _EXPANSION),
    "first passage": _kind(FirstPassage, "times exits posed stored_mean refusal effort"),
    "density": _kind(Density, "times law"),
    "density of counts": _kind(CountDensity, "times law"),
    "correlation": _kind(Correlation, _CURVE),
    "spectrum": _kind(Spectrum, _CURVE),
    "network": _kind(Network, "weights biases center radius parameters names shape activation"),
    "network fit": _kind(Fit, "network error relative_error cost steps ok"),
    "estimate": _kind(
        Estimate,
        "model stderr covariance log_likelihood transitions omitted residuals times starts unexplained j_statistic "
        "j_dof moment_error steps last status entangled method plan names lengths profiler residuals_of",
    ),
    "log-likelihood": _kind(LogLikelihood, "value error by_row ok plan"),
    "states": _kind(States, "times mean covariance error ok plan"),
    "estimator": _kind(Estimator, "prior ts summary scaling network unit ranks reach box history familiar"),
    "posterior": _kind(Posterior, "params lower upper ok"),
}
_PARTS = {
    "generator": _kind(Generator, "weights stencil lattice family"),
    "training": _kind(Training, "model loss history ok"),
    "attempt": _kind(Attempt, "basis order error tolerance"),
    "series": _kind(Series, "coefficients frame basis lattice"),
    "exits": _kind(Exits, _EXPANSION),
    "mean time": _kind(MeanTime, _EXPANSION),
    "non-negative expectation": _kind(NonNegative, _EXPANSION),
    "law": _kind(Law, _EXPANSION),
    "piecewise series": _kind(Piecewise, "coefficients frame basis lattice is_for_a_point"),
    "mesh of elements": _kind(Mesh, "axes scale periodic holds inner exponents"),
    "elements": _kind(Elements, "edges bends"),
    "spacing": _kind(Spacing, "knots check_knots need origin scale rate"),
    "mesh plan": _kind(MeshPlan, f"{_PLAN} elements steps phases"),
    "law of counts": _kind(CountLaw, _EXPANSION),
    "table": _kind(Table, "coefficients frame basis lattice"),
    "cells": _kind(Cells, "axes inverse origin scale"),
    "layout of counts": _kind(Layout, "axes sizes"),
    "window": _kind(Window, "origin walls check_walls scale rate escapes"),
    "count plan": _kind(CountPlan, f"{_PLAN} layout starts is_stiff steps phases products"),
    "bounded plan": _kind(BoundedPlan, "start walls inset unit digits elements stretch is_check"),
    "lattice": _kind(Lattice, "dim order truncation support"),
    "region": _kind(Region, "center radius lower upper"),
    "frame": _kind(Frame, "origin scale"),
    "box": _kind(Box, "origin scale lower upper"),
    "walls": _kind(
        Walls, "origin scale lower upper check_lower check_upper weight_center weight_fall stops turning_rate"
    ),
    "chart": _kind(Chart, "scale logged"),
    "plan": _kind(Plan, _PLAN),
    "stepped plan": _kind(SteppedPlan, f"{_PLAN} steps projected"),
    "bundles": _kind(Bundles, ""),
    "patches": _kind(Patches, "layout corners placements"),
    "Kalman plan": _kind(KalmanPlan, "origin steps"),
    "Gaussian plan": _kind(GaussianPlan, "start steps"),
    "grid plan": _kind(GridPlan, "start axes unit path_steps inset digits steps sharp starts_narrow is_check memory"),
    "particle plan": _kind(ParticlePlan, "start steps particles is_guided is_check events"),
    "master equation plan": _kind(CountFilterPlan, "start origin walls check_walls pace layout terms"),
    "first law": _kind(Start, "origin mean covariance settling step"),
    "axis": _kind(Axis, "walls is_free size stretch"),
    "stretch": _kind(Stretch, "map origin length"),
    "profile": _kind(Profile, "values roots bounds widening"),
    "fitted model": _kind(StoredModel, "params name"),
    "time averages": _kind(Summary, "times logged center spread pace"),
    "raw values": _kind(Values, ""),
    "scaling": _kind(Scaling, "center matrix"),
    "network with shortcut": _kind(ShortcutNetwork, "weights biases shortcut activation"),
    "familiar ranges": _kind(Familiar, "summary whitening slope low high"),
    "history": _kind(History, "training validation epochs_run best_epoch"),
}
KINDS = RESULTS | _PARTS
NAMES = {kind.cls: name for name, kind in KINDS.items()}
# The fields that format 3 added, with what they are in older files.
_ADDED: dict[str, Fields] = {"estimate": {"profiler": None, "residuals_of": "states"}, "particle plan": {"events": 0.0}}
# Objects without any data, which a file only names.
CONSTANTS: dict[str, object] = {f"{name} basis": basis for name, basis in BASES.items()}
CONSTANTS |= {"powers": powers_of_z, "monic hermite polynomials": monic_hermite}


def build(name: str, fields: Fields) -> object:
    """An object of the current format."""
    if name not in KINDS:
        raise ValueError(f"it holds a {name!r} that this version does not know")
    return KINDS[name].build(_ADDED.get(name, {}) | fields)
