"""The score of a path: the derivative of its log-likelihood by the model's numbers.

Each firing adds ∇ log a_j, each holding time takes away ∫ ∇ a_0 dt, and each draw adds the gradient
of its own log-likelihood. For any function f of the path, the derivative of E[f] is then the
covariance of f with the score.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from mesokin.network.named import Named
from mesokin.network.state import State
from mesokin.numerics import streams
from mesokin.simulation.engine.lanes import Lanes, Segment, assigned_in, state_of
from mesokin.simulation.engine.model import Counts, JumpModel


class Score(NamedTuple):
    """The score so far.

    Attributes:
        gradient: Shaped like the model.
        since: The time up to which it is complete.
        assigned: How each parameter that events assign depends on the model, flattened.
    """

    gradient: JumpModel
    since: Float[Array, ""]
    assigned: Float[Array, "assigned size"]


def flat(model: JumpModel) -> Float[Array, " size"]:
    """The numbers of one run's model, or a derivative by them, as a vector."""
    return ravel_pytree(model)[0]


def fresh_score(model: JumpModel, t: Float[Array, ""]) -> Score:
    """The score of one lane that starts at `t`."""
    vector, unflatten = ravel_pytree(model)

    def assigned(vector: Array) -> Array:
        constants = unflatten(vector).numbers.constants
        return jnp.array([constants[name] for name in model.structure.assigned], float)

    return Score(jax.tree.map(jnp.zeros_like, model), t, jax.jacfwd(assigned)(vector))


def accrue(model: JumpModel, lanes: Lanes, until: Array, fired: Int[Array, " lanes"]) -> Score:
    """The score after holding the present counts `until` then, when `fired` fires."""
    fraction = streams.uniform(lanes.stream, 1)
    return model.per_lane(_accrue, lanes.score, lanes.counts, lanes.segment, until, fired, fraction)


def _accrue(
    model: JumpModel,
    score: Score,
    counts: Counts,
    segment: Segment | None,
    until: Array,
    fired: Array,
    fraction: Array,
) -> Score:
    layout, span = model.layout, jnp.maximum(until - score.since, 0.0)
    parameters = assigned_in(segment)

    def propensities(model: JumpModel, parameters: Named, t: Array) -> list[Array]:
        table = [model.tabled(counts)] if layout.sparse else []
        state = _reading_inputs(model, state_of(counts, t, segment))
        return [*model.unrolled(state.changed(parameters=parameters)), *table]

    def log_likelihood(model: JumpModel, parameters: Named) -> Array:
        # Where rates depend on time, their value at a random moment estimates their integral.
        held = propensities(model, parameters, score.since + fraction * span)
        final = propensities(model, parameters, until) if layout.timed else held
        unrolled, tabled = np.split(np.arange(layout.none), [len(layout.unrolled)])
        numbers = [unrolled, tabled] if layout.stacked else [*unrolled, tabled]
        chosen = sum(
            jnp.sum(jnp.where(fired == j, a, 0.0)) for j, a in zip(numbers, final, strict=False)
        )
        return jnp.log(jnp.where(fired == layout.none, 1.0, chosen)) - span * sum(
            map(jnp.sum, held)
        )

    def dormant(model: JumpModel, parameters: Named) -> Array:
        held = propensities(model, parameters, score.since + fraction * span)
        return sum((jnp.sum(jnp.where(a == 0, a, 0.0)) for a in held), jnp.zeros(()))

    # A number that would wake a reaction whose propensity is zero leads to paths that were never
    # sampled, so the score says nothing about it.
    score = _added(model, score, parameters, log_likelihood, dormant, span > 0)
    return score._replace(since=jnp.maximum(score.since, until))


def with_draws(
    model: JumpModel,
    score: Score,
    state: State,
    slopes: Any,
    sources: Callable[[JumpModel, State], Any],
) -> Score:
    """One lane's score after draws from these `sources`, given their `variates.slopes`."""
    state, parameters = _reading_inputs(model, state), state.regime.parameters
    parameters = parameters if isinstance(parameters, Named) else assigned_in(None)
    slopes = jax.tree.leaves(slopes)

    def weighted(weights: list[Array]) -> Callable[[JumpModel, Named], Array]:
        def total(model: JumpModel, parameters: Named) -> Array:
            arguments = jax.tree.leaves(sources(model, state.changed(parameters=parameters)))
            return sum(map(jnp.multiply, weights, arguments), jnp.zeros(()))

        return total

    known = weighted([jnp.where(jnp.isfinite(x), x, 0.0) for x in slopes])
    unknown = weighted([jnp.where(jnp.isfinite(x), 0.0, 1.0) for x in slopes])
    return _added(model, score, parameters, known, unknown, True)


def _reading_inputs(model: JumpModel, state: State) -> State:
    """Without the pieces of inputs, which would hide the model's own from a derivative."""
    pieces = state.regime.pieces or {}
    return state.changed(pieces={name: pieces[name] for name in pieces if name not in model.inputs})


def _added(
    model: JumpModel,
    score: Score,
    parameters: Named,
    log_likelihood: Callable[[JumpModel, Named], Array],
    unscored: Callable[[JumpModel, Named], Array],
    matters: Any,
) -> Score:
    """With the derivative of a `log_likelihood`, and NaN for all that moves what is `unscored`."""

    def derivative(function: Callable[[JumpModel, Named], Array]) -> JumpModel:
        direct, by_assigned = jax.grad(function, (0, 1))(model, parameters)
        if not len(parameters):
            return direct
        indirect = ravel_pytree(model)[1](by_assigned.array @ score.assigned)
        return jax.tree.map(jnp.add, direct, indirect)

    gradient = jax.tree.map(
        lambda total, term, moved: jnp.where((moved != 0) & matters, jnp.nan, total + term),
        score.gradient,
        derivative(log_likelihood),
        derivative(unscored),
    )
    return score._replace(gradient=gradient)
