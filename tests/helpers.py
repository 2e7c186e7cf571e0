"""Reference networks, random networks and exact answers that the tests share."""

import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import mesokin as mk

parse = mk.Network.parse
KEY = jax.random.key(0)
CASES = {
    c["name"]: c for c in json.loads((Path(__file__).parent / "reference/noise.json").read_text())
}


def reference(name):
    case = CASES[name]
    return parse("\n".join(case["reactions"]), case["parameters"], case["initial"], case["volume"])


def sampled_in_ci(cases, *sample):
    """Parameters for a table that is too long for CI. `make test-exhaustive` runs the others."""
    exhaustive = pytest.mark.exhaustive
    return [case if case in sample else pytest.param(case, marks=exhaustive) for case in cases]


def assert_within(estimate, stderr, exact, sigmas=4.0, precision=0.05):
    """`estimate` is within a few standard errors of `exact`.

    Inflated errors would pass anything, so they may be at most `precision` of the largest value.
    """
    estimate, stderr, exact = np.broadcast_arrays(*map(np.asarray, (estimate, stderr, exact)))
    report = f"{estimate} ± {stderr} against {exact}"

    assert (stderr <= precision * (np.abs(exact).max() + 1e-300)).all(), f"too imprecise: {report}"
    assert (np.abs(estimate - exact) <= sigmas * stderr + 1e-12 * np.abs(exact)).all(), report


def assert_moments(runs, name, mean, variance=None, at=-1, **options):
    assert_within(runs.mean[name][at], runs.stderr.mean[name][at], mean, **options)
    if variance is not None:
        assert_within(runs.variance[name][at], runs.stderr.variance[name][at], variance, **options)
        np.testing.assert_allclose(runs.stderr.mean[name][at] ** 2 * runs.n, variance, 0.2, 1e-20)


def assert_distributed(counts, probabilities):
    """Pearson's test of whole numbers against `probabilities[k]`, with rare values pooled."""
    counts = np.asarray(counts)
    assert np.allclose(counts, counts.round())
    size = len(probabilities)
    observed = np.bincount(np.minimum(counts.round().astype(int), size), minlength=size + 1)
    expected = len(counts) * np.append(probabilities, max(1 - np.sum(probabilities), 0))
    common = expected >= 10
    assert common.sum() >= 2
    rare = scipy.stats.poisson(expected[~common].sum() + 1e-9)
    assert min(rare.cdf(observed[~common].sum()), rare.sf(observed[~common].sum() - 1)) > 1e-5
    statistic = np.sum((observed - expected)[common] ** 2 / expected[common])
    assert scipy.stats.chi2.sf(statistic, common.sum()) > 1e-4


def poisson(mean):
    return scipy.stats.poisson.pmf(np.arange(int(mean + 10 * mean**0.5 + 10)), mean)


def master_equation(jumps, propensities, start, caps, t):
    """The exact distribution on a box of counts, written without any of the library's code."""
    states = list(itertools.product(*(range(cap + 1) for cap in caps)))
    index = {state: i for i, state in enumerate(states)}
    generator = np.zeros((len(states), len(states)))
    for state in states:
        for jump, rate in zip(jumps, propensities(*state), strict=True):
            target = tuple(np.add(state, jump))
            if target in index:
                generator[index[target], index[state]] += rate
                generator[index[state], index[state]] -= rate
    return scipy.linalg.expm(generator * t)[:, index[start]].reshape([cap + 1 for cap in caps])


def random_network(seed, size=4):
    """An open mass-action network with random wiring. Every species is fed and degraded."""
    rng = np.random.default_rng(seed)
    names = [f"X{i}" for i in range(size)]
    lines = [f"0 <-> {name}, 1, 1" for name in names]
    for _ in range(size):
        a, b, c = rng.choice(names, 3, replace=False)
        lines.append(rng.choice([f"{a} + {b} -> {c}", f"{a} -> {b}", f"2 {a} -> {b}"]) + ", 1")
    return with_random_rates(parse("\n".join(lines), volume=20.0), rng)


def with_random_rates(net, rng, spread=1.0):
    factors = np.exp(spread * rng.normal(size=len(net.parameters)))
    return net.set(dict(zip(net.parameters, factors * np.asarray(net.parameters), strict=True)))
