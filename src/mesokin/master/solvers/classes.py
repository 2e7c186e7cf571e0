"""Where a network can end: its closed classes of states, and the modes of its rate equations."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.steady.multistability import find_roots, is_linear
from mesokin.master.space.graph import Graph, adjacency, reachable
from mesokin.master.space.transitions import Transitions
from mesokin.network.kinetics import Kinetics


class ClosedClasses(eqx.Module):
    """The closed classes of a graph, for a stationary solve.

    Attributes:
        classes: The class of each state, or -1 if it is left for good.
        anchors: A likely state of each class.
        sides: The bounds on each count, where they cut anything off.
        multimodal: Whether derivatives go through the elimination itself. That takes more memory,
            but keeps their digits however long a mode lasts.
    """

    classes: Int[Any, " states"]
    anchors: Bool[Any, " states"]
    sides: Float[Any, "2 species"]
    several: bool = eqx.field(static=True)
    multimodal: bool = eqx.field(static=True)


class FixedPoints(NamedTuple):
    """Molecule counts, of which those `found` are steady states of the rate equations."""

    counts: Float[Any, "candidates species"]
    found: Bool[Any, " candidates"]

    def any_beyond(self, sides: Float[Array, "2 species"]) -> Bool[Array, ""]:
        """Whether one lies outside the truncation."""
        beyond = (self.counts < sides[0]) | (self.counts > sides[1])
        return jnp.any(self.found & beyond.any(axis=1))


def fixed_points(
    kinetics: Kinetics,
    transitions: Transitions,
    start: Float[Any, " species"],
    thorough: bool = True,
) -> FixedPoints:
    """Those that the path from the `start`, in molecules, need not show.

    The unstable ones count too: paths between modes cross a saddle, and extinction is one.
    """
    part = transitions.part_of(kinetics)
    if is_linear(part.structure):
        return FixedPoints(np.zeros((0, len(start))), np.zeros(0, bool))
    part = dataclasses.replace(part, initial=start / kinetics.molecules_per_unit)
    levels, found, _ = find_roots(part, thorough=thorough)
    return FixedPoints(levels * kinetics.volume * transitions.counted, found)


def classify(
    graph: Graph,
    possible: Bool[np.ndarray, "transitions states"],
    near: Float[np.ndarray, " species"],
    multimodal: bool,
) -> tuple[Graph, ClosedClasses]:
    """The graph without its dead ends, and its closed classes with anchors close to `near`.

    A set of states may seem closed only because the truncation blocks its transitions. One with no
    state that is free of the truncation is taken to be such a dead end, and joins the rim.
    """
    from scipy.sparse import csgraph

    size = len(graph.inner)
    links = adjacency(graph, possible & graph.inner[graph.targets])
    _, labels = csgraph.connected_components(links, connection="strong")
    within = (labels[graph.targets] == labels) | ~possible
    lasting = np.isin(labels, labels[graph.inner & within.all(axis=0)])
    live = reachable(links.T, lasting) if lasting.any() else lasting
    here, there = links.nonzero()
    leaving = labels[here][(labels[here] != labels[there]) & live[there]]
    closed = lasting & ~np.isin(labels, leaving)
    _, numbers = np.unique(labels[closed], return_inverse=True)
    classes = np.full(size, -1)
    classes[closed] = numbers
    distance = np.sum((graph.counts - near) ** 2 / (near + 1), axis=1)
    order = np.argsort(distance)
    nearest = order[np.unique(classes[order], return_index=True)[1]]
    anchors = closed & np.isin(np.arange(size), nearest)
    found = ClosedClasses(classes, anchors, _open_sides(graph), bool(anchors.sum() > 1), multimodal)
    return graph._replace(inner=live), found


def _open_sides(graph: Graph) -> Float[np.ndarray, "2 species"]:
    """The least and the most of each count, or infinity where no transition leads beyond them."""
    inner, every = graph.counts[graph.inner], graph.counts[graph.real]
    low, high = inner.min(axis=0, initial=np.inf), inner.max(axis=0, initial=-np.inf)
    below, above = every.min(axis=0) < low, every.max(axis=0) > high
    return np.stack([np.where(below, low, -np.inf), np.where(above, high, np.inf)])
