"""What can be kept of an ensemble, and the other questions that runs answer."""

import jax
import numpy as np
import pytest
import scipy.stats
from helpers import KEY, assert_distributed, assert_within, parse, poisson

import mesokin as mk

NET = parse("0 -> M, 4; M -> 0, 1; M -> M + P, 1; P -> 0, 0.5; both := M + P; volume = 2")
TS = np.array([0.5, 3.0])


@pytest.mark.slow
def test_kept_names_and_streamed_statistics_are_those_of_the_full_runs():
    n, edges = 20_001, np.array([1, 2.5, 4, 9])
    full = mk.simulate(NET, TS, key=KEY, n=n)
    only = mk.simulate(NET, TS, key=KEY, n=n, keep="both")
    assert list(only.values) == ["both"]
    np.testing.assert_array_equal(only["both"], full["M"] + full["P"])

    def streamed(net):
        return mk.simulate(net, TS, key=KEY, n=n, keep=mk.Streamed(histograms={"P": edges}))

    for summary in (streamed(NET), jax.jit(streamed)(NET)):
        for ours, theirs in zip(
            (summary.mean, summary.counts().variance, *summary.stderr),
            (full.mean, full.counts().variance, *full.stderr),
            strict=True,
        ):
            np.testing.assert_allclose(ours, theirs, rtol=1e-10)
        histogram = summary.histogram("P")
        found = [histogram.below[1], *histogram.fractions[1], histogram.above[1]]
        np.testing.assert_allclose(found, np.histogram(full["P"][:, 1], [-1, *edges, 1e9])[0] / n)
        assert summary.firings == full.firings.sum()


@pytest.mark.slow
def test_standard_errors_match_the_scatter_between_ensembles():
    batch = jax.vmap(lambda key: mk.simulate(NET, TS, key=key, n=500))(jax.random.split(KEY, 400))
    for statistic, stderr in batch.stderr._asdict().items():
        scatter = getattr(batch, statistic)["P"].std(axis=0)
        assert_within(stderr["P"].mean(axis=0), scatter / np.sqrt(2 * 400), scatter)


@pytest.mark.slow
def test_stationary_statistics_spectrum_and_use_as_a_start():
    noise, runs = mk.lna(NET), mk.stationary(NET, key=KEY, n=1024)
    for statistic, stderr in runs.stderr._asdict().items():
        assert_within(getattr(runs, statistic), stderr, getattr(noise, statistic))
        assert (stderr.array < 0.01 * getattr(noise, statistic).array).all()

    # A Hann window mixes each frequency with its neighbours, and sampling folds high ones back.
    omega, power, stderr = runs.spectrum()
    lags = np.arange(-255, 256) * runs.timing.duration / 255
    window = np.hanning(258)[1:-1]
    taper = np.correlate(window, window, "full") / np.sum(window**2)
    expected = np.cos(np.outer(omega, lags)) @ (taper * noise.autocovariance(lags)["P"])
    assert_within(power["P"], stderr["P"], expected * (lags[1] - lags[0]) / (2 * np.pi), sigmas=4.5)
    np.testing.assert_allclose(power["P"][1:20], noise.spectrum(omega[1:20])["P"], rtol=0.15)

    resumed = mk.simulate(NET, [0.0], key=KEY, n=2000, start=runs).counts()
    assert_distributed(resumed["M"][:, 0], poisson(8))


@pytest.mark.slow
def test_too_short_a_burn_in_is_reported():
    with pytest.warns(mk.MesokinWarning, match="have not settled"):
        mk.stationary(NET, key=KEY, n=1024, timing=(0.0, 5.0))
    with pytest.raises(mk.ModelError, match="timing="):
        jax.jit(lambda net: mk.stationary(net, key=KEY))(NET)


COUNTER = parse("0 -> X, k; k = 2")


def test_first_passage_times_of_a_counting_process_are_gamma():
    def passage(t_max, net=COUNTER):
        return mk.first_passage(net, "X >= 5", t_max=t_max, key=KEY, n=20_000)

    law, whole, part = scipy.stats.gamma(5, scale=0.5), passage(1e6), passage(2.0)
    assert scipy.stats.kstest(np.asarray(whole.times), law.cdf).pvalue > 1e-4
    assert_within(whole.mean, law.std() / np.sqrt(20_000), 2.5)
    assert (whole.firings == 5).all()
    assert_within(part.probability, part.stderr, law.cdf(2))
    assert np.isinf(part.times).mean() == pytest.approx(1 - part.probability)
    assert passage(1.0, COUNTER.set(X=7)).times.max() == 0
    with pytest.raises(mk.SolveError, match="raise t_max"):
        _ = part.mean


@pytest.mark.slow
def test_the_mean_passage_time_has_a_gradient():
    def mean(net, key):
        return mk.first_passage(net, "X >= 5", t_max=1e6, key=key, n=2000).mean

    found = mk.sensitivity(mean, COUNTER, key=KEY)
    assert_within(found["k"], found.stderr["k"], -1)


def test_every_firing_of_one_run_is_that_run_of_the_ensemble():
    net = parse("0 -> A, 300; A -> 0, 1; when t >= 4: A = A + 1000")
    path, ts = mk.trajectory(net, t_max=10.0, key=KEY, run=2), np.linspace(0, 10, 11)
    runs = mk.simulate(net, ts, key=KEY, n=3)
    np.testing.assert_array_equal(
        path["A"][np.searchsorted(path.ts, ts, "right") - 1], runs["A"][2]
    )
    np.testing.assert_array_equal(np.diff(path["A"]), np.array([1, -1, 1000])[path.reactions[1:]])
    assert len(path.ts) == runs.firings[2] + 2 > 4096
    assert path.plot().lines[0].get_xdata()[-1] == 10
