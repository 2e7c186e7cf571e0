"""Rounding to whole molecules: at random for what events assign, to the nearest at the start."""

import warnings

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.errors import MesokinWarning
from mesokin.network.event import Event
from mesokin.network.network import Network
from mesokin.network.sides import format_side
from mesokin.network.structure import Structure
from mesokin.network.subsystem import subsystem
from mesokin.numerics import streams
from mesokin.numerics.compiled import jit
from mesokin.numerics.lattice import nearest_count, snapped
from mesokin.numerics.streams import Stream
from mesokin.numerics.tracing import concrete

# Rounding may move a conserved total by this share of it without a word.
_TOLERATED = 0.02


def round_assigned(
    structure: Structure,
    molecules: Float[Array, " species"],
    fired: Bool[Array, " events"],
    stream: Stream,
) -> Float[Array, " species"]:
    """Whole counts whose means are the `molecules` that the event which `fired` has left.

    A count goes up with the probability of its fraction. The fractions of one of `shares` are laid
    end to end, and a comb of unit spacing at a random offset picks those that go up, so that their
    sum is rounded as a whole (systematic sampling).
    """
    counts = molecules
    for event, chosen in zip(structure.events, fired, strict=True):
        if not (groups := shares(structure, event)):
            continue
        places = np.concatenate(groups)
        group = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        below, fraction = jnp.divmod(snapped(molecules[places]), 1.0)
        offsets = streams.uniform(streams.branch(stream, len(groups)))[group]
        starts = offsets + jnp.matmul(np.tril(group[:, None] == group, -1), fraction)
        rounded = below + jnp.floor(starts % 1 + fraction)
        counts = counts.at[places].set(jnp.where(chosen, rounded, counts[places]))
    return counts


def shares(structure: Structure, event: Event) -> list[list[int]]:
    """The counted species that an event assigns, grouped if their values read the same one.

    `A = A / 2, B = B + A / 2` shares out the molecules of A, so the two are rounded together.
    `M = M / 2, P = P / 2` are rounded independently.
    """
    counted = {name for name, i in structure.index.items() if structure.whole[i]}
    groups: list[tuple[set[str], list[int]]] = []
    for target, value in event.assignments:
        if target in counted:
            read, places = structure.reads([value]) & counted, [structure.index[target]]
            for group in [group for group in groups if group[0] & read]:
                groups.remove(group)
                read, places = read | group[0], group[1] + places
            groups.append((read, places))
    return [places for _, places in groups]


def warn_if_totals_round(net: Network) -> None:
    """A rounded total never relaxes, so methods that count molecules then part from the others."""
    if (known := concrete(net)) is None:
        return
    structure, molecules = net.structure, np.asarray(_molecules(known))
    change = (nearest_count(molecules) - molecules) * structure.whole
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


@jit
def _molecules(net: Network) -> Float[Array, " species"]:
    kinetics = net.kinetics()
    return kinetics.initial * kinetics.molecules_per_unit
