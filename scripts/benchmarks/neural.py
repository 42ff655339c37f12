"""The default estimator beside sbi on the linear equation at γ = 0.03, simulation and compilation included."""

import contextlib
import tempfile

import harness
import jax
import numpy as np
import timing
from neural_models import LINEAR, fit, fresh_paths

import jaxdual as jd


def main():
    args = harness.options(__doc__, paths=[10_000, 40_000])
    true, xs = fresh_paths(0.03, LINEAR, 100 if args.quick else 20_000)
    score, rows = lambda estimate: jd.metrics.r_squared(true["alpha"], estimate), []
    for paths in [500] if args.quick else args.paths:
        jax.clear_caches()
        seconds, estimator = timing.once(lambda paths=paths: fit(0.03, LINEAR, paths=paths))
        rows.append(
            {"method": f"jaxdual, {paths} paths", "seconds": seconds, "R²": score(estimator(xs).params["alpha"])}
        )
    many = np.tile(xs, (10, 1, 1))
    print(f"Paths estimated a second: {len(many) / timing.compiled(lambda: estimator(many))[0]:.3g}")

    import torch
    from sbi.inference import NPE
    from sbi.utils import BoxUniform

    tensor = lambda array: torch.as_tensor(array, dtype=torch.float32)

    def with_sbi():
        theta, paths = fresh_paths(0.03, LINEAR, 200 if args.quick else 10_000, seed=2)
        inference = NPE(BoxUniform(tensor([1.0]), tensor([2.0])), density_estimator="mdn", show_progress_bars=False)
        return inference.append_simulations(tensor(theta["alpha"][:, None]), tensor(paths[:, 1:, 0])).train()

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # sbi writes logs where it runs.
        seconds, density = timing.once(with_sbi)
    with torch.no_grad():
        draws = torch.cat([density.sample((500,), part)[..., 0] for part in tensor(xs[:, 1:, 0]).split(500)], 1)
    mean = torch.where((draws >= 1) & (draws <= 2), draws, torch.nan).nanmean(0).nan_to_num(1.5)
    rows.append({"method": "sbi, 10000 paths", "seconds": seconds, "R²": score(mean.numpy())})
    harness.table(rows)
    harness.write(args, "benchmark_neural", rows)


if __name__ == "__main__":
    main()
