"""How a leg is cut into sub-steps, and the Gaussian transition of an SDE over one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from mesokin.errors import ModelError
from mesokin.numerics.gaussian import Affine, with_slope
from mesokin.numerics.product import product, spread
from mesokin.process.arguments import as_count
from mesokin.process.quadrature import Quadrature
from mesokin.process.schedule import Leg
from mesokin.process.stages import Stages

Carry = TypeVar("Carry")
Vector = Float[Array, " size"]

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
        stages: Those of each gamma delay, where `jit` or `vmap` hides its CV.
        quadrature: The nodes for the values with a `~`. By default they are chosen.
    """

    count: int
    doublings: int = 20
    jumps: int | None = None
    stages: Stages = dataclasses.field(default=None, kw_only=True, repr=False)
    quadrature: Quadrature | int | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", as_count(self.count, "substeps"))
        object.__setattr__(self, "doublings", as_count(self.doublings, "doublings"))

    def covering(self, other: "Substeps") -> "Substeps":
        """Enough for every problem that either is enough for."""
        jumps = max({self.jumps, other.jumps} - {None}, default=None)  # pyright: ignore[reportArgumentType]
        count, doublings = max(self.count, other.count), max(self.doublings, other.doublings)
        quadrature = self.quadrature
        if isinstance(quadrature, Quadrature) and isinstance(other.quadrature, Quadrature):
            orders = tuple(map(max, quadrature.orders, other.quadrature.orders))
            quadrature = dataclasses.replace(quadrature, orders=orders)
        return Substeps(count, doublings, jumps, stages=self.stages, quadrature=quadrature)

    def fixed(self) -> "FixedSteps":
        return FixedSteps(self.count, self.doublings, self.jumps, quadrature=self.quadrature)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Euler:
    """Euler-Maruyama steps. They define a discrete model, whose accuracy is not checked.

    Args:
        dt: The longest step. Each gap is cut into the fewest equal steps that are no longer.
        count: The most steps that any gap needs. It is found from the times if they are concrete.
        jumps: As for `Substeps`.
        stages: Likewise.
        quadrature: Likewise.
    """

    dt: float
    count: int | None = None
    jumps: int | None = None
    stages: Stages = dataclasses.field(default=None, kw_only=True, repr=False)
    quadrature: Quadrature | int | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.dt < np.inf:
            raise ModelError(f"the Euler step dt must be positive, not {self.dt}")

    def fixed(self) -> "FixedSteps":
        return FixedSteps(self.count or 1, 0, self.jumps, self.dt, quadrature=self.quadrature)


def steps_needed(gap: Array | np.ndarray, dt: float) -> Array | np.ndarray:
    """Of at most `dt` each."""
    return -((_SLIVER - gap / dt) // 1)


class FixedSteps(eqx.Module):
    """`Substeps` or `Euler` as they are taken. With no `room` there is no schedule.

    Attributes:
        reversible: Whether reverse mode can differentiate them. If not, a loop's length need not be
            known when it is compiled.
    """

    count: Any = 1
    doublings: Any = 0
    room: int | None = eqx.field(static=True, default=None)
    dt: float | None = eqx.field(static=True, default=None)
    reversible: bool = eqx.field(static=True, default=True)
    quadrature: Any = eqx.field(static=True, default=None)

    def flexible(self) -> "FixedSteps":
        """With arrays for the counts, so that all counts share one compilation."""
        counts = self.count, self.doublings
        count, doublings = (np.array(n) if isinstance(n, int) else n for n in counts)
        return FixedSteps(count, doublings, self.room, self.dt, False, self.quadrature)

    def for_comparison(self) -> "FixedSteps":
        """Flexible steps that reveal the error of these: half as many, or two in place of one."""
        count = self.count // 2 + 2 * (self.count == 1)
        return dataclasses.replace(self, count=count).flexible()

    def along(
        self, leg: Leg, step: Callable[[Carry, Array, Array, Array], Carry], carry: Carry
    ) -> Carry:
        """`step(carry, i, t, h)` over the leg. Any spare Euler steps come first, with h = 0."""
        gap = leg.end - leg.start
        used = self.count if self.dt is None else jnp.maximum(steps_needed(gap, self.dt), 1)
        h = gap / used

        def body(i: Array, carry: Carry) -> Carry:
            if self.dt is None:
                return step(carry, i, leg.start + i * h, h)
            taken = i - (self.count - used)
            t = leg.start + jnp.maximum(taken, 0) * h
            return step(carry, i, t, jnp.where(taken < 0, 0.0, h))

        # Recomputing a sub-step for its gradient is faster than storing all that it works out.
        recomputed = jax.checkpoint(body, prevent_cse=False) if self.reversible else body
        return lax.fori_loop(0, self.count, recomputed, carry)


class _LinearFlow(NamedTuple):
    """The solution of dx = (J x + b) ds + noise over a span of time s, from x = 0.

    Attributes:
        table: exp(J span) − I, in which a slow mode does not round away against 1, and then the
            mean as a last column. One product doubles both.
        noise: The covariance of the first coordinates, if it is wanted.
    """

    table: Float[Array, "size size+1"]
    noise: Float[Array, "noisy noisy"] | None

    @property
    def excess(self) -> Float[Array, "size size"]:
        return lax.slice_in_dim(self.table, 0, -1, axis=1)

    @property
    def shift(self) -> Vector:
        return lax.index_in_dim(self.table, -1, axis=1, keepdims=False)

    def doubled(self) -> "_LinearFlow":
        table, noise = self
        if noise is not None:
            noise += spread(_corner(table, len(noise)) + np.eye(len(noise)), noise)
        return _LinearFlow(2 * table + product(self.excess, table), noise)


def _corner(matrix: Array, size: int) -> Array:
    return lax.slice(matrix, (0, 0), (size, size))


def _flow(
    jacobian: Array, b: Vector, diffusion: Array | None, span: Array, doublings: Any
) -> _LinearFlow:
    """By a series over a short `span`, which is then doubled."""
    both = span * lax.concatenate([jacobian, lax.expand_dims(b, [1])], 1)
    z, identity = _corner(both, len(b)), np.eye(len(b))
    average = product(z, product(z, z / 24 + identity / 6) + identity / 2) + identity
    table, noise = product(average, both), None
    if diffusion is not None:
        # The average of exp(J s) and its trend are its first two Legendre terms. Unlike a Taylor
        # series of the covariance, their sum cannot give a negative variance.
        level, trend = (_corner(x, len(diffusion)) for x in (average, table))
        noise = span * (spread(level, diffusion) + spread(trend, diffusion) / 12)
    return lax.fori_loop(0, doublings, lambda _, flow: flow.doubled(), _LinearFlow(table, noise))


class Equations(NamedTuple):
    """An SDE, as functions of a point and the time.

    Attributes:
        nearest: Gives the point at which to linearise the drift, where its laws hold.
        timed: Whether the drift may depend on the time.
    """

    drift: Callable[[Vector, Array], Vector]
    diffusion: Callable[[Vector, Array], Array]
    nearest: Callable[[Vector], Vector]
    timed: bool


def exponential_step(sde: Equations, z: Vector, t: Array, h: Array, doublings: Any) -> Affine:
    """Linearise at the start to reach the middle, and there to cross the whole step."""
    size, span = len(z), h * lax.exp2(-jnp.asarray(doublings, float))

    def with_clock(x: Vector, value: ArrayLike) -> Vector:
        """The time since `t` is one more coordinate, where it matters."""
        return jnp.append(x, value) if sde.timed else x

    def velocity(x: Vector) -> Vector:
        return with_clock(sde.drift(x[:size], t + x[size] if sde.timed else t), 1.0)

    def linearised(near: Vector, delay: Array) -> tuple[Array, Vector]:
        at = with_clock(sde.nearest(near), delay)
        value, jacobian = with_slope(velocity, at)
        return jacobian, value + product(jacobian, with_clock(z, 0.0) - at)

    # Just after the start, so that a rate which jumps at `t` has its new value.
    half = _flow(*linearised(z, _SLIVER * h), None, span, doublings - 1)
    middle = z + half.shift[:size]
    whole = _flow(*linearised(middle, h / 2), sde.diffusion(middle, t + h / 2), span, doublings)
    # The two linearisations err in the ratio 4 : 1, so extrapolation gains the mean an order.
    rough = 2 * half.shift + product(half.excess, half.shift)
    mean = z + ((4 * whole.shift - rough) / 3)[:size]
    assert whole.noise is not None
    return Affine(mean, _corner(whole.table, size) + np.eye(size), whole.noise)
