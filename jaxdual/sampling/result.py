"""The result of `monte_carlo`."""

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ..tracing import tracers


class MonteCarlo(eqx.Module):
    """A sampled expectation.

    Attributes:
        value: the mean over paths. Its axes are those of the starting points, then time, then the observable's.
        error: a bound on the distance from `value` to the true expectation, for the noise and the step's bias together.
        stderr: the standard error of `value`. It leaves out the bias of the step.
        bias: the part of `error` that is due to the step. If it is most of `error`, lower `dt`; if not, add paths.
        failed: for each starting point, the number of paths that blew up or on which the observable was not finite.
        ok: for each starting point, whether the result can be trusted. Where it is false the numbers above are NaN.
        paths: the number of paths from each starting point.
    """

    value: Float[Array, "..."]
    error: Float[Array, "..."]
    stderr: Float[Array, "..."]
    bias: Float[Array, "..."]
    failed: Int[Array, "..."]
    ok: Bool[Array, "..."]
    paths: int = eqx.field(static=True)

    def __repr__(self) -> str:
        if tracers.is_traced(self) or not eqx.is_array(self.value):
            return f"MonteCarlo({self.paths} paths)"
        value, error, stderr = (
            np.array2string(np.asarray(a), threshold=6, edgeitems=2, formatter={"float_kind": form.format})
            for a, form in ((self.value, "{:.6g}"), (self.error, "{:.2g}"), (self.stderr, "{:.2g}"))
        )
        refused = "" if np.all(self.ok) else ", some refused"
        return f"MonteCarlo({value} ± {error}, stderr {stderr}, {self.paths} paths{refused})"
