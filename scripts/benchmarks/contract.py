"""Right, or refused: random models, observables, times, regions and units against finite differences."""

import collections
import multiprocessing
import os

import harness
import random_cases
from tqdm import tqdm


def judge(seeds):
    return [(seed, *random_cases.Case(seed).verdict()) for seed in seeds]


def verdicts(args):
    """A process for each family, since its compiled programs serve no other."""
    families = collections.defaultdict(list)
    for seed in range(args.seed, args.seed + (6 if args.quick else args.cases)):
        case = random_cases.Case(seed)
        families[-case.family.dim, case.name].append(seed)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(args.processes, maxtasksperchild=1) as pool:
        done = pool.imap_unordered(judge, [families[name] for name in sorted(families)])
        for results in tqdm(done, total=len(families), unit="family"):
            yield from results


def main():
    args = harness.options(__doc__, cases=520, processes=2)
    records, groups = [], collections.defaultdict(collections.Counter)
    for seed, verdict, error, uncertainty in verdicts(args):
        case = random_cases.Case(seed)
        records.append(dict(case=repr(case), verdict=verdict, error=error, uncertainty=uncertainty))
        posed = "well posed" if case.family.grid else "no expectation"
        counts = groups[posed, "float64" if case.double else "float32", case.family.dim]
        counts.update({verdict: 1, "unsure": int(uncertainty > 1)})
        if verdict == "wrong" or (verdict == "refused" and case.family.grid and case.double):
            tqdm.write(f"{verdict}: {case}")
    columns = ("right", "refused", "wrong", "unsure")
    rows = [
        dict(problem=posed, precision=precision, dim=dim) | {name: counts[name] for name in columns}
        for (posed, precision, dim), counts in sorted(groups.items())
    ]
    harness.table(rows, "`unsure` counts answers whose reference is itself less accurate than the tolerance.")
    harness.write(args, "contract", dict(summary=rows, cases=records))


if __name__ == "__main__":
    main()
