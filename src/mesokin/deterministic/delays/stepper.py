"""One step of the delay equations, as the solve takes it and as its derivatives take it again.

The completions are read from the history, and the ordinary solver takes them as an input. Where
the step is longer than a delay it reads its own starts, and so is taken several times over.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.deterministic.delays import history
from mesokin.deterministic.delays.breakpoints import SMOOTH, Arrival, Lags, Passed
from mesokin.deterministic.delays.flow import NODES, WEIGHTS, DelayFlow, Forcing, fitted
from mesokin.deterministic.delays.history import FRACTIONS, Reading, Row, Window
from mesokin.deterministic.delays.kernels import DrawnKernel, Rule
from mesokin.deterministic.delays.transit import starting
from mesokin.deterministic.flow import Vector
from mesokin.deterministic.solver.depletion import Landing, as_laws_see
from mesokin.deterministic.solver.discontinuities import Discontinuities
from mesokin.deterministic.solver.stepper import Interpolant, Position, advance, finish
from mesokin.network.state import State
from mesokin.numerics.log import Log, Sum, rows_at
from mesokin.numerics.rosenbrock import Step, combined

Span = tuple[Array, Array]
Nodal = Float[Array, "steps nodes"]

# Each pass gains an order, and the solver's is five. A slight overlap needs two.
_PASSES, _SLIGHT = 5, 1e-5


class Past(NamedTuple):
    """What a position knows of its history. The log takes the `row` from the end of a carry.

    Attributes:
        shift: 0, with the derivative of the time if that is a breakpoint.
        peak: The highest rate at which each step has started.
    """

    passed: Passed
    shift: Float[Array, ""]
    peak: Float[Array, " steps"]
    row: Row

    @classmethod
    def none(cls, flow: DelayFlow) -> "Past":
        steps = len(flow.kernels)
        passed = Passed.none(Lags.of(flow))
        return cls(passed, jnp.zeros(()), jnp.zeros(steps), Row.before_start(steps))


def flow_of(jumps: Discontinuities) -> DelayFlow:
    assert isinstance(jumps.flow, DelayFlow)
    return jumps.flow


def _window(step: int, span: Span, past: Past, hazard: Array) -> Window:
    started = lax.stop_gradient(past.row.started_by(step, jnp.ones(())))
    return Window(step, *span, started, jnp.broadcast_to(hazard, FRACTIONS.shape))


def sums(jumps: Discontinuities, position: Position, log: Log, span: Span) -> list[Sum]:
    """What a step needs of the log: the rows of the next breakpoints, and each step's reading.

    The terms are functions of a pair whose first member is the `jumps`.
    """
    flow, past = flow_of(jumps), position.past
    count, hazards = past.row.place, combined(position.y, flow.hazard_rows.T)
    following = past.passed.following(log, count)
    found = [rows_at(jnp.minimum(following, count))]
    for i, (kernel, lag) in enumerate(zip(flow.kernels, Lags.of(flow).of_step, strict=True)):
        window, kernel_in = _window(i, span, past, hazards[i]), functools.partial(_kernel_in, i)
        if isinstance(kernel, DrawnKernel):
            bounds = kernel.delay_at(kernel.edges)
            found.append(history.drawn_past(kernel_in, bounds, window, log, count))
        else:
            rows = past.passed.row[lag].astype(int), following[lag], count
            found.append(history.fixed_past(kernel_in, kernel.mean, window, log, rows))
    return found


def _kernel_in(step: int, fixed: tuple) -> Any:
    return flow_of(fixed[0]).kernels[step]


class Setting(NamedTuple):
    """All that is known of a step before it is taken.

    Attributes:
        following: The rows of the next breakpoints.
        readings: Of the history, with survival up to the `trend` of each cumulative hazard.
        rules: For the delays that are shorter than the time since the start of the step.
    """

    jumps: Discontinuities
    span: Span
    position: Position
    following: Row
    arrival: Arrival
    readings: list[Reading]
    rules: list[Rule]
    trend: Float[Array, "steps 2"]

    @classmethod
    def of(cls, jumps: Discontinuities, span: Span, position: Position, totals: list) -> "Setting":
        flow, past, (t0, t1) = flow_of(jumps), position.past, span
        following = jax.vmap(Row.unpacked)(totals[0])
        arrival = Arrival.at(t1, Lags.of(flow), past.passed, following)
        rise = hazards = combined(position.y, flow.hazard_rows.T)
        if flow.hazard_rows.any():
            t, regime = jumps.within(position.branch, t0)
            velocity = jumps.smooth.velocity(t, position.y, regime)
            rise = (t1 - t0) * combined(velocity, flow.hazard_rows.T)
        hazards, rise = lax.stop_gradient((hazards, rise))
        readings, rules = [], []
        for i, (kernel, reading) in enumerate(zip(flow.kernels, totals[1:], strict=True)):
            readings.append(reading._replace(alive=reading.alive * jnp.exp(-rise[i] * FRACTIONS)))
            window = _window(i, span, past, hazards[i])
            rules.append(history.own_rule(kernel, window, past.row.edges[1], reading))
        trend = jnp.stack([hazards + rise / 2, rise / 2], axis=1)
        return cls(jumps, span, position, following, arrival, readings, rules, trend)

    @property
    def moving_span(self) -> Span:
        return self.span[0] + self.position.past.shift, self.span[1] + self.arrival.shift

    @property
    def expected_hazards(self) -> Float[Array, "steps fractions"]:
        return self.trend[:, :1] + self.trend[:, 1:] * (2 * FRACTIONS - 1)

    def row(self, starts: Nodal, hazards: Nodal) -> Row:
        """The step's own row, as if no breakpoint were at its end."""
        last, (t0, t1) = self.position.past.row, self.span
        started = jnp.stack([last.started_by(i, jnp.ones(())) for i in range(len(starts))])
        edges = jnp.stack([last.edges[1], self.moving_span[1]])
        polynomials = lax.stop_gradient(started), fitted(starts), fitted(hazards)
        return Row(t1, last.breaks, last.number + 1, t0, jnp.array(SMOOTH), edges, *polynomials)

    def own(self, starts: Nodal, hazards: Nodal) -> Reading:
        """What the step's own row adds to the readings, for all the delayed steps."""
        row, past = self.row(starts, hazards), self.position.past
        windows = (_window(i, self.span, past, x) for i, x in enumerate(self.expected_hazards))
        return _stacked([x.read(row, rule) for x, rule in zip(windows, self.rules, strict=True)])

    def read(self, starts: Nodal, hazards: Nodal) -> Reading:
        return jax.tree.map(jnp.add, _stacked(self.readings), self.own(starts, hazards))

    def forced(self, share: Array, rest: Nodal, residue: Array) -> tuple[Discontinuities, Position]:
        """The equations and the position with this forcing."""
        (t0, t1), branch = self.span, self.position.branch
        inputs = Forcing(share[:, None], fitted(rest), self.trend).as_inputs(t0, t1 - t0)
        flow = dataclasses.replace(flow_of(self.jumps).given(inputs), residue=residue)
        regime = branch.regime._replace(pieces={**(branch.regime.pieces or {}), **inputs})
        position = self.position._replace(branch=branch._replace(regime=regime))
        return dataclasses.replace(self.jumps, flow=flow), position

    def measured(self, t: Array, y: Vector) -> tuple[Array, Array]:
        """The rate at which each step starts, and its cumulative hazard."""
        flow, smooth = flow_of(self.jumps), self.jumps.smooth
        t, regime = self.jumps.within(self.position.branch, t)
        state = State(t, as_laws_see(smooth, y, self.position.y), regime)
        return starting(smooth.kinetics, flow.stated.steps, state), combined(y, flow.hazard_rows.T)


def _stacked(readings: list[Reading]) -> Reading:
    return Reading(*map(jnp.stack, zip(*readings, strict=True)))


class Taken(NamedTuple):
    """A step, the starts and hazards that it found, and by how much its forcing misses those."""

    step: Step
    landing: Landing
    starts: Nodal
    hazards: Nodal
    miss: Nodal


def take(setting: Setting, explicit: Bool[Array, ""], y: Vector, probing: bool) -> Taken:
    """The step from `y`, which is the position's own.

    Args:
        probing: Whether a derivative is that of a probe, which has no history and so no forcing.
    """
    (t0, t1), moving, nodes = setting.span, setting.moving_span, len(NODES)
    expected = setting.expected_hazards[:, :nodes]
    own = lax.stop_gradient(setting.own(jnp.ones_like(expected), expected))
    share, overlap = jnp.sum(own.alive[:, :nodes] * WEIGHTS, axis=1), own.share[:, :nodes].max()
    passes = jnp.where(overlap > _SLIGHT, _PASSES, jnp.where(overlap > 0, 2, 1))

    def rest_of(starts: Nodal, hazards: Nodal) -> Nodal:
        at_once = share[:, None] * starts * jnp.exp(hazards - expected)
        rest = setting.read(starts, hazards).alive[:, :nodes] - at_once
        return lax.stop_gradient(rest) if probing else rest

    def one_pass(k: Array, guess: tuple[Taken, Nodal]) -> tuple[Taken, Nodal]:
        return lax.cond(k < passes, again, lambda x: x, guess)

    def again(guess: tuple[Taken, Nodal]) -> tuple[Taken, Nodal]:
        jumps, position = setting.forced(share, guess[1], jnp.zeros(len(share)))
        step, landing = advance(jumps, moving, explicit, position._replace(y=y), True)
        fractions = ((t0 - moving[0]) + (t1 - t0) * NODES) / (moving[1] - moving[0])
        found = jax.vmap(setting.measured, out_axes=1)(
            t0 + (t1 - t0) * NODES, jax.vmap(step.at)(fractions)
        )
        rest = rest_of(*found)
        return Taken(step, landing, *found, rest - guess[1]), rest

    starts = setting.measured(t0, y)[0][:, None] * np.ones(nodes)
    blank = Step(y, y, y, y, jnp.stack([y] * 3)), Landing(y, jnp.zeros(len(y), bool), y)
    guess = Taken(*blank, starts, expected, starts), rest_of(starts, expected)
    return lax.fori_loop(0, _PASSES, one_pass, guess)[0]


def concluded(setting: Setting, taken: Taken) -> tuple[Discontinuities, Position, Reading]:
    """The equations at the end of a step, where a jump in the starts has no effect at once."""
    reading, (t0, t1) = setting.read(taken.starts, taken.hazards), setting.span
    residue = 1e-14 * (t1 - t0) * jnp.abs(taken.starts).max(axis=1)
    rest = reading.alive[:, : len(NODES)]
    return *setting.forced(jnp.zeros(len(rest)), rest, lax.stop_gradient(residue)), reading


def remembered(setting: Setting, taken: Taken, crossed: Bool[Array, ""], shift: Array) -> Past:
    """The past after a step, at whose end the equations may have `crossed` a discontinuity."""
    past, arrival, row = setting.position.past, setting.arrival, setting.row(*taken[2:4])
    order = jnp.where(crossed, 0.0, arrival.order)
    is_break = order < Lags.of(flow_of(setting.jumps)).depth
    edges = row.edges + shift * np.array([0.0, 1.0])
    row = row._replace(breaks=row.breaks + is_break, order=order, edges=edges)
    peak = jnp.maximum(past.peak, jnp.abs(taken.starts).max(axis=1))
    passed = arrival.after(setting.span[1], past.passed, setting.following)
    return Past(lax.stop_gradient(passed), arrival.shift, lax.stop_gradient(peak), row)


def replayed(
    jumps: Discontinuities, span: Span, explicit: Array, position: Position, totals: list
) -> tuple[Position, Interpolant]:
    """An accepted step."""
    setting = Setting.of(jumps, span, position, totals)
    taken, moving = take(setting, explicit, position.y, probing=False), setting.moving_span
    jumps, position, _ = concluded(setting, taken)
    end = moving[1], taken.landing.end, position.branch
    crossed, shift = jumps.is_due(*end), jnp.zeros(())
    if jumps.possible:
        shift = lax.cond(crossed, lambda: jumps.shift(*end), lambda: shift)
    position, interpolant, _ = finish(jumps, moving, position, taken[:2], jnp.array(True))
    return position._replace(past=remembered(setting, taken, crossed, shift)), interpolant
