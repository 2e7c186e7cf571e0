"""Cells that differ, against the law of total variance."""

import jax
import numpy as np
import pytest
from helpers import parse
from numpy.testing import assert_allclose

import mesokin as mk
from mesokin.process.status import Status

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
VARIED = "0 -> P, k; P -> 0, 1; k ~ gamma(m, cv); m = 100; cv = 0.5; volume = 2"


def test_a_rate_that_differs_adds_its_variance():
    noise = mk.lna(parse(VARIED))

    assert_allclose([noise["P"], noise.variance["P"], noise.cov("P", "P")], [100, 2550, 2550])
    with pytest.raises(mk.ModelError, match="cells that differ"):
        noise.spectrum(1.0)


@slow
def test_the_mixture_has_gradients_and_fails_with_a_status_where_its_nodes_are_too_few():
    net = parse(VARIED)

    def variance(values):
        noise = mk.lna(net.set(m=values[0], cv=values[1]))
        return noise.variance["P"], noise.status

    both = jax.jit(jax.vmap(jax.value_and_grad(variance, has_aux=True)))
    (values, statuses), slopes = both(np.array([[100, 0.5], [100, 6.0]]))

    assert_allclose([values[0], *slopes[0]], [2550, 50.5, 10_000], 1e-6)
    assert statuses[1] == Status.TOO_FEW_NODES
    assert np.isnan([values[1], *slopes[1]]).all()


@slow
@exhaustive
def test_a_plain_call_finds_more_nodes_which_can_be_passed_back():
    noise = mk.lna(net := parse(VARIED).set(cv=2.0))
    again = jax.jit(lambda net: mk.lna(net, quadrature=noise.quadrature).variance["P"])(net)

    assert_allclose([noise.variance["P"], again], 50 + 4e4, 1e-6)


@slow
def test_only_a_failure_that_matters_spoils_the_mixture():
    net = parse("0 -> P, k; P -> 0, 1; k ~ normal(10, sd); sd = 1.8")
    found = jax.value_and_grad(lambda sd: mk.lna(net.set(sd=sd)).variance["P"])(1.8)

    assert_allclose(found, [10 + 1.8**2, 3.6], 1e-5)
    with pytest.raises(mk.SolveError, match="negative"):
        mk.lna(net.set(sd=4.0))


@slow
@exhaustive
def test_along_time_with_counts_and_from_each_cells_own_rest():
    drawn = mk.lna(parse("P -> 0, 1; P ~ poisson(k); k ~ uniform(5, 15)"), [1.0])
    net = parse(VARIED)
    rest = mk.lna(net)

    assert_allclose(drawn.variance["P"][0], 10 / np.e + 100 / 12 / np.e**2, 1e-6)
    assert_allclose(mk.lna(net, [0.3], start=rest).variance["P"][0], 2550, 1e-6)
    with pytest.raises(mk.ModelError, match="values of their own"):
        mk.lna(net.set(k=1.0), [0.3], start=rest)


@slow
@exhaustive
def test_with_bursts_a_delay_and_division():
    net = parse(
        "0 -> geometric(2) N, k, then N -> M after gamma(0.2, 1); k ~ lognormal(10, cv); cv = 0.5;"
        "divide after 1; total := N + M"
    )

    def variance(cv):
        return mk.lna(net.set(cv=cv), sampling="lineage").variance["total"]

    # At a rate of 10 the mean is 30, to whose square the ages add 1 / 27.
    within, square = (100 + 40) / 3 + 50, 900 * (1 + 1 / 27)
    assert_allclose(jax.value_and_grad(variance)(0.5), [within + 1.25 * square - 900, square], 1e-6)
