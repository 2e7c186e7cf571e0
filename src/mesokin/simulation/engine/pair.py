"""Two runs of nearby networks in step, as the members of a `vmap` with a named axis.

They have one clock and one stream, and either stops where the other does. Each is still a run of
its own network, since neither a further stop nor a candidate that fires nothing changes its law.
Unless the layout is `paired`, every function here returns what it is given.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mesokin.simulation.engine.lanes import Lanes
from mesokin.simulation.engine.layout import ReactionLayout

AXIS = "mesokin_pair"


def of_both(values: Array) -> tuple[Array, ...]:
    """Those of either member. XLA fuses what is done with them, as it would not a reduction."""
    return tuple(jnp.unstack(lax.all_gather(values, AXIS)))


def least(layout: ReactionLayout, values: Array) -> Array:
    return jnp.minimum(*of_both(values)) if layout.paired else values


def most(layout: ReactionLayout, values: Array) -> Array:
    return jnp.maximum(*of_both(values)) if layout.paired else values


def both(layout: ReactionLayout, holds: Array) -> Array:
    return jnp.logical_and(*of_both(holds)) if layout.paired else holds


def in_step(layout: ReactionLayout, lanes: Lanes) -> Lanes:
    """With each pair at the earlier of its times and stops. The later one drops what it drew."""
    if not layout.paired:
        return lanes
    t = least(layout, lanes.t)
    reaction = jnp.where(lanes.t == t, lanes.reaction, layout.none)
    lanes = lanes._replace(t=t, reaction=reaction, stop=least(layout, lanes.stop))
    if (segment := lanes.segment) is None:
        return lanes
    until, halted = least(layout, segment.until), ~both(layout, ~segment.halted)
    return lanes._replace(segment=segment._replace(until=until, halted=halted))
