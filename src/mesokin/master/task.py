"""A master equation as it is posed, and how well it is to be solved."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mesokin.master.events.rules import Rules
from mesokin.master.space.transitions import Transitions
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.compiled import jit
from mesokin.process.arguments import times_valid
from mesokin.process.population import Population
from mesokin.process.status import Status, first_failure


class Task(eqx.Module):
    """A master equation as the user posed it. Without `ts` it is stationary."""

    kinetics: Kinetics
    ts: Float[Array, " times"] | None
    start: Population
    transitions: Transitions = eqx.field(static=True)
    until: Expr | None = eqx.field(static=True)
    rules: Rules | None = eqx.field(static=True, default=None)

    @property
    def reacting(self) -> Kinetics:
        """The network of the transitions alone."""
        return self.transitions.part_of(self.kinetics)


class Goal(NamedTuple):
    """When a solution is good enough, and when to give up.

    Attributes:
        relative: Whether `tol` is a fraction of the probability of having passed by the last time.
        most_work: The most multiplications in one solve.
        resolved: Whether a solution that is `unresolved` fails.
        repeated: Whether it is to be solved many times at other values, as a likelihood is.
    """

    tol: float
    relative: bool = False
    most_states: int = 2_000_000
    most_work: float = 5e10
    resolved: bool = True
    repeated: bool = False


@jit
def starting(task: Task) -> tuple[Array, Array, Int[Array, ""]]:
    """The mean starting counts, the same in whole molecules, and whether the task is valid."""
    molecules = task.start.molecules(task.kinetics)
    valid = dataclasses.replace(task.kinetics, initial=molecules).valid
    valid &= task.ts is None or times_valid(task.ts)
    too_many = jnp.any(task.transitions.counted & (molecules > 2.0**53))
    status = first_failure((~valid, Status.INVALID_VALUES), (too_many, Status.OVERFLOW))
    return molecules, task.start.counts(task.kinetics), status
