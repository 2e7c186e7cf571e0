"""Cells with gamma cycles along time, by their moments in each stage of the cycle.

Each stage has its own linearisation, so the moments are exact for a first-order network. They are
taken about the mean of all cells, and weighted by the stage's share, which starts at zero.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.jacobian import LinearSolver
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import Regime, State
from mesokin.noise.cycle.life import divided
from mesokin.noise.draws import Covariance, drawn_noise
from mesokin.noise.reduction import Reduction
from mesokin.noise.sources.weights import Weights
from mesokin.numerics.gaussian import with_slope
from mesokin.numerics.linalg import congruence, inverse
from mesokin.process.events import count_draws
from mesokin.process.status import Status

# A stage with a smaller share than this is linearised at the mean of all cells.
_FEW = 1e-5


class Stage(NamedTuple):
    """The share of the cells in a stage, and that share times the first two moments."""

    share: Float[Array, "*stages"]
    first: Float[Array, "*stages species"]
    second: Float[Array, "*stages species species"]


class _Local(NamedTuple):
    """A function near a stage's cells, as `offset` + `slope` (x − mean), and their summed noise."""

    offset: Levels
    slope: Float[Array, "species species"]
    noise: Covariance

    def total(self, stage: Stage) -> Levels:
        return stage.share * self.offset + self.slope @ stage.first

    def image(self, stage: Stage, centre: Levels) -> Stage:
        """The moments of the function's values, about a `centre`."""
        shift, moved = self.offset - centre, self.slope @ stage.first
        cross = jnp.outer(shift, moved + stage.share * shift / 2)
        second = congruence(self.slope, stage.second) + cross + cross.T + self.noise
        return Stage(stage.share, stage.share * shift + moved, second)


def _near(function: Callable, noise: Callable, mean: Levels, stage: Stage) -> _Local:
    at = mean + stage.first * stage.share / (stage.share**2 + _FEW**2)
    at = jnp.where(at < 0, 0.0, at)
    value, slope = with_slope(function, at)
    own, rest = jax.jvp(noise, (at,), (stage.first - stage.share * (at - mean),))
    return _Local(value - slope @ (at - mean), slope, stage.share * own + rest)


class StagedFlow(Flow):
    """The mean levels, and then each `Stage`.

    Attributes:
        kinetics: Without the division, which the reduction's structure has.
        rate: At which cells leave a stage.
        daughters: How many are followed at each division.
    """

    kinetics: Kinetics
    rate: Float[Array, ""]
    reduction: Reduction = eqx.field(static=True)
    stages: int = eqx.field(static=True)
    daughters: int = eqx.field(static=True)
    weights: Weights | None

    def join(self, levels: Levels, stages: Stage) -> Vector:
        return jnp.concatenate([levels, *(x.ravel() for x in stages)])

    def split(self, y: Vector) -> tuple[Levels, Stage]:
        size, count = len(self.kinetics.initial), self.stages
        levels, share, first, second = jnp.split(y, np.cumsum([size, count, count * size]))
        return levels, Stage(share, first.reshape(count, size), second.reshape(count, size, size))

    def starting(self, levels: Levels, covariance: Covariance) -> Vector:
        """With all cells just born."""
        born = Stage(jnp.ones(()), jnp.zeros_like(levels), covariance)
        first = 1.0 * (np.arange(self.stages) == 0)
        return self.join(levels, Stage(*(jnp.tensordot(first, x, 0) for x in born)))

    @property
    def mass(self) -> np.ndarray:
        size = len(self.kinetics.initial)
        return np.ones(size + self.stages * (1 + size + size**2))

    @property
    def implicit_cost(self) -> float:
        return max(8.0, len(self.mass) / 2)

    def velocity(self, t: Array, y: Vector, regime: Regime) -> Vector:
        (mean, stages), kinetics = self.split(y), self.kinetics

        def drift(x: Levels) -> Levels:
            return kinetics.drift(State(t, x, regime))

        def diffusion(x: Levels) -> Covariance:
            local = self.reduction.linearise(kinetics, State(t, x, regime), self.weights)
            return local.diffusion / kinetics.volume

        local = jax.vmap(functools.partial(_near, drift, diffusion, mean))(stages)
        change = jax.vmap(_Local.total)(local, stages)
        last = Stage(*(x[-1] for x in stages))
        born = Stage(*(self.daughters * x for x in self._born(State(t, mean, regime), last)))
        speed = change.sum(axis=0) + self.rate * (born.first - last.first)
        half = (local.offset - speed)[:, :, None] * stages.first[
            :, None
        ] + local.slope @ stages.second
        within = Stage(
            jnp.zeros(self.stages),
            change - jnp.outer(stages.share, speed),
            half + half.mT + local.noise,
        )
        # As a population grows, the share of every stage is diluted.
        loss = self.rate * (1 + born.share - last.share)

        def balance(own: Array, new: Array, x: Array) -> Array:
            return own + self.rate * jnp.concatenate([new[None], x[:-1]]) - loss * x

        return self.join(speed, Stage(*map(balance, within, born, stages)))

    def _born(self, mean: State, last: Stage) -> Stage:
        structure = self.reduction.structure

        def daughter(x: Levels, *drawer: Callable) -> Levels:
            return divided(structure, self.kinetics, mean.holding(x), *drawer)

        def noise(x: Levels) -> Covariance:
            return drawn_noise(structure, functools.partial(daughter, x))

        return _near(daughter, noise, mean.amounts, last).image(last, mean.amounts)

    def motion(self, t: Array, y: Vector, regime: Regime) -> Vector:
        return self.velocity(t, y, regime)

    def linear_solver(self, t: Array, y: Vector, regime: Regime) -> LinearSolver:
        jacobian = jax.jacfwd(self.velocity, 1)(t, y, regime)
        return lambda shift: inverse(shift * np.eye(len(y)) - jacobian).__matmul__

    def settle(self, t: Array, y: Vector, regime: Regime) -> tuple[Vector, Int[Array, ""]]:
        return y, jnp.array(Status.OK, jnp.int32)

    def moved(self, y: Vector, move: Callable[[Levels], Levels]) -> Vector:
        return self._mapped(y, move, lambda x: jnp.zeros((len(x),) * 2))

    def fired(self, y: Vector, fire: Callable[..., Levels]) -> Vector:
        if not count_draws(structure := self.kinetics.structure):
            return self.moved(y, fire)

        def noise(x: Levels) -> Covariance:
            return drawn_noise(structure, functools.partial(fire, x), self.weights)

        return self._mapped(y, fire, noise)

    def _mapped(self, y: Vector, move: Callable, noise: Callable) -> Vector:
        mean, stages = self.split(y)
        local = jax.vmap(functools.partial(_near, move, noise, mean))(stages)
        mean = jax.vmap(_Local.total)(local, stages).sum(axis=0)
        return self.join(mean, jax.vmap(_Local.image, (0, 0, None))(local, stages, mean))

    def magnitude(self, y: Vector) -> Vector:
        """Each stage is measured against the moments of all cells, to which it adds."""
        mean, stages = self.split(y)
        # A species that is the same in all cells still has the rounding error of its mean.
        sd = jnp.sqrt(jnp.abs(jnp.diag(stages.second.sum(axis=0)))) + 1e-4 * jnp.abs(mean)
        whole = Stage(jnp.ones(()), sd, jnp.outer(sd, sd))
        each = np.full(self.stages, 1 / self.stages)
        return self.join(jnp.abs(mean), Stage(*(jnp.tensordot(each, x, 0) for x in whole)))

    def largest(self, magnitude: Vector) -> ArrayLike:
        mean, stages = self.split(magnitude)
        most = jnp.maximum(mean.max(), 1 / self.kinetics.volume)
        whole = (jnp.full_like(x, most**power) for power, x in enumerate(stages))
        return self.join(jnp.full_like(mean, most), Stage(*whole))
