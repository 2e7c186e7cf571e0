"""Ensembles of stochastic runs, and their first-passage times."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.event import Event
from mesokin.network.network import Network
from mesokin.network.text.syntax import unused_name
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_count, as_sampling, require_network
from mesokin.process.devices import available_threads
from mesokin.process.driver import Visible, is_plain
from mesokin.process.population import Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.status import blank_unless_ok, first_failure
from mesokin.results.ensemble import Ensemble, effective_runs
from mesokin.results.passage import Passage
from mesokin.results.summary import PowerSums, Summary
from mesokin.simulation.coupled.differences import run_with_neighbours
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble import weights
from mesokin.simulation.ensemble.chunking import (
    cut_for_host,
    cut_into_chunks,
    require_room,
    suits_the_host,
)
from mesokin.simulation.ensemble.host import run_on_host
from mesokin.simulation.ensemble.keep import Keep, Kept, checked_keep
from mesokin.simulation.ensemble.parts import Outcome, result_of
from mesokin.simulation.ensemble.problem import EnsembleProblem, pose, require_finite_work
from mesokin.simulation.ensemble.run import run_on_devices
from mesokin.simulation.exact.room import with_enough_room
from mesokin.simulation.exact.ssa import Exact


def simulate(
    net: Network,
    ts: ArrayLike,
    *,
    key: PRNGKeyArray,
    n: int = 1,
    method: Simulator | None = None,
    start: Start = None,
    vary: Mapping[str, Any] | None = None,
    keep: Keep = None,
    sampling: Sampling | None = None,
) -> Any:
    """Simulate `n` runs from t = 0, exactly unless another `method` is given.

    Run i depends only on the key and i. Gradients flow through the result's `mean`, `variance`,
    `fano` and `expect`.

    Args:
        net: The network. Its initial values are rounded to whole molecules.
        ts: The output times.
        key: A JAX random key.
        n: The number of runs.
        method: `Exact()`, `TauLeap()` or `Langevin()`.
        start: Where runs start, if not from the initial values.
        vary: Parameters and initial values that differ between runs: for each name, an array of
            `n` values or a NumPyro distribution.
        keep: The names to keep, by default all species and formulas; or `Streamed(...)`.
        sampling: If cells divide, `"lineage"` follows one daughter, which is the default, and
            `"population"` describes all descendants.

    Returns:
        An `Ensemble` or, with `keep=Streamed(...)`, a `Summary`.
    """
    require_network(net)
    population = as_sampling(sampling, net.structure, at_rest=False) == "population"
    return _run_ensemble(net, ts, key, n, method, start, vary, keep, population=population)


def sample_at_rest(
    net: Network,
    ts: ArrayLike,
    key: PRNGKeyArray,
    n: int,
    method: Simulator | None,
    start: Start,
    keep: tuple[str, ...],
) -> Any:
    """The runs of `simulate`, with gradients that suit averages over these evenly spaced times."""
    return _run_ensemble(net, ts, key, n, method, start, None, keep, at_rest=True)


def first_passage(
    net: Network,
    condition: str,
    *,
    t_max: ArrayLike,
    key: PRNGKeyArray,
    n: int,
    method: Simulator | None = None,
    start: Start = None,
    vary: Mapping[str, Any] | None = None,
    sampling: Sampling | None = None,
) -> Passage:
    """The first time at which `condition` holds in each of `n` runs. A run ends there.

    ```python
    first_passage(net, "P >= 80", t_max=100.0, key=key, n=10_000).probability
    ```

    The other arguments are those of `simulate`. Dividing cells are followed as lineages.
    """
    require_network(net)
    weights.require_lineage(sampling, net.structure, "a first passage")
    clock = unused_name("passage_time", {*net.declared_values(), *net.structure.formulas})
    arrival = Event(
        condition, {clock: f"piecewise(t, {clock} < 0, {clock})"}, held_before_start=False
    )
    watched = net.extended(parameters={clock: -1.0}, events=[arrival])
    runs = _run_ensemble(watched, [t_max], key, n, method, start, vary, clock, halts=True)
    assert isinstance(runs, Ensemble)
    return Passage(runs, condition)


def _run_ensemble(
    net: Network,
    outputs: Any,
    key: PRNGKeyArray,
    n: int,
    method: Simulator | None,
    start: Start,
    vary: Mapping[str, Any] | None,
    keep: Keep,
    *,
    halts: bool = False,
    population: bool = False,
    at_rest: bool = False,
) -> Ensemble | Summary:
    """`simulate`, with the option that the network's last event ends a run."""
    n, method = as_count(n), Exact() if method is None else method
    if not isinstance(method, Simulator):
        raise ModelError(f"method must be Exact(), TauLeap() or Langevin(), not {method!r}")
    problem = pose(net, outputs, key, n, start, vary)
    structure = problem.net.structure
    features.require(structure, method.family)
    kept = checked_keep(structure, keep, problem.start.vary)
    if kept.streamed is None:
        remedy = "ask for fewer times, keep= fewer species, or keep=Streamed() for moments only"
        require_room(n, len(problem.ts), len(kept.names) + len(structure.assigned), remedy)
    if at_rest and not is_plain(problem):
        kept = kept._replace(at_rest=True)
    if population:
        kept = kept._replace(population=True)
        problem = problem._replace(net=weights.counting_generations(problem.net))

    outcome = with_enough_room(functools.partial(_outcome, net, problem, kept, n, halts), method)
    as_declared = start is None and not (problem.start.vary or structure.varied)
    if as_declared and is_plain(problem) and not _starts_whole(net):
        warn_if_totals_round(net)
    return result_of(_weighed(outcome, n) if population else outcome, kept, n, method.title)


def _outcome(
    given: Network, problem: EnsembleProblem, kept: Kept, n: int, halts: bool, method: Simulator
) -> Outcome:
    structure = problem.net.structure
    layout = method.layout(structure, halts)
    if kept.population and weights.can_tilt(structure):
        layout = dataclasses.replace(layout, tilted=True)
    shape = (layout, method, kept, n, len(problem.ts))
    if not is_plain(problem):
        outcome = run_with_neighbours(cut_into_chunks(*shape, 1), kept, problem, given)
        return outcome._replace(kept=blank_unless_ok(outcome.kept, outcome.status))

    # The rate equations cannot tell how much work is left out by leaps, or by an early end.
    predictable = method.fires_singly and not halts
    check = functools.partial(require_finite_work, problem) if predictable else None
    threads = available_threads() if suits_the_host() and n > 1 else 1
    if suits_the_host() and not kept.population:
        run, chunking = run_on_host, cut_for_host(*shape, threads, problem.runs_differ)
    else:
        run, chunking = run_on_devices, cut_into_chunks(*shape, threads * jax.device_count())
    with Visible("simulating", n, if_long=check, threads=threads) as driver:
        return run(driver, chunking, kept, problem)


def _weighed(outcome: Outcome, n: int) -> Outcome:
    """That of a population, unless its weights have collapsed."""
    part = outcome.kept
    if isinstance(part, PowerSums):
        effective = part.effective_runs
    else:
        assert part.log_weight is not None
        heaviest = jax.lax.stop_gradient(part.log_weight).max(axis=0)
        part = part._replace(log_weight=part.log_weight - heaviest)
        effective = effective_runs(part.log_weight)
    verdict = weights.verdict(jax.lax.stop_gradient(effective), n, outcome.ts)
    status = first_failure(outcome.status, verdict)
    return outcome._replace(kept=blank_unless_ok(part, status), status=status)


def _starts_whole(net: Network) -> bool:
    """Whether it is plain to see, with no compiled code, that rounding changes nothing."""
    structure = net.structure
    if structure.units or not structure.derived.keys().isdisjoint(("volume", *structure.species)):
        return False
    return not np.any(np.asarray(net.initial) * np.asarray(net.volume) % 1)
