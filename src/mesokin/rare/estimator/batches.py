"""Batches of paths until the estimate is good enough or the budget is spent, and its derivative."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import refuse_derivative, spoil
from mesokin.numerics.tracing import concrete
from mesokin.process.population import Population
from mesokin.process.status import Status
from mesokin.rare.estimator.paths import Batch, block_width
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision, Sampler, StoppingRule
from mesokin.rare.estimator.tally import WeightTally, merge
from mesokin.simulation.gradient import undifferentiable
from mesokin.simulation.layout import Layout
from mesokin.simulation.model import Model
from mesokin.simulation.progress import Progress
from mesokin.simulation.schedule import available_workers
from mesokin.simulation.score import flat

_BATCHES_AT_ONCE = 64


@jit
def _first_round(rule: StoppingRule, sampler: Sampler) -> tuple[Int[Array, ""], Int[Array, ""]]:
    runs, size = rule.first_round(sampler)
    return jnp.asarray(runs).astype(int), jnp.asarray(size).astype(int)


@jit
def _next_round(rule: StoppingRule, sampler: Sampler, tally: WeightTally) -> Int[Array, ""]:
    return jnp.where(tally.status == Status.OK, rule.next_round(sampler, tally), 0).astype(int)


def _batch(first: Any, i: Any, runs: Any, size: Any, budget: Any, xp: Any = jnp) -> Batch:
    """Batch `i` of a round of `runs` that begins with batch number `first`."""
    room = block_width() // size
    allowance = budget / FEWEST_REPLICAS
    return Batch(first + i, xp.minimum(room, runs - i * room), size, allowance)


_merge = jit(merge)


def _run_concrete(
    sampler: Sampler, problem: RareProblem, rule: StoppingRule, scored: bool
) -> WeightTally:
    """On all cores, with a progress bar. Tallies merge in order, so threads change nothing."""
    runs, size = (np.int64(x) for x in _first_round(rule, sampler))
    budget, first, total = np.float64(rule.budget), np.int64(0), None

    def work(batch: Batch) -> WeightTally:
        return jax.block_until_ready(sampler.run(problem, batch, scored))

    with ThreadPoolExecutor(available_workers()) as pool:
        while runs > 0:
            count, done = -(-runs // (block_width() // size)), 0
            # No one knows how many rounds there will be, so each has its own bar.
            with Progress(int(count), None, "sampling") as progress:
                while done < count:
                    # The first batch goes alone, or every thread would compile the same code.
                    some = range(done, min(count, done + (_BATCHES_AT_ONCE if total else 1)))
                    batches = [_batch(first, np.int64(i), runs, size, budget, np) for i in some]
                    for tally in pool.map(work, batches):
                        total, done = tally if total is None else _merge(total, tally), done + 1
                        progress.update(0, done)
                        if total.status.item() != Status.OK:
                            return total
            first, runs = first + count, np.int64(_next_round(rule, sampler, total))
    assert total is not None
    return total


@functools.partial(jit, static_argnums=3)
def _run_traced(
    sampler: Sampler, problem: RareProblem, rule: StoppingRule, scored: bool
) -> WeightTally:
    """The same batches in one traced loop. The members of a `vmap` take turns."""

    @sequential_vmap
    def rounds(sampler: Sampler, problem: RareProblem, rule: StoppingRule) -> WeightTally:
        runs, size = _first_round(rule, sampler)

        def one(first: Array, i: Array, runs: Array) -> WeightTally:
            return sampler.run(problem, _batch(first, i, runs, size, rule.budget), scored)

        def round_(state: tuple[WeightTally, Array, Array]) -> tuple[WeightTally, Array, Array]:
            total, first, runs = state
            count = -(-runs // (block_width() // size))
            total, _ = lax.while_loop(
                lambda s: (s[1] < count) & (s[0].status == Status.OK),
                lambda s: (merge(s[0], one(first, s[1], runs)), s[1] + 1),
                (total, 0 * count),
            )
            return total, first + count, _next_round(rule, sampler, total)

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, runs, runs, runs))
        nothing = zero.log_sum - jnp.inf
        empty = zero._replace(log_sum=nothing, log_squares=nothing, log_largest=nothing)
        return lax.while_loop(lambda s: s[2] > 0, round_, (empty, 0 * runs, runs))[0]

    return rounds(sampler, problem, rule)


def run(
    sampler: Sampler, problem: RareProblem, rule: StoppingRule, scored: bool = False
) -> WeightTally:
    """The tally of as many runs as the rule asks for."""
    known = concrete((sampler, problem, rule))
    return (
        _run_traced(sampler, problem, rule, scored)
        if known is None
        else _run_concrete(*known, scored)
    )


@jax.custom_jvp
def estimate(sampler: Sampler, problem: RareProblem, stop: Precision) -> WeightTally:
    """The tally of all runs. The derivative of its `log_sum` is the mean score of the hits."""
    return run(sampler, problem, stop)


@estimate.defjvp
def _estimate_jvp(primals: tuple, tangents: tuple) -> tuple[WeightTally, WeightTally]:
    reason = "a sampled probability has first derivatives only: use MasterEquation()"
    sampler, problem, stop = refuse_derivative(primals, reason)
    scored = run(sampler, problem, stop, scored=True)
    tally = scored._replace(gradient=scored.gradient[:0])
    change = _log_change(problem, tangents[1], scored.gradient)
    zeros = jax.tree.map(jnp.zeros_like, tally)._replace(status=np.zeros((), jax.dtypes.float0))
    return tally, zeros._replace(log_sum=change, log_squares=spoil(change))


def _log_change(problem: RareProblem, tangent: RareProblem, score: Array) -> Float[Array, ""]:
    """The change in log p, which is NaN where it moves a whole count or a jump in time."""
    parts = [(x.net, x.start, x.ts) for x in (problem.paths, tangent.paths)]
    numbers = functools.partial(_numbers, problem.layout)
    (model, _), (change, unknown) = jax.jvp(numbers, parts[0], parts[1])
    missing, direction = undifferentiable(model, 1) | ~jnp.isfinite(score), flat(change)
    known = jnp.where(missing, 0.0, score) @ jnp.where(missing, 0.0, direction)
    return known + spoil(jnp.where(missing, direction, 0.0)).sum() + spoil(unknown).sum()


@functools.partial(jit, static_argnums=0)
def _numbers(layout: Layout, net: Network, start: Population, ts: Array) -> tuple[Model, Array]:
    """The numbers that the score covers, and those that it does not."""
    kinetics = net.kinetics()
    mean, covariance = start.moments(kinetics)
    others = jnp.concatenate([mean * kinetics.volume, covariance.ravel(), ts])
    return Model.of(kinetics, layout), others
