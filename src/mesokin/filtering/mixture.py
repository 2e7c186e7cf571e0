"""Gaussian filters for cells that differ: one for each node of each individual, and their mixture.

Nodes are mixed at the times of the data, since each may cut the time between them differently.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int

from mesokin.filtering.adaptive import Rule, placed, rule_at
from mesokin.filtering.filter import FilterPlan, Keep, Record
from mesokin.filtering.individuals import Individual
from mesokin.filtering.kalman import pilot_of
from mesokin.filtering.loops import scan_needed
from mesokin.filtering.problem import FilterProblem, runs_in_turn
from mesokin.network.network import Network
from mesokin.noise.cells import NEGLIGIBLE, Values, lacks_counts, unless_failed
from mesokin.noise.mixture import as_cells, own_start
from mesokin.noise.stepping import FixedSteps
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.gaussian import mixture
from mesokin.process.quadrature import alike
from mesokin.process.status import Status, first_failure

# The plain pass over a problem, which gives its individuals, records and statuses.
Follow = Callable[[FilterPlan, FilterProblem, FixedSteps], Any]

# What the rougher rule may be off by: in an individual's log-likelihood, and in that of its data up
# to any time. The rule itself is then off by about the square.
_TOLERANCE, _ON_THE_WAY = 5e-3, 5e-2


@filter_jit
def mixed_pass(
    follow: Follow,
    plan: FilterPlan,
    problem: FilterProblem,
    steps: FixedSteps,
    individuals: Individual,
) -> tuple[Record, Int[Array, " individuals"]]:
    """The records in the rows of the `individuals`. Their history is the smoothed moments."""
    spare = individuals.blocks.spare[:, 0, 0]

    def each(_: None, item: tuple[Individual, Array]) -> tuple[None, tuple[Record, Array]]:
        individual, spare = item
        number = jnp.where(spare, 0, individual.number)
        record, status = _mixed(follow, plan, _alone(problem, number), steps)
        terms = jnp.where(spare, 0.0, record.log_likelihood)
        return None, (_in_rows(individual, record._replace(log_likelihood=terms)), status)

    return scan_needed(steps, each, None, (individuals, spare), spare)[1]


def _alone(problem: FilterProblem, number: Array) -> FilterProblem:
    data, key = problem.data, problem.key
    data = jax.tree.map(lambda x: x[number], data) if data.ts.ndim > 1 else data
    key = None if key is None else jax.random.fold_in(key, number)
    return dataclasses.replace(problem, data=data, key=key)


def _in_rows(individual: Individual, by_time: Record) -> Record:
    """A row that ends at no time of the data shows the next that does, and has no term."""
    rows, places = jnp.arange(len(individual.rows.number)), individual.places
    places = jnp.arange(len(individual.ts)) if places is None else places
    following = jnp.minimum(jnp.sum(places < rows[:, None], axis=1), len(places) - 1)
    record = jax.tree.map(lambda x: x[following], by_time)
    own = (places[following] == rows) & ~individual.rows.spare
    return record._replace(
        log_likelihood=jnp.where(own, record.log_likelihood, 0.0),
        innovations=jax.tree.map(lambda x: x * own[:, None], record.innovations),
    )


def _mixed(
    follow: Follow, plan: FilterPlan, problem: FilterProblem, steps: FixedSteps
) -> tuple[Record, Int[Array, ""]]:
    """Of one individual, at its times."""
    net, quadrature = problem.model, steps.quadrature
    assert isinstance(net, Network)
    assert quadrature is not None
    pilot = pilot_of(plan, problem)._replace(keep=Keep.LIKELIHOOD)
    fixed = jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.Array) else x, problem)

    def piloted(rule: Rule) -> Float[Array, "nodes times"]:
        return _over_nodes(follow, pilot, fixed, steps.flexible(), rule)[0].log_likelihood

    placement = placed(functools.partial(_rule, fixed), net, quadrature, piloted)
    rule = _rule(problem, quadrature, placement)
    records, statuses = _over_nodes(follow, plan, problem, steps, rule)
    record = _mixture(rule.log_weights[0], records)

    # The noise of particles would hide the error of the rule.
    terms = piloted(lax.stop_gradient(rule)) if plan.method.random else records.log_likelihood
    coarse = _too_coarse(*lax.stop_gradient((rule.log_weights, terms)))
    coarse |= lacks_counts(fixed.model, quadrature)
    lost = jnp.where(statuses == Status.OK, 0.0, jnp.exp(rule.log_weights[0]))
    status = first_failure((lost.sum() > NEGLIGIBLE, statuses[jnp.argmax(lost)]))
    # A divergence shows in the terms alone, as more sub-steps may mend it.
    terms = record.log_likelihood * jnp.where(status == Status.OK, 1.0, jnp.nan)
    short = first_failure((coarse & (status == Status.OK), Status.TOO_FEW_NODES))
    record = record._replace(log_likelihood=terms, status=jnp.full(len(terms), short))
    return record, jnp.where(status == Status.DIVERGED, Status.OK, status)


def _rule(problem: FilterProblem, *choices: Any) -> Rule:
    """Whose values are each node's own, and any that it had while it came to rest."""
    assert isinstance(problem.model, Network)
    rule, rest = rule_at(problem.model, *choices), problem.rest
    earlier = None if rest is None or rest.net is None else rule_at(rest.net, *choices).values
    return rule._replace(values=(rule.values, earlier))


def _over_nodes(
    follow: Follow, plan: FilterPlan, problem: FilterProblem, steps: FixedSteps, rule: Rule
) -> tuple[Record, Int[Array, " nodes"]]:
    """A node that fails gives the data no chance."""
    assert isinstance(problem.model, Network)
    problem = dataclasses.replace(problem, model=alike(problem.model), own=problem.carried)
    one = functools.partial(unless_failed, functools.partial(_node, follow, plan), (problem, steps))
    in_turn = plan.method.random or runs_in_turn(len(problem.states))
    records, statuses = lax.map(one, rule.values) if in_turn else jax.vmap(one)(rule.values)
    terms = jnp.where(statuses[:, None] == Status.OK, records.log_likelihood, -jnp.inf)
    return records._replace(log_likelihood=terms), statuses


def _node(
    follow: Follow,
    plan: FilterPlan,
    shared: tuple[FilterProblem, FixedSteps],
    values: tuple[Values, Values | None],
) -> tuple[Record, Int[Array, ""]]:
    problem, steps = shared
    assert isinstance(problem.model, Network)
    model = problem.model.set(values[0])
    start = as_cells(own_start(problem.rest or problem.start, values[1]), model)
    problem = dataclasses.replace(problem, model=model, start=start, rest=None)
    individual, record, status = jax.tree.map(lambda x: x[0], follow(plan, problem, steps))
    if plan.keep == Keep.HISTORY:
        system = plan.system(problem, steps, individual)
        record = record._replace(
            history=plan.method.smooth(system, record.history, individual.rows)
        )
    status = first_failure(status, (~(record.log_likelihood.sum() < jnp.inf), Status.DIVERGED))
    places = slice(len(individual.ts)) if individual.places is None else individual.places
    return jax.tree.map(lambda x: x[places], record._replace(status=None)), status


def _mixture(log_weights: Float[Array, " nodes"], records: Record) -> Record:
    """At each time the nodes are weighted by the data so far."""
    joint = log_weights[:, None] + jnp.cumsum(records.log_likelihood, axis=1)
    totals, after = special.logsumexp(joint, axis=0), jax.nn.softmax(joint, axis=0)
    earlier = jnp.append(0.0, totals[:-1])
    mixed = Record(jnp.where(earlier == -jnp.inf, 0.0, totals - earlier))
    likeliest = jnp.argmax(joint[:, -1])
    mixed = mixed._replace(
        ess=None if records.ess is None else jnp.sum(after * records.ess, axis=0),
        innovations=jax.tree.map(lambda x: x[likeliest], records.innovations),
        visited=None if records.visited is None else records.visited[likeliest],
    )
    if records.filtered is None:
        return mixed
    alive = jnp.where(records.log_likelihood[:, 0] == -jnp.inf, -jnp.inf, log_weights)
    before = jnp.column_stack([jax.nn.softmax(alive), after[:, :-1]])
    each_time = jax.vmap(mixture, 1)
    return mixed._replace(
        filtered=each_time(after, *records.filtered),
        predicted=each_time(before, *records.predicted),
        residuals=jax.vmap(_residuals, 1)(before, records.residuals),
        history=records.history and jax.vmap(mixture, (None, 1, 1))(after[:, -1], *records.history),
    )


def _residuals(weights: Float[Array, " nodes"], residuals: Float[Array, "nodes n"]) -> Array:
    """The normal scores of the data under the mixture, each from its nearer tail."""
    missing = jnp.isnan(residuals)
    below, above = (weights @ special.ndtr(x * jnp.where(missing, 0.0, residuals)) for x in (1, -1))
    scores = special.ndtri(jnp.maximum(jnp.minimum(below, above), 1e-300))
    return jnp.where(missing.any(axis=0), jnp.nan, jnp.where(below < above, scores, -scores))


def _too_coarse(
    log_weights: Float[Array, "2 nodes"], terms: Float[Array, "nodes times"]
) -> Bool[Array, ""]:
    so_far = jnp.pad(jnp.cumsum(terms, axis=1), ((0, 0), (1, 0)))
    fine, rough = special.logsumexp(log_weights[:, :, None] + so_far, axis=1)
    errors = jnp.where(fine == rough, 0.0, jnp.abs(rough - fine))
    return (errors[-1] > _TOLERANCE) | (errors.max() > _ON_THE_WAY)
