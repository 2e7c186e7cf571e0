"""A block of weighted paths, run on the jump step through stages of time up to the event."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float, Int

from mesokin.numerics import streams
from mesokin.process.events import count_draws
from mesokin.process.status import Status, first_failure
from mesokin.rare.estimator.founders import Founders
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.tally import WeightTally, blend, grouped_logsumexp
from mesokin.rare.estimator.weights import (
    Matrix,
    Situation,
    Vector,
    Weight,
    Weighting,
    distances_of,
    reweighted,
)
from mesokin.simulation.engine import score as scores
from mesokin.simulation.engine.block import begin, cross_discontinuities, if_needed
from mesokin.simulation.engine.lanes import Lanes, Widening, select
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.ensemble.problem import prepare
from mesokin.simulation.exact.ssa import Exact

# An opening burst is fast, but it is over once it has used up its molecules. So a path's pace is
# judged only after this many firings, and a few more for each molecule up to a limit.
_BURST_FIRINGS, _BURST_PER_MOLECULE, _BURST_MOLECULES = 20_000, 10, 1e5
# A path is then given up if at its pace it would need this many times its allowance.
_HOPELESS = 100


def block_width() -> int:
    """The lanes of a block. Asking for the backend starts it, which an import must not do."""
    return 256 if jax.default_backend() == "cpu" else 4096


class Batch(NamedTuple):
    """`runs` independent runs of `size` paths each, in one block.

    Attributes:
        number: It alone picks the random streams.
        allowance: The firings that one path may take.
    """

    number: Int[Any, ""]
    runs: Int[Any, ""]
    size: Int[Any, ""]
    allowance: Float[Any, ""]


class Hits(NamedTuple):
    """The weight that has reached the event through each lane, and means over it."""

    logs: Vector
    gradient: Float[Array, " numbers"]
    triggered: Float[Array, " events"]
    paths: Int[Array, ""]


class WeightedBlock(NamedTuple):
    """A block of paths between two stages."""

    lanes: Lanes
    hits: Hits
    status: Int[Array, ""]


class Defence(NamedTuple):
    """The lanes that ignore the bias for a stage, and the share of each lane's siblings that do.

    A path then comes from a mixture of the biased and the true process, and is weighed against
    that (the balance heuristic). However wrong the bias, no weight grows by more than 1 / `share`.
    """

    unbiased: Bool[Array, " lanes"]
    share: Vector

    def mixed(self, before: Vector, after: Vector) -> Vector:
        """The log-weights, from those before the stage and those that the bias alone would give."""
        logs = -jnp.logaddexp(jnp.log1p(-self.share) - after, jnp.log(self.share) - before)
        return jnp.where(before > -jnp.inf, logs, before)


class PathRunner(NamedTuple):
    """All that stays the same while a block runs.

    Attributes:
        model: That of all lanes or, if they differ, of each founder.
    """

    problem: RareProblem
    factors: Callable[[Situation], Matrix]
    batch: Batch
    plan: BlockPlan
    model: JumpModel
    founders: Founders | None

    def model_of(self, lanes: Lanes) -> JumpModel:
        """That of the paths which are now in the lanes."""
        if (founder := lanes.memory.weight.founder) is None:
            return self.model
        numbers = jax.tree.map(lambda x: x[..., founder], self.model.numbers)
        return dataclasses.replace(self.model, numbers=numbers)

    def score_of(self, lanes: Lanes) -> Float[Array, "numbers lanes"]:
        """That of each path so far, if they carry one."""
        assert lanes.score is not None
        score = jax.vmap(scores.flat, -1, -1)(lanes.score.gradient)
        if self.founders is None:
            return score
        return self.founders.by_network(score, lanes.memory.weight.founder)

    def through(
        self,
        block: WeightedBlock,
        span: tuple[Array, Array],
        stage: Int[Array, ""],
        defence: Defence | None = None,
    ) -> WeightedBlock:
        """The block after one stage, with the paths that have met the event moved to its hits."""
        unbiased = None if defence is None else defence.unbiased
        bias = Weighting(self.factors, self.problem, stage, span[1] - span[0], unbiased)
        lanes, status = self._advance(block.lanes, block.status, span, bias)
        if defence is not None:
            logs = defence.mixed(block.lanes.memory.weight.log, lanes.memory.weight.log)
            lanes = reweighted(lanes, log=logs)
        return WeightedBlock(*self._collect(lanes, block.hits), status)

    def tally(self, block: WeightedBlock) -> WeightTally:
        """That of a finished block. Its work is its firings."""
        batch, hits = self.batch, block.hits
        estimates = grouped_logsumexp(hits.logs, jnp.arange(len(hits.logs)) // batch.size)
        firings = block.lanes.firings.sum().astype(float)
        return WeightTally(
            runs=batch.runs.astype(float),
            paths=(batch.runs * batch.size).astype(float),
            log_sum=logsumexp(estimates),
            log_squares=logsumexp(2 * estimates),
            log_largest=estimates.max(),
            hits=hits.paths.astype(float),
            firings=firings,
            work=firings,
            gradient=hits.gradient,
            triggered=hits.triggered,
            occupancy=jnp.zeros(0),
            status=block.status,
        )

    @property
    def _is_quiet(self) -> bool:
        """Whether nothing but a firing ever changes a lane."""
        structure = self.model.structure
        return not (self.problem.own_events or structure.clocks or structure.ruled)

    def _has_met(self, lanes: Lanes) -> Bool[Array, " lanes"]:
        if self.model.structure.ruled:
            # The counts hold these variables only as they were when the segment began.
            assert lanes.segment is not None
            triggers = lanes.segment.regime.memory
            return triggers.held[-1] | triggers.pending[-1]
        distances = distances_of(self.problem.target, self.model_of(lanes), lanes)
        return functools.reduce(jnp.minimum, distances)[0] == 0

    def _scored_until_stop(self, lanes: Lanes, which: Array) -> Lanes:
        if lanes.score is None:
            return lanes
        none = jnp.full_like(lanes.reaction, self.plan.layout.none)
        score = scores.accrue(self.model_of(lanes), lanes, lanes.stop, none)
        return lanes._replace(score=select(which, score, lanes.score))

    def _advance(
        self, lanes: Lanes, status: Array, span: tuple[Array, Array], bias: Weighting
    ) -> tuple[Lanes, Int[Array, ""]]:
        """Take the living lanes through the span. Those that meet the event halt there."""
        start, end = span
        alive, model = lanes.memory.weight.log > -jnp.inf, self.model_of(lanes)
        # Each test of whether to go on costs a GPU a trip to the host.
        steps_between_tests = 4 if jax.default_backend() == "cpu" else 32

        def due(lanes: Lanes) -> Bool[Array, " lanes"]:
            assert lanes.segment is not None
            stale = lanes.segment.halted | (lanes.stop >= lanes.segment.until)
            return alive & (lanes.t >= lanes.stop) & stale & ~self._has_met(lanes)

        def serve(lanes: Lanes) -> tuple[Lanes, Array]:
            which = due(lanes)
            lanes = self._scored_until_stop(lanes, which)
            lanes, status = cross_discontinuities(
                self.plan, self.problem.t_max, model, which, lanes
            )
            assert lanes.segment is not None
            going = which & ~lanes.segment.halted
            stop = jnp.where(going, jnp.minimum(end, lanes.segment.until), lanes.stop)
            return lanes._replace(stop=stop), status

        def steps(state: tuple[Lanes, Array]) -> tuple[Lanes, Array]:
            lanes = Exact(sparse=False).run(model, state[0], end, steps_between_tests, bias)
            served = jnp.int32(Status.OK)
            if not self._is_quiet:
                lanes = _noting_triggers(lanes)
                lanes, served = if_needed(due(lanes).any(), serve, lanes)
            if lanes.fault is not None:
                served = first_failure(lanes.fault.max(), served)
            return lanes, first_failure(
                (lanes.memory.weight.negative.any(), Status.NEGATIVE_BIAS),
                served,
                (self._is_hopeless(lanes), Status.LONG_PATHS),
            )

        def going(state: tuple[Lanes, Array]) -> Array:
            lanes, status = state
            waiting = False if self._is_quiet else due(lanes)
            return jnp.any((lanes.t < lanes.stop) | waiting) & (status == Status.OK)

        segment = lanes.segment
        assert segment is not None
        if self._is_quiet:
            segment = segment._replace(
                halted=jnp.zeros_like(alive), until=jnp.full(len(alive), jnp.inf)
            )
        # The factors change here, so the pending reaction is dropped: waiting times have no memory.
        lanes = lanes._replace(
            t=jnp.full(len(alive), start),
            reaction=jnp.full_like(lanes.reaction, self.plan.layout.none),
            stop=jnp.where(alive, jnp.minimum(end, segment.until), start),
            segment=segment,
        )
        lanes, status = lax.while_loop(going, steps, (lanes, status))
        lanes = _with_weight_of_draws(lanes)
        invalid = jnp.isnan(lanes.t) | jnp.isnan(lanes.memory.weight.log)
        status = first_failure(status, (invalid.any(), Status.BAD_PROPENSITY))
        return self._scored_until_stop(lanes, alive), status

    def _is_hopeless(self, lanes: Lanes) -> Bool[Array, ""]:
        """Whether a path has used up its allowance, or clearly will."""
        molecules = jnp.minimum(sum(lanes.counts), _BURST_MOLECULES)
        lasting = lanes.firings > _BURST_FIRINGS + _BURST_PER_MOLECULE * molecules
        slow = lanes.firings * self.problem.t_max > _HOPELESS * self.batch.allowance * lanes.t
        return jnp.any((lasting & slow) | (lanes.firings > self.batch.allowance))

    def _collect(self, lanes: Lanes, hits: Hits) -> tuple[Lanes, Hits]:
        """Move the weight of the lanes that have met the event to the hits, and drop dead ends."""
        weight = lanes.memory.weight
        hit = self._has_met(lanes) & (weight.log > -jnp.inf)
        logs = jnp.where(hit, weight.log, -jnp.inf)

        def mean(so_far: Array, values: Float[Array, "values lanes"]) -> Array:
            new = jnp.sum(jnp.where(hit, values * jnp.exp(logs - logsumexp(logs)), 0.0), axis=1)
            return blend(logsumexp(hits.logs), so_far, logsumexp(logs), new)

        gradient = hits.gradient
        if lanes.score is not None:
            gradient = mean(gradient, self.score_of(lanes))
        triggered = mean(hits.triggered, weight.triggered)
        hits = Hits(jnp.logaddexp(hits.logs, logs), gradient, triggered, hits.paths + hit.sum())
        ended = hit | ((lanes.t == jnp.inf) & self._is_quiet)
        return reweighted(lanes, log=jnp.where(ended, -jnp.inf, weight.log)), hits


def launch(
    problem: RareProblem,
    factors: Callable[[Situation], Matrix],
    batch: Batch,
    width: int,
    scored: bool,
    widened: bool = False,
) -> tuple[PathRunner, WeightedBlock]:
    """A block of this many lanes at t = 0. The weights of each run add up to 1, on average.

    Args:
        widened: Whether any draws often come from their tails.
    """
    structure = problem.layout.structure
    widened &= bool(structure.sizes or structure.varied or count_draws(structure))
    layout = dataclasses.replace(problem.layout, widened=True) if widened else problem.layout
    plan = BlockPlan(layout, Exact(sparse=False), width, 1, (), scored=scored)
    runs = prepare(plan, problem.paths, batch.number * width, jnp.array(width))
    chunk, founders = runs.chunk, None
    logs = jnp.where(jnp.arange(width) < batch.runs * batch.size, -jnp.log(batch.size), -jnp.inf)
    weight = Weight(logs, jnp.zeros(width, bool), jnp.zeros((problem.own_events, width), bool))
    lanes = begin(plan, chunk).lanes
    if problem.paths.models_differ:
        founders = Founders.of(plan, problem.paths, runs)
        weight = weight._replace(log=logs + runs.log_density, founder=jnp.arange(width))
    if widened and lanes.segment is not None:
        widening = Widening(jnp.full(width, problem.t_max), jnp.zeros(width))
        lanes = lanes._replace(segment=lanes.segment._replace(widening=widening))
    lanes = lanes._replace(memory=lanes.memory._replace(weight=weight))
    numbers = chunk.model if founders is None else problem.paths.net
    gradient = jnp.zeros(len(ravel_pytree(numbers)[0]) if scored else 0)
    hits = Hits(jnp.full(width, -jnp.inf), gradient, jnp.zeros(problem.own_events), jnp.int64(0))
    runner = PathRunner(problem, factors, batch, plan, chunk.model, founders)
    return runner, WeightedBlock(lanes, hits, chunk.status)


def _with_weight_of_draws(lanes: Lanes) -> Lanes:
    """With the weight of the widened draws moved to that of the path."""
    if lanes.segment is None or (widening := lanes.segment.widening) is None:
        return lanes
    lanes = reweighted(lanes, log=lanes.memory.weight.log + widening.log_weight)
    widening = widening._replace(log_weight=jnp.zeros_like(widening.log_weight))
    return lanes._replace(segment=lanes.segment._replace(widening=widening))  # pyright: ignore[reportOptionalMemberAccess]


def _noting_triggers(lanes: Lanes) -> Lanes:
    assert lanes.segment is not None
    held = lanes.segment.regime.memory.held[:-1]
    return reweighted(lanes, triggered=lanes.memory.weight.triggered | held)


def draw_uniforms(lanes: Lanes) -> tuple[Lanes, Vector]:
    """A number from each lane's stream, whose next two nothing else has read."""
    stream = streams.skip(lanes.stream, 2)
    return lanes._replace(stream=stream), streams.uniform(stream)


def descendants(lanes: Lanes, parents: Int[Array, " lanes"], log_copies: Vector) -> Lanes:
    """Each lane as a copy of its parent, with its share of the weight and its own stream."""
    weight = lanes.memory.weight
    own = {name: getattr(lanes, name) for name in ("counts", "segment", "score", "queues")}
    inherited = (own, weight.log, weight.triggered, weight.founder)
    own, logs, triggered, founder = jax.tree.map(lambda x: x[..., parents], inherited)
    lanes = lanes._replace(**own)
    return reweighted(lanes, log=logs - log_copies, triggered=triggered, founder=founder)
