"""Ensembles of stochastic runs."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.numerics.replicas import mark_sampled
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.arguments import as_count, as_key, as_times, require_network
from mesokin.process.population import Population, Start
from mesokin.process.status import blank_unless_ok
from mesokin.results.ensemble import Ensemble
from mesokin.results.summary import Summary, Tally
from mesokin.results.units import Units
from mesokin.simulation.driver import run_concrete
from mesokin.simulation.jump import Exact
from mesokin.simulation.keep import Keep, checked_keep
from mesokin.simulation.method import Method
from mesokin.simulation.progress import Progress, require_finite_work
from mesokin.simulation.rounding import warn_if_totals_round
from mesokin.simulation.runs import Problem
from mesokin.simulation.schedule import available_workers, require_room, schedule
from mesokin.simulation.traced import run_traced

_MOST_RUNS = 2**32


def simulate(
    net: Network,
    ts: ArrayLike,
    *,
    key: PRNGKeyArray,
    n: int = 1,
    method: Method | None = None,
    start: Start = None,
    vary: Mapping[str, Any] | None = None,
    keep: Keep = None,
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

    Returns:
        An `Ensemble` or, with `keep=Streamed(...)`, a `Summary`.
    """
    return run_ensemble(net, ts, key, n, method, start, vary, keep)


def pose(
    net: Network, ts: ArrayLike, key: PRNGKeyArray, n: int, start: Start, vary: Mapping | None
) -> Problem:
    """The checked arguments of any kind of simulation."""
    require_network(net)
    features.require(net.structure, features.SIMULATION)
    if n > _MOST_RUNS:
        raise ModelError(f"one key gives at most {_MOST_RUNS:,} runs: split it and call again")
    net, cells = Population.of(start).varying(net, vary, n)
    return mark_sampled(Problem(net, as_times(ts), as_key(key), cells))


def run_ensemble(
    net: Network,
    ts: ArrayLike,
    key: PRNGKeyArray,
    n: int,
    method: Method | None,
    start: Start,
    vary: Mapping[str, Any] | None,
    keep: Keep,
    *,
    halts: bool = False,
) -> Ensemble | Summary:
    """`simulate`, with the option that the network's last event ends a run."""
    n, method = as_count(n), Exact() if method is None else method
    if not isinstance(method, Method):
        raise ModelError(f"method must be Exact(), TauLeap() or Langevin(), not {method!r}")
    problem = pose(net, ts, key, n, start, vary)
    structure, times = problem.net.structure, len(problem.ts)
    kept, layout = checked_keep(structure, keep), method.layout(structure, halts)
    if kept.streamed is None:
        remedy = "ask for fewer times, keep= fewer species, or keep=Streamed() for moments only"
        require_room(n, times, len(kept.names), remedy)

    if is_traced(problem) or concrete(problem) is None:
        part, status = run_traced(schedule(layout, method, kept, n, times, 1), kept, problem)
        part = blank_unless_ok(part, status)
    else:
        check = (
            functools.partial(require_finite_work, problem)
            if method.fires_singly and not halts
            else None
        )
        with Progress(n, check) as progress:
            plan = schedule(layout, method, kept, n, times, available_workers())
            part, strays = run_concrete(plan, kept, problem, progress)
        status = jnp.int32(method.review(structure, strays))
        if start is None and not vary:
            warn_if_totals_round(net)

    units = _units(problem.net, kept.names)
    if isinstance(part, Tally):
        assert kept.streamed is not None
        edges = {name: jnp.array(cuts) for name, cuts in kept.streamed.histograms}
        return Summary(problem.ts, units, status, part, edges, n, method.title)
    values = Named(kept.names, part.values)
    return Ensemble(problem.ts, part.firings, units, status, values, part.log_weight, method.title)


@functools.partial(jit, static_argnums=1)
def _units(net: Network, names: tuple[str, ...]) -> Units:
    return Units.of(net.kinetics(), names)
