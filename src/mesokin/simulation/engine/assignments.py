"""The firing of one event in one lane: its draws, its rounding, and what it adds to the score."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from mesokin.errors import ModelError
from mesokin.network.division import CYCLE
from mesokin.network.draws import draws_in
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.numerics import streams, variates
from mesokin.numerics.distributions import Binomial, Source
from mesokin.numerics.streams import Stream
from mesokin.numerics.widening import widened
from mesokin.process import events
from mesokin.process.population import as_cycle, sample_cycle
from mesokin.process.rounding import round_assigned
from mesokin.simulation.engine.lanes import Widening
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.score import Score, with_draws
from mesokin.simulation.engine.widening import share_of_events


class Fired(NamedTuple):
    """The state and score after a firing, which event it was, and whether its draws were valid.

    Attributes:
        widening: With the weight of its draws.
    """

    state: State
    score: Score | None
    event: Bool[Array, " events"]
    valid: Bool[Array, ""] | bool
    widening: Widening | None


class _Draw(NamedTuple):
    event: int
    source: Source
    value: Array
    log_weight: Array | float


def fire_first(
    model: JumpModel, state: State, score: Score | None, stream: Stream, widening: Widening | None
) -> Fired:
    """Carry out the first pending event, if there is one."""
    pending, draws = state.regime.memory.pending, list[_Draw]()
    owners = _owners(model.structure)
    _require_draws_of_the_moment(model.structure)

    def drawer(number: int, source: Source) -> Array:
        (event, target), own = owners[number], streams.fork(stream, number)
        log_weight = 0.0
        if widening is not None:
            share = share_of_events(model, state, widening.span)
            value, log_weight = widened(source, own, pending[event], share)
            value = as_cycle(value) if target == CYCLE else value
        elif target == CYCLE:
            value = sample_cycle(source, model.numbers.growth_rate, own, pending[event])
        else:
            source = _of_whole_molecules(source, own) if model.layout.continuous else source
            value = variates.sample(source, own, pending[event])
        # An event that does not fire is still computed, and must not spoil a derivative.
        value = jnp.where(pending[event], value, source.mean)
        draws.append(_Draw(event, source, value, log_weight))
        return value

    after = events.fire_first(model, state, drawer if owners else None)
    fired, valid = pending & ~after.regime.memory.pending, True
    for draw in draws:
        valid &= ~(fired[draw.event] & jnp.isnan(draw.value))
        if widening is not None:
            widening = widening.after(jnp.where(fired[draw.event], draw.log_weight, 0.0))
    if score is not None:
        score = _scored(model, state, score, draws, fired)
    if not model.layout.continuous:
        untouched = jnp.isclose(after.amounts, state.amounts, rtol=1e-14, atol=0)
        molecules = jnp.where(untouched, state.amounts, after.amounts)
        after = after.holding(round_assigned(model.structure, molecules, fired, stream))
    return Fired(after, score, fired, valid, widening)


def _owners(structure: Structure) -> list[tuple[int, str]]:
    """The event and the target of each draw, as a `Drawer` numbers them."""
    return [
        (i, target)
        for i, event in enumerate(structure.events)
        for target, value in event.assignments
        for _ in draws_in(value)
    ]


def _of_whole_molecules(source: Source, stream: Stream) -> Source:
    """Continuous amounts are rounded at random before they are thinned, which keeps the mean."""
    if not isinstance(source, Binomial):
        return source
    offset = streams.uniform(streams.fork(stream, 0))
    return source._replace(n=jnp.floor(jnp.maximum(source.n, 0.0) + offset))


def _scored(
    model: JumpModel, state: State, score: Score, draws: list[_Draw], fired: Array
) -> Score:
    """With the likelihood of the draws, and the derivative of the parameters that were assigned."""

    def replayed(model: JumpModel, state: State) -> tuple[State, list[Source]]:
        sources = []

        def drawer(_: int, source: Source) -> Array:
            sources.append(source)
            return variates.moving_with(source, draws[len(sources) - 1].value)

        return events.fire_first(model, state, drawer if draws else None), sources

    def slopes(draw: _Draw) -> Any:
        own = variates.slopes(draw.source, draw.value)
        return jax.tree.map(lambda x: jnp.where(fired[draw.event], x, 0.0), own)

    if draws:
        score = with_draws(
            model, score, state, list(map(slopes, draws)), lambda *x: replayed(*x)[1]
        )
    if not len(parameters := state.regime.assigned):
        return score
    _require_values_of_the_moment(model.structure)
    vector, unflatten = ravel_pytree(model)

    def assigned(vector: Array, earlier: Array) -> Array:
        before = state.changed(parameters=parameters.like(earlier))
        return replayed(unflatten(vector), before)[0].regime.assigned.array

    direct, carried = jax.jacrev(assigned, (0, 1))(vector, parameters.array)
    return score._replace(assigned=direct + carried @ score.assigned)


def _require_draws_of_the_moment(structure: Structure) -> None:
    for event in (structure.events[i] for i in events.queued(structure)):
        if event.values_at_trigger and any(draws_in(value) for _, value in event.assignments):
            raise ModelError(
                f"`{event}` would have to remember a draw from its trigger to its firing, which "
                "simulation cannot: leave out values_at_trigger, or draw in an event with no delay"
            )


def _require_values_of_the_moment(structure: Structure) -> None:
    """The score follows an assigned parameter through its firing, and not from an earlier time."""
    for event in (structure.events[i] for i in events.queued(structure)):
        values = (value for target, value in event.assignments if target not in structure.index)
        if event.values_at_trigger and structure.reads(values):
            raise ModelError(
                f"a simulation cannot be differentiated through `{event}`, which sets a parameter "
                "from values that another event may have changed since its trigger"
            )
