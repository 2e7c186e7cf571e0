"""The choices that fix the shapes of a solve: a result's `states`."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jaxtyping import Float, Int

from mesokin.master.events.plan import EventPlan
from mesokin.master.events.rules import Rules
from mesokin.master.solvers.classes import ClosedClasses
from mesokin.master.solvers.implicit import Implicit
from mesokin.master.space.graph import Graph
from mesokin.master.space.transitions import Transitions
from mesokin.network.expression import Expr
from mesokin.network.structure import Structure
from mesokin.numerics.padding import padded


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Truncation:
    """The choices behind a solution of the master equation. Pass them back as `states=`.

    Attributes:
        until: The condition at which paths stop.
        stationary: Whether the states are ordered for a stationary solve.
        rules: The events that matter, if any do.
        plan: What they add to the states.
        closed: Where the network can end, for a stationary solve.
        depth: Each series is summed until its tail is below exp(-depth).
        terms: Under a transform, the most terms of one series.
        mesh: Times that resolve the rates that depend on time.
        switches: The most times at which such a rate may jump.
        substeps: The steps between neighbouring times.
        implicit: The choices of implicit steps, if these take the place of series.
        variants: A state for each way in which the rates that read the time depend on it.
    """

    structure: Structure
    transitions: Transitions
    graph: Graph
    until: Expr | None = None
    stationary: bool = False
    rules: Rules | None = None
    plan: EventPlan | None = None
    closed: ClosedClasses | None = None
    depth: float = 80.0
    terms: int = 0
    mesh: Float[np.ndarray, " times"] = dataclasses.field(default_factory=lambda: np.zeros(0))
    switches: int = 0
    substeps: int = 2
    implicit: Implicit | None = None
    variants: Int[np.ndarray, " variants"] = dataclasses.field(
        default_factory=lambda: np.zeros(1, int)
    )

    def __len__(self) -> int:
        return int(self.graph.inner.sum())

    def __repr__(self) -> str:
        return f"<{len(self):,} states>"

    def resized(self, size: int) -> "Truncation":
        """With arrays padded to this size, which one compiled program can share with others."""
        closed, implicit = self.closed, self.implicit
        if closed is not None:
            classes, anchors = padded(closed.classes, size), padded(closed.anchors, size)
            closed = dataclasses.replace(closed, classes=classes, anchors=anchors)
        implicit = implicit and implicit._replace(band=implicit.band.resized(size))
        graph = self.graph if size == len(self.graph.real) else self.graph.resized(size)
        return dataclasses.replace(self, graph=graph, closed=closed, implicit=implicit)

    @functools.cached_property
    def bandwidth(self) -> int:
        """A bound on how far apart in the order two neighbouring inner states stand."""
        graph = self.graph
        gaps = np.abs(graph.targets - np.arange(len(graph.inner)))[graph.inner[graph.targets]]
        # In steps of four, so that few widths have to be compiled.
        return 4 * math.ceil(gaps.max(initial=1) / 4)
