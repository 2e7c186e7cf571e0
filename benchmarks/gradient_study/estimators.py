"""Estimates of the gradient of a mean and a variance, each with its variance and its CPU time."""

import time
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from gradient_study.problems import Problem

# The runs of one call, along time and at rest.
RUNS = 1000, 256
# Calls are repeated for so long, and at least so often.
_SECONDS, _FEWEST_CALLS = 1.5, 8
# The step of the coupled differences, in the logarithm of a constant.
_STEP = 0.05


class Found(NamedTuple):
    """`gradient` is the average of `calls` estimates, each of this `variance` and cost."""

    gradient: list
    variance: list
    seconds: float
    calls: int = 1


def _timed(work, *args):
    started = time.process_time()
    return jax.block_until_ready(work(*args)), time.process_time() - started


def _with_logs(net, logs):
    return net.set({f"k{j}": k for j, k in enumerate(jnp.exp(logs))})


def statistics(problem: Problem, net, key, runs=RUNS):
    """The mean and the variance, by exact simulation."""
    import mesokin as mk

    if problem.end:
        result = mk.simulate(net, problem.ts, key=key, n=runs[0])
    else:
        result = mk.stationary(net, key=key, n=runs[1], timing=problem.timing)
    return jnp.hstack([result.mean[problem.output], result.variance[problem.output]])


def exact_statistics(problem: Problem, net):
    import mesokin as mk

    result = mk.master_equation(net, problem.ts if problem.end else None, tol=1e-12)
    return np.hstack([result.mean[problem.output], result.variance[problem.output]])


def master_equation(problem: Problem) -> Found:
    net, steps = problem.network(), 1e-4 * np.eye(len(problem.steps))
    up, down = (
        np.array([exact_statistics(problem, _with_logs(net, problem.logs + x)) for x in side]).T
        for side in (steps, -steps)
    )
    return Found(((up - down) / 2e-4).tolist(), (0 * up).tolist(), 0.0)


def by_default(problem: Problem) -> Found:
    """What `jax.jacrev` gives, in whichever version of mesokin is imported."""
    net = problem.network()
    slopes = jax.jit(jax.jacrev(lambda x, key: statistics(problem, _with_logs(net, x), key)))
    slopes(problem.logs, jax.random.key(0))
    calls = []
    while len(calls) < _FEWEST_CALLS or sum(seconds for _, seconds in calls) < _SECONDS:
        calls.append(_timed(slopes, problem.logs, jax.random.key(1 + len(calls))))
    samples, seconds = map(np.array, zip(*calls, strict=True))
    mean, variance = samples.mean(axis=0), samples.var(axis=0, ddof=1)
    return Found(mean.tolist(), variance.tolist(), float(np.median(seconds)), len(calls))


def _from_runs(by_run: np.ndarray, seconds: float) -> Found:
    """From each run's own share, shaped (runs, 2, constants)."""
    variance = by_run.var(axis=0, ddof=1) / len(by_run)
    return Found(by_run.mean(axis=0).tolist(), variance.tolist(), seconds)


def coupled_differences(problem: Problem) -> Found:
    """Central differences of runs that share as many firings as they can, for each constant."""
    from mesokin.simulation.coupled.together import simulate_together

    net, n = problem.network(), 1056 if problem.end else 64

    @jax.jit
    def by_pair(step, key):
        ends = (_with_logs(net, problem.logs + x * step / 2) for x in (-1, 1))
        x = simulate_together(*ends, problem.ts, key=key, n=n, keep=problem.output)[problem.output]
        powers = jnp.stack([x, (x - x.mean(axis=(1, 2), keepdims=True)) ** 2], axis=-1)
        return (powers[1] - powers[0]).mean(axis=1) / _STEP

    steps = _STEP * np.eye(len(problem.steps))
    compiled = by_pair.lower(steps[0], jax.random.key(0)).compile()
    calls = [_timed(compiled, step, jax.random.key(j)) for j, step in enumerate(steps)]
    found, seconds = zip(*calls, strict=True)
    return _from_runs(np.stack(found, axis=-1), sum(seconds))


def gumbel_softmax(problem: Problem) -> Found:
    """stochastix's default: exact runs, differentiated as if each choice of reaction were soft."""
    import stochastix
    from stochastix.kinetics import HillRepressor, MassAction

    import mesokin as mk

    net, ts = problem.network(), jnp.asarray(problem.ts)
    steps = int(1.2 * mk.simulate(net, ts[-1:], key=jax.random.key(0), n=256).firings.max())

    def reaction(step):
        law = HillRepressor(step.repressor, 1.0, step.half, 2.0) if step.repressor else None
        return stochastix.Reaction(step.equation, law or MassAction(1.0))

    def constants(network):
        laws = [x.kinetics for x in network.reactions]
        return [law.k if isinstance(law, MassAction) else law.v for law in laws]

    # Its constructors take concrete values only, and its propensities are binomial coefficients.
    blank = stochastix.ReactionNetwork(list(map(reaction, problem.steps)))
    factors = np.array([2 if step.equation.startswith("2 ") else 1 for step in problem.steps])

    def powers(logs, key):
        network = eqx.tree_at(constants, blank, list(factors * jnp.exp(logs)))
        start = jnp.array([problem.initial.get(name, 0) for name in network.species], float)
        options = {"T": ts[-1], "max_steps": steps, "save_propensities": False}
        run = stochastix.stochsimsolve(key, network, start, **options).interpolate(ts)
        x = run.x[:, network.species.index(problem.output)]
        return jnp.array([x.mean(), (x**2).mean()]), x.mean()

    keys = jax.random.split(jax.random.key(0), int(np.clip(1.5e6 // steps, 8, 1000)))
    work = jax.jit(jax.vmap(jax.jacrev(powers, has_aux=True), (None, 0)))
    (slopes, means), seconds = _timed(work.lower(problem.logs, keys).compile(), problem.logs, keys)
    first, second = np.moveaxis(np.asarray(slopes), 1, 0)
    return _from_runs(np.stack([first, second - 2 * float(means.mean()) * first], axis=1), seconds)
