"""The chemical master equation."""

import dataclasses
import numbers
from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.master.condition import as_condition
from mesokin.master.description import describe
from mesokin.master.independence import varied_behind
from mesokin.master.mixture import project_cells, solve_cells
from mesokin.master.pools import pooling
from mesokin.master.posing import pose_parts
from mesokin.master.projection import Cover
from mesokin.master.result import Distribution
from mesokin.master.solution import Projection
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Truncation, Truncations
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.network.subsystem import non_accumulating
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.arguments import Sampling, as_count, require_network
from mesokin.process.population import Start
from mesokin.process.rounding import warn_if_totals_round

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
    sampling: Sampling | None = None,
    until: str | None = None,
    keep: str | Sequence[str] | None = None,
    tol: float = 1e-8,
    states: Truncation | Truncations | None = None,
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
        sampling: Which dividing cells to describe: a `"lineage"` or, at rest, a `"population"`.
        until: A condition on species at which paths stop, for the first-passage distribution.
        keep: The species and formulas of interest. What cannot influence them is left out.
        tol: The largest error bound to accept. Where it is cheap, the truncation goes on to 1e-30.
        states: The `states` of an earlier result, which `jit` and `vmap` need.
        max_states: The most states to try, in each independent part.
    """
    require_network(net)
    if not (isinstance(tol, numbers.Real) and 1e-280 <= tol < 1):  # pyright: ignore[reportOperatorIssue]
        raise ModelError(f"tol must be a number from 1e-280 to below 1, not {tol!r}")
    condition = None if until is None else as_condition(net.structure, until)
    watched = _watched(net.structure, keep, stationary=ts is None)
    tasks = pose_parts(
        net, ts, start, condition, watched, sampling, getattr(states, "stages", None)
    )
    goal = Goal(float(tol) / len(tasks), most_states=as_count(max_states, "max_states"))
    result = solve_parts(tasks, goal, states)
    if start is None:
        warn_if_totals_round(net)
    return result


def _watched(structure: Structure, keep: str | Sequence[str] | None, stationary: bool) -> Sequence:
    if keep is None:
        names = non_accumulating(structure) if stationary else structure.outputs
        if not names:
            raise ModelError("every species only accumulates, so none is stationary: pass ts")
        # Each cell reads these by values of its own, so the solve has to know of them.
        left_out = set(structure.species).difference(names)
        own = (k for k in structure.formulas if stationary and varied_behind(structure, [k]))
        return [*names, *(k for k in own if left_out.isdisjoint(structure.reads([k])))]
    names = as_names(keep)
    for name in names:
        if name not in structure.outputs:
            raise unknown_name(name, structure.outputs, "species or formula")
    if structure.reads(names).isdisjoint(structure.species):
        raise ModelError("keep must name at least one species")
    return names


def solve_parts(
    tasks: Sequence[Task], goal: Goal, states: Truncation | Truncations | None = None
) -> Distribution:
    """The checked result, on the `states` given or on those that each part needs."""
    given = states.parts if isinstance(states, Truncations) else [states]
    given = [None] * len(tasks) if states is None else given
    if len(given) != len(tasks):
        _require_kind(given[0])
        raise ModelError(
            "these states were chosen for another network, keep, condition or start, which has "
            "other independent parts: choose them again"
        )
    pairs = zip(tasks, given, strict=True)
    solved = [solve_or_project(task, goal, own, "states=result.states") for task, own in pairs]
    chosen, found = zip(*solved, strict=True)
    result = describe(tasks, found, chosen)
    return (result if states is None else dataclasses.replace(result, states=states)).checked()


def solve_or_project(
    task: Task,
    goal: Goal,
    states: Truncation | None,
    option: str,
    toward: Float[np.ndarray, " species"] | None = None,
) -> tuple[Truncation, Projection]:
    """Solve on the `states` given or, if the values are known, on those that they need."""
    if states is not None:
        require_match(task, states)
        return states, solve_cells(task, states, goal)
    known = concrete(task)
    if known is None:
        raise ModelError(
            "the states depend on the values, which jit and vmap hide: "
            f"solve once outside them and pass {option}"
        )
    if not is_traced(task):
        return project_cells(known, goal, Cover(toward))
    states = project_cells(known, goal, Cover(_awakened(known, goal, toward)))[0]
    return states, solve_cells(task, states, goal)


def _awakened(
    task: Task, goal: Goal, toward: Float[np.ndarray, " species"] | None
) -> Float[np.ndarray, " species"] | None:
    """`toward`, or as far as the reactions whose rate constant is zero lead: gradients go there."""
    constants = np.asarray(task.kinetics.coefficients)
    end = 0.0 if task.ts is None else float(np.asarray(task.ts)[-1])
    if not end or task.cells is not None or constants[task.transitions.reactions].all():
        return toward
    awake = np.where(constants == 0, _RARELY / end, constants)
    kinetics = dataclasses.replace(task.kinetics, coefficients=awake)
    graph = project_cells(dataclasses.replace(task, kinetics=kinetics), goal, Cover(toward))[
        0
    ].graph
    return (graph.counts[graph.inner] @ pooling(kinetics.structure)).max(axis=0, initial=0)


def _require_kind(states: object) -> None:
    if not isinstance(states, Truncation):
        raise ModelError(f"states must be those of an earlier result, not {type(states).__name__}")


def require_match(task: Task, states: Truncation) -> None:
    """Refuse states that were chosen for another task."""
    _require_kind(states)
    differences = {
        "another network": states.structure != task.kinetics.structure,
        "another condition": states.until != task.until,
        "a stationary solve" if states.at_rest else "a time course": (
            states.at_rest != (task.ts is None)
        ),
        "another keep": not np.array_equal(states.transitions.known, task.transitions.known)
        or (states.until == task.until and states.rules != task.rules),
    }
    if found := [what for what, differs in differences.items() if differs]:
        raise ModelError(f"these states were chosen for {listing(found[:2])}: choose them again")
