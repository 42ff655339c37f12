"""Right, or refused: seeded problems of every kind in `tests/cases`, against closed forms and finite differences."""

import collections
import importlib
import multiprocessing
import os

import harness
import jax
from tqdm import tqdm

jax.config.update("jax_enable_x64", True)  # for the references; a case in float32 turns it off for its own call

CASES = dict(expectations=520, gradients=240, reused_plans=180, faces=130, sampled_means=270, offsets=150, idioms=129)
CASES |= dict(one_start=200, exits=170, laws=156, jumps=225)


def case_of(kind, seed):
    return importlib.import_module(f"cases.{kind}").Case(seed)


def judge(family):
    kind, seeds = family
    cases = [case_of(kind, seed) for seed in seeds]
    return [dict(kind=kind, row=case.row, case=repr(case), **case.verdict()._asdict()) for case in cases]


def verdicts(args):
    """A family's cases go to one process, since they share their compiled programs."""
    families = collections.defaultdict(list)
    for kind in args.kinds:
        for seed in range(args.seed, args.seed + (3 if args.quick else round(args.share * CASES[kind]))):
            families[kind, case_of(kind, seed).name].append(seed)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        done = pool.imap_unordered(judge, [(kind, seeds) for (kind, _), seeds in families.items()])
        for records in tqdm(done, total=len(families), unit="family"):
            yield from records


def main():
    args = harness.options(__doc__, kinds=list(CASES), share=1.0, processes=2)
    records, groups = [], collections.defaultdict(collections.Counter)
    for record in verdicts(args):
        records.append(record)
        groups[record["kind"], record["row"]].update({record["outcome"]: 1, "unsure": int(record["uncertainty"] > 1)})
        if record["outcome"] == "wrong":
            tqdm.write(f"wrong by {record['error']:.3g} tolerances: {record['case']}")
    columns = ("right", "refused", "wrong", "unsure")
    rows = [
        dict(kind=kind, problems=row) | {name: counts[name] for name in columns}
        for (kind, row), counts in sorted(groups.items())
    ]
    harness.table(rows, "`unsure` counts answers whose reference is itself less accurate than the tolerance.")
    harness.write(args, "contract", dict(summary=rows, cases=records))


if __name__ == "__main__":
    main()
