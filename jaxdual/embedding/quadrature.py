"""Quadrature rules on a region and on a box of parameters."""

import functools
import math

import numpy as np
from jaxtyping import Float
lazy from scipy import special

from ..arrays import AnyArray, fetched, namespace, real_dtype
from ..bases.series import gauss_legendre
from ..model.region import Points, Region, to_unit_sphere


def kronecker(count: int, dim: int, skip: int = 0) -> np.ndarray:
    """Evenly spread points of the open unit cube: multiples of the square roots of primes, modulo 1."""
    sieve = np.arange(2, 30 + 12 * dim)
    primes = [n for n in sieve if np.all(n % sieve[: math.isqrt(n) - 1])][:dim]
    return (np.arange(skip + 1, skip + count + 1)[:, None] * np.sqrt(primes) + 0.5) % 1


@functools.lru_cache(maxsize=256)
def ball_rule(dim: int, count: int, variant: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """About `count` nodes in the unit ball, and weights by volume that sum to 1. Variants turn the directions.

    The radii are those of Gauss and Jacobi. With n of them, the rule is exact to degree 4n − 1 in one dimension
    (Gauss–Legendre) and in two (4n equal angles). From three on, directions are quasi-random, in opposite pairs.
    """
    shells = max(2, round({1: count / 2, 2: math.sqrt(count) / 2, 3: count ** (1 / 3) / 1.5}.get(dim, 4)))
    radii, weights = _radial_rule(dim, shells)
    if dim == 1:
        half = np.ones((shells, 1, 1))
    elif dim == 2:
        angles = np.pi * (np.arange(2 * shells) + kronecker(shells, 1, variant * shells)) / (2 * shells)
        half = np.stack([np.cos(angles), np.sin(angles)], -1)
    else:
        pairs = shells * -(-count // (2 * shells))
        half = special.ndtri(kronecker(pairs, dim, variant * 10**5)).reshape(shells, -1, dim)
        half /= np.linalg.norm(half, axis=-1, keepdims=True)
    nodes = radii[:, None, None] * np.concatenate([half, -half], 1)
    weights = np.repeat(weights, nodes.shape[1])
    return nodes.reshape(-1, dim), weights / weights.sum()


def _radial_rule(dim: int, shells: int) -> tuple[np.ndarray, np.ndarray]:
    """In one and two dimensions Gauss and Jacobi's rule is Legendre's, which needs no SciPy."""
    if dim == 1:
        nodes, weights = gauss_legendre(2 * shells)
        return nodes[shells:], weights[shells:]
    squares, weights = gauss_legendre(shells) if dim == 2 else special.roots_jacobi(shells, 0, dim / 2 - 1)
    return np.sqrt((squares + 1) / 2), weights


def box_rule(dim: int, count: int, variant: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """About `count` nodes in [−1, 1]^dim and their weights: Gauss–Legendre up to two dimensions, then quasi-random.

    Variant 0 is for fitting. In several dimensions it is quasi-random and crowds toward the faces, since on a product
    grid a unit could bend unseen between the few values that each axis has.
    """
    if dim > 1 and variant == 0:
        return np.cos(np.pi * kronecker(count, dim)), np.full(count, 1 / count)
    if dim > 2:
        return 2 * kronecker(count, dim, variant * 10**5) - 1, np.full(count, 1 / count)
    nodes, weights = gauss_legendre(math.ceil(count ** (1 / dim) - 1e-9) + variant)
    grid = np.indices((len(nodes),) * dim).reshape(dim, -1).T
    return nodes[grid], np.prod(weights[grid] / 2, 1)


def region_rule(region: Region, count: int, variant: int, focus: float) -> tuple[Points, Float[AnyArray, " points"]]:
    """Nodes in an ellipsoid cut to a box, and weights ∝ volume / (1 + focus·ρ²)² that sum to 1.

    ρ runs from 0 at the centre to 1 on the ellipsoid. Each ray of the ball's rule is stretched from a point well
    inside the region to its rim, so a cut wastes no nodes.
    """
    xp, region = namespace(region), fetched(region)
    # Lengths are in radii from the centre, so that the ellipsoid is the unit ball.
    corners = region.lower, region.upper, *region.corners
    lower, upper, low, high = ((corner - region.center) / region.radius for corner in corners)
    nearest, middle = xp.clip(xp.zeros_like(lower), lower, upper), (low + high) / 2
    origin = nearest + xp.minimum(1, to_unit_sphere(nearest, middle - nearest) / 2) * (middle - nearest)

    ball, weights = ball_rule(region.dim, count, variant)
    lengths = np.linalg.norm(ball, axis=1, keepdims=True)
    rays = ball / lengths * (high - low)[None] / 2
    to_faces = abs(xp.where(rays > 0, upper[None], lower[None]) - origin[None]) / xp.maximum(abs(rays), 1e-30)
    stretch = xp.minimum(to_unit_sphere(origin, rays), to_faces.min(-1))
    nodes = origin[None] + lengths * stretch[:, None] * rays
    weights = weights * (stretch / stretch.max()) ** region.dim / (1 + focus * (nodes**2).sum(1)) ** 2
    nodes = region.center[None] + region.radius[None] * nodes
    return nodes.astype(real_dtype()), (weights / weights.sum()).astype(real_dtype())
