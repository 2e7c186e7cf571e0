"""Discontinuities along a solution: finding them, and crossing them with right derivatives.

Within a step every switch is frozen, so the solver sees smooth equations. Steps end on the
switching times: those set by the clock are known beforehand, and those set by the state are found
on the step's interpolant.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.deterministic.bursts import changing_laws
from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.solver.depletion import as_laws_see
from mesokin.deterministic.solver.frozen_switches import Switch, pull_switches
from mesokin.deterministic.solver.pulses import bumps, can_pulse
from mesokin.deterministic.solver.sliding import SlidingSurface, bands, choose_bands, with_sliding
from mesokin.network.draws import Drawer
from mesokin.network.expression import COMPARISONS, call
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.network.state import Regime, State
from mesokin.network.text.syntax import is_hidden
from mesokin.numerics.interval import Interval, enclose, first_change, hides_detail
from mesokin.numerics.rosenbrock import SAMPLED_FRACTIONS, Step
from mesokin.process import events as events
from mesokin.process.schedule import known_jumps, next_jump, on_pieces
from mesokin.process.status import Status, first_failure
from mesokin.process.switches import reads_clock

# A time, the assigned parameters, and which conditions of events held then, if not all that hold.
Resumption = tuple[Float[Array, ""], Named, Bool[Array, " events"] | None]
# The horizon of a solve that ends at its steady state.
FOREVER = 1e18


class Branch(NamedTuple):
    """All that stands still between two discontinuities, and the time of the next known one."""

    regime: Regime
    switches: Named
    bands: Named
    until: Float[Array, ""]

    @property
    def parameters(self) -> Named:
        """Those that events assign."""
        return self.regime.assigned

    def settled(self) -> "Branch":
        """With no derivative for what can have none."""
        return Branch(self.regime, *lax.stop_gradient(self[1:]))

    @property
    def frozen(self) -> Regime:
        """What the smooth equations read."""
        parameters = {**self.parameters, **self.switches, **self.bands}
        return Regime(parameters, None, self.regime.pieces)


class Discontinuities(eqx.Module):
    """The discontinuities of a flow up to the time `horizon`.

    Attributes:
        differentiated: Whether the solve is for a derivative. Events then fire in a loop of fixed
            length, as reverse mode needs, which allows fewer firings at one instant.
    """

    flow: Flow
    horizon: Float[Array, ""]
    differentiated: bool = eqx.field(static=True)

    @property
    def span(self) -> Float[Array, ""]:
        """What a time is short beside."""
        return jnp.where(self.horizon < FOREVER, self.horizon, 1.0)

    @property
    def switches(self) -> tuple[Switch, ...]:
        return pull_switches(self.flow.kinetics.structure)[1]

    @property
    def surfaces(self) -> tuple[SlidingSurface, ...]:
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
        return bool(self.switches or structure.events or set(structure.clocks) - self._given)

    @property
    def _given(self) -> set[str]:
        """The inputs that the solver sets for each step, within which they are smooth."""
        return set(filter(is_hidden, self.flow.kinetics.inputs))

    @property
    def follow_state(self) -> bool:
        return any(switch.reads_species for switch in self.switches)

    @property
    def can_hide(self) -> bool:
        """Whether steps are checked for a brief change in a rate between their stages."""
        kinetics = self.flow.kinetics
        in_time = can_pulse(self.smooth.kinetics.structure, tuple(kinetics.inputs))
        return in_time or bool(bumps(pull_switches(kinetics.structure)[0]))

    def within(self, branch: Branch, t: Array) -> tuple[Array, Regime]:
        """The time and the regime with which to evaluate the smooth flow in this branch."""
        if self.flow.kinetics.structure.functions:
            # A rate function has no switches to freeze, so keep it short of its jump.
            t = t + lax.stop_gradient(jnp.minimum(t, _before(branch.until)) - t)
        return t, branch.frozen

    def _scope(self, t: Array, y: Vector, regime: Regime) -> Scope:
        return self.smooth.kinetics.scope(State(t, self.flow.levels(y), regime))

    def _outcomes(self, t: Array, y: Vector, regime: Regime) -> Named:
        """The switches as they would fall now."""
        current = dict(regime.parameters)
        scope = self._scope(t, y, regime._replace(parameters=current))
        pending = {switch.name: switch.expr for switch in self.switches}
        reads = self.smooth.kinetics.structure.reads
        while ready := [k for k, expr in pending.items() if reads([expr]).isdisjoint(pending)]:
            values = stack_values([pending.pop(name) for name in ready], scope)
            current.update(Named(ready, values))
        names = [switch.name for switch in self.switches]
        return Named(names, lax.stop_gradient(jnp.array([current[name] for name in names], float)))

    def _branch(self, t: Array, y: Vector, regime: Regime) -> Branch:
        regime = on_pieces(self.flow.kinetics, State(t, y, regime)).regime
        switches = self._outcomes(t, y, regime)
        branch = Branch(regime, switches, bands(self.surfaces), jnp.array(jnp.inf))
        if not self.possible:
            return branch
        fixed, t, y, still = lax.stop_gradient((self, t, y, branch))
        # Only a rate function can jump at a time that no switch marks.
        timed = [switch.expr for switch in self.switches if not switch.reads_species]
        laws = [*self.flow.kinetics.structure.functions, *timed]
        state = State(t, self.flow.levels(y), still.frozen._replace(triggers=still.regime.triggers))
        until = next_jump(fixed.smooth.kinetics, state, laws, fixed.horizon)
        return branch._replace(until=until, bands=fixed._bands(t, y, still))

    def _bands(self, t: Array, y: Vector, branch: Branch) -> Named:
        if not (surfaces := self.surfaces):
            return branch.bands

        def gaps(t: Array, y: Vector) -> Array:
            scope = self._scope(t, y, branch.frozen)
            return stack_values([surface.gap for surface in surfaces], scope)

        def speeds(bands: Named) -> Array:
            motion = self._motion(t, y, branch._replace(bands=bands))
            return jax.jvp(gaps, (t, y), (jnp.ones(()), motion))[1]

        scope = self._scope(t, y, branch.frozen)
        return choose_bands(surfaces, scope, speeds, t + 1e-10 * self.span)

    def begin(self, y: Vector, resume: Resumption | None) -> tuple[Vector, Branch, Int[Array, ""]]:
        """The state and branch at t = 0 after any events there, or where a solve resumes."""
        start = events.before_start(self.flow.kinetics, self.flow.levels(y))
        if resume is None:
            return self._enter(jnp.zeros(()), y, start.regime)
        (t, parameters, held), triggers = resume, start.regime.memory
        triggers = triggers._replace(held=~triggers.pending if held is None else held)
        return self._enter(t, y, Regime(parameters, triggers))

    def _enter(self, t: Array, y: Vector, regime: Regime) -> tuple[Vector, Branch, Int[Array, ""]]:
        kinetics, before = self.flow.kinetics, regime._replace(pieces=None)

        def fired(levels: Array, drawer: Drawer | None = None) -> State:
            state, drawers = State(t, levels, before), None if drawer is None else lambda _: drawer
            return events.fire_all(
                kinetics, state, differentiated=self.differentiated, drawers=drawers
            )

        after = State(t, self.flow.levels(y), before)
        if kinetics.structure.events:
            y, after = self.flow.fired(y, lambda *x: fired(*x).amounts), fired(after.amounts)
        y, status = self.flow.settle(t, y, Regime(after.regime.parameters))
        status = first_failure((events.unfinished(after), Status.ENDLESS_EVENTS), status)
        return y, self._branch(t, y, after.regime), status

    def too_coarse(self, t0: Array, t1: Array, y: Vector, branch: Branch) -> Bool[Array, ""]:
        """Whether a step could pass over a brief change in a rate that depends on time."""
        structure = self.smooth.kinetics.structure
        if not can_pulse(structure, tuple(self.flow.kinetics.inputs)):
            return jnp.array(False)

        laws = [law for law in changing_laws(structure) if reads_clock(structure, law)]
        laws = [law for law in laws if self._given.isdisjoint(structure.reads([law]))]

        def rates(t: Array) -> Array:
            return stack_values(laws, self._scope(t, y, branch.frozen))

        end = jnp.maximum(t0, jnp.minimum(t1, _before(branch.until)))
        return hides_detail(rates, t0 + (end - t0) * SAMPLED_FRACTIONS)

    def skips_bump(self, t: Array, step: Step, branch: Branch) -> Bool[Array, ""]:
        """Whether a step could pass over a narrow peak in a rate that depends on a species."""
        if not (parts := bumps(pull_switches(self.flow.kinetics.structure)[0])):
            return jnp.array(False)
        start, end = self.flow.levels(step.start), self.flow.levels(step.end)
        # A removable pole, as in `x / (1 - exp(-x))`, has no bounds however short the step.
        change = jnp.where(jnp.abs(end - start) > 1e-6 * jnp.abs(start), end - start, 0.0)
        t, regime = self.within(branch, t)

        def along(fraction: Array) -> Array:
            return stack_values(parts, self._scope(t, start + fraction * change, regime))

        return hides_detail(along, jnp.asarray(SAMPLED_FRACTIONS))

    def first_flip(
        self, t0: Array, t1: Array, step: Step, branch: Branch, wanted: Bool[Array, ""]
    ) -> Float[Array, ""]:
        """The first time in a step at which the state flips a switch, or infinity."""

        def fraction(t: Array) -> Array:
            return (t - t0) / (t1 - t0)

        def point(t: Array, y: Vector) -> Array:
            # A slow species lags by its last digit, so that a step to the flip is sure to move it.
            y = jnp.nextafter(y, step.start)
            return jnp.append(t, self.flow.levels(as_laws_see(self.smooth, y, step.start)))

        def outcomes(point: Array) -> Array:
            return self._watched(point[0], point[1:], branch)

        def at(t: Array) -> Array:
            return outcomes(point(t, step.at(fraction(t))))

        def between(a: Array, b: Array) -> Interval:
            lo, hi = step.bounds(fraction(a), fraction(b))
            return enclose(outcomes, point(a, lo), point(b, hi)).bounds

        span, resolution = (t0, jnp.where(wanted, t1, t0)), 1e-13 * (t1 - t0) + 1e-15 * t1
        return first_change(at, between, self._standing(branch), span, resolution)

    def finish_step(
        self, t: Array, y: Vector, branch: Branch, wanted: Bool[Array, ""]
    ) -> tuple[Vector, Branch, Int[Array, ""]]:
        """Cross the discontinuity at the end of a step, if there is one."""
        unchanged = (y, branch, jnp.array(Status.OK, jnp.int32))
        if not self.possible:
            return unchanged
        due = self.is_due(t, y, branch)
        return lax.cond(wanted & due, lambda: self._cross(t, y, branch), lambda: unchanged)

    def is_due(self, t: Array, y: Vector, branch: Branch) -> Bool[Array, ""]:
        """Whether a step that ends here ends on a discontinuity."""
        due = (t >= branch.until) | self.flipped_by_state(t, y, branch)
        return due | _queue_is_due(branch, t)

    def flipped_by_state(self, t: Array, y: Vector, branch: Branch) -> Bool[Array, ""]:
        """Whether this state lies outside the branch."""
        return jnp.any(jnp.abs(self._watched(t, y, branch) - self._standing(branch)) > 0)

    def _watched(self, t: Array, y: Vector, branch: Branch) -> Float[Array, " watched"]:
        """How each switch that the state can flip would fall, while the others stand still.

        One that slides counts as flipped once its share leaves the range from 0 to 1.
        """
        t, regime = self.within(branch, t)
        watched = {switch.name: switch.expr for switch in self.switches if switch.reads_species}
        for surface in self.surfaces:
            left = call("or", call("<", surface.share, 0.0), call(">", surface.share, 1.0))
            for name in surface.switches:
                sliding = surface.name("sliding")
                watched[name] = call("piecewise", call("xor", name, left), sliding, watched[name])
        return stack_values(list(watched.values()), self._scope(t, y, regime))

    def _standing(self, branch: Branch) -> Float[Array, " watched"]:
        return branch.switches.array[self._by_state]

    @property
    def _by_state(self) -> Bool[np.ndarray, " switches"]:
        return np.array([switch.reads_species for switch in self.switches], bool)

    def _cross(self, t: Array, y: Vector, branch: Branch) -> tuple[Vector, Branch, Int[Array, ""]]:
        """The state and branch just after a discontinuity at `t`.

        Other parameters would have moved the discontinuity by some `delay`. Its value here is
        zero, but going forward by it under the old equations and back under the new ones gives
        the first and second derivatives their jumps.
        """
        if not self.differentiated:
            return self._enter(t, y, branch.regime)
        delay = self.shift(t, y, branch)
        y, branch, status = self._enter(t + delay, self._glide(t, y, delay, branch), branch.regime)
        return self._glide(t + delay, y, -delay, branch), branch, status

    def shift(self, t: Array, y: Vector, branch: Branch) -> Float[Array, ""]:
        """0, with the derivatives of the time from `t` to the discontinuity that is due."""
        gap = self._gap(t, y, branch)
        direction = (jnp.ones(()), self._motion(t, y, branch))
        level, rate = lax.stop_gradient(jax.jvp(gap, (t, y), direction))
        delay = jnp.zeros(())
        for _ in range(2):
            miss = gap(t + delay, self._glide(t, y, delay, branch)) - level
            delay = delay - (miss - lax.stop_gradient(miss)) / jnp.where(rate == 0, 1.0, rate)
        return delay

    def _motion(self, t: Array, y: Vector, branch: Branch) -> Vector:
        t, regime = self.within(branch, t)
        return self.smooth.motion(t, y, regime)

    def _glide(self, t: Array, y: Vector, span: Array, branch: Branch) -> Vector:
        return y + span * self._motion(
            t + span / 2, y + span / 2 * self._motion(t, y, branch), branch
        )

    def _gap(self, t: Array, y: Vector, branch: Branch) -> Callable[[Array, Vector], Array]:
        """The smooth function whose crossing of a fixed level is the discontinuity at `t`."""
        flipped = self._outcomes(t, y, self.within(branch, t)[1]).array != branch.switches.array
        if self.surfaces:
            flipped = flipped.at[self._by_state].set(
                self._watched(t, y, branch) != self._standing(branch)
            )
        known = known_jumps(State(t, y, branch.regime))
        reached = jnp.array([time == t for time in known], bool)
        if known:
            reached = reached.at[-1].max(_queue_is_due(branch, t))
        cause = jnp.argmax(jnp.concatenate([reached, flipped, jnp.ones(1, bool)]))

        def gap(t: Array, y: Vector) -> Array:
            scope = self._scope(t, y, self.within(branch, t)[1])
            gaps = [t - jnp.nan_to_num(time, posinf=0.0) for time in known]
            for switch in self.switches:
                sides = [scope.value(arg) for arg in switch.expr.args]
                gaps.append(sides[0] - sides[1] if switch.expr.op in COMPARISONS else sides[0])
            return jnp.array([*gaps, t])[cause]

        return gap


def _queue_is_due(branch: Branch, t: Array) -> Bool[ArrayLike, ""]:
    queue = branch.regime.memory.queue
    return False if queue is None else events.due(queue, t).any()


def _before(t: Array) -> Array:
    return jnp.nextafter(lax.stop_gradient(t), 0.0)
