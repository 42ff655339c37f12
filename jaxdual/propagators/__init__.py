"""Solvers of the dual equation dv/dt = G v, which know nothing of the basis that G is written in.

The vectors are the rows of `v`, and a result gains a first axis over the times.
"""
