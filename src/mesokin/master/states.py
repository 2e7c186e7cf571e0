"""The finite set of states, and how it is found."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from mesokin.errors import TooLargeError
from mesokin.master.events.plan import Plan
from mesokin.master.events.rules import Rules
from mesokin.master.moves import Moves
from mesokin.network.expression import Expr
from mesokin.network.structure import Structure

Counts = Float[np.ndarray, "states species"]

ALTERNATIVES = (
    "use simulate or stationary to sample, lna or sslna for large counts, rare_event for a tail "
    "probability, or keep= to follow fewer species"
)
# How many candidates a round of the search proposes at least, so that thin sets take few rounds.
_CANDIDATES = 4096


class Graph(NamedTuple):
    """States and the moves between them, padded so that few sizes have to be compiled.

    Moves start from the inner states. The rim is all that is one move away from them, where
    probability stays unless an event takes it on. The rest is padding, as the last state always is.

    Attributes:
        counts: The molecules of each counted species, and 0 for the others.
        sources: The inner state from which each move leads here, or the last state.
        targets: The state to which each move leads from here, or the last state.
    """

    counts: Float[Any, "states species"]
    sources: Int[Any, "moves states"]
    targets: Int[Any, "moves states"]
    inner: Bool[Any, " states"]
    real: Bool[Any, " states"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class States:
    """The choices behind a solution of the master equation. Pass them back as `states=`.

    Attributes:
        until: The condition at which paths stop.
        stationary: Whether the states are ordered for a stationary solve.
        anchor: A likely state of the stationary distribution.
        depth: Each series is summed until its tail is below exp(-depth).
        terms: Under a transform, the most terms of one series.
        mesh: Times that resolve the rates that depend on time.
        switches: The most times at which such a rate may jump.
        substeps: The steps between neighbouring times.
        rules: The events that matter, if any do.
        plan: What they add to the states.
        variants: A state for each set of values that events give to the rates that read the time.
    """

    structure: Structure
    moves: Moves
    graph: Graph
    until: Expr | None = None
    stationary: bool = False
    anchor: int = 0
    depth: float = 80.0
    terms: int = 0
    mesh: Float[np.ndarray, " times"] = dataclasses.field(default_factory=lambda: np.zeros(0))
    switches: int = 0
    substeps: int = 2
    rules: Rules | None = None
    plan: Plan | None = None
    variants: Int[np.ndarray, " variants"] | None = None

    def __len__(self) -> int:
        return int(self.graph.inner.sum())

    def __repr__(self) -> str:
        return f"<{len(self):,} states>"

    @functools.cached_property
    def bandwidth(self) -> int:
        """A bound on how far apart in the order two neighbouring inner states stand."""
        graph = self.graph
        gaps = np.abs(graph.targets - np.arange(len(graph.inner)))[graph.inner[graph.targets]]
        return 4 * -(-int(gaps.max(initial=1)) // 4)


def keys_of(counts: Float[Any, "*states species"]) -> UInt64[Any, "*states"]:
    """A 64-bit hash of each state, in NumPy or JAX."""
    weights = np.random.default_rng(0).integers(2**64, size=counts.shape[-1], dtype=np.uint64)
    return (counts.astype(np.int64).astype(np.uint64) * weights).sum(axis=-1)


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
    """All states that moves reach from the seeds. One not `inside` leads only to those `beyond` it.

    Following moves keeps every conservation law, so no impossible state is ever visited.
    """
    seen: set[int] = set()
    found, candidates = [seeds[:0]], seeds
    while len(candidates):
        keys, first = np.unique(keys_of(candidates), return_index=True)
        fresh = np.fromiter((key not in seen for key in keys.tolist()), bool, len(keys))
        seen.update(keys[fresh].tolist())
        require_within(len(seen), most)
        found.append(new := candidates[first[fresh]])
        inner = inside(new)
        candidates = np.concatenate([_rays(moves, new[inner], inside), beyond(new[~inner])])
    return np.concatenate(found)


def require_within(count: int, most: int) -> None:
    if count > most:
        raise TooLargeError(
            f"the master equation needs more than max_states={most:,} states: {ALTERNATIVES}"
        )


def places_of(states: Counts, among: Counts) -> Int[np.ndarray, " states"]:
    """Where each of the `states` stands `among` others that include them."""
    keys = keys_of(among)
    order = np.argsort(keys)
    return order[np.searchsorted(keys[order], keys_of(states))]


def _rays(moves: Moves, frontier: Counts, inside: Callable[[Counts], np.ndarray]) -> Counts:
    """The states that repeating one move reaches from the frontier."""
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
    return power if power <= 8192 else power // 16 * -(-size // (power // 16))


def adjacency(graph: Graph, possible: Bool[np.ndarray, "moves states"]) -> Any:
    """The sparse matrix that links each state to where its `possible` moves lead."""
    from scipy import sparse

    size = len(graph.inner)
    move, here = np.nonzero(possible & graph.real[graph.targets])
    return sparse.csr_array((np.ones(len(here)), (here, graph.targets[move, here])), (size, size))


def reachable(links: Any, starts: Bool[np.ndarray, " states"]) -> Bool[np.ndarray, " states"]:
    """The states to which the links lead from any of the starts."""
    from scipy.sparse import csgraph

    return np.isfinite(csgraph.dijkstra(links, indices=np.nonzero(starts)[0], min_only=True))
