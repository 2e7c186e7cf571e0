"""The method that carries a Gaussian along time in fixed steps, and across events.

Each sub-step and each jump is an affine map with added noise, taken at a point. A Kalman filter
takes it at the mean or at sigma points, and a particle filter at every particle.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mesokin.network.draws import Drawer
from mesokin.network.state import UNCHANGED, State
from mesokin.noise.draws import drawn_noise
from mesokin.noise.sde import Covariance, NetworkSde, Sde, SlowScaleSde
from mesokin.noise.stepping import Equations, FixedSteps, Vector, exponential_step
from mesokin.numerics.gaussian import Affine, Gaussian, at_mean, propagate, with_slope
from mesokin.numerics.tracing import in_any_member
from mesokin.process.events import count_draws
from mesokin.process.schedule import Leg, Schedule


class GaussianTransition(NamedTuple):
    """A `Method` over points z = (state, uncertain parameters). The parameters stand still.

    A Gaussian may have further coordinates after its first `size`, which a smoother adds.

    Attributes:
        states: How many of the coordinates are the state's.
        parameters: Gives the values that the others stand for.
        approximate: Makes one affine map of those at the points of a Gaussian.
    """

    sde: Sde
    schedule: Schedule | None
    steps: FixedSteps
    states: int
    size: int
    parameters: Callable[[Array], Mapping[str, Array]]
    approximate: Callable[[Callable[[Vector], Affine], Gaussian], Affine] = at_mean

    def at(self, z: Vector, t: Array, epoch: Array) -> tuple[Any, State]:
        """The equations and the cell at one point."""
        regime = UNCHANGED if self.schedule is None else self.schedule.regime(epoch)
        return self.sde.set(self.parameters(z[self.states :])), State(t, z[: self.states], regime)

    def _within(self, z: Vector, t: Array, epoch: Array) -> tuple[Sde, State]:
        """Likewise, but late enough that rounding cannot undo the jump that began the epoch."""
        if self.schedule is not None:
            clear = jnp.where(epoch > 0, self.schedule.clear[epoch - 1], t)
            t += lax.stop_gradient(jnp.maximum(clear - t, 0.0))
        return self.at(z, t, epoch)

    def _padded(self, x: Array) -> Array:
        return jnp.pad(x, (0, self.size - self.states)) if self.size > self.states else x

    def drift(self, z: Vector, t: Array, epoch: Array) -> Vector:
        sde, state = self._within(z, t, epoch)
        return self._padded(sde.drift(state))

    def diffusion(self, z: Vector, t: Array, epoch: Array) -> Covariance:
        sde, state = self._within(z, t, epoch)
        return self._padded(sde.diffusion(state))

    def equations(self, epoch: Array) -> Equations:
        def drift(z: Vector, t: Array) -> Vector:
            sde, state = self._within(z, t, epoch)
            return self._padded(sde.drift_within(state))

        def nearest(z: Vector) -> Vector:
            return lax.concatenate([self.sde.nearest(z[: self.states]), z[self.states :]], 0)

        return Equations(drift, partial(self.diffusion, epoch=epoch), nearest, self.sde.timed)

    def step(
        self,
        t: Array,
        h: Array,
        epoch: Array,
        inputs: np.ndarray | None,
        z: Vector,
        reference: Vector | None = None,
    ) -> Affine:
        """From `z` at `t` to `t + h`, as a function of the coordinates `inputs`, or of all.

        Particles that share a covariance take an Euler step's slope and noise at one `reference`.
        """
        if self.steps.dt is None:
            step = exponential_step(self.equations(epoch), z, t, h, self.steps.doublings)
            return step if inputs is None else step._replace(slope=step.slope[:, inputs])
        drift, diffusion = (partial(f, epoch=epoch) for f in (self.drift, self.diffusion))
        inputs = np.arange(self.size) if inputs is None else inputs
        at, basis = z if reference is None else reference, np.eye(self.size)[:, inputs]
        tangent = jax.linearize(lambda z: drift(z, t), at)[1]
        slope = basis + h * jax.vmap(tangent, 1, 1)(basis)
        return Affine(z + h * drift(z, t), slope, h * diffusion(at, t))

    @property
    def has_events(self) -> bool:
        return self.schedule is not None and bool(self.schedule.regimes.memory.held.size)

    def jump(self, leg: Leg, z: Vector, reference: Vector | None = None) -> Affine:
        """What the events at the end of a leg, if there are any, make of `z`."""
        jumps = leg.following > leg.epoch

        def fired(z: Vector, drawer: Drawer | None = None) -> Vector:
            sde, before = self.at(z, leg.end, leg.epoch)
            after = sde.after(self.schedule, leg.epoch, before, drawer)
            return z.at[: self.states].set(after.amounts)

        def image(z: Vector) -> Vector:
            return jnp.where(jumps, lax.cond(in_any_member(jumps), fired, lambda z: z, z), z)

        mean, slope = with_slope(image, z if reference is None else reference)
        noise = none = jnp.zeros_like(slope)
        if isinstance(self.sde, NetworkSde) and count_draws(structure := self.sde.net.structure):
            # Below zero, a count's variance would be negative.
            at = z if reference is None else reference
            inside = at.at[: self.states].set(NetworkSde.nearest(self.sde, at[: self.states]))
            drawn = partial(drawn_noise, structure, partial(fired, inside))
            noise = jnp.where(jumps, lax.cond(in_any_member(jumps), drawn, lambda: none), none)
        return Affine(mean if reference is None else image(z), slope, noise)

    def _settled(self, leg: Leg, z: Vector) -> Affine:
        """With the fast species following the slow ones, and fluctuating on their own."""

        def image(z: Vector) -> Vector:
            sde, state = self.at(z, leg.end, leg.following)
            return z.at[: self.states].set(sde.settle(state).amounts)

        mean, slope = with_slope(image, z)
        sde, state = self.at(mean, leg.end, leg.following)
        return Affine(mean, slope, self._padded(sde.fast_noise(state)))

    def _through(self, known: Gaussian, local: Callable[[Vector], Affine]) -> Gaussian:
        return propagate(known, self.approximate(local, known.part(slice(self.size))))

    def advance(self, known: Gaussian, leg: Leg) -> Gaussian:
        def substep(x: Gaussian, _: Array, t: Array, h: Array) -> Gaussian:
            return self._through(x, partial(self.step, t, h, leg.epoch, None))

        return self.steps.along(leg, substep, known)

    def across(self, known: Gaussian, leg: Leg) -> Gaussian:
        if self.has_events:
            known = self._through(known, partial(self.jump, leg))
        if isinstance(self.sde, SlowScaleSde):
            known = self._through(known, partial(self._settled, leg))
        return known
