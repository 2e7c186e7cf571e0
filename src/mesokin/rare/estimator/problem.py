"""A rare event as all samplers take it: a network whose last event ends a path."""

import dataclasses
import enum
import functools

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.network.event import Event
from mesokin.network.expression import COMPARISONS, Call, Expr
from mesokin.network.influence import upstream
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.process.events import count_draws
from mesokin.process.population import Population
from mesokin.rare.target import Clause, Target, clauses_of, waypoints
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.ensemble.problem import EnsembleProblem
from mesokin.simulation.exact.ssa import Exact

# Every step weighs every reaction, and compiling that takes minutes for more.
MOST_REACTIONS = 200


class SideRuns(enum.IntEnum):
    """Runs that are no part of the estimate. Its keys count up from 0, and theirs down."""

    PILOTS = 2**32 - 1
    EXPLORING = 2**32 - 2
    CHECKING = 2**32 - 3


class RareProblem(eqx.Module):
    """The paths to run, and the distances of a state to the event and to the waypoints."""

    paths: EnsembleProblem
    target: Target
    waypoints: Target | None
    layout: ReactionLayout = eqx.field(static=True)

    @classmethod
    def of(cls, paths: EnsembleProblem, event: Expr, queue: int) -> "RareProblem":
        """With room for so many copies of each delayed step in the `queue` of a path."""
        structure = paths.net.structure
        if not 0 < len(structure.reactions) <= MOST_REACTIONS:
            raise ModelError(
                f"weighted simulation takes 1 to {MOST_REACTIONS} reactions, and the network has "
                f"{len(structure.reactions)}: use first_passage"
            )
        thresholds: dict[str, float] = {}
        event = _with_named_thresholds(event, thresholds)
        ending = Event(event, {}, held_before_start=False)
        net = paths.net.extended(parameters=thresholds, events=[ending])
        values = lax.stop_gradient((net, paths.start))
        target, stops = _targets(values, clauses_of(net.structure, event), waypoints(structure))
        method = Exact(sparse=False, queue=queue) if structure.steps else Exact(sparse=False)
        layout = method.layout(net.structure, halts=True)
        return cls(paths._replace(net=net), target, stops, layout)

    @property
    def t_max(self) -> Float[Array, ""]:
        return self.paths.ts[-1]

    @property
    def own_events(self) -> int:
        """How many events the network had before the rare one was added."""
        return len(self.layout.structure.events) - 1

    @property
    def moves(self) -> Transitions:
        """The part of the network that can influence the rare event, or any other."""
        structure = self.layout.structure
        read = structure.reads(part for event in structure.events for part in event.expressions)
        return transitions_of(structure, read)

    @property
    def can_be_guided(self) -> bool:
        """Whether the counts are all that a path's future depends on, and change by fixed steps."""
        structure = self.layout.structure
        drawn = structure.varied or structure.division or count_draws(structure)
        return not (drawn or structure.sizes or structure.ruled or structure.dilution)

    @property
    def causes(self) -> set[str]:
        """The names that can influence the rare event."""
        structure = self.layout.structure
        return upstream(structure, [structure.events[-1].condition])

    def aside(self, runs: SideRuns) -> "RareProblem":
        """With random numbers that no other kind of run shares."""
        key = jax.random.fold_in(self.paths.key, int(runs))
        return dataclasses.replace(self, paths=self.paths._replace(key=key))


@jit
def starting_point(net: Network, start: Population) -> tuple[Kinetics, Float[Array, " species"]]:
    """The kinetics, and the counts at the start or, if that is random, near its mean."""
    kinetics = net.kinetics()
    return kinetics, start.counts(kinetics)


def _with_named_thresholds(expr: Expr, thresholds: dict[str, float]) -> Expr:
    """The condition with parameters for the numbers that it compares with, noted in `thresholds`.

    A new threshold is then a new value, and compiles nothing.
    """
    if not isinstance(expr, Call):
        return expr
    args = []
    for arg in expr.args:
        if expr.op in COMPARISONS and isinstance(arg, float):
            name = f"rare_event_threshold_{len(thresholds)}"
            thresholds[name] = arg
            arg = name
        args.append(_with_named_thresholds(arg, thresholds))
    return Call(expr.op, tuple(args))


@functools.partial(jit, static_argnums=(1, 2))
def _targets(
    values: tuple[Network, Population], clauses: tuple[Clause, ...], stops: tuple[Clause, ...]
) -> tuple[Target, Target | None]:
    start = starting_point(*values)
    return Target.of(clauses, *start), Target.of(stops, *start) if stops else None
