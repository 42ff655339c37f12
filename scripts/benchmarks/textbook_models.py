"""How many models from textbooks and papers are answered, and whether rightly."""

import multiprocessing
import os
import time

import harness
import numpy as np
import textbook
from textbook import everyday, reference
from tqdm import tqdm

import jaxdual as jd

SETS = {"textbook": textbook.QUESTIONS, "everyday": everyday.QUESTIONS}
QUESTIONS = textbook.QUESTIONS | everyday.QUESTIONS


def judged(name):
    """An answer is wrong if it misses by more than the tolerance plus the reference's own uncertainty."""
    question, (truth, uncertainty), start = QUESTIONS[name], reference.stored()[name], time.perf_counter()
    try:
        values, plan = question.answer()
    except jd.AccuracyError:
        return dict(model=name, outcome="refused", basis="", miss=np.nan, seconds=time.perf_counter() - start)
    miss = np.max(np.abs(values - truth) / (question.rtol * np.abs(truth) + uncertainty))
    outcome = "right" if miss <= 1 else "wrong"
    return dict(model=name, outcome=outcome, basis=plan.basis, miss=miss, seconds=time.perf_counter() - start)


def main():
    args = harness.options(__doc__, questions="textbook", processes=2)
    stored = reference.stored()
    missing = [name for name in QUESTIONS if name not in stored]  # Delete a model's rows to have them sampled anew.
    if missing:
        reference.store(stored | {name: reference.computed(QUESTIONS[name]) for name in tqdm(missing, "references")})
    names = list(SETS[args.questions])[: 2 if args.quick else None]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(args.processes, maxtasksperchild=1) as pool:
        rows = list(tqdm(pool.imap(judged, names), total=len(names), unit="model"))
    counts = {outcome: sum(row["outcome"] == outcome for row in rows) for outcome in ("right", "refused", "wrong")}
    harness.table(rows, f"{counts}. Each model has a new process, and its time leaves out the imports.")
    harness.write(args, f"textbook_models_{args.questions}", rows)


if __name__ == "__main__":
    main()
