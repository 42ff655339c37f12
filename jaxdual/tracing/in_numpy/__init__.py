"""Runs a traced program in NumPy, one operation at a time, so that work which is done once needs no compiling."""
