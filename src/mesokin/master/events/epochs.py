"""The times at which the clock alone changes an event's condition, in some state or other.

They cut the time course into epochs. Within one, what a firing triggers depends only on the state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.master.clock import switches_in
from mesokin.master.events.rules import Frame, Rules
from mesokin.master.initial import without_derivative
from mesokin.network.expression import Call, Expr, is_condition, walk
from mesokin.network.input import Piece
from mesokin.numerics.interval import next_jump

# Conditions are read this much after they change, where no rounding error can undo the change.
_CLEAR = 1 + 1e-13


class Probes(NamedTuple):
    """States that stand for all the ways in which an epoch's states read the clock.

    Attributes:
        distinct: For each switch, whether a state is the first to give it its value.
    """

    rows: Float[np.ndarray, "*epochs probes columns"]
    distinct: Bool[np.ndarray, "*epochs probes switches"]


@functools.lru_cache(maxsize=128)
def switches_of(rules: Rules) -> dict[Expr, Expr]:
    """What the clock can flip in the conditions, and in the rates that read a register."""
    structure = rules.structure
    conditions = [event.condition for event in rules.events]
    logic = (p for c in conditions for p in walk(c) if isinstance(p, Call) and is_condition(p))
    numbers = [x for p in logic if p.op in ("and", "or", "xor", "not") for x in p.args]
    conditions += [Call("!=", (x, 0.0)) for x in numbers if not is_condition(x)]
    found = switches_in(structure, conditions)
    for switch, cause in switches_in(structure, structure.rates).items():
        read = structure.reads([switch])
        if read & {*rules.registers} and read & {*structure.species} <= {*rules.registers}:
            found[switch] = cause
    return {switch: cause for switch, cause in found.items() if rules.reads_clock(switch)}


def probes_of(rules: Rules, rows: Float[np.ndarray, "states columns"]) -> Probes:
    names = [*rules.structure.species, *rules.registers]
    distinct = np.zeros((len(rows), len(switches_of(rules))), bool)
    for k, switch in enumerate(switches_of(rules)):
        read = rules.structure.reads([switch])
        columns = [i for i, name in enumerate(names) if name in read]
        distinct[np.unique(rows[:, columns], axis=0, return_index=True)[1], k] = True
    needed = distinct.any(axis=1) | (np.arange(len(rows)) == 0)
    return Probes(rows[needed], distinct[needed])


def next_epoch(frame: Frame, probes: Probes, since: Array, end: Array) -> tuple[Array, Array]:
    """When the next epoch starts, and a time to read its conditions at; infinity if after `end`."""
    rules, frozen, end = frame.rules, frame.frozen(), lax.stop_gradient(end)
    if not (switches := switches_of(rules)):
        return jnp.array(jnp.inf), jnp.array(jnp.inf)
    rows, read = rules.split(probes.rows), rules.structure.reads(switches)
    names = [name for name in frame.kinetics.inputs if name in read]

    def pieces_at(frame: Frame, t: Array) -> dict[str, Piece]:
        return {name: frame.kinetics.inputs[name].piece_at(t) for name in names}

    def values(frame: Frame, exprs: list[Expr], t: Array, pieces: dict | None = None) -> Array:
        pieces = pieces_at(frame, t) if pieces is None else pieces
        scope = frame.scope(rows, {"t": t, **{name: piece(t) for name, piece in pieces.items()}})
        return frame.columns([scope.value(expr) for expr in exprs], rows)

    outcomes = functools.partial(values, frozen, list(switches))
    former = outcomes(since)

    def flips(t: Array, former: Array) -> Array:
        return ~jnp.isclose(outcomes(t), former, rtol=0, atol=0, equal_nan=True)

    def advance(t: Array) -> Array:
        pieces = pieces_at(frozen, t)
        knot = jnp.array([jnp.inf, *(piece.end for piece in pieces.values())]).min()
        jump = next_jump(lambda t: outcomes(t, pieces), t, jnp.minimum(knot, end))
        return jnp.minimum(jump, knot)

    found = lax.while_loop(lambda t: (t <= end) & ~flips(t, former).any(), advance, since)
    t, causes = jnp.minimum(found, end), list(switches.values())
    clear = jnp.where(flips(t * _CLEAR, outcomes(t)).any(), t, t * _CLEAR)

    # By the implicit function theorem, for each switch whose cause passes smoothly through.
    level, speeds = jax.jvp(functools.partial(values, frozen, causes), (t,), (jnp.ones(()),))
    leap = jnp.abs(level - values(frozen, causes, t / _CLEAR))
    smooth = (speeds != 0) & (leap <= 1e-6 * jnp.abs(speeds) * (t + end))
    crossing = flips(t, former) & probes.distinct & smooth
    crossing &= ~_repeats(crossing, causes)
    knots = [frame.kinetics.inputs[name].ts for name in names]
    shifts = -values(frame, causes, t) / jnp.where(crossing, speeds, 1.0)
    shifts = jnp.concatenate([shifts.ravel(), *knots])
    acting = jnp.concatenate([crossing.ravel(), *(ts == t for ts in knots)])
    start = t + _common_motion(jnp.where(acting, shifts, 0.0), acting)
    return jnp.where(found <= end, start, jnp.inf), jnp.where(found <= end, clear, jnp.inf)


def _repeats(crossing: Bool[Array, "probes switches"], causes: list[Expr]) -> Array:
    """Where an earlier switch with the same cause crosses too, as `t < T` does with `t >= T`."""
    same = np.array([[first == second for second in causes] for first in causes])
    return crossing @ np.triu(same, 1)


def _common_motion(shifts: Float[Array, " causes"], acting: Bool[Array, " causes"]) -> Array:
    """0, with the derivative of the acting shifts; NaN for what would pull them apart."""
    first = jnp.arange(len(acting)) == jnp.argmax(acting)
    common = jnp.sum(shifts * first)
    motion = common + without_derivative(jnp.where(acting & ~first, shifts - common, 0.0)).sum()
    return motion - lax.stop_gradient(motion)
