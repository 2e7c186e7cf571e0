"""The states at which the guide is fitted: those that paths visited, and probes around them.

Probes move by what can fire, not by what is likely to. That is how the guide learns of routes
that no path has taken.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mesokin.master.space.transitions import Transitions
from mesokin.rare.guide import STAGES
from mesokin.rare.terrain import States
from mesokin.rare.value import Ladder

PER_NODE = 8
_LONGEST_WALK = 5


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


def walked(moves: Transitions, counts: States, rng: np.random.Generator) -> States:
    """Each state after a few moves, drawn evenly from those that can fire."""
    lengths = rng.integers(1, _LONGEST_WALK + 1, counts.shape[:-1])
    for step in range(_LONGEST_WALK):
        enabled = moves.enabled(counts)
        move = np.argmax(rng.random(enabled.shape) + enabled, axis=-1)
        counts = counts + moves.change[move] * (enabled.any(axis=-1) & (step < lengths))[..., None]
    return counts


def from_any_time(counts: States, rng: np.random.Generator) -> States:
    """For each state one that was visited at the same level in any stage.

    A reservoir that most paths fill late is also filled early by a few, whose weights are huge
    unless the guide was fitted there.
    """
    stages = rng.integers(0, len(counts), (*counts.shape[:-1], 1))
    return np.take_along_axis(counts, stages, axis=0)
