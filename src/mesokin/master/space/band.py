"""An order of the states in which each transition is a short hop, so the rates form a band."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.generator import arrivals
from mesokin.master.space.graph import MANY_MOVES, Graph, adjacency, connect
from mesokin.master.space.transitions import Moves

# A count that a burst moves this far may do better to change fastest, however wide its range.
_LONG_HOP = 4


class Band(eqx.Module):
    """The state in each row and the row of each state. The last of either is padding."""

    states: Int[Any, " rows"]
    rows: Int[Any, " states"]
    width: int = eqx.field(static=True)

    @classmethod
    def of(cls, graph: Graph) -> "Band":
        """With the rim, and with a few rows to spare, which make their number a multiple of 8."""
        order, width = _narrowest(graph, graph.real)
        step = 2 ** max(len(order).bit_length() - 4, 3)
        states = np.full((len(order) // step + 1) * step, len(graph.real) - 1, np.int32)
        rows = np.full(len(graph.real), len(states) - 1, np.int32)
        states[: len(order)], rows[order] = order, np.arange(len(order))
        return cls(states, rows, width)

    def resized(self, size: int) -> "Band":
        """For the graph padded to this size, and with as many rows."""
        last, rows = len(self.rows) - 1, np.asarray(self.rows)
        states = np.pad(self.states, (0, size - len(self.states)), "edge")
        rows = np.pad(rows, (0, size - len(rows)), "edge")
        states, rows = (
            np.where(x == old, size - 1, x).astype(np.int32)
            for x, old in ((states, last), (rows, rows[last]))
        )
        return Band(states, rows, self.width)


def narrowed(moves: Moves, graph: Graph) -> Graph:
    """The same graph with its inner states in an order that keeps neighbours close."""
    order = np.append(_narrowest(graph, graph.inner)[0], np.flatnonzero(graph.real & ~graph.inner))
    return connect(moves, graph.counts[order], graph.inner[order])


def _narrowest(graph: Graph, among: Bool[np.ndarray, " states"]) -> tuple[np.ndarray, int]:
    """Those states by reverse Cuthill-McKee or by their counts, and the longest hop among them."""
    from scipy.sparse import csgraph

    (states,) = np.nonzero(among)
    if not len(states):
        return states, 1
    links = adjacency(graph, among[graph.targets])[states][:, states]
    counts, (here, there) = graph.counts[states], links.nonzero()
    # The count with the widest range changes most slowly.
    by_counts = np.lexsort(counts.T[np.argsort(np.ptp(counts, axis=0), stable=True)])
    orders = [by_counts, csgraph.reverse_cuthill_mckee(links)]
    if (hops := np.abs(counts[here] - counts[there]).max(axis=0, initial=1)).max() > _LONG_HOP:
        orders.append(np.lexsort(counts.T[np.argsort(np.ptp(counts, axis=0) / hops, stable=True)]))
    widths = [np.abs(rows[here] - rows[there]).max(initial=1) for rows in map(np.argsort, orders)]
    return states[orders[np.argmin(widths)]], int(min(widths))


def bandwidth_of(graph: Graph) -> int:
    """A bound on how far apart in their order two neighbouring inner states stand."""
    gaps = np.abs(graph.targets - np.arange(len(graph.inner)))[graph.inner[graph.targets]]
    # In steps of four, so that few widths have to be compiled.
    return 4 * math.ceil(gaps.max(initial=1) / 4)


def diagonals(
    sources: Int[Array, "transitions states"],
    targets: Int[Array, "transitions states"],
    rates: Float[Array, "transitions states"],
    width: int,
) -> tuple[Float[Array, "states width"], Float[Array, "states width"]]:
    """For each state, its rates to the states 1, 2, ... places further on, and theirs back."""
    here = jnp.arange(rates.shape[1], dtype=np.int32)
    onward = _by_hop(targets - here, rates, width)
    return onward, _by_hop(sources - here, arrivals(sources, rates), width)


def _by_hop(
    hops: Int[Array, "transitions states"], rates: Float[Array, "transitions states"], width: int
) -> Float[Array, "states width"]:
    if len(hops) > MANY_MOVES:
        places = np.arange(hops.shape[1]), jnp.where(hops > 0, hops - 1, width)
        return jnp.zeros((rates.shape[1], width)).at[places].add(rates, mode="drop")
    hits = hops[..., None] == np.arange(1, width + 1, dtype=np.int32)
    terms = (jnp.where(hit, rate[:, None], 0.0) for hit, rate in zip(hits, rates, strict=True))
    return sum(terms, jnp.zeros((rates.shape[1], width)))
