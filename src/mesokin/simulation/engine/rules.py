"""Variables with a rate rule, between two discontinuities.

A segment lasts at most one Runge-Kutta step of the rules, at fixed counts. Within it each variable
is that step's interpolant, which serves as a piece of an input does: rates that read it are bounded
and thinned, and conditions that read it are located by bounds too, so that none is stepped over.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.network.expression import Call
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.numerics.interval import Interval, enclose, enclose_all, first_change
from mesokin.numerics.runge_kutta import explicit_step
from mesokin.simulation.engine.lanes import Segment, shortest_step
from mesokin.simulation.engine.model import Counts, JumpModel

Ruled = Float[Array, " ruled"]

# A variable has no natural scale: the volume of a bacterium is 1e-15 litres.
_RTOL, _ATOL = 1e-8, 1e-30
# The share of a step to which the flip of a switch is located.
_RESOLUTION = 1e-10
# Rules that read the clock take at least so many steps, lest one pass over a smooth pulse.
_FEWEST_STEPS = 128


class Course(NamedTuple):
    """A variable over one step: a polynomial in the fraction of the step, lowest power first.

    Attributes:
        pace: One over the length of the step.
    """

    start: Array
    end: Array
    pace: Array
    coefficients: tuple[Array, ...]

    def __call__(self, t: ArrayLike) -> Array:
        fraction = jnp.minimum(jnp.maximum((t - self.start) * self.pace, 0.0), 1.0)
        value = self.coefficients[-1]
        for coefficient in reversed(self.coefficients[:-1]):
            value = coefficient + fraction * value
        return value


def places(structure: Structure) -> np.ndarray:
    return np.array([structure.index[name] for name in structure.ruled], int)


def in_counts(model: JumpModel, counts: Counts) -> Ruled:
    """The variables as the counts hold them, which is right at the start of a segment only."""
    structure = model.structure
    return jnp.stack([counts[structure.index[k]] / model.per_unit(k) for k in structure.ruled])


def on_courses(model: JumpModel, state: State) -> Ruled:
    """The variables at the state's time."""
    scope = model.scope(state)
    return jnp.stack([scope[name] for name in model.structure.ruled])


def counts_with(model: JumpModel, counts: Counts, values: Ruled) -> Counts:
    for name, value in zip(model.structure.ruled, values, strict=True):
        here = np.arange(len(counts)) == model.structure.index[name]
        counts = jnp.where(here, value * model.per_unit(name), counts)
    return counts


def counts_at(model: JumpModel, counts: Counts, t: Array, segment: Segment) -> Counts:
    """One lane's counts, with the variables as they are at this time of the segment."""
    return counts_with(model, counts, on_courses(model, State(t, counts, segment.regime)))


def standing(model: JumpModel, state: State, values: Ruled) -> State:
    """With the variables held at these values, which no change of units then rounds."""
    coefficients = jnp.pad(values[None], ((0, 4), (0, 0)))
    return _on(model, state, jnp.array(jnp.inf), coefficients)


def _on(model: JumpModel, state: State, end: Array, coefficients: Array) -> State:
    start = jnp.asarray(state.t, float)
    courses = {
        name: Course(start, end, 1 / (end - start), tuple(own))
        for name, own in zip(model.structure.ruled, coefficients.T, strict=True)
    }
    return state.changed(pieces={**(state.regime.pieces or {}), **courses})


def stepped(
    model: JumpModel, state: State, stride: Array, latest: Array, horizon: Array
) -> tuple[State, Bool[Array, ""], Array]:
    """A `standing` state on the courses of one step; whether that is accurate; the next stride.

    The stride is NaN if no step is short enough to give finite values.
    """
    structure, t = model.structure, jnp.asarray(state.t, float)
    start, shortest = on_courses(model, state), shortest_step(t)

    def velocity(t: Array, values: Ruled) -> Ruled:
        named = dict(zip(structure.ruled, values, strict=True))
        scope = model.scope(state._replace(t=t)).with_known(named)
        return jnp.array([scope.value(law) for law in model.layout.rules], float)

    if not structure.reads(model.layout.rules).isdisjoint({"t", *structure.inputs}):
        stride = jnp.minimum(stride, jnp.abs(horizon) / _FEWEST_STEPS)
    end = jnp.maximum(jnp.minimum(t + stride, latest), t + shortest)
    step = explicit_step(velocity, t, start, end - t)
    allowed = _ATOL + _RTOL * jnp.maximum(jnp.abs(start), jnp.abs(step.end))
    error = jnp.max(jnp.abs(step.error) / allowed)
    finite, least = error < jnp.inf, end <= t + shortest
    accurate = (error <= 1) | (least & finite)

    growth = jnp.where(finite, jnp.clip(0.9 * error**-0.2, 0.1, 5.0), 0.1)
    # A step cut short by a knot or an event says nothing against a longer one.
    following = jnp.maximum(growth * (end - t), jnp.where(accurate & (end >= latest), stride, 0.0))
    a, b, c = step.curvature
    changes = jnp.where(accurate, jnp.stack([step.end - start + a, b - a, c - b, -c]), 0.0)
    state = _on(model, state, end, jnp.concatenate([start[None], changes]))
    return state, accurate, jnp.where(least & ~finite, jnp.nan, following)


def with_ranges(model: JumpModel, segment: Segment, start: Array, end: Array) -> Segment:
    """For a window of time. To bound the courses anew at each firing would be slow."""
    if not model.structure.ruled:
        return segment
    courses = segment.regime.pieces or {}
    ranges = (enclose(courses[name], start, end).bounds for name in model.structure.ruled)
    return segment._replace(ranges=tuple(ranges))


def enclosed(
    model: JumpModel, function: Callable[[State], Array], state: State, segment: Segment, end: Array
) -> Interval:
    """Bounds on a function of the state until the `end`, within the segment's `ranges`."""
    assert segment.ranges is not None

    def at(t: Array, *values: Array) -> Array:
        held = dict(zip(model.structure.ruled, values, strict=True))
        return function(state._replace(t=t).changed(parameters={**state.regime.parameters, **held}))

    return enclose_all(at, Interval(jnp.asarray(state.t), end), *segment.ranges)


def first_flip(model: JumpModel, state: State, switches: Sequence[Call], until: Array) -> Array:
    """Just after the first of the `switches` flips, if one does before `until`; otherwise that."""

    def outcomes(t: Array) -> Array:
        scope = model.scope(state._replace(t=t))
        return jnp.array([scope.value(switch) for switch in switches], float)

    def bounds(start: Array, end: Array) -> Interval:
        return enclose(outcomes, start, end).bounds

    now = jnp.asarray(state.t, float)
    resolution = jnp.maximum(_RESOLUTION * (until - now), shortest_step(until))
    flip = first_change(outcomes, bounds, outcomes(now), (now, until), resolution)
    return jnp.minimum(flip, until)
