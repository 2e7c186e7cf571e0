"""A block of lanes working through a chunk of runs: steps in a tight loop, then a service."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.division import BIRTH
from mesokin.network.state import Triggers
from mesokin.numerics import streams
from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.tracing import in_any_member, largest_of_members
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine import score as scores
from mesokin.simulation.engine import steps
from mesokin.simulation.engine.discontinuities import first_segment, next_segment
from mesokin.simulation.engine.lanes import Lanes, select
from mesokin.simulation.engine.model import MOST_MOLECULES, JumpModel
from mesokin.simulation.engine.plan import BlockPlan, Chunk
from mesokin.simulation.engine.records import Records, record, written

# Tuning starts from few steps between services, and stops where a service costs next to nothing.
_FIRST_STEPS_UNSERVED, _MOST_STEPS_UNSERVED = 4.0, 4096
# The share of the steps that is taken off when every lane has arrived.
_TUNING_GAIN = 0.25
# The bits of a count of lanes, of which three fit in one number.
_COUNT_BITS = 21


class FinishedChunk(NamedTuple):
    """A finished chunk.

    Attributes:
        log_weight: Zero. Under differentiation its derivative is the score.
        score: The score, and the derivative of the assigned parameters, if runs carried them.
        diagnostics, triggers: As in `Block`.
        queues: The steps under way at the end of a resumed chunk, which has a lane for each run.
    """

    counts: Float[Array, "runs times recorded"]
    parameters: Float[Array, "runs times assigned"]
    log_weight: Float[Array, "runs times"]
    score: Any
    firings: Any
    status: Any
    diagnostics: Any = None
    triggers: Any = None
    queues: Any = None


class Block(NamedTuple):
    """A chunk under way.

    Attributes:
        model: The model of each lane's present run, if they differ.
        run: Each lane's present run. It is past the chunk's size when the lane has finished.
        slot: The next output of that run.
        busy: How many lanes have a run.
        steps: How many steps to take before the next service.
        diagnostics: The simulator's, summed over the runs, with a last axis of output times.
        triggers: Those that each run of a resumed chunk has ended with.
    """

    lanes: Lanes
    model: JumpModel | None
    run: Int[Array, " lanes"]
    slot: Int[Array, " lanes"]
    records: Records
    firings: Int[Array, " runs"]
    busy: Int[Array, ""]
    steps: Float[Array, ""]
    status: Int[Array, ""]
    diagnostics: Any
    triggers: Triggers | None


def begin(plan: BlockPlan, chunk: Chunk) -> Block:
    """A block with the first run of each lane at its start."""
    run, slot = jnp.arange(plan.lanes, dtype=jnp.int32), jnp.zeros(plan.lanes, jnp.int32)
    model, lanes = _fresh_lanes(plan, chunk, run)
    queues = chunk.resumed and chunk.resumed.queues
    lanes = lanes._replace(queues=queues or steps.empty_queues(plan.layout, plan.lanes))
    rows = (plan.rows or plan.capacity * len(chunk.ts)) + 1
    records = jax.tree.map(lambda x: jnp.zeros((rows, len(x))), record(plan, model, lanes))
    firings = jnp.zeros(plan.capacity + 1, int)
    diagnostics = jax.tree.map(
        lambda x: jnp.zeros((*x.shape[:-1], len(chunk.ts))), plan.method.diagnostics(lanes)
    )
    first = jnp.array(_FIRST_STEPS_UNSERVED)
    triggers = None if chunk.resumed is None else chunk.resumed.triggers
    own, busy = model if model.varied else None, jnp.minimum(chunk.size, plan.lanes)
    block = Block(
        lanes, own, run, slot, records, firings, busy, first, chunk.status, diagnostics, triggers
    )
    # A weakly typed entry would turn strong in `work`, which would then compile twice.
    return jax.tree.map(lambda x: lax.convert_element_type(x, x.dtype), block)


def idle(plan: BlockPlan, shapes: Block) -> Block:
    """In NumPy, a block with no records whose lanes wait for their first run.

    `work` starts runs in any case, so this needs only the shapes of `begin`, and no compiled code.
    """
    block = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes._replace(records=None))
    return block._replace(
        lanes=block.lanes._replace(stop=np.full(plan.lanes, -np.inf)),
        run=np.arange(-plan.lanes, 0, dtype=np.int32),
        slot=np.full(plan.lanes, np.iinfo(np.int32).max, np.int32),
        busy=np.int64(plan.lanes),
        steps=np.float64(1),
    )


def model_of(chunk: Chunk, block: Block) -> JumpModel:
    """That of the runs in progress."""
    return chunk.model if block.model is None else block.model


def unfinished(block: Block) -> Bool[Array, ""]:
    """Whether there are runs left to do."""
    return (block.busy > 0) & (block.status == Status.OK)


def work(plan: BlockPlan, chunk: Chunk, block: Block, budget: Int[Array, ""]) -> Block:
    """Work until the chunk is done or about `budget` steps are spent. No run depends on it."""
    cost = int(plan.method.service_cost(plan.layout))

    def cycle(state: tuple[Block, Any]) -> tuple[Block, Any]:
        block, spent = state
        model, horizon = model_of(chunk, block), chunk.ts[-1]
        if plan.serial:
            lanes = plan.method.run_alone(model, block.lanes, horizon, budget - spent)
            taken = (lanes.firings - block.lanes.firings)[0]
        else:
            taken = plan.fixed_steps or largest_of_members(block.steps.astype(int))
            lanes = plan.method.run(model, block.lanes, horizon, taken)
        return serve(plan, chunk, block._replace(lanes=lanes)), spent + (taken + cost)

    def going(state: tuple[Block, Any]) -> Array:
        return in_any_member(unfinished(state[0]) & (state[1] < budget))

    def loop() -> Block:
        return lax.while_loop(going, cycle, (block, np.int64(0)))[0]

    return in_one_kernel(loop) if plan.one_kernel else loop()


def overflows(plan: BlockPlan, counts: Float[Any, "*runs recorded"]) -> Bool[Any, ""]:
    """Whether a recorded count is too large to be exact, in NumPy or JAX."""
    whole = plan.layout.whole[plan.recorded_places]
    return ((counts >= MOST_MOLECULES) & whole).any()


def finish(plan: BlockPlan, chunk: Chunk, block: Block) -> FinishedChunk:
    """The records of a block that has finished, run by run."""
    shape = (plan.capacity, len(chunk.ts))
    counts, parameters, score = map(jnp.asarray, block.records.by_run(*shape))
    score = score.reshape(
        *shape, 1 + parameters.shape[2], score.shape[2] // (1 + parameters.shape[2])
    )
    status = first_failure(block.status, (overflows(plan, counts), Status.OVERFLOW))
    scored = (score[:, :, 0], score[:, :, 1:]) if plan.scored else None
    log_weight = jnp.zeros(shape)
    return FinishedChunk(
        counts,
        parameters,
        log_weight,
        scored,
        block.firings[:-1],
        status,
        block.diagnostics,
        block.triggers,
        None if chunk.resumed is None else block.lanes.queues,
    )


def serve(plan: BlockPlan, chunk: Chunk, block: Block) -> Block:
    """Attend to the lanes that have reached their stop, and take stock."""
    arrived = (block.lanes.stop > -jnp.inf) & (block.lanes.t >= block.lanes.stop)
    block = _refilled(plan, chunk, _past_stops(plan, chunk, block, arrived))
    busy, lanes = block.run < chunk.size, block.lanes
    stop = chunk.output_time(block.run, block.slot)
    if lanes.segment is not None:
        stop = jnp.where(lanes.segment.halted, lanes.stop, jnp.minimum(stop, lanes.segment.until))
    arrivals, busy_lanes, invalid = _counts(arrived, busy, jnp.isnan(lanes.t))
    return block._replace(
        lanes=lanes._replace(stop=jnp.where(busy, stop, -jnp.inf)),
        busy=busy_lanes,
        steps=_tuned(plan, block.steps, arrivals / jnp.maximum(busy_lanes, 1)),
        status=first_failure(block.status, (invalid > 0, Status.BAD_PROPENSITY)),
    )


def _counts(*masks: Bool[Array, " lanes"]) -> list[Int[Array, ""]]:
    """The lanes in each. One sum holds them all, since each sum takes long to compile."""
    shifts = range(0, _COUNT_BITS * len(masks), _COUNT_BITS)
    total = sum(mask * np.int64(1 << shift) for mask, shift in zip(masks, shifts, strict=True))
    total = jnp.sum(total)
    return [(total >> shift) & (2**_COUNT_BITS - 1) for shift in shifts]


def _past_stops(
    plan: BlockPlan, chunk: Chunk, block: Block, arrived: Bool[Array, " lanes"]
) -> Block:
    """With the discontinuity or else the output of each lane that has `arrived` behind it."""
    lanes, model, status = block.lanes, model_of(chunk, block), block.status
    if lanes.fault is not None:
        status = first_failure(status, lanes.fault.max())
    if plan.scored:
        none = jnp.full_like(lanes.reaction, plan.layout.none)
        score = select(arrived, scores.accrue(model, lanes, lanes.stop, none), lanes.score)
        lanes = lanes._replace(score=score)
    ready = arrived
    if lanes.segment is not None:
        due = arrived & (lanes.segment.halted | (lanes.stop >= lanes.segment.until))
        which = np.ones(1, bool) if plan.serial else due
        change = functools.partial(cross_discontinuities, plan, chunk.ts[-1], model, which)
        lanes, verdict = if_needed(in_any_member(due.any()), change, lanes)
        ready, status = arrived & ~due, first_failure(status, verdict)

    # Every lane writes to its next output; one that is not there yet will write again.
    rows, found = block.run * chunk.times + block.slot, record(plan, model, lanes)
    records, firings = written(
        plan,
        (block.records, block.firings),
        (jax.tree.map(lambda _: rows, found), block.run),
        (found, lanes.firings),
    )
    diagnostics = jax.tree.map(
        lambda total, own: total.at[..., jnp.where(ready, block.slot, len(chunk.ts))].add(
            own, mode="drop"
        ),
        block.diagnostics,
        plan.method.diagnostics(lanes),
    )
    return block._replace(
        lanes=lanes,
        slot=block.slot + ready,
        records=records,
        firings=firings,
        status=status,
        diagnostics=diagnostics,
    )


def if_needed(
    needed: Bool[Array, ""], change: Callable[[Lanes], tuple[Lanes, Array]], lanes: Lanes
) -> tuple[Lanes, Int[Array, ""]]:
    """A conditional copies all that passes through it, so queues go through a loop of one turn."""
    if lanes.queues is None:
        return lax.cond(needed, change, lambda x: (x, jnp.int32(0)), lanes)
    start = (needed, lanes, jnp.int32(0))
    return lax.while_loop(lambda x: x[0], lambda x: (jnp.array(False), *change(x[1])), start)[1:]


def _tuned(plan: BlockPlan, steps: Array, arrived: Array) -> Array:
    """Nearer the steps that balance the cost of a service against lanes idling until the next one.

    With F steps between stops, K steps per service waste K / 2F by idling and cost / K by serving.
    At the best K, K² / F is twice the cost, and the fraction that `arrived` estimates K / F.
    """
    surplus = jnp.minimum(arrived, 1.0) * steps - 2 * plan.method.service_cost(plan.layout)
    return lax.clamp(1.0, steps - _TUNING_GAIN * surplus, float(_MOST_STEPS_UNSERVED))


def _fresh_lanes(
    plan: BlockPlan, chunk: Chunk, run: Int[Array, " lanes"], memory: Any = None
) -> tuple[JumpModel, Lanes]:
    def of_run(x: Array) -> Array:
        return jnp.take(x, run, axis=-1, mode="clip")

    model, zeros = chunk.model, jnp.zeros(plan.lanes)
    if model.varied:
        model = dataclasses.replace(model, numbers=jax.tree.map(of_run, model.numbers))
    counts = of_run(chunk.counts) if chunk.counts.ndim == 2 else chunk.counts[:, None] + zeros
    t = zeros if chunk.resumed is None else zeros + chunk.resumed.t
    if BIRTH in model.structure.parameters:
        t = jnp.maximum(t, model.numbers.constants[BIRTH])
    segment = model.per_lane(first_segment, counts) if plan.layout.has_segments else None
    if segment is not None and chunk.resumed is not None:
        triggers = jax.tree.map(of_run, chunk.resumed.triggers)
        segment = segment._replace(regime=segment.regime._replace(triggers=triggers))
    first_stop = chunk.output_time(run, 0) if segment is None else t
    lanes = Lanes(
        counts=counts,
        t=t,
        reaction=jnp.full(plan.lanes, plan.layout.none, int),
        stop=jnp.where(run < chunk.size, first_stop, -jnp.inf),
        stream=streams.of_runs(chunk.root, chunk.first + run),
        firings=jnp.zeros(plan.lanes, int),
        segment=segment,
        memory=memory,
        score=model.per_lane(scores.fresh_score, t) if plan.scored else None,
        fault=jnp.zeros(plan.lanes, int) if plan.layout.structure.sizes else None,
    )
    return model, lanes._replace(memory=plan.method.fresh_memory(model, lanes))


def _refilled(plan: BlockPlan, chunk: Chunk, block: Block) -> Block:
    """With its next run in each lane that has made its last output."""
    done = block.slot >= chunk.times
    run = block.run + plan.lanes * done.astype(jnp.int32)
    model, fresh = _fresh_lanes(plan, chunk, run, block.lanes.memory)
    queues = block.lanes.queues
    # The queues of resumed runs stay in their lanes, to be read at the end.
    emptied = queues if chunk.resumed else steps.empty_queues(plan.layout, plan.lanes, queues)
    fresh = fresh._replace(queues=emptied)

    def keep(by_run: Array, by_lane: Array) -> Array:
        return by_run.at[..., jnp.where(done, block.run, plan.capacity)].set(by_lane, mode="drop")

    if block.triggers is not None and (segment := block.lanes.segment) is not None:
        block = block._replace(triggers=jax.tree.map(keep, block.triggers, segment.regime.triggers))
    return block._replace(
        lanes=select(done, fresh, block.lanes),
        model=model if model.varied else None,
        run=run,
        slot=block.slot * ~done,
    )


def cross_discontinuities(
    plan: BlockPlan, horizon: Array, model: JumpModel, due: Bool[Any, " lanes"], lanes: Lanes
) -> tuple[Lanes, Int[Array, ""]]:
    """The lanes after those that are `due` have started a new segment, and a status."""
    # Lanes that are not due still go through the motions, at a time that ends any search at once.
    now = jnp.where(due, lanes.stop, horizon)
    change = functools.partial(next_segment, horizon)
    counts, segment, score, ends, divided, status = model.per_lane(
        change, lanes.counts, now, lanes.segment, lanes.score, lanes.stream
    )
    # Waiting times have no memory, so the pending reaction is dropped and drawn afresh.
    changed = lanes._replace(
        counts=counts,
        t=jnp.where(ends, jnp.inf, now),
        reaction=jnp.full_like(lanes.reaction, plan.layout.none),
        segment=segment,
        score=score,
    )
    changed = changed._replace(memory=plan.method.renewed_memory(model, changed, horizon))
    changed = select(due, changed, lanes)
    if lanes.queues is not None and divided is not None:
        assert lanes.segment is not None
        stream = streams.fork(streams.bits(lanes.stream, 1), lanes.segment.rounds)
        shared = (lanes.counts, changed.counts, due & divided, stream)
        changed = changed._replace(queues=steps.after_division(plan.layout, lanes.queues, *shared))
    return changed, jnp.max(status * due)
