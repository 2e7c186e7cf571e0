"""Likelihood ratios for the new draws, against differences of closed forms."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_within, parse, sampled_in_ci
from scipy import integrate, stats

import mesokin as mk

REPLICATES = 16


class Case(NamedTuple):
    """The mean of A at the time `t`, as a function of all values but the `missing`."""

    text: str
    values: dict
    mean: Callable
    missing: dict = {}  # noqa: RUF012
    t: float = 2.0
    sampling: str = "lineage"


def waiting(k, tau, cv, d):
    law = stats.gamma(cv**-2, scale=tau * cv**2)
    return k * integrate.quad(lambda u: law.sf(u) * np.exp(-d * u), 0, 2)[0]


def lognormal_growth_rate(T, cv):
    z, weights = np.polynomial.hermite_e.hermegauss(80)
    sigma, rate = np.log1p(cv**2) ** 0.5, 1 / T
    lengths = T * np.exp(sigma * z - sigma**2 / 2)
    for _ in range(200):
        rate += np.log(2 * np.average(np.exp(-rate * lengths), weights=weights)) / T
    return rate


CYCLES = {"k": 4.0, "T": 1.0, "cv": 0.7}
CASES = {
    "bursts and draws": Case(
        """0 -> geometric(b) A + poisson(c * (1 + t)) A + binomial(n, p) A + (m) A, k
        k ~ lognormal(mean, cv); when t >= 1: A = binomial(A, q) + poisson(dose)""",
        {"b": 1.5, "c": 0.5, "p": 0.4, "mean": 2.0, "cv": 0.5, "q": 0.6, "dose": 3.0}
        | {"n": 3.0, "m": 1.0},
        lambda b, c, p, mean, cv, q, dose, n, m: (
            mean * (q * (b + 1.5 * c + n * p + m) + (b + 2.5 * c + n * p + m)) + dose
        ),
    ),
    "delays": Case(
        """0 -> 2 N, k, then N -> 0 after gamma(tau, cv); N -> 0, d; A := N + B + C
        0 -> B, 1, then B -> 0 after fixed; 0 -> C, 1, then C -> 0 after uniform(low, 2)""",
        {"k": 2.0, "tau": 1.0, "cv": 0.6, "d": 0.3, "fixed": 1.0, "low": 1.0},
        lambda k, fixed, low, **others: 2 * waiting(k, **others) + fixed + (low + 2) / 2,
    ),
    "drawn parameters": Case(
        """0 -> A, k * u; k ~ gamma(mean, cv); u ~ uniform(low, 2); A ~ poisson(first * k)
        0 -> A, r; r = 0.5; when t >= 1: r = gamma(r * c, 0.5) + uniform(0, high)""",
        {"mean": 2.0, "cv": 0.5, "low": 1.0, "first": 1.0, "r": 0.5, "c": 3.0, "high": 2.0},
        lambda mean, cv, low, first, r, c, high: mean * (low + 2 + first) + r + r * c + high / 2,
    ),
    "lineage": Case(
        "0 -> A, k; divide after gamma(T, cv)",
        CYCLES,
        lambda k, T, cv: k * T * (3 + cv**2) / 2,
        t=16.0,
    ),
    "population": Case(
        "0 -> A, k; divide after gamma(T, cv)",
        CYCLES,
        lambda k, T, cv: k * T * cv**2 / (2 ** (cv**2) - 1),
        t=10.0,
        sampling="population",
    ),
    "lognormal population": Case(
        "0 -> A, k; divide after lognormal(T, cv)",
        CYCLES,
        lambda k, T, cv: k / lognormal_growth_rate(T, cv),
        t=10.0,
        sampling="population",
    ),
    "growth": Case(
        "L' = g * L; L = 1; 0 -> A, k * L; divide when L >= size",
        {"k": 4.0},
        lambda k: k * (np.exp(0.5 * 2) / 2 - 0.5) / 0.5,
        {"g": 0.5, "size": 2.0},
    ),
    "no spread": Case(
        """0 -> A + geometric(b) B, k; 0 -> C, r, then C -> 0 after gamma(tau, 0)
        r ~ gamma(m, 0); divide after T; when t >= 1, delay = lag: k = 2 * k""",
        {"k": 4.0, "T": 1.2, "lag": 0.5},
        lambda k, T, lag: k * (T / 2 + (1 + lag - T) + 2 * (1 - lag)),
        {"b": 0.0, "tau": 1.0, "m": 1.0},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled_in_ci(CASES, "delays"))
def test_a_gradient_is_right_or_nan(name):
    text, values, mean, missing, t, sampling = CASES[name]
    net, names = parse(text, values | missing), [*values, *missing]

    def found(vector, key):
        changed = net.set(dict(zip(names, vector, strict=True)))
        return mk.simulate(changed, [t], key=key, n=4000, sampling=sampling).mean["A"][0]

    vector, keys = jnp.array([*(values | missing).values()]), jax.random.split(KEY, REPLICATES)
    means, slopes = jax.jit(jax.vmap(jax.value_and_grad(found), (None, 0)))(vector, keys)
    samples = np.column_stack([means, slopes[:, : len(values)]])
    differences = [
        np.subtract(*(mean(**values | {k: x + h}) for h in (1e-5, -1e-5))) / 2e-5
        for k, x in values.items()
    ]
    stderr = samples.std(axis=0, ddof=1) / REPLICATES**0.5
    assert_within(samples.mean(axis=0), stderr, [mean(**values), *differences], sigmas=5)
    assert np.isnan(slopes[:, len(values) :]).all()
