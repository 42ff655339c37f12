"""What every experiment shares: options, float64, the device line, a printed table, and PNG and JSON output."""

import argparse
import json
from pathlib import Path

import jax
import matplotlib
import numpy as np

matplotlib.use("Agg")
jax.config.update("jax_enable_x64", True)


def options(description, **defaults):
    """Parse `--name value` for each default, and `--seed`, `--out` and `--quick`. Prints the device."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, default in {"seed": 0, "out": Path("results"), **defaults}.items():
        many = isinstance(default, list)
        kind = type(default[0] if many else default)
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=kind, default=default, nargs="+" if many else None, help=" ")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that the script works")
    args = parser.parse_args()
    print(f"Device: {jax.device_count()} x {jax.devices()[0].device_kind}")
    return args


def table(rows, title=None):
    """Print a list of dicts with equal keys as aligned columns."""
    cell = lambda value: f"{value:.4g}" if np.asarray(value).dtype.kind == "f" else str(value)
    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}" if title else "")
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


def write(args, name, results, figure=None):
    """Write `results` to `<out>/<name>.json` and `figure` to `<out>/<name>.png`."""
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{name}.json"
    path.write_text(json.dumps(results, indent=1, default=lambda value: np.asarray(value).tolist()))
    print(f"Wrote {path}")
    if figure is not None:
        figure.savefig(path.with_suffix(".png"), dpi=110, bbox_inches="tight")
        print(f"Wrote {path.with_suffix('.png')}")
