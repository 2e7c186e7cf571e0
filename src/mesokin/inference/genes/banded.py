"""The costs of genes whose network has a band of rates, in compiled batches."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int

from mesokin.deterministic.steady.multistability import is_linear
from mesokin.errors import TooLargeError
from mesokin.inference.genes.distribution import (
    EDGE,
    FLOOR,
    LEAST_CHANCE,
    Course,
    Model,
    Solved,
    States,
    has_mode_beyond,
    solve,
)
from mesokin.inference.genes.networks import as_captured, with_stepwise_bursts
from mesokin.inference.genes.points import (
    MOST_STATES,
    TOO_LARGE,
    Genes,
    Numbers,
    Points,
    Resolution,
    Vectors,
)
from mesokin.inference.genes.table import Cells, Counts
from mesokin.inference.likelihoods.start import as_at_start
from mesokin.inference.likelihoods.term import scatter_root
from mesokin.inference.transform import ParameterTransform
from mesokin.master.solvers.breakpoints import choose_mesh
from mesokin.master.space.transitions import transitions_of
from mesokin.network.expression import Call, Expr
from mesokin.network.named import Named
from mesokin.network.network import Network, kinetics_of
from mesokin.numerics.compiled import jit
from mesokin.numerics.kernel import each_member, on_cpu
from mesokin.numerics.padding import padded, rounded_up
from mesokin.process.cycles import follows_the_clock
from mesokin.process.driver import Visible
from mesokin.process.schedule import Leg, room_for, timed_switches

# Each bound on a count is this times a power of two, since each is compiled.
_LEAST_BOUND = 32
# A search may double a gene's first bounds, or its time steps, this often.
_MOST_DOUBLINGS = 7
# The most multiplications in an elimination, and probabilities kept along time.
_MOST_WORK, _MOST_KEPT = 3e7, 4e6
# Time steps are multiplied only while the states at all times, as many times over, are so few.
# One solution then takes about a second.
_MOST_STEPPED = 2**19
# A batch has about so many states in all its time steps, and at most so many points, on a CPU.
_BATCH_STATES, _MOST_POINTS, _STEPS_PER_TIME = 2**18, 64, 25
# An accelerator's batches are this many times as large.
_ACCELERATED = 16
# The binomial chances of capture are worked out so many at a time.
_CHANCES_AT_ONCE = 2**17


class Outcomes(NamedTuple):
    """A gene's distinct measurements, and how many cells show each.

    Attributes:
        places: Of their times.
        capture: What the network has not taken over of it.
    """

    places: Int[Any, "*genes outcomes"]
    counts: Int[Any, "*genes outcomes"]
    capture: Float[Any, "*genes outcomes"]
    cells: Float[Any, "*genes outcomes"]


class BandedProblem:
    """The model, the cells, and the sets of states that any gene has needed so far."""

    def __init__(
        self, net: Network, name: str, cells: Cells, stationary: bool, transform: ParameterTransform
    ) -> None:
        capture = cells.capture
        if (most := capture.max()) < 1 and (fewer := as_captured(net, name, most, stationary)):
            net, capture = fewer, capture / most
        nonlinear = _if_nonlinear(as_at_start(net, ()), name) if stationary else None
        net, bursts = with_stepwise_bursts(net)
        ts, places = np.zeros(1), np.zeros(len(capture), int)
        if cells.times is not None and (not stationary or follows_the_clock(net.structure)):
            ts, places = np.unique(cells.times.clip(0), return_inverse=True)
        resting, course = as_at_start(net, ()) if stationary else None, _course(net, name, ts)
        self.model = jax.device_put(Model(net, resting, nonlinear, course, transform, name))
        self.thinned, self.times, self.capture = bool(capture.min() < 1), len(ts), capture
        # Cells of one kind differ only in their counts.
        self.kinds, self.kind = np.unique(np.c_[places, capture], axis=0, return_inverse=True)
        kinetics = jax.device_get(kinetics_of(net))
        molecules = kinetics.initial * kinetics.molecules_per_unit
        self.seed = np.round(molecules * self.model.transitions.counted)[None]
        self.measured, self.bursts = net.structure.index[name], np.isin(net.species, bursts)
        self._states: dict[tuple[int, ...], States | None] = {}
        self._lock = threading.Lock()

    def states(self, doublings: tuple[int, ...]) -> States | None:
        """With the bound on each species doubled so often, or None if those are too many."""
        with self._lock:
            if doublings not in self._states:
                self._states[doublings] = self._found(doublings)
            return self._states[doublings]

    def _found(self, doublings: tuple[int, ...]) -> States | None:
        bounds = np.where(self.bursts, 1, _LEAST_BOUND * 2.0 ** np.array(doublings))
        if bounds[self.measured] > min(MOST_STATES, _MOST_KEPT / self.times):
            return None
        try:
            states = States.within(self.model, self.seed, bounds, 2 * MOST_STATES)
        except TooLargeError:
            return None
        size = len(states.start)
        affordable = size <= MOST_STATES and size * states.width**2 <= _MOST_WORK
        return jax.device_put(states) if affordable else None

    def costs(self, counts: Counts, driver: Visible) -> tuple["BandedCosts", list[str]]:
        """And why each gene has none, or an empty text."""
        costs = BandedCosts(self, counts, driver)
        lacking = (self.states(tuple(row[:-1])) is None for row in costs.coarsest.tolist())
        return costs, [TOO_LARGE if x else "" for x in lacking]


def _if_nonlinear(net: Network, name: str) -> Network | None:
    reacting = transitions_of(net.structure, [name]).part_of(jax.device_get(kinetics_of(net)))
    return None if is_linear(reacting.structure) else net


def _course(net: Network, name: str, ts: np.ndarray) -> Course | None:
    if not ts[-1]:
        return None
    kinetics, mesh = kinetics_of(net), np.zeros(0)
    if not (stepwise := all(_is_stepwise(net, rate) for rate in net.structure.rates)):
        reacting = transitions_of(net.structure, [name]).part_of(kinetics)
        # One molecule more of everything, so that no rate is zero for want of it.
        cell = Named(net.species, (kinetics.initial + 1 / kinetics.molecules_per_unit)[None])
        mesh = choose_mesh(reacting, cell, Leg(np.append(0.0, ts[:-1]), ts, None, None))  # pyright: ignore[reportArgumentType]
    return Course(ts, mesh, room_for(kinetics, kinetics.initial_levels, ts[-1]), stepwise)


def _is_stepwise(net: Network, law: Expr | Any) -> bool:
    """Whether it reads the clock only through switches and inputs that step."""
    structure = net.structure
    if isinstance(law, Call):
        return law in timed_switches(structure) or all(_is_stepwise(net, x) for x in law.args)
    if isinstance(law, str) and law in structure.running:
        return _is_stepwise(net, structure.running[law])
    smooth = {"t", *(name for name, course in net.inputs.items() if course.kind != "step")}
    return smooth.isdisjoint(structure.reads([law]))


class BandedCosts:
    """A resolution holds the doublings of the bound on each species, and then of the time steps."""

    def __init__(self, problem: BandedProblem, counts: Counts, driver: Visible) -> None:
        self.problem, self.driver = problem, driver
        counts, capture = np.minimum(counts, 2 * MOST_STATES), problem.capture
        self.outcomes = _tallied(counts, problem.kinds, problem.kind)
        # The counts of poorly captured cells say little of the largest number of molecules.
        molecules = np.nan_to_num(counts) / np.maximum(capture, np.median(capture))
        needed = np.tile(problem.seed[0], (len(counts), 1))
        needed[:, problem.measured] = np.maximum(needed[:, problem.measured], molecules.max(axis=1))
        doublings = np.ceil(np.log2((needed + 4) / EDGE / _LEAST_BOUND)).clip(0)
        self.coarsest = np.pad(doublings.astype(int), ((0, 0), (0, 1)))

    def __call__(self, gene: Genes, x: Vectors, resolution: Resolution) -> Points:
        points = Points.unknown(gene, x, resolution)
        keys = resolution[:, :-1] @ 32.0 ** np.arange(resolution.shape[1] - 1)
        for key in np.unique(keys):
            (places,) = np.nonzero(keys == key)
            states = self.problem.states(tuple(resolution[places[0], :-1].tolist()))
            assert states is not None
            size = self._batch_size(states)
            for first in range(0, len(places), size):
                self._fill(points, places[first : first + size], states, size)
        return points.checked()

    def _batch_size(self, states: States) -> int:
        problem, more = self.problem, 1 if on_cpu() else _ACCELERATED
        steps = 1 if problem.model.course is None else _STEPS_PER_TIME * problem.times
        work = len(states.start) * (steps + problem.thinned * len(problem.capture) // 16)
        return int(np.clip(more * _BATCH_STATES // work, 1, more * _MOST_POINTS))

    def _fill(self, points: Points, places: np.ndarray, states: States, size: int) -> None:
        problem, rows = self.problem, padded(places, size)
        most = min(len(problem.kinds) * states.members.shape[1], rounded_up(len(problem.capture)))
        outcomes = Outcomes(*(field[points.gene[rows], :most] for field in self.outcomes))
        given = np.arange(size) < len(places), points.x[rows], points.resolution[rows, -1], outcomes
        found = _evaluate(problem.thinned, problem.model, states, *given)
        for field, values in zip(points[-len(found) :], found, strict=True):
            field[places] = np.asarray(values)[: len(places)]
        self.driver.count(0)

    def finer(self, points: Points, allowed: Numbers) -> Resolution:
        errors, resolution = points.errors, points.resolution
        wanted = errors > allowed[:, None] / np.count_nonzero(errors, axis=1, keepdims=True)
        finer = resolution + (wanted & (resolution < self.coarsest[points.gene] + _MOST_DOUBLINGS))
        for row in np.unique(finer[:, :-1], axis=0):
            lacking = (finer[:, :-1] == row).all(axis=1)
            if (states := self.problem.states(tuple(row.tolist()))) is not None:
                work = len(states.start) * self.problem.times * 2 ** finer[:, -1]
                lacking &= (finer[:, -1] > 0) & (work > _MOST_STEPPED)
            finer[lacking] = resolution[lacking]
        return finer


def _tallied(counts: Counts, kinds: np.ndarray, kind: Int[np.ndarray, " cells"]) -> Outcomes:
    shape = (len(counts), rounded_up(len(kind)))
    codes, cells = np.zeros(shape, int), np.zeros(shape)
    for i, row in enumerate(counts):
        seen = ~np.isnan(row)
        own, many = np.unique(row[seen].astype(int) * len(kinds) + kind[seen], return_counts=True)
        codes[i, : len(own)], cells[i, : len(own)] = own, many
    places, capture = kinds[codes % len(kinds)].transpose(2, 0, 1)
    return Outcomes(places.astype(np.int32), (codes // len(kinds)).astype(np.int32), capture, cells)


@functools.partial(jit, static_argnums=0)
def _evaluate(thinned: bool, model: Model, states: States, wanted: Array, *given: Any) -> tuple:
    """The last fields of `Points`. What only pads the batch costs a CPU nothing."""
    size, choices = len(model.transform.names), len(states.bounds) + 1
    nothing = (*map(np.zeros, ((), size, (size, size), (), choices)), np.False_)

    def member(wanted: Array, own: tuple) -> tuple:
        return lax.cond(wanted, lambda: _point(thinned, model, states, *own), lambda: nothing)

    return each_member(member, wanted, given)


def _point(
    thinned: bool, model: Model, states: States, x: Array, doublings: Array, outcomes: Outcomes
) -> tuple:
    slopes, solved = solve(model, states, x, doublings)
    cells, at = outcomes.cells, (outcomes.places, outcomes.counts)
    if thinned:
        logs, rough, at_edge, scores = _captured(slopes, solved, outcomes)
    else:
        logs, rough, at_edge, scores = solved.logs[at], solved.rough[at], 0 * cells, slopes[at]
    log_likelihood, gradient = cells @ logs, -cells @ scores
    root = scatter_root(scores.T, cells[None])
    cost, information = -log_likelihood, root @ root.T
    if (transform := model.transform).unknowns.priors:
        prior, slope = jax.value_and_grad(transform.log_prior)(x)
        cost, gradient = cost - prior, gradient - slope
        information += jax.jacfwd(transform.prior_root)(x) ** 2
    measured = np.array([name == model.name for name in model.net.species])
    edges = cells.sum() * (states.edges @ solved.highest) + measured * (cells @ at_edge)
    edges += cells.sum() * has_mode_beyond(model, states, x)
    errors = jnp.append(edges, jnp.abs(cells @ (logs - rough)))
    possible = jnp.all((logs > np.log(LEAST_CHANCE)) | (cells == 0))
    return cost, gradient, information, log_likelihood, errors, possible


def _captured(slopes: Array, solved: Solved, outcomes: Outcomes) -> tuple[Array, ...]:
    """Each outcome's log-chance, its rough one, the share of it from the edge, and its score."""
    p, molecules = jnp.exp(solved.logs), np.arange(solved.logs.shape[1])
    columns = [p, jnp.exp(solved.rough), p * (molecules > EDGE * molecules[-1])]
    table = jnp.concatenate([jnp.stack(columns, axis=2), p[..., None] * slopes], axis=2)
    log_factorials = gammaln(molecules + 1.0)
    # One slice of this holds the factorials of the molecules that were missed.
    shifted = jnp.append(jnp.full(len(molecules), jnp.inf), log_factorials)

    def outcome(row: tuple[Array, Array, Array]) -> Array:
        place, count, capture = row
        missed = lax.dynamic_slice_in_dim(shifted, len(molecules) - count, len(molecules))
        ways = log_factorials - log_factorials[count] - missed
        missing = jnp.maximum(molecules - count, 0) * jnp.log(jnp.maximum(1 - capture, FLOOR))
        chances = jnp.exp(ways + count * jnp.log(capture) + missing)
        return chances @ table[place if len(p) > 1 else 0]

    sums = lax.map(outcome, outcomes[:3], batch_size=rounded_up(_CHANCES_AT_ONCE // len(molecules)))
    chance, rough = sums[:, 0] + FLOOR, sums[:, 1] + FLOOR
    return jnp.log(chance), jnp.log(rough), sums[:, 2] / chance, sums[:, 3:] / chance[:, None]
