"""The peers' side of `filters.py`: cd-dynamax and pypomp, which run in an interpreter of their own.

It reads the data from the `.npz` file that it is given, and prints one line of JSON.
"""

import json
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pypomp
import pypomp.functional
from cd_dynamax import EKFHyperParams, ParamsCDNLGSSM, cdnlgssm_filter
from cd_dynamax.dynamax.linear_gaussian_ssm.inference import ParamsLGSSMInitial
from cd_dynamax.src.continuous_discrete_nonlinear_gaussian_ssm import cdnlgssm_utils as parts
from pypomp.types import (
    CovarDict,
    InitialTimeFloat,
    ObservationDict,
    ParamDict,
    RNGKey,
    StateDict,
    StepSizeFloat,
    TimeFloat,
)
from timing import compiled, once

jax.config.update("jax_enable_x64", True)
PARTICLES, RUNS, STEPS = 2000, 10, 10  # for pypomp. Heun's steps of 0.1 leave a bias of about 1 in its log-likelihood.


class Well(NamedTuple):
    params: jax.Array

    def f(self, x, u=None, t=None):
        return self.params[0] * x - self.params[1] * x**3


def extended_kalman(ys, **tuning):
    """cd-dynamax's extended filter for the double well, with Dopri5 at a step of 0.1."""
    ts, one = 0.5 * np.arange(len(ys))[:, None], jnp.eye(1)

    def value(p):
        params = ParamsCDNLGSSM(
            ParamsLGSSMInitial(parts.LearnableVector(jnp.zeros(1)), parts.LearnableMatrix(one)),
            parts.ParamsCDNLGSSMDynamics(
                Well(p[:2]), parts.LearnableMatrix(p[2] * one), parts.LearnableMatrix(one), 1.0
            ),
            parts.ParamsCDNLGSSMEmissions(
                parts.LearnableLinear(one, jnp.zeros(1)), parts.LearnableMatrix(p[3] ** 2 * one)
            ),
        )
        settings = EKFHyperParams(diffeqsolve_settings=dict(dt0=0.1, **tuning))
        return cdnlgssm_filter(params, ys[:, None], jnp.asarray(ts), settings, warn=False).marginal_loglik

    both = jax.jit(jax.value_and_grad(value))
    call = lambda: both(jnp.array([1.0, 1.0, 0.7, 0.3]))
    cold, (seconds, (found, _)) = once(call)[0], compiled(call)
    return {"cold": cold, "seconds": seconds, "value": float(found)}


def start(theta_: ParamDict, key: RNGKey, covars: CovarDict, t0: InitialTimeFloat):
    x, v = jnp.array([1.0, 0.7]) * jax.random.normal(key, (2,))
    return {"x": x, "v": v}


def step(X_: StateDict, theta_: ParamDict, key: RNGKey, covars: CovarDict, t: TimeFloat, dt: StepSizeFloat):
    force = lambda x, v: theta_["a"] * x - theta_["b"] * x**3 - theta_["friction"] * v
    x, v, kick = X_["x"], X_["v"], theta_["sigma"] * jnp.sqrt(dt) * jax.random.normal(key)
    x_ahead, v_ahead = x + dt * v, v + dt * force(x, v) + kick
    return {"x": x + dt * (v + v_ahead) / 2, "v": v + dt * (force(x, v) + force(x_ahead, v_ahead)) / 2 + kick}


def density(Y_: ObservationDict, X_: StateDict, theta_: ParamDict, covars: CovarDict, t: TimeFloat):
    return jax.scipy.stats.norm.logpdf(Y_["y"], X_["x"], theta_["noise"])


def particles(ys):
    """pypomp's bootstrap filter for Duffing's oscillator, and its differentiable filter."""
    theta = dict(a=1.0, b=1.0, friction=0.5, sigma=0.7, noise=0.2)
    table = pd.DataFrame({"y": ys}, index=1.0 + np.arange(len(ys)))
    model = pypomp.Pomp(table, pypomp.PompParameters(theta), ("x", "v"), 0.0, start, step, dmeas=density, nstep=STEPS)
    struct, vector = model.to_struct(), jnp.array([[theta[name] for name in model.canonical_param_names]])
    keys = jax.random.split(jax.random.key(0), RUNS)
    value = jax.jit(lambda key: pypomp.functional.pfilter(struct, vector, PARTICLES, key.reshape(1, 1))["logLik"].sum())
    both = jax.jit(jax.value_and_grad(lambda p: pypomp.functional.mop(struct, p, PARTICLES, 0.97, keys[:1]).sum()))
    values = [float(value(key)) for key in keys]
    return {
        "particles": PARTICLES,
        "value": np.mean(values),
        "spread": np.std(values, ddof=1),
        "value seconds": compiled(lambda: value(keys[0]), 2)[0],
        "seconds": compiled(lambda: both(vector), 2)[0],
    }


if __name__ == "__main__":
    data = np.load(sys.argv[1])
    well = jnp.asarray(data["well"])
    found = {"cd-dynamax": extended_kalman(well), "cd-dynamax, tuned": extended_kalman(well, max_steps=8)}
    print(json.dumps(found | {"pypomp": particles(data["duffing"])}))
