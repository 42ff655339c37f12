"""A Heston call to a relative error of 1e-4, against QuantLib's finite differences at their best grid.

Ours is timed as a compiled function of the parameters, with the plan of an eager call and with all its checks. QuantLib
has the smallest grid that meets the error, found with the true price in hand: first at the one strike, where some very
coarse grid is right by luck, and then also at the strikes on either side. Its engine for Heston's formula, which
serves that one model, is timed too.
"""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import QuantLib as ql
import timing
from textbook.everyday import heston_call

import jaxdual as jd

SPOT, STRIKE, YEARS, ERROR = 100.0, 100.0, 1.0, 1e-4
STRIKES = {"one strike": [STRIKE], "three strikes": [105.0, STRIKE, 95.0]}
CASES = {  # κ, θ, ξ, ρ and the first variance
    "Fang and Oosterlee's": (1.5768, 0.0398, 0.5751, -0.5711, 0.0175),
    "the defaults of `models.heston`": (2.0, 0.04, 0.3, -0.7, 0.04),
}
SHAPES = [(1, 4, 1), (1, 4, 1.5), (1, 10, 1.5), (1, 8, 4)]  # of a grid in time, price and variance
GRIDS = sorted((tuple(round(10 * 1.3**k * n) for n in shape) for k in range(11) for shape in SHAPES), key=np.prod)
SCHEMES = ("Hundsdorfer", "ModifiedCraigSneyd")


def ours(parameters, **plan):
    start, payoff = jnp.array([np.log(SPOT), parameters[-1]]), lambda x: jnp.maximum(jnp.exp(x[0]) - STRIKE, 0)
    u = jd.expectation(jd.models.heston(0.0, *parameters[:-1]), payoff, YEARS, center=start, radius=0, **plan)
    return u(start), u


def by_quantlib(parameters, grid=None, scheme=None, strike=STRIKE):
    today = ql.Date(1, 1, 2027)
    ql.Settings.instance().evaluationDate = today
    no_interest = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.0, ql.Actual360()))
    spot = ql.QuoteHandle(ql.SimpleQuote(SPOT))
    model = ql.HestonModel(ql.HestonProcess(no_interest, no_interest, spot, parameters[-1], *parameters[:-1]))
    exercise = ql.EuropeanExercise(today + round(360 * YEARS))
    option = ql.VanillaOption(ql.PlainVanillaPayoff(ql.Option.Call, strike), exercise)
    if grid is None:
        option.setPricingEngine(ql.AnalyticHestonEngine(model))
    else:
        option.setPricingEngine(ql.FdHestonVanillaEngine(model, *grid, 0, getattr(ql.FdmSchemeDesc, scheme)()))
    return option.NPV()


def compared(parameters):
    truth = heston_call(*parameters, YEARS, STRIKE)
    _, u = ours(parameters)
    planned = jax.jit(lambda parameters: ours(parameters, plan=u.plan)[0])
    row = dict(order=u.plan.order, error=abs(planned(parameters) / truth - 1))
    row |= dict(eager=timing.steady(lambda: ours(parameters)), compiled=timing.steady(lambda: planned(parameters)))
    row |= dict(formula=timing.steady(lambda: by_quantlib(parameters)))
    prices = {strike: heston_call(*parameters, YEARS, strike) for strike in STRIKES["three strikes"]}
    meets = lambda setting, strike: abs(by_quantlib(parameters, *setting, strike) / prices[strike] - 1) <= ERROR
    for name, strikes in STRIKES.items():
        setting = next(one for one in itertools.product(GRIDS, SCHEMES) if all(meets(one, k) for k in strikes))
        seconds = timing.steady(functools.partial(by_quantlib, parameters, *setting))
        yield row | dict(at=name, setting=str(setting), QuantLib=seconds, ratio=seconds / row["compiled"])


if __name__ == "__main__":
    args = harness.options(__doc__)
    rows = [dict(parameters=name) | row for name, parameters in CASES.items() for row in compared(parameters)]
    harness.table(rows, "Seconds")
    harness.write(args, "heston", rows)
