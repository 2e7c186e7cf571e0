"""The probability of an event by weighted simulation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.errors import ModelError, UnreliableError
from mesokin.master.initial import mean_molecules, rounded, without_derivative
from mesokin.master.moves import moves_of
from mesokin.network.event import Event
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.network.syntax import format_expression
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.rare import estimate as estimates
from mesokin.rare.estimate import Stop, estimate, half_width, is_reliable
from mesokin.rare.guide import Guide
from mesokin.rare.paths import Experiment
from mesokin.rare.published import Plain
from mesokin.rare.result import Diagnostics, RareEvent
from mesokin.rare.steered import Steered, choose_guide
from mesokin.rare.tally import Tally
from mesokin.rare.target import Clause, Target, clauses_of
from mesokin.rare.weights import Sampler
from mesokin.results.start import Start
from mesokin.results.status import Status, blank_unless_ok, first_failure
from mesokin.simulation.jump import Exact
from mesokin.simulation.layout import layout_of
from mesokin.simulation.runs import Problem

# Every step weighs every reaction, and compiling that takes minutes for more.
MOST_REACTIONS = 200


def sample(
    problem: Problem, event: Expr, method: Steered | Sampler | Exact, stop: Stop
) -> RareEvent:
    """Estimate the probability, first fitting a guide if the method needs one."""
    experiment, spent = _experiment(problem, event), 0.0
    if isinstance(method, Steered):
        if method.guide is None:
            guide, spent, work = _piloted(experiment, event, stop)
            method, stop = Steered(guide), stop._replace(budget=stop.budget - work)
        assert method.guide is not None
        _require_match(method.guide, experiment)
        sampler = method.guide
    else:
        sampler = Plain() if isinstance(method, Exact) else method
    tally = estimate(dataclasses.replace(experiment, sampler=sampler), stop)
    forecast = sampler.forecast if isinstance(sampler, Guide) else np.float64(np.nan)
    *numbers, status = _numbers(tally, stop.rtol, spent, forecast, isinstance(sampler, Guide))
    result = RareEvent(
        *numbers,
        choice=method,
        status=status,
        method=sampler.title,
        condition=format_expression(event),
    )
    if not is_traced(result) and int(status) == Status.UNRELIABLE:
        raise UnreliableError(_complaint(result), result.diagnostics)
    return result.checked()


def _experiment(problem: Problem, event: Expr) -> Experiment:
    structure = problem.net.structure
    if not 0 < len(structure.reactions) <= MOST_REACTIONS:
        raise ModelError(
            f"weighted simulation takes 1 to {MOST_REACTIONS} reactions, and the network has "
            f"{len(structure.reactions)}: use first_passage"
        )
    net = problem.net.extended(events=[Event(event, {}, held_before_start=False)])
    target = _target(lax.stop_gradient((net, problem.start)), clauses_of(structure, event))
    layout = layout_of(net.structure, sparse=False, halts=True)
    return Experiment(dataclasses.replace(problem, net=net), target, Plain(), layout)


@functools.partial(jax.jit, static_argnums=1)
def _target(values: tuple[Network, Start], clauses: tuple[Clause, ...]) -> Target:
    return Target.of(clauses, *starting_point(*values))


@jax.jit
def starting_point(net: Network, start: Start) -> tuple[Kinetics, Float[Array, " species"]]:
    """The kinetics, and the counts at the start or, if that is random, near its mean."""
    kinetics = net.kinetics()
    return kinetics, rounded(kinetics, mean_molecules(kinetics, start))


def _piloted(experiment: Experiment, event: Expr, stop: Stop) -> tuple[Guide, float, float]:
    """A guide, and the firings and the work that it took."""
    known = concrete((experiment, stop))
    if known is None:
        raise ModelError(
            "the guide is fitted to the values, which jit and vmap hide: "
            "estimate once outside them and pass method=result.choice"
        )
    problem, structure = known[0].problem, experiment.layout.structure
    kinetics, start = jax.tree.map(np.asarray, starting_point(problem.net, problem.start))
    # An event of the network's own can tie any species to any other.
    watched = structure.species if len(structure.events) > 1 else structure.reads([event])
    moves = moves_of(structure, watched)
    guide, pilots = choose_guide(known[0], kinetics, moves, start, float(known[1].budget))
    return guide, float(pilots.firings), float(pilots.work)


def _require_match(guide: Guide, experiment: Experiment) -> None:
    shape = (len(experiment.target.clauses), len(experiment.layout.structure.species))
    if not (isinstance(guide, Guide) and guide.suits(*shape)):
        raise ModelError("this is not a guide for this network and event: use Steered()")


@functools.partial(jax.jit, static_argnums=4)
def _numbers(tally: Tally, rtol: Array, spent: Array, forecast: Array, resampled: bool) -> tuple:
    """The fields of a result, from the probability to the diagnostics, and its status."""
    status = first_failure(tally.status, (~is_reliable(tally, resampled), Status.UNRELIABLE))
    log_p, width = blank_unless_ok((tally.log_mean, half_width(tally)), status)
    p, mean = jnp.exp(log_p), jnp.exp(tally.log_mean)
    diagnostics = Diagnostics(
        without_derivative(mean),
        without_derivative(tally.relative_error),
        without_derivative(tally.relative_variance * mean**2),
        tally.runs.astype(int),
        without_derivative(tally.effective_runs),
        without_derivative(tally.largest_share),
        tally.hits.astype(int),
        forecast,
        width <= rtol,
    )
    interval = (p * (1 - width), jnp.minimum(p * (1 + width), jnp.maximum(p, 1.0)))
    firings = (tally.firings + spent).astype(int)
    return p, log_p, p * tally.relative_error, interval, firings, diagnostics, status


def _complaint(result: RareEvent) -> str:
    found = result.diagnostics
    assert found is not None
    if not found.hits:
        cause = f"none of {int(found.runs):,} runs met the event"
    elif not found.relative_error <= estimates.LARGEST_ERROR:
        cause = f"its relative standard error is {float(found.relative_error):.0%}"
    elif isinstance(result.choice, Steered):
        cause = f"one of {int(found.runs)} replicas holds {float(found.largest_share):.0%} of it"
    else:
        cause = f"its effective sample size is only {float(found.effective_runs):.0f}"
    return Status.UNRELIABLE.message.replace(":", f", for {cause}:", 1)
