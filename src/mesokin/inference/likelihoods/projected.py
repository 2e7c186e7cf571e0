"""The master equation on states that are chosen for a likelihood."""

import dataclasses
import itertools
import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mesokin.inference.likelihoods.forward import ForwardModel, Times
from mesokin.master.equation import describe, pose, solve_or_project
from mesokin.master.projection import Goal, Task, project, solve
from mesokin.master.result import Distribution
from mesokin.master.solvers.breakpoints import choose_breakpoints, is_stepwise
from mesokin.master.truncation import Truncation
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.process.population import Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.status import Status, first_failure

# Away from where the states were chosen, a solve fails at this multiple of the error bound.
_SLACK = 5.0
_ROUGH = 0.02


@dataclasses.dataclass(frozen=True)
class _Alike:
    """States that equal any others with the same content, so that they share a compilation."""

    content: tuple
    states: Truncation = dataclasses.field(compare=False)

    @classmethod
    def of(cls, states: Truncation) -> "_Alike":
        leaves = jax.tree.leaves([getattr(states, f.name) for f in dataclasses.fields(states)])
        return cls(tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in leaves), states)


class Projected(ForwardModel):
    """For the species `keep`, to an error `bound`, on states that reach at least to `corner`."""

    keep: tuple[str, ...] = eqx.field(static=True)
    bound: float = eqx.field(static=True, default=1e-7)
    corner: Float[np.ndarray, " species"] | None = None
    choice: _Alike | None = eqx.field(static=True, default=None)

    title: ClassVar[str] = "master equation"

    def solve(self, net: Network, ts: Times, start: Start) -> Distribution:
        """Its status fails well before its values turn NaN, as a search can use them."""
        task, states = pose(net, ts, start, None, self.keep), self.choice and self.choice.states
        goal = Goal(_ROUGH, resolved=False)
        states, found = solve_or_project(task, goal, states, "a chosen likelihood")
        error = jnp.maximum(found.error.max(), 1 - found.solved.probabilities[-1].sum())
        found = found._replace(
            status=first_failure(found.status, (error > _ROUGH, Status.TRUNCATED))
        )
        status = first_failure(
            found.status,
            (error > _SLACK * self.bound, Status.TRUNCATED),
            (found.solved.unresolved, Status.TOO_FEW_SUBSTEPS),
        )
        return dataclasses.replace(describe(task, found), states=states, status=status).checked()

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        """New states hold the old ones, so that they still suffice where those did."""
        task, goal = pose(net, ts, start, None, self.keep), Goal(self.bound)
        old, corner = self.choice and self.choice.states, self.corner
        if old is not None:
            corner = np.maximum(
                old.graph.counts[old.graph.inner].max(axis=0), 0 if corner is None else corner
            )
        reacting = task.transitions.part_of(task.kinetics)
        if ts is None or is_stepwise(reacting):
            states = project(task, goal, corner)[0]
        else:
            mesh = _mesh(reacting, np.asarray(ts), np.zeros(0) if old is None else old.mesh)
            finer = dataclasses.replace(task, ts=jnp.asarray(np.union1d(ts, mesh)))
            states = project(finer, goal, corner)[0]
            states = dataclasses.replace(states, mesh=np.append(states.mesh, mesh))
            states = _trimmed(task, states, goal)
        if old is not None and _suffice(old, task, goal, states):
            return self
        return dataclasses.replace(self, choice=_Alike.of(states))

    def review(self, net: Network, ts: Times, start: Start) -> None:
        if start is None:
            warn_if_totals_round(net)


def bound_for(cells: int) -> float:
    """Losing a probability ε lowers the log-likelihood of N cells by up to ε N."""
    return min(2e-4, 2 / cells)


def _mesh(kinetics: Kinetics, ts: np.ndarray, mesh: np.ndarray) -> np.ndarray:
    """Stops between which no quarter may hide a pulse, which is what a solve checks."""
    # One molecule more of everything, so that no rate is zero for want of it.
    values = kinetics.initial + 1 / kinetics.molecules_per_unit
    cell = Named(kinetics.structure.species, values[None])
    while True:
        stops = np.unique([0.0, *ts, *mesh])
        quarters = np.linspace(stops[:-1], stops[1:], 5).ravel()
        places = np.unique(
            np.searchsorted(stops, choose_breakpoints(kinetics, cell, np.unique(quarters))[0])
        )
        if not len(places):
            return mesh
        mesh = np.append(mesh, (stops[places - 1] + stops[places]) / 2)


def _suffice(old: Truncation, task: Task, goal: Goal, new: Truncation) -> bool:
    """Whether the old states lose little, are accurate, and have room for terms as the new do."""
    found = solve(task, old, goal, differentiable=False)
    lost = float(found.solved.lost[-1].sum())
    roomy = new.terms * new.substeps <= 2 * old.terms * old.substeps
    return roomy and int(found.status) == Status.OK and lost <= goal.tol / 5


def _trimmed(task: Task, states: Truncation, goal: Goal) -> Truncation:
    """With no more time steps and terms than the goal needs: a fit pays for them many times."""
    # A third of the room for terms still lets the rates grow several times over.
    states = dataclasses.replace(states, depth=12 - math.log(goal.tol), terms=states.terms // 3)
    counts = (j * 2**i for i in itertools.count(1) for j in (2, 3))
    for substeps in itertools.takewhile(lambda count: count < states.substeps, counts):
        terms = states.terms * states.substeps // substeps
        fewer = dataclasses.replace(states, substeps=substeps, terms=terms)
        if solve(task, fewer, goal, differentiable=False).error.max() < goal.tol / 2:
            return fewer
    return states
