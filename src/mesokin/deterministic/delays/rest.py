"""Delayed steps at rest, where those under way are the starts times the mean wait.

Completing them in proportion to their number gives ordinary rate equations with the same steady
states and conserved totals. Their stability is another matter, which `characteristic` settles.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from mesokin.deterministic.bursts import Law
from mesokin.deterministic.delays import characteristic
from mesokin.deterministic.delays.course import with_steps_under_way
from mesokin.deterministic.delays.kernels import all_hold, kernels_of, outcomes
from mesokin.deterministic.delays.transit import (
    completing,
    extended,
    hazards,
    in_transit,
    per_firing,
    whole_law,
    with_transit,
)
from mesokin.deterministic.steady.relaxation import (
    Balance,
    Levels,
    held_steady,
    is_linear,
    relax_to_steady_state,
)
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure, read_by
from mesokin.network.subsystem import Subsystem, non_accumulating, subsystem
from mesokin.numerics.linalg import inverse
from mesokin.process.status import Status, first_failure

# The basin is the one that the delay equations are in after so many of the longest delay.
_DELAYS_FOLLOWED, _RTOL, _MOST_STEPS = 30.0, 1e-5, 5000


@dataclasses.dataclass(frozen=True, eq=False)
class _Completions(Function):
    """Of the steps `under_way` at rest. Its module has a rule for the delay, and any pace."""

    under_way: str
    starts: Law
    hazards: tuple[Law, ...]

    def __call__(self, values: Any) -> Array:
        rule, pace = values.modules[self.index]
        completed, wait = outcomes(rule, sum(map(values.value, self.hazards), jnp.zeros(())))
        if pace is None:
            return values[self.under_way] * completed / wait
        starts = values.value(self.starts)
        return starts * completed + pace * (values[self.under_way] - starts * wait)


@functools.lru_cache(maxsize=128)
def _resting(structure: Structure) -> Structure:
    counted, reactions = with_transit(structure), []
    for index, j in enumerate(structure.steps, len(structure.functions)):
        starts, removal = whole_law(structure.reactions[j], per_firing(j)), hazards(structure, j)
        reads = in_transit(j), *(name for law in (starts, *removal) for name in read_by(law))
        law = _Completions(index, None, reads, in_transit(j), starts, removal)
        reactions.append(completing(structure, j, law))
    return dataclasses.replace(counted, reactions=(*counted.reactions, *reactions))


def resting(kinetics: Kinetics, pace: Array | None = None) -> tuple[Kinetics, Subsystem]:
    """Ordinary equations with the same steady states, and those of their species that settle.

    Args:
        pace: The rate at which the steps under way settle, if not that of their delay. A tiny
            delay would leave a Jacobian with no digits for anything else.
    """
    structure, rules = kinetics.structure, []
    for j, kernel in zip(structure.steps, kernels_of(kinetics), strict=True):
        rule = kernel.rule() if hazards(structure, j) else (kernel.mean, jnp.ones(()))
        rules.append((rule, pace))
    ordinary = extended(kinetics, _resting(structure))
    ordinary = dataclasses.replace(ordinary, modules=(*kinetics.modules, *rules))
    names = (*non_accumulating(structure), *map(in_transit, structure.steps))
    return ordinary, subsystem(ordinary.structure, names)


def with_steps(kinetics: Kinetics, levels: Levels) -> Levels:
    """Steady levels, and then the steps that are under way there."""
    starts, removal = characteristic.starts_and_hazards(kinetics, levels)
    rules = (kernel.rule() for kernel in kernels_of(kinetics))
    waits = [outcomes(rule, hazard)[1] for rule, hazard in zip(rules, removal, strict=True)]
    return jnp.concatenate([levels, starts * jnp.stack(waits)])


def _pace(kinetics: Kinetics, levels: Levels) -> Array:
    """A rate of the network's own, which adds no stiffness to it."""
    response = characteristic.Response.at(kinetics, levels)
    fastest = response.fastest_rate
    return jnp.where(fastest > 0, fastest, 1 / sum(kernel.mean for kernel in response.kernels))


def relax(kinetics: Kinetics) -> tuple[Levels, Int[Array, ""]]:
    """The steady levels that the initial ones lead to, and a status. They have no derivative."""
    kinetics = lax.stop_gradient(kinetics)
    (ordinary, moving), kernels = resting(kinetics), kernels_of(kinetics)
    start = ordinary.initial_levels
    # A linear network has one basin, and no delay makes it oscillate.
    if nonlinear := not is_linear(kinetics.structure):
        ts = _DELAYS_FOLLOWED * jnp.stack([kernel.mean for kernel in kernels]).max(keepdims=True)
        course = with_steps_under_way(kinetics, start, ts, rtol=_RTOL, max_steps=_MOST_STEPS)
        reached = moving.mask & (course.status == Status.OK)
        start = jnp.where(reached, course.states[0, : len(start)], start)
    levels, status = relax_to_steady_state(ordinary, moving, State.initial(start))
    levels = levels[: len(kinetics.initial)]
    if nonlinear:
        oscillates = (status == Status.OK) & ~is_stable(kinetics, levels)
        status = first_failure(status, (oscillates, Status.NO_REST))
    return levels, first_failure((~all_hold(kernels), Status.BAD_DELAY), status)


def held(kinetics: Kinetics, levels: Levels, status: ArrayLike) -> Levels:
    """Steady `levels`, with the derivative that keeps them so."""
    fixed = lax.stop_gradient((kinetics, levels))
    (ordinary, moving), every = resting(kinetics, _pace(*fixed)), with_steps(*fixed)
    return held_steady(ordinary, moving, ordinary.at_start, every, status)[: len(levels)]


def slowest_rate(kinetics: Kinetics, levels: Levels) -> Array:
    """Less than the rate of any slow return to these steady levels. It has no derivative."""
    kinetics, levels = lax.stop_gradient((kinetics, levels))
    (ordinary, moving) = resting(kinetics, _pace(kinetics, levels))
    every = with_steps(kinetics, levels)
    pick, link = moving.coordinates_at(every)
    slopes = Balance(ordinary, ordinary.at_start).slopes(every)
    means = sum(kernel.mean for kernel in kernels_of(kinetics))
    return 1 / (jnp.abs(inverse(pick @ slopes @ link)).sum() + means)


def is_stable(kinetics: Kinetics, levels: Levels) -> Bool[Array, ""]:
    """Whether the delay equations return to this isolated steady state after any small push."""
    return growing_roots(kinetics, levels)[0] == 0


def growing_roots(kinetics: Kinetics, levels: Levels) -> tuple[Array, Array]:
    """See `characteristic.growing_roots`."""
    response = lax.stop_gradient(characteristic.Response.at(kinetics, levels))
    return characteristic.growing_roots(response, slowest_rate(kinetics, levels))
