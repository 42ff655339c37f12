"""The faces that a model's roots and logarithms imply: √x is not defined below 0, so paths stay above it.

A face is implied where the model is undefined everywhere beyond some value of one variable, whatever the other
variables and the parameters. Beyond any other edge, such as that of √(N − S − I), a root counts as 0.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from ..arrays import real_dtype
from ..tracing import compiling
from ..tracing.program import Program, numbers
from ..tracing.roots import is_undefined
from ..tracing.tracers import eagerly, known_values, with_stand_ins

Faces = Float[np.ndarray, "2 dim"]

_POINTS = 64  # on a line at once. Each round narrows a face by this factor.
_ROUNDS = 18  # They narrow it from a distance of 1e12 to the rounding of a number of 1e-4.
_NEAREST, _FARTHEST = 1e-6, 1e12  # distances at which a face is looked for
_DIGITS = {"float64": 12, "float32": 5}  # to which a face is rounded, so that one at 1 lies at 1 exactly
_AT_ZERO = 1e-15  # A face this near to 0 is there.


def implied_faces(programs: list[Program], params: PyTree, stated: Faces) -> Faces:
    """The `stated` faces, moved in to those that these functions of `(t, x, params)` imply."""
    values = known_values(([program.constants for program in programs], numbers(params)))
    is_parameter = [program.traced for program in programs], [True] * len(values[1])
    values = with_stand_ins(values, 1)
    others = jax.tree.map(lambda value, varies: _changed(np.asarray(value)) if varies else value, values, is_parameter)
    with eagerly():
        first, second = (_faces(programs, inputs, stated, which) for which, inputs in enumerate((values, others)))
    found = np.where(first == second, first, stated)
    return np.stack([np.maximum(found[0], stated[0]), np.minimum(found[1], stated[1])])


def _changed(value: np.ndarray) -> np.ndarray:
    """Another value of a parameter, with the same sign."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return np.where(value == 0, 0.01, 0.93 * value).astype(value.dtype)


def _faces(programs: list[Program], inputs: PyTree, stated: Faces, which: int) -> Faces:
    """The faces on the lines along the axes through one point at which the model is defined."""
    dim, dtype, (constants, params) = stated.shape[1], real_dtype(), inputs
    programs = [Program(own, program.code, program.traced) for own, program in zip(constants, programs, strict=True)]
    undefined = lambda x: np.asarray(_undefined(programs, x.reshape(-1, dim).astype(dtype), params)).reshape(
        x.shape[:-1]
    )
    candidates = np.clip(_candidates(2 * dim * _POINTS, dim), *stated)
    if len(defined := candidates[~undefined(candidates)]) <= which:
        return stated
    base = defined[which]

    def undefined_at(positions: Float[np.ndarray, "2 dim points"]) -> Bool[np.ndarray, "2 dim points"]:
        return undefined(np.where(np.eye(dim, dtype=bool)[:, None], positions[..., None], base))

    outward = np.array([-1, 1])[:, None, None]
    positions = base[:, None] + outward * np.append(0, np.geomspace(_NEAREST, _FARTHEST, _POINTS - 1))
    beyond = undefined_at(positions)
    is_face = beyond[..., -1] & (beyond[..., 1:] >= beyond[..., :-1]).all(-1)
    for _ in range(_ROUNDS if is_face.any() else 0):
        first = np.maximum(beyond.argmax(-1), 1)[..., None]
        inner, outer = (np.take_along_axis(positions, first - k, -1)[..., 0] for k in (1, 0))
        positions = np.linspace(inner, outer, _POINTS, axis=-1)
        beyond = undefined_at(positions)
    rounded = np.vectorize(lambda x: 0.0 if abs(x) < _AT_ZERO else float(f"{x:.{_DIGITS[dtype.name]}g}"))
    return np.where(is_face, rounded(positions[..., 0]), stated)


def _candidates(count: int, dim: int) -> Float[np.ndarray, "count dim"]:
    """Points of all sizes. The first half are positive, and the first few lie between 0 and 1."""
    rng, spread = np.random.default_rng(0), np.linspace(0, 6, count)[:, None]
    signs = np.where(np.arange(count)[:, None] < count // 2, 1, rng.choice([-1, 1], (count, dim)))
    return signs * rng.uniform(0.1, 0.5, (count, dim)) * 10 ** (spread * rng.uniform(-1, 1, (count, dim)))


@compiling.jit
def _undefined(programs: list[Program], x: Float[Array, "points dim"], params: PyTree) -> Bool[Array, " points"]:
    at = lambda x: jnp.stack([is_undefined(program, jnp.zeros((), x.dtype), x, params) for program in programs]).any()
    return jax.vmap(at)(x)
