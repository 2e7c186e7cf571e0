"""The part of a network that matters to some species, as transitions on the lattice of counts."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from mesokin.network.influence import read_species
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure


@dataclasses.dataclass(frozen=True, eq=False)
class Transitions:
    """The reactions that change the species that matter.

    Attributes:
        known: The watched species and all that can influence them.
        counted: Those among them that take part in a reaction, and so make up a state.
        reactions: The network's index of each transition.
        change: What each does to the counted species.
        needs: The molecules without which it cannot fire.
    """

    known: Bool[np.ndarray, " species"]
    counted: Bool[np.ndarray, " species"]
    reactions: Int[np.ndarray, " transitions"]
    change: Float[np.ndarray, "transitions species"]
    needs: Float[np.ndarray, "transitions species"]

    def enabled(self, counts: Float[np.ndarray, "*states species"]) -> np.ndarray:
        """Which transitions have their reactants at each state."""
        return np.all(counts[..., None, :] >= self.needs, axis=-1)

    def part_of(self, kinetics: Kinetics) -> Kinetics:
        """The network with these reactions alone, and no events."""
        return _with_reactions(kinetics, self.reactions, events=False)

    def some_of(self, kinetics: Kinetics, among: Any) -> Kinetics:
        """The network with only some of these reactions, which keep their propensities."""
        return _with_reactions(kinetics, self.reactions[among], events=True)


def _with_reactions(kinetics: Kinetics, kept: Int[np.ndarray, " kept"], events: bool) -> Kinetics:
    structure = _reduced(kinetics.structure, tuple(kept.tolist()), events)
    coefficients = kinetics.coefficients[kept]
    return dataclasses.replace(kinetics, structure=structure, coefficients=coefficients)


@functools.lru_cache(maxsize=128)
def _reduced(structure: Structure, kept: tuple[int, ...], events: bool) -> Structure:
    reactions = tuple(structure.reactions[j] for j in kept)
    return dataclasses.replace(structure, reactions=reactions, events=structure.events * events)


def transitions_of(structure: Structure, watched: Collection[str]) -> Transitions:
    """The transitions on which the `watched` species and formulas depend."""
    return _transitions_of(structure, frozenset(structure.reads(watched) & {*structure.species}))


@functools.lru_cache(maxsize=128)
def _transitions_of(structure: Structure, watched: frozenset[str]) -> Transitions:
    change = structure.stoichiometry.T
    needs = np.maximum(-change, 0.0)
    for j, reaction in enumerate(structure.reactions):
        for name, count in reaction.reactants if reaction.mass_action else ():
            needs[j, structure.index[name]] = count
    known = np.array([name in watched for name in structure.species])
    while True:
        (acting,) = np.nonzero(change[:, known].any(axis=1))
        wider = known | read_species(structure)[acting].any(axis=0)
        if np.array_equal(wider, known):
            counted = known & structure.whole
            return Transitions(known, counted, acting, change[acting] * known, needs[acting])
        known = wider
