"""A master equation as it is posed, and how well it is to be solved."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mesokin.master.delays.layers import Layers
from mesokin.master.division.cycle import Cycling
from mesokin.master.events.rules import Rules
from mesokin.master.space.transitions import Transitions
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.process.arguments import times_valid
from mesokin.process.population import Population
from mesokin.process.stages import shown
from mesokin.process.status import Status, first_failure


class Cells(NamedTuple):
    """The network of cells that differ: as solved, as written, and with the `~` that matter."""

    solved: Network
    written: Network
    varied: Network


class Task(eqx.Module):
    """A master equation as the user posed it. Without `ts` it is stationary.

    Attributes:
        written: The user's own network, if another is solved in its place.
        cycling: The cycle that is repeated until the cells are at rest.
        stages: The number of stages of each gamma delay, by the place of its reaction.
    """

    kinetics: Kinetics
    ts: Float[Array, " times"] | None
    start: Population
    transitions: Transitions = eqx.field(static=True)
    until: Expr | None = eqx.field(static=True)
    rules: Rules | None = eqx.field(static=True, default=None)
    written: Kinetics | None = None
    cells: Cells | None = None
    layers: Layers | None = eqx.field(static=True, default=None)
    cycling: Cycling | None = eqx.field(static=True, default=None)
    stages: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())

    @property
    def shown(self) -> Kinetics:
        """The network whose names a result has."""
        return self.kinetics if self.written is None else self.written

    @property
    def composite(self) -> bool:
        """Whether it is more than one plain time course or stationary solve."""
        return self.cells is not None or (self.ts is None and bool(self.layers or self.cycling))

    def of_cell(self, own: Mapping[str, Any]) -> "Task":
        """That of one cell, with values of its `own`."""
        assert self.cells is not None
        written = self.written and self.cells.written.kinetics(
            {shown(k): x for k, x in own.items()}
        )
        kinetics = self.cells.solved.kinetics(own)
        return dataclasses.replace(self, kinetics=kinetics, written=written, cells=None)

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
        cells: For how many cells that differ it is to be solved.
    """

    tol: float
    relative: bool = False
    most_states: int = 2_000_000
    most_work: float = 5e10
    resolved: bool = True
    repeated: bool = False
    cells: int = 1


@jit
def starting(task: Task) -> tuple[Array, Array, Int[Array, ""]]:
    """The mean starting counts, the same in whole molecules, and whether the task is valid."""
    molecules = task.start.molecules(task.kinetics)
    valid = dataclasses.replace(task.kinetics, initial=molecules).valid
    valid &= task.ts is None or times_valid(task.ts)
    too_many = jnp.any(task.transitions.counted & (molecules > 2.0**53))
    status = first_failure((~valid, Status.INVALID_VALUES), (too_many, Status.OVERFLOW))
    return molecules, task.start.counts(task.kinetics), status
