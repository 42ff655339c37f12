import exact_series
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import van_der_pol_paths

import jaxdual as jd
from jaxdual.dual import SteppedPlan
from jaxdual.dual.lattice import Lattice
from jaxdual.estimation.patches import Patches


def test_van_der_pol_is_recovered_along_its_heavy_tail(compilations):
    xs, sde = van_der_pol_paths.draw(1.0, 1.0, 0.5, 4000, 1, seed=1)[0], jd.models.van_der_pol(epsilon=5.0, nu=0.2)
    est = jd.estimate(sde, 0.5, xs)
    assert est.omitted < 20
    for name, value in est.params.items():
        assert abs(value - 1) < 3 * est.stderr[name] < 0.05
    # Each residual stays in its own row, and those far out are standard too.
    assert np.array_equal(est.starts[1:][np.isfinite(est.times[1:])], xs[:-1][np.isfinite(est.times[1:])])
    far = est.residuals[np.abs(est.starts[:, 0]) > 8]
    assert len(far) > 200 and np.allclose(far.T @ far / len(far), np.eye(2), atol=4 * (2 / len(far)) ** 0.5)

    stray = xs.copy()
    stray[0] = 0.0, 40.0
    with compilations() as names:
        again = jd.estimate(sde, 0.5, stray, plan=est.plan)
    assert not names and np.isnan(again.residuals[1]).all()
    assert again.params == pytest.approx(est.params, abs=2e-3)


def test_a_strip_between_the_nodes_of_a_patch_is_not_overlooked():
    noise = lambda t, x, p: p["sigma"] * (1 - 0.7 * jnp.exp(-((x / 0.3) ** 16)))
    sde = jd.SDE(lambda t, x, p: -0.005 * x, noise, 1, dict(sigma=1.0))
    xs = jd.simulate(sde, 0.0, 0.1 * np.arange(2000), key=jax.random.key(0), dt=0.001)
    layout = SteppedPlan("hermite", Lattice(1, 20, "total"), projected=True)
    # So wide a patch has no node in the strip, and neither have its checks.
    plan = Patches(layout, (((-np.inf, 0.0), (np.inf, np.inf)),), (((0.0,), (5.0,)),))
    with pytest.raises(jd.AccuracyError):
        jd.estimate(sde, 0.1, xs, plan=plan)


ROTOR = jd.SDE(
    lambda t, x, p: jnp.array([0.5, p["pull"] * jnp.sin(x[0])]),
    lambda t, x, p: jnp.array([p["spin"], 0.3]),
    2,
    dict(pull=2.0, spin=1.0),
)


def rotor_log_density(ts, xs, pull, spin):
    """The angle X₁ is a Brownian motion, so E[exp(ikX₁)] grows at a known rate, and X₂ integrates its sine."""
    gaps, z = np.diff(ts)[:, None], np.exp(1j * xs[:-1, :1])
    rate, double = (0.5j * k - (k * spin) ** 2 / 2 for k in (1, 2))
    nodes, weights = np.polynomial.legendre.leggauss(12)
    s = gaps * (nodes + 1) / 2
    integral = lambda values: pull * gaps[:, 0] * (values @ weights) / 2
    mean, cross = integral((z * np.exp(rate * s)).imag), spin**2 * integral(s * (z * np.exp(rate * s)).real)
    square = pull * integral(((1 - z**2 * np.exp(double * s)) * np.expm1(rate * (gaps - s)) / rate).real)
    first, second = spin**2 * gaps[:, 0], 0.09 * gaps[:, 0] + square - mean**2
    e = np.diff(xs, axis=0) - np.column_stack([0.5 * gaps[:, 0], mean])
    det = first * second - cross**2
    quadratic = (second * e[:, 0] ** 2 - 2 * cross * e[:, 0] * e[:, 1] + first * e[:, 1] ** 2) / det
    return -(quadratic + np.log(det)) / 2 - np.log(2 * np.pi)


def test_a_wandering_angle_at_random_times_agrees_with_its_closed_form():
    ts = np.random.default_rng(0).uniform(0.1, 0.7, 250).cumsum()
    xs = np.asarray(jd.simulate(ROTOR, [0.0, 0.0], ts, key=jax.random.key(0), dt=0.005))
    assert np.ptp(xs[:, 0]) > 10 * np.pi
    params, log_likelihood = exact_series.maximise(lambda **p: rotor_log_density(ts, xs, **p), ROTOR.params)
    est = jd.estimate(ROTOR.replace(pull=0.4, spin=5.0), ts, xs)
    assert est.omitted == 0
    assert est.params == pytest.approx(params, rel=1e-4)
    assert est.log_likelihood == pytest.approx(log_likelihood, abs=0.05)

    traced = jax.jit(lambda x: jd.estimate(ROTOR, ts, x, plan=est.plan))(xs)
    assert traced.params == pytest.approx(params, rel=1e-4)
