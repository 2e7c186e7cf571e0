"""Stiff networks and smooth inputs, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import master_equation, parse
from scipy import integrate, stats

import mesokin as mk
from mesokin.master import effort
from mesokin.numerics import banded

FLICKERING = "off <-> on, kon, 3e5; on -> on + M, k; M -> 0, 1; kon = 1e5; k = 40; off = 1"
# A series would take 1e7 terms for a unit of time. The flicker does nothing to P.
FAST = "a <-> b, 1e7, 1e7; a = 1; P -> 0, g; g = 1; k = 10; 0 => P, (a + b) * "
TS = np.array([0.5, 2.0, 20.0])


@pytest.mark.parametrize("width", [1, 4, 6, 10])
def test_a_step_solves_its_banded_system(width):
    onward, back = np.random.default_rng(width).lognormal(0, 3, (2, 30, width))
    rates = np.zeros((30, 30))
    for hop in range(1, width + 1):
        onward[-hop:, hop - 1] = back[-hop:, hop - 1] = 0
        rates += np.diag(onward[:-hop, hop - 1], -hop) + np.diag(back[:-hop, hop - 1], hop)
    matrix, entering = np.diag(1 + rates.sum(axis=0)) - rates, np.linspace(0, 1, 30)

    @jax.jit
    def solved(onward, back):
        factors = banded.eliminate_step(onward, back)
        return [banded.occupation(x, entering, often=True) for x in (factors, factors.transposed)]

    exact = [np.linalg.solve(x, entering) for x in (matrix, matrix.T)]
    np.testing.assert_allclose(solved(onward, back), exact, rtol=1e-9)


@pytest.mark.slow
def test_a_stiff_promoter_matches_a_matrix_exponential():
    found = mk.master_equation(parse(FLICKERING), [*TS, 1e4])
    assert found.states.implicit

    def propensities(on, m):
        return [1e5 * (1 - on), 3e5 * on, 40 * on, m]

    for t, p in zip(TS, np.asarray(found.marginal("on", "M")), strict=False):
        exact = master_equation(
            [(1, 0), (-1, 0), (0, 1), (0, -1)], propensities, (0, 0), (1, 45), t
        )
        # The exponential is itself off by about its norm times the rounding error.
        np.testing.assert_allclose(p[:, :40], exact[:, :40], atol=1e-8)
    assert found.fano["M"][-1] == pytest.approx(1 + 40 * 0.75 / (1 + 4e5), abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_tails_are_right_in_relative_terms_and_the_bound_holds(monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr(effort, "_LONG_WORK", 0)
    found = mk.master_equation(parse(FAST + "k * (1 + sin(t))"), TS)
    assert found.states.implicit
    mean = 10 * (1 + (np.sin(TS) - np.cos(TS) - np.exp(-TS)) / 2)
    p = np.asarray(found.marginal("P"))
    exact = stats.poisson.pmf(np.arange(p.shape[1]), mean[:, None])
    assert exact[:, -1].max() < 1e-25
    np.testing.assert_allclose(p[exact > 1e-22], exact[exact > 1e-22], rtol=1e-4)
    assert np.abs(p - exact).sum(axis=1).max() <= found.error_bound <= 1e-8


@pytest.mark.slow
def test_a_faint_brief_pulse_on_a_trend_is_not_missed():
    law = "(t + 0.1 * exp(-((t - 3.21) / 0.003)^2))"
    found = mk.master_equation(parse(FAST + law).set(g=0.0), [10.0])
    assert found.states.implicit
    assert found["P"][0] - 50 == pytest.approx(3e-4 * np.sqrt(np.pi), rel=1e-3)


@pytest.mark.slow
def test_derivatives_of_either_mode_and_of_second_order():
    net = parse(FAST + "k * (t > T); T = 0.3")
    states = mk.master_equation(net, TS).states
    assert states.implicit

    def solved(x):
        found = mk.master_equation(net.set(k=x[0], g=x[1], T=x[2]), TS, states=states)
        return jnp.log(found.marginal("P")[1, 40])

    def exact(x):
        mean = x[0] / x[1] * (1 - jnp.exp(-x[1] * (TS[1] - x[2])))
        return jax.scipy.stats.poisson.logpmf(40, mean)

    x = jnp.array([11.0, 1.1, 0.4])
    np.testing.assert_allclose(jax.jit(jax.grad(solved))(x), jax.grad(exact)(x), rtol=1e-6)
    # Within a loop, as the experiments of a likelihood are.
    curvature = jax.jit(jax.hessian(lambda x: jax.lax.map(solved, x[None])[0]))(x)
    np.testing.assert_allclose(curvature, jax.hessian(exact)(x), rtol=1e-5)


@pytest.mark.slow
def test_a_derivative_is_right_where_the_distribution_stands_still():
    net = parse(FAST + "k")
    rest = mk.master_equation(net)
    states = mk.master_equation(net, TS, start=rest).states
    assert states.implicit

    def mean(k):
        return mk.master_equation(net.set(k=k), TS, start=rest, states=states)["P"]

    np.testing.assert_allclose(jax.jit(jax.jacfwd(mean))(10.0), 1 - np.exp(-TS), rtol=1e-5)
    _, tail = jax.jit(jax.vmap(mean))(jnp.array([10.0, 1e3]))
    assert np.isnan(tail).all()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_event_in_a_stiff_network_has_its_derivative():
    net = parse(FAST + "k; T = 1; when t >= T: P = 0, k = 2 * k")
    found = mk.master_equation(net, TS[:2])
    assert found.states.implicit
    exact = stats.poisson.pmf(np.arange(50), 20 * (1 - np.exp(-1)))
    np.testing.assert_allclose(found.marginal("P")[1, :50], exact, rtol=1e-5)
    mean = jax.grad(lambda net: mk.master_equation(net, TS[:2], states=found.states)["P"][1])
    slopes = jax.jit(mean)(net).parameters
    np.testing.assert_allclose([slopes["k"], slopes["T"]], [2 - 2 / np.e, -20 / np.e], rtol=1e-6)


@pytest.mark.slow
def test_a_rare_event_in_a_stiff_network():
    net = parse(FAST + "k").set(g=0.0)
    found = mk.rare_event(net, "P >= 90", t_max=1.0, method=mk.MasterEquation())
    assert found.choice.states.implicit
    low, high = found.interval
    assert low <= stats.poisson.sf(89, 10) <= high < low * (1 + 2e-6)


@pytest.mark.slow
def test_a_likelihood_whose_stiff_rate_falls_to_zero_and_returns():
    signal = "; on -> off, max(0, 2e5 * (1 - b * t * exp(-t))); b = 5"
    net = parse("off -> on, 50; on -> on + M, k; M -> 0, 1; k = 20; off = 1" + signal)
    ts, counts = (
        np.repeat([0.0, 1.0, 2.0, 4.0], 3),
        np.array([0, 0, 2, 6, 9, 45, 9, 14, 0, 1, 3, 20]),
    )

    def by_scipy(k):
        steps = np.kron(np.eye(70, k=-1), np.diag([0, k])) + np.kron(np.eye(70), [[0, 0], [50, 0]])
        steps += np.kron(np.diag(np.arange(1, 70), 1), np.eye(2))
        fixed, closing = steps - np.diag(steps.sum(axis=0)), np.kron(np.eye(70), [[0, 1], [0, -1]])

        def generator(t, _=None):
            return fixed + max(0, 2e5 * (1 - 5 * t * np.exp(-t))) * closing

        start = np.append(1, np.linalg.solve(generator(0)[1:, 1:], -generator(0)[1:, 0]))
        options = {"jac": generator, "rtol": 1e-9, "atol": 1e-25, "t_eval": np.unique(ts)}
        course = integrate.solve_ivp(
            lambda t, p: generator(t) @ p, (0, 4), start / start.sum(), "LSODA", **options
        )
        p = course.y.reshape(70, 2, -1).sum(axis=1)
        return np.log(p[counts, np.arange(12) // 3]).sum()

    data = mk.Data(ts, {"M": counts}, replicates=True)
    options = {"method": mk.MasterEquation(), "start": "stationary"}
    likelihood = mk.likelihood(net, mk.Observation("M"), data, **options)
    value, slopes = jax.jit(jax.value_and_grad(likelihood))({"k": 20.0})
    below, above = by_scipy(19.99), by_scipy(20.01)
    assert value == pytest.approx((below + above) / 2, abs=1e-3)
    assert slopes["k"] == pytest.approx((above - below) / 0.02, rel=1e-4)
