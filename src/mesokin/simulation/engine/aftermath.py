"""What a firing does besides its fixed change: bursts, and the start or end of delayed steps."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mesokin.network.draws import is_draw, source_of
from mesokin.network.expression import Expr
from mesokin.network.sides import Bursts
from mesokin.network.state import State
from mesokin.numerics import streams, variates
from mesokin.numerics.distributions import Source
from mesokin.numerics.lattice import snapped
from mesokin.numerics.sparse import with_entry
from mesokin.numerics.streams import Stream
from mesokin.numerics.widening import widened
from mesokin.process.status import Status
from mesokin.simulation.engine import steps
from mesokin.simulation.engine.lanes import Lanes, select, state_of
from mesokin.simulation.engine.model import Counts, JumpModel
from mesokin.simulation.engine.queue import Mask, PerLane, is_full
from mesokin.simulation.engine.score import with_draws
from mesokin.simulation.engine.widening import share_of_bursts


class _Firing(NamedTuple):
    """The state just before it, from which sizes and delays are computed; and streams to draw."""

    model: JumpModel
    state: State
    streams: Iterator[Stream]

    def source(self, expr: Expr) -> Source:
        return self.model.per_lane(lambda one, at: source_of(expr, one.scope(at)), self.state)

    def scored(self, lanes: Lanes, expr: Expr, slopes: Any, drawn: Mask) -> Lanes:
        def sources(model: JumpModel, state: State) -> Source:
            return source_of(expr, model.scope(state))

        one = functools.partial(with_draws, sources=sources)
        score = self.model.per_lane(one, lanes.score, self.state, slopes)
        return lanes._replace(score=select(drawn, score, lanes.score))


def aftermath(model: JumpModel, lanes: Lanes, before: Counts, fired: Int[Array, " lanes"]) -> Lanes:
    """The lanes, whose counts have had the fixed change of what `fired`, after all the rest."""
    layout, structure = model.layout, model.structure
    forks = (streams.fork(lanes.stream, label) for label in itertools.count())
    firing = _Firing(model, state_of(before, lanes.t, lanes.segment), forks)
    if lanes.queues is not None:
        lanes = _after_consumption(firing, lanes, fired)
    completions = dict(zip(structure.steps, itertools.count(), strict=False))
    for j, reaction in enumerate(structure.reactions):
        if not reaction.sizes:
            continue
        fires = fired == layout.numbers[j]
        lanes, sizes = _after_bursts(firing, lanes, j, reaction.bursts, fires)
        if reaction.then is not None:
            each, bursting = reaction.steps_started
            started = sum((sizes[i] for i in bursting), jnp.where(fires, each, 0.0))
            singly = each <= 1 and not bursting
            lanes = _after_step(firing, lanes, completions[j], fired, started, singly)
    return lanes


def _after_bursts(
    firing: _Firing, lanes: Lanes, reaction: int, bursts: Bursts, fires: Mask
) -> tuple[Lanes, list[PerLane]]:
    sizes = []
    for name, expr in bursts:
        source = firing.source(expr)
        lanes, size = _drawn(firing, lanes, reaction, source, fires)
        size = size if is_draw(expr) else snapped(size)
        valid = (size >= 0) & (size == jnp.floor(size))
        lanes = _failed(lanes, fires & ~valid, Status.BAD_DRAW)
        if lanes.score is not None and is_draw(expr):
            lanes = firing.scored(lanes, expr, variates.slopes(source, size), fires)
        sizes.append(jnp.where(fires & valid, size, 0.0))
        lanes = _with_more(firing, lanes, name, sizes[-1])
    return lanes, sizes


def _drawn(
    firing: _Firing, lanes: Lanes, reaction: int, source: Source, fires: Mask
) -> tuple[Lanes, PerLane]:
    stream, segment = next(firing.streams), lanes.segment
    if segment is None or segment.widening is None:
        return lanes, variates.sample(source, stream, fires)
    model, under_way = firing.model, jnp.zeros_like(lanes.t)
    if lanes.queues is not None and reaction in model.structure.steps:
        under_way += lanes.queues[list(model.structure.steps).index(reaction)].steps
    share = functools.partial(share_of_bursts, reaction)
    share = model.per_lane(share, firing.state, segment.widening.span, under_way)
    size, log_weight = widened(source, stream, fires, share)
    segment = segment._replace(widening=segment.widening.after(log_weight))
    return lanes._replace(segment=segment), size


def _after_step(
    firing: _Firing, lanes: Lanes, which: int, fired: Array, started: PerLane, singly: bool
) -> Lanes:
    """With the copies of one step that have just `started`, or without the one that was due."""
    assert lanes.queues is not None
    reaction, step = list(firing.model.structure.steps.items())[which]
    queue, leaves = lanes.queues[which], fired == firing.model.layout.completions[which]
    completed = leaves & (queue.first >= 0)
    for name, change in step.change.items():
        lanes = _with_more(firing, lanes, name, jnp.where(completed, change, 0.0))
    lanes, _ = _after_bursts(firing, lanes, reaction, step.bursts, completed)

    scored, delay = lanes.score is not None and is_draw(step.after), firing.source(step.after)
    queue, valid, slopes = steps.turned(
        queue, leaves, started, singly, lanes.t, delay, next(firing.streams), scored
    )
    if scored:
        lanes = firing.scored(lanes, step.after, slopes, started > 0)
    lanes = _failed(_failed(lanes, ~valid, Status.BAD_DRAW), is_full(queue), Status.QUEUE_FULL)
    assert lanes.queues is not None
    return lanes._replace(queues=(*lanes.queues[:which], queue, *lanes.queues[which + 1 :]))


def _after_consumption(firing: _Firing, lanes: Lanes, fired: Array) -> Lanes:
    """A reaction that uses up a waiting molecule takes its step too."""
    layout, before = firing.model.layout, firing.state.amounts
    assert lanes.queues is not None

    def removed(species: int) -> PerLane | None:
        change = layout.structure.stoichiometry[species]
        terms = [-change[j] * (fired == layout.numbers[j]) for j in np.flatnonzero(change < 0)]
        return functools.reduce(jnp.add, terms) if terms else None

    queues = steps.after_removal(layout, lanes.queues, before, removed, next(firing.streams))
    return lanes._replace(queues=queues)


def _with_more(firing: _Firing, lanes: Lanes, name: str, molecules: PerLane) -> Lanes:
    place = firing.model.structure.index[name]
    counts = with_entry(lanes.counts, np.uint32(place), lanes.counts[place] + molecules)  # pyright: ignore[reportArgumentType]
    return lanes._replace(counts=counts)


def _failed(lanes: Lanes, which: Mask, status: Status) -> Lanes:
    assert lanes.fault is not None
    return lanes._replace(fault=jnp.where(which, np.int64(status), lanes.fault))
