"""Geometric bursts as states of their own, which keep the band of a stationary solve narrow.

Each state gets a copy for each burst, in which that burst is under way: it adds one more molecule,
or it ends. Leaving out the time spent in the copies gives back the network itself.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from jaxtyping import Shaped

from mesokin.master.space.graph import Graph
from mesokin.master.space.transitions import Transitions


def unfolded(graph: Graph, transitions: Transitions, xp: ModuleType) -> Graph:
    """With the copies after each state, and two more moves for each: going on, and ending."""
    copies, size = transitions.copies, len(graph.real)
    if copies == 1:
        return graph
    nowhere = xp.full(size, size - 1, graph.sources.dtype)
    own = xp.where(graph.inner, xp.arange(size, dtype=nowhere.dtype), nowhere)
    # Each move has its sources and targets, the copy that it leaves and the one that it enters.
    moves = [[*pair, 0, 0] for pair in zip(graph.sources, graph.targets, strict=True)]
    copy = 0
    for move, links in transitions.recursions:
        moves[move][3] = copy + 1
        for i, link in enumerate(links):
            copy += 1
            following = copy + 1 if i + 1 < len(links) else 0
            moves += [[*moves[link][:2], copy, copy], [own, own, copy, following]]

    def renumbered(places: Any, here: int, there: int) -> Any:
        found = xp.where(places == size - 1, size * copies - 1, places * copies + there)
        return _in_copy(found, here, copies, size * copies - 1, xp)

    sources = xp.stack([renumbered(x, enters, leaves) for x, _, leaves, enters in moves])
    targets = xp.stack([renumbered(x, leaves, enters) for _, x, leaves, enters in moves])
    counts, inner, real = (xp.repeat(x, copies, axis=0) for x in (graph.counts, *graph[3:]))
    return Graph(counts, sources, targets, inner, real)


def unfolded_rates(
    rates: Shaped[Any, "moves states"], bursts: Sequence[tuple[Any, Any]], xp: ModuleType
) -> Shaped[Any, "more_moves more_states"]:
    """Those of the `unfolded` graph, given the rates at which each burst goes on and ends."""
    copies = len(bursts) + 1
    more = [
        _in_copy(rate, copy, copies, 0, xp) for copy, both in enumerate(bursts, 1) for rate in both
    ]
    return xp.concatenate([_in_copy(rates, 0, copies, 0, xp), xp.stack(more)])


def _in_copy(values: Any, copy: int, copies: int, elsewhere: Any, xp: ModuleType) -> Any:
    columns = [values if i == copy else xp.full_like(values, elsewhere) for i in range(copies)]
    return xp.stack(columns, axis=-1).reshape(*values.shape[:-1], -1)
