"""Bursts, gamma delays and the draws of events, against closed forms and exact solves."""

import jax
import numpy as np
import pytest
import scipy.linalg
from helpers import KEY, parse
from numpy.testing import assert_allclose
from scipy import integrate, stats

import mesokin as mk

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def test_bursts_of_every_kind_have_their_moments():
    net = parse(
        "0 -> geometric(5) U, 1; U -> M, 2; M -> 0, 0.5; n = 4; volume = 3;"
        "0 -> (n) A + poisson(2) B + binomial(6, 0.25) C, 1; A -> 0, 1; B -> 0, 1; C -> 0, 1"
    )
    noise = mk.lna(net).counts()

    assert_allclose(noise.covariance[:2, :2] / 3, [[15, 10], [10, 50]])
    assert_allclose([noise.fano[k] for k in "ABC"], [2.5, 2, 1.625])
    assert_allclose(noise.cov("A", "B"), 3 * 4 * 2 / 2)


@slow
@exhaustive
def test_a_burst_has_a_gradient_along_time_and_its_noise_needs_no_correction():
    net = mk.models.bursty_gene()
    slope = jax.grad(lambda b: mk.lna(net.set(b=b), [0.7]).variance["P"][0])(5.0)
    better = mk.lna(net).corrected()

    # The variance is k b (1 - exp(-t)) + k b² (1 - exp(-2 t)).
    assert_allclose(slope, -4 * np.expm1(-0.7) - 40 * np.expm1(-1.4), 1e-6)
    assert_allclose([better.variance["P"], better.variance_error["P"]], [120, 0], atol=1e-9)


def exact_moments(bursts, losses, size):
    """Of one species at rest, from the rates of each gain and of a loss of two."""
    n = np.arange(size)
    generator = np.tril(bursts(n[:, None] - n, n), -1) + np.diag(losses(n)[2:], 2)
    p = scipy.linalg.null_space(generator - np.diag(generator.sum(axis=0)))[:, 0]
    mean = n @ p / p.sum()
    return np.array([mean, (n - mean) ** 2 @ p / p.sum()])


@slow
@pytest.mark.parametrize("changing", [False, pytest.param(True, marks=exhaustive)])
def test_the_corrections_of_bursts_leave_an_error_of_the_next_order(changing):
    size = "3 / (1 + P)" if changing else "3"
    net, errors = parse(f"0 -> geometric({size}) P, 1; 2 P -> 0, 1"), []
    for volume in (40, 80):
        exact = exact_moments(
            lambda gain, n, v=volume: (
                v * stats.nbinom.pmf(gain, 1, 1 / (1 + 3 / (1 + changing * n / v)))
            ),
            lambda n, v=volume: n * (n - 1) / v,
            400,
        )
        noise = mk.lna(net.set(volume=volume)).counts()
        better = noise.corrected()
        errors.append([np.array([x["P"], x.variance["P"]]) / exact - 1 for x in (noise, better)])

    assert_allclose(np.divide(*errors)[1], [4, 4], 0.1)
    assert_allclose(better.variance_error["P"], np.inf if changing else abs(errors[1][0][1]), 0.1)


def test_bursts_of_a_fast_species_reach_the_slow_one():
    net = parse("0 -> geometric(3) M, 2; M -> 0, 1e4; M -> M + P, 4e4; P -> 0, 1")

    # A firing makes X proteins, with E[X] = 3 · 4 and E[X (X - 1)] = 2 · 4² (3 + 3²).
    assert_allclose(mk.sslna(net, fast="M").fano["P"], 1 + 2 * 16 * 12 / 12 / 2)
    with pytest.raises(mk.ModelError, match="no heuristic reduction"):
        mk.hlna(net, fast="M")


DELAYED = (
    "0 -> geometric(2) N, k, then N -> M after gamma(tau, cv); M -> 0, 1; k = 3; tau = 2; cv = 0.5"
)


def waiting_moments(t):
    """Each burst leaves a thinned geometric number, so two integrals give the moments."""
    first, second = (
        integrate.quad(lambda s, n=n: stats.gamma.sf(s, 4, scale=0.5) ** n, 0, t)[0] for n in (1, 2)
    )
    return np.array([6 * first, 6 * first + 24 * second])


def test_a_species_that_waits_is_shown_by_name_and_its_stages_are_not():
    noise = mk.lna(net := parse(DELAYED))

    assert (noise.species, noise.mean.names, noise.stages) == (("N", "M"), ("N", "M"), (4,))
    assert_allclose([noise["N"], noise.cov("N", "N")], waiting_moments(60))
    assert "#" not in repr(noise)
    with pytest.raises(mk.ModelError, match="steps under way"):
        noise.jacobian  # noqa: B018
    with pytest.raises(mk.ModelError, match="steps under way"):
        mk.lna(net.set(cv=1.0), [1.0], start=noise)


@slow
@exhaustive
def test_steps_under_way_carry_over_from_rest_and_other_molecules_wait_for_nothing():
    net = parse(DELAYED).set(volume=2)
    rest, given = mk.lna(net), mk.lna(net, [1.5], start={"N": 7.0})

    assert_allclose([given["N"][0] - 7, 2 * given.variance["N"][0]], waiting_moments(1.5), 1e-6)
    assert_allclose(mk.lna(net, [1.5], start=rest).covariance[0], rest.covariance, 1e-6)


@slow
@exhaustive
def test_stages_are_passed_back_under_jit_and_checked():
    net = parse(DELAYED)
    variance = jax.jit(lambda net: mk.lna(net, [1.5], stages=(4,)).variance["N"][0])

    assert_allclose(variance(net), waiting_moments(1.5)[1], 1e-6)
    assert np.isnan(variance(net.set(cv=0.25)))
    assert_allclose(mk.lna(net).corrected().variance["N"], waiting_moments(60)[1])


@slow
def test_the_draws_of_events_add_their_variance():
    net = parse(
        "0 -> geometric(1) P, 5; 0 -> Q, 5; volume = 2; p = 0.25;"
        "when t >= 1: P = binomial(P, p) + poisson(3), Q = Q * gamma(2, 0.5)"
    )
    noise = mk.lna(net, [1.0]).counts()

    assert_allclose([noise["P"][0], noise.variance["P"][0]], [8.5, 30 / 16 + 30 / 16 + 6])
    assert_allclose([noise["Q"][0], noise.variance["Q"][0]], [20, 5 * 110 - 400])


@slow
@exhaustive
def test_division_along_time_has_gradients_and_paths():
    net = parse("0 -> geometric(2) P, 10; divide after T; T = 1")

    def variance(period):
        return mk.lna(net.set(T=period), [2.5]).variance["P"][0]

    # 100 a unit of time, of which each division keeps a quarter, and adds a quarter of the mean.
    # That leaves 30 T after the first and 40 T after the second.
    assert_allclose(jax.value_and_grad(variance)(1.0), [40 + 100 * 0.5, 40 - 200], 1e-6)
    paths = mk.lna(net, [0.5, 2.5]).sample(key=KEY, n=20_000)
    assert abs(paths.variance["P"][1] - 90) < 4 * paths.stderr.variance["P"][1] < 5


@pytest.mark.parametrize("value", ["exp(normal(0, 1))", "binomial(P, uniform(0, 1))"])
def test_an_assignment_that_is_not_linear_in_its_draws_is_refused(value):
    with pytest.raises(mk.ModelError, match="not linear in its draws"):
        mk.lna(parse(f"0 -> P, 1; when t >= 1: P = {value}"), [2.0])
