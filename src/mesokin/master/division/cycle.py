"""One cycle of a cell at rest, as a network in which the time is the age."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.master.events.rules import BIRTH_EVENT, NEVER, RESET_EVENT
from mesokin.network.division import AGE, BIRTH, CYCLE
from mesokin.network.draws import draws_in, source_of
from mesokin.network.event import Event
from mesokin.network.expression import Expr, substitute
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.numerics.distributions import Continuous, Fixed, Uniform
from mesokin.process.arguments import Sampling
from mesokin.process.cycles import Cycle
from mesokin.process.switches import reads_clock

# A cycle is beyond this many standard deviations of a normal score with a chance below 1e-15.
_SCORE = 8.0


class Span(NamedTuple):
    """The shortest and the longest cycle that count."""

    shortest: Float[Array, ""]
    longest: Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class Cycling:
    """How long a cycle is, and which cells are looked at."""

    length: Expr
    sampling: Sampling

    def cycle(self, kinetics: Kinetics) -> Cycle:
        length = source_of(self.length, kinetics.scope(kinetics.at_start))
        assert isinstance(length, Fixed | Continuous)
        return Cycle.lasting(length, self.sampling)


def span_of(cycle: Cycle) -> Span:
    length = cycle.length
    if isinstance(length, Fixed):
        return Span(*[jnp.asarray(length.mean, float)] * 2)
    if isinstance(length, Uniform):
        return Span(*(jnp.asarray(x, float) for x in length))
    return Span(*lax.stop_gradient(length.at_score(jnp.array([-_SCORE, _SCORE]))[0].clip(0)))


def one_cycle(net: Network) -> Network:
    """With the division as an event that nothing triggers, which the solver fires at every age.

    What it sets to a constant, other than a count, is set as each cycle starts instead.
    """
    structure, division = net.structure, net.structure.division
    assert division is not None
    counted = {name for name, i in structure.index.items() if structure.whole[i]}
    assignments = {k: x for k, x in division.assignments if k not in (BIRTH, CYCLE)}
    if any(reads_clock(structure, value) for value in assignments.values()):
        raise ModelError(
            f"`{division}` assigns a value that depends on the age, so the master equation has no "
            "end of states: use stationary"
        )
    resets = {
        name: assignments.pop(name)
        for name, value in list(assignments.items())
        if not (name in counted or structure.changes(value) or draws_in(value))
    }
    events = [Event("t >= 0", resets, name=RESET_EVENT)]
    events += [_by_time(event) for event in structure.events if event is not division]
    events.append(Event(NEVER, assignments, name=BIRTH_EVENT))
    formulas = structure.stated_formulas | {AGE: "t"}
    return net.rebuilt(net.declared_values(), events=events, formulas=formulas)


def _by_time(event: Event) -> Event:
    """One that holds at birth then fires at once, which shows it up to be refused."""
    return Event(
        substitute(event.condition, {AGE: "t"}),
        dict(event.assignments),
        priority=event.priority,
        persistent=event.persistent,
        values_at_trigger=event.values_at_trigger,
        held_before_start=False,
    )
