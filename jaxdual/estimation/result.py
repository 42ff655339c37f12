"""The result of a fit, and its printed summary."""

import dataclasses
import statistics
import textwrap

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from ..arrays import AnyArray, namespace
from ..data.rows import list_rows
from ..model.sde import SDE
from ..tracing import tracers
from . import diagnostics
from .parameters import covers, is_real, label_of, name_of
from .profile import Profile, Profiler
from .routes import FitPlan
from .status import CAUSES, Code, Status
lazy from ..filtering.plan import FilterPlan

_TITLES = {
    "dual": "quasi-likelihood on exact moments",
    "euler": "Euler quasi-likelihood",
    "exact": "exact maximum likelihood",
    "gaussian": "the Gaussian filter's approximate likelihood",
    "gmm": "generalised method of moments",
}
_WIDTH = 78  # characters of the table
_FEW_PER_PARAMETER = 20  # transitions, below which the normal approximation is rough


class StoredModel(eqx.Module):
    """What a file keeps of a fitted model."""

    params: PyTree
    name: str | None = eqx.field(static=True)


class Estimate(eqx.Module):
    """What `jd.estimate` found. It prints as a table. Under `vmap` every array gains the batch axis.

    Where `ok` is false, the estimates, their errors, the likelihood and the residuals are NaN.

    Attributes:
        stderr: a pytree like `params`: 0 if fixed, and NaN at a bound. Standard errors have the sandwich form, or
            with a filter come from the observed information.
        covariance: of the free parameters, in the order of `names`.
        log_likelihood: for whole states, given each series' first. It is Gaussian unless the method is "exact".
        transitions: how many rows were predicted from earlier ones.
        omitted: how many more were left out, since their conditional moments could not be vouched for.
        residuals: shape `(rows, width)`, series end to end: each observation less its conditional mean, whitened by
            its conditional covariance, or with a filter divided by its own deviation. NaN where there is none.
        times, starts: the time and state from which each residual's transition began; with a filter, its own time
            and its predicted mean.
        residuals_of: "states" or "observations"; or, for a general density, "updates" of the state's mean.
        unexplained: shape `(rows,)`, true at each observation that the model can't explain, even if the fit failed.
        j_statistic, j_dof: Hansen's J and its degrees of freedom for "gmm", else `None`.
        moment_error: a bound, in standard errors, on how far numerical error moves the estimates.
        plan: the plan of those, to pass to fits under `jit` or `vmap`.
        steps: evaluations of the criterion, after the start.
        last: the free parameters where the optimiser stopped, even if the fit failed.
        names: the names of the free parameters.
        lengths: the number of rows in each series.
    """

    model: SDE | StoredModel
    stderr: PyTree
    covariance: Float[AnyArray, "*batch free free"]
    log_likelihood: Float[AnyArray, " *batch"]
    transitions: Int[AnyArray, " *batch"]
    omitted: Int[AnyArray, " *batch"]
    residuals: Float[AnyArray, "*batch rows dim"]
    times: Float[AnyArray, "*batch rows"]
    starts: Float[AnyArray, "*batch rows dim"]
    unexplained: Bool[AnyArray, "*batch rows"]
    j_statistic: Float[AnyArray, " *batch"] | None
    j_dof: Int[AnyArray, " *batch"] | None
    moment_error: Float[AnyArray, " *batch"]
    steps: Int[AnyArray, " *batch"]
    last: Float[AnyArray, "*batch free"]
    status: Code
    entangled: Bool[AnyArray, "*batch free"]
    method: str = eqx.field(static=True)
    plan: "FitPlan | FilterPlan | None" = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    lengths: tuple[int, ...] = eqx.field(static=True)
    profiler: Profiler | Profile | None = None
    residuals_of: str = eqx.field(static=True, default="states")

    @property
    def sde(self) -> SDE:
        """The fitted model, for `jd.simulate`, `jd.moments` and the rest."""
        if isinstance(self.model, StoredModel):
            raise ValueError(
                "This estimate was loaded from a file, which holds no functions, so it has no `sde`. Build the model "
                "again and put the estimates in it: sde.replace(**est.params)."
            )
        return self.model

    @property
    def params(self) -> PyTree:
        """The estimates, with the fixed parameters, as a pytree like the model's `params`."""
        return self.model.params

    @property
    def ok(self) -> Bool[AnyArray, " *batch"]:
        """Whether the fit converged to identifiable parameters, with accurate moments."""
        return self.status == int(Status.CONVERGED)

    @property
    def aic(self) -> Float[AnyArray, " *batch"]:
        """Akaike's criterion: 2 × free parameters − 2 × log-likelihood."""
        return 2 * len(self.names) - 2 * self.log_likelihood

    @property
    def bic(self) -> Float[AnyArray, " *batch"]:
        """Schwarz's criterion: log(transitions) × free parameters − 2 × log-likelihood."""
        xp = namespace(self.transitions)
        return xp.log(self.transitions.astype(self.log_likelihood.dtype)) * len(self.names) - 2 * self.log_likelihood

    @property
    def j_p_value(self) -> Float[AnyArray, " *batch"] | None:
        """The p-value of Hansen's test for "gmm". It is NaN with as many parameters as conditions."""
        if self.j_statistic is None or self.j_dof is None:
            return None
        tail = diagnostics.chi_squared_tail(self.j_statistic, self.j_dof)
        return namespace(tail).where(self.j_dof > 0, tail, np.nan)[()]

    @property
    def message(self) -> str:
        """Why the fit failed, or "Converged."; for a batch, how many members ended in each way."""
        status = np.asarray(self.status)
        if status.ndim:
            counts = zip(*np.unique(status, return_counts=True), strict=True)
            return "\n".join(f"{count} of {status.size}: {CAUSES[Status(code)]}" for code, count in counts)
        may_be_rounding = status in (Status.TIMES, Status.INACCURATE, Status.UNFINISHED, Status.UNIDENTIFIED)
        if may_be_rounding and self.last.dtype == np.float32:
            return f"{self._cause(Status(int(status)))} Or float32 may be too coarse: fit eagerly, or in float64."
        return self._cause(Status(int(status)))

    def _cause(self, status: Status) -> str:
        if status == Status.OUTLIERS:
            return f"{CAUSES[status]} {self.objection}"
        if status != Status.UNIDENTIFIED:
            return CAUSES[status]
        names = [name for name, flag in zip(self.names, np.asarray(self.entangled), strict=True) if flag]
        hidden = " The observations may not reveal a hidden state, or its scale." * (self.residuals_of != "states")
        if len(names) == 1:
            return f"{names[0]} is not identifiable: it has no effect on the fit.{hidden} Hold it with `fixed`."
        return (
            f"{', '.join(names[:-1])} and {names[-1]} are not identifiable: the data can't tell them apart.{hidden} "
            "Hold one with `fixed`, or use data that are more closely spaced or cover more time."
        )

    @property
    def omission(self) -> str:
        """What `omitted` means for this fit."""
        return (
            f"{self.omitted} of {self.omitted + self.transitions} transitions start where the model is too stiff to "
            "step or its paths blow up, and were left out. The log-likelihood and AIC cover only the rest."
        )

    @property
    def objection(self) -> str:
        """Names the `unexplained` rows, or is empty if there are none."""
        if not np.any(self.unexplained):
            return ""
        return (
            f"The model can't explain {list_rows(np.asarray(self.unexplained), self.lengths)} of `xs`. "
            "Correct any wrong record, or mark it as missing with NaN."
        )

    def without_functions(self) -> Estimate:
        """The estimate as a file holds it. Parameters in a class of the user's own become a dict by name."""
        params, stderr = self.params, self.stderr
        if not _is_plain(params):
            by_name = lambda tree: {name_of(path): p for path, p in jax.tree.leaves_with_path(tree) if is_real(p)}
            params, stderr = by_name(params), by_name(stderr)
        profile = None if np.ndim(self.status) else self._profile()
        return dataclasses.replace(self, model=StoredModel(params, self.model.name), stderr=stderr, profiler=profile)

    def confidence_interval(self, level: float = 0.95, *, profile: bool | None = None) -> PyTree:
        """A pytree like `params` whose leaves are `(lower, upper)`. An end that the data don't bound is infinite.

        Args:
            profile: whether to follow the profile likelihood, or to use the normal approximation. By default the
                profile is followed if the data are few for some parameter. Under `jit` and `vmap` it is not.
        """
        z = _quantile(level)
        normal = jax.tree.map(lambda p, s: p if s is None else (p - z * s, p + z * s), self.params, self.stderr)
        if profile is False or tracers.is_traced(self) or self.profiler is None:
            return normal
        ends = dict(zip(self.names, np.moveaxis(self._intervals(z, profile), -2, 0), strict=True))

        def of_leaf(path: jax.tree_util.KeyPath, leaf: PyTree, interval: PyTree) -> PyTree:
            if not is_real(leaf):
                return interval
            lower, upper = (np.array(end) for end in interval)
            for index in np.ndindex(np.shape(leaf)[np.ndim(self.status) :]):
                if (name := label_of(name_of(path), index)) in ends:
                    lower[..., *index], upper[..., *index] = np.moveaxis(ends[name], -1, 0)
            return lower[()], upper[()]

        return jax.tree.map_with_path(of_leaf, self.params, normal)

    def _profile(self, is_forced: bool | None = None) -> Profile | None:
        """Of a single estimate, if it needs one."""
        if not isinstance(self.profiler, Profiler):
            return self.profiler
        errors = np.diag(self.covariance) ** 0.5
        is_wanted = self.ok and (is_forced or self.profiler.is_needed(self.last, errors))
        return self.profiler.profile(self.last, errors) if is_wanted else None

    def _intervals(self, z: float, is_forced: bool | None = None) -> Float[np.ndarray, "*batch free 2"]:
        found = np.empty((*np.shape(self.last), 2), self.last.dtype)
        for index in np.ndindex(np.shape(self.status)):
            member = (
                jax.tree.map(lambda a, index=index: np.asarray(a)[index] if eqx.is_array(a) else a, self)
                if index
                else self
            )  # type: ignore[misc]
            found[index] = member._ends(z, member._profile(is_forced))
        return found

    def _ends(self, z: float, profile: Profile | None) -> Float[np.ndarray, "free 2"]:
        normal = np.asarray(self.last)[:, None] + z * np.outer(np.diag(self.covariance) ** 0.5, [-1, 1])
        return normal if profile is None else np.where(np.isnan(ends := profile.intervals(z)), normal, ends)

    def residual_tests(self) -> dict[str, diagnostics.PValue]:
        """P-values of the tests for "autocorrelation", "clustering", a wrong "drift" and a wrong "diffusion".

        The size of an update is not known, so for those there are only the first and the third.
        """
        tests = diagnostics.p_values(self.residuals, self.starts)
        return {name: tests[name] for name in ("autocorrelation", "drift")} if self.residuals_of == "updates" else tests

    def summary(self, level: float = 0.95) -> str:
        """A table of the estimates with their errors and intervals, and the tests of fit with their verdict."""
        title = f"{self.model.name or 'SDE'} by {_TITLES[self.method]}"
        if tracers.is_traced(self):
            return f"Estimate({title}, traced)"
        if np.ndim(self.status):
            return f"Estimates of {title}, batch shape {np.shape(self.status)}\n{self.message}"
        if not self.ok:
            stop = ", ".join(f"{name} = {value:.4g}" for name, value in zip(self.names, self.last, strict=True))
            return "\n".join([f"FAILED: {title}", _fill(self.message), _fill(f"It stopped at {stop}.")])
        counted = "Transitions" if self.residuals_of == "states" else "Rows"
        head = f"{counted} {self.transitions}   Log-likelihood {self.log_likelihood:.3f}   "
        head += f"AIC {self.aic:.3f}   BIC {self.bic:.3f}"
        rule, profile = "-" * _WIDTH, self._profile()
        ends = self._ends(_quantile(level), profile)
        notes = self._verdict() if profile is None else [*self._verdict(), self._profile_note(ends)]
        return "\n".join([title, head, rule, *self._table(level, ends), rule, *map(_fill, notes)])

    def __repr__(self) -> str:
        return self.summary()

    def _profile_note(self, ends: Float[np.ndarray, "free 2"]) -> str:
        unbounded = [name for name, pair in zip(self.names, ends, strict=True) if np.isinf(pair).any()]
        note = "The intervals follow the profile likelihood."
        return f"{note} The data don't bound {' or '.join(unbounded)}." if unbounded else note

    def _table(self, level: float, ends: Float[np.ndarray, "free 2"]) -> list[str]:
        width = max(14, *map(len, self.names))
        line = lambda name, cells: f"{name:<{width}}" + "".join(f"{cell:>16}" for cell in cells)
        lines = [line("", ["estimate", "std. error", f"[{(1 - level) / 2:.4g}", f"{(1 + level) / 2:.4g}]"])]
        errors = np.diag(self.covariance) ** 0.5
        for name, value, error, pair in zip(self.names, np.asarray(self.last), errors, ends, strict=True):
            cells = [
                "at its bound" if np.isnan(error) else f"{error:.4g}",
                *(f"{end:.4g}" for end in pair[~np.isnan(pair)]),
            ]
            lines.append(line(name, [f"{value:.6g}", *cells]))
        for path, leaf in jax.tree.leaves_with_path(self.params):
            name = name_of(path)
            if is_real(leaf) and np.size(leaf) == 1 and not any(covers(name, free) for free in self.names):
                lines.append(line(name, [f"{np.ravel(leaf)[0]:.6g}", "fixed"]))
        return lines

    def _verdict(self) -> list[str]:
        tests = self.residual_tests()
        lines = ["Residual tests (p): " + ", ".join(f"{name} {p:.2g}" for name, p in tests.items())]
        found = [diagnostics.MEANINGS[name] for name, p in tests.items() if p < diagnostics.LEVEL / len(tests)]
        if (j_p_value := self.j_p_value) is not None and self.j_dof:
            lines.append(f"Hansen's J = {self.j_statistic:.4g}, {self.j_dof} degrees of freedom, p {j_p_value:.2g}")
            if j_p_value < diagnostics.LEVEL:
                found.append("Hansen's test rejects the moment conditions")
        if found:
            lines.append(f"The model does not fit the data: {'; '.join(found)}. The estimates may be biased.")
        if self.residuals_of == "states" and diagnostics.shows_measurement_noise(np.asarray(self.residuals), tests):
            lines.append(diagnostics.NOISE_MEND)
        if self.objection:
            lines.append(self.objection)
        elif not found:
            lines.append(f"No test rejects the model, at a level of {diagnostics.LEVEL:.0%} for all together.")
        if self.omitted:
            lines.append(self.omission)
        if self.transitions < _FEW_PER_PARAMETER * len(self.names):
            lines.append("With so few transitions, the intervals and tests are only rough.")
        return lines


def _is_plain(tree: PyTree) -> bool:
    """Whether the tree is made of dicts, lists and tuples of numbers and strings."""
    if type(tree) in (dict, list, tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or eqx.is_array_like(tree) or isinstance(tree, str)


def _fill(text: str) -> str:
    return textwrap.fill(text, _WIDTH + 10)


def _quantile(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, got {level}.")
    return statistics.NormalDist().inv_cdf((1 + level) / 2)
