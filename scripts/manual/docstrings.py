"""Adapts two habits of our docstrings to the reader that builds the reference."""

import re

import griffe


class Habits(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            # Several arguments may share one entry. A plain space there would be read as the start of a type.
            joined = lambda names: names[0].replace(", ", ",\N{NO-BREAK SPACE}")
            text = re.sub(r"(?m)^    \w+(, \w+)+:", joined, obj.docstring.value)
            obj.docstring.value = text.replace("\nExample:\n", "\nExamples:\n")
