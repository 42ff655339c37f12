"""Right, or refused: random models, observables, times, regions and units against finite differences."""

import collections

import harness
import jax
import random_cases
from tqdm import tqdm


def main():
    args = harness.options(__doc__, cases=600)
    cases = [random_cases.Case(seed) for seed in range(args.seed, args.seed + (12 if args.quick else args.cases))]
    records, groups, family = [], collections.defaultdict(collections.Counter), None
    for case in tqdm(sorted(cases, key=lambda case: (case.family.dim, case.name, case.double)), disable=None):
        if family not in (None, case.name):
            jax.clear_caches()  # A family's programs serve no other, and a process can hold only so many.
        family = case.name
        verdict, error, uncertainty = case.verdict()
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
