"""What rounding the initial values to whole molecules does to the conserved totals."""

import warnings

import jax
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import MesokinWarning
from mesokin.network.network import Network
from mesokin.network.reaction import format_side
from mesokin.network.subsystem import subsystem
from mesokin.numerics.tracing import concrete
from mesokin.simulation.layout import layout_of

_TOLERATED = 0.02


def warn_if_totals_round(net: Network) -> None:
    """A rounded total never relaxes, so methods that count molecules then part from the others."""
    if (known := concrete(net)) is None:
        return
    structure, molecules = net.structure, np.asarray(_molecules(known))
    change = (np.floor(molecules + 0.5) - molecules) * layout_of(structure).whole
    if not np.any(np.abs(change) > _TOLERATED * molecules):
        return
    for law in subsystem(structure, structure.species).laws:
        if abs(law @ change) > _TOLERATED * (np.abs(law) @ molecules):
            terms = tuple((k, w) for k, w in zip(structure.species, law, strict=True) if w)
            total, name = law @ molecules, format_side(terms).replace("+ -", "- ")
            warnings.warn(
                f"the conserved total {name} is {total:.3g} molecules, which is rounded to "
                f"{total + law @ change:.0f} here but not in the rate equations or the LNA: give "
                "initial values that are whole molecules, as in G = 1 / volume",
                MesokinWarning,
                stacklevel=4,
            )
            return


@jax.jit
def _molecules(net: Network) -> Float[Array, " species"]:
    kinetics = net.kinetics()
    return kinetics.initial * kinetics.molecules_per_unit
