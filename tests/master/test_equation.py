import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_distributed, master_equation, parse, with_random_rates
from rare_helpers import CASES
from scipy import stats

import mesokin as mk
from mesokin.master import effort
from mesokin.process import driver

NET = parse("0 -> P, k; P -> 0, g; k = 1; g = 0.025; P = 40")
TS = np.array([0.0, 10.0, 100.0])
CLOSED = parse("2 A <-> B, 0.05, 1; B + E <-> C, 0.5, 1; A = 12; E = 2")


def birth_death(t, k=1.0, g=0.025, start=40):
    """The survivors are binomial and the newborn Poisson."""
    counts, alive = np.arange(400), np.exp(-g * t)
    newborn = stats.poisson.pmf(counts, k / g * (1 - alive))
    return np.convolve(stats.binom.pmf(counts, start, alive), newborn)[:400]


@pytest.fixture(scope="module")
def course():
    return mk.master_equation(NET, TS)


def test_a_time_course_is_right_far_into_the_tails(course):
    for t, found in zip(TS, np.asarray(course.marginal("P")), strict=True):
        exact = birth_death(t)[: len(found)]
        assert exact[exact > 1e-22].sum() == pytest.approx(1, abs=1e-12)
        np.testing.assert_allclose(found[exact > 1e-22], exact[exact > 1e-22], rtol=1e-7)
    np.testing.assert_allclose(course.variance["P"], 40 * (1 - np.exp(-0.05 * TS)), atol=1e-10)
    assert course.probability("P > 90")[-1] == pytest.approx(
        birth_death(100)[91:].sum(), rel=1e-9, abs=0
    )
    assert course.error_bound < 1e-30


def test_the_stationary_distribution_is_right_far_into_the_tails():
    found = np.asarray(mk.master_equation(NET).marginal("P"))[:120]
    np.testing.assert_allclose(found, stats.poisson.pmf(np.arange(120), 40), rtol=1e-9)


def test_values_are_in_model_units():
    found = mk.master_equation(NET.set(k=10.0, g=1.0, P=10.0, volume=5.0))
    np.testing.assert_allclose([found["P"], found.variance["P"], found.fano["P"]], [10, 2, 1])
    assert found.counts().variance["P"] == pytest.approx(50)
    assert found.probability("P <= 8") == pytest.approx(stats.poisson.cdf(40, 50))


def test_a_condition_is_read_in_the_units_of_the_result():
    net = NET.set(k=1.0, g=1.0, P=0.0, volume=10.0)
    found = mk.master_equation(net, TS)
    exact = stats.poisson.sf(9, 10 * (1 - np.exp(-TS)))
    np.testing.assert_allclose(found.counts().probability("P >= 10"), exact)
    np.testing.assert_allclose(found.counts().probability("P >= 10 * k and t > 0"), exact)
    np.testing.assert_allclose(found.counts().concentrations().probability("P >= 1"), exact)


def test_first_passage():
    net = NET.set(g=0.0, P=0.0)
    found = mk.master_equation(net, TS, until="P >= 80")
    np.testing.assert_allclose(found.passed[2], stats.gamma.cdf(100, 80), rtol=1e-9)
    np.testing.assert_allclose(found.passage_density[2], stats.gamma.pdf(100, 80), rtol=1e-9)
    found = mk.master_equation(NET, TS, until="P >= 80")
    assert found.passed[2] / CASES["birth_death_80"]["probability"] == pytest.approx(1, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_conserved_networks_match_a_matrix_exponential(seed):
    net = with_random_rates(CLOSED, np.random.default_rng(seed))
    k = np.asarray(net.parameters)

    def propensities(b, c):
        a = max(12 - 2 * b - 2 * c, 0)
        return k * [a * max(a - 1, 0), b, b * (2 - c), c]

    jumps = [(1, 0), (-1, 0), (-1, 1), (1, -1)]
    found = mk.master_equation(net, [0.7, 300.0])
    assert len(found.states) == 18
    for i, t in enumerate([0.7, 300.0]):
        exact = master_equation(jumps, propensities, (0, 0), (6, 2), t)
        np.testing.assert_allclose(found.marginal("B", "C")[i], exact, atol=1e-10)
    np.testing.assert_allclose(mk.master_equation(net).marginal("B", "C"), exact, atol=1e-9)


def test_a_whole_law_cannot_fire_without_its_reactant():
    found = mk.master_equation(parse("X => 0, 5; X = 3"), [0.4])
    assert found.mean["X"][0] == pytest.approx(1.21802, abs=1e-5)
    assert found.marginal("X")[0, 0] == pytest.approx(0.32332, abs=1e-5)


def test_the_gradient_of_a_time_course():
    gradient = jax.grad(lambda net: mk.master_equation(net, TS).mean["P"][1])(NET)
    exact = jax.grad(lambda p: p[0] / p[1] + (40 - p[0] / p[1]) * jnp.exp(-10 * p[1]))
    np.testing.assert_allclose(gradient.parameters, exact(NET.parameters.array), rtol=1e-9)
    assert np.isnan(gradient.initial["P"])


@pytest.mark.slow
def test_the_gradient_by_a_rate_constant_of_zero():
    net = parse("0 -> 50 X, k; k = 0")
    slope = jax.grad(lambda k: mk.master_equation(net.set(k=k), [2.0])["X"][0])(0.0)
    assert slope == pytest.approx(100)


def test_under_vmap_the_bound_says_whether_the_states_sufficed(course):
    rates = jnp.array([1.2, 3.0, -1.0])
    found = jax.vmap(lambda k: mk.master_equation(NET.set(k=k), TS, states=course.states))(rates)
    assert found.status.tolist() == [mk.Status.OK, mk.Status.TRUNCATED, mk.Status.INVALID_VALUES]
    assert found.mean["P"][0, -1] == pytest.approx(48 - 8 * np.exp(-2.5))
    assert np.isnan(found.mean["P"][1:]).all()
    beyond = birth_death(100, k=3.0)[course.marginal("P").shape[-1] :].sum()
    assert 0 < beyond <= found.error_bound[1] < 0.1


def test_jit_needs_the_states():
    with pytest.raises(mk.ModelError, match=r"states=result\.states"):
        jax.jit(lambda net: mk.master_equation(net, TS).mean["P"])(NET)


def test_results_print_and_plot(course):
    for found in (course, mk.master_equation(NET)):
        assert "error bound" in repr(found)
        assert found.plot().get_legend_handles_labels()[1] == ["P"]
    assert course.to_dataframe()["mean", "P"].iloc[-1] == pytest.approx(40)
    plt.close("all")


def test_bad_input_is_named(course):
    calls = {
        "max_states=1,000": lambda: mk.master_equation(NET.set(volume=1e6), TS, max_states=1000),
        "operations": lambda: mk.master_equation(NET, [0.0, 1.0, 1e12], tol=1e-12),
        "cannot take events triggered by time": lambda: mk.master_equation(
            parse("0 -> X, 1; X -> 0, 1; when t > 1: X = 0")
        ),
        "a rate depends on the time": lambda: mk.master_equation(parse("0 => X, t; X -> 0, 1")),
        "only accumulates": lambda: mk.master_equation(parse("0 -> X, 1")),
        "pass ts with until": lambda: mk.master_equation(NET, until="P > 50"),
        "did you mean 'P'": lambda: mk.master_equation(NET, TS, keep="p"),
        "tol must be": lambda: mk.master_equation(NET, TS, tol=0),
        "another network": lambda: mk.master_equation(CLOSED, TS, states=course.states),
        "needs a condition": lambda: course.passed,
    }
    for message, call in calls.items():
        with pytest.raises(mk.ModelError, match=message):
            call()


@pytest.mark.slow
def test_an_invalid_rate_counts_only_where_it_is_reached():
    net = parse("0 => X, N - X; X -> 0, 1; N = 6")
    assert mk.master_equation(net, [30.0]).mean["X"][0] == pytest.approx(3)
    with pytest.raises(mk.SolveError, match="negative"):
        mk.master_equation(net.set(N=6.5), [30.0])


@pytest.mark.slow
def test_a_network_with_several_fates_has_the_distribution_of_where_it_ends():
    net = parse("A -> B, 1; A -> C, k; k = 1; A = 3")
    found = mk.master_equation(net, keep="B").marginal("B")
    np.testing.assert_allclose(found, stats.binom.pmf(range(4), 3, 0.5))
    assert mk.master_equation(net.set(k=0.0), keep="B")["B"] == pytest.approx(3)


@pytest.mark.slow
def test_bursts_and_their_stationary_gradient():
    net = parse("0 -> M, 2; M -> 0, 1; M -> M + P, k; P -> W, 0.5; k = 3; both := M + P")
    found = mk.master_equation(net)
    assert found.species == ("M", "P")
    np.testing.assert_allclose(found.covariance, [[2, 4], [4, 36]], rtol=1e-7)
    assert found.variance["both"] == pytest.approx(46)
    slope = jax.grad(lambda k: mk.master_equation(net.set(k=k), states=found.states).fano["P"])
    assert jax.jit(slope)(3.0) == pytest.approx(1 / 1.5, rel=1e-6)
    assert mk.master_equation(net, keep="M").species == ("M",)


@pytest.mark.slow
def test_starts():
    relaxed = 40 - 20 * np.exp(-0.025 * TS)
    settled = mk.master_equation(NET.set(k=0.5))
    for start in (settled, {"P": dist.Poisson(20.0)}):
        found = np.asarray(mk.master_equation(NET, TS, start=start).marginal("P"))[:, :70]
        np.testing.assert_allclose(
            found, stats.poisson.pmf(np.arange(70), relaxed[:, None]), rtol=1e-7
        )
    gaussian = mk.master_equation(NET, TS, start=mk.lna(NET.set(k=0.5)))
    np.testing.assert_allclose(gaussian.variance["P"], relaxed, rtol=1e-3)
    scarce = mk.master_equation(NET, TS, start=mk.lna(NET.set(k=0.005)))
    assert (scarce.mean["P"][0], scarce.variance["P"][0]) == pytest.approx((0.2, 0.2), rel=1e-5)
    runs = mk.simulate(NET, [0.0], key=KEY, n=2000, start=settled)
    assert_distributed(runs["P"][:, 0], stats.poisson.pmf(np.arange(60), 20))


@pytest.mark.slow
@pytest.mark.parametrize(("law", "made"), [("4", [4, 12]), ("2 * t", [1, 9])])
def test_a_long_solve_in_pieces_is_exact_too(monkeypatch, law, made):
    monkeypatch.setattr(effort, "_LONG_WORK", 0)
    monkeypatch.setattr(driver, "_MOST_GROWTH", 2.0)
    found = mk.master_equation(parse(f"0 => X, {law}"), [1.0, 3.0]).marginal("X")[:, :30]
    np.testing.assert_allclose(found, stats.poisson.pmf(range(30), np.c_[made]), rtol=1e-8)
