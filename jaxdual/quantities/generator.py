"""`jd.generator`."""

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..analysis.doubts import first_that_holds
from ..analysis.jumps import doubts_of_marks
from ..analysis.lattice import Lattice, powers_of_z
from ..analysis.reading import read
from ..arguments import as_count, check_choice, per_axis
from ..arrays import surely
from ..bases.generator import Generator
from ..bases.hermite import monic_generator
from ..model.equation import pose
from ..model.sde import SDE, as_model

_MOMENT_RTOL = 1e-4  # to which the moments of a random jump are held


def generator(
    sde: SDE,
    order: int,
    *,
    truncation: str = "axis",
    center: ArrayLike = 0.0,
    width: ArrayLike = 0.0,
    t: ArrayLike = 0.0,
) -> Generator:
    """The matrix of the dual equation of a polynomial model at time `t`: equation (13) of Sugishita and Ohkubo.

    The basis is the powers of x − center. With a `width` w it is the monic Hermite polynomials wⁿ Heₙ((x − center)/w),
    which those are at width 0. A solve uses the same matrix, with each polynomial scaled to norm 1.
    `truncation` bounds each exponent (`"axis"`) or their sum (`"total"`) by `order`.

    Example:
        >>> jd.generator(jd.models.ornstein_uhlenbeck(), order=2).dense().tolist()
        [[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [0.0, 0.0, -2.0]]
    """
    check_choice(truncation, "truncation", ("axis", "total"))
    equation, _ = pose(sde, lambda x: 0.0, t, t0=t, center=np.clip(0.0, *as_model(sde).domain))
    lattice = Lattice(sde.dim, as_count(order, "order", 0), truncation)
    reading = read(equation, per_axis(center, sde.dim, "center"), order=max(int(lattice.indices.sum(1).max()), 1))
    if reading.not_polynomial:
        raise ValueError(f"`sde` has no polynomial generator: {reading.not_polynomial}.")
    if doubt := first_that_holds(doubts_of_marks(equation, lattice.order, _MOMENT_RTOL)):
        raise ValueError(f"`sde` has no polynomial generator: {doubt.cause}. {doubt.mend}")
    widths = per_axis(width, sde.dim, "width")
    if surely(widths == 0).all():  # Monomials have far fewer bands.
        return jax.device_put(Generator.of(reading.terms, lattice, powers_of_z))
    return jax.device_put(monic_generator(reading.terms, lattice, widths))
