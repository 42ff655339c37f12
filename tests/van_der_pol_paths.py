"""Long van der Pol series without the library. With unit noise x₁ strays past 50, where explicit steps blow up."""

import jax
import jax.numpy as jnp
import numpy as np


def draw(epsilon, nu, gap, length, count, seed, step=0.005):
    """Shape `(count, length, 2)`, by Strang splitting: with one variable held, the other is Gaussian."""
    steps = round(gap / step)
    h, growth = gap / steps, lambda y: jnp.where(y == 0, 1, jnp.expm1(y) / y)

    def advance(x, z):
        middle = x[0] + h / 2 * x[1] + nu * (h / 2) ** 0.5 * z[0]
        rate = epsilon * (1 - middle**2) * h
        speed = x[1] * jnp.exp(rate) - middle * h * growth(rate) + nu * jnp.sqrt(h * growth(2 * rate)) * z[1]
        return (middle + h / 2 * speed + nu * (h / 2) ** 0.5 * z[2], speed), None

    def observe(x, key):
        return jax.lax.scan(advance, x, jax.random.normal(key, (steps, 3, count)))[0], jnp.stack(x, -1)

    keys = jax.random.split(jax.random.key(seed), length)
    return np.asarray(jax.lax.scan(observe, (jnp.ones(count),) * 2, keys)[1]).swapaxes(0, 1)
