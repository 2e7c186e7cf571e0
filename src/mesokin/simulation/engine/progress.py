"""How far a block has come after a slice of work, and whether it can ever finish."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mesokin.numerics.tracing import is_traced
from mesokin.process.driver import SliceReport
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine.block import Block, model_of, unfinished, work
from mesokin.simulation.engine.lanes import state_of
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.plan import BlockPlan, Chunk

# A run that needs more firings than this would take half a day or more on any device.
ASTRONOMICAL = 1e11
# A run's pace says how long it will take only after so many firings, and so many for each molecule:
# an opening burst is fast too, but it is over once it has used up its molecules.
_OPENING_FIRINGS, _OPENING_FIRINGS_EACH = 1e6, 10


def advance(
    plan: BlockPlan, chunk: Chunk, block: Block, budget: Int[Array, ""]
) -> tuple[Block, SliceReport]:
    """A whole slice in compiled code: the work, the audit and the report."""
    block = work(plan, chunk, block, budget)
    if plan.method.fires_singly:
        block = block._replace(status=audit(chunk, block))
    return block, report(plan, chunk, block)


def report(plan: BlockPlan, chunk: Chunk, block: Block) -> SliceReport:
    """It counts the runs in progress by their clocks. NumPy arrays give NumPy's."""
    xp = jnp if is_traced(chunk, block) else np
    with np.errstate(all="ignore"):
        partial = xp.minimum(block.lanes.t, block.lanes.stop) / chunk.ts[-1]
    partial = xp.where((block.run < chunk.size) & (partial > 0), partial, 0.0)
    done = xp.sum(block.run // plan.lanes + partial)
    return SliceReport(unfinished(block), done, block.status)


def past_opening(chunk: Chunk, block: Block) -> Bool[Array, " lanes"]:
    """The lanes whose pace says how long their run will take, in NumPy or JAX."""
    molecules = (abs(chunk.counts.T) * chunk.model.layout.whole).sum(axis=-1).max()
    opening = _OPENING_FIRINGS + _OPENING_FIRINGS_EACH * molecules
    return (block.run < chunk.size) & ((block.lanes.firings > opening) | (molecules > ASTRONOMICAL))


def audit(chunk: Chunk, block: Block) -> Int[Array, ""]:
    """Fail the runs that could never finish. Under a transform nothing else would stop them."""
    lanes = block.lanes
    t = jnp.minimum(lanes.t, lanes.stop)

    def total(model: JumpModel, counts: Any, segment: Any, t: Array) -> Array:
        table = model.tabled(counts).sum() if model.layout.sparse else 0.0
        unrolled = map(jnp.sum, model.unrolled(state_of(counts, t, segment)))
        return sum(unrolled, jnp.zeros(()) + table)

    pace = model_of(chunk, block).per_lane(total, lanes.counts, lanes.segment, t)
    hopeless = (pace * (chunk.ts[-1] - t) > 100 * ASTRONOMICAL) & past_opening(chunk, block)
    return first_failure(block.status, (hopeless.any(), Status.TOO_MANY_FIRINGS))
