"""Populations and gene frequencies."""

import jax.numpy as jnp
import numpy as np

from .question import LOOSE, Question, field, proportional

GROWTH = np.array([1, 0.72, 1.53, 1.27])
COMPETITION = np.array([[1, 1.09, 1.52, 0], [0, 1, 0.44, 1.36], [2.33, 0, 1, 0.47], [1.21, 0.51, 0.35, 1]])


def gompertz_moments(start, rate, capacity, sigma, t):
    decay = np.exp(-rate * t)
    spread = sigma**2 * (1 - decay**2) / (2 * rate)
    mean = np.exp(decay * np.log(start) + (1 - decay) * (np.log(capacity) - sigma**2 / (2 * rate)) + spread / 2)
    return [mean, mean**2 * np.expm1(spread)]


def food_chain(t, plant, herbivore, carnivore):
    grazed, hunted = 5 * plant / (1 + 3 * plant) * herbivore, 0.1 * herbivore / (1 + 2 * herbivore) * carnivore
    return [plant * (1 - plant) - grazed, grazed - hunted - 0.4 * herbivore, hunted - 0.01 * carnivore]


def chemostat(t, substrate, biomass):
    growth = 0.8 * substrate / (2 + substrate) * biomass
    return [0.3 * (10 - substrate) - growth / 0.5, growth - 0.3 * biomass]


QUESTIONS = {
    "Gompertz tumour": Question(
        field(lambda t, cells: [0.05 * cells * jnp.log(1e9 / cells)]),
        proportional(0.1),
        [1e6],
        60.0,
        exact=gompertz_moments(1e6, 0.05, 1e9, 0.1, 60),
    ),
    "Verhulst's logistic growth": Question(
        field(lambda t, n: [0.8 * n * (1 - n / 1000)]), proportional(0.2), [20.0], 8.0
    ),
    "Wright–Fisher with selection": Question(
        field(lambda t, p: [2 * p * (1 - p) + 0.3 * (1 - p) - 0.2 * p]),
        field(lambda t, p: [jnp.sqrt(p * (1 - p))]),
        [0.1],
        1.0,
        steps=512,
    ),
    "Rosenzweig–MacArthur": Question(
        field(lambda t, n, p: [n * (1 - n / 3) - n * p / (1 + n), n * p / (1 + n) - 0.6 * p]),
        proportional(0.1),
        [1.0, 0.5],
        15.0,
    ),
    "Vano's four competitors": Question(
        lambda t, n: GROWTH * n * (1 - COMPETITION @ n), proportional(0.05), [0.3, 0.45, 0.13, 0.35], 10.0, rtol=LOOSE
    ),
    "Hastings–Powell food chain": Question(field(food_chain), proportional(0.02), [0.8, 0.2, 9.0], 20.0, rtol=LOOSE),
    "Ludwig's spruce budworm": Question(
        field(lambda t, n: [0.5 * n * (1 - n / 10) - n**2 / (1 + n**2)]), proportional(0.15), [2.0], 20.0
    ),
    "Monod's chemostat": Question(field(chemostat), proportional(0.08), [10.0, 0.5], 12.0, steps=256),
}
