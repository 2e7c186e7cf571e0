"""The choices that fix the shapes of a solve: a result's `states`."""

import dataclasses

import equinox as eqx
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
from mesokin.process.quadrature import Quadrature

# A NumPy number, as all are whose change is to compile nothing.
_DEPTH = np.float64(80)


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
        bandwidth: How far apart two neighbouring inner states may stand, for the same.
        bounded: Whether they cut anything off, so that a mode may lie beyond them.
        depth: Each series is summed until its tail is below exp(-depth).
        terms: Under a transform, the most terms of one series.
        mesh: Times that resolve the rates that depend on time.
        switches: The most times at which such a rate may jump.
        substeps: The steps between neighbouring times.
        implicit: The choices of implicit steps, if these take the place of series.
        variants: A state for each way in which the rates that read the time depend on it.
        stages: The number of stages of each gamma delay, by the place of its reaction.
        before: At rest with fixed delays, the states of the network without them.
        quadrature: The nodes over the values that differ between cells.
        at_rest: Whether they are for the long run, however that is solved.
        generations: The most that dividing cells may take to come to rest.
    """

    structure: Structure
    transitions: Transitions
    graph: Graph
    until: Expr | None = None
    stationary: bool = False
    rules: Rules | None = None
    plan: EventPlan | None = None
    closed: ClosedClasses | None = None
    bandwidth: int = 0
    bounded: bool = False
    depth: float = _DEPTH
    terms: int = 0
    mesh: Float[np.ndarray, " times"] = dataclasses.field(default_factory=lambda: np.zeros(0))
    switches: int = 0
    substeps: int = 2
    implicit: Implicit | None = None
    variants: Int[np.ndarray, " variants"] = dataclasses.field(
        default_factory=lambda: np.zeros(1, int)
    )
    stages: tuple[tuple[int, int], ...] = ()
    before: "Truncation | None" = None
    quadrature: Quadrature | None = None
    at_rest: bool = False
    generations: int = 0

    def __len__(self) -> int:
        return int(self.graph.inner.sum())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{len(self):,} states>"

    def resized(self, size: int) -> "Truncation":
        """With arrays padded to this size, which one compiled program can share with others."""
        closed, implicit = self.closed, self.implicit
        if closed is not None:
            rows = size * self.transitions.copies
            classes, anchors = padded(closed.classes, rows), padded(closed.anchors, rows)
            closed = dataclasses.replace(closed, classes=classes, anchors=anchors)
        if implicit and implicit.band:
            implicit = implicit._replace(band=implicit.band.resized(size))
        graph = self.graph if size == len(self.graph.real) else self.graph.resized(size)
        return dataclasses.replace(self, graph=graph, closed=closed, implicit=implicit)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Truncations:
    """Those of a network's independent parts. Their length is that of all together."""

    parts: tuple[Truncation, ...]
    until: None = None

    @property
    def stages(self) -> tuple[tuple[int, int], ...]:
        return self.parts[0].stages

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __repr__(self) -> str:
        return f"<{len(self):,} states in {len(self.parts)} independent parts>"


class Packed(eqx.Module):
    """A truncation whose arrays are data, so that others of its shape share a compilation."""

    arrays: tuple
    rest: tuple = eqx.field(static=True)
    before: "Packed | None" = None

    @classmethod
    def of(cls, states: Truncation) -> "Packed":
        own = dataclasses.replace(states, before=None)
        fields = tuple(getattr(own, field.name) for field in dataclasses.fields(own))
        return cls(
            *eqx.partition(fields, eqx.is_array),
            None if states.before is None else cls.of(states.before),
        )

    @property
    def states(self) -> Truncation:
        own = Truncation(*eqx.combine(self.arrays, self.rest))
        return dataclasses.replace(own, before=self.before and self.before.states)
