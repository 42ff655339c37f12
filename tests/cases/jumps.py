"""Reaction networks and models with jumps, against closed forms and a master equation in SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from master_equation import MasterEquation
from scipy import integrate, special, stats

import jaxdual as jd

from .judging import in_turn, judge, judge_sample, log_uniform

SIR = {"S + I -> 2 I": "beta", "I ->": "gamma"}


def exponential(z):
    """A standard exponential, from a standard normal."""
    return -log_ndtr(-z)


def mean_and_variance(sde, t, start, axis=0):
    mean, covariance = jd.moments(sde, t, center=start, radius=0)(start)
    return np.array([mean[axis], covariance[axis, axis]])


def held_to_law(sde, t, start, counts, law):
    """The mean and the variance of the first species."""
    mean = law @ counts
    return judge(lambda: mean_and_variance(sde, t, start), np.array([[mean, law @ (counts - mean) ** 2]]), 0)


def immigration(rng):
    """The survivors are binomial, and the newcomers are Poisson."""
    death, mean, start = log_uniform(rng, 0.01, 100), log_uniform(rng, 0.5, 300), rng.integers(0, 200)
    t, counts = rng.choice([np.inf, log_uniform(rng, 0.03, 5)], p=[0.2, 0.8]), np.arange(600)
    law = np.convolve(stats.binom.pmf(counts, start, np.exp(-t)), stats.poisson.pmf(counts, -mean * np.expm1(-t)))[:600]
    sde = jd.reactions("X", {"-> X": "k", "X ->": "g"}, dict(k=mean * death, g=death))
    answer = lambda: np.column_stack([(p := jd.density(sde, t / death, start))(counts), p.cdf(counts)])
    return judge(answer, np.column_stack([law, law.cumsum()]), 0)


def branching(rng):
    """Kendall's chance that a linear birth and death process has died out."""
    birth, death, start = log_uniform(rng, 0.3, 3), 1.0, rng.integers(1, 12)
    t = rng.choice([np.inf, rng.uniform(0.3, 2)])
    decay = np.exp((death - birth) * min(t, 100))
    one = death * (1 - decay) / (birth - death * decay) if t < np.inf else min(death / birth, 1)
    sde = jd.reactions("X", {"X -> 2 X": "b", "X ->": "d"}, dict(b=birth, d=death))
    answer = lambda: jd.first_passage(sde, t, center=start, radius=0).probability(start)[0, 0]
    return judge(answer, np.array([one**start]), 0)


def logistic(rng):
    """The mean time until an endemic disease dies out, which may be 1e15 recoveries long."""
    people, ratio = int(rng.integers(20, 120)), rng.uniform(0.5, 2.2)
    start, counts = rng.integers(1, people // 2), np.arange(1, people + 1)
    down = np.zeros(people + 2)  # the mean time from each count to the one below
    for count in counts[::-1]:
        down[count] = (1 + ratio * count * (1 - count / people) * down[count + 1]) / count
    sde = jd.reactions(("S", "I"), {"S + I -> 2 I": "beta", "I -> S": 1.0}, dict(beta=ratio / people))
    x0 = [people - start, start]
    return judge(lambda: jd.first_passage(sde, center=x0, radius=0).mean(x0), down[: start + 1].sum()[None], 0)


def dimers(rng):
    start, binding, t = 2 * rng.integers(5, 400), log_uniform(rng, 0.05, 20), log_uniform(rng, 0.02, 3)
    binding /= start
    exact = MasterEquation([(-2, 1), (2, -1)], lambda p, d: (binding * p * (p - 1) / 2, d), (start, 0))
    sde = jd.reactions(("P", "D"), {"2 P <-> D": ("on", "off")}, dict(on=binding, off=1.0))
    return held_to_law(sde, t, [start, 0], exact.states[:, 0], exact.law(t))


def enzyme(rng):
    """Michaelis and Menten's scheme has four species and two totals. Its binding may be far faster than the rest."""
    start, t = [rng.integers(20, 100), rng.integers(2, 20), 0, 0], log_uniform(rng, 0.5, 8)
    rates = dict(on=log_uniform(rng, 0.01, 2), off=log_uniform(rng, 0.1, 100), made=1.0)
    steps = [(-1, -1, 1, 0), (1, 1, -1, 0), (0, 1, -1, 1)]
    exact = MasterEquation(steps, lambda s, e, c, p: (rates["on"] * s * e, rates["off"] * c, c), start)
    sde = jd.reactions(("S", "E", "C", "P"), {"S + E <-> C": ("on", "off"), "C -> E + P": "made"}, rates)
    return held_to_law(sde, t, start, exact.states[:, 0], exact.law(t))


def epidemic(rng):
    """The mean number who escape the disease: by some time, or for good."""
    start, ratio = [rng.integers(30, 150), rng.integers(1, 6)], rng.uniform(0.7, 4)
    beta, t = ratio / start[0], rng.choice([np.inf, rng.uniform(1, 8)])
    exact = MasterEquation([(-1, 1), (0, -1)], lambda s, i: (beta * s * i, i), start)
    sde = jd.reactions(("S", "I"), SIR, dict(beta=beta, gamma=1.0))
    answer = lambda: jd.expectation(sde, lambda x: x[0], t, center=start, radius=0)(start)
    return judge(answer, exact.mean(lambda s, i: s, min(t, 60))[None], 0)


def telegraph(rng):
    """A gene that switches on and off has the stationary law of Peccoud and Ycart."""
    on, off, made = log_uniform(rng, 0.1, 5), log_uniform(rng, 0.1, 20), log_uniform(rng, 3, 80)
    shares, weights = special.roots_sh_jacobi(120, on + off - 1, on)
    counts = np.arange(160)
    law = stats.poisson.pmf(counts[:, None], made * shares) @ weights / weights.sum()
    equations = {"Off <-> On": ("on", "off"), "On -> On + M": "made", "M ->": 1.0}
    sde = jd.reactions(("Off", "On", "M"), equations, dict(on=on, off=off, made=made))
    return judge(lambda: jd.density(sde, np.inf, [1, 0, 0]).marginal(2)(counts), law, 0)


def queue(rng):
    """Erlang's chance of having to wait for one of several servers."""
    servers, load = int(rng.integers(1, 30)), rng.uniform(0.3, 0.98)
    waiting = stats.poisson.pmf(servers, load * servers) / (1 - load)
    truth = waiting / (waiting + stats.poisson.cdf(servers - 1, load * servers))
    served = lambda t, x, p: jnp.minimum(x[0], p["servers"])
    sde = jd.reactions("Q", {"-> Q": "calls", "Q ->": served}, dict(calls=load * servers, servers=servers))
    return judge(lambda: jd.expectation(sde, lambda x: x[0] >= servers, np.inf, radius=0)(0), truth[None], 0)


def seasons(rng):
    """Calls that come at a varying rate to unlimited servers: the number being served is Poisson."""
    level, swing, pace, t = log_uniform(rng, 1, 40), rng.uniform(0, 1), log_uniform(rng, 0.5, 20), rng.uniform(0.3, 4)
    mean = integrate.quad(lambda s: level * (1 + swing * np.sin(pace * s)) * np.exp(s - t), 0, t, limit=200)[0]
    calls = lambda t, x, p: p["level"] * (1 + p["swing"] * jnp.sin(p["pace"] * t))
    sde = jd.reactions("X", {"-> X": calls, "X ->": 1.0}, dict(level=level, swing=swing, pace=pace))
    if rng.random() < 0.5:
        key = jax.random.key(rng.integers(2**31))
        return judge_sample(lambda: jd.monte_carlo(sde, lambda x: x[0], t, 0, key=key, paths=20_000), mean)
    return judge(lambda: jd.density(sde, t, 0)(np.arange(150)), stats.poisson.pmf(np.arange(150), mean), 0)


def merton_call(spot, strike, t, rate, sigma, intensity, mean, spread):
    """A Poisson mixture of Black and Scholes's prices. The logarithm of a jump has this `mean` and `spread`."""
    n, growth = np.arange(80), np.exp(mean + spread**2 / 2)
    forward, width = (
        spot * np.exp((rate - intensity * (growth - 1)) * t) * growth**n,
        np.sqrt(sigma**2 * t + n * spread**2),
    )
    d = np.log(forward / strike) / width + width / 2
    prices = forward * special.ndtr(d) - strike * special.ndtr(d - width)
    return np.exp(-rate * t) * stats.poisson.pmf(n, intensity * t) @ prices


def merton_model(**params):
    compensation = lambda p: p["intensity"] * jnp.expm1(p["mean"] + p["spread"] ** 2 / 2)
    jump = jd.Jump(lambda t, x, p: p["intensity"], lambda t, x, p, z: x * jnp.expm1(p["mean"] + p["spread"] * z))
    drift, noise = lambda t, x, p: (p["rate"] - compensation(p)) * x, lambda t, x, p: p["sigma"] * x
    return jd.SDE(drift, noise, 1, params, domain=(0, None), jumps=[jump])


def merton(rng):
    params = dict(rate=rng.uniform(0, 0.08), sigma=rng.uniform(0.1, 0.4), intensity=log_uniform(rng, 0.1, 5))
    params |= dict(mean=rng.uniform(-0.3, 0.1), spread=rng.uniform(0.05, 0.3))
    strike, t, sde = rng.uniform(80, 120), log_uniform(rng, 0.1, 2), merton_model(**params)
    payoff = lambda x: jnp.maximum(x[0] - strike, 0)
    answer = lambda: jd.expectation(sde, payoff, t, center=100, radius=0, discount=params["rate"])(100.0)
    return judge(answer, merton_call(100, strike, t, **params)[None], 0)


def shot_noise(rng):
    """The cumulants of a reverting process with exponential jumps, through the fourth moment."""
    kappa, sigma, rate, size = (log_uniform(rng, 0.1, 10) for _ in range(4))
    t, start, n = rng.choice([np.inf, log_uniform(rng, 0.05, 3)]), rng.uniform(-2, 2), np.arange(1, 5)
    k = (rate * special.factorial(n) * size**n + (n == 2) * sigma**2) * -np.expm1(-n * t) / (n * kappa)
    k[0] += start * np.exp(-t)
    truth = k[3] + 4 * k[2] * k[0] + 3 * k[1] ** 2 + 6 * k[1] * k[0] ** 2 + k[0] ** 4
    jump = jd.Jump(lambda t, x, p: p[2], lambda t, x, p, z: p[3] * exponential(z))
    sde = jd.SDE(lambda t, x, p: -p[0] * x, lambda t, x, p: p[1], 1, (kappa, sigma, rate, size), jumps=[jump])
    return judge(lambda: jd.expectation(sde, lambda x: x[0] ** 4, t / kappa, center=start)(start), truth[None], 0)


def hawkes(rng):
    """The mean and the variance of the number of events, from the equations for five moments."""
    base, decay, t = log_uniform(rng, 0.1, 10), log_uniform(rng, 0.3, 10), log_uniform(rng, 0.3, 10)
    kick = decay * rng.uniform(0.1, 0.95)

    def slopes(_, m):
        n, level, _, both, square = m
        inflow, loss = decay * base, decay - kick
        rest = inflow * n - loss * both + square + kick * level, (2 * inflow + kick**2) * level - 2 * loss * square
        return level, inflow - loss * level, 2 * both + level, *rest

    m = integrate.solve_ivp(slopes, (0, t), [0, base, 0, 0, base**2], rtol=1e-11, atol=1e-12).y[:, -1]
    event = jd.Jump(lambda t, x, p: x[1], lambda t, x, p, z: jnp.array([1, p[2]]), marks=0)
    drift = lambda t, x, p: jnp.array([0, p[1] * (p[0] - x[1])])
    sde = jd.SDE(drift, None, 2, (base, decay, kick), domain=(0, None), jumps=[event])
    return judge(lambda: mean_and_variance(sde, t, [0, base]), np.array([[m[0], m[2] - m[0] ** 2]]), 0)


def ruin(rng):
    """An insurer with exponential claims of mean 1, at the rate 1: without noise it is Cramér and Lundberg's."""
    premium, capital = 1 + log_uniform(rng, 0.1, 1), rng.uniform(0.5, 12)
    half = rng.choice([0, log_uniform(rng, 0.05, 1)])  # half the variance
    roots = np.roots([half, -premium - half, premium - 1])
    weights = np.linalg.solve([np.ones(2), 1 / (1 - roots)], np.ones(2)) if half else 1 - roots
    claim = jd.Jump(1.0, lambda t, x, p, z: -exponential(z))
    noise = (lambda t, x, p: p[1]) if half else None
    sde = jd.SDE(
        lambda t, x, p: p[0],
        noise,
        1,
        (premium, (2 * half) ** 0.5),
        domain=(0, None),
        boundary="absorbing",
        jumps=[claim],
    )
    answer = lambda: jd.first_passage(sde, center=capital, radius=0).probability(capital)[0, 0]
    return judge(answer, (weights @ np.exp(-roots * capital))[None], 0)


def jumpy_density(rng):
    """Brownian motion with normal jumps has a Poisson mixture of normal laws."""
    rate, mean, spread, t = log_uniform(rng, 0.2, 5), rng.uniform(-2, 2), log_uniform(rng, 0.3, 3), rng.uniform(0.3, 2)
    n, y = np.arange(60), np.linspace(-15, 15, 121)
    law = stats.norm.pdf(y[:, None], n * mean, np.sqrt(t + n * spread**2)) @ stats.poisson.pmf(n, rate * t)
    jump = jd.Jump(lambda t, x, p: p[0], lambda t, x, p, z: p[1] + p[2] * z)
    sde = jd.SDE(None, lambda t, x, p: 1.0, 1, (rate, mean, spread), jumps=[jump])
    return judge(lambda: jd.density(sde, t, 0.0)(y), law, 0)


def sampled(rng):
    """There may be several jumps in each step."""
    params = dict(rate=0.03, sigma=rng.uniform(0.1, 0.4), intensity=log_uniform(rng, 0.5, 30))
    params |= dict(mean=rng.uniform(-0.05, 0.02), spread=rng.uniform(0.02, 0.1))
    sde, key = merton_model(**params), jax.random.key(rng.integers(2**31))
    options = dict(key=key, dt=0.1, paths=50_000, discount=0.03)
    sample = lambda: jd.monte_carlo(sde, lambda x: jnp.maximum(x[0] - 100, 0), 1.0, 100.0, **options)
    return judge_sample(sample, merton_call(100, 100, 1.0, **params))


NETWORKS = immigration, branching, logistic, dimers, enzyme, epidemic, telegraph, queue, seasons
FAMILIES = [*NETWORKS, merton, shot_noise, hawkes, ruin, jumpy_density, sampled]


class Case:
    def __init__(self, seed):
        self.seed, self.draw = seed, in_turn(seed, FAMILIES)
        self.name = self.row = self.draw.__name__.replace("_", " ")

    def __repr__(self):
        return f"jumps {self.seed} ({self.name})"

    def verdict(self):
        return self.draw(np.random.default_rng([13, self.seed]))
