"""The part of a network that matters to some species, as transitions on the lattice of counts."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mesokin.network.influence import read_species
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Burst, Structure
from mesokin.network.subsystem import conservation_laws


class Moves(NamedTuple):
    """The ways in which transitions can change the counts: one for each size of their bursts.

    Last come the links, which never fire: a geometric burst climbs along them.

    Attributes:
        origins: The transition of each, but for the links.
    """

    change: Float[np.ndarray, "moves species"]
    needs: Float[np.ndarray, "moves species"]
    origins: Int[np.ndarray, " firing"]


@dataclasses.dataclass(frozen=True, eq=False)
class Transitions:
    """The reactions that change the species that matter.

    Attributes:
        known: The watched species and all that can influence them.
        counted: Those among them that take part in a reaction, and so make up a state.
        reactions: The network's index of each transition.
        change: What each does to the counted species, bursts aside.
        needs: The molecules without which it cannot fire.
        bursts: Those of counted species, each with the place of its transition for a reaction.
        ranges: How many sizes of each are followed, or 0 for a recursion. A solve chooses them.
        doublings: A recursion covers up to 2 to this power of counts.
    """

    known: Bool[np.ndarray, " species"]
    counted: Bool[np.ndarray, " species"]
    reactions: Int[np.ndarray, " transitions"]
    change: Float[np.ndarray, "transitions species"]
    needs: Float[np.ndarray, "transitions species"]
    bursts: tuple[Burst, ...] = ()
    ranges: tuple[int, ...] = ()
    doublings: int = 0

    def sized(self, ranges: tuple[int, ...], doublings: int) -> "Transitions":
        """With these choices. Equal ones give the same object, which compiled programs go by."""
        fields = self.known, self.counted, self.reactions, self.change, self.needs, self.bursts
        key = (*((x.shape, x.tobytes()) for x in fields[:-1]), self.bursts, ranges, doublings)
        return _SIZED.setdefault(key, Transitions(*fields, ranges, doublings))

    def only(self, kept: tuple[bool, ...]) -> "Transitions":
        """Some of them, on the same species."""
        return _only(self, kept)

    def bursts_of(self, transition: int) -> list[int]:
        return [i for i, burst in enumerate(self.bursts) if burst.reaction == transition]

    @functools.cached_property
    def moves(self) -> Moves:
        one, changes, origins = np.eye(len(self.known)), [self.change[:0]], []
        for j, change in enumerate(self.change):
            own = self.bursts_of(j)
            sizes = list(itertools.product(*(range(self.ranges[i] or 1) for i in own)))
            changes.append(change + np.array(sizes) @ one[[self.bursts[i].species for i in own]])
            origins += [j] * len(sizes)
        links = one[[b.species for b, n in zip(self.bursts, self.ranges, strict=True) if not n]]
        needs = np.vstack([self.needs[origins], 0 * links])
        return Moves(np.vstack([*changes, links]), needs, np.array(origins, int))

    @functools.cached_property
    def recursions(self) -> tuple[tuple[int, tuple[int, ...]], ...]:
        """Each move whose bursts are recursions, with their links."""
        origins = self.moves.origins.tolist()
        owners = [b.reaction for b, n in zip(self.bursts, self.ranges, strict=True) if not n]
        return tuple(
            (origins.index(j), tuple(len(origins) + i for i, k in enumerate(owners) if k == j))
            for j in dict.fromkeys(owners)
        )

    @functools.cached_property
    def conserved(self) -> Bool[np.ndarray, " species"]:
        """The counted species that are part of a total which no firing changes."""
        bursts = np.eye(len(self.counted))[[x.species for x in self.bursts]]
        laws = conservation_laws(np.vstack([self.change, bursts]).T[self.counted])
        return np.isin(np.arange(len(self.counted)), np.flatnonzero(self.counted)[laws.any(axis=0)])

    @property
    def copies(self) -> int:
        """Of each state, in a stationary solve: see `unfolding`."""
        return 1 + self.ranges.count(0)

    def enabled(self, counts: Float[np.ndarray, "*states species"]) -> np.ndarray:
        """Which transitions have their reactants at each state."""
        return np.all(counts[..., None, :] >= self.needs, axis=-1)

    def part_of(self, kinetics: Kinetics) -> Kinetics:
        """The network with these reactions alone, and no events."""
        return _with_reactions(kinetics, self.reactions, events=False)

    def some_of(self, kinetics: Kinetics, among: Any) -> Kinetics:
        """The network with only some of these reactions, which keep their propensities."""
        return _with_reactions(kinetics, self.reactions[among], events=True)


_SIZED: "weakref.WeakValueDictionary[tuple, Transitions]" = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=128)
def _only(transitions: Transitions, kept: tuple[bool, ...]) -> Transitions:
    places = np.flatnonzero(kept)
    reactions, change, needs = (
        x[places] for x in (transitions.reactions, transitions.change, transitions.needs)
    )
    bursts = _renumbered(transitions.bursts, places)
    return Transitions(transitions.known, transitions.counted, reactions, change, needs, bursts)


def _renumbered(bursts: Iterable[Burst], kept: Int[np.ndarray, " kept"]) -> tuple[Burst, ...]:
    places = {j: i for i, j in enumerate(kept.tolist())}
    return tuple(x._replace(reaction=places[x.reaction]) for x in bursts if x.reaction in places)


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
    alters = change != 0
    for burst in structure.bursts:
        alters[burst.reaction, burst.species] = True
    while True:
        (acting,) = np.nonzero(alters[:, known].any(axis=1))
        wider = known | read_species(structure)[acting].any(axis=0)
        if np.array_equal(wider, known):
            counted = known & structure.whole
            bursts = _renumbered((x for x in structure.bursts if known[x.species]), acting)
            return Transitions(
                known, counted, acting, change[acting] * known, needs[acting], bursts
            )
        known = wider
