"""A reachability search for hidden routes, which wake a dormant reaction by unlikely steps."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mesokin.master.space.transitions import Transitions
from mesokin.rare.steered.coordinate import CountArray

Counts = Float[np.ndarray, "states species"]
Mask = Bool[np.ndarray, " species"]

# A species is quiet if nearly all paths keep it within this many molecules.
_QUIET_RANGE = 2
# The search runs in Python, so it is limited: in its usual states to start from, in the states that
# it finds, and in how far beyond the usual a count may go.
_STARTS, _MOST_FOUND, _FURTHEST_COUNT = 16, 2048, 64
# A reaction has woken if it is this many times faster than at any usual state.
_WAKING = 1.5


class HiddenRoutes(NamedTuple):
    """The counts of some species at each step of the routes, and their usual ones.

    Attributes:
        progress: Weights that sum the counts to the depth along routes that advance in any order,
            or zeros if there are none.
    """

    species: Mask
    counts: Counts
    progress: Float[np.ndarray, " species"]

    def planted(self, counts: CountArray) -> CountArray:
        """These states, each with the species of the next step of the routes in turn."""
        turn = np.arange(counts[..., 0].size).reshape(counts.shape[:-1]) % len(self.counts)
        return np.where(self.species, self.counts[turn], counts)


def find_routes(
    moves: Transitions,
    visited: Counts,
    watched: Mask,
    regulators: Mask,
    propensities: Callable[[Counts], Float[np.ndarray, "states moves"]],
) -> HiddenRoutes:
    """Routes through the quiet species, such as the states of a gene, and the `regulators`.

    The `watched` species are left to the distances.
    """
    low, high = np.quantile(visited, [0.02, 0.98], axis=0, method="nearest")
    quiet = moves.counted & ~watched & (high - low <= _QUIET_RANGE)
    searched = quiet | (moves.counted & ~watched & regulators)
    usual = visited[np.all(~searched | ((visited >= low) & (visited <= high)), axis=1)]
    usual = usual if len(usual) else visited
    waking = _WAKING * propensities(_spaced(usual, _MOST_FOUND)).max(axis=0)
    routes, progress = [usual[:0]], np.zeros(len(high))
    asleep = np.ones(len(waking), bool)
    for width in (1, 2):
        found, parents = _search(moves, _spaced(usual, _STARTS), searched, high, width)
        awake = (propensities(found) > waking) & asleep
        asleep &= ~awake.any(axis=0)
        ends = awake.argmax(axis=0)[awake.any(axis=0)]
        if width == 1:
            routes += [found[_lineage(parents, end)] for end in ends]
        elif len(ends):
            # Two chains can advance in any order, so every state before the end is on a route.
            routes.append(found[: ends.max() + 1])
            depths = [len(_lineage(parents, i)) - 1.0 for i in range(ends.max() + 1)]
            progress = np.linalg.lstsq((routes[-1] - found[0]) * searched, depths)[0]
    steps = np.concatenate(routes)
    species = quiet | (searched & np.any((steps < low) | (steps > high), axis=0))
    if not len(steps):
        return HiddenRoutes(species, steps, progress)
    # Steered paths leave the usual states early, and the guide must not lose sight of them.
    known = _spaced(np.unique(usual * species, axis=0), _STARTS)
    return HiddenRoutes(species, np.unique(np.vstack([known, steps * species]), axis=0), progress)


def _spaced(states: Counts, most: int) -> Counts:
    return states[:: -(-len(states) // most)]


def _search(
    moves: Transitions, starts: Counts, searched: Mask, high: np.ndarray, width: int
) -> tuple[Counts, list[int]]:
    """States in order of depth, and the place of the one that each came from.

    A state is followed only if `width` of its species have counts that they have not had together
    yet. The time taken then goes with a power of the depth, where a random walk's is exponential.
    """
    (species,) = np.nonzero(searched)

    def facts(state: np.ndarray, changed: np.ndarray) -> set[tuple]:
        counts = [(i, state[i]) for i in species if state[i] or changed[i]]
        groups = itertools.combinations_with_replacement(counts, width)
        return {group for group in groups if any(changed[i] for i, _ in group)}

    found, parents = list(starts), [-1] * len(starts)
    seen = set().union(*(facts(state, searched) for state in starts))
    for parent, state in enumerate(found):
        for change in moves.change[moves.enabled(state)]:
            after = state + change
            if np.all(after <= high + _FURTHEST_COUNT) and (new := facts(after, change) - seen):
                seen |= new
                found.append(after)
                parents.append(parent)
        if len(found) >= _MOST_FOUND:
            break
    return np.array(found), parents


def _lineage(parents: list[int], last: int) -> list[int]:
    places = [last]
    while parents[places[-1]] >= 0:
        places.append(parents[places[-1]])
    return places
