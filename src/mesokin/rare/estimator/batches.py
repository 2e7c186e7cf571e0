"""Batches of paths until the estimate is good enough or the budget is spent, and its derivative."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import refuse_derivative, spoil
from mesokin.numerics.tracing import concrete
from mesokin.process.driver import Driver, SliceReport, Traced, Visible
from mesokin.process.population import Population
from mesokin.process.status import Status
from mesokin.rare.estimator.paths import Batch, block_width
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision, Sampler, StoppingRule
from mesokin.rare.estimator.tally import WeightTally, empty_like, merge
from mesokin.simulation.engine.gradient import undifferentiable
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.score import flat


class _Round(NamedTuple):
    """`runs` runs of `size` paths, in `batches` batches that are numbered from `first`."""

    first: Int[Any, ""]
    batches: Int[Any, ""]
    runs: Int[Any, ""]
    size: Int[Any, ""]


@jit
def _next_round(rule: StoppingRule, sampler: Sampler, total: WeightTally, last: _Round) -> _Round:
    runs, size = rule.first_round(sampler)
    runs = jnp.where(total.runs > 0, rule.next_round(sampler, total), runs)
    runs = jnp.where(total.status == Status.OK, runs, 0).astype(int)
    size = jnp.asarray(size).astype(int)
    return _Round(last.first + last.batches, -(-runs // (block_width() // size)), runs, size)


@jit
def _batch(budget: Float[Any, ""], round_: _Round, i: Int[Any, ""]) -> Batch:
    room = block_width() // round_.size
    runs = jnp.minimum(room, round_.runs - i * room)
    return Batch(round_.first + i, runs, round_.size, budget / FEWEST_REPLICAS)


def _rounds(
    driver: Driver, sampler: Sampler, problem: RareProblem, rule: StoppingRule, scored: bool
) -> WeightTally:
    def one(round_: _Round, i: Any) -> WeightTally:
        tally = jax.block_until_ready(sampler.run(problem, _batch(rule.budget, round_, i), scored))
        driver.count()
        return tally

    def advance(state: tuple[WeightTally, _Round], _: Any) -> tuple[tuple, SliceReport]:
        total, round_ = state[0], _next_round(rule, sampler, *state)
        work = functools.partial(one, round_)
        total = driver.fold(work, merge, round_.batches, total, lambda x: x.status == Status.OK)
        return (total, round_), SliceReport(going=round_.batches > 0)

    none = _Round(*np.array([0, 0, 0, 1]))
    nothing = _batch(rule.budget, none, none.first)
    like = jax.eval_shape(lambda: sampler.run(problem, nothing, scored))
    return driver.run_to_end(advance, (empty_like(like), none))[0]


@functools.partial(jit, static_argnums=3)
def _traced(
    sampler: Sampler, problem: RareProblem, rule: StoppingRule, scored: bool
) -> WeightTally:
    # Each member of a `vmap` needs its own number of runs, so they take turns.
    rounds = functools.partial(_rounds, Traced(), scored=scored)
    return sequential_vmap(lambda args: rounds(*args))((sampler, problem, rule))


def run(
    sampler: Sampler, problem: RareProblem, rule: StoppingRule, scored: bool = False
) -> WeightTally:
    """The tally of as many runs as the rule asks for."""
    known = concrete((sampler, problem, rule))
    if known is None:
        return _traced(sampler, problem, rule, scored)
    with Visible("sampling") as driver:
        return _rounds(driver, *known, scored)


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
    change = log_change(problem, tangents[1], scored.gradient)
    zeros = jax.tree.map(jnp.zeros_like, tally)._replace(status=np.zeros((), jax.dtypes.float0))
    return tally, zeros._replace(log_sum=change, log_squares=spoil(change))


def log_change(problem: RareProblem, tangent: RareProblem, score: Array) -> Float[Array, ""]:
    """The change in log p, which is NaN where it moves a whole count or a jump in time."""
    parts = [(x.net, x.start, x.ts) for x in (problem.paths, tangent.paths)]
    numbers = functools.partial(_numbers, problem.layout)
    (model, _), (change, unknown) = jax.jvp(numbers, parts[0], parts[1])
    if problem.paths.models_differ:
        missing, direction = ~jnp.isfinite(score), ravel_pytree(tangent.paths.net)[0]
    else:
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
