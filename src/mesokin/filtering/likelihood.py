"""The log-likelihood of a forward pass, without the states that a result has as well."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.filtering.filter import FilterPlan, Keep
from mesokin.filtering.forward_pass import ForwardPass, both_passes, forward_pass, status_of
from mesokin.filtering.gradients import doubting_thresholds, unless_failed
from mesokin.filtering.individuals import at_times
from mesokin.filtering.kalman import is_own_pilot
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.substeps import disagree, too_coarse
from mesokin.noise.stepping import FixedSteps
from mesokin.process.status import Status


class FilterLikelihood(NamedTuple):
    """The `totals` of each individual, −∞ for a failure, and their `terms` at each time.

    Attributes:
        roots: For a Kalman filter, arrays whose Jacobian J gives the Fisher information as JᵀJ.
        deviates: Likewise its innovations in standard deviations, or zero where there are none.
            Their derivatives are those of the predicted means alone.
    """

    totals: Float[Array, "*individuals"]
    terms: Float[Array, "*individuals times"]
    status: Int[Array, ""]
    roots: tuple[Array, ...]
    deviates: Float[Array, "*individuals times observables"] | None


def filter_likelihood(
    plan: FilterPlan, problem: FilterProblem, steps: FixedSteps, checked: bool = True
) -> FilterLikelihood:
    """Run the filter and, if it is to be `checked`, see whether its `steps` suffice."""
    plan = plan._replace(keep=Keep.LIKELIHOOD)
    if not checked:
        return likelihood_of(problem, steps, forward_pass(plan, problem, steps), False)
    if is_own_pilot(plan) and steps.dt is None and not steps.reversible:
        done, other = both_passes(plan, problem, steps, steps.for_comparison())
        coarse = disagree(steps, *lax.stop_gradient((done, other)))
        return likelihood_of(problem, steps, done, coarse)
    done = forward_pass(plan, problem, steps)
    return likelihood_of(problem, steps, done, too_coarse(plan, problem, steps, done))


def likelihood_of(
    problem: FilterProblem, steps: FixedSteps, done: ForwardPass, coarse: Bool[Any, ""]
) -> FilterLikelihood:
    """Of a pass, given whether its sub-steps proved too `coarse`."""
    status = status_of(problem, done, steps, coarse)
    terms = doubting_thresholds(problem.model, done.records.log_likelihood)
    totals = terms.sum(axis=1).reshape(problem.data.ts.shape[:-1])
    # Where some data are impossible, the other individuals' likelihoods still hold.
    failed = jnp.where(status == Status.IMPOSSIBLE_DATA, totals == -jnp.inf, status != Status.OK)
    terms = jnp.where(jnp.reshape(failed, (-1, 1)), jnp.nan, terms)
    innovations = done.records.innovations
    return FilterLikelihood(
        totals=unless_failed(totals, failed, (problem.model, problem.observation)),
        terms=at_times(problem, done.individuals, terms),
        status=status,
        roots=() if innovations is None else _roots(*innovations),
        deviates=innovations and at_times(problem, done.individuals, _of_mean(*innovations)),
    )


def _roots(deviates: Array, log_sds: Array) -> tuple[Array]:
    """A normal value with mean m and sd s holds the information dm² / s² + 2 (d log s)²."""
    return (jnp.stack([_of_mean(deviates, log_sds), 2**0.5 * log_sds]),)


def _of_mean(deviates: Array, log_sds: Array) -> Array:
    """The deviates, whose derivatives take the sds as fixed."""
    return deviates * (1 + log_sds - lax.stop_gradient(log_sds))
