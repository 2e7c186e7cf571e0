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
from mesokin.process.devices import available_threads
from mesokin.process.driver import Visible
from mesokin.process.population import Population
from mesokin.process.status import Status
from mesokin.rare.paths import Batch, Experiment, block_width, run_batch
from mesokin.rare.splitting import Splitting, run_replica
from mesokin.rare.stopping import FEWEST_REPLICAS, Rule, Stop
from mesokin.rare.tally import Tally, merge
from mesokin.rare.weights import Sampler
from mesokin.simulation.engine.gradient import undifferentiable
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.score import flat

_BATCHES_AT_ONCE = 64


@jit
def _first_round(rule: Rule, sampler: Sampler) -> tuple[Int[Array, ""], Int[Array, ""]]:
    runs, size = rule.first_round(sampler)
    return jnp.asarray(runs).astype(int), jnp.asarray(size).astype(int)


@jit
def _next_round(rule: Rule, sampler: Sampler, tally: Tally) -> Int[Array, ""]:
    return jnp.where(tally.status == Status.OK, rule.next_round(sampler, tally), 0).astype(int)


def _tally(experiment: Experiment, batch: Batch, scored: bool) -> Tally:
    if isinstance(experiment.sampler, Splitting):
        return run_replica(experiment, batch, scored)
    return run_batch(experiment, batch, scored)[0]


def _batch(first: Any, i: Any, runs: Any, size: Any, budget: Any, xp: Any = jnp) -> Batch:
    """Batch `i` of a round of `runs` that begins with batch number `first`."""
    room = block_width() // size
    allowance = budget / FEWEST_REPLICAS
    return Batch(first + i, xp.minimum(room, runs - i * room), size, allowance)


_merge = jit(merge)


def _run_concrete(experiment: Experiment, rule: Rule, scored: bool) -> Tally:
    """On all cores, with a progress bar. Tallies merge in order, so threads change nothing."""
    runs, size = (np.int64(x) for x in _first_round(rule, experiment.sampler))
    budget, first, total = np.float64(rule.budget), np.int64(0), None

    def work(batch: Batch) -> Tally:
        return jax.block_until_ready(_tally(experiment, batch, scored))

    with ThreadPoolExecutor(available_threads()) as pool:
        while runs > 0:
            count, done = -(-runs // (block_width() // size)), 0
            # No one knows how many rounds there will be, so each has its own bar.
            with Visible("sampling", int(count)) as driver:
                while done < count:
                    # The first batch goes alone, or every thread would compile the same code.
                    some = range(done, min(count, done + (_BATCHES_AT_ONCE if total else 1)))
                    batches = [_batch(first, np.int64(i), runs, size, budget, np) for i in some]
                    for tally in pool.map(work, batches):
                        total, done = tally if total is None else _merge(total, tally), done + 1
                        driver.count()
                        if total.status.item() != Status.OK:
                            return total
            first, runs = first + count, np.int64(_next_round(rule, experiment.sampler, total))
    assert total is not None
    return total


@functools.partial(jit, static_argnums=2)
def _run_traced(experiment: Experiment, rule: Rule, scored: bool) -> Tally:
    """The same batches in one traced loop. The members of a `vmap` take turns."""

    @sequential_vmap
    def rounds(experiment: Experiment, rule: Rule) -> Tally:
        runs, size = _first_round(rule, experiment.sampler)

        def one(first: Array, i: Array, runs: Array) -> Tally:
            return _tally(experiment, _batch(first, i, runs, size, rule.budget), scored)

        def round_(state: tuple[Tally, Array, Array]) -> tuple[Tally, Array, Array]:
            total, first, runs = state
            count = -(-runs // (block_width() // size))
            total, _ = lax.while_loop(
                lambda s: (s[1] < count) & (s[0].status == Status.OK),
                lambda s: (merge(s[0], one(first, s[1], runs)), s[1] + 1),
                (total, 0 * count),
            )
            return total, first + count, _next_round(rule, experiment.sampler, total)

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, runs, runs, runs))
        nothing = zero.log_sum - jnp.inf
        empty = zero._replace(log_sum=nothing, log_squares=nothing, log_largest=nothing)
        return lax.while_loop(lambda s: s[2] > 0, round_, (empty, 0 * runs, runs))[0]

    return rounds(experiment, rule)


def run(experiment: Experiment, rule: Rule, scored: bool = False) -> Tally:
    """The tally of as many runs as the rule asks for."""
    known = concrete((experiment, rule))
    return _run_traced(experiment, rule, scored) if known is None else _run_concrete(*known, scored)


@jax.custom_jvp
def estimate(experiment: Experiment, stop: Stop) -> Tally:
    """The tally of all runs. The derivative of its `log_sum` is the mean score of the hits."""
    return run(experiment, stop)


@estimate.defjvp
def _estimate_jvp(primals: tuple, tangents: tuple) -> tuple[Tally, Tally]:
    reason = "a sampled probability has first derivatives only: use MasterEquation()"
    experiment, stop = refuse_derivative(primals, reason)
    scored = run(experiment, stop, scored=True)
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


@functools.partial(jit, static_argnums=0)
def _numbers(
    layout: ReactionLayout, net: Network, start: Population, ts: Array
) -> tuple[JumpModel, Array]:
    """The numbers that the score covers, and those that it does not."""
    kinetics = net.kinetics()
    mean, covariance = start.moments(kinetics)
    others = jnp.concatenate([mean * kinetics.volume, covariance.ravel(), ts])
    return JumpModel.of(kinetics, layout), others
