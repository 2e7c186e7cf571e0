"""The chemical master equation."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.master.condition import as_condition
from mesokin.master.events.rules import rules_of
from mesokin.master.generator import EACH_STATE, Chain, arrivals, inflow
from mesokin.master.projection import project
from mesokin.master.result import Distribution
from mesokin.master.solution import Projection, solve
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Truncation
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named, as_names
from mesokin.network.network import Network, kinetics_of
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import conservation_laws, non_accumulating
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.padding import padded, trimmed
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.arguments import as_count, as_times, require_network
from mesokin.process.population import Population, Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.status import Status, blank_unless_ok
from mesokin.results.units import Units

# So many firings in a time course stand in for none, where a gradient needs their effect.
_RARELY = 1e-4


class MasterEquation(eqx.Module):
    """The master equation as `method=`: for the likelihood of counts, or for a rare event.

    A rare event is then solved to a relative error of 1e-6, even where sampling would be quicker.

    Args:
        states: The states of an earlier result: `result.choice` holds them.
    """

    states: Truncation | None = None


def master_equation(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    start: Start = None,
    until: str | None = None,
    keep: str | Sequence[str] | None = None,
    tol: float = 1e-8,
    states: Truncation | None = None,
    max_states: int = Goal._field_defaults["most_states"],
) -> Distribution:
    """The exact distribution of the molecule counts at the times `ts`, or the stationary one.

    ```python
    master_equation(net, ts).marginal("P")
    master_equation(net, ts, until="P >= 80").passed
    ```

    Args:
        net: The network. Its initial values are rounded to whole molecules.
        ts: The output times.
        start: Where to start, if not from the initial values.
        until: A condition on species at which paths stop, for the first-passage distribution.
        keep: The species and formulas of interest. What cannot influence them is left out.
        tol: The largest error bound to accept. Where it is cheap, the truncation goes on to 1e-30.
        states: The `states` of an earlier result, which `jit` and `vmap` need.
        max_states: The most states to try.
    """
    require_network(net)
    if not (isinstance(tol, numbers.Real) and 1e-280 <= tol < 1):  # pyright: ignore[reportOperatorIssue]
        raise ModelError(f"tol must be a number from 1e-280 to below 1, not {tol!r}")
    condition = None if until is None else as_condition(net.structure, until)
    watched = _watched(net.structure, keep, stationary=ts is None)
    task = pose(net, ts, start, condition, watched)
    goal = Goal(float(tol), most_states=as_count(max_states, "max_states"))
    states, found = solve_or_project(task, goal, states, "states=result.states")
    result = dataclasses.replace(describe(task, found), states=states).checked()
    if start is None:
        warn_if_totals_round(net)
    return result


def _watched(structure: Structure, keep: str | Sequence[str] | None, stationary: bool) -> Sequence:
    if keep is None:
        names = non_accumulating(structure) if stationary else structure.outputs
        if not names:
            raise ModelError("every species only accumulates, so none is stationary: pass ts")
        return names
    names = as_names(keep)
    for name in names:
        if name not in structure.outputs:
            raise unknown_name(name, structure.outputs, "species or formula")
    if structure.reads(names).isdisjoint(structure.species):
        raise ModelError("keep must name at least one species")
    return names


def pose(
    net: Network, ts: ArrayLike | None, start: Start, until: Expr | None, watched: Sequence[str]
) -> Task:
    """The checked arguments, for the `watched` species, formulas and assigned parameters."""
    structure = net.structure
    family = features.STATIONARY_COUNTS if ts is None else features.MASTER_EQUATION
    features.require(structure, family)
    if ts is None and until is not None:
        raise ModelError("a first passage is a time course: pass ts with until")
    watched = [*watched, *structure.reads([] if until is None else [until])]
    transitions, rules = rules_of(structure, watched, until)
    times = None if ts is None else as_times(ts)
    return Task(kinetics_of(net), times, Population.of(start), transitions, until, rules)


def solve_or_project(
    task: Task,
    goal: Goal,
    states: Truncation | None,
    option: str,
    toward: Float[np.ndarray, " species"] | None = None,
) -> tuple[Truncation, Projection]:
    """Solve on the `states` given or, if the values are known, on those that they need."""
    if states is not None:
        _require_match(task, states)
        return states, solve(task, states, goal)
    known = concrete(task)
    if known is None:
        raise ModelError(
            "the states depend on the values, which jit and vmap hide: "
            f"solve once outside them and pass {option}"
        )
    if not is_traced(task):
        return project(known, goal, toward)
    states = project(known, goal, _awakened(known, goal, toward))[0]
    return states, solve(task, states, goal)


def _awakened(
    task: Task, goal: Goal, toward: Float[np.ndarray, " species"] | None
) -> Float[np.ndarray, " species"] | None:
    """`toward`, or as far as the reactions whose rate constant is zero lead: gradients go there."""
    constants = np.asarray(task.kinetics.coefficients)
    end = 0.0 if task.ts is None else float(np.asarray(task.ts)[-1])
    if not end or constants[task.transitions.reactions].all():
        return toward
    awake = jnp.asarray(np.where(constants == 0, _RARELY / end, constants))
    kinetics = dataclasses.replace(task.kinetics, coefficients=awake)
    graph = project(dataclasses.replace(task, kinetics=kinetics), goal, toward)[0].graph
    return graph.counts[graph.inner].max(axis=0, initial=0)


def _require_match(task: Task, states: Truncation) -> None:
    if not isinstance(states, Truncation):
        raise ModelError(f"states must be those of an earlier result, not {type(states).__name__}")
    differences = {
        "another network": states.structure != task.kinetics.structure,
        "another condition": states.until != task.until,
        "a stationary solve" if states.stationary else "a time course": (
            states.stationary != (task.ts is None)
        ),
        "another keep": not np.array_equal(states.transitions.known, task.transitions.known)
        or (states.until == task.until and states.rules != task.rules),
    }
    if found := [what for what, differs in differences.items() if differs]:
        raise ModelError(f"these states were chosen for {listing(found[:2])}: choose them again")


def describe(task: Task, found: Projection) -> Distribution:
    """The result of a solve, with its `states` still to be put in."""
    if task.ts is None or len(task.ts) == (size := len(found.error)):
        return _describe(task, found)
    result = _describe(dataclasses.replace(task, ts=padded(task.ts, size)), found)
    timed = ("probabilities", "_mean", "_variance", "_passed", "_passing")
    cut = functools.partial(trimmed, size=len(task.ts))
    fields = {name: jax.tree.map(cut, getattr(result, name)) for name in timed}
    return dataclasses.replace(result, ts=task.ts, **fields)


@jit
def _describe(task: Task, found: Projection) -> Distribution:
    chain, kinetics, structure = found.chain, task.kinetics, task.kinetics.structure
    left_out = {*np.array(structure.species)[~task.transitions.known].tolist()}
    left_out |= {*structure.assigned} - {*chain.assigned}
    names = [name for name in structure.outputs if left_out.isdisjoint(structure.reads([name]))]
    reason = "was left out: it is not needed for keep, or it only accumulates and ts is not given"
    absent = tuple((name, reason) for name in structure.outputs if name not in names)
    # A network with a stationary distribution does not read the time.
    ts = jnp.zeros(1) if task.ts is None else task.ts
    p = blank_unless_ok(found.solved.probabilities, found.status, kinetics)
    p = p * _totals_factor(task) if task.ts is None else p
    rows = lax.map(lambda row: _statistics(chain, names, task.until, *row), (ts, p))
    p, mean, variance, passed, passing = (x[0] if task.ts is None else x for x in (p, *rows))
    has_bound = (found.status == Status.OK) | (found.status == Status.TRUNCATED)
    return Distribution(
        ts=task.ts,
        probabilities=p,
        initial=blank_unless_ok(chain.initial, found.status),
        error_bound=jnp.where(has_bound, jnp.minimum(found.error.max(), 1.0), jnp.nan),
        units=Units.of(kinetics, names),
        status=found.status,
        _mean=Named(names, mean, absent),
        _variance=Named(names, variance, absent),
        _counts=chain.counts,
        _assigned=chain.assigned,
        _passed=passed,
        _passing=passing,
        _kinetics=kinetics,
        states=None,  # pyright: ignore[reportArgumentType]
    )


def _statistics(
    chain: Chain, names: list[str], until: Expr | None, t: Array, p: Float[Array, " states"]
) -> tuple[Array, ...]:
    """The means, the variances, the probability of having passed and its rate, at one time."""
    kinetics, graph = chain.kinetics, chain.graph
    cells = State(t, chain.counts / kinetics.volume, Regime(chain.assigned))
    values = jax.vmap(functools.partial(kinetics.read, names), [EACH_STATE])(cells)
    # A formula may be undefined at a state that is never visited.
    values = jnp.where((p == 0)[:, None] & ~jnp.isfinite(values), 0.0, values)
    mean = p @ values
    variance = p @ (values - mean) ** 2
    if until is None:
        return mean, variance, jnp.zeros(()), jnp.zeros(())
    arriving = inflow(graph.sources, arrivals(graph.sources, chain.rates(t).values), p)
    if chain.timeline and chain.timeline.sudden:
        arriving = chain.timeline.sudden(arriving)
    factor = threshold_factor(kinetics, until)
    return tuple(x * factor for x in (mean, variance, p @ chain.passed, arriving @ chain.passed))


def _totals_factor(task: Task) -> Float[Array, ""]:
    """1, with NaN for its derivative by the conserved totals, which move in whole steps."""
    (counted,) = np.nonzero(task.transitions.counted)
    conserved = counted[conservation_laws(task.transitions.change.T[counted]).any(axis=0)]
    return 1 + no_derivative_by(task.start.molecules(task.kinetics)[conserved])


def threshold_factor(kinetics: Kinetics, until: Expr) -> Float[Array, ""]:
    """1, with NaN for its derivative by what the condition reads, which moves it in whole steps."""
    read = kinetics.structure.reads([until])
    constants = [kinetics.constants[name] for name in kinetics.constants if name in read]
    return 1 + no_derivative_by(kinetics.volume, constants)
