"""Reactions, gene circuits and drugs."""

import numpy as np

from .question import LOOSE, Question, constant, field, langevin, proportional

VOLUME = 1000
BIRTHS_AND_DEATHS = [[1, 0], [-1, 0], [0, 1], [0, -1]]

QUESTIONS = {
    "Brusselator": Question(
        *langevin(
            [[1, 0], [1, -1], [-1, 1], [-1, 0]], lambda t, x, y: [VOLUME, x**2 * y / VOLUME**2, 1.7 * x, x], False
        ),
        [1200.0, 1500.0],
        8.0,
        rtol=LOOSE,
    ),
    "Schlögl's bistable reaction": Question(
        *langevin(
            [[1], [-1], [1], [-1]],
            lambda t, x: [0.015 * x * (x - 1), 1e-4 / 6 * x * (x - 1) * (x - 2), 200.0, 3.5 * x],
        ),
        [250.0],
        4.0,
        rtol=LOOSE,
        steps=256,
    ),
    "Gardner's toggle switch": Question(
        *langevin(BIRTHS_AND_DEATHS, lambda t, u, v: [400 / (1 + (v / 100) ** 2), u, 400 / (1 + (u / 100) ** 2), v]),
        [300.0, 80.0],
        5.0,
        rtol=LOOSE,
    ),
    "Thattai's two-stage gene": Question(
        *langevin(BIRTHS_AND_DEATHS, lambda t, m, p: [6.0, 0.2 * m, 2 * m, 0.02 * p], False),
        [20.0, 500.0],
        60.0,
        rtol=LOOSE,
    ),
    "Wilkinson's dimerisation": Question(
        *langevin([[-2, 1], [2, -1]], lambda t, p, dimer: [1.66e-3 * p * (p - 1) / 2, 0.2 * dimer]),
        [301.0, 0.0],
        10.0,
        rtol=LOOSE,
    ),
    "Goodwin's oscillator": Question(
        field(lambda t, x, y, z: [1 / (1 + z**10) - 0.1 * x, x - 0.1 * y, y - 0.1 * z]),
        proportional(0.02),
        [0.02, 0.2, 2.0],
        24.0,
        rtol=LOOSE,
    ),
    "Sel'kov's glycolysis": Question(
        field(lambda t, x, y: [-x + 0.08 * y + x**2 * y, 0.6 - 0.08 * y - x**2 * y]),
        constant(0.02, 0.02),
        [1.0, 1.0],
        10.0,
    ),
    "oral dose with saturable elimination": Question(
        field(
            lambda t, gut, blood, tissue: [
                -1.2 * gut,
                1.2 * gut - 20 * blood / (50 + blood) - 0.4 * blood + 0.2 * tissue,
                0.4 * blood - 0.2 * tissue,
            ]
        ),
        lambda t, x: np.array([0.0, 0.1, 0.0]) * x,
        [250.0, 0.0, 0.0],
        8.0,
        f=lambda x: x[1] / 30,
        rtol=LOOSE,
    ),
}
