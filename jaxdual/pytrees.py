"""The base of the library's own records, which an eager call reads some thousands of times."""

import equinox as eqx


class Struct(eqx.Module):
    """A module whose methods are plain Python methods.

    Equinox makes a pytree of each method that is looked up, so that it can be passed to `jit`. No caller needs that of
    a record that is never handed to users, and it would take a fifth of a small eager call.
    """

    __getattribute__ = object.__getattribute__
