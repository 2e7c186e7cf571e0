"""What runs leave at their output times, and how a block writes it down."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.numerics.kernel import TAKES_ANYTHING
from mesokin.numerics.sparse import entry, with_entry
from mesokin.simulation.engine import rules
from mesokin.simulation.engine import score as scores
from mesokin.simulation.engine.lanes import Lanes, Tree, assigned_in
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.plan import BlockPlan


class Records(NamedTuple):
    """What the runs leave at each output time, or None where there is nothing to record.

    A lane with no run may write to any row after theirs.
    """

    counts: Float[Array, "rows recorded"] | None
    parameters: Float[Array, "rows assigned"] | None
    score: Float[Array, "rows size"] | None

    def by_run(self, runs: int, times: int) -> list[Float[Any, "runs times _"]]:
        """Those of the first runs, in NumPy or JAX."""
        nothing = np.zeros((runs, times, 0))
        return [nothing if x is None else x[: runs * times].reshape(runs, times, -1) for x in self]


def record(plan: BlockPlan, model: JumpModel, lanes: Lanes) -> Records:
    """What each lane would leave at its stop, with a last axis of lanes."""

    def flat_score(score: scores.Score) -> Array:
        return jnp.append(scores.flat(score.gradient), score.assigned)

    assigned, counts = assigned_in(lanes.segment), lanes.counts
    if model.structure.ruled:
        counts = model.per_lane(rules.counts_at, counts, lanes.stop, lanes.segment)
    return Records(
        counts[plan.recorded_places] if plan.recorded else None,
        assigned.array if len(assigned) else None,
        jax.vmap(flat_score, -1, -1)(lanes.score) if plan.scored else None,
    )


def written(plan: BlockPlan, stores: Tree, rows: Any, values: Any) -> Tree:
    """With each lane's values in its rows. Rows out of range leave all but the last as they are."""

    def scattered(store: Array, rows: Array, values: Array) -> Array:
        return store.at[rows].set(values.T, mode="drop", wrap_negative_indices=False)

    def with_lane(lane: Any, stores: Tree) -> Tree:
        def one(store: Array, rows: Array, values: Array) -> Array:
            own = lax.dynamic_index_in_dim(values, lane, -1, False, allow_negative_indices=False)
            return with_entry(store, entry(rows, lane).astype(np.uint32), own)

        return jax.tree.map(one, stores, rows, values)

    if plan.lanes == 1:
        return with_lane(0, stores)
    if plan.one_kernel and not TAKES_ANYTHING:
        return lax.fori_loop(np.uint32(0), np.uint32(plan.lanes), with_lane, stores)
    return jax.tree.map(scattered, stores, rows, values)
