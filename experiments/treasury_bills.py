"""Short-rate models fitted to the quarterly US three-month Treasury bill rate, 1959 to 2009, and a forecast."""

import harness
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import macrodata

import jaxdual as jd

LAST_FITTED = "2004-12-31"


def bill_rate():
    """Percent a year, averaged over each quarter."""
    data = macrodata.load_pandas().data
    return pd.Series(data["tbilrate"].to_numpy(), pd.date_range("1959-01-01", periods=len(data), freq="QS"))


def main():
    args = harness.options(__doc__)
    rate = bill_rate()
    past, future = rate[:LAST_FITTED], rate[LAST_FITTED:]
    models = [jd.models.ornstein_uhlenbeck(), jd.models.cir(), jd.models.ckls()][: 2 if args.quick else 3]
    fits = []
    for sde in models:
        fits.append(jd.estimate(sde, past.index, past, time_unit="year"))
        print(f"\n{fits[-1]}")
    rows = [{"model": est.sde.name, "log-likelihood": est.log_likelihood, "AIC": est.aic} for est in fits]
    harness.table(rows, "Gaussian quasi-likelihoods; the lower AIC is the better")

    best = min(fits, key=lambda est: est.aic)
    law = jd.density(best.sde, np.arange(1, len(future) + 1) / 4, past.iloc[-1])
    low, median, high = np.pad(law.quantile([0.05, 0.5, 0.95]), ((0, 0), (1, 0)), constant_values=past.iloc[-1])
    dates = rate.index[len(past) - 1 :]
    forecast = [
        {"date": f"{date:%Y-%m}", "5%": low[i], "median": median[i], "95%": high[i], "observed": rate[date]}
        for i, date in enumerate(dates)
    ]
    harness.table(forecast[4::4], f"Forecast from {dates[0]:%Y-%m} by {best.sde.name}, at the estimated parameters")

    figure, axes = plt.subplot_mosaic("AAA;BCD", figsize=(10, 5.5), layout="constrained")
    axes["A"].plot(past, color="0.2", label="fitted data")
    axes["A"].plot(rate[dates], color="C3", label="held out")
    axes["A"].plot(dates, median, color="C0", label=f"{best.sde.name.upper()} forecast: median and 90% band")
    axes["A"].fill_between(dates, low, high, color="C0", alpha=0.2, linewidth=0)
    axes["A"].set_ylabel("three-month bill rate (%)")
    axes["A"].legend(frameon=False)
    jd.plot.residuals(best, [axes[name] for name in "BCD"])
    axes["B"].set_xlabel("years since 1959")
    results = {
        "fits": [row | {"params": est.params} for row, est in zip(rows, fits, strict=True)],
        "forecast": forecast,
    }
    harness.write(args, "treasury_bills", results, figure)


if __name__ == "__main__":
    main()
