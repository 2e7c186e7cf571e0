"""The part of a network that matters to some species, as moves on the lattice of counts."""

import dataclasses
import functools
from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Float, Int

from mesokin.network.structure import Structure


@dataclasses.dataclass(frozen=True, eq=False)
class Moves:
    """The reactions that change the species that matter.

    Attributes:
        known: The watched species and all that can influence them.
        counted: Those among them that take part in a reaction, and so make up a state.
        reactions: The network's index of each move.
        change: What each move does to the counted species.
        needs: The molecules without which it cannot fire.
    """

    known: Bool[np.ndarray, " species"]
    counted: Bool[np.ndarray, " species"]
    reactions: Int[np.ndarray, " moves"]
    change: Float[np.ndarray, "moves species"]
    needs: Float[np.ndarray, "moves species"]

    def enabled(self, counts: Float[np.ndarray, "*states species"]) -> np.ndarray:
        """Which moves have their reactants at each state."""
        return np.all(counts[..., None, :] >= self.needs, axis=-1)


def moves_of(structure: Structure, watched: Collection[str]) -> Moves:
    """The moves that decide the fate of the `watched` species and formulas."""
    return _moves_of(structure, frozenset(structure.reads(watched) & {*structure.species}))


@functools.lru_cache(maxsize=128)
def _moves_of(structure: Structure, watched: frozenset[str]) -> Moves:
    whole, change = structure.whole, structure.stoichiometry.T
    needs, reads = np.maximum(-change, 0.0), np.zeros(change.shape, bool)
    for j, reaction in enumerate(structure.reactions):
        for name, count in reaction.reactants if reaction.mass_action else ():
            needs[j, structure.index[name]] = count
    for j in structure.varying:
        read = structure.reads([structure.rates[j]])
        reads[j] = [name in read for name in structure.species]
    known = np.array([name in watched for name in structure.species])
    while True:
        acting = (change[:, known] != 0).any(axis=1)
        wider = known | (reads | (needs > 0))[acting].any(axis=0)
        if np.array_equal(wider, known):
            (reactions,) = np.nonzero(acting)
            return Moves(known, known & whole, reactions, change[acting] * known, needs[acting])
        known = wider
