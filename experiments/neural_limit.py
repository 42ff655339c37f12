"""The default estimator beside the Bayes limit and the Euler maximum-likelihood estimate, on the same fresh paths."""

import harness
import numpy as np
from neural_models import LINEAR, NONLINEAR, euler_mle, fit, fresh_paths, posterior_mean
from tqdm import tqdm

import jaxdual as jd

CASES = [(g, LINEAR) for g in (0.01, 0.03, 0.05, 0.07, 0.1)] + [(g, NONLINEAR) for g in (0.5, 1.0, 2.0, 3.0)]


def run(args):
    rows = []
    for gamma, prior in tqdm(CASES[::8] if args.quick else CASES, desc="default estimator", leave=False):
        true, xs = fresh_paths(gamma, prior, 2000 if args.quick else 20_000, args.seed + 1)
        answer = fit(gamma, prior, args.seed)(xs)
        others = {"Bayes limit": posterior_mean(gamma, prior, xs), "Euler MLE": euler_mle(gamma, prior, xs)}
        for name, y in true.items():
            scores = {
                label: jd.metrics.r_squared(y, v[name]) for label, v in {"default": answer.params, **others}.items()
            }
            covered = np.mean((np.asarray(answer.lower[name]) <= y) & (y <= np.asarray(answer.upper[name])))
            rows.append({"gamma": gamma, "parameter": name, **scores, "90% coverage": covered})
    harness.table(rows, "R² of the default estimator")
    harness.write(args, "neural_limit", rows)


if __name__ == "__main__":
    run(harness.options(__doc__))
