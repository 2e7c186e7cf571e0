"""Splitting: a weighted ensemble (Huber and Kim 1996) spread over the states of every species.

It assumes nothing of which states lead to the event, so it has none of a guide's blind spots. Its
paths follow the network's own dynamics, and are copied where they are few and merged where they are
many. As with a guide, a poor choice of what to copy costs variance and never bias.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.numerics.compiled import jit
from mesokin.process.status import Status
from mesokin.rare import bins
from mesokin.rare.focus import Snapshot, occupancy
from mesokin.rare.paths import (
    Batch,
    Experiment,
    Flight,
    block_width,
    descendants,
    draw_uniforms,
    fly,
    launch,
    levels_of,
    tally_of,
)
from mesokin.rare.tally import Tally
from mesokin.rare.weights import Matrix, Sampler, Situation, Vector
from mesokin.simulation.engine.block import BlockPlan
from mesokin.simulation.engine.lanes import Lanes
from mesokin.simulation.engine.model import JumpModel

_FEWEST_PATHS = 1024
_SNAPSHOTS = 96
# Only the first few replicas report their occupancy, which takes a fifth of their time.
_REPORTING = 8
# A reaction that is slower fires this often in the whole time span, with the weight to match. Each
# such firing adds noise to the usual paths' weights, so many slow reactions share a limit.
_LEAST_FIRINGS, _MOST_FORCED_FIRINGS = 3.0, 18.0
# A stage is as long as it can be while resampling drops this share of the paths, but is not made
# shorter than this many firings.
_DROPPED, _STAGE_FIRINGS = 0.14, 1.5
# Fast species would otherwise ask for a stage for every firing or two of a long path.
_MOST_STAGES = 4096
# A bin gets few paths if it would bring under this share of the probability, even if all its weight
# met the event in every stage.
_NEGLIGIBLE = 0.03
# Resampling a path costs as much as this many firings, and one more for each binning.
_WORK_PER_STAGE = 16


class Splitting(Sampler):
    """The sampler of a weighted ensemble.

    Attributes:
        log_scale: A rough log-probability of the event.
        emphasis: The paths that each bin gets, for each one that is spread evenly over all bins.
    """

    log_scale: Float[Any, ""]
    emphasis: Float[Any, "binnings slots"]

    title: ClassVar[str] = "splitting"
    resampled: ClassVar[bool] = True

    @classmethod
    def even(cls, experiment: Experiment, log_scale: Float[Any, ""]) -> "Splitting":
        """The splitting that prefers no bin."""
        return cls(log_scale, jnp.zeros((len(shares_of(experiment)), bins.SLOTS)))

    def factors(self, now: Situation) -> Matrix:
        firings = (now.t + now.left) * now.propensities
        slow = jnp.sum((firings > 0) & (firings < _LEAST_FIRINGS), axis=0)
        least = jnp.minimum(_LEAST_FIRINGS, _MOST_FORCED_FIRINGS / slow)
        return jnp.maximum(least / (firings + 1e-200), 1.0)


class _Ensemble(NamedTuple):
    """The paths at time `t`.

    Attributes:
        origins: The lane of the last snapshot that each descends from.
        step: The length to try for the next stage.
    """

    flight: Flight
    snapshot: Snapshot
    origins: Int[Array, " lanes"]
    t: Float[Array, ""]
    step: Float[Array, ""]
    stages: Int[Array, ""]


def shares_of(experiment: Experiment) -> Float[np.ndarray, " binnings"]:
    """How much each binning counts in the even spread."""
    waypoints = 0 if experiment.waypoints is None else len(experiment.waypoints.clauses)
    return bins.shares(len(experiment.target.clauses), experiment.moves.known.sum() + waypoints)


@functools.partial(jit, static_argnums=2)
def run_replica(experiment: Experiment, batch: Batch, scored: bool) -> Tally:
    """The tally of one ensemble, which takes a block to itself."""
    width, binnings = max(block_width(), _FEWEST_PATHS), len(shares_of(experiment))
    batch = batch._replace(runs=jnp.array(1), size=jnp.array(width))
    plan, model, flight = launch(experiment, batch, width, scored)
    zeros, places, t_max = jnp.zeros(width), jnp.arange(width), experiment.problem.ts[-1]
    blank = Snapshot(jnp.zeros((binnings, width), jnp.int16), zeros, places, zeros)

    def next_snapshot(ensemble: _Ensemble, until: Array) -> tuple[_Ensemble, Snapshot]:
        ensemble = lax.while_loop(
            lambda x: (x.t < until) & (x.flight.bank.status == Status.OK),
            functools.partial(_stage, plan, experiment, model, batch.allowance, until),
            ensemble._replace(snapshot=blank),
        )
        return ensemble, ensemble.snapshot

    times = t_max * np.linspace(0, 1, _SNAPSHOTS + 1)
    ensemble = _Ensemble(flight, blank, places, times[0], times[1] / 8, jnp.zeros((), int))
    ensemble, history = lax.scan(next_snapshot, ensemble, times[1:])
    nothing = jnp.zeros((3, binnings, bins.SLOTS))
    occupied = lax.cond(batch.number < _REPORTING, occupancy, lambda _: nothing, history)
    tally = tally_of(ensemble.flight, batch)
    return tally._replace(
        work=tally.firings + (_WORK_PER_STAGE + binnings) * width * ensemble.stages,
        occupancy=jnp.stack([nothing, nothing]).at[batch.number % 2].set(occupied),
    )


def _stage(
    plan: BlockPlan,
    experiment: Experiment,
    model: JumpModel,
    allowance: Array,
    until: Array,
    ensemble: _Ensemble,
) -> _Ensemble:
    """Run the paths for one of the stages that are left `until` a snapshot, and resample them."""
    before, snapshot, origins, t, step, stages = ensemble
    sampler, t_max = experiment.sampler, experiment.problem.ts[-1]
    assert isinstance(sampler, Splitting)
    left = jnp.round((until - t) / step)
    end = jnp.where(left > 1, t + (until - t) / left, until)
    lanes, bank = fly(plan, experiment, model, before, (t, end), stages, allowance)

    logs, hits = lanes.memory.weight.log, jnp.exp(bank.logs)
    weights = jnp.where(logs > -jnp.inf, jnp.exp(jnp.maximum(logs, -600.0)), 0.0)
    slots = _slots(experiment, model, lanes)
    probability = jnp.maximum(jnp.exp(sampler.log_scale), hits.sum())
    negligible = _NEGLIGIBLE * probability * (end - t) / t_max
    copies = bins.copies(slots, weights, shares_of(experiment), sampler.emphasis, negligible)
    lanes, parents = _resampled(lanes, copies)

    dropped = jnp.mean(jnp.maximum(1 - copies, 0.0))
    firings = jnp.mean(lanes.firings - before.lanes.firings)
    growth = jnp.clip(jnp.maximum(_DROPPED / dropped, _STAGE_FIRINGS / firings), 0.5, 2.0)
    banked = snapshot.banked.at[origins].add(hits - jnp.exp(before.bank.logs))
    return _Ensemble(
        Flight(lanes, bank),
        Snapshot(slots, weights, origins, banked),
        jnp.where(left > 1, origins[parents], parents),
        end,
        jnp.maximum((end - t) * growth, t_max / _MOST_STAGES),
        stages + 1,
    )


def _slots(experiment: Experiment, model: JumpModel, lanes: Lanes) -> Int[Array, "binnings lanes"]:
    assert lanes.segment is not None
    levels, waypoints = (
        [] if target is None else [level[0] for level in levels_of(target, model, lanes)]
        for target in (experiment.target, experiment.waypoints)
    )
    coordinates = [*lanes.counts[experiment.moves.known], *waypoints]
    return bins.slots(levels, coordinates, lanes.segment.regime)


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
    lanes, uniforms = draw_uniforms(lanes)
    ends = jnp.floor(jnp.cumsum(copies[order]) + uniforms[0]).astype(int)
    parents = order[jnp.cumsum(jnp.zeros(width, int).at[ends[:-1]].add(1, mode="drop"))]
    return descendants(lanes, parents, log_copies[parents]), parents
