"""The solution on a given set of states, and whether they sufficed."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.steady.multistability import is_linear
from mesokin.master.condition import satisfied
from mesokin.master.division.cycle import span_of
from mesokin.master.division.generations import Generations, solve_cycles
from mesokin.master.events.plan import EventPlan
from mesokin.master.events.timeline import chain_with_events
from mesokin.master.generator import Chain, ChainSolution
from mesokin.master.solvers import classes
from mesokin.master.solvers.breakpoints import Itinerary, delayed_itinerary, itinerary_of
from mesokin.master.solvers.stationary import solve_stationary
from mesokin.master.solvers.transient import Stepping, solve_transient
from mesokin.master.space.graph import Graph
from mesokin.master.task import Goal, Task, starting
from mesokin.master.truncation import Truncation
from mesokin.network.draws import is_draw
from mesokin.network.named import Named
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.process.driver import Driver, Traced
from mesokin.process.status import Status, first_failure

# Starting probabilities add up to 1 only this closely.
_ROUNDING = 1e-11
# A stationary solve of this much work takes a few milliseconds, even as unoptimised code.
_SLIGHT_WORK, _UNOPTIMISED = 3e5, {"xla_backend_optimization_level": 0}


class Projection(NamedTuple):
    """A solution with its error bound at each time.

    Attributes:
        summary: The moments of a mixture, whose cells each read formulas by values of their own.
    """

    chain: Chain
    solved: ChainSolution
    error: Float[Array, " times"]
    status: Int[Array, ""]
    summary: Any = None


class Survey(NamedTuple):
    """A task on some states, and what the choice of a method reads of it.

    Attributes:
        active: Which transitions can fire from each state, at some time or other.
        firings: For each leg, roughly the most firings to expect from any one state.
    """

    chain: Chain
    itinerary: Itinerary | None
    active: Bool[Any, "transitions states"]
    firings: Float[Array, " legs"] | None


def survey(task: Task, states: Truncation) -> Survey:
    return _survey(_sized(task, states), states.graph, states.plan, states.mesh, states.switches)


def _sized(task: Task, states: Truncation) -> Task:
    """With the ranges that the states chose for bursts, and nothing that only a result reads."""
    transitions = states.transitions if task.transitions.bursts else task.transitions
    return dataclasses.replace(task, transitions=transitions, written=None)


@functools.partial(jit, static_argnums=4)
def _survey(task: Task, graph: Graph, plan: EventPlan | None, mesh: Array, switches: int) -> Survey:
    chain, itinerary = _posed(task, graph, plan, mesh, switches)
    active = (chain.rates(0.0).values > 0) | chain.timed[:, None]
    return Survey(chain, itinerary, active, itinerary and _mean_firings(chain, itinerary))


def _posed(
    task: Task, graph: Graph, plan: EventPlan | None, mesh: Array, switches: int
) -> tuple[Chain, Itinerary | None]:
    kinetics, transitions = task.kinetics, task.transitions
    counts = graph.counts
    if not transitions.counted.all():
        counts = jnp.where(transitions.counted, counts, task.start.counts(kinetics))
    initial = task.start.probabilities(kinetics, graph.counts, transitions.known) * graph.real
    passed = graph.real & satisfied(task.until, kinetics, counts)
    chain = Chain(kinetics, graph, counts, initial, passed, Named((), counts[:, :0]), transitions)
    if task.ts is None:
        return chain, None
    if task.rules is not None and plan is not None:
        chain = chain_with_events(chain, task.rules, plan, task.ts[-1])
    if task.cycling is not None:
        cycle = task.cycling.cycle(kinetics)
        mesh = jnp.append(mesh, span_of(cycle).shortest) if is_draw(task.cycling.length) else mesh
        itinerary = itinerary_of(chain.reacting, task.ts, chain.changes, mesh, switches)
        return chain, itinerary._replace(cycle=jax.tree.map(jnp.asarray, cycle))
    if task.layers is not None:
        rest = (task.ts, chain.changes, mesh, switches)
        return chain, delayed_itinerary(chain.reacting, task.layers, *rest)
    return chain, itinerary_of(chain.reacting, task.ts, chain.changes, mesh, switches)


def _mean_firings(chain: Chain, itinerary: Itinerary) -> Float[Array, " legs"]:
    legs = itinerary.every_leg
    spans = legs.end - legs.start

    def fastest(t: Any, epoch: Any) -> Array:
        return jnp.max(chain.rates(t).values.sum(axis=0) * chain.during(epoch))

    if not chain.timed.any() and chain.timeline is None:
        return spans * fastest(0.0, 0)
    samples = legs.start[:, None] + spans[:, None] * np.array([0.1, 0.5, 0.9])
    rates = lax.map(lambda x: fastest(*x), (samples.ravel(), jnp.repeat(legs.epoch, 3)))
    return spans * rates.reshape(samples.shape).max(axis=1)


def solve(task: Task, states: Truncation, goal: Goal) -> Projection:
    """The solution in a form that can be transformed. Its status says if the states sufficed."""
    given = (states.graph, states.plan, states.mesh, states.switches)
    method = _method(states, differentiable=True)
    return _solve(_sized(task, states), given, method, _limits(goal), goal.relative, states.bounded)


@filter_jit
def _solve(
    task: Task, given: tuple, method: Any, limits: tuple, relative: bool, bounded: bool
) -> Projection:
    chain, itinerary = _posed(task, *given)
    solved = _solved(Traced(), chain, itinerary, method)
    if bounded:  # The states were chosen to hold the modes, but those move with the values.
        solved = solved._replace(tail=solved.tail + _beyond_reach(task, method[0].sides))
    error, status = _judge(chain, solved, limits, relative)
    return Projection(chain, solved, error, first_failure(starting(task)[2], status))


def solve_surveyed(
    surveyed: Survey, states: Truncation, goal: Goal, driver: Driver | None = None, batch: int = 1
) -> Projection:
    """`solve`, for valid and concrete values. A `driver` takes a `batch` of legs at a time."""
    chain, itinerary, method = surveyed.chain, surveyed.itinerary, _method(states, False)
    rows = len(chain.passed) * states.transitions.copies
    if states.stationary and rows * states.bandwidth**2 <= _SLIGHT_WORK:
        return Projection(chain, *_solve_slight(chain, *method, _limits(goal)))
    if driver is None:
        found = _solve_and_judge(chain, itinerary, method, _limits(goal), goal.relative)
        return Projection(chain, *found)
    solved = _solved(driver, chain, itinerary, method._replace(batch=batch))
    return Projection(chain, solved, *_judge(chain, solved, _limits(goal), goal.relative))


@filter_jit
def _solve_and_judge(
    chain: Chain, itinerary: Itinerary | None, method: Any, limits: tuple, relative: bool
) -> tuple[ChainSolution, Array, Array]:
    solved = _solved(Traced(), chain, itinerary, method)
    return solved, *_judge(chain, solved, limits, relative)


@functools.partial(jit, static_argnums=(2, 3), compiler_options=_UNOPTIMISED)
def _solve_slight(
    chain: Chain, closed: classes.ClosedClasses, bandwidth: int, differentiable: bool, limits: tuple
) -> tuple[ChainSolution, Array, Array]:
    return _solve_and_judge(chain, None, (closed, bandwidth, differentiable), limits, False)


def _method(states: Truncation, differentiable: bool) -> Any:
    """What the solver reads of the states. Only what a derivative needs to know is static."""
    if states.stationary:
        return states.closed, states.bandwidth, differentiable
    if most := states.generations:
        most = most if differentiable else np.array(most)
        return Generations(states.variants, states.depth, states.substeps, states.terms, most)
    if (implicit := states.implicit) is not None:
        most = implicit.most if differentiable else np.array(implicit.most)
        return Stepping(states.variants, implicit=implicit._replace(most=most))
    if differentiable:
        return Stepping(states.variants, states.depth, states.substeps, states.terms)
    return Stepping(states.variants, states.depth, np.array(states.substeps))


def _limits(goal: Goal) -> tuple[np.ndarray, np.ndarray]:
    return np.array(goal.tol), np.array(goal.resolved)


def _solved(
    driver: Driver, chain: Chain, itinerary: Itinerary | None, method: Any
) -> ChainSolution:
    if itinerary is None:
        return solve_stationary(chain, *method)
    if itinerary.cycle is not None:
        return solve_cycles(chain, itinerary, method)
    return solve_transient(driver, chain, itinerary, method)


def holds_modes(task: Task, states: Truncation) -> bool:
    """Whether a stationary solve at these concrete values finds no mode beyond the states."""
    assert states.closed is not None
    linear = is_linear(jax.device_get(task).reacting.structure)
    return linear or not (states.bounded and _beyond_reach(task, states.closed.sides))


@jit
def _beyond_reach(task: Task, sides: Float[Array, "2 species"]) -> Float[Array, ""]:
    """The error bound that a mode outside the states calls for."""
    kinetics, start = lax.stop_gradient((task.kinetics, task.start))
    modes = classes.fixed_points(kinetics, task.transitions, start.counts(kinetics), thorough=False)
    return jnp.where(modes.any_beyond(sides), jnp.inf, 0.0)


@functools.partial(jit, static_argnums=3)
def _judge(
    chain: Chain, solved: ChainSolution, limits: tuple[Array, Array], relative: bool
) -> tuple[Array, Array]:
    (chain, solved), (tol, resolved) = lax.stop_gradient((chain, solved)), limits
    missing = jnp.abs(1 - chain.initial.sum())
    error = solved.leaked + solved.tail + (solved.passing if relative else solved.stepping)
    error += jnp.where(missing < _ROUNDING, 0.0, missing)
    error = jnp.where(solved.unresolved & resolved, jnp.inf, error)
    allowed = tol * (jnp.sum(solved.probabilities[-1] * chain.passed) if relative else 1.0)
    broken = 0.0 if chain.timeline is None else solved.lost @ chain.timeline.broken
    return error, first_failure(
        (broken > allowed, Status.OVERFLOW),
        (solved.invalid, Status.BAD_PROPENSITY),
        (~jnp.all(error <= allowed), Status.TRUNCATED),
    )
