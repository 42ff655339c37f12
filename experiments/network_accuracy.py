"""How accurate `embed` is: wider and deeper networks, longer times, a parameter as an input, and ten variables."""

import harness
import jax
import numpy as np
import routes
from tqdm import tqdm

import jaxdual as jd

VAN_DER_POL = jd.models.van_der_pol()
MEAN, SQUARE = lambda x: x[0], lambda x: x[1] ** 2


def ball(rng, count, dim, radius):
    z = rng.normal(size=(count, dim))
    return radius * z / np.linalg.norm(z, axis=1, keepdims=True) * rng.uniform(size=(count, 1)) ** (1 / dim)


def on_the_polar_grid(keys_by_width):
    """Van der Pol's E[x₂²] at t = 0.1, by the measure of Sugishita and Ohkubo."""
    truth = jd.expectation(VAN_DER_POL, SQUARE, 0.1, radius=4.0, rtol=1e-8)
    u, rows = jd.expectation(VAN_DER_POL, SQUARE, 0.1, radius=4.0), []
    for hidden, keys in tqdm(keys_by_width.items(), leave=False):
        networks, row = [jd.embed(u, hidden, key=key).network for key in keys], {"units": hidden, "keys": len(keys)}
        for radius in (1, 4):
            grid = routes.polar_grid(radius)
            full = np.array([routes.mse(network, grid, truth(grid)) for network in networks])
            cast = np.array([routes.mse(network.astype("float32"), grid, truth(grid)) for network in networks])
            row |= {f"r ≤ {radius}": np.median(full), f"worst, r ≤ {radius}": full.max()}
            row |= {f"float32 factor, r ≤ {radius}": np.max(cast / full)}
        rows.append(row)
    return rows


def other_problems(keys, rng):
    """Each network against its expectation at random points, and for the parametric one at random parameters."""
    late = jd.expectation(VAN_DER_POL, SQUARE, 1.0, radius=2.0)
    problems = [
        ("van der Pol, t = 1", late, 16),
        ("van der Pol, t = 1", late, (16, 16)),
        ("double well, t = 3", jd.expectation(jd.models.double_well(), MEAN, 3.0, radius=2.0), 8),
        ("Lorenz-96, 10 variables", jd.expectation(jd.models.lorenz96(10), MEAN, 0.1), 16),
    ]
    rows = []

    def record(name, hidden, fits, misfits, truth):
        errors = [np.sqrt(np.mean(np.square(misfit))) / np.ptp(truth) for misfit in misfits]
        reported = np.median([fit.relative_error for fit in fits])
        rows.append(dict(problem=name, hidden=hidden, median=np.median(errors), worst=max(errors), reported=reported))

    for name, u, hidden in tqdm(problems, leave=False):
        points, fits = ball(rng, 5000, u.dim, u.region.radius[0]), [jd.embed(u, hidden, key=key) for key in keys]
        record(name, hidden, fits, [fit.network(points) - u(points) for fit in fits], u(points))

    family = lambda epsilon: jd.expectation(VAN_DER_POL.replace(epsilon=epsilon), SQUARE, 0.1, radius=2.0)
    points, epsilons = ball(rng, 1000, 2, 2.0), rng.uniform(0.5, 1.5, 20)
    truth = np.array([family(epsilon)(points) for epsilon in epsilons])
    fits = [jd.embed(family, 16, ranges={"epsilon": (0.5, 1.5)}, key=key) for key in keys]
    misfits = [fit.network(points, epsilon=epsilons[:, None]) - truth for fit in fits]
    record("van der Pol, ε in [0.5, 1.5]", 16, fits, misfits, truth)
    return rows


def main():
    args = harness.options(__doc__, keys=15, other_keys=3)
    keys = jax.random.split(jax.random.key(args.seed), 1 if args.quick else args.keys)
    few = keys[: args.other_keys]
    results = {"polar grid": on_the_polar_grid({8: keys} if args.quick else {8: keys, 32: few})}
    harness.table(results["polar grid"], "Van der Pol, t = 0.1: MSE on the polar grid, median and worst of the keys")
    if not args.quick:
        results["others"] = other_problems(few, np.random.default_rng(args.seed))
        harness.table(results["others"], "RMS error as a fraction of the range")
    harness.write(args, "network_accuracy", results)


if __name__ == "__main__":
    main()
