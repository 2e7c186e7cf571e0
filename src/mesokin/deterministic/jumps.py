"""Discontinuities along a solution: finding them, and crossing them with right derivatives.

Within a step every switch is frozen, so the solver sees smooth equations. Steps end on the
switching times: those set by the clock are known beforehand, and those set by the state are found
on the step's interpolant.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.deterministic.depletion import as_laws_see
from mesokin.deterministic.flow import Flow, Overrides, State
from mesokin.deterministic.pulses import bumps, can_pulse
from mesokin.deterministic.sliding import Surface, bands, choose_bands, with_sliding
from mesokin.network import triggers as events
from mesokin.network.expression import COMPARISONS, Expr, call
from mesokin.network.functions import Function
from mesokin.network.input import Piece
from mesokin.network.kinetics import stack_values
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.switches import Switch, pull_switches
from mesokin.network.triggers import Triggers
from mesokin.numerics.interval import Interval, enclose, first_change, hides_detail, next_jump
from mesokin.numerics.rosenbrock import SAMPLED_FRACTIONS, Step
from mesokin.results.status import Status, first_failure

Resumption = tuple[Float[Array, ""], Named]


class Mode(NamedTuple):
    """All that stands still between two discontinuities, and the time of the next known one."""

    triggers: Triggers
    switches: Named
    bands: Named
    pieces: dict[str, Piece]
    until: Float[Array, ""]

    def overrides(self, t: Array) -> Overrides:
        inputs = {name: piece(t) for name, piece in self.pieces.items()}
        return {**self.triggers.parameters, **self.switches, **self.bands, **inputs}


class Jumps(eqx.Module):
    """The discontinuities of a flow up to the time `horizon`.

    Attributes:
        differentiated: Whether the solve is for a derivative. Events then fire in a loop of fixed
            length, as reverse mode needs, which allows fewer firings at one instant.
    """

    flow: Flow
    horizon: Float[Array, ""]
    differentiated: bool = eqx.field(static=True)

    @property
    def switches(self) -> tuple[Switch, ...]:
        return pull_switches(self.flow.kinetics.structure)[1]

    @property
    def surfaces(self) -> tuple[Surface, ...]:
        return with_sliding(self.flow.kinetics.structure)[1]

    @property
    def smooth(self) -> Flow:
        """The flow whose rates read frozen switches."""
        kinetics = self.flow.kinetics
        structure = with_sliding(kinetics.structure)[0]
        return self.flow.with_kinetics(dataclasses.replace(kinetics, structure=structure))

    @property
    def possible(self) -> bool:
        structure = self.flow.kinetics.structure
        return bool(self.switches or structure.events or structure.clocks)

    @property
    def follow_state(self) -> bool:
        return any(switch.reads_species for switch in self.switches)

    def within(self, mode: Mode, t: Array) -> tuple[Array, Overrides]:
        """The time and the overrides with which to evaluate the smooth flow in this mode."""
        if self.flow.kinetics.structure.functions:
            # A rate function has no switches to freeze, so keep it short of its jump.
            t = t + lax.stop_gradient(jnp.minimum(t, _before(mode.until)) - t)
        return t, mode.overrides(t)

    def _scope(self, t: Array, y: State, overrides: Overrides) -> Scope:
        kinetics = self.smooth.kinetics
        return kinetics.scope(self.flow.levels(y) / kinetics.relative_volumes, t, overrides)

    def _outcomes(self, t: Array, y: State, overrides: Overrides) -> Named:
        """The switches as they would fall now."""
        current = dict(overrides)
        scope = self._scope(t, y, current)
        for switch in self.switches:
            current[switch.name] = scope.value(switch.expr)
        names = [switch.name for switch in self.switches]
        return Named(names, lax.stop_gradient(jnp.array([current[name] for name in names], float)))

    def _clockwork(
        self, parts: Sequence[Expr | Function], y: State, mode: Mode
    ) -> Callable[[Array], Array]:
        """Rates or switches as a function of time alone."""

        return lambda t: stack_values(parts, self._scope(t, y, mode.overrides(t)))

    def _mode(self, t: Array, y: State, triggers: Triggers) -> Mode:
        now = lax.stop_gradient(t)
        pieces = {name: course.piece_at(now) for name, course in self.flow.kinetics.inputs.items()}
        inputs = {name: piece(t) for name, piece in pieces.items()}
        switches = self._outcomes(t, y, {**triggers.parameters, **inputs})
        mode = Mode(triggers, switches, bands(self.surfaces), pieces, jnp.array(jnp.inf))
        if not self.possible:
            return mode
        fixed, y, frozen = lax.stop_gradient((self, y, mode))
        knot = jnp.min(jnp.array([jnp.inf, *(piece.end for piece in frozen.pieces.values())]))
        # Only a rate function can jump at a time that no switch marks.
        timed = [switch.expr for switch in self.switches if not switch.reads_species]
        parts = [*self.flow.kinetics.structure.functions, *timed]
        jump = next_jump(fixed._clockwork(parts, y, frozen), now, jnp.minimum(knot, fixed.horizon))
        firing = jnp.min(jnp.array([jnp.inf, *_next_firing(frozen)]))
        until = jnp.minimum(jnp.minimum(knot, jump), firing)
        return mode._replace(until=until, bands=fixed._bands(now, y, frozen))

    def _bands(self, t: Array, y: State, mode: Mode) -> Named:
        if not (surfaces := self.surfaces):
            return mode.bands

        def gaps(t: Array, y: State) -> Array:
            scope = self._scope(t, y, mode.overrides(t))
            return stack_values([surface.gap for surface in surfaces], scope)

        def speeds(bands: Named) -> Array:
            motion = self._motion(t, y, mode._replace(bands=bands))
            return jax.jvp(gaps, (t, y), (jnp.ones(()), motion))[1]

        scope = self._scope(t, y, mode.overrides(t))
        return choose_bands(surfaces, scope, speeds, t + 1e-10 * self.horizon)

    def begin(self, y: State, resume: Resumption | None) -> tuple[State, Mode, Int[Array, ""]]:
        """The state and mode at t = 0 after any events there, or where a solve resumes."""
        kinetics = self.flow.kinetics
        triggers = events.before_start(kinetics, self.flow.levels(y) / kinetics.relative_volumes)
        if resume is None:
            return self._enter(jnp.zeros(()), y, triggers)
        # Whatever holds at that time has already fired.
        t, parameters = resume
        return self._enter(t, y, triggers._replace(parameters=parameters, held=~triggers.pending))

    def _enter(self, t: Array, y: State, triggers: Triggers) -> tuple[State, Mode, Int[Array, ""]]:
        kinetics = self.flow.kinetics

        def fire(levels: Array) -> tuple[Array, Triggers]:
            def round_(_: ArrayLike, carry: tuple[Array, Triggers]) -> tuple[Array, Triggers]:
                values, triggers = events.fire_first(kinetics, carry[0], t, carry[1])
                return values, events.look(kinetics, values, t, triggers)

            values = levels / kinetics.relative_volumes
            start = (values, events.look(kinetics, values, t, triggers))
            if self.differentiated:
                values, after = lax.fori_loop(0, 2 * len(triggers.held) + 8, round_, start)
            else:
                _, (values, after) = lax.while_loop(
                    lambda loop: loop[1][1].pending.any() & (loop[0] < events.MOST_AT_ONCE),
                    lambda loop: (loop[0] + 1, round_(*loop)),
                    (0, start),
                )
            return values * kinetics.relative_volumes, after

        if kinetics.structure.events:
            y, triggers = self.flow.moved(y, lambda x: fire(x)[0]), fire(self.flow.levels(y))[1]
        y, status = self.flow.settle(t, y, dict(triggers.parameters))
        status = first_failure(
            (triggers.pending.any() | triggers.failed, Status.ENDLESS_EVENTS), status
        )
        return y, self._mode(t, y, triggers), status

    def too_coarse(self, t0: Array, t1: Array, y: State, mode: Mode) -> Bool[Array, ""]:
        """Whether a step could pass over a brief change in a rate that depends on time."""
        structure = self.smooth.kinetics.structure
        if not can_pulse(structure, tuple(self.flow.kinetics.inputs)):
            return jnp.array(False)
        rates = self._clockwork([structure.rates[j] for j in structure.varying], y, mode)
        end = jnp.maximum(t0, jnp.minimum(t1, _before(mode.until)))
        return hides_detail(rates, t0 + (end - t0) * SAMPLED_FRACTIONS)

    def skips_bump(self, t: Array, step: Step, mode: Mode) -> Bool[Array, ""]:
        """Whether a step could pass over a narrow peak in a rate that depends on a species."""
        if not (parts := bumps(pull_switches(self.flow.kinetics.structure)[0])):
            return jnp.array(False)
        start, end = self.flow.levels(step.start), self.flow.levels(step.end)
        # A removable pole, as in `x / (1 - exp(-x))`, has no bounds however short the step.
        change = jnp.where(jnp.abs(end - start) > 1e-6 * jnp.abs(start), end - start, 0.0)
        t, overrides = self.within(mode, t)

        def along(fraction: Array) -> Array:
            return stack_values(parts, self._scope(t, start + fraction * change, overrides))

        return hides_detail(along, jnp.asarray(SAMPLED_FRACTIONS))

    def first_flip(
        self, t0: Array, t1: Array, step: Step, mode: Mode, wanted: Bool[Array, ""]
    ) -> Float[Array, ""]:
        """The first time in a step at which the state flips a switch, or infinity."""
        if not self.follow_state:
            return jnp.array(jnp.inf)

        def fraction(t: Array) -> Array:
            return (t - t0) / (t1 - t0)

        def point(t: Array, y: State) -> Array:
            # A slow species lags by its last digit, so that a step to the flip is sure to move it.
            y = jnp.nextafter(y, step.start)
            return jnp.append(t, self.flow.levels(as_laws_see(self.smooth, y, step.start)))

        def outcomes(point: Array) -> Array:
            return self._watched(point[0], point[1:], mode)

        def at(t: Array) -> Array:
            return outcomes(point(t, step.at(fraction(t))))

        def between(a: Array, b: Array) -> Interval:
            lo, hi = step.bounds(fraction(a), fraction(b))
            return enclose(outcomes, point(a, lo), point(b, hi)).bounds

        span, resolution = (t0, jnp.where(wanted, t1, t0)), 1e-13 * (t1 - t0) + 1e-15 * t1
        return first_change(at, between, self._standing(mode), span, resolution)

    def finish_step(
        self, t: Array, y: State, mode: Mode, wanted: Bool[Array, ""]
    ) -> tuple[State, Mode, Int[Array, ""]]:
        """Cross the discontinuity at the end of a step, if there is one."""
        unchanged = (y, mode, jnp.array(Status.OK, jnp.int32))
        if not self.possible:
            return unchanged
        due = (t >= mode.until) | self.flipped_by_state(t, y, mode)
        if mode.triggers.agenda is not None:
            due |= mode.triggers.agenda.due(t).any()
        return lax.cond(wanted & due, lambda: self._cross(t, y, mode), lambda: unchanged)

    def flipped_by_state(self, t: Array, y: State, mode: Mode) -> Bool[Array, ""]:
        """Whether this state lies outside the mode."""
        return jnp.any(jnp.abs(self._watched(t, y, mode) - self._standing(mode)) > 0)

    def _watched(self, t: Array, y: State, mode: Mode) -> Float[Array, " watched"]:
        """How each switch that the state can flip would fall, while the others stand still.

        One that slides counts as flipped once its share leaves the range from 0 to 1.
        """
        t, overrides = self.within(mode, t)
        watched = {switch.name: switch.expr for switch in self.switches if switch.reads_species}
        for surface in self.surfaces:
            left = call("or", call("<", surface.share, 0.0), call(">", surface.share, 1.0))
            for name in surface.switches:
                sliding = surface.name("sliding")
                watched[name] = call("piecewise", call("xor", name, left), sliding, watched[name])
        return jnp.array(list(map(self._scope(t, y, overrides).value, watched.values())), float)

    def _standing(self, mode: Mode) -> Float[Array, " watched"]:
        return mode.switches.array[self._by_state]

    @property
    def _by_state(self) -> Bool[np.ndarray, " switches"]:
        return np.array([switch.reads_species for switch in self.switches], bool)

    def _cross(self, t: Array, y: State, mode: Mode) -> tuple[State, Mode, Int[Array, ""]]:
        """The state and mode just after a discontinuity at `t`.

        Other parameters would have moved the discontinuity by some `delay`. Its value here is
        zero, but going forward by it under the old equations and back under the new ones gives
        the first and second derivatives their jumps.
        """
        if not self.differentiated:
            return self._enter(t, y, mode.triggers)
        gap = self._gap(t, y, mode)
        direction = (jnp.ones(()), self._motion(t, y, mode))
        level, rate = lax.stop_gradient(jax.jvp(gap, (t, y), direction))
        delay = jnp.zeros(())
        for _ in range(2):
            miss = gap(t + delay, self._glide(t, y, delay, mode)) - level
            delay = delay - (miss - lax.stop_gradient(miss)) / jnp.where(rate == 0, 1.0, rate)
        y, mode, status = self._enter(t + delay, self._glide(t, y, delay, mode), mode.triggers)
        return self._glide(t + delay, y, -delay, mode), mode, status

    def _motion(self, t: Array, y: State, mode: Mode) -> State:
        t, overrides = self.within(mode, t)
        return self.smooth.motion(t, y, overrides)

    def _glide(self, t: Array, y: State, span: Array, mode: Mode) -> State:
        return y + span * self._motion(t + span / 2, y + span / 2 * self._motion(t, y, mode), mode)

    def _gap(self, t: Array, y: State, mode: Mode) -> Callable[[Array, State], Array]:
        """The smooth function whose crossing of a fixed level is the discontinuity at `t`."""
        flipped = self._outcomes(t, y, self.within(mode, t)[1]).array != mode.switches.array
        if self.surfaces:
            flipped = flipped.at[self._by_state].set(
                self._watched(t, y, mode) != self._standing(mode)
            )
        known = [*(piece.end for piece in mode.pieces.values()), *_next_firing(mode)]
        reached = jnp.array([time == t for time in known], bool)
        if mode.triggers.agenda is not None:
            reached = reached.at[-1].set(mode.triggers.agenda.due(t).any())
        cause = jnp.argmax(jnp.concatenate([reached, flipped, jnp.ones(1, bool)]))

        def gap(t: Array, y: State) -> Array:
            scope = self._scope(t, y, self.within(mode, t)[1])
            gaps = [t - jnp.nan_to_num(time, posinf=0.0) for time in known]
            for switch in self.switches:
                sides = [scope.value(arg) for arg in switch.expr.args]
                gaps.append(sides[0] - sides[1] if switch.expr.op in COMPARISONS else sides[0])
            return jnp.array([*gaps, t])[cause]

        return gap


def _next_firing(mode: Mode) -> list[Array]:
    """The time of the first delayed firing, if the network can have any."""
    agenda = mode.triggers.agenda
    return [] if agenda is None else [agenda.times.ravel()[jnp.argmin(agenda.times)]]


def _before(t: Array) -> Array:
    return jnp.nextafter(lax.stop_gradient(t), 0.0)
