"""Batches of paths until the estimate is good enough or the budget is spent, and its derivative."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.network import Network
from mesokin.numerics.derivatives import refuse_derivative, spoil
from mesokin.numerics.tracing import concrete
from mesokin.rare.guide import STAGES, Guide
from mesokin.rare.paths import WORK_PER_STAGE, Batch, Experiment, block_width, run_batch
from mesokin.rare.tally import Tally, merge, t_quantile
from mesokin.results.start import Start, start_moments
from mesokin.results.status import Status
from mesokin.simulation.gradient import undifferentiable
from mesokin.simulation.layout import Layout
from mesokin.simulation.model import Model
from mesokin.simulation.progress import Progress
from mesokin.simulation.schedule import available_workers
from mesokin.simulation.score import flat

FEWEST_REPLICAS = 32
LARGEST_ERROR = 0.1
LARGEST_SHARE = 1 / 8
FEWEST_EFFECTIVE_PATHS = 200
_FEWEST_PATHS_IN_A_REPLICA = 4
_FIRST_PATHS = 1024
# A first round that may be the last aims at this many firings, if that leaves it `_FIRST_PATHS`.
_FIRST_FIRINGS = 2e7
_BATCHES_AT_ONCE = 64


class Stop(NamedTuple):
    """When to stop.

    Attributes:
        rtol: The half-width of the interval to reach, over the estimate.
        budget: The work that may be spent.
        runs: The exact number of runs, or 0 to go by `rtol`.
    """

    rtol: Float[Any, ""]
    budget: Float[Any, ""]
    runs: Float[Any, ""]


def is_reliable(tally: Tally, resampled: bool) -> Bool[Array, ""]:
    """Whether the error is small, and rests on enough runs to be believed."""
    if resampled:
        spread = tally.largest_share <= LARGEST_SHARE
    else:
        spread = tally.effective_runs >= FEWEST_EFFECTIVE_PATHS
    return (tally.hits > 0) & (tally.relative_error <= LARGEST_ERROR) & spread


def half_width(tally: Tally) -> Float[Array, ""]:
    """Of the 95% interval, over the estimate."""
    return t_quantile(tally.runs - 1) * tally.relative_error


@jax.jit
def _first_round(experiment: Experiment, stop: Stop) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The runs to begin with, and the paths in each."""
    guide, size, runs = experiment.sampler, jnp.ones(()), _FIRST_PATHS
    if isinstance(guide, Guide):
        runs = jnp.where(stop.runs > 0, stop.runs, FEWEST_REPLICAS)
        cost = jnp.maximum(guide.firings, WORK_PER_STAGE * STAGES)
        enough = jnp.maximum(_FIRST_FIRINGS, _FIRST_PATHS * cost)
        enough = jnp.where((stop.rtol > 0) & (stop.runs == 0), enough, jnp.inf)
        paths = jnp.minimum(0.85 * stop.budget, enough) / (runs * cost)
        # The largest replicas that the budget allows and that fill a block.
        width = block_width()
        size = jnp.maximum(width // jnp.ceil(width / paths), _FEWEST_PATHS_IN_A_REPLICA)
        runs = FEWEST_REPLICAS
    runs = jnp.where(stop.runs > 0, jnp.minimum(runs, stop.runs), runs)
    return runs.astype(int), size.astype(int)


@functools.partial(jax.jit, static_argnums=2)
def _next_round(tally: Tally, stop: Stop, resampled: bool) -> Int[Array, ""]:
    """The further runs that the goal seems to need, within the budget."""
    shortfall = (half_width(tally) / stop.rtol) ** 2
    reliable = is_reliable(tally, resampled)
    # Overshooting a little makes it rare to stop just because the spread happened to look small.
    growth = jnp.clip(jnp.nan_to_num(1.2 * shortfall, nan=4.0), jnp.where(reliable, 1.25, 2.0), 4.0)
    wanted = jnp.where(reliable & (shortfall <= 1), 0.0, jnp.ceil(tally.runs * (growth - 1)))
    wanted = jnp.where(stop.runs > 0, stop.runs - tally.runs, wanted)
    affordable = jnp.floor(0.98 * (stop.budget / tally.work - 1) * tally.runs)
    # A last round that the budget cuts to almost nothing is not worth its start.
    affordable = jnp.where((affordable < 0.02 * tally.runs) & (affordable < wanted), 0, affordable)
    return (jnp.minimum(wanted, affordable) * (tally.status == Status.OK)).astype(int)


def _batch(first: Any, i: Any, runs: Any, size: Any, stop: Stop, xp: Any = jnp) -> Batch:
    """Batch `i` of a round of `runs` that begins with batch number `first`."""
    room = block_width() // size
    allowance = stop.budget / FEWEST_REPLICAS
    return Batch(first + i, xp.minimum(room, runs - i * room), size, allowance)


_merge = jax.jit(merge)


def _run_concrete(experiment: Experiment, stop: Stop, scored: bool) -> Tally:
    """On all cores, with a progress bar. Tallies merge in order, so threads change nothing."""
    resampled = isinstance(experiment.sampler, Guide)
    runs, size = (np.int64(x) for x in _first_round(experiment, stop))
    host, first, total = Stop(*map(np.float64, stop)), np.int64(0), None

    def work(batch: Batch) -> Tally:
        return jax.block_until_ready(run_batch(experiment, batch, scored)[0])

    with ThreadPoolExecutor(available_workers()) as pool:
        while runs > 0:
            count, done = -(-runs // (block_width() // size)), 0
            # No one knows how many rounds there will be, so each has its own bar.
            with Progress(int(count), None, "sampling") as progress:
                while done < count:
                    # The first batch goes alone, or every thread would compile the same code.
                    some = range(done, min(count, done + (_BATCHES_AT_ONCE if total else 1)))
                    batches = [_batch(first, np.int64(i), runs, size, host, np) for i in some]
                    for tally in pool.map(work, batches):
                        total, done = tally if total is None else _merge(total, tally), done + 1
                        progress.update(0, done)
                        if total.status.item() != Status.OK:
                            return total
            first, runs = first + count, np.int64(_next_round(total, stop, resampled))
    assert total is not None
    return total


@functools.partial(jax.jit, static_argnums=2)
def _run_traced(experiment: Experiment, stop: Stop, scored: bool) -> Tally:
    """The same batches in one traced loop. The members of a `vmap` take turns."""
    resampled = isinstance(experiment.sampler, Guide)

    @sequential_vmap
    def run(experiment: Experiment, stop: Stop) -> Tally:
        runs, size = _first_round(experiment, stop)

        def one(first: Array, i: Array, runs: Array) -> Tally:
            return run_batch(experiment, _batch(first, i, runs, size, stop), scored)[0]

        def round_(state: tuple[Tally, Array, Array]) -> tuple[Tally, Array, Array]:
            total, first, runs = state
            count = -(-runs // (block_width() // size))
            total, _ = lax.while_loop(
                lambda s: (s[1] < count) & (s[0].status == Status.OK),
                lambda s: (merge(s[0], one(first, s[1], runs)), s[1] + 1),
                (total, 0 * count),
            )
            return total, first + count, _next_round(total, stop, resampled)

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, runs, runs, runs))
        nothing = zero.log_sum - jnp.inf
        empty = zero._replace(log_sum=nothing, log_squares=nothing, log_largest=nothing)
        return lax.while_loop(lambda s: s[2] > 0, round_, (empty, 0 * runs, runs))[0]

    return run(experiment, stop)


def _run(experiment: Experiment, stop: Stop, scored: bool) -> Tally:
    known = concrete((experiment, stop))
    return _run_traced(experiment, stop, scored) if known is None else _run_concrete(*known, scored)


@jax.custom_jvp
def estimate(experiment: Experiment, stop: Stop) -> Tally:
    """The tally of all runs. The derivative of its `log_sum` is the mean score of the hits."""
    return _run(experiment, stop, False)


@estimate.defjvp
def _estimate_jvp(primals: tuple, tangents: tuple) -> tuple[Tally, Tally]:
    reason = "a sampled probability has first derivatives only: use MasterEquation()"
    experiment, stop = refuse_derivative(primals, reason)
    scored = _run(experiment, stop, True)
    tally = scored._replace(gradient=scored.gradient[:0])
    change = _log_change(experiment, tangents[0], scored.gradient)
    zeros = jax.tree.map(jnp.zeros_like, tally)._replace(status=np.zeros((), jax.dtypes.float0))
    return tally, zeros._replace(log_sum=change, log_squares=spoil(change))


def _log_change(experiment: Experiment, tangent: Experiment, score: Array) -> Float[Array, ""]:
    """The change in log p, which is NaN where it moves a whole count or a jump in time."""
    parts = [(x.net, x.start, x.ts) for x in (experiment.problem, tangent.problem)]
    numbers = functools.partial(_numbers, experiment.layout)
    (model, _), (change, unknown) = jax.jvp(numbers, parts[0], parts[1])
    missing, direction = undifferentiable(model, 1) | ~jnp.isfinite(score), flat(change)
    known = jnp.where(missing, 0.0, score) @ jnp.where(missing, 0.0, direction)
    return known + spoil(jnp.where(missing, direction, 0.0)).sum() + spoil(unknown).sum()


@functools.partial(jax.jit, static_argnums=0)
def _numbers(layout: Layout, net: Network, start: Start, ts: Array) -> tuple[Model, Array]:
    """The numbers that the score covers, and those that it does not."""
    kinetics = net.kinetics()
    mean, covariance = start_moments(kinetics, start)
    others = jnp.concatenate([mean * kinetics.volume, covariance.ravel(), ts])
    return Model.of(kinetics, layout), others
