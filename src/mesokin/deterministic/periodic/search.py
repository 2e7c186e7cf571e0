"""The limit cycle that the initial state flows to.

The rate equations are followed over ever longer spans. Whenever one ends near a point that it has
passed before, Newton's method tries to close the orbit there.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.periodic.shooting import Turn, close
from mesokin.deterministic.steady.relaxation import Balance, Levels
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.numerics.linalg import inverse
from mesokin.numerics.lyapunov import is_stable
from mesokin.numerics.product import product
from mesokin.process.status import Status, first_failure

_RTOL = 1e-6
_GROWTH, _MOST_SPANS = 3.0, 50
# The outputs, as shares of a span before its end. They resolve any period to 1% of itself.
_LAGS = np.append(0.0, np.geomspace(2e-4, 1.0, 850))
# Every span starts this far off, or an unstable state or a symmetry would hold the solve for ever.
_NUDGE = 1e-3
# Less than this share of a level is no movement.
_STILL = 1e-4
_NEAR = 0.2


class _Search(NamedTuple):
    """`nearness` is how close a return must come, as a share of the swing in between."""

    levels: Levels
    peak: Levels
    span: Float[Array, ""]
    nearness: Float[Array, ""]
    spans: Int[Array, ""]
    turn: Turn
    found: Bool[Array, ""]
    status: Int[Array, ""]


def find_cycle(
    kinetics: Kinetics, rtol: Array, max_steps: int | None
) -> tuple[Turn, Int[Array, ""]]:
    """One turn of it, and a status. It has no derivative until it is `held_closed`."""
    first = kinetics.initial_levels
    blank = Turn(kinetics, first, jnp.ones(()), jnp.eye(len(first)), first, rtol, max_steps)
    rough, moving = dataclasses.replace(blank, rtol=jnp.array(_RTOL)), blank.moving

    def advance(search: _Search) -> _Search:
        pick, link = moving.coordinates_at(search.levels)
        pattern = _NUDGE * np.cos(1.0 + np.arange(moving.rank) ** 2) * (1 - 2 * (search.spans % 2))
        # A species that nothing changes would keep its nudge.
        reacts = (pick @ _slopes(rough, search.levels)).any(axis=1)
        start = search.levels + link @ (pattern * reacts * (pick @ search.levels))
        course = rough.solve(rough.flow, start, search.span * (1 - _LAGS[::-1]))
        past = course.states[::-1] * moving.mask
        end, peak = jnp.where(moving.mask, past[0], first), jnp.abs(past).max(axis=0)
        peak = jnp.maximum(search.peak, peak)
        floor = 1e-9 * peak + 1e-14 * peak.max() + 1e-200

        lag, swing, returned = _first_return(past, floor, search.nearness)
        size = jnp.minimum(swing, jnp.abs(end) + 1e-3 * swing)
        guess = dataclasses.replace(blank, anchor=end, period=lag * search.span, size=size)
        turn, found = close(guess, swing, returned & (course.status == Status.OK))

        last = search.spans >= _MOST_SPANS
        still = jnp.all(jnp.abs(past[-2] - past[0]) <= _STILL * jnp.abs(end) + 1e3 * floor)
        status = first_failure(
            (course.status == Status.TOO_MANY_STEPS, Status.NO_LIMIT_CYCLE),
            course.status,
            (_is_at_rest(rough, end, floor) | (last & still), Status.NO_OSCILLATION),
            (last, Status.UNBOUNDED),
        )
        # A return that led nowhere may have been one of several loops in the true orbit.
        nearness = jnp.clip(search.nearness * jnp.where(returned, 1 / 3, 2), 2e-3, _NEAR)
        span = _GROWTH * search.span
        return _Search(end, peak, span, nearness, search.spans + 1, turn, found, status)

    ok, span = jnp.array(Status.OK, jnp.int32), _first_span(rough)
    start = _Search(
        first, 0 * first, span, jnp.array(_NEAR), jnp.array(1), blank, jnp.array(False), ok
    )
    end = lax.while_loop(lambda x: ~x.found & (x.status == Status.OK), advance, start)
    return end.turn, jnp.where(end.found, Status.OK, end.status)


def _first_return(
    past: Float[Array, "lags species"], floor: Levels, nearness: Array
) -> tuple[Float[Array, ""], Levels, Bool[Array, ""]]:
    """The least lag at which the path came near its end, the swing since, and whether it did."""
    level = jnp.abs(past[0])
    ranges = (lax.cummax(past) - lax.cummin(past))[:-1]
    depth = jnp.max(ranges / (level + ranges + floor), axis=1, keepdims=True)
    # A species that hardly takes part must not decide, though its drift is all of its swing.
    swings = ranges + 0.1 * depth * level + 1e3 * floor
    offsets, chords = (past[:-1] - past[0]) / swings, jnp.diff(past, axis=0) / swings
    share = jnp.clip(-jnp.sum(offsets * chords, axis=1) / jnp.sum(chords**2 + 1e-300, axis=1), 0, 1)
    distances = jnp.linalg.norm(offsets + share[:, None] * chords, axis=1)
    left = jnp.max(ranges / swings, axis=1) > 0.5
    nearest = distances <= jnp.append(distances[1:], 0.0)
    returns = (distances < nearness) & nearest & left & (depth[:, 0] > _STILL)
    first = jnp.argmax(returns)
    return (_LAGS[:-1] + share * np.diff(_LAGS))[first], swings[first], returns.any()


def _slopes(turn: Turn, levels: Levels) -> Float[Array, "species species"]:
    return Balance(turn.kinetics, State.initial(levels)).slopes(levels)


def _jacobian(turn: Turn, levels: Levels) -> Float[Array, "rank rank"]:
    pick, link = turn.moving.coordinates
    return product(product(pick, _slopes(turn, levels)), link)


def _first_span(turn: Turn) -> Float[Array, ""]:
    fastest = jnp.abs(_jacobian(turn, turn.anchor)).max()
    return 1 / jnp.where((fastest > 0) & (fastest < jnp.inf), fastest, 1e6)


def _is_at_rest(turn: Turn, levels: Levels, floor: Levels) -> Bool[Array, ""]:
    """Whether these levels are next to a stable steady state."""
    pick, jacobian = turn.moving.coordinates.pick, _jacobian(turn, levels)
    distance = inverse(jacobian) @ (pick @ turn.kinetics.drift(State.initial(levels)))
    near = jnp.abs(distance) <= pick @ (_STILL * jnp.abs(levels) + floor)
    return near.all() & is_stable(jacobian)
