"""Exit densities, barrier prices and stationary laws against PyDDM, QuantLib and fplanck, at equal error, in one run.

A density is compared on the same points for both: PyDDM's 2,000 times, and a grid of 61² in the plane.

Each peer is timed from its own model object to its answer, on the coarsest grid that meets the error. Ours is timed as
a compiled function of the model's parameters, with the plan of an eager call and with all its checks; as that eager
call made again; and cold, in a new process with its imports.
"""

import json
import sys

import harness
import numpy as np
import timing

TIMES = 0.001 * np.arange(1, 2001)  # PyDDM's
FEWER_TIMES = np.geomspace(0.02, 2, 80)  # Straight lines between these are more accurate than PyDDM is.
BARRIER = dict(spot=100.0, strike=100.0, barrier=95.0, rebate=3.0, rate=0.08, carry=0.04, sigma=0.25, t=0.5)
NOISE, COUPLING, HALF_WIDTH = 0.7, 0.5, 3.0  # of the double well in the plane, and of the box that it is compared on
CURL = {"gradient": 0.0, "rotating": 0.5}
PRICE_ERROR = 1e-4
MOST_CELLS = 300  # on an axis of fplanck's grid. If its error is larger than ours there, the ratio is too low.


def potential(x, y):
    return x**4 / 4 - x**2 / 2 + y**2 / 2 + COUPLING * x * y


def force(x, y, curl):
    """A part that runs along the contours of the potential leaves Boltzmann's law as it is."""
    along_x, along_y = x - x**3 - COUPLING * y, -y - COUPLING * x
    return along_x + curl * along_y, along_y - curl * along_x


def boltzmann(x, y):
    weight, fine = lambda x, y: np.exp(-2 * potential(x, y) / NOISE**2), np.linspace(-6, 6, 601)
    return weight(x, y) / (weight(fine[:, None], fine[None]).sum() * (fine[1] - fine[0]) ** 2)


def exit_density():
    """Through both faces, for dX = (1 − 2X) dt + dW between ±1: by Chebyshev collocation and its eigenvectors."""
    x, weights = np.cos(np.pi * np.arange(65) / 64), np.r_[2, np.ones(63), 2] * (-1) ** np.arange(65)
    slope = np.outer(weights, 1 / weights) / (x[:, None] - x + np.eye(65))
    slope -= np.diag(slope.sum(1))
    generator = (1 - 2 * x)[:, None] * slope + slope @ slope / 2
    rates, modes = np.linalg.eig(generator[1:-1, 1:-1])
    return ((modes[31] * np.exp(np.outer(TIMES, rates))) @ np.linalg.solve(modes, generator[1:-1, [-1, 0]])).real


def ours(job):
    """`solve(parameter, **options)` gives a result and `read` its numbers; then the parameter, and the tolerance."""
    import jax
    import jax.numpy as jnp

    import jaxdual as jd

    jax.config.update("jax_enable_x64", True)
    if job in ("exit", "exit-all"):
        times = FEWER_TIMES if job == "exit" else TIMES
        model = lambda leak: jd.SDE(
            lambda t, x, p: 1 - p * x, lambda t, x, p: 1.0, 1, leak, domain=(-1, 1), boundary="absorbing"
        )
        solve = lambda leak, **options: jd.first_passage(model(leak), times, radius=0, **options)
        on_all = jax.vmap(lambda values: jnp.interp(TIMES, times, values, left=0.0), 1, 1)
        return solve, lambda exit: on_all(exit.density(0.0)[:, 0]), 2.0, dict(rtol=1e-3, atol=5e-3)
    if job == "barrier":
        model = lambda sigma: jd.SDE(
            lambda t, x, p: 0.04 * x, lambda t, x, p: p * x, 1, sigma, domain=(95, None), boundary="absorbing"
        )
        payoff = lambda x: jnp.where(x[0] <= 95, 3.0, jnp.maximum(x[0] - 100, 0))
        solve = lambda sigma, **options: jd.expectation(
            model(sigma), payoff, 0.5, center=100, radius=0, discount=0.08, **options
        )
        return solve, lambda u: u(100.0), 0.25, dict(rtol=0.0, atol=PRICE_ERROR)
    drift = lambda t, x, p: jnp.array(force(*x, CURL[job]))
    solve = lambda noise, **options: jd.density(
        jd.SDE(drift, lambda t, x, p: p, 2, noise), np.inf, [0.0, 0.0], **options
    )
    return solve, lambda p: p(plane(61)), NOISE, dict(rtol=1e-2)


def plane(count):
    return np.stack(np.meshgrid(*[np.linspace(-HALF_WIDTH, HALF_WIDTH, count)] * 2, indexing="ij"), -1)


def by_pyddm():
    import pyddm

    model = pyddm.gddm(drift=lambda x: 1 - 2 * x, noise=1.0, bound=1.0, mixture_coef=0, dx=0.001, dt=0.001, T_dur=2.0)
    solution = model.solve()
    return np.column_stack([solution.pdf("error"), solution.pdf("correct")])[1:]


def by_quantlib(grid):
    import QuantLib as ql

    today, days = ql.Date(1, 1, 2027), ql.Actual360()
    ql.Settings.instance().evaluationDate = today
    flat = lambda rate: ql.YieldTermStructureHandle(ql.FlatForward(today, rate, days))
    volatility = ql.BlackVolTermStructureHandle(ql.BlackConstantVol(today, ql.NullCalendar(), 0.25, days))
    process = ql.BlackScholesMertonProcess(ql.QuoteHandle(ql.SimpleQuote(100.0)), flat(0.04), flat(0.08), volatility)
    payoff, exercise = ql.PlainVanillaPayoff(ql.Option.Call, 100.0), ql.EuropeanExercise(today + 180)
    option = ql.BarrierOption(ql.Barrier.DownOut, 95.0, 3.0, payoff, exercise)
    option.setPricingEngine(ql.FdBlackScholesBarrierEngine(process, *grid))
    return option.NPV()


def by_fplanck(job, count):
    """Its density on our points, by a cubic spline. Given a potential, it is exact at its own nodes."""
    from fplanck.solver import FokkerPlanck
    from scipy import constants, interpolate

    temperature, spacing = NOISE**2 / 2 / constants.k, 2 * HALF_WIDTH / count
    model = dict(force=lambda x, y: np.array(force(x, y, CURL[job]))) if CURL[job] else dict(potential=potential)
    solver = FokkerPlanck(temperature=temperature, drag=1.0, extent=[2 * HALF_WIDTH] * 2, resolution=spacing, **model)
    spline = interpolate.RectBivariateSpline(*solver.axes, solver.steady_state() / spacing**2)
    return spline.ev(*plane(61).transpose(2, 0, 1))


def timed(job, error_of):
    """Our times, and our error."""
    import jax

    solve, read, parameter, tolerance = ours(job)
    plan = solve(parameter, **tolerance).plan
    function = jax.jit(lambda parameter: read(solve(parameter, plan=plan, **tolerance)))
    seconds, values = timing.compiled(lambda: function(parameter), 15)
    again, _ = timing.compiled(lambda: read(solve(parameter, **tolerance)), 3)
    cold, _ = timing.fresh(__file__, "--cold", job)
    return dict(error=error_of(np.asarray(values)), compiled=seconds, eager=again, cold=cold, plan=str(plan))


def row(job, peer, found, peer_error, peer_seconds, grid):
    ratio = peer_seconds / found["compiled"]
    return dict(job=job, **found, peer=peer, grid=grid, peer_error=peer_error, peer_seconds=peer_seconds, ratio=ratio)


def exit_row(job):
    truth = exit_density()
    error_of = lambda values: float(abs(values - truth)[TIMES >= 0.02].max())  # Collocation is poor before then.
    seconds, theirs = timing.compiled(by_pyddm, 3)
    return row(job, "PyDDM", timed(job, error_of), error_of(theirs), seconds, "dx = dt = 0.001")


def barrier_row(job):
    from cases.exits import down_and_out_call

    error_of = lambda price: float(abs(price - down_and_out_call(**BARRIER)))
    grids = sorted(((100 * 2**i, 100 * 2**j) for i in range(7) for j in range(5)), key=np.prod)
    # An error can vanish by chance, so a grid must also meet it with twice the steps.
    meets = lambda steps, points: all(error_of(by_quantlib((own, points))) <= PRICE_ERROR for own in (steps, 2 * steps))
    grid = next(grid for grid in grids if meets(*grid))
    seconds, price = timing.compiled(lambda: by_quantlib(grid))
    return row(job, "QuantLib", timed(job, error_of), error_of(price), seconds, f"{grid[0]} × {grid[1]}")


def density_row(job):
    truth = boltzmann(*plane(61).transpose(2, 0, 1))
    error_of = lambda values: float(abs(values - truth).max() / truth.max())
    found = timed(job, error_of)
    count, order = 20, 2 if CURL[job] else 4  # of its differences, or of the spline
    while True:
        seconds, values = timing.once(lambda count=count: by_fplanck(job, count))
        if (excess := error_of(values) / found["error"]) <= 1 or count == MOST_CELLS:
            break
        count = min(int(1.02 * count * min(excess ** (1 / order), 3)) + 1, MOST_CELLS)
    return row(job, "fplanck", found, error_of(values), seconds, f"{count}²")


JOBS = {
    "exit": exit_row,
    "exit-all": exit_row,
    "barrier": barrier_row,
    "gradient": density_row,
    "rotating": density_row,
}


def main():
    if "--cold" in sys.argv:
        solve, read, parameter, tolerance = ours(sys.argv[-1])
        return print(json.dumps(float(np.sum(read(solve(parameter, **tolerance))))))
    args = harness.options(__doc__, jobs=list(JOBS))
    rows = [JOBS[job](job) for job in args.jobs]
    harness.table(rows, "Times are in seconds. The ratio is the peer's time over our compiled one.")
    harness.write(args, "exit_peers", rows)


if __name__ == "__main__":
    main()
