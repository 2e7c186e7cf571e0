import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from filtering import cases
from scipy import stats

import mesokin as mk

STATES = ["x1", "x2", "x3"]

DIMER = mk.Network.parse(
    "0 -> M, a; M -> 0, g; M -> M + P, b; 2 P -> 0, d",
    {"a": 20.0, "g": 1.0, "b": 4.0, "d": 0.01},
)
DIMER_SEEN = mk.Observation("P", sd=3.0)
TS = np.array([0.0, 0.3, 1.0, 1.2, 3.0, 3.5, 9.0, 9.4])
YS = np.array([1.0, 5.0, 25.0, np.nan, 63.0, 58.0, 70.0, 61.0])


def dimer_reference(theta, ts=TS, ys=YS):
    a, g, b, d, sd = theta
    rates = lambda x, t: [a + 0 * x[0], g * x[0], b * x[0], d * x[1] ** 2]  # noqa: E731
    return cases.restarted_lna(rates, [[1, -1, 0, 0], [0, 0, 1, -2]], [0, 0], ts, ys, [[0, 1]], sd)


def run_dimer(net=DIMER, ts=TS, ys=YS, seen=DIMER_SEEN, **options):
    return mk.run_filter(net, seen, mk.Data(ts, {"P": ys}), method=mk.EKF(), **options)


@pytest.mark.parametrize("method", [mk.EKF(), mk.UKF(), mk.RBPF(sampled=())])
def test_a_linear_model_gives_the_kalman_filter_and_smoother(method):
    result = cases.run_linear(method, key=jax.random.key(0))
    total, means, sds = cases.kalman()
    assert result.log_likelihood == pytest.approx(total, abs=1e-8)
    np.testing.assert_allclose(result.mean.select(STATES), means, atol=1e-8)
    np.testing.assert_allclose(result.sd.select(STATES), sds, atol=1e-8)
    if isinstance(method, mk.EKF):
        smoothed, (means, sds) = result.smoothed, cases.smoothed_linear()
        np.testing.assert_allclose(smoothed.mean.select(STATES), means, atol=1e-8)
        np.testing.assert_allclose(smoothed.sd.select(STATES), sds, atol=1e-8)


def test_the_gradient_is_the_kalman_score_despite_missing_values():
    score = jax.jit(jax.grad(lambda theta: cases.run_linear(mk.EKF(), theta).log_likelihood))
    exact = cases.differences(lambda theta: cases.kalman(theta)[0], cases.THETA)
    np.testing.assert_allclose(score(cases.THETA), exact, rtol=1e-6)


def test_the_ukf_sees_the_curvature_that_the_ekf_misses():
    model = mk.StateSpace(
        "x", transition=lambda x, t, p: x**2, noise=0.0, mean=2.0, covariance=0.25
    )
    result = mk.run_filter(
        model, mk.Observation("x", sd=1.0), mk.Data([1.0], {"x": [np.nan]}), method=mk.UKF()
    )
    assert result["x"][0] == pytest.approx(2**2 + 0.25)
    assert result.variance["x"][0] == pytest.approx(4 * 2**2 * 0.25 + 2 * 0.25**2)


@pytest.mark.parametrize("seed", range(4))
def test_with_langevin_noise_the_ekf_is_the_restarted_lna(seed):
    theta = np.array([20, 1, 4, 0.01, 3]) * np.exp(np.random.default_rng(seed).normal(0, 0.2, 5))
    net = DIMER.set(dict(zip("agbd", theta, strict=False)))
    result = run_dimer(net, seen=DIMER_SEEN.set(P_sd=theta[4]))
    assert result.log_likelihood == pytest.approx(dimer_reference(theta), abs=0.006)


@pytest.mark.parametrize(
    ("theta", "ts"),
    [((2e6, 1e5, 4, 0.01, 3), TS), ((20, 1, 4, 0.01, 3), np.append(TS[:-1], 500.0))],
    ids=["stiff", "long gap"],
)
def test_default_substeps_suit_the_timescales(theta, ts):
    result = run_dimer(DIMER.set(dict(zip("agbd", theta, strict=False))), ts)
    assert result.log_likelihood == pytest.approx(dimer_reference(theta, ts), abs=0.01)
    assert result.substeps.count <= 1024


def test_substeps_that_do_not_suffice_are_a_failure():
    with pytest.raises(mk.SolveError, match="raise substeps="):
        run_dimer(substeps=1)
    with pytest.raises(mk.ModelError, match="pass substeps="):
        jax.jit(run_dimer)(DIMER)


@pytest.mark.slow
def test_the_likelihood_is_a_pure_function_whose_failures_are_minus_infinity():
    substeps = run_dimer().substeps

    @jax.jit
    @jax.value_and_grad
    def likelihood(theta):
        net, seen = DIMER.set(dict(zip("agbd", theta, strict=False))), DIMER_SEEN.set(P_sd=theta[4])
        return run_dimer(net, seen=seen, substeps=substeps).log_likelihood

    theta = np.array([20, 1, 4, 0.01, 3])
    value, gradient = likelihood(theta)
    assert value == pytest.approx(dimer_reference(theta), abs=0.006)
    exact = cases.differences(lambda x: dimer_reference(np.exp(x)), np.log(theta), 1e-4)
    np.testing.assert_allclose(gradient * theta, exact, atol=0.02)
    for bad in ([-1, 1, 1, 1, 1], [1e9, 1e9, 1, 1, 1], [1, 1, 1, 1, -1]):
        value, gradient = likelihood(theta * bad)
        assert value == -np.inf
        assert np.isnan(gradient).all()


def test_individuals_have_their_own_times_and_likelihoods():
    ts = np.array([TS, [0.5, 2.0, 2.5, *[np.nan] * 5]])
    ys = np.array([YS, [9.0, 50.0, 52.0, *[np.nan] * 5]])
    result = run_dimer(ts=ts, ys=ys)
    theta = (20, 1, 4, 0.01, 3)
    exact = [dimer_reference(theta), dimer_reference(theta, ts[1, :3], ys[1, :3])]
    np.testing.assert_allclose(result.log_likelihoods, exact, atol=0.006)
    assert result.log_likelihood == pytest.approx(sum(result.log_likelihoods))
    np.testing.assert_array_equal(np.isnan(result["M"]), np.isnan(ts))
    assert len(result.to_dataframe()) == 11


def test_a_forecast_without_data_is_the_lna():
    ahead = run_dimer(ts=[0.0], ys=[np.nan]).forecast([0.5, 2.0, 30.0])
    rates = lambda x, t: [20 + 0 * x[0], x[0], 4 * x[0], 0.01 * x[1] ** 2]  # noqa: E731
    jumps = [[1, -1, 0, 0], [0, 0, 1, -2]]
    for t, mean, sd in zip(ahead.ts, ahead["P"], ahead.sd["P"], strict=True):
        for y in (float(mean), float(mean + sd)):
            exact = cases.restarted_lna(rates, jumps, [0, 0], [float(t)], [y], [[0, 1]], 0.0)
            assert stats.norm.logpdf(y, mean, sd) == pytest.approx(exact, abs=0.005)


def test_a_result_prints_and_plots_over_its_data():
    result = run_dimer()
    assert f"log-likelihood {float(result.log_likelihood):.6g}" in repr(result)
    line, points = result.plot().lines
    np.testing.assert_array_equal(line.get_ydata(), result["P"])
    np.testing.assert_array_equal(points.get_ydata(), YS)
    low, high = result.band("M", 0.6827)
    np.testing.assert_allclose((high - low) / 2, result.sd["M"], rtol=1e-3)
    spread = np.hypot(result.predicted.sd["P"], 3.0)
    np.testing.assert_allclose(result.residuals["P"], (YS - result.predicted["P"]) / spread)


@pytest.mark.slow
def test_a_stationary_start_and_a_conserved_total():
    net = mk.Network.parse("A <-> B, 2, 3", initial={"A": 5.0}, volume=10.0)
    ts, ys = np.array([0.0, 0.1, 0.5]), np.array([3.4, 3.1, 2.6])
    result = mk.run_filter(
        net, mk.Observation("A", sd=0.2), mk.Data(ts, {"A": ys}), method=mk.UKF(), start=mk.lna(net)
    )
    rates, covariance = lambda x, t: [2 * x[0], 3 * x[1]], 12 * np.array([[1, -1], [-1, 1]])
    exact = cases.restarted_lna(
        rates, [[-1, 1], [1, -1]], [30, 20], ts, ys, [[0.1, 0]], 0.2, covariance
    )
    assert result.log_likelihood == pytest.approx(exact, abs=0.003)
    np.testing.assert_allclose(result["A"] + result["B"], 5.0, rtol=1e-12)


@pytest.mark.slow
def test_inputs_switches_and_pointwise_errors():
    """X is the integral of a known rate, seen with log-normal noise and no process noise."""
    net = mk.Network.parse("0 => X, u + v + 3 * (t > tau)", {"u": 0, "v": 0, "tau": 1.3}, {"X": 1})
    net = net.set(v=mk.Input([0, 0.4, 0.5], [0, 10, 0], "step"))
    ts, ys, sds = np.array([1.0, 2.0, 4.0]), np.array([3.0, 7.0, 19.0]), np.array([0.1, 0.2, 0.3])
    data = mk.Data(ts, {"x": ys, "X_SD": sds, "u": [1.0, np.nan, 4.0]})
    seen = mk.Observation("X", noise="lognormal")

    def exact(tau):
        medians = 2 + np.array([1.0, 2.5, 8.5]) + 3 * np.maximum(ts - tau, 0)
        return stats.lognorm.logpdf(ys, sds, scale=medians).sum()

    def likelihood(tau):
        options = {"method": mk.EKF(), "process_noise": 0.0, "substeps": mk.Substeps(1, 1)}
        return mk.run_filter(net.set(tau=tau), seen, data, **options).log_likelihood

    value, slope = jax.jit(jax.value_and_grad(likelihood))(1.3)
    assert value == pytest.approx(exact(1.3), abs=1e-9)
    assert slope == pytest.approx((exact(1.3 + 1e-6) - exact(1.3 - 1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_individuals_share_an_estimated_parameter():
    """Each value is log k plus noise, so the posterior of log k is conjugate."""
    model = mk.StateSpace("x", transition=lambda x, t, p: x, noise=0.0)
    seen = mk.Observation({"y": "k"}, sd=0.3, parameters={"k": 1.0}, noise="lognormal")
    ys = np.exp(np.random.default_rng(0).normal(1.0, 0.3, (3, 4)))
    prior = {"k": dist.LogNormal(0.5, 0.4)}
    result = mk.run_filter(
        model, seen, mk.Data([1, 2, 3, 4], {"y": ys}), method=mk.EKF(), estimate=prior
    )
    precision = 1 / 0.4**2 + np.arange(1, 13) / 0.3**2
    mean = (0.5 / 0.4**2 + np.cumsum(np.log(ys)) / 0.3**2) / precision
    np.testing.assert_allclose(np.log(result["k"]).ravel(), mean, rtol=1e-6)
    upper = mean + stats.norm.ppf(0.975) / np.sqrt(precision)
    np.testing.assert_allclose(np.log(result.band("k")[1]).ravel(), upper, rtol=1e-6)
    assert result.parameters["k"] == pytest.approx(np.exp(mean[-1]))


def test_substeps_passed_back_under_jit_when_the_rows_do_not_fill_whole_blocks():
    net = mk.Network.parse("0 -> P, 20; P -> 0, 1")
    data = mk.Data(np.arange(1.0, 18), {"P": 20 + 3 * np.sin(np.arange(17))})

    def log_likelihood(net, substeps):
        result = mk.run_filter(net, DIMER_SEEN, data, method=mk.EKF(), substeps=substeps)
        return result.log_likelihood

    steps = mk.Substeps(32, 10)
    compiled = jax.jit(log_likelihood, static_argnums=1)(net, steps)
    np.testing.assert_allclose(compiled, log_likelihood(net, steps), rtol=1e-10)
