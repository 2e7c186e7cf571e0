"""Each likelihood against a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from scipy import stats

import mesokin as mk

BIRTH_DEATH = parse("0 -> P, k; P -> 0, g; k = 10; g = 0.5")
TS = np.array([0.5, 1.0, 2.0, 4.0])
COUNTS = np.random.default_rng(0).poisson([4, 8, 13, 17], (30, 4)).astype(float)


def mean_at(t, k=10.0, g=0.5, start=0.0):
    return k / g + (start - k / g) * np.exp(-g * t)


@pytest.mark.slow
def test_rate_equations_with_each_noise_and_missing_values():
    noise = {"b": "lognormal", "c": "poisson"}
    seen = mk.Observation(dict.fromkeys("abc", "P"), sd={"b": 0.2}, noise=noise)
    y, sd = COUNTS[:3] + 1, np.linspace(1, 2, 12).reshape(3, 4)
    gappy = np.where(np.eye(3, 4), np.nan, y)
    data = mk.Data(TS, {"a": gappy, "a_sd": sd + 0 * gappy, "b": y, "c": gappy})
    found = mk.likelihood(BIRTH_DEATH, seen, data, method=mk.RateEquations())

    def exact(k):
        mean = mean_at(TS, k)
        gaps = stats.norm.logpdf(gappy, mean, sd) + stats.poisson.logpmf(gappy, mean)
        return np.nansum(gaps) + stats.lognorm.logpdf(y, 0.2, scale=mean).sum()

    slope = jax.jit(jax.jacfwd(found))
    assert found({"k": 12.0}) == pytest.approx(exact(12.0), rel=1e-6)
    assert slope({"k": 12.0})["k"] == pytest.approx((exact(12.001) - exact(11.999)) / 0.002, 1e-5)
    assert np.isnan(slope({"k": -1.0})["k"])
    with pytest.raises(mk.SolveError, match="negative"):
        found({"k": -1.0})


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "gain"), [(50.0, 1.0), (9.0, 1e6)])
def test_a_log_normal_signal_is_followed_down_many_decades(rate, gain):
    ts, net = np.linspace(0.25, 2, 8), parse("X -> 0, k; X = 8; k = 1").set(k=0.9 * rate)
    logs = -rate * ts + 0.1 * np.random.default_rng(0).normal(size=8)
    seen = mk.Observation({"X": "gain * X"}, 0.1, {"gain": gain}, noise="lognormal")
    data = mk.Data(ts, {"X": 8 * gain * np.exp(logs)})
    found = mk.fit(net, seen, data, free="k", method=mk.RateEquations())
    assert abs(found["k"] + logs @ ts / (ts @ ts)) < 0.01 * 0.1 / np.linalg.norm(ts)


@pytest.mark.slow
def test_wells_with_inputs_of_their_own_are_experiments_with_conditions():
    doses, seen = np.array([[5.0], [20.0]]), mk.Observation("P", sd=2.0)
    wells = mk.Data(TS, {"P": COUNTS[:2], "k": doses + 0 * TS})
    each = [mk.Experiment(mk.Data(TS, {"P": COUNTS[i]}), {"k": doses[i, 0]}) for i in range(2)]
    exact = stats.norm.logpdf(COUNTS[:2], mean_at(TS, doses, 0.7), 2.0).sum()
    for data in (wells, each):
        found = mk.likelihood(BIRTH_DEATH, seen, data, method=mk.RateEquations())
        assert found({"g": 0.7}) == pytest.approx(exact, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "thinning"), [({}, 1.0), ({"noise": "binomial", "probability": 0.6}, 0.6)]
)
def test_counts_are_poisson(options, thinning):
    seen, data = mk.Observation("P", **options), mk.Data(TS, {"P": COUNTS})
    found = mk.likelihood(BIRTH_DEATH, seen, data, method=mk.MasterEquation())
    mean = thinning * mean_at(TS, 12.0)
    assert found({"k": 12.0}) == pytest.approx(stats.poisson.logpmf(COUNTS, mean).sum(), rel=1e-9)
    np.testing.assert_allclose(found.residuals({"k": 12.0})["P"], (COUNTS - mean) / mean**0.5)
    keys = jax.random.split(KEY, 100)
    drawn = jax.vmap(lambda key: found.sample({"k": 12.0}, key=key)["P"])(keys).reshape(-1, 4)
    assert_within(drawn.mean(axis=0), (mean / len(drawn)) ** 0.5, mean)


@pytest.mark.slow
def test_cells_start_stationary_under_the_conditions_before():
    data = mk.Experiment(mk.Data(TS, {"P": COUNTS}), {"k": 10.0}, before={"k": 2.0})
    found = mk.likelihood(BIRTH_DEATH, mk.Observation("P"), data, method=mk.MasterEquation())
    exact = stats.poisson.logpmf(COUNTS, mean_at(TS, g=0.6, start=2 / 0.6)).sum()
    assert found({"g": 0.6}) == pytest.approx(exact, rel=1e-9)


@pytest.mark.slow
def test_a_stationary_start_stops_the_clock_at_zero():
    net = parse("0 -> P, k * (1 + t); P -> 0, g; k = 2; g = 0.5")
    data, method = mk.Data(TS, {"P": COUNTS}), mk.MasterEquation()
    found = mk.likelihood(net, mk.Observation("P"), data, method=method, start="stationary")
    mean = 2.5 / 0.5 * (1 + TS - (1 - np.exp(-0.5 * TS)) / 0.5)
    assert found({"k": 2.5}) == pytest.approx(stats.poisson.logpmf(COUNTS, mean).sum(), abs=0.01)


@pytest.mark.slow
def test_states_that_no_longer_suffice_fail_until_they_are_chosen_again():
    seen, data = mk.Observation("P"), mk.Data(TS, {"P": COUNTS})
    found = mk.likelihood(BIRTH_DEATH, seen, data, method=mk.MasterEquation())
    # The first spreads too far, and the second needs more terms than there is room for.
    for values in ({"k": 60.0}, {"k": 2e4, "g": 1e3}):
        with pytest.raises(mk.SolveError, match="do not suffice"):
            found(values)
    exact = stats.poisson.logpmf(COUNTS, mean_at(TS, 60.0)).sum()
    assert found.chosen({"k": 60.0})({"k": 60.0}) == pytest.approx(exact, rel=1e-9)


@pytest.mark.slow
def test_lna_snapshots_keep_the_correlation_between_observables():
    net = parse("0 -> M, a; M -> 0, 1; M -> M + P, 3; P -> 0, 0.5; a = 50")
    seen = mk.Observation({"m": "M", "p": "gain * P"}, sd={"p": 4.0}, parameters={"gain": 2.0})
    cross = 3 * 50 / 1.5
    covariance = [[50, 2 * cross], [2 * cross, 4 * (300 + 6 * cross) + 16]]
    law = stats.multivariate_normal([50, 600], covariance)
    y = law.rvs(40, random_state=0)
    data = mk.Data(np.zeros(41), {"m": np.append(y[:, 0], 44), "p": np.append(y[:, 1], np.nan)})
    found = mk.likelihood(net.set(a=40.0), seen, data, method=mk.LNA(), start="stationary")
    exact = law.logpdf(y).sum() + stats.norm.logpdf(44, 50, 50**0.5)
    assert found({"a": 50.0}) == pytest.approx(exact, rel=1e-9)


@pytest.mark.slow
def test_statistics_of_a_birth_death_process():
    omega = np.array([0.1, 1.0, 3.0])
    power = 20 / (2 * np.pi * (0.25 + omega**2))
    data = mk.Statistics(
        mean={"P": (21, 2)},
        fano={"P": (1.2, 0.1)},
        spectrum={"P": (power * [1.1, np.nan, 1], power / 10)},
        omega=omega,
    )
    found = mk.likelihood(BIRTH_DEATH, None, data, method=mk.LNA())
    sds = [2, 0.1, power[0] / 10, power[2] / 10]
    assert found() == pytest.approx(np.sum(stats.norm.logpdf([0.5, 2, 1, 0]) - np.log(sds)))


@pytest.mark.slow
def test_time_courses_from_the_stationary_distribution():
    """One reading of each cell has the stationary law, which must follow the parameters."""
    seen, data = mk.Observation("P", sd=2.0), mk.Data([1.0], {"P": COUNTS[:, 3:]})
    found = mk.likelihood(BIRTH_DEATH, seen, data, method=mk.EKF(), start="stationary")
    exact = stats.norm.logpdf(COUNTS[:, 3], 16, 20**0.5).sum()
    assert found({"k": 8.0}) == pytest.approx(exact, rel=1e-6)
    keys = jax.random.split(KEY, 100)
    drawn = jax.vmap(lambda key: found.sample({"k": 8.0}, key=key)["P"])(keys)
    assert_within(drawn.mean(), (20 / drawn.size) ** 0.5, 16)
    assert_within(drawn.var(), 20 * (2 / drawn.size) ** 0.5, 20)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mk.RateEquations(), mk.LNA(), mk.MasterEquation(), mk.EKF()])
def test_fisher_information_of_a_stationary_level(method):
    """Each reading has the mean m = k / g, and the variance of its method."""
    exact = isinstance(method, mk.MasterEquation)
    seen = mk.Observation("P", sd=0.0 if exact else 2.0)
    options = {"method": method, "start": "stationary", "n": 50}
    found = mk.fisher_information(BIRTH_DEATH, seen, [1.0], free=["k", "g"], **options)
    of_mean = {mk.RateEquations: 1 / 4, mk.MasterEquation: 1 / 20}.get(
        type(method), 1 / 24 + 1 / (2 * 24**2)
    )
    slopes = jnp.array([2.0, -40.0])
    # The EKF's is a mean of 2,000 squared scores.
    rtol = 4 * (2 / 2000) ** 0.5 if isinstance(method, mk.EKF) else 1e-8
    np.testing.assert_allclose(found.matrix, 50 * of_mean * np.outer(slopes, slopes), rtol)
    assert (found.undetermined, found.combinations) == (("k", "g"), ("k / g",))
    assert "would not determine k, g" in repr(found)
