"""The stationary LNA with delayed steps, against closed forms, stages and a plain quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse
from scipy import integrate, stats

import mesokin as mk
from mesokin.process.status import Status

REPRESSION = parse("0 => 0, 400 / (1 + (X / 200)^4), then 0 -> X after tau; X -> 0, 1; tau = 0.6")
TWO_STATES = "off <-> on, kon, koff; on -> on + N, 20, then N -> 0 after tau; off = 1; tau = 2"


def repressed_fano(tau):
    """Of x' = -x - 2 x(t - tau) + noise (Küchler and Mensch 1992)."""
    w = 3**0.5
    return (1 + 2 * np.sin(w * tau) / w) / (1 + 2 * np.cos(w * tau))


def two_state_fano(kon, koff, tau):
    x = (kon + koff) * tau
    return 1 + 40 * koff / (kon + koff) ** 2 * (1 + np.expm1(-x) / x)


@pytest.mark.slow
def test_bursts_that_are_removed_after_a_fixed_time():
    noise = mk.lna(parse("0 -> geometric(3.46) N, 0.0282, then N -> 0 after 130"))
    lags, omega = np.array([0, 50, 129.9, 130, 400]), np.array([0, 0.01, 7.0])
    box = np.sinc(130 * omega / (2 * np.pi)) ** 2 * 130 / (2 * np.pi)

    np.testing.assert_allclose([noise.mean["N"], noise.fano["N"]], [12.68436, 7.92], 1e-8)
    np.testing.assert_allclose(
        noise.autocorrelation(lags)["N"], np.maximum(1 - lags / 130, 0), atol=1e-7
    )
    np.testing.assert_allclose(noise.spectrum(omega)["N"], 12.68436 * 7.92 * box, 1e-7)
    assert "N" in repr(noise)
    for refused in (noise.corrected, noise.as_start, lambda: noise.jacobian):
        with pytest.raises(mk.ModelError, match=r"delay|steps under way"):
            refused()


@pytest.mark.slow
def test_delayed_repression_up_to_the_onset_of_oscillations():
    for tau, fano in ((0.0, 0.333333), (0.3, 0.575055), (0.6, 0.990863), (1.209, None)):
        found = mk.lna(REPRESSION.set(tau=tau)).fano["X"]

        np.testing.assert_allclose(found, repressed_fano(tau), 1e-7)
        assert fano is None or found == pytest.approx(fano, abs=1e-6)
    for tau in (1.2093, 2.0, 50.0):
        with pytest.raises(mk.SolveError, match="oscillates"):
            mk.lna(REPRESSION.set(tau=tau))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_spectrum_of_delayed_repression_and_its_peak():
    noise, omega = mk.lna(REPRESSION.set(tau=1.0)), np.linspace(0, 5, 5001)
    expected = 400 / np.abs(1j * omega + 1 + 2 * np.exp(-1j * omega)) ** 2 / (2 * np.pi)

    np.testing.assert_allclose(noise.spectrum(omega)["X"], expected, 1e-8)
    assert noise.peak("X").frequency == pytest.approx(omega[expected.argmax()], abs=1e-3)
    assert noise.stable_states == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_derivative_by_the_delay_in_a_batch():
    taus = jnp.array([0.0, 0.3, 1.1, 1.3])
    fano = jax.value_and_grad(lambda tau: mk.lna(REPRESSION.set(tau=tau)).fano["X"])
    found, slopes = jax.jit(jax.vmap(fano))(taus)
    expected = (repressed_fano(taus + 1e-6) - repressed_fano(taus - 1e-6)) / 2e-6

    np.testing.assert_allclose(found[:3], repressed_fano(taus[:3]), 1e-7)
    np.testing.assert_allclose(slopes[:3], expected[:3], 1e-6)
    assert np.isnan([found[3], slopes[3]]).all()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_two_state_gene_however_fast_it_switches():
    net = parse(f"{TWO_STATES}; kon = 0.6; koff = 1.4")
    noise = mk.lna(net)

    np.testing.assert_allclose([noise.mean["N"], noise.fano["N"]], [12, 11.564105], 1e-7)
    for speed in (1e-5, 1e5):
        found = mk.lna(net.set(kon=0.6 * speed, koff=1.4 * speed)).fano["N"]

        np.testing.assert_allclose(found, two_state_fano(0.6 * speed, 1.4 * speed, 2), 1e-7)


BUSY = """
    G => geometric(3) N, 2 * G / (1 + P / 40), then N -> M + poisson(2) Q after {0}
    0 -> 2 N, 1, then N -> 0 after {1}
    0 -> N, 0.5;  N + Q -> P, 0.02;  2 N -> 0, 0.01
    0 -> G, 4;  G -> 0, 0.1;  M -> 0, 1;  P -> 0, 0.3;  Q -> 0, 0.5
    E + M -> C + M, 0.05, then C -> E + P after {1};  E = 10
    total := N + M;  volume = 3;  tau = 1.5;  c = 0.5
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gamma_delays_agree_with_their_stages_in_a_busy_network():
    net = parse(BUSY.format("gamma(tau, c)", "gamma(0.7, 1)"))
    staged, spectral, lags = mk.lna(net), jax.jit(mk.lna)(net), np.array([0.3, 2.0])

    assert staged.stages == (4, 1, 1)
    assert spectral.stages == ()
    np.testing.assert_allclose(spectral.mean.array, staged.mean.array, 1e-9)
    np.testing.assert_allclose(spectral.covariance, staged.covariance, 1e-7, 1e-8)
    for curve in (mk.Noise.spectrum, mk.Noise.autocovariance):
        found, expected = (curve(noise, lags).array for noise in (spectral, staged))
        np.testing.assert_allclose(found, expected, 1e-7, 1e-8)


DISTRIBUTIONS = {
    "gamma(m, c)": lambda m, c: stats.gamma(c**-2, scale=m * c**2),
    "lognormal(m, c)": lambda m, c: stats.lognorm(np.log1p(c**2) ** 0.5, scale=m / np.hypot(1, c)),
    "uniform(m - c, m + c)": lambda m, c: stats.uniform(m - c, 2 * c),
    "normal(m, c / 4)": lambda m, c: stats.norm(m, c / 4),
}


def queue_variance(delay, m, c):
    """Bursts of mean 4 at rate 2, whose molecules each stay for a delay or decay at 0.3."""
    source = DISTRIBUTIONS[delay](m, c)

    def rate(u):
        stays = source.sf(u) * np.exp(-0.3 * u)
        return 2 * (4 * stays + 32 * stays**2)

    points = np.append(source.ppf([1e-15, 1e-3, 0.5, 0.999]), 0.0).clip(0, 100)
    end = min(source.isf(1e-15), 100)
    return integrate.quad(rate, 0, end, points=points, epsabs=1e-12, epsrel=1e-12, limit=200)[0]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("delay", DISTRIBUTIONS)
def test_a_drawn_delay_and_the_derivative_by_its_spread(delay):
    net = parse(f"0 -> geometric(4) N, 2, then N -> 0 after {delay}; N -> 0, 0.3; m = 1.5; c = 1")
    variance = jax.jit(jax.value_and_grad(lambda c: mk.lna(net.set(c=c)).variance["N"]))
    for c in (0.5, 1.2, 0.01):
        up, down = (queue_variance(delay, 1.5, c + h) for h in (1e-4, -1e-4))
        value, slope = variance(c)

        np.testing.assert_allclose(value, queue_variance(delay, 1.5, c), 1e-7)
        np.testing.assert_allclose(slope, (up - down) / 2e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_fixed_delays_from_one_source_and_a_total_that_counts_steps():
    net = parse("""
        0 -> geometric(2) A + Z, 3, then A -> 0 after ta;  Z -> B, 1e4, then B -> 0 after tb
        G -> 0, 2, then 0 -> G after 1.5;  G = 40;  ta = 1;  tb = 1
    """)
    for tb in (1.0, 0.02, 40.0):
        noise = mk.lna(net.set(tb=tb))
        overlap = min(1, tb) - 1e-4 * (tb >= 1)

        np.testing.assert_allclose(noise.cov("A", "B"), 6 * overlap, 1e-6)
        np.testing.assert_allclose([noise.mean["G"], noise.variance["G"]], [10, 7.5], 1e-7)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_delay_that_differs_between_cells():
    noise = mk.lna(parse("0 -> N, 5, then N -> 0 after tau; tau ~ lognormal(2, 0.3)"))

    assert noise.status == Status.OK
    np.testing.assert_allclose([noise.mean["N"], noise.variance["N"]], [10, 10 + 9], 1e-6)


def test_what_needs_stages_refuses_other_delays():
    with pytest.raises(mk.ModelError, match="needs a gamma delay"):
        mk.sslna(parse(f"{TWO_STATES}; kon = 60; koff = 140"), fast=["on", "off"])
    with pytest.raises(mk.ModelError, match="needs a gamma delay"):
        mk.lna(parse("0 -> N, 1, then N -> 0 after 1; divide after 2"), sampling="lineage")
