"""Whether the Langevin equation has gone below zero enough to matter.

A species that starts from nothing dips below zero for a moment, and one that is used up stays just
below it. Neither does harm. One that is scarce keeps returning there, and since propensities read
it as zero, the error spreads to the species that depend on it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import SolveError, listing
from mesokin.network.structure import Structure
from mesokin.numerics.tracing import in_any_member, is_traced
from mesokin.process.status import Status, first_failure
from mesokin.simulation.approximate.channels import Channels, PerLane, PerReaction, PerSpecies

# The share of the time below zero, or of a reaction's firings misjudged, that fails the runs.
# A Poisson count with a mean of 3 spends that long below zero.
_TOLERATED = 0.02
# Fewer firings than this in a run change no result.
_FEW_FIRINGS = 0.1


class Scarcity(NamedTuple):
    """Totals since t = 0. The last axis is of lanes or, once summed over the runs, of outputs.

    Attributes:
        runs: How many runs they are of.
        time: The time simulated.
        below: The time that each species has spent below zero while it could still change.
        fired: The expected firings of each reaction.
        misfired: By how many they are off because negative counts were read as zero.
    """

    runs: Float[Array, " last"]
    time: Float[Array, " last"]
    below: Float[Array, "species last"]
    fired: Float[Array, "reactions last"]
    misfired: Float[Array, "reactions last"]


def fresh(structure: Structure, t: PerLane) -> Scarcity:
    """The totals of runs that have yet to start."""
    species, reactions = (
        jnp.zeros((len(names), len(t))) for names in (structure.species, structure.reactions)
    )
    return Scarcity(jnp.ones_like(t), jnp.zeros_like(t), species, reactions, reactions)


def after_step(
    channels: Channels,
    totals: Scarcity,
    counts: PerSpecies,
    t: PerLane,
    propensities: PerReaction,
    tau: PerLane,
) -> Scarcity:
    """The totals after a step of length `tau` from these counts."""

    def add_dips(totals: Scarcity) -> Scarcity:
        changing = channels.change(propensities, 1) * channels.horizon > _FEW_FIRINGS
        dips = (counts < 0) & changing
        # What a count's mirror image adds to a propensity, the count itself should take away.
        mirrored, _ = channels.propensities(jnp.where(dips, -counts, counts), t)
        misjudged = jnp.nan_to_num(jnp.abs(mirrored - propensities), posinf=0.0)
        return totals._replace(
            below=totals.below + tau * dips, misfired=totals.misfired + tau * misjudged
        )

    totals = totals._replace(time=totals.time + tau, fired=totals.fired + tau * propensities)
    return lax.cond(in_any_member(jnp.any(counts < 0)), add_dips, lambda same: same, totals)


def verdict(structure: Structure, totals: Scarcity) -> Int[Array, ""]:
    """Fail runs that are often below zero, or in which that shows between any two outputs."""
    xp = jnp if is_traced(totals) else np
    runs, time, below, fired, misfired = map(xp.asarray, totals)
    below = xp.where(_is_read(structure), below[:, -1], 0.0)
    fired, misfired = xp.diff(fired, prepend=0.0), xp.diff(misfired, prepend=0.0)
    often = below > _TOLERATED * time[-1]
    failed = often.any() | xp.any(misfired > xp.maximum(_TOLERATED * fired, _FEW_FIRINGS * runs))
    if xp is np and failed:
        scarce = np.array(structure.species)[often | (below == below.max())].tolist()
        raise SolveError(f"{Status.BELOW_ZERO.message} ({listing(scarce)} fell below zero)")
    return first_failure((failed, Status.BELOW_ZERO))


def _is_read(structure: Structure) -> np.ndarray:
    """The species that a reaction or an event depends on. The others keep the right moments."""
    parts = [part for event in structure.events for part in event.expressions]
    read = structure.reads([*(structure.rates[j] for j in structure.varying), *parts])
    read |= {name for reaction in structure.reactions for name, _ in reaction.reactants}
    return np.array([name in read for name in structure.species], bool)
