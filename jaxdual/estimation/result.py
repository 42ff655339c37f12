"""The result of a fit, and its printed summary."""

import dataclasses
import textwrap

import equinox as eqx
import jax
import numpy as np
import scipy.special
from jaxtyping import Bool, Float, Int, PyTree

from ..arrays import AnyArray, namespace
from ..data.rows import list_rows
from ..model.sde import SDE
from ..tracing import tracers
from . import diagnostics
from .parameters import covers, is_real, name_of
from .routes import FitPlan
from .status import CAUSES, Code, Status

_TITLES = {
    "dual": "quasi-likelihood on exact moments",
    "euler": "Euler quasi-likelihood",
    "exact": "exact maximum likelihood",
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
        stderr: sandwich standard errors, a pytree like `params`: 0 if fixed, and NaN at a bound.
        covariance: of the free parameters, in the order of `names`.
        log_likelihood: conditional on each series' first observation. It is Gaussian unless the method is "exact".
        transitions: how many pairs of consecutive observations were used.
        omitted: how many more were left out, since their conditional moments could not be vouched for.
        residuals: shape `(rows, dim)`, series end to end: each observation less its conditional mean, whitened by
            its conditional covariance. NaN in first rows and gaps.
        times, starts: the time and state from which each residual's transition began.
        unexplained: shape `(rows,)`, true at each observation that the model can't explain, even if the fit failed.
        j_statistic, j_dof: Hansen's J and its degrees of freedom for "gmm", else `None`.
        moment_error: a bound, in standard errors, on how far the error of the conditional moments moves the estimates.
        plan: the plan of those moments, to pass to fits under `jit` or `vmap`.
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
    plan: FitPlan | None = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    lengths: tuple[int, ...] = eqx.field(static=True)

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
        if len(names) == 1:
            return f"{names[0]} is not identifiable: it has no effect on the fit. Hold it with `fixed`."
        return (
            f"{', '.join(names[:-1])} and {names[-1]} are not identifiable: the data can't tell them apart. "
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
        return dataclasses.replace(self, model=StoredModel(params, self.model.name), stderr=stderr)

    def confidence_interval(self, level: float = 0.95) -> PyTree:
        """A pytree like `params` whose leaves are `(lower, upper)`, from the normal approximation."""
        z = _quantile(level)
        return jax.tree.map(lambda p, s: p if s is None else (p - z * s, p + z * s), self.params, self.stderr)

    def residual_tests(self) -> dict[str, diagnostics.PValue]:
        """P-values of the tests for "autocorrelation", "clustering", a wrong "drift" and a wrong "diffusion"."""
        return diagnostics.p_values(self.residuals, self.starts)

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
        head = f"Transitions {self.transitions}   Log-likelihood {self.log_likelihood:.3f}   "
        head += f"AIC {self.aic:.3f}   BIC {self.bic:.3f}"
        rule = "-" * _WIDTH
        return "\n".join([title, head, rule, *self._table(level), rule, *map(_fill, self._verdict())])

    def __repr__(self) -> str:
        return self.summary()

    def _table(self, level: float) -> list[str]:
        z, width = _quantile(level), max(14, *map(len, self.names))
        line = lambda name, cells: f"{name:<{width}}" + "".join(f"{cell:>16}" for cell in cells)
        lines = [line("", ["estimate", "std. error", f"[{(1 - level) / 2:.4g}", f"{(1 + level) / 2:.4g}]"])]
        for name, value, error in zip(self.names, np.asarray(self.last), np.diag(self.covariance) ** 0.5, strict=True):
            cells = [f"{number:.4g}" for number in (error, value - z * error, value + z * error)]
            lines.append(line(name, [f"{value:.6g}", *(["at its bound"] if np.isnan(error) else cells)]))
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
    return float(scipy.special.ndtri((1 + level) / 2))
