"""The delay equations along time, from a start at which no step is under way."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.deterministic.delays.flow import DelayFlow
from mesokin.deterministic.delays.kernels import all_hold
from mesokin.deterministic.solver.depletion import lifted
from mesokin.deterministic.solver.integrate import Course, integrate
from mesokin.network.kinetics import Kinetics
from mesokin.process.status import Status, first_failure


def follow(
    kinetics: Kinetics, levels: Float[Array, " given"], ts: Float[Array, " times"], **options: Any
) -> Course:
    """As `integrate`, with the network's own species for states. Those not given start at zero."""
    course, structure = with_steps_under_way(kinetics, levels, ts, **options), kinetics.structure
    # What waits is a difference of starts and completions, which their errors can take below zero.
    waiting = np.isin(structure.species, structure.waiting) & ~structure.signed
    return course._replace(states=lifted(course.states[:, : len(waiting)], waiting))


def with_steps_under_way(
    kinetics: Kinetics, levels: Float[Array, " given"], ts: Float[Array, " times"], **options: Any
) -> Course:
    """Likewise, with the states of a `DelayFlow`."""
    flow = DelayFlow.of(kinetics)
    holds = all_hold(flow.kernels)
    status = first_failure((~kinetics.valid, Status.INVALID_VALUES), (~holds, Status.BAD_DELAY))
    start = jnp.pad(levels, (0, len(flow.mass) - len(levels)))
    course = integrate(flow, start, jnp.where(status == Status.OK, ts, jnp.nan), **options)
    return course._replace(status=first_failure(status, course.status))
