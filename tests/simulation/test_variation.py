"""Runs that differ in their parameters or their start."""

import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from helpers import KEY, assert_distributed, assert_moments, parse, poisson

import mesokin as mk

N = 20_000
NET = parse("0 -> X, made; X -> 0, 1; made = 2 * k; k = 1; X = 3 * k")


@pytest.mark.parametrize("method", [mk.Exact(), mk.Exact(sparse=True)])
def test_an_array_gives_each_run_what_set_would(method):
    values = np.tile([1.0, 50.0], 2000)
    runs = mk.simulate(NET, [0.0, 1.0], key=KEY, n=4000, vary={"k": values}, method=method)
    for first, k in enumerate((1.0, 50.0)):
        same = mk.simulate(NET.set(k=k), [0.0, 1.0], key=KEY, n=4000, method=method)
        np.testing.assert_array_equal(runs["X"][first::2], same["X"][first::2])


@pytest.mark.slow
def test_gamma_distributed_rates_give_a_negative_binomial():
    vary = {"made": dist.Gamma(3.0, 0.5)}
    runs = mk.simulate(NET, [30.0], key=KEY, n=N, vary=vary)
    assert_distributed(runs["X"][:, 0], scipy.stats.nbinom.pmf(np.arange(60), 3, 1 / 3))
    np.testing.assert_array_equal(
        mk.simulate(NET, [30.0], key=KEY, n=5, vary=vary)["X"], runs["X"][:5]
    )


def test_a_poisson_start_stays_poisson():
    runs = mk.simulate(NET, [0.0, 0.5], key=KEY, n=N, start={"X": dist.Poisson(9.0)})
    assert_distributed(runs["X"][:, 0], poisson(9))
    assert_distributed(runs["X"][:, 1], poisson(2 + 7 * np.exp(-0.5)))


def test_an_invalid_draw_fails_the_ensemble():
    with pytest.raises(mk.SolveError, match="negative"):
        mk.simulate(NET, [0.0, 1.0], key=KEY, n=4000, vary={"k": np.linspace(1, -1e-9, 4000)})


@pytest.mark.slow
def test_a_gaussian_start_keeps_its_moments_and_whole_totals():
    net = parse("2 A <-> B, 1, 2; B <-> C, 1, 3; A = 3; volume = 200")
    noise = mk.lna(net)
    runs = mk.simulate(net, [0.0], key=KEY, n=N, start=noise).counts()
    np.testing.assert_allclose(runs["A"] + 2 * runs["B"] + 2 * runs["C"], 600, rtol=1e-14)
    for name in ("A", "B", "C"):
        assert_moments(runs, name, noise.counts().mean[name], noise.counts().variance[name])


@pytest.mark.slow
def test_a_start_from_the_lna_keeps_its_moments_at_low_counts():
    # A Gaussian would never have a gene on, and without its negative draws too much M.
    net = parse("off <-> on, 0.01, 1; on -> on + M, 30; M -> 0, 1; off = 2")
    runs = mk.simulate(net, [0.0], key=KEY, n=N, start=mk.lna(net))
    assert (runs["off"] + runs["on"] == 2).all()
    on = 0.01 / 1.01
    assert_moments(runs, "on", 2 * on, 2 * on * (1 - on), precision=0.1)
    assert_moments(runs, "M", 60 * on, 60 * on * (1 + 30 * (1 - on) / 2.01), precision=0.1)


def test_runs_of_different_volumes_share_no_unit():
    net = parse("X -> 0, 0; X = 2; size = 1; volume = 10 * size; molecules := X * volume")
    runs = mk.simulate(net, [1.0], key=KEY, n=2, vary={"size": [1.0, 3.0]})
    np.testing.assert_allclose(runs["molecules"][:, 0], [20, 60])
    assert runs.probability("X * volume > 30") == 0.5
    assert runs.stderr.mean["X"] == 0
    for convert in (runs.counts, lambda: runs.fano):
        with pytest.raises(mk.ModelError, match="share no unit"):
            convert()
