"""How the gap between two times is cut into sub-steps, and the Gaussian transition over one."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.filtering.rows import Row
from mesokin.filtering.system import Point, System
from mesokin.noise.stepping import steps_needed
from mesokin.numerics.gaussian import Affine
from mesokin.numerics.linalg import product

Carry = TypeVar("Carry")

_GAUSS_NODES = (0.5 - 3**0.5 / 6, 0.5 + 3**0.5 / 6)


class Stepper(eqx.Module):
    """Sub-steps as a filter takes them. With arrays for counts, it needs no new compilation."""

    count: int | Int[Array, ""]
    doublings: int | Int[Array, ""]
    dt: float | None = eqx.field(static=True, default=None)

    def cross(
        self, row: Row, step: Callable[[Carry, Array, Array, Array], Carry], carry: Carry
    ) -> Carry:
        """`step(carry, i, t, h)` over the row's gap. Any spare steps come first, with h = 0."""
        gap = row.end - row.start
        used = self.count if self.dt is None else jnp.maximum(steps_needed(gap, self.dt), 1)
        h = gap / used

        # Recomputing a sub-step for its gradient is faster than storing all that it works out.
        @jax.checkpoint
        def body(i: Array, carry: Carry) -> Carry:
            taken = i - (self.count - used)
            t = row.start + jnp.maximum(taken, 0) * h
            return step(carry, i, t, jnp.where(taken < 0, 0.0, h))

        return lax.fori_loop(0, self.count, body, carry)

    def transition(
        self,
        system: System,
        z: Point,
        t: Array,
        h: Array,
        inputs: np.ndarray | None = None,
        reference: Point | None = None,
    ) -> Affine:
        """From `z` at `t` to `t + h`, as a function of the coordinates `inputs`, by default all.

        Particles that share a covariance take an Euler step's slope and noise at one `reference`.
        """
        inputs = np.arange(system.size) if inputs is None else inputs
        if self.dt is None:
            step = _exponential(system, z, t, h, self.doublings)
            return step._replace(slope=step.slope[:, inputs])
        at, basis = z if reference is None else reference, np.eye(system.size)[:, inputs]
        tangent = jax.linearize(lambda z: system.drift(z, t), at)[1]
        slope = basis + h * jax.vmap(tangent, 1, 1)(basis)
        return Affine(z + h * system.drift(z, t), slope, h * system.diffusion(at, t))


class _Flow(NamedTuple):
    """The solution of dx = (J x + b + v s) ds + noise over a `span` of time s, from x = 0.

    Attributes:
        excess: exp(J span) − I, in which a slow mode does not round away against 1.
        shift: The mean.
        ramp: What the mean would be with v in place of b + v s.
        noise: The covariance, if it is wanted.
    """

    span: Array
    excess: Float[Array, "size size"]
    shift: Point
    ramp: Point
    noise: Float[Array, "size size"] | None


def _spread(excess: Array, covariance: Array) -> Array:
    moved = covariance + product(excess, covariance)
    return moved + product(moved, excess.T)


def _doubled(flow: _Flow) -> _Flow:
    span, excess, shift, ramp, noise = flow
    return _Flow(
        2 * span,
        2 * excess + product(excess, excess),
        2 * shift + product(excess, shift) + span * ramp,
        2 * ramp + product(excess, ramp),
        None if noise is None else noise + _spread(excess, noise),
    )


def _flow(
    jacobian: Array, b: Point, v: Point, diffusion: Array | None, h: Array, doublings: int | Array
) -> _Flow:
    """By a series over a short span, which is then doubled."""
    span = h * 0.5**doublings
    z1, identity = span * jacobian, jnp.eye(len(b))
    z2 = product(z1, z1)
    z3 = product(z2, z1)
    phi1, phi2 = identity + z1 / 2 + z2 / 6 + z3 / 24, identity / 2 + z1 / 6 + z2 / 24
    noise = None
    if diffusion is not None:
        # Unlike a series, a quadrature cannot give a negative variance.
        parts = [c * z1 + c**2 / 2 * z2 + c**3 / 6 * z3 for c in _GAUSS_NODES]
        noise = span / 2 * (_spread(parts[0], diffusion) + _spread(parts[1], diffusion))
    shift = span * (product(phi1, b) + span * product(phi2, v))
    first = _Flow(span, product(z1, phi1), shift, span * product(phi1, v), noise)
    return lax.fori_loop(0, doublings, lambda _, flow: _doubled(flow), first)


def _exponential(system: System, z: Point, t: Array, h: Array, doublings: int | Array) -> Affine:
    """Linearise at the start to reach the middle, and there to cross the whole step."""

    def linearised(at: Point, delay: Array) -> tuple[Array, Point, Point]:
        both = jax.jacfwd(lambda *args: (system.drift(*args),) * 2, (0, 1), has_aux=True)
        (jacobian, ageing), drift = both(at, t + delay)
        return jacobian, drift + product(jacobian, z - at) - ageing * delay, ageing

    # Just after the start, so that a rate which jumps at `t` has its new value.
    half = _flow(*linearised(z, 1e-6 * h), None, h / 2, doublings - 1)
    middle = z + half.shift
    whole = _flow(*linearised(middle, h / 2), system.diffusion(middle, t + h / 2), h, doublings)
    # The two linearisations err in the ratio 4 : 1, so extrapolation gains the mean an order.
    mean = z + (4 * whole.shift - _doubled(half).shift) / 3
    assert whole.noise is not None
    return Affine(mean, jnp.eye(len(z)) + whole.excess, whole.noise)
