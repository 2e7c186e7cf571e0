"""A block of lanes working through a chunk of runs: steps in a tight loop, then a service."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.state import Triggers
from mesokin.numerics.streams import Stream
from mesokin.numerics.tracing import in_any_member, largest_of_members
from mesokin.process.driver import SliceReport
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine import score as scores
from mesokin.simulation.engine.discontinuities import first_segment, next_segment
from mesokin.simulation.engine.lanes import Lanes, assigned_in, select, state_of
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import MOST_MOLECULES, JumpModel
from mesokin.simulation.engine.simulator import Simulator

# A run that needs more firings than this would take half a day or more on any device.
ASTRONOMICAL = 1e11
# A run's pace says how long it will take only after so many firings, and so many for each molecule:
# an opening burst is fast too, but it is over once it has used up its molecules.
_OPENING_FIRINGS, _OPENING_FIRINGS_EACH = 1e6, 10
# Tuning starts from few steps between services, and stops where a service costs next to nothing.
_FIRST_STEPS_UNSERVED, _MOST_STEPS_UNSERVED = 4.0, 4096
# Refilling and tuning cost as much as a service, so runs with many outputs do them less often.
_OUTPUTS_PER_ROUND, _MOST_ROUNDS = 12, 8


@dataclasses.dataclass(frozen=True)
class BlockPlan:
    """All that shapes the compiled code of a block.

    Attributes:
        lanes: The runs in progress at once.
        depth: The most runs that one lane does in turn.
        recorded: The species to record.
        fixed_steps: The steps between services. None lets the block tune them, which suits a
            CPU; a GPU needs a fixed number, or it would ask the host after every step.
        scored: Whether runs carry their score.
    """

    layout: ReactionLayout
    method: Simulator
    lanes: int
    depth: int
    recorded: tuple[int, ...]
    fixed_steps: int | None = None
    scored: bool = False

    @property
    def capacity(self) -> int:
        return self.lanes * self.depth


class Resumption(NamedTuple):
    """The time at which runs go on, and their triggers then, with a last axis of runs."""

    t: Float[Array, ""]
    triggers: Triggers | None


class Chunk(NamedTuple):
    """The runs that a block is to do. What differs between runs has a last axis of runs.

    Attributes:
        resumed: None if they start at t = 0, and will not be resumed either.
    """

    model: JumpModel
    counts: Float[Array, "species *runs"]
    streams: Stream
    size: Int[Array, ""]
    ts: Float[Array, " times"]
    status: Int[Array, ""]
    resumed: Resumption | None = None


class Records(NamedTuple):
    """What the runs leave at each output time."""

    counts: Float[Array, "*runs_and_times recorded"]
    parameters: Float[Array, "*runs_and_times assigned"]
    score: Float[Array, "*runs_and_times size"]


class FinishedChunk(NamedTuple):
    """A finished chunk.

    Attributes:
        log_weight: Zero. Under differentiation its derivative is the score.
        score: The score, and the derivative of the assigned parameters, if runs carried them.
        diagnostics, triggers: As in `Block`.
    """

    counts: Float[Array, "runs times recorded"]
    parameters: Float[Array, "runs times assigned"]
    log_weight: Float[Array, "runs times"]
    score: Any
    firings: Any
    status: Any
    diagnostics: Any = None
    triggers: Any = None


class Block(NamedTuple):
    """A chunk under way.

    Attributes:
        model: The model of each lane's present run.
        run: Each lane's present run. It is past the chunk's size when the lane has finished.
        slot: The next output of that run.
        arrivals: The stops that each lane has reached since `steps` was last tuned.
        steps: How many steps to take before the next service.
        diagnostics: The simulator's, summed over the runs, with a last axis of output times.
        triggers: Those that each run of a resumed chunk has ended with.
    """

    lanes: Lanes
    model: JumpModel
    run: Int[Array, " lanes"]
    slot: Int[Array, " lanes"]
    records: Records
    firings: Int[Array, " runs"]
    arrivals: Int[Array, " lanes"]
    steps: Float[Array, ""]
    status: Int[Array, ""]
    diagnostics: Any
    triggers: Triggers | None


def begin(plan: BlockPlan, chunk: Chunk) -> Block:
    """A block with the first run of each lane at its start."""
    run, slot = jnp.arange(plan.lanes, dtype=jnp.int32), jnp.zeros(plan.lanes, jnp.int32)
    model, lanes = _fresh_lanes(plan, chunk, run)
    rows = plan.capacity * len(chunk.ts)
    records = jax.tree.map(lambda x: jnp.zeros((rows, x.shape[1])), _record(plan, model, lanes))
    firings = jnp.zeros(plan.capacity, int)
    diagnostics = jax.tree.map(
        lambda x: jnp.zeros((*x.shape[:-1], len(chunk.ts))), plan.method.diagnostics(lanes)
    )
    steps = jnp.array(_FIRST_STEPS_UNSERVED)
    triggers = None if chunk.resumed is None else chunk.resumed.triggers
    block = Block(
        lanes, model, run, slot, records, firings, slot, steps, chunk.status, diagnostics, triggers
    )
    # A weakly typed entry would turn strong in `advance`, which would then compile twice.
    return jax.tree.map(lambda x: lax.convert_element_type(x, x.dtype), block)


def _unfinished(chunk: Chunk, block: Block) -> Bool[Array, ""]:
    """Whether there are runs left to do."""
    return jnp.any(block.run < chunk.size) & (block.status == Status.OK)


def _runs_done(plan: BlockPlan, chunk: Chunk, block: Block) -> Float[Array, ""]:
    """The runs done, counting those in progress by their clocks."""
    partial = jnp.nan_to_num(jnp.minimum(block.lanes.t, block.lanes.stop) / chunk.ts[-1])
    return jnp.sum(block.run // plan.lanes + jnp.where(block.run < chunk.size, partial, 0.0))


def advance(
    plan: BlockPlan, chunk: Chunk, block: Block, budget: Int[Array, ""]
) -> tuple[Block, SliceReport]:
    """Work until the chunk is done or about `budget` steps are spent. No run depends on it."""
    cost = plan.method.service_cost(plan.layout)
    rounds = int(np.clip(len(chunk.ts) // _OUTPUTS_PER_ROUND, 1, _MOST_ROUNDS))

    def cycle(state: tuple[Block, Array]) -> tuple[Block, Array]:
        block, spent = state
        steps = plan.fixed_steps or largest_of_members(block.steps.astype(int))

        def round_(_: Array, block: Block) -> Block:
            lanes = plan.method.run(block.model, block.lanes, chunk.ts[-1], steps)
            return serve(plan, chunk, block._replace(lanes=lanes))

        block = lax.fori_loop(0, rounds, round_, block)
        arrived = block.arrivals.sum() / (rounds * jnp.maximum(jnp.sum(block.run < chunk.size), 1))
        block = block._replace(
            steps=_tuned(plan, block.steps, arrived), arrivals=0 * block.arrivals
        )
        return refill(plan, chunk, block), spent + rounds * (steps + int(cost))

    def going(state: tuple[Block, Array]) -> Array:
        return in_any_member(_unfinished(chunk, state[0]) & (state[1] < budget))

    block, _ = lax.while_loop(going, cycle, (block, jnp.array(0)))
    audit = _audit(chunk, block) if plan.method.fires_singly else Status.OK
    block = block._replace(status=first_failure(block.status, audit))
    return block, report(plan, chunk, block)


def report(plan: BlockPlan, chunk: Chunk, block: Block) -> SliceReport:
    """How far the block has come."""
    return SliceReport(_unfinished(chunk, block), _runs_done(plan, chunk, block), block.status)


def finish(plan: BlockPlan, chunk: Chunk, block: Block) -> FinishedChunk:
    """The records of a block that has finished, run by run."""
    shape = (plan.capacity, len(chunk.ts))
    counts, parameters, score = (x.reshape(*shape, x.shape[1]) for x in block.records)
    score = score.reshape(
        *shape, 1 + parameters.shape[2], score.shape[2] // (1 + parameters.shape[2])
    )
    whole = plan.layout.whole[np.array(plan.recorded, int)]
    status = first_failure(
        block.status, (jnp.any(whole & (counts >= MOST_MOLECULES)), Status.OVERFLOW)
    )
    scored = (score[:, :, 0], score[:, :, 1:]) if plan.scored else None
    log_weight = jnp.zeros(shape)
    return FinishedChunk(
        counts,
        parameters,
        log_weight,
        scored,
        block.firings,
        status,
        block.diagnostics,
        block.triggers,
    )


def serve(plan: BlockPlan, chunk: Chunk, block: Block) -> Block:
    """Attend to the lanes that have reached their stop."""
    lanes, model, times = block.lanes, block.model, len(chunk.ts)
    live, status = lanes.stop > -jnp.inf, block.status
    arrived = live & (lanes.t >= lanes.stop)
    if plan.scored:
        none = jnp.full_like(lanes.reaction, plan.layout.none)
        score = select(arrived, scores.accrue(model, lanes, lanes.stop, none), lanes.score)
        lanes = lanes._replace(score=score)
    ready = arrived
    if lanes.segment is not None:
        due = arrived & (lanes.segment.halted | (lanes.stop >= lanes.segment.until))
        change = functools.partial(cross_discontinuities, plan, chunk.ts[-1], model, due)
        lanes, verdict = lax.cond(
            in_any_member(due.any()), change, lambda x: (x, jnp.int32(0)), lanes
        )
        ready, status = arrived & ~due, first_failure(status, verdict)

    # Every lane writes to its next output; one that is not there yet will write again.
    rows = jnp.where(live, block.run * times + block.slot, plan.capacity * times)
    records = jax.tree.map(
        lambda store, values: store.at[rows].set(values, mode="drop") if values.size else store,
        block.records,
        _record(plan, model, lanes),
    )
    diagnostics = jax.tree.map(
        lambda total, own: total.at[..., jnp.where(ready, block.slot, times)].add(own, mode="drop"),
        block.diagnostics,
        plan.method.diagnostics(lanes),
    )
    slot = block.slot + ready
    stop = chunk.ts[jnp.minimum(slot, times - 1)]
    if lanes.segment is not None:
        stop = jnp.where(lanes.segment.halted, lanes.stop, jnp.minimum(stop, lanes.segment.until))
    return block._replace(
        lanes=lanes._replace(stop=jnp.where(live & (slot < times), stop, -jnp.inf)),
        slot=slot,
        records=records,
        arrivals=block.arrivals + arrived,
        status=status,
        diagnostics=diagnostics,
    )


def _tuned(plan: BlockPlan, steps: Array, arrived: Array) -> Array:
    """The steps that balance the cost of a service against lanes idling until the next one.

    With F steps between stops, K steps per service waste K / 2F by idling and cost / K by serving.
    The best K is √(2 cost F), and the fraction that `arrived` estimates K / F.
    """
    cost = plan.method.service_cost(plan.layout)
    best = jnp.sqrt(2 * cost * steps / (arrived + 1e-3))
    return jnp.clip(jnp.sqrt(best * steps), 1.0, _MOST_STEPS_UNSERVED)


def _record(plan: BlockPlan, model: JumpModel, lanes: Lanes) -> Records:
    def flat_score(score: scores.Score) -> Array:
        return jnp.append(scores.flat(score.gradient), score.assigned)

    nothing = jnp.zeros((plan.lanes, 0))
    return Records(
        lanes.counts[np.array(plan.recorded, int)].T,
        nothing if lanes.segment is None else assigned_in(lanes.segment).array.T,
        jax.vmap(flat_score, -1)(lanes.score) if plan.scored else nothing,
    )


def _fresh_lanes(
    plan: BlockPlan, chunk: Chunk, run: Int[Array, " lanes"]
) -> tuple[JumpModel, Lanes]:
    def of_run(x: Array) -> Array:
        return jnp.take(x, run, axis=-1, mode="clip")

    model, zeros = chunk.model, jnp.zeros(plan.lanes)
    if model.varied:
        model = dataclasses.replace(model, numbers=jax.tree.map(of_run, model.numbers))
    counts = of_run(chunk.counts) if chunk.counts.ndim == 2 else chunk.counts[:, None] + zeros
    t = zeros if chunk.resumed is None else zeros + chunk.resumed.t
    segment = model.per_lane(first_segment, counts) if plan.layout.has_segments else None
    if segment is not None and chunk.resumed is not None:
        triggers = jax.tree.map(of_run, chunk.resumed.triggers)
        segment = segment._replace(regime=segment.regime._replace(triggers=triggers))
    lanes = Lanes(
        counts=counts,
        t=t,
        reaction=jnp.full(plan.lanes, plan.layout.none, int),
        stop=jnp.where(run < chunk.size, chunk.ts[0] if segment is None else t, -jnp.inf),
        stream=of_run(chunk.streams),
        firings=jnp.zeros(plan.lanes, int),
        segment=segment,
        memory=None,
        score=model.per_lane(scores.fresh_score, t) if plan.scored else None,
    )
    return model, lanes._replace(memory=plan.method.fresh_memory(model, lanes))


def refill(plan: BlockPlan, chunk: Chunk, block: Block) -> Block:
    """Give each lane that has made its last output its next run, and look for failures."""
    done = block.slot == len(chunk.ts)
    finished = jnp.where(done, block.run, plan.capacity)
    run = block.run + plan.lanes * done.astype(jnp.int32)
    model, fresh = _fresh_lanes(plan, chunk, run)

    def keep(by_run: Array, by_lane: Array) -> Array:
        return by_run.at[..., finished].set(by_lane, mode="drop")

    if block.triggers is not None and (segment := block.lanes.segment) is not None:
        block = block._replace(triggers=jax.tree.map(keep, block.triggers, segment.regime.triggers))
    return block._replace(
        lanes=select(done, fresh, block.lanes),
        model=model,
        run=run,
        slot=block.slot * ~done,
        firings=keep(block.firings, block.lanes.firings),
        status=first_failure(block.status, (jnp.isnan(block.lanes.t).any(), Status.BAD_PROPENSITY)),
    )


def cross_discontinuities(
    plan: BlockPlan, horizon: Array, model: JumpModel, due: Bool[Array, " lanes"], lanes: Lanes
) -> tuple[Lanes, Int[Array, ""]]:
    """The lanes after those that are `due` have started a new segment, and a status."""
    # Lanes that are not due still go through the motions, at a time that ends any search at once.
    now = jnp.where(due, lanes.stop, horizon)
    change = functools.partial(next_segment, horizon)
    counts, segment, score, ends, status = model.per_lane(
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
    changed = changed._replace(memory=plan.method.renewed_memory(model, changed))
    return select(due, changed, lanes), jnp.max(status * due)


def _audit(chunk: Chunk, block: Block) -> Int[Array, ""]:
    """Fail the runs that could never finish. Under a transform nothing else would stop them."""
    lanes, model = block.lanes, block.model
    t = jnp.minimum(lanes.t, lanes.stop)

    def total(model: JumpModel, counts: Any, segment: Any, t: Array) -> Array:
        table = model.tabled(counts).sum() if model.layout.sparse else 0.0
        return sum(model.unrolled(state_of(counts, t, segment)), jnp.zeros(()) + table)

    ahead = model.per_lane(total, lanes.counts, lanes.segment, t) * (chunk.ts[-1] - t)
    molecules = jnp.sum(jnp.abs(chunk.counts.T) * np.asarray(model.layout.whole), axis=-1).max()
    opening = _OPENING_FIRINGS + _OPENING_FIRINGS_EACH * molecules
    lasting = (lanes.firings > opening) | (molecules > ASTRONOMICAL)
    hopeless = (block.run < chunk.size) & (ahead > 100 * ASTRONOMICAL) & lasting
    return first_failure((hopeless.any(), Status.TOO_MANY_FIRINGS))
