"""The states at which the guide is fitted: those that paths visited, and probes around them.

Probes move by what can fire, not by what is likely to. That is how the guide learns of routes
that no path has taken.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mesokin.master.moves import Moves
from mesokin.rare.guide import STAGES
from mesokin.rare.terrain import States
from mesokin.rare.value import Ladder, Marks

PER_NODE = 8
_LONGEST_WALK = 5
# A species is quiet if nearly all paths keep it within this many molecules.
_QUIET_RANGE = 2
_MOST_SCOUTS = 2048
_FURTHEST_COUNT = 64
_MOST_MARKS = 32
# A reaction has woken if it is this many times faster than at any usual state.
_WAKING = 1.5


class Visits(NamedTuple):
    """The states that paths were in, the knots at which they were, and their levels."""

    counts: Float[np.ndarray, "visits species"]
    knots: Int[np.ndarray, " visits"]
    levels: Float[np.ndarray, " visits"]


def representatives(
    visits: Visits, ladder: Ladder, trend: Float[np.ndarray, " species"], rng: np.random.Generator
) -> tuple[Float[np.ndarray, "stages nodes few species"], Float[np.ndarray, "stages nodes"]]:
    """For each stage and node a few states visited at about that time, and how busy it was there.

    A node that no path reached borrows from the nearest, moved along the `trend` per level.
    """
    nodes = np.arange(int(ladder.last) + 1)
    node = np.round(ladder.position(visits.levels, np)).astype(int).clip(0, nodes[-1])
    place = node * (STAGES + 1) + visits.knots
    order = np.argsort(place + rng.random(len(place)))
    cells = np.bincount(place, minlength=len(nodes) * (STAGES + 1)).reshape(len(nodes), -1)
    totals, ends = cells.sum(axis=1), np.cumsum(cells).reshape(cells.shape)
    (visited,) = np.nonzero(totals)
    lender = visited[np.abs(nodes[:, None] - visited).argmin(axis=1)]
    first, total = (ends[:, -1] - totals)[lender], totals[lender]
    middle = (ends - cells // 2)[lender, :STAGES].T - first
    window = np.clip(middle - PER_NODE // 2, 0, np.maximum(total - PER_NODE, 0))
    chosen = order[first[:, None] + (window[..., None] + np.arange(PER_NODE)) % total[:, None]]
    wanted = ladder.level(
        nodes[:, None] + rng.uniform(-0.5, 0.5, chosen.shape) * (ladder.stretch > 0)
    )
    distance = np.where((lender != nodes)[:, None], wanted - visits.levels[chosen], 0.0)
    counts = np.maximum(visits.counts[chosen] + np.round(distance[..., None] * trend), 0.0)

    busy = np.pad(cells.T.astype(float), 1, mode="edge")
    busy = busy[:-2] + busy[1:-1] + busy[2:]
    busy = (busy[:, :-2] + busy[:, 1:-1] + busy[:, 2:])[:STAGES]
    return counts, busy / np.maximum(busy.max(axis=1, keepdims=True), 1.0)


def walked(moves: Moves, counts: States, rng: np.random.Generator) -> States:
    """Each state after a few moves, drawn evenly from those that can fire."""
    lengths = rng.integers(1, _LONGEST_WALK + 1, counts.shape[:-1])
    for step in range(_LONGEST_WALK):
        enabled = moves.enabled(counts)
        move = np.argmax(rng.random(enabled.shape) + enabled, axis=-1)
        counts = counts + moves.change[move] * (enabled.any(axis=-1) & (step < lengths))[..., None]
    return counts


class Scouts(NamedTuple):
    """The counts of the quiet species at each step of the routes that wake a dormant reaction."""

    quiet: Bool[np.ndarray, " species"]
    counts: Float[np.ndarray, "scouts species"]

    @property
    def marks(self) -> Marks:
        """The counts along the routes that climb one species, on which h need not be log-linear."""
        climbed = [(i, np.unique(column)) for i, column in enumerate(self.counts.T)]
        pairs = [(i, n) for i, found in climbed if len(found) > _QUIET_RANGE + 2 for n in found[1:]]
        species, counts = np.reshape(pairs[:: 1 + len(pairs) // _MOST_MARKS], (-1, 2)).T
        return Marks(np.eye(len(self.quiet))[species.astype(int)], counts)

    def planted(self, counts: States) -> States:
        """These states, each with the quiet species of the next scout in turn."""
        turn = np.arange(counts[..., 0].size).reshape(counts.shape[:-1]) % len(self.counts)
        return np.where(self.quiet, self.counts[turn], counts)


def scout(
    moves: Moves,
    visited: Float[np.ndarray, "visits species"],
    watched: Bool[np.ndarray, " species"],
    propensities: Callable[[States], Float[np.ndarray, "states moves"]],
) -> Scouts:
    """Search for routes of any depth through the quiet species, such as the states of a gene.

    A state is followed only if it gives some quiet species a count that it has not had yet, so
    the search takes time in proportion to the depth, where a random walk would take exponentially
    long. The `watched` species are left to the levels.
    """
    low, high = np.quantile(visited, [0.02, 0.98], axis=0, method="nearest")
    quiet = moves.counted & (high - low <= _QUIET_RANGE) & ~watched
    usual = visited[np.all(~quiet | ((visited >= low) & (visited <= high)), axis=1)]
    usual = usual if len(usual) else visited
    (species,) = np.nonzero(quiet)
    seen = {(i, n) for i in species for n in np.arange(low[i], high[i] + 1)}
    found = list(usual[np.linspace(0, len(usual) - 1, 16).astype(int)])
    parents = [-1] * len(found)
    for parent, state in enumerate(found):
        for after in state + moves.change[moves.enabled(state)]:
            new = {(i, after[i]) for i in species if after[i] <= high[i] + _FURTHEST_COUNT} - seen
            if new and len(found) < _MOST_SCOUTS:
                seen |= new
                found.append(after)
                parents.append(parent)

    fastest = propensities(usual[:: 1 + len(usual) // 2048]).max(axis=0)
    awake = propensities(np.array(found)) > _WAKING * fastest
    route: set[int] = set()
    for step in awake.argmax(axis=0)[awake.any(axis=0)]:
        while parents[step] >= 0:
            route.add(step)
            step = parents[step]
    if not route:
        return Scouts(quiet, usual[:0])
    # Steered paths leave the usual states early, and the guide must not lose sight of them.
    return Scouts(quiet, np.unique(np.vstack([usual, np.array(found)[[*route]]]) * quiet, axis=0))
