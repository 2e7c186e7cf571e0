"""The master equation on states that are chosen for a likelihood."""

import dataclasses
import itertools
import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from mesokin.inference.theories import Theory, Times
from mesokin.master.equation import master_equation, pose
from mesokin.master.projection import Goal, Task, project, solve
from mesokin.master.result import Distribution
from mesokin.master.states import States
from mesokin.network.network import Network
from mesokin.results.start import Start
from mesokin.results.status import Status, first_failure

# Away from where the states were chosen, a solve fails at this multiple of the error bound.
_SLACK = 5.0
_ROUGH = 0.02


@dataclasses.dataclass(frozen=True)
class _Alike:
    """States that equal any others with the same content, so that they share a compilation."""

    content: tuple
    states: States = dataclasses.field(compare=False)

    @classmethod
    def of(cls, states: States) -> "_Alike":
        leaves = jax.tree.leaves([getattr(states, f.name) for f in dataclasses.fields(states)])
        return cls(tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in leaves), states)


class Projected(Theory):
    """For the species `keep`, to an error `bound`, on states that reach at least to `corner`."""

    keep: tuple[str, ...] = eqx.field(static=True)
    bound: float = eqx.field(static=True, default=1e-7)
    corner: Float[np.ndarray, " species"] | None = None
    choice: _Alike | None = eqx.field(static=True, default=None)

    title: ClassVar[str] = "master equation"

    def solve(self, net: Network, ts: Times, start: Start) -> Distribution:
        """Its status is `TRUNCATED` well before its values turn NaN, as a search can use them."""
        states = self.choice and self.choice.states
        found = master_equation(net, ts, start=start, keep=self.keep, tol=_ROUGH, states=states)
        loose = found.error_bound > _SLACK * self.bound, Status.TRUNCATED
        return dataclasses.replace(found, status=first_failure(found.status, loose)).checked()

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        task, goal = pose(net, ts, start, None, self.keep), Goal(self.bound)
        states = _trimmed(task, project(task, goal, self.corner)[0], goal)
        if self.choice is not None and _suffice(self.choice.states, task, goal, states):
            return self
        return dataclasses.replace(self, choice=_Alike.of(states))


def bound_for(cells: int) -> float:
    """Losing a probability ε lowers the log-likelihood of N cells by up to ε N."""
    return min(2e-4, 2 / cells)


def _suffice(old: States, task: Task, goal: Goal, new: States) -> bool:
    """Whether the old states lose little, are accurate, and have room for terms as the new do."""
    found = solve(task, old, goal, differentiable=False)
    lost = float(found.solved.lost[-1].sum())
    roomy = new.terms * new.substeps <= 2 * old.terms * old.substeps
    return roomy and int(found.status) == Status.OK and lost <= goal.tol / 5


def _trimmed(task: Task, states: States, goal: Goal) -> States:
    """With no more time steps and terms than the goal needs: a fit pays for them many times."""
    if states.substeps == 2:
        return states
    states = dataclasses.replace(states, depth=12 - math.log(goal.tol))
    counts = (j * 2**i for i in itertools.count(1) for j in (2, 3))
    for substeps in itertools.takewhile(lambda count: count < states.substeps, counts):
        terms = states.terms * states.substeps // substeps
        fewer = dataclasses.replace(states, substeps=substeps, terms=terms)
        if solve(task, fewer, goal, differentiable=False).error.max() < goal.tol / 2:
            return fewer
    return states
