"""The probability of an event by weighted simulation."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError, UnreliableError
from mesokin.master.initial import mean_molecules, rounded
from mesokin.network.event import Event
from mesokin.network.expression import COMPARISONS, Call, Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.population import Population, Start
from mesokin.process.status import Status, blank_unless_ok, first_failure, raise_if_concrete
from mesokin.rare.bins import waypoints
from mesokin.rare.check import Check, Claim, acquittal, check
from mesokin.rare.estimate import estimate
from mesokin.rare.guide import Guide
from mesokin.rare.paths import Experiment
from mesokin.rare.published import Plain
from mesokin.rare.result import Diagnostics, RareEvent
from mesokin.rare.splitting import Splitting, shares_of
from mesokin.rare.steered import Steered, choose_guide
from mesokin.rare.stopping import FEWEST_REPLICAS, LARGEST_ERROR, Stop, is_reliable
from mesokin.rare.tally import Tally, t_quantile
from mesokin.rare.target import Clause, Target, clauses_of
from mesokin.rare.weights import Sampler
from mesokin.simulation.engine.layout import layout_of
from mesokin.simulation.ensemble.problem import EnsembleProblem
from mesokin.simulation.exact.ssa import Exact

# Every step weighs every reaction, and compiling that takes minutes for more.
MOST_REACTIONS = 200


class _Attempt(NamedTuple):
    """One sampler's estimate, its check if it had one, and the firings that came before it."""

    sampler: Sampler
    tally: Tally
    check: Check | None
    earlier_firings: float


def sample(
    problem: EnsembleProblem,
    event: Expr,
    method: Steered | Sampler | Exact,
    stop: Stop,
    checked: bool,
) -> RareEvent:
    """Estimate the probability, first fitting a guide if the method needs one."""
    experiment = _experiment(problem, event)
    if isinstance(method, Steered):
        attempt = _steer(experiment, method.guide, stop, checked)
        method = Steered(attempt.sampler)  # pyright: ignore[reportArgumentType]
    else:
        sampler = Plain() if isinstance(method, Exact) else method
        attempt = _attempt(experiment, sampler, stop, checked)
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
    experiment: Experiment, sampler: Sampler, stop: Stop, checked: bool, firings: float = 0.0
) -> _Attempt:
    """The estimate and, unless it has no bias to miss a route by or has failed, its check."""
    tally = estimate(dataclasses.replace(experiment, sampler=sampler), stop)
    attempt = _Attempt(sampler, tally, None, firings)
    if not checked or isinstance(sampler, Plain | Splitting) or concrete(_status(attempt)):
        return attempt
    return attempt._replace(check=check(experiment, Claim.of(tally)))


def _steer(
    experiment: Experiment, guide: Guide | Splitting | None, stop: Stop, checked: bool
) -> _Attempt:
    """The estimate with a guide or, if that fails and the values are known, by splitting."""
    firings, attempt = 0.0, None
    if guide is None:
        guide, firings, work = _piloted(experiment, stop)
        stop = stop._replace(budget=stop.budget - work)
    if guide is not None:
        _require_match(guide, experiment)
        attempt = _attempt(experiment, guide, stop, checked, firings)
        if isinstance(guide, Splitting) or concrete(_status(attempt)) != Status.UNRELIABLE:
            return attempt
    attempt = _split(experiment, attempt, stop, firings)
    if attempt is None:
        raise UnreliableError(
            "no path met the event, even when steered towards it: it may be impossible, or the "
            "budget too small"
        )
    return attempt


def _split(
    experiment: Experiment, failed: _Attempt | None, stop: Stop, firings: float
) -> _Attempt | None:
    """The estimate by splitting, if a first look finds the event and the budget allows it."""
    log_estimate, budget, found = jnp.float64(-np.inf), np.float64(stop.budget), None
    if failed is not None:
        guided, found = lax.stop_gradient((failed.tally, failed.check))
        log_estimate, budget = guided.log_mean, budget - np.float64(guided.work)
        firings += float(guided.firings)
    if found is None:
        found = check(experiment, Claim.rough(experiment, log_estimate))
    look = found.tally
    raise_if_concrete(look.status, look)
    if not look.hits or FEWEST_REPLICAS * look.work / look.runs > budget:
        return failed
    split = _attempt(experiment, found.splitting, stop._replace(budget=budget), False, firings)
    if failed is None or failed.check is None or _status(split) != Status.UNRELIABLE:
        return split
    # Too noisy to stand by itself, it may still bear out the guide.
    cleared = acquittal(Claim.of(failed.tally), found, split.tally)
    return split if cleared is None else failed._replace(check=cleared)


def _experiment(problem: EnsembleProblem, event: Expr) -> Experiment:
    structure = problem.net.structure
    if not 0 < len(structure.reactions) <= MOST_REACTIONS:
        raise ModelError(
            f"weighted simulation takes 1 to {MOST_REACTIONS} reactions, and the network has "
            f"{len(structure.reactions)}: use first_passage"
        )
    thresholds: dict[str, float] = {}
    event = _with_named_thresholds(event, thresholds)
    ending = Event(event, {}, held_before_start=False)
    net = problem.net.extended(parameters=thresholds, events=[ending])
    values = lax.stop_gradient((net, problem.start))
    target, stops = _targets(values, clauses_of(net.structure, event), waypoints(structure))
    layout = layout_of(net.structure, sparse=False, halts=True)
    return Experiment(dataclasses.replace(problem, net=net), target, stops, Plain(), layout)


def _with_named_thresholds(expr: Expr, thresholds: dict[str, float]) -> Expr:
    """The condition with parameters for the numbers that it compares with, noted in `thresholds`.

    A new threshold is then a new value, and compiles nothing.
    """
    if not isinstance(expr, Call):
        return expr
    args = []
    for arg in expr.args:
        if expr.op in COMPARISONS and isinstance(arg, float):
            name = f"rare_event_threshold_{len(thresholds)}"
            thresholds[name], arg = arg, name
        args.append(_with_named_thresholds(arg, thresholds))
    return Call(expr.op, tuple(args))


@functools.partial(jit, static_argnums=(1, 2))
def _targets(
    values: tuple[Network, Start], clauses: tuple[Clause, ...], stops: tuple[Clause, ...]
) -> tuple[Target, Target | None]:
    """The levels of the event, and those of the waypoints."""
    start = starting_point(*values)
    return Target.of(clauses, *start), Target.of(stops, *start) if stops else None


@jit
def starting_point(net: Network, start: Population) -> tuple[Kinetics, Float[Array, " species"]]:
    """The kinetics, and the counts at the start or, if that is random, near its mean."""
    kinetics = net.kinetics()
    return kinetics, rounded(kinetics, mean_molecules(kinetics, start))


def _piloted(experiment: Experiment, stop: Stop) -> tuple[Guide | None, float, float]:
    """A guide, and the firings and the work that it took."""
    known = concrete((experiment, stop))
    if known is None:
        raise ModelError(
            "the guide is fitted to the values, which jit and vmap hide: "
            "estimate once outside them and pass method=result.choice"
        )
    problem = known[0].problem
    kinetics, start = jax.tree.map(np.asarray, starting_point(problem.net, problem.start))
    guide, pilots = choose_guide(known[0], kinetics, start, float(known[1].budget))
    return guide, float(pilots.firings), float(pilots.work)


def _require_match(guide: Guide | Splitting, experiment: Experiment) -> None:
    shape = (len(experiment.target.clauses), len(experiment.layout.structure.species))
    if isinstance(guide, Splitting):
        suits = len(guide.emphasis) == len(shares_of(experiment))
    else:
        suits = isinstance(guide, Guide) and guide.suits(*shape)
    if not suits:
        raise ModelError("this is not a guide for this network and event: use Steered()")


@jit
def _status(attempt: _Attempt) -> Int[Array, ""]:
    sampler, tally, check, _ = attempt
    own = (tally.status, (~is_reliable(tally, sampler.resampled), Status.UNRELIABLE))
    checks = () if check is None else (check.tally.status, (check.failed, Status.UNRELIABLE))
    return first_failure(*own, *checks)


@jit
def _numbers(attempt: _Attempt, rtol: Array) -> tuple:
    """The fields of a result, from the probability to the diagnostics, and its status."""
    (sampler, tally, check, spent), status = attempt, _status(attempt)
    nan = jnp.float64(jnp.nan)
    error = tally.relative_error if check is None else jnp.hypot(tally.relative_error, check.unseen)
    log_p, width = blank_unless_ok((tally.log_mean, t_quantile(tally.runs - 1) * error), status)
    p, mean = jnp.exp(log_p), jnp.exp(tally.log_mean)
    diagnostics = Diagnostics(
        without_derivative(mean),
        without_derivative(tally.relative_error),
        without_derivative(tally.relative_variance * mean**2),
        tally.runs.astype(int),
        without_derivative(tally.effective_runs),
        without_derivative(tally.largest_share),
        tally.hits.astype(int),
        sampler.forecast if isinstance(sampler, Guide) else nan,
        nan if check is None else jnp.exp(check.tally.log_mean),
        nan if check is None else check.tally.relative_error,
        width <= rtol,
    )
    interval = (p * (1 - width), jnp.minimum(p * (1 + width), jnp.maximum(p, 1.0)))
    firings = (tally.firings + spent).astype(int)
    return p, log_p, p * error, interval, firings, diagnostics, status


def _complaint(attempt: _Attempt) -> str:
    sampler, tally, check, _ = attempt
    if check is not None:
        found, claimed = (float(jnp.exp(x.log_mean)) for x in (check.tally, tally))
        cause = (
            f"its paths miss a route to the event (it gives {claimed:.2g}, and splitting about "
            f"{found:.2g})"
        )
    elif not tally.hits:
        cause = f"none of {int(tally.runs):,} runs met the event"
    elif not tally.relative_error <= LARGEST_ERROR:
        cause = f"its relative standard error is {float(tally.relative_error):.0%}"
    elif sampler.resampled:
        cause = f"one of {int(tally.runs)} replicas holds {float(tally.largest_share):.0%} of it"
    else:
        cause = f"its effective sample size is only {float(tally.effective_runs):.0f}"
    remedy = "raise the budget" if sampler.resampled else "leave the method to rare_event"
    return f"the estimate by {sampler.title} failed its diagnostics, for {cause}: {remedy}"
