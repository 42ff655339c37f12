"""Infections, between people and within one. Times are in days, except for measles."""

import jax.numpy as jnp

from .question import LOOSE, Question, field, langevin, proportional


def measles(t, s, e, i):
    contact = 1250 * (1 + 0.1 * jnp.cos(2 * jnp.pi * t))
    return [0.02 * 5e6, contact * s * i / 5e6, 0.02 * s, 365 / 8 * e, 365 / 5 * i]


def two_groups(t, young, ill_young, old, ill_old):
    return [
        young * (0.4 * ill_young + 0.1 * ill_old) / 5e4,
        0.2 * ill_young,
        old * (0.1 * ill_young + 0.2 * ill_old) / 5e4,
        0.2 * ill_old,
    ]


def varying_contact(t, s, i, log_beta):
    infections = jnp.exp(log_beta) * s * i
    return [-infections, infections - 0.25 * i, 0.1 * (jnp.log(0.45) - log_beta)]


QUESTIONS = {
    "Gray's SIS": Question(
        field(lambda t, i: [i * (0.5 * (100 - i) - 45)]),
        field(lambda t, i: [0.02 * i * (100 - i)]),
        [10.0],
        1.0,
        steps=256,
    ),
    "SIRS with waning immunity": Question(
        *langevin(
            [[-1, 1], [0, -1], [1, 0]], lambda t, s, i: [0.4 * s * i / 1e4, 0.15 * i, 0.02 * (1e4 - s - i)], False
        ),
        [9000.0, 100.0],
        100.0,
        rtol=LOOSE,
    ),
    "seasonal measles": Question(
        *langevin([[1, 0, 0], [-1, 1, 0], [-1, 0, 0], [0, -1, 1], [0, 0, -1]], measles),
        [3e5, 2000.0, 1300.0],
        1.0,
        rtol=LOOSE,
        steps=256,
    ),
    "Ross–Macdonald malaria": Question(
        *langevin(
            [[1, 0], [-1, 0], [0, 1], [0, -1]],
            lambda t, h, m: [0.06 * m * (1 - h / 1000), 0.05 * h, 0.1 * h / 1000 * (5000 - m), 0.12 * m],
        ),
        [50.0, 200.0],
        90.0,
        rtol=LOOSE,
    ),
    "Perelson's HIV": Question(
        field(lambda t, c, i, v: [1e4 - 0.01 * c - 2.4e-8 * c * v, 2.4e-8 * c * v - i, 3000 * i - 23 * v]),
        proportional(0.05),
        [4e5, 5e3, 6e5],
        10.0,
        f=lambda x: jnp.log10(x[2]),
        rtol=LOOSE,
        steps=512,
    ),
    "SIR with a lockdown": Question(
        *langevin([[-1, 1, 0], [0, -1, 1]], lambda t, s, i, r: [jnp.where(t < 20, 0.35, 0.12) * s * i / 1e6, i / 7]),
        [999_500.0, 500.0, 0.0],
        40.0,
        rtol=LOOSE,
    ),
    "Dureau's SIR with a varying contact rate": Question(
        field(varying_contact), lambda t, x: jnp.array([0.0, 0.0, 0.03]), [0.99, 0.01, -0.8], 30.0, rtol=LOOSE
    ),
    "SIR in two age groups": Question(
        *langevin([[-1, 1, 0, 0], [0, -1, 0, 0], [0, 0, -1, 1], [0, 0, 0, -1]], two_groups),
        [49_800.0, 200.0, 49_900.0, 100.0],
        40.0,
        rtol=LOOSE,
    ),
}
