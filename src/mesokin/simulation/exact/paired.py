"""The next candidate of a pair of exact runs, by Anderson's split coupling.

Each reaction takes as much of the running sum as the larger of its two propensities. A candidate
that falls within the smaller fires in both runs, and one beyond it only in one.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.simulation.engine import pair
from mesokin.simulation.engine.discontinuities import propensity_bounds
from mesokin.simulation.engine.lanes import Lanes, Segment, state_of
from mesokin.simulation.engine.model import NEGLIGIBLE_FIRINGS, Counts, JumpModel

PerLane = Float[Array, " lanes"]


def draw_together(
    model: JumpModel, horizon: Array, lanes: Lanes, wait: PerLane, choice: PerLane
) -> tuple[PerLane, Int[Array, " lanes"], Int[Array, " lanes"], tuple[Array, Array]]:
    """The time of the candidate, what then fires, the same again, and the rate and the time."""
    layout = model.layout

    def one(model: JumpModel, counts: Counts, segment: Segment | None, t: Array) -> tuple:
        found, valid = model.unrolled(state_of(counts, t, segment)), jnp.array(True)
        for a in found:
            valid &= jnp.all(a * horizon >= -NEGLIGIBLE_FIRINGS)
        return [jnp.maximum(a, 0.0) for a in found], valid

    def propensities(t: Array) -> tuple[list[Array], Array]:
        return model.per_lane(one, lanes.counts, lanes.segment, t)

    (own, valid), total = propensities(lanes.t), None
    if layout.timed:
        assert lanes.segment is not None
        window = (lanes.t, jnp.minimum(lanes.segment.until, horizon))
        bounds = model.per_lane(propensity_bounds, lanes.counts, lanes.segment, *window)
        # The larger of two propensities is at most their sum.
        total = jnp.add(*pair.of_both(bounds.hi))
        own, still_valid = propensities(then := lanes.t + wait / total)
        valid &= still_valid | (then >= window[1])
    widths = [pair.most(layout, a) for a in own]
    if layout.stacked:
        ends = jnp.cumsum(widths[0], axis=0)
        starts, whole = [ends - widths[0]], ends[-1]
    else:
        *starts, whole = itertools.accumulate(widths, initial=jnp.zeros_like(lanes.t))
    total = whole if total is None else total
    t, target = lanes.t + wait / total, choice * total

    reaction = jnp.full_like(lanes.reaction, layout.none)
    for j, (start, a) in enumerate(zip(starts, own, strict=True)):
        fires = (start <= target) & (target < start + a)
        if layout.stacked:
            reaction = jnp.where(fires, np.arange(layout.none)[:, None], layout.none).min(axis=0)
        else:
            reaction = jnp.where(fires, j, reaction)
    if model.structure.varying or model.structure.ruled:
        t = jnp.where(pair.both(layout, valid) & (total < jnp.inf), t, jnp.nan)
    return t, reaction, reaction, (total, t)
