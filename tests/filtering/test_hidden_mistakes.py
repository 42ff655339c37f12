import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hidden_references import FIRST, double_well

import jaxdual as jd

YS = np.random.default_rng(0).normal(size=20)
OU = jd.SDE(lambda t, x, p: -x, lambda t, x, p: 1.0, 1, dict(noise=0.5))
WALKS = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, 2, dict(noise=0.5))
COUNTS = jd.observe.poisson(lambda t, x, p: jnp.exp(x))
TWICE = jd.observe.gaussian(lambda t, x, p: jnp.tile(x, 2), 0.0)
JOINT = jd.observe.density(lambda y, t, x, p: -jnp.sum((y - x) ** 2))
PAIRS = np.stack([YS, YS], 1)


@pytest.mark.parametrize("verb", [jd.log_likelihood, jd.smooth, jd.estimate])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(ys=PAIRS), "2 entries in a row. The observation gives 1"),
        (dict(ys=PAIRS, ts=np.arange(20.0)), "The observation gives 1"),
        (dict(observation=TWICE), r"must have shape \(n, 2\)"),
        (dict(observation=jd.observe.gaussian(lambda t, x, p: x, [1.0, 2.0])), "`scale` function must return"),
        (dict(observation=COUNTS, ys=[3, 1, -2, 4]), "-2 at row 2.*count"),
        (dict(observation=COUNTS, ys=[3, 1.5, 2, 4]), "1.5 at row 1.*count"),
        (dict(ys=[1, np.inf, 2]), "inf at row 1"),
        (dict(ys=np.full(5, np.nan)), "every entry is missing"),
        (dict(ts=np.arange(20.0)[::-1]), "unsorted"),
        (dict(observation=TWICE, ys=PAIRS), "singular at row 1.*scale of 0"),
        (dict(sde=WALKS), "can't be identified.*component 1.*`initial`"),
        (dict(observation=JOINT, ys=np.where(np.eye(20, 2), np.nan, PAIRS)), "partly missing at row 0 and row 1"),
        (dict(initial=[0.0, 1.0]), "`initial` must be a number or have shape"),
        (dict(initial=jd.Normal(0.0, -1.0)), "no negative variance"),
        (dict(observation=lambda t, x, p: x), "must come from jd.observe"),
        (dict(plan="grid"), "`plan` must be"),
    ],
)
def test_a_mistake_is_named(verb, changes, cause):
    options = dict(sde=OU, ts=1.0, ys=YS, observation=FIRST) | changes
    arguments = [options.pop(name) for name in ("sde", "ts", "ys")]
    with pytest.raises((ValueError, TypeError), match=cause):
        verb(*arguments, **options)


def test_a_hidden_scale_that_the_data_cannot_show_is_named():
    sde = jd.SDE(lambda t, x, p: -x, lambda t, x, p: p["sigma"], 1, dict(sigma=1.0, gain=1.0))
    with pytest.warns(RuntimeWarning, match="gain and sigma are not identifiable.*hidden state"):
        assert not jd.estimate(sde, 1.0, YS, observation=jd.observe.gaussian(lambda t, x, p: p["gain"] * x, 0.3)).ok


def test_what_a_verb_cannot_do_is_said():
    with pytest.raises(ValueError, match="needs a `plan`"):
        jax.jit(lambda ys: jd.log_likelihood(double_well(), 1.0, ys, observation=FIRST).value)(YS)
    with pytest.raises(ValueError, match="needs whole states"):
        jd.estimate(OU, 1.0, YS, "euler", observation=FIRST)
    with pytest.raises(ValueError, match="before the first time"):
        jd.smooth(OU, 1.0, YS, observation=FIRST, at=[-1.0])
    with pytest.raises(jd.AccuracyError, match="row 9"):
        jd.estimate(double_well(), 1.0, np.where(np.arange(20) == 9, -999, YS), observation=FIRST)
