"""The mean time until a condition holds."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mesokin.errors import ModelError, TooLargeError, UnreliableError, listing
from mesokin.master import passage
from mesokin.master.condition import as_condition
from mesokin.master.equation import MasterEquation
from mesokin.master.task import Goal, Task
from mesokin.network.network import Network
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by, without_derivative
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_key, require_network
from mesokin.process.population import Population, Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.status import Status, blank_unless_ok
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision
from mesokin.rare.estimator.tally import t_quantile
from mesokin.rare.event import as_stop, inspect
from mesokin.simulation.ensemble.weights import require_lineage
from mesokin.simulation.exact.room import with_enough_room
from mesokin.simulation.exact.ssa import Exact
from mesokin.switches import flux, horizon, waiting
from mesokin.switches.horizon import Trial, WeightedEnsemble
from mesokin.switches.result import PassageTime
from mesokin.switches.waiting import Pilot, Question, Waiting

Method: TypeAlias = MasterEquation | WeightedEnsemble | Exact | Waiting
# The time, its standard error, its interval and the firings.
Fields: TypeAlias = tuple[Array, Array, tuple[Array, Array], Array]

_FULL = Goal(passage.TOLERANCE)
# About what sampling would take: some seconds for each solve.
_CHEAP = _FULL._replace(most_states=200_000, most_work=2e10)
# Runs with more firings than this are better split. The variance of a score grows with them, so for
# a gradient that is so much sooner.
_LONG_RUN, _LONG_SCORED_RUN = 3e5, 1e3
_QUEUE_GROWTH = 4


def mean_passage_time(
    net: Network,
    condition: str,
    *,
    key: PRNGKeyArray | None = None,
    rtol: float = 0.05,
    budget: float = 2e9,
    n: int | None = None,
    method: Method | None = None,
    start: Start = None,
    sampling: Sampling | None = None,
) -> PassageTime:
    """The mean time until a condition on species first holds, such as that of a switch.

    ```python
    mean_passage_time(net, "B - A >= 30", key=key).time
    ```

    Gradients flow through `time`. An estimate that fails its tests raises an `UnreliableError`.

    Args:
        net: The network.
        condition: What to wait for, such as `"P >= 80"` or `"X <= 0 or Y > 5"`.
        key: A JAX random key, which sampling needs.
        rtol: Sampling aims for a 95% interval within this fraction of the estimate.
        budget: It spends no more than about this many firings.
        n: A number of runs, or of a weighted ensemble's replicas, in place of `rtol`.
        method: By default `MasterEquation()` if it is cheap, plain simulation by `Exact()` if runs
            soon pass, and otherwise `WeightedEnsemble()`. Under `jit` and `vmap`, pass an earlier
            result's `choice`.
        start: Where to start, if not from the initial values.
        sampling: Cells that divide are followed as a `"lineage"`, which is the only choice.
    """
    require_network(net)
    _require_suited(net, method)
    require_lineage(sampling, net.structure, "a passage time")
    event, stop = as_condition(net.structure, condition), as_stop(rtol, budget, n)
    start, condition = Population.of(start), format_expression(event)
    key = None if key is None else as_key(key)
    if start.start is None and not net.structure.varied:
        warn_if_totals_round(net)

    holds, (possible, nearest) = inspect(net, event, start)
    if holds or not possible:
        time = jnp.float64(0.0) if holds else np.inf + no_derivative_by(net)
        return _certain(time, 0.0, jnp.int32(Status.OK), None, "inspection", condition)
    if isinstance(method, MasterEquation):
        task = passage.pose(net, start, event, method.states)
        return _solved(task, _FULL, method, nearest, condition)
    if method is None:
        task = None
        with contextlib.suppress(ModelError):
            task = passage.pose(net, start, event, None)
        with contextlib.suppress(TooLargeError):
            if task is not None:
                goal = _FULL if key is None else _CHEAP
                return _solved(task, goal, MasterEquation(), nearest, condition)
    if key is None:
        raise ModelError("this time has to be sampled: pass key=jax.random.key(0)")
    return _sampled(Question(net, start, key, condition), method, stop)


def _require_suited(net: Network, method: Any) -> None:
    if not (method is None or isinstance(method, Method)):
        raise ModelError(
            f"method must be MasterEquation(), WeightedEnsemble() or Exact(), not {method!r}"
        )
    features.require(net.structure, features.SIMULATION)
    if isinstance(method, WeightedEnsemble):
        features.require(net.structure, features.SPLIT_PASSAGE)
        span = concrete(method.horizon)
        is_number = isinstance(span, numbers.Real) or getattr(span, "shape", None) == ()
        if span is not None and not (is_number and 0 < float(span) < np.inf):
            raise ModelError(f"horizon must be a positive time, not {span!r}")


def _solved(
    task: Task, goal: Goal, method: MasterEquation, toward: np.ndarray | None, condition: str
) -> PassageTime:
    states, found = passage.mean_passage(task, goal, method.states, toward)
    time, error, status = found[:3]
    return _certain(time, error, status, MasterEquation(states), "master equation", condition)


def _certain(
    time: Array, error: Any, status: Array, choice: Any, method: str, condition: str
) -> PassageTime:
    fields: Fields = _bounded(time, error)
    return PassageTime(*fields, choice, status, method, condition).checked()


@jit
def _bounded(time: Array, error: Array) -> Fields:
    none = jnp.where(jnp.isnan(time), jnp.nan, 0.0)
    return time, none, (time, time * (1 + error)), jnp.zeros((), int)


@jit
def _estimated(
    time: Array, error: Array, firings: Array, status: Int[Array, ""], runs: Any
) -> Fields:
    time, error = blank_unless_ok((time, error), status)
    factor = jnp.exp(t_quantile(runs - 1.0) * error)
    return (
        time,
        without_derivative(time * error),
        (time / factor, time * factor),
        firings.astype(int),
    )


def _sampled(question: Question, method: Method | None, stop: Precision) -> PassageTime:
    if isinstance(method, Waiting):
        return _waited(question, method, stop)
    if isinstance(method, WeightedEnsemble) and method.splitting is not None:
        return _split(question, method, stop)[0].checked()
    if (values := concrete(question[:3])) is None:
        raise ModelError(
            "the method is tuned to the values, which jit and vmap hide: "
            "estimate once outside them and pass method=result.choice"
        )
    known = Question(*values, question.condition)
    exact, most = method if isinstance(method, Exact) else Exact(), waiting.most_firings(stop)
    if isinstance(method, WeightedEnsemble):
        first = waiting.pilot(known, exact, 10.0)
        return _by_splitting(question, known, method, stop, first)

    first, failure = None, ""
    if method is None and not features.refusal(question.net.structure, features.SPLIT_PASSAGE):
        enough = _LONG_SCORED_RUN if is_traced(question.net) else _LONG_RUN
        first = waiting.pilot(known, exact, min(enough, most))
        try:
            if not first.finished or first.firings > enough:
                return _by_splitting(question, known, WeightedEnsemble(), stop, first)
        except UnreliableError as error:
            failure = f", and {error.cause}"
    last = waiting.pilot(known, exact, most, first)
    if not last.finished:
        raise UnreliableError(
            f"{np.mean(last.times == np.inf):.0%} of the runs had not met the condition after a "
            f"time of {last.t_max:.3g} and {last.firings:.2g} firings each{failure}: raise the "
            "budget, or check that every cell can meet it"
        )
    return _waited(question, last.choice(stop, exact), stop)


def _waited(question: Question, choice: Waiting, stop: Precision) -> PassageTime:
    *found, status = waiting.wait(question, choice)
    fields: Fields = _estimated(*found, status, choice.n)
    result = PassageTime(*fields, choice, status, "simulation", question.condition)
    if not is_traced(result) and int(status) == Status.UNRELIABLE:
        raise UnreliableError(
            "a few runs take so much longer than the others that they decide the mean, which may "
            "be infinite: use first_passage to see the times"
        )
    return result.checked()


def _split(
    question: Question, choice: WeightedEnsemble, stop: Precision
) -> tuple[PassageTime, flux.Flux]:
    found = flux.measure(choice.splitting, choice.problem(question), stop)
    status, tally = flux.verdict(choice.splitting, found), found.tally
    fields: Fields = _estimated(
        jnp.exp(found.log_time), found.error, tally.firings, status, tally.runs
    )
    return PassageTime(*fields, choice, status, "weighted ensemble", question.condition), found


def _by_splitting(
    question: Question, known: Question, method: WeightedEnsemble, stop: Precision, first: Pilot
) -> PassageTime:
    attempt = functools.partial(_settled, question, known, stop, first)
    return with_enough_room(attempt, method, _QUEUE_GROWTH)


def _settled(
    question: Question, known: Question, stop: Precision, first: Pilot, method: WeightedEnsemble
) -> PassageTime:
    """With a horizon that doubles until the cells settle within it, unless the user gave one."""
    if not (fixed := method.horizon is not None):
        method = dataclasses.replace(
            method, horizon=horizon.first_horizon(known.net, first.pace or 1.0)
        )
    trial = horizon.explore(known, method, float(stop.budget), fixed)
    choice = trial.refined(1)
    while not trial.is_brief and trial.work + trial.least_work <= stop.budget:
        result, found = _split(question, choice, stop._replace(budget=stop.budget - trial.work))
        found = concrete(found)
        assert found is not None
        trial = Trial(choice, found, trial.work + float(found.tally.work))
        if concrete(result.status) != Status.UNRELIABLE:
            result = result.checked()
            if unseen := horizon.unseen_reactions(known, trial):
                raise _failure(trial, unseen)
            return result
        if fixed or found.settled:
            break
        choice = trial.refined(2)
    raise _failure(trial)


def _failure(trial: Trial, unseen: Sequence[str] = ()) -> UnreliableError:
    found, span = trial.flux, f"a horizon of {trial.horizon:.3g}"
    remedy = "raise the budget or the horizon"
    if unseen:
        flaw = (
            f"{listing(unseen)} hardly fires within {span} but does before cells pass, so they "
            "can get stuck elsewhere unseen"
        )
        remedy = "use MasterEquation(), or raise the horizon and the budget"
    elif trial.is_brief:
        flaw, remedy = f"most cells meet the condition within {span}", "use method=Exact()"
    elif not np.isfinite(found.log_time):
        flaw = f"no path met the condition late in {span}"
    elif found.tally.runs < FEWEST_REPLICAS:
        flaw = f"the budget does not cover {FEWEST_REPLICAS} replicas with {span}"
        remedy = "raise the budget"
    elif found.settled:
        flaw = f"its relative standard error is {float(found.error):.0%} with {span}"
    else:
        flaw = (
            f"the cells have not settled within {span}, as when they cross a second barrier on "
            "the way or can get stuck elsewhere"
        )
    error = UnreliableError(f"the weighted ensemble failed, for {flaw}: {remedy}")
    error.cause = f"the weighted ensemble failed, for {flaw}"
    return error
