"""Cells that differ: one solve for each node of a quadrature, all on the same states.

The error of each counts by its weight, so the states need not hold the rarest cells. The error of
the quadrature is taken to be all that it differs from one of half the order.
"""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import SolveError, TooLargeError, listing
from mesokin.master.description import Summary, names_of, summarise, with_totals
from mesokin.master.generator import Chain, ChainSolution
from mesokin.master.independence import varied_behind
from mesokin.master.projection import Cover
from mesokin.master.rest import project_cell, solve_cell
from mesokin.master.solution import Projection
from mesokin.master.space.graph import Counts
from mesokin.master.task import Goal, Task, starting
from mesokin.master.truncation import Packed, Truncation
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.distributions import COUNTS
from mesokin.numerics.padding import padded
from mesokin.numerics.tracing import in_any_member
from mesokin.process import quadrature as rules
from mesokin.process.driver import Visible
from mesokin.process.quadrature import Nodes, Quadrature
from mesokin.process.starts import product
from mesokin.process.status import Status, first_failure

# So many nodes share one compiled program, however many there are in all.
_CHUNK = 32
# The states and the quadrature each stay so many times inside the tolerance, to serve other values.
_MARGIN = 30
# The first states are those that the outermost cells of a rule of this order need.
_TRIAL_ORDER = 33
_MOST_ROUNDS = 12
# The share of a variance by which it may move, for each unit of the tolerance.
_MOMENTS = 100

_nodes = jit(rules.nodes, static_argnums=1)
_cell = jit(Task.of_cell)


class Mixed(NamedTuple):
    """Weighted sums over some nodes, and what each of them gave.

    Attributes:
        chain: That of the weightiest, with the `initial` of all.
    """

    chain: Chain
    solved: ChainSolution
    errors: Float[Array, "nodes times"]
    statuses: Int[Array, " nodes"]
    summaries: Summary


def solve_cells(task: Task, states: Truncation, goal: Goal) -> Projection:
    """`solve`, for any task."""
    if task.cells is None or states.quadrature is None:
        return solve_cell(task, states, goal)
    return _solve(task, Packed.of(states), goal)


@filter_jit
def _solve(task: Task, packed: Packed, goal: Goal) -> Projection:
    quadrature = packed.states.quadrature
    assert task.cells is not None
    assert quadrature is not None
    nodes = rules.nodes(task.cells.varied, quadrature)
    frozen, varied = lax.stop_gradient((task, task.cells.varied))
    rough = rules.nodes(varied, _coarser(task, quadrature))
    coarse = _mix(frozen, packed, rough, goal).solved.probabilities
    return _judged(_mix(task, packed, nodes, goal), nodes.weights, coarse, quadrature.floor, goal)


@filter_jit
def _mix(task: Task, packed: Packed, nodes: Nodes, goal: Goal) -> Mixed:
    def solved(own: dict[str, Array]) -> tuple:
        cell = task.of_cell(own)
        chain, solved, error, status, _ = solve_cell(cell, packed.states, goal)
        usable = (status == Status.OK) | (status == Status.TRUNCATED)
        p = with_totals(cell, jnp.where(usable, jnp.nan_to_num(solved.probabilities), 0.0))
        sums = (p, *(jnp.fmin(x, 1.0) for x in solved[1:6]), chain.initial)
        error = jnp.where(usable, jnp.fmin(error, 1.0), 1.0)
        each = (error, status, summarise(cell, chain, p, names_of(task, chain)))
        return dataclasses.replace(chain, timeline=None), sums, solved.unresolved, each

    shapes = jax.eval_shape(solved, jax.tree.map(lambda x: x[0], nodes.values))
    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def add(total: tuple, node: tuple) -> tuple[tuple, tuple]:
        own, weight, wanted, weightiest = node
        found = lax.cond(in_any_member(wanted), jax.checkpoint(solved), lambda _: nothing, own)
        chain = jax.tree.map(functools.partial(jnp.where, weightiest), found[0], total[0])
        sums = jax.tree.map(lambda old, new: old + weight * new, total[1], found[1])
        return (chain, sums, total[2] | (found[2] & (weight > goal.tol))), found[3]

    weights = nodes.weights
    flags = weights >= 0, jnp.arange(len(weights)) == jnp.argmax(weights)
    (chain, sums, unresolved), each = lax.scan(add, nothing[:3], (nodes.values, weights, *flags))
    mixture = ChainSolution._make([*sums[:-1], jnp.array(False), unresolved, None])
    return Mixed(dataclasses.replace(chain, initial=sums[-1]), mixture, *each)


@filter_jit
def _judged(mixed: Mixed, weights: Array, coarse: Array, floor: float, goal: Goal) -> Projection:
    chain, solved, errors, statuses, summaries = mixed
    p, shares = lax.stop_gradient((solved.probabilities, weights))
    allowed, truncated = goal.tol * _scale(chain, p, goal), shares @ errors
    # Counts beyond the rule are missing, and so are the nodes below the floor.
    missing = jnp.abs(1 - shares.sum())
    unresolved = _distance(chain, p, coarse, goal) + missing * (missing > 1e-13) + 10 * floor
    failed = shares * ((statuses != Status.OK) & (statuses != Status.TRUNCATED))
    status = first_failure(
        (failed.sum() > allowed, statuses[jnp.argmax(failed)]),
        (~jnp.all(truncated <= allowed), Status.TRUNCATED),
        (~jnp.all(truncated + unresolved <= allowed), Status.TOO_FEW_NODES),
    )
    return Projection(chain, solved, truncated + unresolved, status, _pooled(summaries, weights))


def _pooled(each: Summary, weights: Any) -> Summary:
    """In NumPy or JAX."""

    def average(x: Any) -> Any:
        return (x.T * weights).T.sum(axis=0)

    mean = average(each.mean)
    variance = average(each.variance + (each.mean - mean) ** 2)
    return Summary(mean, variance, average(each.passed), average(each.passing))


def _scale(chain: Chain, p: Any, goal: Goal) -> Any:
    return (p[-1] * chain.passed).sum() if goal.relative else 1.0


def _distance(chain: Chain, p: Any, other: Any, goal: Goal) -> Any:
    """The most by which the probability of a set of states differs, or that of having passed."""
    return (
        abs(((p - other) * chain.passed).sum(axis=1))
        if goal.relative
        else abs(p - other).sum(axis=1) / 2
    )


def _continuous(task: Task) -> list[int]:
    assert task.cells is not None
    return [
        i for i, x in enumerate(task.cells.varied.structure.varied.values()) if x.op not in COUNTS
    ]


def _coarser(task: Task, quadrature: Quadrature) -> Quadrature:
    axes = _continuous(task)
    orders = ((n + 1) // 2 if i in axes else n for i, n in enumerate(quadrature.orders))
    return dataclasses.replace(quadrature, orders=tuple(orders))


def project_cells(task: Task, goal: Goal, cover: Cover) -> tuple[Truncation, Projection]:
    """`project`, for any task."""
    if task.cells is None:
        return project_cell(task, goal, cover)
    floor = 1e-40 if goal.relative else min(goal.tol * 1e-4, 1e-12)
    with Visible("mixing over cells", threads=1) as driver:
        choice = Choice(task, goal, cover, floor, driver)
        coarse = rules.refined(task.cells.varied, choice.sufficing, choice.agree, floor)[0]
        if cover.states is not None and (earlier := cover.states.quadrature) is not None:
            orders = map(max, coarse.orders, _coarser(task, earlier).orders)
            coarse = dataclasses.replace(coarse, orders=tuple(orders))
        fine = choice.sufficing(functools.reduce(Quadrature.finer, _continuous(task), coarse))
        rough = choice.mixed(coarse).solved.probabilities
        found = _judged(choice.mixed(fine), choice.nodes(fine).weights, rough, floor, goal)
    return dataclasses.replace(choice.states, quadrature=fine), jax.device_get(found)


class Choice:
    """The states so far, which grow for whichever cell loses the most, and the mixtures on them."""

    def __init__(self, task: Task, goal: Goal, cover: Cover, floor: float, driver: Visible) -> None:
        assert task.cells is not None
        self.task, self.goal, self.cover, self.driver = task, goal, cover, driver
        self.net, self._mixed = task.cells.varied, {}
        counted = rules.holding_the_counts(
            self.net, Quadrature((3,) * len(self.net.structure.varied), floor)
        )
        # One name at a time, so that the trial stays small however many there are.
        trials = [
            dataclasses.replace(
                counted, orders=(*counted.orders[:i], _TRIAL_ORDER, *counted.orders[i + 1 :])
            )
            if i in _continuous(task)
            else counted
            for i in range(len(counted.orders))
        ]
        for name, trial in zip(self.net.structure.varied, trials, strict=True):
            nodes = self.nodes(trial)
            (matter,) = np.nonzero(nodes.weights > goal.tol / _MARGIN**2)
            for i in matter[np.argsort(nodes.values[name][matter])[[-1, 0]]]:
                # So rare a cell may well have values that cannot be.
                with contextlib.suppress(SolveError):
                    self._widen(nodes, i)
        if self.cover.states is None:
            self._widen(nodes := self.nodes(counted), int(np.argmax(nodes.weights)))

    @property
    def states(self) -> Truncation:
        assert self.cover.states is not None
        return self.cover.states

    def nodes(self, quadrature: Quadrature) -> Nodes:
        return jax.device_get(_nodes(self.net, quadrature))

    def _widen(self, nodes: Nodes, i: int) -> None:
        """To suffice for one cell, as far as its weight calls for."""
        cell = _cell(self.task, {name: x[i] for name, x in nodes.values.items()})
        tol = self.goal.tol / _MARGIN / (1.0 if self.goal.relative else nodes.weights[i] * 10)
        goal = self.goal._replace(tol=min(float(tol), 1e-3), cells=_CHUNK)
        states = project_cell(cell, goal, self.cover._replace(seeds=self._seeds(cell, nodes)))[0]
        self.cover = self.cover._replace(states=states)
        self._mixed.clear()

    def _seeds(self, cell: Task, nodes: Nodes) -> Counts | None:
        """The states in which all these cells start, if they differ in that."""
        structure, known = cell.kinetics.structure, cell.transitions.known
        differ = [bool(varied_behind(structure, [name])) for name in structure.species]
        if not len(places := np.flatnonzero(differ & cell.transitions.counted)):
            return None
        counts = np.asarray(_starts(self.task, nodes.values))[nodes.weights > 1e-30][:, places]
        own = cell.start.support(jax.device_get(cell.kinetics), known, self.goal.most_states)
        return product(own, places, np.unique(counts.clip(0), axis=0), self.goal.most_states)

    def mixed(self, quadrature: Quadrature) -> Mixed:
        if quadrature not in self._mixed:
            nodes, packed = (
                self.nodes(quadrature),
                jax.device_put(Packed.of(dataclasses.replace(self.states, quadrature=None))),
            )
            count, found = len(nodes.weights), []
            for first in range(0, count, _CHUNK):
                own = jax.tree.map(lambda x, first=first: padded(x[first:], _CHUNK), nodes)
                # A negative weight marks the padding, which is skipped.
                weights = np.where(first + np.arange(_CHUNK) < count, own.weights, -1.0)
                found.append(
                    jax.device_get(
                        _mix(self.task, packed, own._replace(weights=weights), self.goal)
                    )
                )
                self.driver.count(min(_CHUNK, count - first))
            self._mixed[quadrature] = _joined(found, count, int(np.argmax(nodes.weights)) // _CHUNK)
        return self._mixed[quadrature]

    def sufficing(self, quadrature: Quadrature) -> Quadrature:
        """The same, once the states suffice for its nodes."""
        nodes = self.nodes(quadrature)
        for _ in range(_MOST_ROUNDS):
            mixed = self.mixed(quadrature)
            losses = nodes.weights * mixed.errors.max(axis=1)
            allowed = self.goal.tol / 3 * _scale(mixed.chain, mixed.solved.probabilities, self.goal)
            if losses.sum() <= allowed:
                return quadrature
            self._widen(nodes, int(np.argmax(losses)))
        raise TooLargeError(
            f"no one set of states serves all the values of {listing(self.net.structure.varied)}, "
            "as when they change the order of events: use simulate"
        )

    def agree(self, first: Quadrature, second: Quadrature) -> bool:
        one, other = map(self.mixed, (first, second))
        p, goal = other.solved.probabilities, self.goal
        distance = _distance(other.chain, one.solved.probabilities, p, goal).max()
        if distance > goal.tol / _MARGIN * _scale(other.chain, p, goal):
            return False
        # A formula may read a varied name that the counts hardly depend on.
        ours, theirs = (
            _pooled(self.mixed(x).summaries, self.nodes(x).weights) for x in (first, second)
        )
        slack = _MOMENTS * goal.tol * (theirs.variance + 1e-6 * theirs.mean**2 + goal.tol)
        return not np.any(abs(ours.variance - theirs.variance) > slack)


@jit
def _starts(task: Task, values: dict[str, Array]) -> Float[Array, "nodes species"]:
    return jax.vmap(lambda own: starting(task.of_cell(own))[1])(values)


def _joined(chunks: list[Mixed], count: int, weightiest: int) -> Mixed:
    """On the host, for `count` nodes in all."""
    solved = jax.tree.map(lambda *x: functools.reduce(np.add, x), *(x.solved for x in chunks))
    initial = sum(x.chain.initial for x in chunks)
    each = jax.tree.map(lambda *x: np.concatenate(x)[:count], *(x[2:] for x in chunks))
    return Mixed(dataclasses.replace(chunks[weightiest].chain, initial=initial), solved, *each)
