"""How a leg is cut into sub-steps, and the Gaussian transition of an SDE over one."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError
from mesokin.numerics.gaussian import Affine
from mesokin.numerics.product import product
from mesokin.process.arguments import as_count
from mesokin.process.schedule import Leg

Carry = TypeVar("Carry")
Vector = Float[Array, " size"]
# A drift or a diffusion, as a function of a point and the time.
Field = Callable[[Vector, Array], Array]

_GAUSS_NODES = (0.5 - 3**0.5 / 6, 0.5 + 3**0.5 / 6)
# Of a step: more than the rounding error of the times, and too little to matter otherwise.
_SLIVER = 1e-6


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Substeps:
    """Equal sub-steps, over each of which the linearised model is solved exactly.

    Args:
        count: The number between one time, or jump, and the next.
        doublings: A sub-step can be about 2^doublings times as long as the fastest timescale.
        jumps: Room for the times at which events fire or rates switch. By default it is chosen.
    """

    count: int
    doublings: int = 20
    jumps: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", as_count(self.count, "substeps"))
        object.__setattr__(self, "doublings", as_count(self.doublings, "doublings"))

    def covering(self, other: "Substeps") -> "Substeps":
        """Enough for every problem that either is enough for."""
        jumps = max({self.jumps, other.jumps} - {None}, default=None)  # pyright: ignore[reportArgumentType]
        return Substeps(max(self.count, other.count), max(self.doublings, other.doublings), jumps)

    def fixed(self) -> "FixedSteps":
        return FixedSteps(self.count, self.doublings, self.jumps)

    def flexible(self) -> "FixedSteps":
        """With counts that share one compilation, at the price of no reverse-mode derivative."""
        count, doublings = (jnp.asarray(np.int64(n)) for n in (self.count, self.doublings))
        return FixedSteps(count, doublings, self.jumps)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Euler:
    """Euler-Maruyama steps. They define a discrete model, whose accuracy is not checked.

    Args:
        dt: The longest step. Each gap is cut into the fewest equal steps that are no longer.
        count: The most steps that any gap needs. It is found from the times if they are concrete.
        jumps: As for `Substeps`.
    """

    dt: float
    count: int | None = None
    jumps: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.dt < np.inf:
            raise ModelError(f"the Euler step dt must be positive, not {self.dt}")

    def fixed(self) -> "FixedSteps":
        return FixedSteps(self.count or 1, 0, self.jumps, self.dt)


def steps_needed(gap: Array | np.ndarray, dt: float) -> Array | np.ndarray:
    """Of at most `dt` each."""
    return -((_SLIVER - gap / dt) // 1)


class FixedSteps(eqx.Module):
    """`Substeps` or `Euler` as they are taken. With no `room` there is no schedule."""

    count: int | Int[Array, ""] = 1
    doublings: int | Int[Array, ""] = 0
    room: int | None = eqx.field(static=True, default=None)
    dt: float | None = eqx.field(static=True, default=None)

    @property
    def known_count(self) -> int:
        """The count for planning sizes by, which a flexible one must not change."""
        return self.count if isinstance(self.count, int) else 1

    def along(
        self, leg: Leg, step: Callable[[Carry, Array, Array, Array], Carry], carry: Carry
    ) -> Carry:
        """`step(carry, i, t, h)` over the leg. Any spare steps come first, with h = 0."""
        gap = leg.end - leg.start
        used = self.count if self.dt is None else jnp.maximum(steps_needed(gap, self.dt), 1)
        h = gap / used

        # Recomputing a sub-step for its gradient is faster than storing all that it works out.
        @jax.checkpoint
        def body(i: Array, carry: Carry) -> Carry:
            taken = i - (self.count - used)
            t = leg.start + jnp.maximum(taken, 0) * h
            return step(carry, i, t, jnp.where(taken < 0, 0.0, h))

        return lax.fori_loop(0, self.count, body, carry)


class _LinearFlow(NamedTuple):
    """The solution of dx = (J x + b + v s) ds + noise over a `span` of time s, from x = 0.

    Attributes:
        excess: exp(J span) − I, in which a slow mode does not round away against 1.
        shift: The mean.
        ramp: What the mean would be with v in place of b + v s.
        noise: The covariance, if it is wanted.
    """

    span: Array
    excess: Float[Array, "size size"]
    shift: Vector
    ramp: Vector
    noise: Float[Array, "size size"] | None


def _spread(excess: Array, covariance: Array) -> Array:
    moved = covariance + product(excess, covariance)
    return moved + product(moved, excess.T)


def _doubled(flow: _LinearFlow) -> _LinearFlow:
    span, excess, shift, ramp, noise = flow
    return _LinearFlow(
        2 * span,
        2 * excess + product(excess, excess),
        2 * shift + product(excess, shift) + span * ramp,
        2 * ramp + product(excess, ramp),
        None if noise is None else noise + _spread(excess, noise),
    )


def _flow(
    jacobian: Array, b: Vector, v: Vector, diffusion: Array | None, h: Array, doublings: int | Array
) -> _LinearFlow:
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
    first = _LinearFlow(span, product(z1, phi1), shift, span * product(phi1, v), noise)
    return lax.fori_loop(0, doublings, lambda _, flow: _doubled(flow), first)


def exponential_step(
    drift: Field, diffusion: Field, z: Vector, t: Array, h: Array, doublings: int | Array
) -> Affine:
    """Linearise at the start to reach the middle, and there to cross the whole step."""

    def linearised(at: Vector, delay: Array) -> tuple[Array, Vector, Vector]:
        both = jax.jacfwd(lambda *args: (drift(*args),) * 2, (0, 1), has_aux=True)
        (jacobian, ageing), velocity = both(at, t + delay)
        return jacobian, velocity + product(jacobian, z - at) - ageing * delay, ageing

    # Just after the start, so that a rate which jumps at `t` has its new value.
    half = _flow(*linearised(z, _SLIVER * h), None, h / 2, doublings - 1)
    middle = z + half.shift
    whole = _flow(*linearised(middle, h / 2), diffusion(middle, t + h / 2), h, doublings)
    # The two linearisations err in the ratio 4 : 1, so extrapolation gains the mean an order.
    mean = z + (4 * whole.shift - _doubled(half).shift) / 3
    assert whole.noise is not None
    return Affine(mean, jnp.eye(len(z)) + whole.excess, whole.noise)
