"""`start=` means the same to every method."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, parse, sampled_in_ci
from scipy import stats

import mesokin as mk

NET = parse("0 -> A, k; A -> A + B, 1; A -> 0, 1; B -> 0, 1; k = 4; A = 1; B = 2")
AT_REST = [4, 4], [[4, 2], [2, 6]]
ZERO = np.zeros((2, 2))
NORMAL = dist.MultivariateNormal(jnp.full(2, 20.0), jnp.array(AT_REST[1], float))
PAIR = np.array([[1, -1], [-1, 1]])


@functools.cache
def solved(method, volume=1.0):
    options = {"key": KEY, "n": 16} if method is mk.stationary else {}
    return method(NET.set(volume=volume), **options)


def sampled():
    found = solved(mk.stationary)
    cells = np.asarray(found.runs.values).reshape(-1, 2)
    return found, cells.mean(axis=0), np.cov(cells.T)


# Each gives the start, its mean and its covariance.
STARTS = {
    "numbers": lambda: ({"A": 3}, [3, 2], ZERO),
    "scalars": lambda: (
        {"A": dist.Poisson(3.0), "B": dist.Gamma(16.0, 2.0)},
        [3, 8],
        np.diag([3, 4]),
    ),
    "multinomial": lambda: (dist.Multinomial(8, jnp.array([0.25, 0.75])), [2, 6], 1.5 * PAIR),
    "normal": lambda: (NORMAL, [20, 20], AT_REST[1]),
    "steady_state": lambda: (solved(mk.steady_state), AT_REST[0], ZERO),
    "lna": lambda: (solved(mk.lna), *AT_REST),
    "lna in counts": lambda: (solved(mk.lna, 10.0).counts(), AT_REST[0], np.array(AT_REST[1]) / 10),
    "exact": lambda: (solved(mk.master_equation), *AT_REST),
    "exact in counts": lambda: (
        solved(mk.master_equation, 2.0).counts(),
        AT_REST[0],
        np.array(AT_REST[1]) / 2,
    ),
    "stationary": sampled,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", sampled_in_ci(STARTS, "multinomial", "exact in counts"))
def test_every_method_starts_from_the_same_cells(kind):
    start, mean, covariance = STARTS[kind]()
    for volume in (1.0, 10.0):
        net, n = NET.set(volume=volume), 4000
        np.testing.assert_allclose(mk.ode(net, [0.0], start=start).values.array[0], mean, rtol=1e-6)
        noise = mk.lna(net, [0.0], start=start)
        np.testing.assert_allclose(noise.mean.array[0], mean, rtol=1e-6)
        np.testing.assert_allclose(noise.covariance[0], covariance, rtol=1e-3, atol=1e-9)

        runs = mk.simulate(net, [0.0], key=KEY, n=n, start=start)
        if start is NORMAL:  # which the master equation refuses
            assert_moments(runs, "B", mean[1], covariance[1][1] + 1 / 12 / volume**2)
            continue

        exact = mk.master_equation(net, [0.0], start=start)
        # Halves go up, and rounding adds about a twelfth of a molecule squared.
        halves = 0.25 * (kind == "exact in counts" and volume == 1)
        np.testing.assert_allclose(exact.mean.array[0], np.add(mean, halves), rtol=1e-3)
        np.testing.assert_allclose(exact.covariance[0], covariance, 1e-3, 0.1 / volume**2)

        joint = np.asarray(exact.marginal("A", "B")[0])
        a, b = (np.asarray(runs.counts()[name][:, 0]).astype(int) for name in "AB")
        seen = np.bincount(a * joint.shape[1] + b, minlength=joint.size)
        # By the Dvoretzky-Kiefer-Wolfowitz inequality, chance breaks this bound once in 10,000.
        assert np.abs(np.cumsum(seen / n - joint.ravel())).max() < np.sqrt(5 / n)


@pytest.mark.slow
def test_an_exact_start_stays_exact_in_other_units_and_volumes():
    start = solved(mk.master_equation, 2.0).counts()
    poisson = stats.poisson.pmf(np.arange(30), 8)
    for volume, step in ((2.0, 1), (10.0, 5)):
        found = mk.master_equation(NET.set(volume=volume), [0.0], start=start)
        np.testing.assert_allclose(found.marginal("A")[0, : 30 * step : step], poisson, rtol=1e-7)


@pytest.mark.slow
def test_a_start_from_moments_has_tails_that_no_reaction_leads_to():
    found = mk.master_equation(parse("A -> 0, 1; B -> 0, 1"), [0.0], start=solved(mk.lna), keep="A")
    np.testing.assert_allclose(found.marginal("A")[0, :22], stats.poisson.pmf(range(22), 4), 1e-3)


@pytest.mark.slow
def test_a_species_that_is_left_out_is_summed_over():
    found = mk.master_equation(NET, [0.0], start=dist.Poisson(jnp.array([3.0, 1.0])), keep="A")
    np.testing.assert_allclose(found.marginal("A")[0, :20], stats.poisson.pmf(range(20), 3))


def test_a_start_that_has_no_probabilities_on_states_is_refused_by_its_cause():
    fixed = parse("0 -> A, B; B = 1; species B")
    calls = {
        "joint MultivariateNormal": (NET, NORMAL),
        "less than a molecule apart": (NET.set(volume=0.5, A=2), {"A": dist.Poisson(3.0)}),
        "finite mean and variance": (NET, {"A": dist.Pareto(1.0, 1.5)}),
        "B is in no reaction": (fixed, {"B": dist.Poisson(3.0)}),
    }
    for message, (net, start) in calls.items():
        with pytest.raises(mk.ModelError, match=message):
            mk.master_equation(net, [0.0], start=start)
