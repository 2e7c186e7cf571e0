"""A guide, and the paths that follow it. It approximates h, the chance of still meeting the event.

Firing each reaction in proportion to a_j h(after) / h(now) would give every path the same weight.
A poor guide costs variance and never bias.
"""

import abc
import functools
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.numerics.compiled import jit
from mesokin.rare.estimator.paths import (
    Batch,
    WeightedBlock,
    block_width,
    descendants,
    draw_uniforms,
    launch,
)
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.sampler import FEWEST_PATHS, Sampler
from mesokin.rare.estimator.tally import WeightTally
from mesokin.rare.estimator.weights import Vector, distances_of
from mesokin.rare.splitting.bins import Binned
from mesokin.rare.steered.resample import resample
from mesokin.simulation.engine.lanes import assigned_in

STAGES = 32
# The knots, as fractions of the time span. They crowd towards the end, where h changes fastest.
KNOTS = 1 - np.linspace(1, 0, STAGES + 1) ** 2
STRATA = 96
# Resampling a path, and waiting for the others, costs about as much as four firings in each stage.
_LEAST_WORK = 4 * STAGES
SMALLEST_REPLICA = 4
# A first round that may be the last aims at this many firings, if that leaves it `FEWEST_PATHS`.
_FIRST_FIRINGS = 2e7
# Its paths are planned for this share of the budget, since the pilots give their cost only roughly.
_PLANNED = 0.85


class SteeringGuide(Sampler):
    """A sampler whose paths are also resampled at each knot, by their weight times h.

    Attributes:
        forecast: log h at the start.
        firings: What one path takes.
        evenness: The share of the guide's own copies that is spread evenly over the strata.
        defence: The share of the paths that is resampled without asking the guide.
    """

    forecast: Float[Any, ""]
    firings: Float[Any, ""] = eqx.field(default=0.0, kw_only=True)
    evenness: Float[Any, ""] = eqx.field(default=0.2, kw_only=True)
    defence: Float[Any, ""] = eqx.field(default=0.25, kw_only=True)

    title: ClassVar[str] = "steered sampling"
    resampled: ClassVar[bool] = True
    # It has splitting to fall back on.
    patience: ClassVar[float] = 1 / 30
    # A full replica is then off by half. Resampling no longer makes up for the errors of such a
    # guide, and much of the probability is in replicas too rare to be seen.
    most_variance: ClassVar[float] = 64.0

    @abc.abstractmethod
    def suits(self, problem: RareProblem) -> bool:
        """Whether it has the shape for this event and network."""

    @abc.abstractmethod
    def log_chance(
        self, knot: Int[Array, ""], t: Float[Array, ""], counts: Array, distances: list[Array]
    ) -> Vector:
        """log h at a knot, which stands at time `t`."""

    @abc.abstractmethod
    def strata(self, distances: list[Array]) -> Vector:
        """How far each lane is from its nearest clause, from 0 to below `STRATA`."""

    def run(self, problem: RareProblem, batch: Batch, scored: bool) -> WeightTally:
        return run_steered(self, problem, batch, scored)[0]

    def run_size(self, runs: Any, budget: Any, may_stop_early: Any) -> Any:
        """The paths of the largest replicas that the budget allows and that fill a block."""
        cost = jnp.maximum(self.firings, _LEAST_WORK)
        enough = jnp.where(may_stop_early, jnp.maximum(_FIRST_FIRINGS, FEWEST_PATHS * cost), budget)
        paths = jnp.minimum(_PLANNED * budget, enough) / (runs * cost)
        return jnp.maximum(block_width() // jnp.ceil(block_width() / paths), SMALLEST_REPLICA)

    def on_device(self) -> Self:
        """The guide with arrays of one type for all its numbers, so that it compiles once."""
        return jax.device_put(jax.tree.map(lambda x: np.asarray(x, float), self))


class StageEnds(NamedTuple):
    """The paths at the end of each stage, before they are resampled."""

    counts: Float[Array, "stages species lanes"]
    assigned: Float[Array, "stages assigned lanes"]
    log_weight: Float[Array, "stages lanes"]


@functools.partial(jit, static_argnums=3)
def run_steered(
    guide: SteeringGuide, problem: RareProblem, batch: Batch, scored: bool
) -> tuple[WeightTally, StageEnds]:
    """The tally of a batch, and where its paths went."""
    runner, block = launch(problem, guide.factors, batch, block_width(), scored)
    knots = problem.t_max * KNOTS

    def stage(block: WeightedBlock, k: Array) -> tuple[WeightedBlock, StageEnds]:
        lanes, uniforms = draw_uniforms(block.lanes)
        logs = lanes.memory.weight.log
        distances = distances_of(problem.target, runner.model, lanes)
        log_chance = guide.log_chance(k, knots[k], lanes.counts, distances)
        parents, log_copies, defence = resample(
            jnp.where(logs > -jnp.inf, logs + log_chance, -jnp.inf),
            guide.strata(distances),
            Binned.of(runner, lanes).copies(jnp.exp(guide.forecast) / STAGES),
            batch.size,
            (guide.evenness, guide.defence),
            uniforms,
        )
        block = block._replace(lanes=descendants(lanes, parents, log_copies))
        block = runner.through(block, (knots[k], knots[k + 1]), k, defence)
        lanes = block.lanes
        return block, StageEnds(
            lanes.counts, assigned_in(lanes.segment).array, lanes.memory.weight.log
        )

    block, ends = lax.scan(stage, block, jnp.arange(STAGES))
    tally = runner.tally(block)
    return tally._replace(work=jnp.maximum(tally.firings, _LEAST_WORK * tally.paths)), ends
