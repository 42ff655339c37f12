"""The study of Xie et al.: Figures 3 to 6, Tables 1 to 4, and path length, transfer function and learning rate."""

import harness
import matplotlib.pyplot as plt
import neural_limit
import numpy as np
from neural_models import LINEAR, NONLINEAR, euler_mle, fit, fresh_paths, model, posterior_mean, times
from tqdm import tqdm

import jaxdual as jd


def studies():
    """For each study, the changes to the paper's set-up that it tries."""
    other = {"prior": NONLINEAR, "gamma": 0.5, "hidden": (30,)}
    ranges = [((1, 2), (1, 2)), ((25, 50), (1, 2)), ((25, 50), (0.1, 0.2)), ((25, 50), (0.01, 0.02))]
    return {
        "figure_3": [{"wiener_paths": k, "epochs": 200, "patience": 200} for k in (1, 5)],
        "figure_4": [{"gamma": g, "wiener_paths": k} for g in (0.03, 0.07) for k in (1, 5, 20, 100)],
        "table_1": [{"gamma": 0.07, "hidden": h} for h in [(2,), (30,), (68,), (15, 15), (10, 10, 10)]],
        "figure_5": [{"gamma": g, "shapes": [(30,), (15, 15), (10, 10, 10)]} for g in (0.01, 0.03, 0.05, 0.07, 0.1)],
        "table_2": [other | {"hidden": h} for h in [(30,), (60,), (50, 50)]],
        "table_3": [{"prior": NONLINEAR, "gamma": g, "shapes": [(30,), (60,), (50, 50)]} for g in (0.5, 1.0, 2.0, 3.0)],
        "table_4": [other | {"prior": {"alpha": a, "beta": b}} for a, b in ranges],
        "path_length": [{"steps": n} for n in (10, 50, 200)],
        "transfer": [{"transfer": name} for name in ("logistic", "linear", "tanh", "sine", "gaussian")],
        "learning_rate": [{"learning_rate": rate} for rate in (0.01, 0.1, 0.5)],
    }


def trial(args, gamma=0.03, prior=LINEAR, steps=50, shapes=None, **options):
    """Train a network of the paper's kind and score it: `(rows, estimator)`. Of several `shapes`, keep the best."""
    if shapes:
        trials = (trial(args, gamma, prior, steps, hidden=hidden) for hidden in shapes)
        return max(trials, key=lambda result: result[0][-1]["paper"])
    options = {"grid": 101 if len(prior) == 1 else 21, "epochs": 2 if args.quick else args.epochs, **options}
    estimator = fit(gamma, prior, args.seed, steps, method="paper", **options)
    true, xs = fresh_paths(gamma, prior, 5000, args.seed + 1, steps)
    answers = {
        "paper": estimator(xs).params,
        "Bayes limit": posterior_mean(gamma, prior, xs),
        "Euler MLE": euler_mle(gamma, prior, xs),
    }
    middle = {name: (np.mean(ends),) * 2 for name, ends in prior.items()}
    sde = model(gamma, prior).replace(**{name: ends[0] for name, ends in middle.items()})
    _, typical = fresh_paths(gamma, middle, 500, args.seed, steps)
    ratio = np.mean(jd.metrics.noise_ratio(sde, times(steps), typical))
    shares = jd.metrics.drift_shares(sde, times(steps), typical, list(prior))
    rows = []
    for name, y in true.items():
        scores = {label: jd.metrics.r_squared(y, answer[name]) for label, answer in answers.items()}
        error = jd.metrics.aape(y, answers["paper"][name])
        rows.append({"parameter": name, **scores, "AAPE": error, "P_gamma": ratio, "share": np.mean(shares[name])})
    return rows, estimator


def training_score(estimator):
    """R² on the training set, from the loss ½(0.4 e)² of errors e in targets spread evenly over [−1, 1]."""
    history = estimator.history
    return 1 - 2 * history.training[max(int(history.best_epoch) - 1, 0)] / 0.4**2 / np.linspace(-1, 1, 101).var()


def plot_scores(ax, xs, rows, **labels):
    for label in ("paper", "Bayes limit", "Euler MLE"):
        ax.plot(xs, [row[label] for row in rows], "o-", label=label)
    ax.set(ylabel="R²", ylim=(-0.3, 1), **labels)
    ax.legend()


def picture(name, cases, rows, estimators):
    if not name.startswith("figure"):
        return None
    figure, axes = plt.subplots(1, 4 if name == "figure_5" else 2, figsize=(11, 3), layout="constrained")
    if name == "figure_3":
        for ax, case, estimator in zip(axes, cases, estimators, strict=True):
            jd.plot.history(estimator.history, ax=ax).set(title=f"{case['wiener_paths']} Wiener paths", yscale="log")
    elif name == "figure_4":
        for ax, i in zip(axes, (0, 4), strict=True):
            counts = [case["wiener_paths"] for case in cases[i : i + 4]]
            plot_scores(ax, counts, rows[i : i + 4], xlabel="Wiener paths", title=f"γ = {cases[i]['gamma']}")
            ax.plot(counts, [training_score(estimator) for estimator in estimators[i : i + 4]], "k:", label="training")
            ax.legend()
    else:
        plot_scores(axes[0], [case["gamma"] for case in cases], rows, xlabel="γ")
        for ax, case, estimator in zip(axes[1:], cases[::2], estimators[::2], strict=True):
            true, xs = fresh_paths(case["gamma"], LINEAR, 505, wiener_paths=5)
            jd.plot.estimates(true["alpha"], estimator(xs).params["alpha"], ax=ax).set(title=f"γ = {case['gamma']}")
    return figure


def main():
    args, tables = harness.options(__doc__, epochs=15, only=[*studies(), "limit"]), {}
    for name, cases in studies().items():
        if name in args.only:
            results, estimators = zip(
                *(trial(args, **case) for case in tqdm(cases, desc=name, leave=False)), strict=True
            )
            tables[name] = [
                {"set-up": str(case), **row} for case, rows in zip(cases, results, strict=True) for row in rows
            ]
            harness.table(tables[name], name)
            harness.write(args, f"neural_{name}", tables[name], picture(name, cases, tables[name], estimators))
    if {"figure_5", "table_3"} <= set(tables):
        figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
        series = {"linear, α": tables["figure_5"], "non-linear, β": tables["table_3"][1::2]}
        for ax, (title, rows) in zip(axes, series.items(), strict=True):
            plot_scores(ax, [row["P_gamma"] for row in rows], rows, xlabel="P_γ", title=title)
        harness.write(args, "neural_figure_6", series, figure)
    if "limit" in args.only:
        neural_limit.run(args)


if __name__ == "__main__":
    main()
