"""Delayed steps: starting them, completing them, and losing them with their molecules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mesokin.network.draws import is_draw
from mesokin.numerics import streams, variates
from mesokin.numerics.distributions import Binomial, Source
from mesokin.numerics.streams import Stream
from mesokin.numerics.tracing import in_any_member
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import Counts
from mesokin.simulation.engine.queue import Heap, Mask, PerLane, Queue, Ring, is_full

Queues = tuple[Queue, ...]


def empty_queues(layout: ReactionLayout, lanes: int, used: Queues | None = None) -> Queues | None:
    """One for each of the network's steps, in the memory of any that have been `used`."""
    structure = layout.structure
    if not structure.steps:
        return None
    if used is not None:
        return tuple(queue.empty(queue.times) for queue in used)
    delays = (step.after for step in structure.steps.values())
    kinds = (Heap if is_draw(delay) or structure.changes(delay) else Ring for delay in delays)
    return tuple(kind.empty(jnp.zeros((layout.room, lanes))) for kind in kinds)


def or_completion(
    layout: ReactionLayout, queues: Queues, now: PerLane, t: PerLane, reaction: Int[Array, " lanes"]
) -> tuple[PerLane, Int[Array, " lanes"]]:
    """The time and number of a candidate reaction, or of a step that is due sooner."""
    for number, queue in zip(layout.completions, queues, strict=True):
        due = jnp.maximum(queue.first, now)
        t, reaction = jnp.where(due < t, due, t), jnp.where(due < t, number, reaction)
    return t, reaction


def turned(
    queue: Queue,
    leaves: Mask,
    started: PerLane,
    singly: bool,
    now: PerLane,
    delay: Source,
    stream: Stream,
    scored: bool,
) -> tuple[Queue, Mask, Any]:
    """The queue once its first step `leaves`, or so many have been `started`.

    Args:
        singly: Whether no firing starts more than one.

    Returns:
        The queue; whether each delay was a time span; and, if `scored`, their summed `slopes`.
    """

    def turn(state: tuple) -> tuple:
        i, queue, valid, total = state
        joins = i < started
        length = variates.sample(delay, streams.fork(stream, i), joins)
        valid &= ~joins | ((length >= 0) & (length < jnp.inf))
        if scored:
            own = variates.slopes(delay, length)
            total = jax.tree.map(lambda a, b: a + jnp.where(joins, b, 0.0), total, own)
        return i + 1, queue.turned(leaves & (i == 0), joins, now + length), valid, total

    def going(state: tuple) -> Array:
        i, queue, *_ = state
        return (i == 0) | in_any_member(jnp.any((i < started) & ~is_full(queue)))

    zeros = jax.tree.map(lambda _: jnp.zeros_like(now), delay) if scored else None
    start = (np.int64(0), queue, jnp.ones_like(leaves), zeros)
    return (turn(start) if singly else lax.while_loop(going, turn, start))[1:]


def after_removal(
    layout: ReactionLayout,
    queues: Queues,
    before: Counts,
    removed: Callable[[int], PerLane | None],
    stream: Stream,
) -> Queues:
    """Less the steps of the molecules that were `removed` from each species, if any can be."""
    structure, found = layout.structure, list(queues)
    for name in structure.waiting:
        species = structure.index[name]
        if (lost := removed(species)) is None:
            continue
        own = [i for i, x in enumerate(structure.steps.values()) if name in dict(x.reactants)]
        own_stream = streams.fork(stream, species)
        thinned = _thinned([found[i] for i in own], before[species], lost, own_stream)
        for i, queue in zip(own, thinned, strict=True):
            found[i] = queue
    return tuple(found)


def after_division(
    layout: ReactionLayout,
    queues: Queues,
    before: Counts,
    after: Counts,
    divided: Mask,
    stream: Stream,
) -> Queues:
    """A daughter gets the steps of her molecules, and each of the others with a chance of ½."""

    def removed(species: int) -> PerLane:
        return jnp.where(divided, before[species] - after[species], 0.0)

    found = list(after_removal(layout, queues, before, removed, streams.fork(stream, 0)))
    for i, step in enumerate(layout.structure.steps.values()):
        if not step.reactants:
            steps, own = found[i].steps.astype(float), streams.fork(stream, i + 1)
            lost = variates.sample(Binomial(steps, 0.5), streams.fork(own, 0), divided)
            (found[i],) = _thinned([found[i]], steps, lost * divided, streams.fork(own, 1))
    return tuple(found)


def _thinned(
    queues: Sequence[Queue], molecules: PerLane, lost: PerLane, stream: Stream
) -> Sequence[Queue]:
    """The queues once some of the `molecules`, waiting or not, have been taken at random."""

    def take(state: tuple) -> tuple:
        queues, idle, left, stream = state
        # A place whose step was cancelled holds no molecule, so hitting it only costs a retry.
        places = idle + sum(queue.used for queue in queues)
        place, fewer = (streams.uniform(stream) * places).astype(int), []
        for queue in queues:
            fewer.append(queue.without((left > 0) & (place >= 0) & (place < queue.used), place))
            place -= queue.used
        was_idle = (left > 0) & (place >= 0)
        taken = was_idle + sum(a.steps - b.steps for a, b in zip(queues, fewer, strict=True))
        return fewer, idle - was_idle, left - taken, streams.skip(stream, 1)

    def going(state: tuple) -> Array:
        queues, _, left, _ = state
        return in_any_member(jnp.any((left > 0) & (sum(queue.steps for queue in queues) > 0)))

    # A run whose queue has overflowed has failed, and its counts no longer agree.
    sound = ~jnp.any(jnp.stack(list(map(is_full, queues))), axis=0)
    idle = molecules.astype(int) - sum(queue.steps for queue in queues)
    left = jnp.where(sound & (lost > 0), lost, 0.0).astype(int)
    return lax.while_loop(going, take, (list(queues), idle, left, stream))[0]
