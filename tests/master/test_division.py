"""Draws in events and dividing cells in the master equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, parse, sampled_in_ci
from scipy import integrate, stats

import mesokin as mk

exhaustive = pytest.mark.exhaustive
STABLE = parse("0 -> geometric(5) P, 10; divide after gamma(T, cv); T = 1; cv = 0.5")
NODES, WEIGHTS = np.polynomial.legendre.leggauss(60)


def gene_by_age(sampling, k=20.0, g=2.0, T=1.0, replication=0.4):
    """Weights over ages, and the mean of the dividing gene's mRNA, which is Poisson at each."""
    copied, shares = replication * T, (NODES + 1) / 2
    ages = jnp.concatenate([copied * shares, copied + (T - copied) * shares])
    weights = jnp.concatenate([copied * WEIGHTS, (T - copied) * WEIGHTS])
    weights *= 2 ** (-ages / T) if sampling == "population" else 1

    def made(age):
        return -k / g * (jnp.expm1(-g * age) + jnp.expm1(-g * jnp.maximum(age - copied, 0)))

    return weights / weights.sum(), made(ages) + jnp.exp(-g * ages) * made(T) / (
        2 - jnp.exp(-g * T)
    )


def gene_variance(sampling, **values):
    weights, means = gene_by_age(sampling, **values)
    return weights @ (means + means**2) - (weights @ means) ** 2


def stable_moments(length, sampling):
    """The mean and variance of the stable protein, for a frozen SciPy distribution of cycles."""
    from scipy import optimize

    growth = 0.0
    if sampling == "population":
        growth = optimize.brentq(lambda x: 2 * length.expect(lambda t: np.exp(-x * t)) - 1, 0.1, 5)

    def moments(density):
        edges = length.ppf([0, 0.5, 1 - 1e-16])

        def moment(n):
            weighted = lambda t: t**n * np.exp(-growth * t) * density(t)  # noqa: E731
            return integrate.quad(weighted, 0, edges[2], points=edges[:2], epsabs=1e-12)[0]

        total, first, second = map(moment, range(3))
        return 50 * first / total, 550 * first / total + 2500 * (
            second / total - (first / total) ** 2
        )

    (born, spread), (made, noise) = moments(length.pdf), moments(length.sf)
    return born + made, (spread + 2 * born) / 3 + noise


@pytest.mark.slow
def test_a_replicated_gene_in_a_population():
    found = mk.master_equation(mk.models.dividing_gene(), sampling="population")
    (weights, means), n = gene_by_age("population"), np.arange(50)

    np.testing.assert_allclose([found["M"], found.fano["M"]], [11.25610, 1.69331], rtol=1e-5)
    np.testing.assert_allclose(
        found.marginal("M")[n], stats.poisson.pmf(n[:, None], means) @ weights
    )
    assert "#" not in repr(found)
    with pytest.raises(mk.ModelError, match="cannot read the age"):
        found.probability("age < 0.5")


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize(
    "text",
    [
        "G -> G + M, k; when age >= replication * T: G = 2 * G; divide after T: G = 1; G = 1",
        "0 => M, k * G; species G; when age >= replication * T: G = 2 * G; divide after T: G = 1",
        "0 -> M, k * (1 + (age >= replication * T)); divide after T",
    ],
)
def test_gradients_of_a_replicated_gene_however_it_is_written(text):
    values = {"k": 20.0, "g": 2.0, "T": 1.0, "replication": 0.4}
    net = parse(f"{text}; M -> 0, g", values)
    found = mk.master_equation(net, sampling="lineage")
    np.testing.assert_allclose([found["M"], found.fano["M"]], [11.80764, 1.71582], rtol=1e-5)

    def variance(values):
        found_again = mk.master_equation(net.set(values), sampling="lineage", states=found.states)
        return found_again.variance["M"]

    values |= {"T": 1.2, "replication": 0.5}
    expected = jax.grad(lambda values: gene_variance("lineage", **values))(values)
    slopes = jax.jit(jax.grad(variance))(values)
    np.testing.assert_allclose(jax.tree.leaves(slopes), jax.tree.leaves(expected), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "sampling", "mean", "variance"),
    [
        pytest.param(*case, marks=[] if case[:2] == (20, "lineage") else exhaustive)
        for case in [
            (1, "lineage", 100, 4100),
            (4, "lineage", 81.25, 1354.688),
            (20, "lineage", 76.25, 820.521),
            (1, "population", 50, 1216.667),
            (4, "population", 66.065, 980.863),
            (20, "population", 70.892, 740.587),
        ]
    ],
)
def test_a_stable_protein_with_gamma_cycles(stages, sampling, mean, variance):
    found = mk.master_equation(STABLE.set(cv=stages**-0.5), sampling=sampling)

    np.testing.assert_allclose([found["P"], found.variance["P"]], [mean, variance], rtol=1e-5)


@pytest.mark.slow
@exhaustive
def test_the_gradient_by_the_mean_and_cv_of_a_cycle():
    def variance(values):
        return mk.master_equation(STABLE.set(values), sampling="population").variance["P"]

    def expected(T=1.0, cv=0.4):
        return stable_moments(stats.gamma(cv**-2, scale=T * cv**2), "population")[1]

    slopes = jax.grad(variance)({"T": 1.0, "cv": 0.4})
    np.testing.assert_allclose(slopes["T"], (expected(T=1.001) - expected(T=0.999)) / 0.002, 1e-5)
    np.testing.assert_allclose(
        slopes["cv"], (expected(cv=0.4001) - expected(cv=0.3999)) / 2e-4, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("draw", sampled_in_ci(["uniform(0.5, 1.5)", "lognormal(1, 0.2)"]))
def test_other_cycles(draw):
    sigma = np.log(1.04) ** 0.5
    length = stats.uniform(0.5) if "uniform" in draw else stats.lognorm(sigma, scale=1.04**-0.5)
    net = parse(f"0 -> geometric(5) P, 10; divide after {draw}")
    found = mk.master_equation(net, sampling="population")

    expected = stable_moments(length, "population")
    np.testing.assert_allclose([found["P"], found.variance["P"]], expected, rtol=1e-6)


@pytest.mark.slow
@exhaustive
def test_a_rate_that_grows_with_the_age():
    net = parse("0 -> P, 5 * 2^age; divide after 1; volume = 2")
    found = mk.master_equation(net, sampling="population").counts()
    means, n = 10 / np.log(2) * 2 ** ((NODES + 1) / 2), np.arange(70)
    expected = stats.poisson.pmf(n[:, None], means) @ (WEIGHTS / means) / np.sum(WEIGHTS / means)

    assert np.abs(found.marginal("P")[n] - expected).sum() / 2 <= found.error_bound < 1e-8


@pytest.mark.slow
@exhaustive
def test_two_species_are_shared_along_a_lineage_and_at_rest():
    net = parse("0 -> M, 3; M -> 0, 2; M -> M + P, 4; divide after 1")
    found, runs = mk.master_equation(net, [2.5]), mk.simulate(net, [2.5], key=KEY, n=50_000)
    joint = found.marginal("M", "P")[0]

    assert_distributed(runs["M"][:, 0] * joint.shape[1] + runs["P"][:, 0], joint.ravel())
    np.testing.assert_allclose(found["age"], [0.5])
    settled, linear = (f(net, sampling="population") for f in (mk.master_equation, mk.lna))
    np.testing.assert_allclose(settled.covariance, linear.covariance, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("division", sampled_in_ci(["after gamma(1, 0.5)", "when P >= 12"]))
def test_division_at_random_times_along_a_lineage(division):
    net = parse(f"0 -> P, 8; divide {division}")
    found, runs = mk.master_equation(net, [3.0]), mk.simulate(net, [3.0], key=KEY, n=50_000)

    assert_distributed(runs["P"][:, 0], found.marginal("P")[0])
    assert list(found.mean) == ["P"]


@pytest.mark.slow
@exhaustive
def test_draws_in_an_event_count_molecules_and_have_gradients():
    net = parse(
        "0 -> P, 5; when t >= 1: P = binomial(P, p) + poisson(m), Q = binomial(Q, p)\n"
        "species Q; Q = 3; p = 0.3; m = 2; volume = 2"
    )
    found, n = mk.master_equation(net, [1.0]), np.arange(25)
    np.testing.assert_allclose(found.marginal("P")[0, n], stats.poisson.pmf(n, 7), rtol=1e-8)
    np.testing.assert_allclose(found.marginal("Q")[0, :7], stats.binom.pmf(n[:7], 6, 0.3), 1e-8)

    def total(values):
        again = mk.master_equation(net.set(values), [1.0], states=found.states)
        return again["P"][0] + again["Q"][0]

    slopes = jax.jit(jax.grad(total))({"p": 0.4, "m": 2.5})
    np.testing.assert_allclose([slopes["p"], slopes["m"]], [8, 1], rtol=1e-7)


@pytest.mark.parametrize(
    ("more", "options", "complaint"),
    [
        ("divide after 1", {}, "pass sampling="),
        ("when t >= 1: P = normal(5, 1)", {"ts": [2.0]}, "takes only binomial"),
        ("divide after gamma(1, 0.5)", {"ts": [2.0], "sampling": "population"}, "a lineage"),
        ("divide after gamma(1, 0.5); P -> 0, age", {"ts": [2.0]}, "differ in age"),
        ("divide after T; T ~ gamma(1, 0.2)", {"sampling": "population"}, "fastest take over"),
    ],
)
def test_refusals(more, options, complaint):
    with pytest.raises(mk.ModelError, match=complaint):
        mk.master_equation(parse(f"0 -> P, 5; {more}"), **options)
