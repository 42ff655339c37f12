"""A state-space model: the SDE, how it is observed, and the law of its first state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from ..arguments import per_axis
from ..arrays import Flag, surely
from ..data.dates import TimeUnit
from ..data.record import Record, Row, record_of
from ..data.rows import Columns, Rows, list_rows, place, read, width_of
from ..data.turns import unwrapped
from ..model.dynamics import State
from ..model.normal import Normal
from ..model.observations import Density, Exact, Gaussian, Observation, Poisson
from ..model.sde import SDE
from ..sampling.faces import ends
from ..tracing.degrees import degree_in_state
from ..tracing.mistakes import explained
from ..tracing.program import Program, trace
from ..tracing.tracers import is_traced, known_values

Initial = ArrayLike | Normal | Callable[[PyTree], Any] | None


class Form(NamedTuple):
    """What the operations of a model say about it, whatever its parameters."""

    moves_linearly: bool  # a drift that is affine in the state, a noise that doesn't read it, and no faces
    has_plain_noise: bool  # the last two alone, so that the steps of a path have order 2
    is_seen_linearly: bool  # an affine mean, with additive normal noise
    is_told_by_means: bool  # whether a row tells of the state through its mean alone, or nearly so
    varies: bool  # whether the drift or the noise reads the time
    is_bounded: (
        bool  # whether a face absorbs, the axis is a ring or paths jump, which `bounded.py` follows in 1 dimension
    )

    @property
    def is_linear(self) -> bool:
        return self.moves_linearly and self.is_seen_linearly

    @property
    def is_exactly_solvable(self) -> bool:
        """Whether a gap of any length is taken without steps."""
        return self.is_linear and not self.varies


class StateSpace(eqx.Module):
    """The three parts, checked and traced. They share `sde.params`.

    For a model `with_jumps`, `sde` is the diffusion that matches them. It serves to find where the states are.
    """

    sde: SDE
    observation: Observation
    initial: Program | None  # from the parameters to the mean and covariance of the first state
    form: Form = eqx.field(static=True)
    with_jumps: SDE | None = None

    @property
    def process(self) -> SDE:
        """The model itself."""
        return self.sde if self.with_jumps is None else self.with_jumps._with(params=self.params)

    @property
    def dim(self) -> int:
        return self.sde.dim

    @property
    def params(self) -> PyTree:
        return self.sde.params

    def at(self, params: PyTree) -> StateSpace:
        """With other parameters, unchecked."""
        return dataclasses.replace(self, sde=self.sde._with(params=params))

    def log_density(self, row: Row, x: State) -> Float[Array, ""]:
        return self.observation.log_density(row.y, row.seen, row.time, x, self.params)


class Observed(NamedTuple):
    """A model with its data."""

    space: StateSpace
    rows: Rows
    record: Record

    def without_derivatives(self) -> Observed:
        """Under an eager `grad` this leaves plain values, on which a search can run."""
        return self._replace(space=known_values(self.space), record=known_values(self.record))

    @property
    def is_conditional(self) -> bool:
        """Whether the data are the states themselves, so that first rows are conditioned on."""
        is_never_seen = surely(~self.record.rows.seen.any(0)).any()
        return isinstance(self.space.observation, Exact) and self.space.initial is None and not is_never_seen

    @property
    def is_admitted(self) -> Flag:
        """Whether the observation can give every entry."""
        return (self.space.observation.admits(self.record.rows.y) | ~self.record.rows.seen).all()

    @property
    def is_sound(self) -> Flag:
        """False for the mistakes that raise where values are known."""
        return self.space.sde.valid() & self.record.is_orderly & self.is_admitted & (self.record.count > 0)


def pose(
    sde: SDE,
    ts: Any,
    ys: Any,
    observation: Observation | None,
    initial: Initial,
    time_unit: TimeUnit | None,
    name: str = "ys",
) -> Observed:
    """Check the arguments of a verb against each other. `name` is what the verb calls its data."""
    if not isinstance(observation, Observation | None):
        raise TypeError(
            f"`observation` must come from jd.observe, such as jd.observe.gaussian, got {observation!r:.80}."
        )
    sde = sde.staged()
    if observation is None:
        observation, columns = Exact(), Columns.of_state(sde.dim, name)
    else:
        given = width_of(ts, ys)
        width = observation.width(sde) or given
        columns = Columns(width, name, f"The observation gives {width} for each row.", is_strict=True)
    rows = read(ts, ys, columns, time_unit)
    is_on_a_line = fits_a_line(sde)
    if sde.rim.absorbing.any() and not (is_on_a_line or sde.has_counts):
        raise ValueError(
            "With an absorbing face, a likelihood needs a model in 1 dimension that doesn't read the time. If the data "
            "stay far from the face, leave `boundary` out; for times of exit, use the density of jd.first_passage."
        )
    # Other filters follow a periodic variable with its turns counted. An observation still reads it wrapped.
    unrolled = sde if is_on_a_line else sde.unrolled().staged()
    if isinstance(observation, Exact):
        rows, sde = rows if is_on_a_line else unwrapped(rows, sde.rim), unrolled
    observation, sde = observation.staged(sde, columns.width), unrolled
    _check(observation, sde, rows, name)
    with_jumps = None if sde.jumps is None else sde.for_paths()._with(params=None)
    first_law, form = _staged_initial(initial, sde), _form(sde, observation)
    return Observed(
        StateSpace(sde.as_diffusion().for_paths(), observation, first_law, form, with_jumps), rows, record_of(rows)
    )


def fits_a_line(sde: SDE) -> bool:
    """Whether a line of elements can follow a staged model."""
    return sde.dim == 1 and not sde.varies and not sde.has_counts and (sde.jumps is None or sde.jumps.marks <= 1)


def _form(sde: SDE, observation: Observation) -> Form:
    degree = lambda program: degree_in_state(program, sde.dim, sde.params)
    is_additive = isinstance(observation, Gaussian) and degree(observation.scale) == 0
    has_plain_noise = not np.isfinite(sde.domain).any() and degree(sde.diffusion) == 0 and sde.jumps is None
    return Form(
        moves_linearly=has_plain_noise and degree(sde.drift) <= 1,
        has_plain_noise=has_plain_noise,
        is_seen_linearly=isinstance(observation, Gaussian) and is_additive and degree(observation.mean) <= 1,
        is_told_by_means=is_additive or isinstance(observation, Poisson),
        varies=sde.varies,
        is_bounded=fits_a_line(sde) and (sde.jumps is not None or not sde.rim.only_reflects),
    )


def _staged_initial(initial: Initial, sde: SDE) -> Program | None:
    if initial is None:
        return None

    def moments(law: Any) -> tuple[Any, Any]:
        law = law if isinstance(law, Normal) else Normal(per_axis(law, sde.dim, "initial"), 0.0)
        return law.moments(sde.dim)

    def of_params(params: PyTree) -> tuple[Any, Any]:
        with explained("`initial`"):
            return moments(initial(params) if callable(initial) else initial)

    mean, (lower, upper) = of_params(sde.params)[0], ends(sde)
    if surely((mean < lower) | (mean > upper)).any():
        raise ValueError(f"`initial` must lie in the model's domain {sde.domain}, but is centred on {mean}.")
    if sde.has_counts and not callable(initial) and not isinstance(initial, Normal):
        sde.check_starts(0.0, mean)
    return trace(of_params, sde.params)


def _check(observation: Observation, sde: SDE, rows: Rows, name: str) -> None:
    """Refuse known data that the observation can't have given."""
    if is_traced(rows.xs):
        return
    ys = np.asarray(jax.device_get(rows.xs))
    seen, demand = ~np.isnan(ys), observation.demand
    with np.errstate(invalid="ignore"):
        wrong = seen & ~np.asarray(observation.admits(ys))
    if isinstance(observation, Exact) and not wrong.any():
        lower, upper = ends(sde)
        wrong, demand = (ys < lower) | (ys > upper), f"within the model's domain {sde.domain}"
        if sde.has_counts and not wrong.any():
            wrong, demand = seen & (ys % 1 != 0), "a whole count, and not a fractional one"
    if wrong.any():
        row, entry = np.argwhere(wrong)[0]
        raise ValueError(
            f"`{name}` holds {ys[row, entry]:g} at {place(int(row), rows.lengths)}, but an observation must be "
            f"{demand}. Correct it, or mark it as missing with NaN."
        )
    if not seen.any():
        raise ValueError(f"`{name}` holds no observation: every entry is missing.")
    is_partial = seen.any(1) & ~seen.all(1)
    if isinstance(observation, Density) and is_partial.any():
        assert isinstance(observation.function, Program)
        if observation.function.output_shapes.size == 1:
            raise ValueError(
                f"`{name}` is partly missing at {list_rows(is_partial, rows.lengths)}, but the log density is that of "
                "a whole row. Return one for each entry, or mark all of such a row as missing."
            )
