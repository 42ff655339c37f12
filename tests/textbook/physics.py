"""Particles, oscillators and spins, in the reduced units of their textbooks."""

import jax.numpy as jnp
import numpy as np

from .question import LOOSE, Question, constant, field

STRATONOVICH = dict(calculus="stratonovich")


def torque(m, h, damping=0.1):
    """The right side of the Landau–Lifshitz–Gilbert equation in the field h."""
    return -(jnp.cross(m, h) + damping * jnp.cross(m, jnp.cross(m, h))) / (1 + damping**2)


def kuramoto(t, phases):
    return jnp.array([-0.3, -0.1, 0.1, 0.3]) + 1.5 * jnp.sin(phases[None] - phases[:, None]).mean(1)


QUESTIONS = {
    "Kramers' particle in a double well": Question(
        field(lambda t, x, v: [v, x - x**3 - 0.5 * v]), constant(0.0, 0.2**0.5), [-1.0, 0.0], 3.0
    ),
    "Josephson junction, overdamped": Question(
        field(lambda t, phase: [0.8 - jnp.sin(phase)]), constant(0.7), [0.0], 10.0
    ),
    "stochastic resonance": Question(
        field(lambda t, x: [x - x**3 + 0.2 * jnp.cos(0.2 * t)]), constant(0.5), [-1.0], 30.0, steps=512
    ),
    "Risken's laser": Question(
        lambda t, e: (2 - e @ e) * e, constant(2**0.5, 2**0.5), [0.0, 0.0], 1.0, f=lambda e: e @ e, steps=256
    ),
    "Kubo oscillator": Question(
        field(lambda t, x, y: [-2 * y, 2 * x]),
        field(lambda t, x, y: [[-0.5 * y], [0.5 * x]]),
        [1.0, 0.0],
        4.0,
        f=lambda x: x[0],
        options=STRATONOVICH,
        exact=np.exp(-0.5) * np.cos(8),
    ),
    "active Brownian particle": Question(
        field(lambda t, x, y, angle: [3 * jnp.cos(angle), 3 * jnp.sin(angle), 0.0]),
        constant(0.44**0.5, 0.44**0.5, 0.32**0.5),
        [0.0, 0.0, 0.0],
        2.0,
        f=lambda x: x[0] ** 2 + x[1] ** 2,
        rtol=LOOSE,
        exact=4 * 0.22 * 2 + 2 * 9 / 0.16**2 * (0.32 - 1 + np.exp(-0.32)),
    ),
    "Brown's macrospin": Question(
        lambda t, m: torque(m, jnp.array([0.0, 0.0, 0.5 + m[2]])),
        lambda t, m: 0.05 * jnp.stack([torque(m, h) for h in np.eye(3)], 1),
        [0.6, 0.0, 0.8],
        5.0,
        f=lambda m: m[2],
        rtol=LOOSE,
        options=STRATONOVICH,
    ),
    "four Kuramoto oscillators": Question(
        kuramoto,
        lambda t, x: 0.3,
        [0.0, 0.5, 1.0, 1.5],
        4.0,
        f=lambda x: jnp.cos(x).mean() ** 2 + jnp.sin(x).mean() ** 2,
        rtol=LOOSE,
    ),
}
