"""Timed events and switches, against a Kalman filter in closed form."""

import itertools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from filtering import cases
from helpers import KEY, parse
from scipy import stats

import mesokin as mk

NET = parse(
    """
    0 -> P, 5 + 6 * (mod(t, 3) < 1.5) + 4 * (u > thr); P -> 0, 0.5
    when t >= next: P = P / 2 + dose, next = next + period, gain = gain + 1
    u = 0; gain = 1; dose = 20; next = 0.7; thr = 1.1; period = 2
    """
)
NAMES, VALUES = ("dose", "next", "thr", "period"), np.array([20.0, 0.7, 1.1, 2.0])
TS, YS = (
    np.array([0.5, 1.0, 2.0, 4.0]),
    np.array([[6.0, 46.0, 50.0, 80.0], [4.0, 50.0, 41.0, 70.0]]),
)
# The input is a column, which rises as t in one cell and as t / 3 in the other.
SLOPES = (1.0, 1 / 3)
DATA, SEEN = (
    mk.Data(TS, {"y": YS, "u": np.outer(SLOPES, TS)}),
    mk.Observation({"y": "gain * P"}, sd=3.0),
)


def kalman(values, dose_variance=0.0, added=None):
    """The log-likelihood, and the mean and covariance of (P, dose) after each cell's data."""
    (dose, first, thr, period), total, ends = values, 0.0, []
    doses = first + np.array([0.0, period])
    belief = np.array([0, dose]), np.diag([0, dose_variance])
    for slope, ys in zip(SLOPES, YS, strict=True):
        mean, covariance = belief[0] * [0, 1], belief[1] * [[0, 0], [0, 1]]
        times = np.unique([0, *TS, *doses, 1.5, 3.0, thr / slope])
        for start, end in itertools.pairwise(times):
            middle, kept = (start + end) / 2, np.exp(-0.5 * (end - start))
            born = (5 + 6 * (middle % 3 < 1.5) + 4 * (slope * middle > thr)) * (1 - kept) / 0.5
            noise = kept * (1 - kept) * mean[0] + born if added is None else added * (1 - kept**2)
            step = np.diag([kept, 1])
            mean = step @ mean + [born, 0]
            covariance = step @ covariance @ step + np.diag([noise, 0])
            if end in doses:
                step = np.array([[0.5, 1], [0, 1]])
                mean, covariance = step @ mean, step @ covariance @ step.T
            if end in TS:
                gain = np.array([[1.0 + np.sum(doses <= end), 0]])
                mean, covariance, term = cases.update(
                    mean, covariance, ys[end == TS], gain, np.array([[9.0]])
                )
                total += term
        ends.append(belief := (mean, covariance))
    return total, ends


def run(values=VALUES, method=mk.EKF(), **options):  # noqa: B008
    net = NET.set(dict(zip(NAMES, values, strict=True)))
    return mk.run_filter(net, SEEN, DATA, method=method, key=KEY, **options)


# The second has its doses at the very times of measurements, which show them.
@pytest.mark.slow
@pytest.mark.parametrize("values", [VALUES, [20.0, 2.0, 1.1, 2.0]])
def test_the_ekf_follows_doses_dilutions_switches_and_assigned_parameters(values):
    result, (total, ends) = run(values), kalman(values)
    assert result.log_likelihood == pytest.approx(total, abs=0.01)
    np.testing.assert_allclose(result["P"][:, -1], [mean[0] for mean, _ in ends], rtol=1e-3)
    np.testing.assert_array_equal(result["gain"][0], 1 + (values[1] <= TS) + (values[1] + 2 <= TS))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gradient_by_the_size_and_time_of_a_dose_and_by_an_input_s_threshold():
    steps = mk.Substeps(16, 2, run().substeps.jumps)
    likelihood = jax.value_and_grad(lambda values: run(values, substeps=steps).log_likelihood)
    points = np.array([VALUES, [25.0, 0.2, 0.8, 2.1], [20.0, 0.7, 1.1, 0.1]])
    values, gradients = jax.jit(jax.vmap(likelihood))(points)
    # The last has more doses than there is room for.
    assert values[-1] == -np.inf
    assert np.isnan(gradients[-1]).all()
    for point, value, gradient in zip(points[:-1], values, gradients, strict=False):
        assert value == pytest.approx(kalman(point)[0], abs=0.002)
        exact = cases.differences(lambda values: kalman(values)[0], point)
        np.testing.assert_allclose(gradient, exact, rtol=0.002)


@pytest.mark.slow
def test_the_size_of_a_dose_is_estimated_with_the_state():
    prior = {"dose": dist.Gamma(25.0, 1.25)}
    result = run(method=mk.RBPF(), process_noise=4.0, estimate=prior, substeps=mk.Substeps(1, 8))
    total, ends = kalman(VALUES, dose_variance=16.0, added=4.0)
    assert result.log_likelihood == pytest.approx(total, abs=1e-6)
    assert result.parameters["dose"] == pytest.approx(ends[-1][0][1])


@pytest.mark.slow
def test_a_guide_stays_perfect_across_a_dose_at_the_time_of_a_measurement():
    values, method = [20.0, 2.0, 1.1, 2.0], mk.RBPF(1, sampled="all", guided=True)
    result = run(values, method, process_noise=4.0, substeps=mk.Substeps(2, 8))
    assert result.log_likelihood == pytest.approx(kalman(values, added=4.0)[0], abs=1e-6)


@pytest.mark.slow
def test_fast_species_follow_an_event():
    """P rests at 100 with bursts of 5, and then has half its molecules and bursts of 10."""
    net = parse(
        "0 -> M, 20; M -> 0, 1e3; M -> M + P, 1e3 * b; P -> 0, 1; b = 5; P = 100\n"
        "when t >= 1: P = P / 2, b = 10, M = 3"
    )
    seen, data = mk.Observation("P", sd=1.0), mk.Data([1.5], {"P": [np.nan]})
    result, kept = mk.run_filter(net, seen, data, method=mk.EKF(fast="M")), np.exp(-0.5)
    variance = 150 * (1 - np.exp(-2)) * kept**2 + 2200 * (1 - kept**2) - 150 * kept * (1 - kept)
    assert result["P"][0] == pytest.approx(200 - 150 * kept)
    assert result.variance["P"][0] == pytest.approx(variance, rel=0.005)
    assert result["M"][0] == pytest.approx(0.02)


def test_a_signed_species_follows_its_rule_and_a_jump_with_the_state_has_no_derivative():
    net = parse("V' = -k * V^3 * piecewise(1, V < edge, 2); V = -2; k = 1; edge = 0")
    seen, data = mk.Observation("V", sd=0.1), mk.Data([1.0], {"V": [-0.5]})

    def exact(k):
        return stats.norm.logpdf(-0.5, -((0.25 + 2 * k[0]) ** -0.5), 0.1)

    def likelihood(net):
        options = {"method": mk.EKF(), "process_noise": 0.0, "substeps": mk.Euler(1e-4)}
        return mk.run_filter(net, seen, data, **options).log_likelihood

    value, gradient = jax.jit(jax.value_and_grad(likelihood))(net)
    assert value == pytest.approx(exact([1.0]), abs=0.005)
    assert gradient["k"] == pytest.approx(cases.differences(exact, np.ones(1))[0], rel=0.005)
    assert np.isnan(gradient["edge"])
