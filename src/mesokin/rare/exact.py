"""The probability of an event without sampling: by inspection, or from the master equation."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.master.description import threshold_factor
from mesokin.master.equation import MasterEquation, solve_or_project
from mesokin.master.solution import Projection
from mesokin.master.task import Goal, Task
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.process.population import Population
from mesokin.process.status import Status, blank_unless_ok
from mesokin.rare.result import RareEvent

FULL = Goal(1e-6, relative=True)
# About what sampling would take: a second or two for each solve.
CHEAP = FULL._replace(most_states=200_000, most_work=1e9)


def solve_exactly(
    task: Task, goal: Goal, method: MasterEquation, toward: Float[np.ndarray, " species"] | None
) -> RareEvent:
    """The probability of `task.until` by the last time."""
    assert task.until is not None
    states, found = solve_or_project(task, goal, method.states, "method=result.choice", toward)
    p, error = _passed(task, found), found.error[-1]
    return _certain(p, error, found.status, MasterEquation(states), "master equation", task.until)


@jit
def _passed(task: Task, found: Projection) -> Float[Array, ""]:
    assert task.until is not None
    p = found.solved.probabilities[-1] @ found.chain.passed
    return blank_unless_ok(
        p * threshold_factor(task.kinetics, task.until), found.status, task.kinetics
    )


def by_inspection(holds: bool, kinetics: Kinetics, start: Population, event: Expr) -> RareEvent:
    """1 for an event that holds at the start, and 0 for one that no firings lead to."""
    p = _constant(float(holds), kinetics, start) + (threshold_factor(kinetics, event) - 1)
    ok = jnp.int32(Status.OK)
    return _certain(p, jnp.zeros(()), ok, None, "inspection", event)


@jit
def _constant(p: Array, kinetics: Kinetics, start: Population) -> Float[Array, ""]:
    """`p`, with no derivative by the starting counts or by a rate that is switched off."""
    asleep = jnp.where(kinetics.coefficients == 0, kinetics.coefficients, 0.0)
    unknown = without_derivative(jnp.append(start.molecules(kinetics), asleep)).sum()
    return p + (unknown - lax.stop_gradient(unknown))


def _certain(
    p: Array, error: Array, status: Int[Array, ""], choice: object, method: str, event: Expr
) -> RareEvent:
    numbers = _numbers(p, error)
    return RareEvent(
        *numbers,
        diagnostics=None,
        choice=choice,
        status=status,
        method=method,
        condition=format_expression(event),
    ).checked()


@jit
def _numbers(p: Array, error: Array) -> tuple[Array, Array, Array, tuple[Array, Array], Array]:
    interval = (jnp.maximum(p - error, 0.0), jnp.minimum(p + error, 1.0))
    return p, jnp.log(p), 0 * p, interval, jnp.zeros((), int)
