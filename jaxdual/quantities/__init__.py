"""The verbs that solve the backward equation: one file for each, with its result."""
