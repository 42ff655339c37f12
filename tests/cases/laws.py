"""Densities, correlations and spectra, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
from scipy import integrate, linalg, stats

import jaxdual as jd

from .judging import RTOL, in_turn, judge, log_uniform

LEVELS = np.append(np.geomspace(1e-4, 0.04, 7), np.linspace(0.05, 0.999, 40))


def held_to(law, p, power=0.0):
    """The density and the distribution function. Beside an edge where it goes as a `power` below 0, it is weighted."""
    y = law.ppf(LEVELS)
    y = y[y > law.support()[0]]
    weights = np.minimum((y - law.support()[0]) / law.std(), 1) ** -power if power < 0 else 1
    answer = lambda: np.column_stack([(found := p())(y) * weights, found.cdf(y)])
    return judge(answer, np.column_stack([law.pdf(y) * weights, law.cdf(y)]), 0)


def reverting(rng):
    """From a point or a normal, which may lie many deviations from the mean."""
    kappa, unit, t = log_uniform(rng, 0.01, 100), log_uniform(rng, 1e-3, 1e3), log_uniform(rng, 0.01, 10)
    theta, start, spread = (
        rng.uniform(-20, 20) * unit,
        rng.uniform(-12, 12) * unit,
        rng.choice([0, log_uniform(rng, 0.01, 3)]),
    )
    sde, decay = jd.models.ornstein_uhlenbeck(kappa, theta, unit * (2 * kappa) ** 0.5), np.exp(-t)
    law = stats.norm(theta + start * decay, unit * (1 - decay**2 * (1 - spread**2)) ** 0.5)
    return held_to(law, lambda: jd.density(sde, t / kappa, jd.Normal(theta + start, (spread * unit) ** 2)))


def square_root(rng):
    """On both sides of Feller's condition."""
    kappa, theta, ratio = log_uniform(rng, 0.1, 3), log_uniform(rng, 0.01, 1), log_uniform(rng, 0.1, 10)
    sigma, start = (2 * kappa * theta / ratio) ** 0.5, theta * log_uniform(rng, 0.2, 4)
    t = rng.choice([np.inf, log_uniform(rng, 0.05, 5) / kappa], p=[0.25, 0.75])
    scale = -(sigma**2) * np.expm1(-kappa * t) / (4 * kappa)
    law = stats.ncx2(2 * ratio, start * np.exp(-kappa * t) / scale, scale=scale)
    return held_to(law, lambda: jd.density(jd.models.cir(kappa, theta, sigma), t, start), ratio - 1)


def lognormal(rng):
    """Half of them don't state their face."""
    mu, sigma, t, start = (
        rng.uniform(-0.1, 0.2),
        log_uniform(rng, 0.1, 0.7),
        log_uniform(rng, 0.02, 5),
        log_uniform(rng, 0.1, 500),
    )
    sde = jd.SDE(lambda t, x, p: mu * x, lambda t, x, p: sigma * x, 1, domain=(0, None) if rng.random() < 0.5 else None)
    law = stats.lognorm(sigma * t**0.5, scale=start * np.exp((mu - sigma**2 / 2) * t))
    return held_to(law, lambda: jd.density(sde, t, start))


def allele(rng):
    """Wright's law of a gene's frequency under mutation, which may be infinite at both ends."""
    a, b = log_uniform(rng, 0.3, 5), log_uniform(rng, 0.3, 5)
    sde = jd.SDE(lambda t, x, p: (a * (1 - x) - b * x) / 2, lambda t, x, p: jnp.sqrt(x * (1 - x)), 1)
    y = np.concatenate([np.geomspace(1e-9, 0.1, 12), np.linspace(0.15, 0.85, 15), 1 - np.geomspace(1e-9, 0.1, 12)])
    weights, law = y ** max(1 - a, 0) * (1 - y) ** max(1 - b, 0), stats.beta(a, b)
    answer = lambda: np.column_stack([(p := jd.density(sde, np.inf))(y) * weights, p.cdf(y)])
    return judge(answer, np.column_stack([law.pdf(y) * weights, law.cdf(y)]), 0)


def wells(rng):
    """Boltzmann's law in two wells, whose shares are set by crossings that may take 1e20 times their own time."""
    diffusivity = log_uniform(rng, 0.005, 1)
    tilt, y = rng.uniform(-2, 2) * min(diffusivity, 0.1), np.linspace(-5, 5, 20001)
    sde = jd.SDE(lambda t, x, p: x - x**3 - tilt, lambda t, x, p: (2 * diffusivity) ** 0.5, 1)
    weights = np.exp(-((y**2 - 1) ** 2 / 4 + tilt * y) / diffusivity)
    return judge(lambda: jd.density(sde, np.inf)(y), weights / np.trapezoid(weights, y), 0)


def washboard_velocity(force, diffusivity):
    """Stratonovich's formula, for the drift force − sin x."""
    x, y = np.linspace(0, 2 * np.pi, 400, endpoint=False)[:, None], np.linspace(0, 2 * np.pi, 4001)
    inner = integrate.simpson(np.exp((np.cos(x - y) - np.cos(x) - force * y) / diffusivity), x=y)
    return -diffusivity * np.expm1(-2 * np.pi * force / diffusivity) / inner.mean()


def washboard(rng):
    force, diffusivity = rng.uniform(0.4, 2), log_uniform(rng, 0.08, 2)
    drift, noise = lambda t, x, p: force - jnp.sin(x), lambda t, x, p: (2 * diffusivity) ** 0.5
    sde = jd.SDE(drift, noise, 1, domain=(-np.pi, np.pi), boundary="periodic")
    answer = lambda: jd.expectation(sde, lambda x: force - jnp.sin(x[0]), np.inf)(0.0)
    return judge(answer, np.array([washboard_velocity(force, diffusivity)]), 0)


def correlated(rng):
    """A square-root process has an exponential correlation, and so a Lorentzian spectrum."""
    kappa, theta, ratio = log_uniform(rng, 0.01, 100), log_uniform(rng, 0.01, 100), log_uniform(rng, 0.3, 30)
    sde, variance = jd.models.cir(kappa, theta, (2 * kappa * theta / ratio) ** 0.5), theta**2 / ratio
    points = np.array([0, 0.05, -0.4, 1, 3, 10]) * rng.uniform(0.7, 1.3)
    if rng.random() < 0.5:
        return judge(
            lambda: jd.correlation(sde, lambda x: x[0], points / kappa).value, variance * np.exp(-abs(points)), 0
        )
    truth = 2 * variance / kappa / (1 + points[None] ** 2)
    return judge(lambda: jd.spectrum(sde, lambda x: x[0], points * kappa).value, truth, 0)


def clipped(rng):
    """The sign of a normal process has the arcsine law of Van Vleck for its correlation."""
    kappa, lags = log_uniform(rng, 0.1, 10), np.array([0, 0.03, 0.3, 1, 4]) * rng.uniform(0.7, 1.3)
    answer = lambda: jd.correlation(jd.models.ornstein_uhlenbeck(kappa), lambda x: jnp.sign(x[0]), lags / kappa).value
    return judge(answer, 2 / np.pi * np.arcsin(np.exp(-lags)), 0)


def linear_plane(rng):
    """The law of a linear model in 2 dimensions, which turns and has correlated noise."""
    matrix = np.array([[-1, 0], [0, -rng.uniform(0.5, 2)]]) + rng.uniform(-0.7, 0.7, (2, 2)) * (1 - np.eye(2))
    noise, start = np.array([[1, 0], [rng.uniform(-0.5, 0.5), 1]]), rng.uniform(-1, 1, 2)
    t, settled = rng.choice([np.inf, rng.uniform(0.3, 1.5)]), linalg.solve_continuous_lyapunov(matrix, -noise @ noise.T)
    flow = linalg.expm(matrix * min(t, 1e3))
    law = stats.multivariate_normal(flow @ start, settled - flow @ settled @ flow.T)
    y, sde = law.rvs(300, random_state=rng), jd.SDE(lambda t, x, p: matrix @ x, lambda t, x, p: noise, 2)
    return judge(lambda: jd.density(sde, t, start)(y), law.pdf(y), 0)


def oscillator(rng):
    """The spectrum of a damped oscillator with noise on its velocity alone."""
    frequency, damping = log_uniform(rng, 0.1, 100), log_uniform(rng, 0.1, 2)
    drift = lambda t, x, p: jnp.array([x[1], -(frequency**2) * x[0] - damping * frequency * x[1]])
    sde, shares = jd.SDE(drift, lambda t, x, p: jnp.array([0.0, 1.0]), 2), np.linspace(0, 3, 31)
    truth = 1 / frequency**4 / ((1 - shares**2) ** 2 + (damping * shares) ** 2)
    answer = lambda: jd.spectrum(sde, lambda x: x[0], shares * frequency).value
    return judge(answer, truth[None], RTOL * 1e-3 * truth.max())


LINES = (reverting, square_root, lognormal, allele, wells, washboard, correlated, clipped)
# A plane takes far longer, and so is drawn less often.
FAMILIES = [*LINES, *LINES, *LINES, linear_plane, oscillator]


class Case:
    def __init__(self, seed):
        self.seed, self.draw = seed, in_turn(seed, FAMILIES)
        self.name = self.row = self.draw.__name__.replace("_", " ")

    def __repr__(self):
        return f"law {self.seed} ({self.name})"

    def verdict(self):
        return self.draw(np.random.default_rng([12, self.seed]))
