"""A flow, with the response of its levels to where they started."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.flow import Flow, RateFlow, Vector
from mesokin.deterministic.jacobian import LinearSolver
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import Regime

# A row for each species at the start: how all levels move with it.
Tangents = Float[Array, "species species"]

# A response starts at 1 or 0, and is followed to the solver's tolerance down to this size.
_LEAST_RESPONSE = 1e-4


class TangentFlow(Flow):
    """Its `own` flow, and then the tangents of the levels.

    Differentiating the solve would give them too, but a gradient would then be a second derivative,
    which takes several times as long to compile.
    """

    kinetics: Kinetics

    @property
    def own(self) -> Flow:
        return self.mean

    @property
    def mean(self) -> RateFlow:
        return RateFlow(self.kinetics)

    def join(self, own: Vector, tangents: Tangents) -> Vector:
        return jnp.concatenate([own, tangents.ravel()])

    def split(self, y: Vector) -> tuple[Vector, Tangents]:
        size = len(self.kinetics.structure.species)
        return y[: -(size**2)], y[-(size**2) :].reshape(size, size)

    def starting(self, levels: Levels) -> Vector:
        """At these levels, with zeros for whatever else its own flow follows."""
        return self.join(
            jnp.pad(levels, (0, len(self.own.mass) - len(levels))), jnp.eye(len(levels))
        )

    @property
    def mass(self) -> np.ndarray:
        mean = self.mean.mass
        return np.append(self.own.mass, np.tile(mean, len(mean)))

    @property
    def implicit_cost(self) -> float:
        return self.own.implicit_cost

    def _along(self, y: Vector, own: Vector, function: Callable[[Levels], Levels]) -> Vector:
        return self.join(own, _carried(function, self.levels(y), self.split(y)[1]))

    def velocity(self, t: Array, y: Vector, regime: Regime) -> Vector:
        own = self.own.velocity(t, self.split(y)[0], regime)
        return self._along(y, own, lambda x: self.mean.velocity(t, x, regime))

    def motion(self, t: Array, y: Vector, regime: Regime) -> Vector:
        own = self.own.motion(t, self.split(y)[0], regime)
        return self._along(y, own, lambda x: self.mean.motion(t, x, regime))

    def linear_solver(self, t: Array, y: Vector, regime: Regime) -> LinearSolver:
        (own, tangents), levels, mean = self.split(y), self.levels(y), self.mean
        own_solver = self.own.linear_solver(t, own, regime)
        mean_solver = mean.linear_solver(t, levels, regime)
        _, coupling = jax.linearize(
            lambda x: _carried(lambda x: mean.velocity(t, x, regime), x, tangents), levels
        )

        def for_shift(shift: Array) -> Callable[[Vector], Vector]:
            solve_own, solve_mean = own_solver(shift), mean_solver(shift)

            def solve(b: Vector) -> Vector:
                own_part, sources = self.split(b)
                slope = solve_own(own_part)
                sources += coupling(self.levels(slope))
                return self.join(slope, jax.vmap(solve_mean)(sources))

            return solve

        return for_shift

    def settle(self, t: Array, y: Vector, regime: Regime) -> tuple[Vector, Int[Array, ""]]:
        own, status = self.own.settle(t, self.split(y)[0], regime)
        return self._along(y, own, lambda x: self.mean.settle(t, x, regime)[0]), status

    def moved(self, y: Vector, move: Callable[[Levels], Levels]) -> Vector:
        return self._along(y, self.own.moved(self.split(y)[0], move), move)

    def fired(self, y: Vector, fire: Callable[..., Levels]) -> Vector:
        return self._along(y, self.own.fired(self.split(y)[0], fire), fire)

    def magnitude(self, y: Vector) -> Vector:
        own, tangents = self.split(y)
        return self.join(self.own.magnitude(own), jnp.abs(tangents) + _LEAST_RESPONSE)

    def largest(self, magnitude: Vector) -> ArrayLike:
        own, tangents = self.split(magnitude)
        largest = jnp.broadcast_to(self.own.largest(own), own.shape)
        return self.join(largest, jnp.full_like(tangents, tangents.max()))


def _carried(function: Callable[[Levels], Levels], levels: Levels, tangents: Tangents) -> Tangents:
    return jax.vmap(lambda tangent: jax.jvp(function, (levels,), (tangent,))[1])(tangents)
