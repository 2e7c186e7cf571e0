import jax
import numpy as np
import pytest
from scipy import special, stats
from simulation.approximate_checks import (
    DRIVEN,
    HILL,
    ISOMERS,
    KEY,
    RESET,
    TS,
    TURNOVER,
    assert_alike,
    assert_moments,
    isomer_moments,
    ring,
    run,
    turnover_moments,
)

import mesokin as mk

LANGEVIN = mk.Langevin()


@pytest.mark.parametrize(("k", "start"), [(200, 0), (1e4, 0), (0, 1e6), (1e12, 1e12)])
def test_linear_moments_are_those_of_the_jump_process(k, start):
    runs = run(TURNOVER.set(k=k, X=start), LANGEVIN)
    assert_moments(runs["X"], *turnover_moments(k, start), bias=0.002)


def test_the_stationary_distribution_is_that_of_the_ito_equation():
    # k + X is a square-root diffusion, whose law is a gamma. Stratonovich's mean is 1/4 lower.
    k = 25.0
    values = run(TURNOVER.set(k=k, X=k), LANGEVIN, np.array([6.0, 12.0, 18.0]))["X"].ravel()
    assert_moments(values, k, k)
    assert stats.kstest(values, stats.gamma(4 * k, loc=-k, scale=0.5).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_a_stiff_network_with_long_gaps_keeps_its_total():
    runs = run(ISOMERS.set(A=1e6, f=30.0, r=30.0), LANGEVIN)
    np.testing.assert_allclose(runs["A"] + runs["B"], 1e6, rtol=1e-13)
    assert_moments(runs["A"].ravel(), 5e5, 2.5e5, bias=0.002)


def test_a_fixed_step_is_of_second_order():
    net, ts = TURNOVER.set(k=0.0, X=1e18), np.array([1.0])
    coarse, fine = (run(net, mk.Langevin(dt=dt), ts, n=1)["X"].item() for dt in (0.1, 0.05))
    exact = 1e18 / np.e
    assert np.log2((coarse - exact) / (fine - exact)) == pytest.approx(2, abs=0.1)


def test_a_fixed_step_is_kept_stable():
    runs = run(TURNOVER.set(k=0.0, X=1e18, g=100.0), mk.Langevin(dt=0.1), np.array([0.1]), n=1)
    assert 0 < runs["X"].item() < 1e16


def test_a_brief_dip_below_zero_is_not_clipped():
    runs = run(ISOMERS.set(A=100), LANGEVIN, np.array([0.005, 2.0, 8.0]))
    assert runs["B"].min() < 0
    np.testing.assert_allclose(runs["A"] + runs["B"], 100, rtol=1e-12)
    assert_moments(run(ISOMERS.set(A=100), LANGEVIN)["A"], *isomer_moments(100, 1.0), bias=0.002)
    with pytest.raises(mk.SolveError, match="A, B fell below zero"):
        run(ISOMERS.set(A=1.0), LANGEVIN)


GENE = mk.Network.parse(
    "0 -> M, k; M -> 0, 1; M -> M + P, 1000; P -> 0, 0.1; M -> 2 M, growth; k = 0.1; growth = 0"
)


@pytest.mark.parametrize(
    ("values", "ts"),
    [
        ({}, TS),
        ({"M": 1e4}, [1.0, 2.0, 30.0]),  # scarce only late
        ({"k": 1, "growth": 2}, [1.0, 2.0, 8.0]),  # scarce only early, which growth amplifies
        ({"k": 100}, [0.01, 2.0, 8.0]),  # an output while it is scarce
    ],
)
def test_a_scarce_species_is_an_error_even_if_it_is_not_kept(values, ts):
    with pytest.raises(mk.SolveError, match=r"TauLeap.*M.* fell below zero"):
        run(GENE.set(**values), LANGEVIN, np.array(ts), n=64, keep="P")


@pytest.mark.slow
def test_a_scarce_species_fails_streamed_runs_and_a_member_of_a_batch():
    def streamed(k):
        return run(GENE.set(k=k), LANGEVIN, n=64, keep=mk.Streamed("P"))

    with pytest.raises(mk.SolveError, match="fell below zero"):
        streamed(0.1)
    batch = jax.jit(jax.vmap(streamed))(np.array([0.1, 1000.0]))
    assert batch.status.tolist() == [mk.Status.BELOW_ZERO, mk.Status.OK]
    assert np.isnan(batch.mean["P"]).tolist() == [[True] * 3, [False] * 3]


def test_an_extinct_species_stays_just_below_zero():
    values = run(TURNOVER.set(k=0.0, X=20), LANGEVIN, np.array([1.0, 30.0, 40.0]))["X"]
    np.testing.assert_array_equal(values[:, 1], values[:, 2])
    assert -0.1 < values[:, 2].mean() < 0


def test_initial_values_are_not_rounded():
    assert np.all(run(TURNOVER.set(k=0.0, g=0.0, X=0.3), LANGEVIN)["X"] == 0.3)


@pytest.mark.parametrize(("k", "dose"), [(1e5, 0), (1000, 1e6)])
def test_rates_that_depend_on_time(k, dose):
    mean = k * TS**2 / 2 + dose * (1 + special.erf((TS - 1.3) / 0.01)) / 2
    assert_moments(run(DRIVEN.set(k=k, dose=dose), LANGEVIN)["X"], mean, mean, bias=0.001)


def test_a_rate_that_turns_negative_is_an_error():
    with pytest.raises(mk.SolveError, match="propensity"):
        run(DRIVEN.set(k=1e5, dose=-1e4), LANGEVIN)


def test_a_run_depends_only_on_the_key_and_its_number():
    net = TURNOVER.set(k=5000.0)
    few = jax.jit(lambda net: run(net, LANGEVIN, n=5))(net)
    np.testing.assert_allclose(few["X"], run(net, LANGEVIN)["X"][:5], rtol=1e-10)


@pytest.mark.parametrize("dt", [0, -1.0, float("inf"), float("nan"), "0.1"])
def test_the_step_is_checked(dt):
    with pytest.raises(mk.ModelError, match="dt must be"):
        mk.Langevin(dt=dt)


def test_epsilon_is_checked():
    with pytest.raises(mk.ModelError, match="between 0 and 1"):
        mk.Langevin(epsilon=2)


@pytest.mark.slow
def test_a_steep_rate_law_sets_the_step():
    runs = run(HILL, LANGEVIN, np.array([1.0, 2.0, 3.0]))
    assert_moments(runs["X"].ravel(), 1e5, 1e5 / 21, bias=0.002)


@pytest.mark.slow
def test_a_step_does_not_overshoot_an_event():
    runs = run(RESET.set(k=20_000, top=10_000), LANGEVIN, n=1024)
    assert_moments(10_000 * runs["C"] + runs["X"], 20_000 * TS, 20_000 * TS)


@pytest.mark.slow
def test_events_and_clocks_work_beside_a_negative_species():
    net = mk.Network.parse(
        "X => 0, (1 + t) * sqrt(X)\n X = 2\n species Y\n when t >= 7: Y = 0.25",
    )
    runs = run(net, LANGEVIN, n=8)
    assert np.all(runs["X"][:, -1] < 0)
    assert np.all(runs["Y"][:, -1] == 0.25)


@pytest.mark.slow
def test_a_bimolecular_network_matches_exact_simulation():
    net = mk.Network.parse("0 -> A, 1000\n 2 A <-> B, 0.002, 1\n A + B -> 0, 0.001")
    paths = (np.asarray(run(net, m).values.array) for m in (LANGEVIN, mk.Exact()))
    assert_alike(*paths, bias=0.005)


@pytest.mark.slow
def test_large_bursts_near_zero_do_not_stall_the_step():
    # Steps sized for single molecules would number in the billions here.
    net = mk.Network.parse("0 -> 10000 X, 1\n X -> 0, 4")
    with pytest.raises(mk.SolveError, match="X fell below zero"):
        run(net, LANGEVIN, n=64)


@pytest.mark.slow
def test_a_large_network():
    counts = np.asarray(run(ring(200, 1e4), LANGEVIN, np.array([1.0]), n=64).values.array)
    np.testing.assert_allclose(counts.sum(axis=-1), 200 * 1e4, rtol=1e-13)
    assert_moments(counts[..., ::5].ravel(), 1e4, 1e4 * (1 - special.i0e(2.0)), bias=0.005)


@pytest.mark.slow
def test_it_lowers_for_cuda():
    def mean(net, key):
        return mk.simulate(net, TS, key=key, n=8, method=LANGEVIN).mean.array

    for net in (DRIVEN, HILL):
        module = jax.export.export(jax.jit(mean), platforms=["cuda"])(net, KEY)
        assert "callback" not in module.mlir_module()


def test_a_trigger_that_continuous_values_pass_by_is_refused():
    with pytest.raises(mk.ModelError, match="tests a species for equality"):
        mk.first_passage(TURNOVER, "X == 5", t_max=1.0, key=KEY, n=1, method=mk.Langevin())
