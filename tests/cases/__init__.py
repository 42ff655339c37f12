"""Seeded problems for the "right, or refused" contract, one module for each kind.

Each module has a class `Case(seed)`. Cases of one `name` share their compiled programs, `row` is a case's row in the
benchmark's table, and `verdict()` solves it and returns a `judging.Verdict`.
"""
