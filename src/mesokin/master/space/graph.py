"""The finite set of states, and how it is found."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.space.transitions import Moves
from mesokin.numerics.lattice import keys_of

Counts = Float[np.ndarray, "states species"]

ALTERNATIVES = (
    "use simulate or stationary to sample, lna or sslna for large counts, rare_event for a tail "
    "probability, or keep= to follow fewer species"
)
# How many candidates a round of the search proposes at least, so that thin sets take few rounds.
_CANDIDATES = 4096
# Each takes some forty bytes in a solve.
_MOST_MOVES = 1e8
# More moves than this, as the sizes of a burst make, are summed as one array and not one by one.
MANY_MOVES = 48


class Graph(NamedTuple):
    """States and the transitions between them, padded so that few sizes have to be compiled.

    Transitions start from the inner states. The rim is all that is one step away from them, where
    probability stays unless an event takes it on. The rest is padding, as the last state always is.

    Attributes:
        counts: The molecules of each counted species, and 0 for the others.
        sources: The inner state from which each transition leads here, or the last state.
        targets: The state to which each transition leads from here, or the last state.
    """

    counts: Float[Any, "states species"]
    sources: Int[Any, "transitions states"]
    targets: Int[Any, "transitions states"]
    inner: Bool[Any, " states"]
    real: Bool[Any, " states"]

    def resized(self, size: int) -> "Graph":
        """On the host, with more or less padding."""
        last = min(size, len(self.real)) - 1
        kept = np.minimum(np.arange(size), last)
        sources, targets = (np.where(x[:, kept] < last, x[:, kept], size - 1) for x in self[1:3])
        return Graph(self.counts[kept], sources, targets, self.inner[kept], self.real[kept])


def explore(
    moves: Moves, seeds: Counts, inside: Callable[[Counts], np.ndarray], most: int
) -> Graph:
    """The graph of what moves `reach`, with the inner states first."""
    counts = reach(moves, seeds, inside, most)
    inner = inside(counts)
    order = np.argsort(~inner, kind="stable")
    return connect(moves, counts[order], inner[order])


def reach(
    moves: Moves,
    seeds: Counts,
    inside: Callable[[Counts], np.ndarray],
    most: int,
    beyond: Callable[[Counts], Counts] = lambda rim: rim[:0],
) -> Counts:
    """All states that the seeds lead to. One not `inside` leads only to those `beyond` it.

    Following transitions keeps every conservation law, so no impossible state is ever visited.
    """
    seen: set[int] = set()
    found, candidates = [seeds[:0]], seeds
    while len(candidates):
        keys, first = np.unique(keys_of(candidates), return_index=True)
        fresh = np.fromiter((key not in seen for key in keys.tolist()), bool, len(keys))
        seen.update(keys[fresh].tolist())
        require_within(len(seen), most)
        require_few_moves(len(seen), moves)
        found.append(new := candidates[first[fresh]])
        inner = inside(new)
        candidates = np.concatenate([_rays(moves, new[inner], inside), beyond(new[~inner])])
    return np.concatenate(found)


def require_within(count: int, most: int) -> None:
    if count > most:
        raise TooLargeError(
            f"the master equation needs more than max_states={most:,} states: {ALTERNATIVES}"
        )


def require_few_moves(count: int, moves: Moves) -> None:
    if count * len(moves.change) > _MOST_MOVES:
        raise TooLargeError(
            f"the master equation needs {len(moves.change):,} moves from each of over {count:,} "
            f"states: {ALTERNATIVES}"
        )


def _rays(moves: Moves, frontier: Counts, inside: Callable[[Counts], np.ndarray]) -> Counts:
    """The states that repeating one transition reaches from the frontier."""
    length = max(1, _CANDIDATES // max(1, len(frontier) * len(moves.change)))
    reached = [frontier[:0]]
    for change, needs in zip(moves.change, moves.needs, strict=True):
        ready = frontier[np.all(frontier >= needs, axis=1)]
        if length == 1:
            reached.append(ready + change)
        elif len(ready):
            ray = ready + np.arange(length)[:, None, None] * change
            clear = np.logical_and.accumulate(np.all(ray >= needs, axis=-1) & inside(ray))
            reached.append(ray[clear] + change)
    return np.concatenate(reached)


def connect(moves: Moves, counts: Counts, inner: Bool[np.ndarray, " states"]) -> Graph:
    """The graph of these states, in their order: the `inner` ones and their rim."""
    size, keys = padded_size(len(counts) + 1), keys_of(counts)
    require_few_moves(len(counts), moves)
    order = np.argsort(keys)
    sources, targets = np.full((2, len(moves.change), size), size - 1, np.int32)
    for j, (change, needs) in enumerate(zip(moves.change, moves.needs, strict=True)):
        (here,) = np.nonzero(inner & np.all(counts >= needs, axis=1))
        there = order[np.searchsorted(keys[order], keys[here] + keys_of(change[None]))]
        sources[j, there], targets[j, here] = here, there
    padded = np.pad(counts, ((0, size - len(counts)), (0, 0)), mode="edge")
    inner = np.pad(inner, (0, size - len(counts)))
    return Graph(padded, sources, targets, inner, np.arange(size) < len(counts))


def padded_size(size: int) -> int:
    """Powers of two while compiling takes longer than solving, and finer steps beyond."""
    power = max(256, 2 ** (size - 1).bit_length())
    step = power if power <= 8192 else power // 16
    return step * math.ceil(size / step)


def adjacency(graph: Graph, possible: Bool[np.ndarray, "transitions states"]) -> Any:
    """The sparse matrix that links each state to where its `possible` transitions lead."""
    from scipy import sparse

    size = len(graph.inner)
    transition, here = np.nonzero(possible & graph.real[graph.targets])
    return sparse.csr_array(
        (np.ones(len(here)), (here, graph.targets[transition, here])), (size, size)
    )


def reachable(links: Any, starts: Bool[np.ndarray, " states"]) -> Bool[np.ndarray, " states"]:
    """The states to which the links lead from any of the starts."""
    from scipy.sparse import csgraph

    return np.isfinite(csgraph.dijkstra(links, indices=np.nonzero(starts)[0], min_only=True))
