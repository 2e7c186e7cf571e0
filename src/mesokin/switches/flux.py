"""The mean passage time from a weighted ensemble, however long a cell would have to wait.

Once cells have settled in their state, they leave it at a constant rate λ. So with S(t) the share
that is still waiting, the mean time is ∫ S dt up to a horizon H, plus S(H) / λ. Splitting measures
λ over the second half of the horizon, and two tests say whether the cells had settled by then.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int

from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import refuse_derivative
from mesokin.numerics.tracing import concrete
from mesokin.process.driver import Driver, SliceReport, Traced, Visible
from mesokin.process.status import Status, first_failure
from mesokin.rare.estimator.batches import log_change
from mesokin.rare.estimator.paths import Batch, PathRunner, WeightedBlock
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision
from mesokin.rare.estimator.tally import WeightTally, empty_like, merge
from mesokin.rare.splitting.bins import SLOTS
from mesokin.rare.splitting.emphasis import Generation
from mesokin.rare.splitting.ensemble import GENERATIONS, Splitting, evolve

Scalar = Float[Any, ""]
Course = Float[Any, "2 generations"]

# The second quarter of the horizon is compared with what comes after.
_EARLY, _LATE = slice(GENERATIONS // 4, GENERATIONS // 2), slice(GENERATIONS // 2, None)
# Standard errors by which the rate, and the weight of any of a thousand bins, may seem to change.
_RATE_ERRORS, _BIN_ERRORS = 3.0, 4.0
# Smaller changes than these shares of the rate and of a bin's weight leave no bias to speak of.
_RATE_CHANGE, _BIN_CHANGE = 0.03, 0.25
# A bin that fills this much more slowly than cells meet the condition is left to fill.
_SLOW_FILLING = 1e-3


class Settling(Splitting):
    """Splitting whose bins are the same at all times. Its `log_scale` is that of λ H."""

    paths: ClassVar[int] = 512
    dropped: ClassVar[float] = 0.2
    # On a steep barrier, a path that climbs twice between resamplings outweighs all around it.
    stage_firings: ClassVar[float] = 0.2

    def periods(self, problem: RareProblem) -> int:
        return 1

    def probability(self, so_far: Scalar) -> Scalar:
        # Cells that pass before they settle may be many, and say nothing of the rate.
        return jnp.exp(self.log_scale)


class FluxSums(NamedTuple):
    """Sums over replicas.

    Attributes:
        courses: The weight that met the condition in each generation, over exp(`log_scale`), and
            the weight that was still waiting at its end.
        products: Of the entries of `courses` with each other.
        scores: The derivatives of `courses`, if the paths carried a score.
        bins: Each bin's late share of the weight, its gain since the early one, and the square of
            that gain.
    """

    tally: WeightTally
    courses: Course
    products: Float[Any, "2 generations 2 generations"]
    scores: Float[Any, "2 generations numbers"]
    bins: Float[Any, "3 binnings slots"]


class Flux(NamedTuple):
    """What the replicas show.

    Attributes:
        log_rate: Of λ.
        error: The standard error of `log_time`.
        rise: The logarithm of λ over the rate in the second quarter of the horizon.
        filling: Whether some states are still gaining weight.
        score: The derivative of `log_time`, if the paths carried a score.
    """

    log_time: Scalar
    error: Scalar
    log_rate: Scalar
    rise: Scalar
    rise_error: Scalar
    filling: Bool[Any, ""]
    tally: WeightTally
    score: Float[Any, " numbers"]

    @property
    def settled(self) -> Bool[Array, ""]:
        steady = jnp.abs(self.rise) <= jnp.maximum(_RATE_ERRORS * self.rise_error, _RATE_CHANGE)
        return steady & ~self.filling


def _unit(sampler: Settling) -> Scalar:
    """A scale for the hits, which keeps their squares from underflowing."""
    return jnp.exp(jnp.maximum(sampler.log_scale, -300.0) * jnp.isfinite(sampler.log_scale))


def _observe(runner: PathRunner, block: WeightedBlock) -> tuple[Array, Array]:
    """The weight that has met the condition and the weight that waits, and their derivatives."""
    passed, weights = jnp.exp(block.hits.logs).sum(), jnp.exp(block.lanes.memory.weight.log)
    slopes = jnp.zeros((2, 0))
    if block.lanes.score is not None:
        waiting = jnp.where(weights > 0, runner.score_of(block.lanes) * weights, 0.0).sum(axis=1)
        slopes = jnp.stack([passed * block.hits.gradient, waiting])
    return jnp.stack([passed, weights.sum()]), slopes


def _shares(history: Generation, window: slice) -> Float[Array, "binnings slots"]:
    slots, weights = history.slots[window], history.weights[window]
    totals = jax.vmap(lambda own: jnp.zeros(SLOTS).at[own].add(weights), 1)(slots)
    return totals / (weights.sum() + 1e-300)


@functools.partial(jit, static_argnums=3)
def _replica(sampler: Settling, problem: RareProblem, batch: Batch, scored: bool) -> FluxSums:
    tally, history, observed = evolve(sampler, problem, batch, scored, _observe)
    courses, scores = (
        jnp.stack([jnp.diff(x[:, 0], axis=0, prepend=0.0) / _unit(sampler), x[:, 1]])
        for x in observed
    )
    late = _shares(history, _LATE)
    gain = late - _shares(history, _EARLY)
    products = jnp.tensordot(courses, courses, 0)
    return FluxSums(tally, courses, products, scores, jnp.stack([late, gain, gain**2]))


@jit
def _added(a: FluxSums, b: FluxSums) -> FluxSums:
    return FluxSums(merge(a.tally, b.tally), *map(jnp.add, a[1:], b[1:]))


def _logs(courses: Course, unit: Scalar, horizon: Scalar) -> Float[Array, "3"]:
    """Of the mean time, of λ, and of its rise. Hazards cancel any drift in the total weight."""
    (hits, waiting), span = courses, horizon / GENERATIONS
    survival = jnp.cumprod(1 / (1 + unit * hits / (waiting + 1e-300)))
    exposure = span * (waiting + unit * hits / 2)
    early, late = (unit * hits[x].sum() / exposure[x].sum() for x in (_EARLY, _LATE))
    within = span * (survival.sum() + (1 - survival[-1]) / 2)
    log_time = jnp.log(within * late + survival[-1]) - jnp.log(late)
    return jnp.stack([log_time, jnp.log(late), jnp.log(late / early)])


@jit
def _flux(sampler: Settling, sums: FluxSums, horizon: Scalar) -> Flux:
    runs = sums.tally.runs
    logs = functools.partial(_logs, unit=_unit(sampler), horizon=horizon)
    (log_time, log_rate, rise), slopes = logs(sums.courses), jax.jacrev(logs)(sums.courses)
    # The logs do not change when all weights are scaled, so their linear terms have no mean.
    squares = jnp.einsum("kab,abcd,kcd->k", slopes, sums.products, slopes)
    error, _, rise_error = jnp.sqrt(squares * runs / (runs - 1))
    score = jnp.einsum("ab,abn->n", slopes[0], sums.scores)

    late, gain, square = sums.bins
    # Without a trend a gain is as likely as a loss, which bounds its sum however long its tails.
    gaining = (gain > _BIN_ERRORS * jnp.sqrt(square)) & (gain > _BIN_CHANGE * late)
    filling = jnp.any(gaining & (gain > _SLOW_FILLING * runs * horizon * jnp.exp(log_rate)))
    return Flux(log_time, error, log_rate, rise, rise_error, filling, sums.tally, score)


@jit
def _more_replicas(sampler: Settling, stop: Precision, sums: FluxSums, horizon: Scalar) -> Array:
    """By the stopping rule of a rare event, given the error of the time in place of its own."""
    tally, flux = sums.tally, _flux(sampler, sums, horizon)
    first = FEWEST_REPLICAS if stop.runs is None else jnp.minimum(FEWEST_REPLICAS, stop.runs)
    more = jnp.where(tally.runs > 0, stop.next_round(sampler, with_error(tally, flux.error)), first)
    going = (tally.status == Status.OK) & ((tally.runs == 0) | flux.settled)
    return jnp.where(going, more, 0).astype(int)


def with_error(tally: WeightTally, error: Scalar) -> WeightTally:
    """That of replicas whose mean has this relative standard error."""
    spread = jnp.log1p(jnp.nan_to_num(error, nan=1.0) ** 2 * (tally.runs - 1))
    return tally._replace(log_squares=2 * tally.log_sum - jnp.log(tally.runs) + spread)


def _rounds(
    driver: Driver, sampler: Settling, problem: RareProblem, stop: Precision, scored: bool
) -> Flux:
    def one(first: Int[Any, ""], i: Any) -> FluxSums:
        batch = Batch(first + i, np.int64(1), np.int64(1), stop.budget / FEWEST_REPLICAS)
        sums = jax.block_until_ready(_replica(sampler, problem, batch, scored))
        driver.count()
        return sums

    def advance(total: FluxSums, _: Any) -> tuple[FluxSums, SliceReport]:
        more = _more_replicas(sampler, stop, total, problem.t_max)
        work = functools.partial(one, total.tally.runs.astype(int))
        total = driver.fold(work, _added, more, total, lambda x: x.tally.status == Status.OK)
        return total, SliceReport(going=more > 0)

    nothing = Batch(np.int64(0), np.int64(0), np.int64(0), np.float64(0))
    like = jax.eval_shape(lambda: _replica(sampler, problem, nothing, scored))
    empty = FluxSums(empty_like(like.tally), *(np.zeros(x.shape) for x in like[1:]))
    return _flux(sampler, driver.run_to_end(advance, empty), problem.t_max)


@functools.partial(jit, static_argnums=3)
def _traced(sampler: Settling, problem: RareProblem, stop: Precision, scored: bool) -> Flux:
    rounds = functools.partial(_rounds, Traced(), scored=scored)
    return sequential_vmap(lambda args: rounds(*args))((sampler, problem, stop))


def _run(sampler: Settling, problem: RareProblem, stop: Precision, scored: bool) -> Flux:
    if (known := concrete((sampler, problem, stop))) is None:
        return _traced(sampler, problem, stop, scored)
    with Visible("sampling") as driver:
        return _rounds(driver, *known, scored)


@jax.custom_jvp
def measure(sampler: Settling, problem: RareProblem, stop: Precision) -> Flux:
    """The flux up to the horizon `problem.t_max`. Only its `log_time` has a derivative."""
    return _run(sampler, problem, stop, scored=False)


@measure.defjvp
def _measure_jvp(primals: tuple, tangents: tuple) -> tuple[Flux, Flux]:
    reason = "a sampled passage time has first derivatives only: use MasterEquation()"
    sampler, problem, stop = refuse_derivative(primals, reason)
    scored = _run(sampler, problem, stop, scored=True)
    none = scored.score[:0]
    flux = scored._replace(score=none, tally=scored.tally._replace(gradient=none))
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, jax.typeof(x).to_tangent_aval().dtype), flux)
    return flux, zeros._replace(log_time=log_change(problem, tangents[1], scored.score))


@jit
def verdict(sampler: Settling, flux: Flux) -> Int[Array, ""]:
    """The status of an estimate."""
    reliable = sampler.is_reliable(with_error(flux.tally, flux.error))
    return first_failure(flux.tally.status, (~(reliable & flux.settled), Status.UNRELIABLE))
