"""The generator along one axis of a mesh: by discontinuous elements between walls, or by waves round a ring.

The elements follow Arnold's interior penalty method for the noise, and upwind fluxes for the drift. Their nodes lie
inside them, so no coefficient is read at a jump. The values on the two walls are states of the chain like any other.

A line is built in NumPy where it is known. A check's has the shapes of the solution's, with some nodes or waves left
idle, so that one compiled program serves both.
"""

import abc
import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ..arrays import AnyArray, beside, matmul, namespace
from .elements import Elements, Rule, rule_of

OnLines = Float[Array, "*lines nodes"]
Matrices = Float[Array, "*lines nodes nodes"]
Matrix = Float[AnyArray, "nodes nodes"]
Pair = Bool[AnyArray, " 2"]  # for the lower and the upper wall

# The penalty on a jump, where 2 is the least that is stable. A far larger one keeps the error of an element that
# holds a singularity out of its neighbour.
_PENALTY, _TIGHT_PENALTY = 2.25, {"float64": 2e4, "float32": 300.0}
_WAVES_PER_NODE = 0.6  # Waves need fewer nodes than the elements on which their result is stored.
_DAMPING_POWER = 16  # of the wave number, with which the shortest waves are damped where no noise does it
_ERASING = 100  # times the fastest rate, at which a check's idle waves decay


class Conditions(NamedTuple):
    """Those at the two walls. A wall that has none of these flags reflects."""

    catches: Pair  # The drift carries paths onto it.
    drains: Pair  # So does the noise.
    is_free: Pair  # The noise vanishes there, and the equation needs no condition.


class Line(eqx.Module):
    """The nodes of one axis, and the matrices that act on values there."""

    elements: Elements
    nodes: Float[AnyArray, " nodes"]
    weights: Float[AnyArray, " nodes"]  # of the quadrature. A wall and an idle node have none.
    stored: Float[AnyArray, "values nodes"]  # gives the values of a `Piecewise`
    size: int = eqx.field(static=True)  # the nodes of one element

    @abc.abstractmethod
    def exact_reading(self, x: Float[AnyArray, " points"]) -> Float[Array, "points nodes"]:
        """The weights that give a function at `x` from its values."""

    @abc.abstractmethod
    def generator(self, drift: OnLines, diffusivity: OnLines, walls: Conditions) -> Matrices:
        """drift × d/dx + diffusivity × d²/dx², on each line."""

    @abc.abstractmethod
    def slope(self, drains: Pair) -> Matrix:
        """d/dx, for the mixed derivatives."""

    @property
    def count(self) -> int:
        return len(self.nodes)

    @property
    def side(self) -> Int[np.ndarray, " nodes"]:
        """0 on the lower wall, 1 on the upper one, and −1 elsewhere."""
        return np.full(self.count, -1)

    @property
    def blocks(self) -> Int[np.ndarray, "blocks size"]:
        """The nodes in blocks that touch only their neighbours. Spare places hold `count`."""
        return np.arange(self.count)[None]

    @property
    def traces(self) -> Float[AnyArray, "2 blocks size traces"]:
        """Orthonormal columns that span all that the block before, and the block after, read of each block."""
        return np.zeros((2, *self.blocks.shape, 1), self.nodes.dtype)

    @property
    def central_node(self) -> int:
        """One near the middle that is never idle."""
        return 1 + (self.count - 2) // self.size // 2 * self.size

    @property
    def is_idle(self) -> Bool[AnyArray, " nodes"]:
        return (self.weights == 0) & (self.side < 0)

    def reading(self, x: Float[AnyArray, " points"]) -> Float[Array, "points nodes"]:
        """The same for the function as it is stored."""
        return matmul(self.elements.reading(self.size, x), self.stored)

    def on_walls(self, pair: Pair) -> Bool[Array, " nodes"]:
        """A flag for the lower and the upper wall, laid out along the nodes."""
        return ((self.side == 0) & pair[0]) | ((self.side == 1) & pair[1])


class Broken(Line):
    """Polynomials that are joined by fluxes. If it `is_closed`, the last element joins the first, and not the wall."""

    below: Float[AnyArray, "edges nodes"]  # gives a function just below each edge; beyond a wall, the wall's value
    above: Float[AnyArray, "edges nodes"]
    mobility: Float[AnyArray, " nodes"]  # one over the weights. A wall is a layer as thin as its element resolves.
    penalty: Float[AnyArray, " edges"]
    gradient: Matrix  # within each element
    # The first and the second derivative where the walls reflect, and what each wall adds to them if it drains.
    # The second has two more parts, for walls that are free.
    first: Float[AnyArray, "3 nodes nodes"]
    second: Float[AnyArray, "5 nodes nodes"]
    at_ends: Float[AnyArray, "2 elements size 2"]  # They span the value and the slope at each end of an element.
    is_closed: bool = eqx.field(static=True)
    is_one_block: bool = eqx.field(static=True)

    @staticmethod
    def of(elements: Elements, rule: Rule, is_closed: bool, is_singular: Pair) -> Broken:
        """Where a wall `is_singular`, so is the solution in the element beside it."""
        xp, count, size, dtype = namespace(elements, rule), elements.number, len(rule.nodes), rule.nodes.dtype
        by_element = functools.partial(_by_element, count)
        stretch = elements.stretch(rule.nodes)
        weights = xp.pad((stretch * rule.weights[None]).ravel(), 1)
        inverse = xp.where(weights > 0, 1 / xp.where(weights > 0, weights, 1), 0)
        gradient = by_element(rule.derivative[None] / stretch[..., None])
        stiffness = by_element(
            matmul(rule.derivative.T[None] * (rule.weights[None] / stretch)[:, None], rule.derivative)
        )

        starts, ends = (xp.pad(xp.kron(np.eye(count, dtype=dtype), row[None]), ((0, 0), (1, 1))) for row in rule.ends)
        walls = np.eye(count * size + 2, dtype=dtype)[[0, -1]]
        below = xp.roll(ends, 1, 0) if is_closed else xp.concatenate([walls[:1], ends])
        above = starts if is_closed else xp.concatenate([starts, walls[1:]])
        groups = _groups(len(below), is_closed).astype(dtype)
        shares = groups[0] / 2 + groups[1:].sum(0)  # of each side in the mean at an edge. At a wall one side counts.
        finest = matmul(below**2 + above**2, inverse)
        numbers = np.arange(len(below))
        is_tight = ((numbers == 1) & is_singular[0]) | ((numbers == count - 1) & is_singular[1])
        penalty = xp.where(is_tight, _TIGHT_PENALTY[dtype.name], _PENALTY).astype(dtype) * shares**2 * finest
        jump = above - below
        mean = shares[:, None] * (below + above)
        mean_slope = matmul(mean, gradient)

        over_groups = lambda left, right: matmul(left.T[None] * groups[:, None], right)
        only_first = np.eye(3, 1, dtype=dtype)[..., None]
        across = over_groups(mean_slope, jump) + over_groups(jump, mean_slope + penalty[:, None] * jump)
        freed = over_groups(mean * (groups[1] - groups[2])[:, None], mean_slope)
        return Broken(
            elements=elements,
            nodes=xp.concatenate([elements.edges[:1], elements.position(rule.nodes).ravel(), elements.edges[-1:]]),
            weights=weights,
            stored=by_element(xp.broadcast_to(rule.stored, (count, size, size))) + walls.T @ walls,
            size=size,
            below=below,
            above=above,
            mobility=inverse + walls[0] * finest[0] + walls[1] * finest[-1],
            penalty=penalty,
            gradient=gradient,
            first=only_first * gradient[None] + inverse[None, :, None] * over_groups(mean, jump),
            second=-inverse[None, :, None] * xp.concatenate([only_first * stiffness[None] + across, freed[1:]]),
            at_ends=_orthonormal(
                rule.ends[:, None], matmul(rule.ends[:, None, None] / stretch[None, :, None], rule.derivative)[:, :, 0]
            ),
            is_closed=is_closed,
            is_one_block=is_closed,
        )

    @property
    def side(self) -> Int[np.ndarray, " nodes"]:
        return np.concatenate([[0], np.full(self.count - 2, -1), [1]])

    @property
    def blocks(self) -> Int[np.ndarray, "blocks size"]:
        if self.is_one_block:
            return super().blocks
        found = np.full((self.elements.number + 2, self.size), self.count)
        found[1:-1] = np.arange(1, self.count - 1).reshape(-1, self.size)
        found[[0, -1], 0] = 0, self.count - 1
        return found

    @property
    def traces(self) -> Float[AnyArray, "2 blocks size traces"]:
        if self.is_one_block:
            return super().traces
        wall = np.zeros((2, 1, self.size, 2), self.nodes.dtype)
        wall[:, 0, 0, 0] = 1
        return jnp.concatenate([wall, self.at_ends, wall], 1)

    def exact_reading(self, x: Float[AnyArray, " points"]) -> Float[Array, "points nodes"]:
        return self.reading(x)

    def generator(self, drift: OnLines, diffusivity: OnLines, walls: Conditions) -> Matrices:
        """At an edge the drift takes the value from downstream, as far as the noise doesn't join the two sides."""
        below, above, groups = self.below, self.above, _groups(len(self.below), self.is_closed)
        speed_below, speed_above = drift @ below.T, drift @ above.T
        at_edges = functools.partial(beside, speed_below)
        joining = jnp.maximum(diffusivity @ (below + above).T, 0) / 2 * at_edges(self.penalty)
        damping = jnp.maximum(jnp.maximum(abs(speed_below), abs(speed_above)) / 2 - joining, 0)
        is_inner, is_catching = at_edges(groups[0]), at_edges((groups[1:] & walls.catches[:, None]).any(0))
        up = jnp.where(is_inner, speed_below / 2 + damping, jnp.where(is_catching & (speed_below > 0), speed_below, 0))
        down = jnp.where(
            is_inner, speed_above / 2 - damping, jnp.where(is_catching & (speed_above < 0), speed_above, 0)
        )

        on_lines = functools.partial(beside, drift[..., None])
        lifted = on_lines(below.T) * up[..., None, :] + on_lines(above.T) * down[..., None, :]
        return (
            drift[..., None] * on_lines(self.gradient)
            + diffusivity[..., None] * on_lines(_with_walls(self.second, jnp.append(walls.drains, walls.is_free)))
            + on_lines(self.mobility[:, None]) * (lifted @ (above - below))
        )

    def slope(self, drains: Pair) -> Matrix:
        return _with_walls(self.first, drains)


def _orthonormal(
    first: Float[AnyArray, "*pairs size"], second: Float[AnyArray, "*pairs size"]
) -> Float[Array, "*pairs size 2"]:
    xp, unit = namespace(first, second), lambda v: v / (v**2).sum(-1, keepdims=True) ** 0.5
    first, second = unit(first) + 0 * second, second / xp.abs(second).max(-1, keepdims=True)
    return xp.stack([first, unit(second - first * (first * second).sum(-1, keepdims=True))], -1)


def _groups(edges: int, is_closed: bool) -> Bool[np.ndarray, "3 edges"]:
    """The edges between two elements, the lower wall, and the upper one."""
    walls = np.eye(edges, dtype=bool)[[0, -1]] & (not is_closed)
    return np.vstack([~walls.any(0), walls])


def _with_walls(parts: Float[AnyArray, "parts nodes nodes"], flags: Bool[AnyArray, " parts-1"]) -> Matrix:
    """The first part, and those of the others that are flagged."""
    return functools.reduce(jnp.add, [jnp.where(flags[i], parts[1 + i], 0) for i in range(len(flags))], parts[0])


def _by_element(count: int, blocks: Float[AnyArray, "elements size size"]) -> Matrix:
    xp, is_same = namespace(blocks), np.eye(count, dtype=bool)[:, None, :, None]
    return xp.pad(xp.where(is_same, blocks[:, :, None], 0).reshape(count * blocks.shape[1], -1), 1)


class Waves(Line):
    """A Fourier series on a periodic axis, known by its values at evenly spaced nodes."""

    idle: Matrix  # projects on the waves that a check leaves out

    @staticmethod
    def of(elements: Elements, size: int, kept: Float[AnyArray, ""]) -> Waves:
        """With this share of the waves `kept`."""
        xp, (start, end), dtype = namespace(elements, kept), elements.edges[np.array([0, -1])], elements.edges.dtype
        count = round(_WAVES_PER_NODE * elements.number * size) | 1
        nodes = start + (end - start) * np.arange(count, dtype=dtype) / count
        waves, numbers = _waves(nodes, start, end - start, count), np.tile(np.arange(1, count // 2 + 1, dtype=dtype), 2)
        idle = 2 / count * matmul(xp.where((numbers > kept * (count // 2))[None], waves, 0), waves.T)
        places = xp.pad(elements.position(rule_of(size, dtype).nodes).ravel(), 1, "edge")
        stored = (1 + 2 * matmul(_waves(places, start, end - start, count), waves.T)) / count
        return Waves(elements, nodes, xp.full(count, (end - start) / count), stored, size, idle)

    def exact_reading(self, x: Float[AnyArray, " points"]) -> Float[Array, "points nodes"]:
        waves = lambda x: _waves(x, self.nodes[0], self.weights.sum(), self.count)
        return (1 + 2 * matmul(waves(x), waves(self.nodes).T)) / self.count

    def generator(self, drift: OnLines, diffusivity: OnLines, walls: Conditions) -> Matrices:
        numbers, rate = np.fft.fftfreq(self.count, 1 / self.count), 2 * np.pi / self.weights.sum()
        highest, fastest = rate * float(numbers.max()), abs(drift).max(-1, keepdims=True)
        damping = highest * jnp.maximum(fastest - highest * diffusivity.min(-1, keepdims=True), 0)
        erasing = _ERASING * highest * (fastest + highest * diffusivity.max(-1, keepdims=True))
        terms = (
            (drift, self.slope(walls.drains)),
            (diffusivity, rate**2 * self._multiplying(-(numbers**2))),
            (-damping, self._multiplying((numbers / numbers.max()) ** _DAMPING_POWER)),
            (-erasing, self.idle),
        )
        return functools.reduce(jnp.add, [field[..., None] * beside(field[..., None], part) for field, part in terms])

    def slope(self, drains: Pair) -> Matrix:
        return 2 * np.pi / self.weights.sum() * self._multiplying(1j * np.fft.fftfreq(self.count, 1 / self.count))

    def _multiplying(self, factors: np.ndarray) -> Matrix:
        """The matrix that multiplies each wave by its factor."""
        waves = np.fft.fft(np.eye(self.count), axis=0)
        return np.fft.ifft(factors[:, None] * waves, axis=0).real.astype(self.nodes.dtype)


def _waves(
    x: Float[AnyArray, " points"], start: AnyArray, period: AnyArray, count: int
) -> Float[Array, "points waves"]:
    """The cosines and then the sines."""
    xp = namespace(x, start, period)
    angles = 2 * np.pi * (x[:, None] - start) / period * np.arange(1, count // 2 + 1, dtype=x.dtype)[None]
    return xp.concatenate([xp.cos(angles), xp.sin(angles)], 1)
