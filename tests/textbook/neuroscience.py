"""Neurons and populations of them. Potentials are in millivolts."""

import jax
import jax.numpy as jnp

from .question import LOOSE, Question, constant, field


def morris_lecar(t, v, w):
    calcium, potassium = (1 + jnp.tanh((v + 1.2) / 18)) / 2, (1 + jnp.tanh((v - 2) / 30)) / 2
    current = 60 - 4.4 * calcium * (v - 120) - 8 * w * (v + 84) - 2 * (v + 60)
    return [current / 20, 0.04 * jnp.cosh((v - 2) / 60) * (potassium - w)]


def hodgkin_huxley(t, v, m, h, n):
    gate = lambda opening, closing, share: opening * (1 - share) - closing * share
    return [
        1.0 - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4),
        gate(0.1 * (v + 40) / (1 - jnp.exp(-(v + 40) / 10)), 4 * jnp.exp(-(v + 65) / 18), m),
        gate(0.07 * jnp.exp(-(v + 65) / 20), 1 / (1 + jnp.exp(-(v + 35) / 10)), h),
        gate(0.01 * (v + 55) / (1 - jnp.exp(-(v + 55) / 10)), 0.125 * jnp.exp(-(v + 65) / 80), n),
    ]


def wilson_cowan(t, e, i):
    return [
        -e + (1 - e) * jax.nn.sigmoid(1.3 * (16 * e - 12 * i + 1.25 - 4)),
        -i + (1 - i) * jax.nn.sigmoid(2 * (15 * e - 3 * i - 3.7)),
    ]


def wong_wang(t, s):
    excess = 270 * (0.2609 * s - 0.0497 * s[::-1] + 0.3255 + 0.0156 * jnp.array([1.128, 0.872])) - 108
    return -s / 0.1 + (1 - s) * 0.641 * excess / (1 - jnp.exp(-0.154 * excess))


def jansen_rit(t, y0, y1, y2, y3, y4, y5):
    rate = lambda v: 5 / (1 + jnp.exp(0.56 * (6 - v)))
    return [
        y3,
        y4,
        y5,
        325 * rate(y1 - y2) - 200 * y3 - 1e4 * y0,
        325 * (220 + 108 * rate(135 * y0)) - 200 * y4 - 1e4 * y1,
        1100 * 33.75 * rate(33.75 * y0) - 100 * y5 - 2500 * y2,
    ]


def point_conductance(t, v, excitation, inhibition):
    current = -15.6 * (v + 80) - excitation * v - inhibition * (v + 75)
    return [current / 346, (12 - excitation) / 2.7, (57 - inhibition) / 10.5]


QUESTIONS = {
    "FitzHugh–Nagumo": Question(
        field(lambda t, v, w: [v - v**3 / 3 - w + 0.5, 0.08 * (v + 0.7 - 0.8 * w)]),
        constant(0.15, 0.0),
        [-1.2, -0.6],
        10.0,
    ),
    "Morris–Lecar": Question(field(morris_lecar), constant(0.5, 0.0), [-40.0, 0.06], 100.0),
    "Hodgkin–Huxley below threshold": Question(
        field(hodgkin_huxley), constant(0.3, 0.0, 0.0, 0.0), [-65.0, 0.053, 0.596, 0.318], 20.0, rtol=LOOSE, steps=512
    ),
    "Wilson–Cowan": Question(field(wilson_cowan), constant(0.01, 0.01), [0.2, 0.1], 5.0),
    "Wong–Wang decision": Question(wong_wang, constant(0.05, 0.05), [0.1, 0.1], 1.0, f=lambda s: s[0] - s[1]),
    "Jansen–Rit column": Question(
        field(jansen_rit),
        constant(0.0, 0.0, 0.0, 0.0, 100.0, 0.0),
        [0.11, 24.0, 16.0, 0.0, 0.0, 0.0],
        0.1,
        f=lambda y: y[1] - y[2],
        rtol=LOOSE,
    ),
    "theta neuron": Question(
        field(lambda t, angle: [1 - jnp.cos(angle) + 0.1 * (1 + jnp.cos(angle))]),
        field(lambda t, angle: [0.3 * (1 + jnp.cos(angle))]),
        [0.0],
        10.0,
        options=dict(calculus="stratonovich"),
        steps=256,
    ),
    "Destexhe's point conductances": Question(
        field(point_conductance),
        constant(0.0, 3 * (2 / 2.7) ** 0.5, 6.6 * (2 / 10.5) ** 0.5),
        [-65.0, 12.0, 57.0],
        50.0,
        rtol=LOOSE,
    ),
}
