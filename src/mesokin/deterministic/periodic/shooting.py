"""A periodic orbit by Newton's method on one turn, and its derivatives.

The unknowns are a point and the period. Any point of the orbit would do, so it is kept on a plane
across the flow. The same linear system gives the phase response, and the derivatives of both.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.deterministic.bursts import with_mean_bursts
from mesokin.deterministic.flow import Flow, RateFlow, Vector
from mesokin.deterministic.solver.integrate import Course, integrate
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.deterministic.tangents import TangentFlow
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.subsystem import Subsystem, non_accumulating, subsystem
from mesokin.numerics.linalg import inverse
from mesokin.numerics.product import product
from mesokin.process.status import Status, blank_unless_ok

Matrix = Float[Array, "species species"]

_MOST_ITERATIONS = 16
# The first turns need no more than this tolerance, since they start from a rough guess.
_LOOSEST = 1e-6
# The error that a step may have in a tangent, over that in the levels.
_LEEWAY = 1000.0
# A cycle whose deviations shrink by less than this share in a turn may as well be neutral.
_LEAST_PULL = 1e-4
# An orbit that is run through several times is back at its start after one of these shares.
_SHARES = 1 / np.array([19, 17, 13, 11, 7, 5, 3, 2, 1])


class _Tangents(TangentFlow):
    """Steps that suit the levels suit most of their tangents, whose small entries do not matter."""

    def magnitude(self, y: Vector) -> Vector:
        levels, tangents = self.split(super().magnitude(y))
        return self.join(levels, _LEEWAY * tangents)


class Turn(eqx.Module):
    """The rate equations from the `anchor` on, for one `period`.

    Attributes:
        monodromy: The derivative of the levels at the end by those at the start.
        size: For each species, a change that is large at the anchor.
    """

    kinetics: Kinetics
    anchor: Levels
    period: Float[Array, ""]
    monodromy: Matrix
    size: Levels
    rtol: Float[Array, ""]
    max_steps: int | None = eqx.field(static=True)

    @property
    def moving(self) -> Subsystem:
        structure = self.kinetics.structure
        return subsystem(structure, non_accumulating(structure))

    @property
    def flow(self) -> RateFlow:
        return RateFlow(with_mean_bursts(self.kinetics))

    def solve(self, flow: Flow, start: Vector, ts: Array) -> Course:
        return integrate(flow, start, ts, rtol=self.rtol, max_steps=self.max_steps)

    def with_tangents(self, shares: np.ndarray) -> tuple[Array, Matrix, Int[Array, ""]]:
        """The levels after these shares of the period, their derivative at the last, a status."""
        flow = _Tangents(self.flow.kinetics)
        course = self.solve(flow, flow.starting(self.anchor), self.period * shares)
        return flow.levels(course.states), flow.split(course.states[-1])[1].T, course.status


class _Linearised(NamedTuple):
    """The conditions for a closed orbit, in independent coordinates that are scaled by `size`.

    Attributes:
        along: The velocity times the period.
        solution: From a gap between the ends to the change that closes it, and last to the
            relative change of the period, both with the opposite sign.
        frozen: The species that nothing changes, as where rate constants are zero. They are held.
    """

    pick: Float[Array, "rank species"]
    link: Float[Array, "species rank"]
    monodromy: Float[Array, "rank rank"]
    along: Float[Array, " rank"]
    solution: Float[Array, "unknowns rank"]
    frozen: Bool[Array, " rank"]

    @classmethod
    def of(cls, turn: Turn) -> "_Linearised":
        pick, link = turn.moving.coordinates_at(turn.anchor)
        size, monodromy = pick @ turn.size, product(product(pick, _monodromy(turn)), link)
        frozen = jnp.all(jnp.abs(monodromy - np.eye(len(size))) < 1e-12, axis=1)
        pick, link = pick / size[:, None], link * size
        monodromy = jnp.where(frozen[:, None], 0.0, monodromy * size / size[:, None])
        # A turn leaves the velocity as it is, but for the error in the balance of a fast species.
        velocity = pick @ turn.kinetics.drift(State.initial(turn.anchor))
        along = turn.period * (monodromy @ velocity)
        normal = lax.stop_gradient(along / jnp.abs(along).max())
        rows = jnp.column_stack([monodromy - np.eye(len(size)), along]), jnp.append(normal, 0.0)
        return cls(pick, link, monodromy, along, inverse(jnp.vstack(rows))[:, :-1], frozen)

    def closing(self, gap: Levels) -> tuple[Levels, Float[Array, ""]]:
        """The change of the anchor and the relative change of the period."""
        change = -self.solution @ (self.pick @ gap)
        return self.link @ change[:-1], change[-1]


def phase_response(turn: Turn) -> Levels:
    """The time by which a unit of each level advances the oscillator, at the anchor."""
    linear = _Linearised.of(turn)
    return turn.period * linear.solution[-1] @ linear.pick


def frozen_species(turn: Turn) -> Bool[Array, " species"]:
    """Those that take part in reactions, of which none runs."""
    linear = _Linearised.of(turn)
    return linear.frozen @ linear.pick > 0


def multiplier(turn: Turn) -> Float[Array, ""]:
    """The share of a deviation across the orbit that one turn leaves, for the slowest of them."""
    linear = _Linearised.of(turn)
    across = linear.monodromy - jnp.outer(linear.along, linear.solution[-1])

    # The norm of a high power, which needs no eigenvalues.
    def square(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        power, logarithm = state
        norm = jnp.abs(power).max() + 1e-300
        return product(power / norm, power / norm), logarithm + jnp.log(norm) / 2.0**k

    radius = jnp.exp(lax.fori_loop(0, 30, square, (across, jnp.zeros(())))[1])
    # Less than this is the solver's error.
    return jnp.where(radius < 100 * turn.rtol, 0.0, radius)


class _Iteration(NamedTuple):
    turn: Turn
    step: Float[Array, ""]
    iterations: Int[Array, ""]
    closed: Bool[Array, ""]
    lost: Bool[Array, ""]


def close(guess: Turn, swing: Levels, wanted: ArrayLike) -> tuple[Turn, Bool[Array, ""]]:
    """The orbit near a `guess` that has this `swing`, and whether it is a stable limit cycle."""
    moving, signed = guess.moving.mask, guess.kinetics.structure.signed

    def largest(change: Array, scale: Levels) -> Array:
        return jnp.max(jnp.abs(change) * moving / scale, axis=-1)

    def improve(state: _Iteration) -> _Iteration:
        turn = state.turn
        rtol = jnp.maximum(jnp.minimum(0.1 * state.step**2, _LOOSEST), guess.rtol)
        levels, monodromy, status = dataclasses.replace(turn, rtol=rtol).with_tangents(_SHARES)
        turn = dataclasses.replace(turn, monodromy=monodromy)
        linear = _Linearised.of(turn)
        move, stretch = linear.closing(levels[-1] - turn.anchor)
        pace = jnp.abs(linear.along).max()
        step = jnp.maximum(largest(move, turn.size) / jnp.minimum(pace, 1.0), jnp.abs(stretch))
        # The solver's own error sets a floor, which is higher where the orbit attracts weakly.
        least = (step <= 200 * rtol) | ((step > state.step / 3) & (step < 1e4 * rtol))
        converged = least & (rtol <= guess.rtol)
        share = jnp.where(largest(levels - turn.anchor, turn.size) < 1e-4 * pace, _SHARES, 1).min()
        anchor = jnp.where(signed | (turn.anchor + move > 0), turn.anchor + move, 0.0)
        period = turn.period * (1 + stretch) * jnp.where(converged, share, 1.0)
        # From a damped oscillation Newton's method heads for the steady state.
        collapsed = largest(linear.link @ linear.along, jnp.abs(turn.anchor) + turn.size) < 1e-6
        near = (largest(move, swing) < 1) & (jnp.abs(stretch) < 0.5)
        lost = (status != Status.OK) | collapsed | ~near | (state.iterations >= _MOST_ITERATIONS)
        turn = dataclasses.replace(turn, anchor=anchor, period=period)
        return _Iteration(turn, step, state.iterations + 1, converged & (share == 1), lost)

    start = _Iteration(guess, jnp.ones(()), jnp.array(1), jnp.array(False), ~jnp.asarray(wanted))
    end = lax.while_loop(lambda state: ~(state.closed | state.lost), improve, start)
    return end.turn, end.closed & ~end.lost & (multiplier(end.turn) < 1 - _LEAST_PULL)


@jax.custom_jvp
def _monodromy(turn: Turn) -> Matrix:
    """That which Newton's method left. Only a derivative of it needs another solve."""
    return turn.monodromy


@_monodromy.defjvp
def _monodromy_jvp(primals: tuple[Turn], tangents: tuple[Turn]) -> tuple[Matrix, Matrix]:
    def solved(turn: Turn) -> Matrix:
        return blank_unless_ok(*turn.with_tangents(np.ones(1))[1:])

    return _monodromy(*primals), jax.jvp(solved, primals, tangents)[1]


def held_closed(kinetics: Kinetics, found: Turn) -> Turn:
    """A closed orbit that was `found` for these values, with the derivative that keeps it one."""
    anchor, period = _closed(kinetics, found)
    return dataclasses.replace(found, kinetics=kinetics, anchor=anchor, period=period)


@jax.custom_jvp
def _closed(kinetics: Kinetics, found: Turn) -> tuple[Levels, Float[Array, ""]]:
    return found.anchor, found.period


@_closed.defjvp
def _closed_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    turn, change = held_closed(*primals), tangents[0]
    linear = _Linearised.of(turn)

    def gap(kinetics: Kinetics, anchor: Levels) -> Levels:
        flow = dataclasses.replace(turn, kinetics=kinetics).flow
        course = turn.solve(flow, anchor, turn.period[None])
        return blank_unless_ok(course.states[0], course.status) - anchor

    # First the eliminated species absorb the change in the totals; then the rest close the orbit.
    start = jax.jvp(lambda kinetics: kinetics.initial_levels, (turn.kinetics,), (change,))[1]
    carried = start - linear.link @ (linear.pick @ start)
    move, stretch = linear.closing(jax.jvp(gap, (turn.kinetics, turn.anchor), (change, carried))[1])
    # A change in a frozen species would never fade.
    defined = jnp.where(linear.frozen.any(), jnp.nan, 1.0)
    return (turn.anchor, turn.period), (defined * (carried + move), defined * turn.period * stretch)
