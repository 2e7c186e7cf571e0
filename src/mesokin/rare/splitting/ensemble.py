"""A weighted ensemble (Huber and Kim 1996), spread over the states of every species.

It assumes nothing of which states lead to the event, so it has none of a guide's blind spots. Its
paths follow the network's own dynamics, and are copied where they are few and merged where they are
many. As with a guide, a poor choice of what to copy costs variance and never bias.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.numerics.compiled import jit
from mesokin.process.status import Status
from mesokin.rare.estimator import paths
from mesokin.rare.estimator.paths import Batch, PathRunner, WeightedBlock
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.sampler import FEWEST_PATHS, Sampler
from mesokin.rare.estimator.tally import WeightTally
from mesokin.rare.estimator.weights import Matrix, Situation, Vector
from mesokin.rare.splitting.bins import SLOTS, Binned, binning_shares, periods_of
from mesokin.rare.splitting.emphasis import Generation, occupancy
from mesokin.simulation.engine.lanes import Lanes

GENERATIONS = 96
# Only the first few replicas report their occupancy, which takes a fifth of their time.
_REPORTING = 8
# A reaction that is slower fires this often in the whole time span, with the weight to match. Each
# such firing adds noise to the usual paths' weights, so many slow reactions share a limit.
_LEAST_FIRINGS, _MOST_FORCED_FIRINGS = 3.0, 18.0
# Fast species would otherwise ask for a stage for every firing or two of a long path.
_MOST_STAGES = 4096
# Resampling a path costs as much as this many firings, and one more for each binning.
_WORK_PER_STAGE = 16


class Splitting(Sampler):
    """The sampler of a weighted ensemble. Each replica takes a block to itself.

    Attributes:
        log_scale: A rough log-probability of the event.
        emphasis: The paths that each bin gets, for each one that is spread evenly over all bins.
    """

    log_scale: Float[Any, ""]
    emphasis: Float[Any, "binnings slots"]

    title: ClassVar[str] = "splitting"
    resampled: ClassVar[bool] = True
    biased: ClassVar[bool] = False
    patience: ClassVar[float] = 1.0
    paths: ClassVar[int] = FEWEST_PATHS
    # A stage is as long as it can be while resampling drops this share of the paths, but is not
    # made shorter than this many firings.
    dropped: ClassVar[float] = 0.14
    stage_firings: ClassVar[float] = 1.5

    @classmethod
    def even(cls, problem: RareProblem, log_scale: Float[Any, ""]) -> "Splitting":
        """The splitting that prefers no bin."""
        return cls(log_scale, jnp.zeros((len(binning_shares(problem)), SLOTS)))

    def suits(self, problem: RareProblem) -> bool:
        """Whether it has the shape for this event and network."""
        return len(self.emphasis) == len(binning_shares(problem))

    def periods(self, problem: RareProblem) -> int:
        """The parts of the time span that have bins of their own."""
        return periods_of(problem)

    def probability(self, so_far: Float[Array, ""]) -> Float[Array, ""]:
        """That of the event, against which the weight of a bin may be negligible."""
        return jnp.maximum(jnp.exp(self.log_scale), so_far)

    def factors(self, now: Situation) -> Matrix:
        firings = (now.t + now.left) * now.propensities
        slow = jnp.sum((firings > 0) & (firings < _LEAST_FIRINGS), axis=0)
        least = jnp.minimum(_LEAST_FIRINGS, _MOST_FORCED_FIRINGS / slow)
        return jnp.maximum(least / (firings + 1e-200), 1.0)

    def run(self, problem: RareProblem, batch: Batch, scored: bool) -> WeightTally:
        return _run_replica(self, problem, batch, scored)


class _Replica(NamedTuple):
    """The paths at time `t`.

    Attributes:
        origins: The lane of the last generation that each descends from.
        step: The length to try for the next stage.
    """

    block: WeightedBlock
    generation: Generation
    origins: Int[Array, " lanes"]
    t: Float[Array, ""]
    step: Float[Array, ""]
    stages: Int[Array, ""]


@functools.partial(jit, static_argnums=3)
def _run_replica(
    sampler: Splitting, problem: RareProblem, batch: Batch, scored: bool
) -> WeightTally:
    return evolve(sampler, problem, batch, scored, lambda *_: None)[0]


def evolve(
    sampler: Splitting,
    problem: RareProblem,
    batch: Batch,
    scored: bool,
    observe: Callable[[PathRunner, WeightedBlock], Any],
) -> tuple[WeightTally, Generation, Any]:
    """One replica: its tally, all its generations, and what was observed at the end of each."""
    width, binnings = max(paths.block_width(), sampler.paths), len(sampler.emphasis)
    batch = batch._replace(runs=jnp.array(1), size=jnp.array(width))
    runner, block = paths.launch(problem, sampler.factors, batch, width, scored, widened=True)
    zeros, places = jnp.zeros(width), jnp.arange(width)
    blank = Generation(jnp.zeros((binnings, width), jnp.int16), zeros, places, zeros)

    def next_generation(replica: _Replica, until: Array) -> tuple[_Replica, tuple]:
        replica = lax.while_loop(
            lambda x: (x.t < until) & (x.block.status == Status.OK),
            functools.partial(_stage, sampler, runner, until),
            replica._replace(generation=blank),
        )
        return replica, (replica.generation, observe(runner, replica.block))

    times = problem.t_max * np.linspace(0, 1, GENERATIONS + 1)
    # Stages start short, since they lengthen at no risk.
    replica = _Replica(block, blank, places, times[0], times[1] / 8, jnp.zeros((), int))
    replica, (history, observed) = lax.scan(next_generation, replica, times[1:])
    nothing = jnp.zeros((3, binnings, SLOTS))
    occupied = lax.cond(batch.number < _REPORTING, occupancy, lambda _: nothing, history)
    tally = runner.tally(replica.block)
    tally = tally._replace(
        work=tally.firings + (_WORK_PER_STAGE + binnings) * width * replica.stages,
        occupancy=jnp.stack([nothing, nothing]).at[batch.number % 2].set(occupied),
    )
    return tally, history, observed


def _stage(sampler: Splitting, runner: PathRunner, until: Array, replica: _Replica) -> _Replica:
    """Run the paths for one of the stages that are left `until` a generation, and resample them."""
    before, generation, origins, t, step, stages = replica
    left = jnp.round((until - t) / step)
    end = jnp.where(left > 1, t + (until - t) / left, until)
    block = runner.through(before, (t, end), stages)

    hits, t_max = jnp.exp(block.hits.logs), runner.problem.t_max
    probability, periods = sampler.probability(hits.sum()), sampler.periods(runner.problem)
    binned = Binned.of(runner, block.lanes, periods)
    copies = binned.copies(probability * (end - t) / t_max, periods * sampler.emphasis)
    lanes, parents = _resampled(block.lanes, copies)

    dropped = jnp.mean(jnp.maximum(1 - copies, 0.0))
    firings = jnp.mean(lanes.firings - before.lanes.firings)
    growth = jnp.clip(
        jnp.maximum(sampler.dropped / dropped, sampler.stage_firings / firings), 0.5, 2.0
    )
    hits_since = generation.hits.at[origins].add(hits - jnp.exp(before.hits.logs))
    return _Replica(
        block._replace(lanes=lanes),
        Generation(binned.slots, binned.weights, origins, hits_since),
        jnp.where(left > 1, origins[parents], parents),
        end,
        jnp.maximum((end - t) * growth, t_max / _MOST_STAGES),
        stages + 1,
    )


def _resampled(lanes: Lanes, copies: Vector) -> tuple[Lanes, Int[Array, " lanes"]]:
    """The lanes after systematic resampling, and their parents.

    Lanes that share their bins give their copies equal weights. Drawing in the order of those
    weights keeps each bin's total nearly fixed, where it would otherwise drift from stage to stage.
    """
    width, logs = len(copies), lanes.memory.weight.log
    log_copies = jnp.log(jnp.where(copies > 0, copies, 1.0))
    # XLA sorts one array of integers several times faster than it finds the order of floats.
    rank = jnp.where(copies > 0, (logs - log_copies) * 2**20, -(2.0**40)).astype(int)
    order = jnp.sort(rank * width + jnp.arange(width)) % width
    lanes, uniforms = paths.draw_uniforms(lanes)
    ends = jnp.floor(jnp.cumsum(copies[order]) + uniforms[0]).astype(int)
    parents = order[jnp.cumsum(jnp.zeros(width, int).at[ends[:-1]].add(1, mode="drop"))]
    return paths.descendants(lanes, parents, log_copies[parents]), parents
