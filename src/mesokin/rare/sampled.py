"""The probability of an event by sampling: the estimate, its check, and splitting if they fail."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mesokin.errors import ModelError, UnreliableError
from mesokin.network.expression import Expr
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.status import Status, blank_unless_ok, first_failure, raise_if_concrete
from mesokin.rare.estimator.batches import estimate
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision, Sampler
from mesokin.rare.estimator.tally import WeightTally, t_quantile
from mesokin.rare.result import Diagnostics, RareEvent
from mesokin.rare.splitting.check import Claim, RouteCheck, check, cleared
from mesokin.rare.splitting.ensemble import Splitting
from mesokin.rare.steered.choice import Steered, choose_guide
from mesokin.rare.steered.guide import SteeringGuide
from mesokin.rare.wssa import PlainSSA
from mesokin.simulation.ensemble.problem import EnsembleProblem
from mesokin.simulation.exact.room import with_enough_room
from mesokin.simulation.exact.ssa import Exact

# Splitting copies its queues at every stage, so room to spare costs time.
_QUEUE_GROWTH = 4


class _Attempt(NamedTuple):
    """One sampler's estimate, its check if it had one, and the firings that came before it."""

    sampler: Sampler
    tally: WeightTally
    check: RouteCheck | None
    earlier_firings: float


def sample(
    paths: EnsembleProblem,
    event: Expr,
    method: Steered | Sampler | Exact,
    stop: Precision,
    checked: bool,
) -> RareEvent:
    """Estimate the probability, first fitting a guide if the method needs one."""
    room = Exact(queue=method.queue) if isinstance(method, Steered | Exact) else Exact()
    attempt = functools.partial(_sample, paths, event, method, stop, checked)
    return with_enough_room(attempt, room, _QUEUE_GROWTH)


def _sample(
    paths: EnsembleProblem,
    event: Expr,
    method: Steered | Sampler | Exact,
    stop: Precision,
    checked: bool,
    room: Exact,
) -> RareEvent:
    problem = RareProblem.of(paths, event, room.queue)
    if isinstance(method, Steered):
        attempt = _steer(problem, method.guide, stop, checked)
        method = Steered(attempt.sampler, queue=room.queue)  # pyright: ignore[reportArgumentType]
    elif isinstance(method, Exact):
        attempt = _attempt(PlainSSA(), problem, stop, checked)
        method = PlainSSA() if room.queue == Exact().queue else room
    else:
        attempt = _attempt(method, problem, stop, checked)
    *numbers, status = _numbers(attempt, stop.rtol)
    result = RareEvent(
        *numbers,
        choice=method,
        status=status,
        method=attempt.sampler.title,
        condition=format_expression(event),
    )
    if not is_traced(result) and int(status) == Status.UNRELIABLE:
        raise UnreliableError(_complaint(attempt), result.diagnostics)
    return result.checked()


def _attempt(
    sampler: Sampler, problem: RareProblem, stop: Precision, checked: bool, firings: float = 0.0
) -> _Attempt:
    """The estimate and, unless it has no bias to miss a route by or has failed, its check."""
    attempt = _Attempt(sampler, estimate(sampler, problem, stop), None, firings)
    if not (checked and sampler.biased) or concrete(_status(attempt)):
        return attempt
    return attempt._replace(check=check(problem, Claim.of(attempt.tally)))


def _steer(
    problem: RareProblem, guide: SteeringGuide | Splitting | None, stop: Precision, checked: bool
) -> _Attempt:
    """The estimate with a guide or, if that fails and the values are known, by splitting."""
    firings, attempt, guided = 0.0, None, problem.can_be_guided
    kinds = SteeringGuide | Splitting if guided else Splitting
    if guide is not None and not (isinstance(guide, kinds) and guide.suits(problem)):
        raise ModelError("this is not a guide for this network and event: use Steered()")
    if guide is None and not guided and concrete(problem) is None:
        found = check(problem, Claim.rough(problem, jnp.float64(-np.inf)))
        return _attempt(found.splitting, problem, stop, False)
    if guide is None and guided:
        guide, pilots = choose_guide(problem, stop.budget)
        firings = pilots.firings
        stop = stop._replace(budget=stop.budget - pilots.work)
    if guide is not None:
        attempt = _attempt(guide, problem, stop, checked, firings)
        if isinstance(guide, Splitting) or concrete(_status(attempt)) != Status.UNRELIABLE:
            return attempt
    attempt = _split(problem, attempt, stop, firings)
    if attempt is None:
        raise UnreliableError(
            "no path met the event, even when steered towards it: it may be impossible, or the "
            "budget too small"
        )
    return attempt


def _split(
    problem: RareProblem, failed: _Attempt | None, stop: Precision, firings: float
) -> _Attempt | None:
    """The estimate by splitting, if a first look finds the event and the budget allows it."""
    log_estimate, found = jnp.float64(-np.inf), None
    if failed is not None:
        guided, found = lax.stop_gradient((failed.tally, failed.check))
        log_estimate = guided.log_mean
        stop = stop._replace(budget=stop.budget - np.float64(guided.work))
        firings += float(guided.firings)
    if found is None:
        found = check(problem, Claim.rough(problem, log_estimate))
    look = found.tally
    raise_if_concrete(look.status, look)
    if not look.hits or FEWEST_REPLICAS * look.work / look.runs > stop.budget:
        return failed
    split = _attempt(found.splitting, problem, stop, False, firings)
    if failed is None or failed.check is None or _status(split) != Status.UNRELIABLE:
        return split
    # Too noisy to stand by itself, it may still bear out the guide.
    second = cleared(Claim.of(failed.tally), found, split.tally)
    return split if second is None else failed._replace(check=second)


@jit
def _status(attempt: _Attempt) -> Int[Array, ""]:
    sampler, tally, check, _ = attempt
    own = (tally.status, (~sampler.is_reliable(tally), Status.UNRELIABLE))
    checks = () if check is None else (check.tally.status, (check.failed, Status.UNRELIABLE))
    return first_failure(*own, *checks)


@jit
def _numbers(attempt: _Attempt, rtol: Array) -> tuple:
    """The fields of a result, from the probability to the diagnostics, and its status."""
    sampler, tally, check, earlier_firings = attempt
    status, nan = _status(attempt), jnp.float64(jnp.nan)
    error = tally.relative_error if check is None else jnp.hypot(tally.relative_error, check.unseen)
    log_p, width = blank_unless_ok((tally.log_mean, t_quantile(tally.runs - 1) * error), status)
    p, mean = jnp.exp(log_p), jnp.exp(tally.log_mean)
    diagnostics = Diagnostics(
        estimate=without_derivative(mean),
        relative_error=without_derivative(tally.relative_error),
        variance=without_derivative(tally.relative_variance * mean**2),
        runs=tally.runs.astype(int),
        effective_runs=without_derivative(tally.effective_runs),
        largest_share=without_derivative(tally.largest_share),
        hits=tally.hits.astype(int),
        forecast=sampler.forecast if isinstance(sampler, SteeringGuide) else nan,
        check=nan if check is None else jnp.exp(check.tally.log_mean),
        check_error=nan if check is None else check.tally.relative_error,
        converged=width <= rtol,
    )
    interval = (p * (1 - width), jnp.minimum(p * (1 + width), jnp.maximum(p, 1.0)))
    firings = (tally.firings + earlier_firings).astype(int)
    return p, log_p, p * error, interval, firings, diagnostics, status


def _complaint(attempt: _Attempt) -> str:
    sampler, tally, check, _ = attempt
    if check is None:
        cause = sampler.flaw(tally)
    else:
        found, claimed = (float(jnp.exp(x.log_mean)) for x in (check.tally, tally))
        cause = (
            f"its paths miss a route to the event (it gives {claimed:.2g}, and splitting about "
            f"{found:.2g})"
        )
    remedy = "raise the budget" if sampler.resampled else "leave the method to rare_event"
    return f"the estimate by {sampler.title} failed its diagnostics, for {cause}: {remedy}"
