"""Cells that differ in the master equation, against mixtures with a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse
from scipy import stats

import mesokin as mk

exhaustive = pytest.mark.exhaustive
VARIED = parse("0 -> P, k; P -> 0, 1; k ~ gamma(mean, cv); mean = 10; cv = 0.5")


@pytest.mark.slow
def test_a_rate_with_a_gamma_distribution():
    found = mk.master_equation(VARIED)
    p = found.marginal("P")

    distance = np.abs(p - stats.nbinom.pmf(np.arange(len(p)), 4, 1 / 3.5)).sum() / 2
    assert distance <= found.error_bound < 1e-8
    np.testing.assert_allclose(found.variance["P"], 35, rtol=1e-8)
    with pytest.raises(mk.ModelError, match="cannot read k"):
        found.probability("P > k")


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("ts", [None, [1.0]])
def test_gradients_by_the_mean_and_the_cv_under_transforms(ts):
    states, share = mk.master_equation(VARIED, ts).states, 1 if ts is None else -np.expm1(-1)

    def variance(values):
        return mk.master_equation(VARIED.set(values), ts, states=states).variance["P"].sum()

    def expected(values):
        return share * values["mean"] + (share * values["mean"] * values["cv"]) ** 2

    values = {"mean": jnp.array([9.0, 10.5, 10.0]), "cv": jnp.array([0.3, 0.5, 2.0])}
    found, wanted = (
        np.array(jax.tree.leaves(jax.jit(jax.vmap(jax.value_and_grad(f)))(values)))
        for f in (variance, expected)
    )
    np.testing.assert_allclose(found[:, :2], wanted[:, :2], rtol=1e-6)
    assert np.isnan(found[:, 2]).all()


@pytest.mark.slow
@exhaustive
def test_only_a_shared_value_ties_parts_together():
    net = parse(
        "0 -> A, k; A -> 0, 1; 0 -> B, 2 * k; B -> 0, 1; 0 -> C, 3; C -> 0, 1\n"
        "k ~ lognormal(2, 0.3); gain ~ uniform(1, 3); signal := gain * C"
    )
    found = mk.master_equation(net)

    assert len(found.parts) == 2
    np.testing.assert_allclose([found.cov("A", "B"), found.cov("A", "C")], [0.72, 0], atol=1e-7)
    np.testing.assert_allclose([found["signal"], found.variance["signal"]], [6, 13 / 3 * 12 - 36])


@pytest.mark.slow
@exhaustive
def test_initial_values_that_differ():
    net = parse("P -> 0, 1; P ~ poisson(mean); mean = 8")
    found, n = mk.master_equation(net, [1.0]), np.arange(15)
    np.testing.assert_allclose(found.marginal("P")[0, n], stats.poisson.pmf(n, 8 / np.e), 1e-5)
    slope = jax.grad(lambda mean: mk.master_equation(net.set(mean=mean), [1.0])["P"][0])(8.0)
    np.testing.assert_allclose(slope, 1 / np.e, rtol=1e-7)

    copies = mk.master_equation(parse("G -> G + P, 2; P -> 0, 1; G ~ binomial(4, 0.5)"))
    np.testing.assert_allclose([copies.variance["P"], copies.cov("G", "P")], [8, 2], rtol=1e-7)


@pytest.mark.slow
@exhaustive
def test_a_continuous_initial_value_is_rounded_to_molecules():
    net = parse("P -> 0, 1; P ~ lognormal(mean, 0.3); mean = 10; volume = 2")
    sigma, n = np.log(1.09) ** 0.5, np.arange(400)
    start = np.diff(stats.lognorm(sigma, scale=20 / 1.09**0.5).cdf(np.append(0, n + 0.5)))
    expected = stats.binom.pmf(n[:25, None], n, 1 / np.e) @ start

    np.testing.assert_allclose(mk.master_equation(net, [1.0]).marginal("P")[0, :25], expected, 1e-5)
    slope = jax.grad(lambda mean: mk.master_equation(net.set(mean=mean), [1.0])["P"][0])(10.0)
    np.testing.assert_allclose(slope, 1 / np.e, rtol=1e-5)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize(
    ("text", "sampling", "mean", "variance"),
    [
        ("0 -> geometric(2) P, k; P -> 0, 1", None, 6, 18 + 36 * 0.09),
        ("0 -> P, 4, then P -> 0 after k", None, 12, 12 + 144 * 0.09),
        ("0 -> P, k; divide after 2", "lineage", 9, 9 + 81 * (1.09 * 28 / 27 - 1)),
    ],
)
def test_with_bursts_delays_and_division(text, sampling, mean, variance):
    found = mk.master_equation(parse(f"{text}; k ~ lognormal(3, 0.3)"), sampling=sampling)

    np.testing.assert_allclose([found["P"], found.variance["P"]], [mean, variance], rtol=1e-6)
