import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_within, parse, reference

import mesokin as mk

TS = np.array([0.0, 0.5, 2.0, 200.0])
EXCHANGE = parse("A <-> B, 2, 3; A = 50")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mean", "variance"),
    [
        (mk.lna, 50.402939, 5.4868881),
        (mk.sslna, 50.454089, 5.4980662),
        (mk.hlna, 50.454089, 6.2883865),
    ],
)
def test_enzyme_from_its_initial_state(method, mean, variance):
    noise = method(reference("enzyme_mm"), TS)
    assert (noise.mean["S"][-1], noise.variance["S"][-1]) == pytest.approx(
        (mean, variance), rel=1e-7
    )
    assert noise.variance["P"][0] == 0 < noise.variance["P"][-1]
    assert noise.fast == (() if method is mk.lna else ("EE", "EES"))


@pytest.mark.slow
def test_the_stiffest_case_ends_at_its_stationary_noise():
    noise = mk.lna(reference("enzyme_hill_stiff"), [1e8])
    assert noise.variance["S"][0] == pytest.approx(0.5000448890647, rel=1e-5)
    assert noise.variance["EES"][0] == pytest.approx(1.118033741813e-17, rel=1e-5, abs=0)


@pytest.mark.slow
def test_an_uncertain_total_stays_uncertain():
    noise = mk.lna(EXCHANGE, TS, start={"A": dist.Poisson(50.0)})
    share = 0.6 + 0.4 * np.exp(-5 * TS)
    np.testing.assert_allclose(noise.variance["A"], 50 * share, rtol=1e-6)
    np.testing.assert_allclose(noise.cov("A", "B"), 0, atol=1e-5)


def test_a_stationary_start_stays_put():
    noise = mk.lna(EXCHANGE, TS, start=mk.lna(EXCHANGE))
    np.testing.assert_allclose(noise.covariance, [[[12, -12], [-12, 12]]] * 4, rtol=1e-7)


@pytest.mark.slow
def test_inputs_and_timed_events():
    pulse = mk.Input([0, 1, 1.001], [0, 2e4, 0], "step")
    net = parse("0 -> X, u; X -> 0, 1; when t >= 1.5: X = 3 * X", {"u": pulse})
    made = 2e4 * -np.expm1(-0.001) * np.exp(-0.499)
    mean, survival = 3 * made * np.exp(-0.5), np.exp(-0.5)
    noise = mk.lna(net, [2.0])
    assert noise.mean["X"][0] == pytest.approx(mean, rel=1e-6)
    assert noise.variance["X"][0] == pytest.approx(
        9 * made * survival**2 + mean * (1 - survival), rel=1e-6
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("when X > 3: X = 0", "random time"),
        ("when t > 3: k = X", "random value"),
        ("0 => X, piecewise(1, X < 2, 0)", "jumps at `X < 2`"),
    ],
)
def test_random_jumps_are_refused(line, cause):
    with pytest.raises(mk.ModelError, match=cause):
        mk.lna(parse(f"0 <-> X, k, 1; k = 5; {line}"), TS)


@pytest.mark.slow
def test_a_skipped_fast_transient_that_matters_is_reported():
    loaded = reference("two_stage").set(M=500)
    with pytest.warns(mk.MesokinWarning, match="where the full LNA gives"):
        mk.sslna(loaded, TS, fast=["M"])
    with pytest.raises(mk.SolveError, match="no species can be treated as fast"):
        mk.sslna(loaded, TS)


@pytest.mark.slow
def test_gradients_along_a_time_course():
    net = reference("two_stage")

    def variance(net):
        return mk.sslna(net, TS, fast=["M"]).variance["P"][-1]

    # Mean and variance are both proportional to k0; the burst enters through b + b².
    slopes = mk.sensitivity(variance, net)
    single, double = -np.expm1(-2), -np.expm1(-4)
    assert slopes.value == pytest.approx(2000 * single + 20000 * double, rel=1e-7)
    assert slopes["k0"] == pytest.approx(1, abs=1e-6)
    assert slopes["ks"] == pytest.approx((single + 20 * double) / (single + 10 * double), abs=1e-6)


@pytest.mark.slow
def test_paths_along_a_time_course_have_its_variance_and_memory():
    ts = np.array([0.1, 0.2, 0.4])
    noise = mk.lna(EXCHANGE, ts)
    paths = noise.sample(key=KEY, n=20_000)
    assert_within(paths.variance["A"], paths.stderr.variance["A"], noise.variance["A"])
    products = np.prod(paths["A"][:, :2] - noise.mean["A"][:2], axis=1)
    assert_within(
        products.mean(), products.std() / np.sqrt(20_000), noise.variance["A"][0] * np.exp(-0.5)
    )
    np.testing.assert_allclose(paths["A"] + paths["B"], 50, rtol=1e-9)
