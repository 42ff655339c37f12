"""The base of the classes that an eager call reads some thousands of times."""

import equinox as eqx


class Struct(eqx.Module):
    """A module whose methods are plain Python methods.

    Equinox makes a pytree of each method that is looked up, so that the method itself can be an argument of `jit`. For
    these classes that would take a third of a small eager call.
    """

    __getattribute__ = object.__getattribute__
