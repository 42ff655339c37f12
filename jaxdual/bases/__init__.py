"""The families of functions that a solution is expanded in. `basis.py` says what each must provide."""

from .basis import Basis
from .counts import CountBasis
from .fourier import Affine, Fourier
from .hermite import Hermite
from .legendre import Legendre
from .linear import Linear, LinearPlan
from .mesh import MeshBasis
from .monomial import Monomials
from .moving import Moving
from .moving_grid import MovingGrid
from .patch import Patch, SteppedPlan
from .plan import Plan

# A new basis is one more entry here. Of two that have the same `Turn`, the earlier is tried first.
BASES: dict[str, Basis] = {
    kind.name: kind()
    for kind in (Monomials, Hermite, Legendre, Moving, MovingGrid, Affine, Fourier, MeshBasis, CountBasis)
}


def basis_of(plan: Plan) -> Basis:
    """The basis that carries out a plan."""
    if isinstance(plan, LinearPlan):
        return Linear()
    return Patch(plan.projected) if isinstance(plan, SteppedPlan) else BASES[plan.basis]
