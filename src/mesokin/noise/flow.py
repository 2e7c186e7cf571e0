"""The mean and covariance equations of the linear noise approximation, as one flow."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.flow import Flow, RateFlow, Vector
from mesokin.deterministic.jacobian import LinearSolver
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import Regime, State
from mesokin.noise.draws import amplified, curved_draws, drawn_noise
from mesokin.noise.reduction import Reduction
from mesokin.noise.sources.weights import Weights
from mesokin.numerics.linalg import congruence
from mesokin.numerics.lyapunov import lyapunov_solver
from mesokin.numerics.product import product
from mesokin.process.events import count_draws

Covariance = Float[Array, "slow slow"]


class NoiseFlow(Flow):
    """The levels x and Σ, the slow species' covariance times the volume: Σ' = J Σ + Σ Jᵀ + D."""

    kinetics: Kinetics
    reduction: Reduction = eqx.field(static=True)
    weights: Weights | None = None

    @property
    def mean(self) -> RateFlow:
        return RateFlow(self.kinetics, self.reduction.fast if self.reduction.fast_names else None)

    def join(self, levels: Levels, covariance: Covariance) -> Vector:
        return jnp.concatenate([levels, covariance.ravel()])

    def split(self, y: Vector) -> tuple[Levels, Covariance]:
        levels, size = self.levels(y), len(self.reduction.slow_names)
        return levels, y[len(levels) :].reshape(size, size)

    @property
    def mass(self) -> np.ndarray:
        return np.append(self.mean.mass, np.ones(len(self.reduction.slow_names) ** 2))

    @property
    def implicit_cost(self) -> float:
        return 8.0

    def _spreading(
        self, t: Array, levels: Levels, covariance: Covariance, regime: Regime
    ) -> tuple[Covariance, Covariance]:
        """Σ' and J."""
        local = self.reduction.linearise(self.kinetics, State(t, levels, regime), self.weights)
        drift = product(local.jacobian, covariance) + product(covariance, local.jacobian.T)
        return drift + local.diffusion, local.jacobian

    def velocity(self, t: Array, y: Vector, regime: Regime) -> Vector:
        levels, covariance = self.split(y)
        spreading, _ = self._spreading(t, levels, covariance, regime)
        return self.join(self.mean.velocity(t, levels, regime), spreading)

    def motion(self, t: Array, y: Vector, regime: Regime) -> Vector:
        levels, covariance = self.split(y)
        spreading, _ = self._spreading(t, levels, covariance, regime)
        return self.join(self.mean.motion(t, levels, regime), spreading)

    def linear_solver(self, t: Array, y: Vector, regime: Regime) -> LinearSolver:
        # The mean ignores Σ, and Σ's own block is a Lyapunov operator. Solving block by block
        # costs O(n³), where the plain Jacobian of this flow would cost O(n⁶).
        levels, covariance = self.split(y)
        mean_solver = self.mean.linear_solver(t, levels, regime)
        _, coupling, jacobian = jax.linearize(
            lambda x: self._spreading(t, x, covariance, regime), levels, has_aux=True
        )
        # With conserved totals as coordinates, their rows are zero exactly and not by rounding.
        slow = self.reduction.slow
        pick, link = slow.coordinates.pick[:, slow.members], slow.coordinates.link[slow.members]
        moving = pick.T @ pick
        totals = np.eye(len(moving)) - moving
        forward, back = np.eye(len(moving)) - totals @ link @ pick, link @ pick + totals
        if conserves := len(slow.laws):
            jacobian = product(product(moving, jacobian), back)
        varies = 1 - np.outer(np.diag(totals), np.diag(totals))

        def for_shift(shift: Array) -> Callable[[Vector], Vector]:
            solve_mean = mean_solver(shift)
            solve_spread = lyapunov_solver(jacobian - shift / 2 * np.eye(len(moving)))

            def solve(b: Vector) -> Vector:
                mean_part, source = self.split(b)
                slope = solve_mean(mean_part)
                source += coupling(slope)
                if not conserves:
                    return self.join(slope, solve_spread(source))
                spread = solve_spread(congruence(forward, source) * varies)
                return self.join(slope, congruence(back, spread))

            return solve

        return for_shift

    def settle(self, t: Array, y: Vector, regime: Regime) -> tuple[Vector, Int[Array, ""]]:
        levels, covariance = self.split(y)
        levels, status = self.mean.settle(t, levels, regime)
        return self.join(levels, covariance), status

    def moved(self, y: Vector, move: Callable[[Levels], Levels]) -> Vector:
        levels, covariance = self.split(y)
        slow = self.reduction.slow.members
        stretch = jax.jacfwd(move)(levels)[np.ix_(slow, slow)]
        return self.join(move(levels), congruence(stretch, covariance))

    def fired(self, y: Vector, fire: Callable[..., Levels]) -> Vector:
        structure, slow = self.kinetics.structure, self.reduction.slow.members
        if not count_draws(structure):
            return self.moved(y, fire)

        def noise(levels: Levels, weights: Weights | None = None) -> Array:
            drawn = drawn_noise(structure, functools.partial(fire, levels), weights)
            return drawn[np.ix_(slow, slow)]

        (levels, spread), volume = self.split(y), self.kinetics.volume
        added = noise(levels, self.weights)
        if curved_draws(structure):
            embed = np.eye(len(levels))[:, slow]
            added += amplified(noise, levels, congruence(embed, spread) / volume)
        return self.moved(y, fire) + self.join(jnp.zeros_like(levels), volume * added)

    def magnitude(self, y: Vector) -> Vector:
        levels, covariance = self.split(y)
        deviations = jnp.sqrt(jnp.abs(jnp.diag(covariance)))
        return self.join(jnp.abs(levels), jnp.outer(deviations, deviations))

    def largest(self, magnitude: Vector) -> ArrayLike:
        levels, covariance = self.split(magnitude)
        return self.join(
            jnp.full_like(levels, levels.max()), jnp.full_like(covariance, magnitude.max())
        )
