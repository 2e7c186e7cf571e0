"""One block of weighted paths, run on the jump step from t = 0 to the event or to `t_max`."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.numerics import streams
from mesokin.numerics.compiled import jit
from mesokin.process.status import Status, first_failure
from mesokin.rare.guide import KNOTS, STAGES, Guide
from mesokin.rare.resample import replica_logsumexp, resample
from mesokin.rare.tally import Tally, blend
from mesokin.rare.target import Target
from mesokin.rare.weights import Sampler, Weight, Weighting, levels_around
from mesokin.simulation.engine import score as scores
from mesokin.simulation.engine.block import BlockPlan, begin, cross_discontinuities
from mesokin.simulation.engine.lanes import Lanes, assigned_in, select
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.ensemble.problem import EnsembleProblem, prepare
from mesokin.simulation.exact.ssa import Exact

# Resampling a path, and waiting for the others, costs about as much as this many firings.
WORK_PER_STAGE = 4
_STEPS_BEFORE_AUDIT = 20_000


def block_width() -> int:
    """The lanes of a block. Asking for the backend starts it, which an import must not do."""
    return 256 if jax.default_backend() == "cpu" else 4096


class Experiment(eqx.Module):
    """A network whose last event is the rare one, and the way to sample it.

    Attributes:
        waypoints: The conditions on species at which the dynamics change, if there are any.
    """

    problem: EnsembleProblem
    target: Target
    waypoints: Target | None
    sampler: Sampler
    layout: ReactionLayout = eqx.field(static=True)

    @property
    def moves(self) -> Transitions:
        """The part of the network that can influence the rare event, or any other."""
        structure = self.layout.structure
        read = structure.reads(part for event in structure.events for part in event.expressions)
        return transitions_of(structure, read)


class Batch(NamedTuple):
    """`runs` independent runs of `size` paths each, in one block.

    Attributes:
        number: It alone picks the random streams.
        allowance: The firings that one path may take.
    """

    number: Int[Array, ""]
    runs: Int[Array, ""]
    size: Int[Array, ""]
    allowance: Float[Array, ""]


class Trail(NamedTuple):
    """The paths at the end of each stage, before they are resampled."""

    counts: Float[Array, "stages species lanes"]
    assigned: Float[Array, "stages assigned lanes"]
    log_weight: Float[Array, "stages lanes"]


class _Bank(NamedTuple):
    """The weight that has reached the event through each lane, and means over it."""

    logs: Float[Array, " lanes"]
    gradient: Float[Array, " numbers"]
    triggered: Float[Array, " events"]
    hits: Int[Array, ""]
    status: Int[Array, ""]


class Flight(NamedTuple):
    """A block of paths between two stages."""

    lanes: Lanes
    bank: _Bank


@functools.partial(jit, static_argnums=2)
def run_batch(experiment: Experiment, batch: Batch, scored: bool) -> tuple[Tally, Trail]:
    """The tally of a batch, and where its paths went."""
    plan, model, flight = launch(experiment, batch, block_width(), scored)
    guide = experiment.sampler if isinstance(experiment.sampler, Guide) else None
    knots = experiment.problem.ts[-1] * (np.array([0.0, 1.0]) if guide is None else KNOTS)

    def stage(flight: Flight, k: Array) -> tuple[Flight, Trail]:
        span = (knots[k], knots[k + 1])
        lanes, bank = fly(plan, experiment, model, flight, span, k, batch.allowance)
        assert lanes.segment is not None
        trail = Trail(lanes.counts, assigned_in(lanes.segment).array, lanes.memory.weight.log)
        if guide is not None:
            lanes = _resampled(guide, experiment.target, model, lanes, k + 1, span[1], batch.size)
        return Flight(lanes, bank), trail

    flight, trail = lax.scan(stage, flight, jnp.arange(len(knots) - 1))
    tally = tally_of(flight, batch)
    least = batch.runs * batch.size * (1 if guide is None else WORK_PER_STAGE * STAGES)
    return tally._replace(work=jnp.maximum(tally.firings, least)), trail


def launch(
    experiment: Experiment, batch: Batch, width: int, scored: bool
) -> tuple[BlockPlan, JumpModel, Flight]:
    """A block of this many lanes at t = 0. The weights of each run add up to 1."""
    plan = BlockPlan(experiment.layout, Exact(sparse=False), width, 1, (), scored=scored)
    chunk = prepare(plan, experiment.problem, batch.number * width, jnp.array(width)).chunk
    logs = jnp.where(jnp.arange(width) < batch.runs * batch.size, -jnp.log(batch.size), -jnp.inf)
    events = len(plan.layout.structure.events) - 1
    weight = Weight(logs, jnp.zeros(width, bool), jnp.zeros((events, width), bool))
    lanes = _with_weight(begin(plan, chunk).lanes, weight)
    gradient = jnp.zeros(len(scores.flat(chunk.model)) if scored else 0)
    bank = _Bank(
        jnp.full(width, -jnp.inf), gradient, jnp.zeros(events), jnp.zeros((), int), chunk.status
    )
    return plan, chunk.model, Flight(lanes, bank)


def fly(
    plan: BlockPlan,
    experiment: Experiment,
    model: JumpModel,
    flight: Flight,
    span: tuple[Array, Array],
    k: Int[Array, ""],
    allowance: Array,
) -> Flight:
    """The block after stage `k`, which covers this span of time, with its hits banked."""
    lanes, bank = flight
    lanes, status = _cross(plan, experiment, model, lanes, span, k, allowance, bank.status)
    return _bank_hits(experiment.target, model, lanes, bank._replace(status=status))


def tally_of(flight: Flight, batch: Batch) -> Tally:
    """What the runs of a finished block have banked. Its work is its firings."""
    lanes, bank = flight
    runs = replica_logsumexp(bank.logs, jnp.arange(len(bank.logs)) // batch.size)
    sums = (logsumexp(runs), logsumexp(2 * runs), runs.max(), bank.hits.astype(float))
    firings = lanes.firings.sum().astype(float)
    rest = (firings, firings, bank.gradient, bank.triggered, jnp.zeros(0), bank.status)
    return Tally(batch.runs.astype(float), *sums, *rest)


def _with_weight(lanes: Lanes, weight: Weight) -> Lanes:
    return lanes._replace(memory=lanes.memory._replace(weight=weight))


def levels_of(target: Target, model: JumpModel, lanes: Lanes) -> list[Float[Array, "1 lanes"]]:
    """Each clause's level in each lane."""
    return levels_around(target, model, lanes, np.zeros((len(lanes.counts), 0)))


def _has_met(target: Target, model: JumpModel, lanes: Lanes) -> Bool[Array, " lanes"]:
    return functools.reduce(jnp.minimum, levels_of(target, model, lanes))[0] == 0


def _is_quiet(layout: ReactionLayout) -> bool:
    """Whether nothing but a firing ever changes a lane."""
    return len(layout.structure.events) == 1 and not layout.structure.clocks


def _cross(
    plan: BlockPlan,
    experiment: Experiment,
    model: JumpModel,
    lanes: Lanes,
    span: tuple[Array, Array],
    k: Int[Array, ""],
    allowance: Array,
    status: Int[Array, ""],
) -> tuple[Lanes, Int[Array, ""]]:
    """Take the living lanes through stage `k`. Those that meet the event halt there."""
    (start, end), t_max = span, experiment.problem.ts[-1]
    bias = Weighting(experiment.sampler, experiment.target, t_max, k, end - start)
    method, quiet = Exact(sparse=False), _is_quiet(plan.layout)
    steps_between_checks = 4 if jax.default_backend() == "cpu" else 32
    alive, none = (
        lanes.memory.weight.log > -jnp.inf,
        jnp.full_like(lanes.reaction, plan.layout.none),
    )

    def scored_until_stop(lanes: Lanes, which: Array) -> Lanes:
        if lanes.score is None:
            return lanes
        score = scores.accrue(model, lanes, lanes.stop, none)
        return lanes._replace(score=select(which, score, lanes.score))

    def due(lanes: Lanes) -> Bool[Array, " lanes"]:
        assert lanes.segment is not None
        stale = lanes.segment.halted | (lanes.stop >= lanes.segment.until)
        return alive & (lanes.t >= lanes.stop) & stale & ~_has_met(experiment.target, model, lanes)

    def serve(lanes: Lanes) -> tuple[Lanes, Array]:
        which = due(lanes)
        lanes, status = cross_discontinuities(
            plan, t_max, model, which, scored_until_stop(lanes, which)
        )
        assert lanes.segment is not None
        going = which & ~lanes.segment.halted
        stop = jnp.where(going, jnp.minimum(end, lanes.segment.until), lanes.stop)
        return lanes._replace(stop=stop), status

    def advance(state: tuple[Lanes, Array]) -> tuple[Lanes, Array]:
        lanes, served = method.run(model, state[0], end, steps_between_checks, bias), Status.OK
        if not quiet:
            lanes = _note_triggers(lanes)
            lanes, served = lax.cond(due(lanes).any(), serve, lambda x: (x, jnp.int32(0)), lanes)
        return lanes, first_failure(
            (lanes.memory.weight.negative.any(), Status.NEGATIVE_BIAS),
            served,
            (_is_hopeless(lanes, t_max, allowance), Status.LONG_PATHS),
        )

    def going(state: tuple[Lanes, Array]) -> Array:
        lanes, status = state
        waiting = False if quiet else due(lanes)
        return jnp.any((lanes.t < lanes.stop) | waiting) & (status == Status.OK)

    # The factors change here, so the pending reaction is dropped: waiting times have no memory.
    segment = lanes.segment
    assert segment is not None
    if quiet:
        segment = segment._replace(
            halted=jnp.zeros(plan.lanes, bool), until=jnp.full(plan.lanes, jnp.inf)
        )
    stop = jnp.where(alive, jnp.minimum(end, segment.until), start)
    lanes = lanes._replace(t=jnp.full(plan.lanes, start), reaction=none, stop=stop, segment=segment)
    lanes, status = lax.while_loop(going, advance, (lanes, status))
    invalid = jnp.isnan(lanes.t) | jnp.isnan(lanes.memory.weight.log)
    return scored_until_stop(lanes, alive), first_failure(
        status, (invalid.any(), Status.BAD_PROPENSITY)
    )


def _note_triggers(lanes: Lanes) -> Lanes:
    assert lanes.segment is not None
    weight, held = lanes.memory.weight, lanes.segment.regime.memory.held[:-1]
    return _with_weight(lanes, weight._replace(triggered=weight.triggered | held))


def _is_hopeless(lanes: Lanes, t_max: Array, allowance: Array) -> Bool[Array, ""]:
    """Whether a path has used up its allowance, or at its pace would need a hundred of them."""
    # An opening burst is fast too, but it is over once it has used up its molecules.
    lasting = lanes.firings > _STEPS_BEFORE_AUDIT + 10 * jnp.minimum(sum(lanes.counts), 1e5)
    slow = lasting & (lanes.firings * t_max > 100 * allowance * lanes.t)
    return jnp.any(slow | (lanes.firings > allowance))


def _bank_hits(target: Target, model: JumpModel, lanes: Lanes, bank: _Bank) -> Flight:
    """Move the weight of the lanes that have met the event to the bank, and drop dead ends."""
    weight = lanes.memory.weight
    hit = _has_met(target, model, lanes) & (weight.log > -jnp.inf)
    logs, gradient = jnp.where(hit, weight.log, -jnp.inf), bank.gradient

    def mean(so_far: Array, values: Float[Array, "values lanes"]) -> Array:
        new = jnp.sum(jnp.where(hit, values * jnp.exp(logs - logsumexp(logs)), 0.0), axis=1)
        return blend(logsumexp(bank.logs), so_far, logsumexp(logs), new)

    if lanes.score is not None:
        gradient = mean(gradient, jax.vmap(scores.flat, -1, -1)(lanes.score.gradient))
    triggered = mean(bank.triggered, weight.triggered)
    ended = hit | ((lanes.t == jnp.inf) & _is_quiet(model.layout))
    lanes = _with_weight(lanes, weight._replace(log=jnp.where(ended, -jnp.inf, weight.log)))
    banked = jnp.logaddexp(bank.logs, logs)
    return Flight(lanes, _Bank(banked, gradient, triggered, bank.hits + hit.sum(), bank.status))


def _resampled(
    guide: Guide, target: Target, model: JumpModel, lanes: Lanes, knot: Array, t: Array, size: Array
) -> Lanes:
    levels, weight = levels_of(target, model, lanes), lanes.memory.weight
    worth = weight.log + guide.log_chance(knot, t, lanes.counts, levels)
    worth = jnp.where(weight.log > -jnp.inf, worth, -jnp.inf)
    lanes, uniforms = draw_uniforms(lanes)
    return descendants(lanes, *resample(worth, guide.rungs(levels), size, guide.evenness, uniforms))


def draw_uniforms(lanes: Lanes) -> tuple[Lanes, Float[Array, " lanes"]]:
    """A number from each lane's stream, whose next two nothing else has read."""
    stream = streams.skip(lanes.stream, 2)
    return lanes._replace(stream=stream), streams.uniform(stream)


def descendants(lanes: Lanes, parents: Int[Array, " lanes"], log_copies: Array) -> Lanes:
    """Each lane as a copy of its parent, with its share of the weight and its own stream."""
    weight = lanes.memory.weight
    inherited = (lanes.counts, lanes.segment, lanes.score, weight.log, weight.triggered)
    counts, segment, score, logs, triggered = jax.tree.map(lambda x: x[..., parents], inherited)
    lanes = lanes._replace(counts=counts, segment=segment, score=score)
    return _with_weight(lanes, weight._replace(log=logs - log_copies, triggered=triggered))
