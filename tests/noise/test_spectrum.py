import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CASES, KEY, assert_within, reference

import mesokin as mk

PEAK, FAST = reference("gene_peak"), CASES["gene_peak"]["fast"]
TWO_STAGE = reference("two_stage")


def closed_form_peak(noise):
    j, d = noise.jacobian, noise.diffusion
    alpha = j[1, 1] ** 2 + j[0, 1] ** 2 * d[1, 1] / d[0, 0]
    return jnp.sqrt(jnp.sqrt((jnp.linalg.det(j) + alpha) ** 2 - alpha * jnp.trace(j) ** 2) - alpha)


@pytest.mark.slow
def test_the_peak_that_the_heuristic_reduction_misses():
    exact = mk.sslna(PEAK, fast=FAST)
    assert exact.spectrum(0.0)["M"] == pytest.approx(158296.5502, rel=1e-8)
    assert exact.peak("M").frequency == pytest.approx(4.296060564e-4, rel=1e-8)
    assert exact.peak("M").gain == pytest.approx(93.36360716, rel=1e-8)
    full, missed = mk.lna(PEAK).peak("M"), mk.hlna(PEAK, fast=FAST).peak("M")
    assert (full.frequency, full.gain) == pytest.approx((4.295498e-4, 93.99), rel=1e-4)
    assert (missed.frequency, missed.gain) == (0, 1)


@pytest.mark.slow
def test_the_peak_frequency_has_the_closed_forms_gradient():
    found, expected = (
        mk.sensitivity(lambda net, f=f: f(mk.sslna(net, fast=FAST)), PEAK).parameters
        for f in (lambda noise: noise.peak("M").frequency, closed_form_peak)
    )
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_the_spectrum_integrates_to_the_variance():
    noise, logs = mk.lna(TWO_STAGE), np.linspace(-25, 25, 2001)
    weighted = np.asarray(noise.spectrum(np.exp(logs))) * np.exp(logs)[:, None]
    np.testing.assert_allclose(2 * np.trapezoid(weighted, logs, axis=0), noise.variance, rtol=1e-8)


def test_autocorrelation_of_two_stage_expression():
    lags = np.array([0.0, 1.0, -50.0, 1e9])
    slow, fast = np.exp(-0.01 * abs(lags)), np.exp(-abs(lags))
    noise = mk.lna(TWO_STAGE)
    np.testing.assert_allclose(noise.autocorrelation(lags)["M"], fast, atol=1e-12)
    expected = noise.variance["P"] * slow + 10 * noise.cov("M", "P") * (slow - fast) / 0.99
    np.testing.assert_allclose(noise.autocovariance(lags)["P"], expected, 1e-10, 1e-9)


def test_spectra_of_a_batch_that_came_out_of_vmap():
    batch = jax.vmap(lambda k: mk.lna(TWO_STAGE.set(k0=k)))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(batch.spectrum([0.0, 1.0])["M"], np.outer([1, 2], [1, 0.5]) / np.pi)
    np.testing.assert_allclose(batch.fano["M"], 1)
    assert "batch of shape (2,), 0 failed" in repr(batch)


@pytest.mark.slow
def test_langevin_paths_at_a_volume_that_no_simulation_could_reach():
    noise = mk.sslna(PEAK.set(volume=1e15), fast=FAST)
    ts = np.array([0.0, 10.0, 3000.0, 1e7])
    paths = noise.sample(ts, key=KEY, n=20_000)
    assert_within(paths.variance["M"], paths.stderr.variance["M"], noise.variance["M"])
    products = (paths["M"] - noise.mean["M"]) * (paths["M"][:, :1] - noise.mean["M"])
    assert_within(
        products.mean(axis=0), products.std(axis=0) / np.sqrt(20_000), noise.autocovariance(ts)["M"]
    )
    np.testing.assert_allclose(noise.sample(ts, key=KEY, n=3)["M"], paths["M"][:3], rtol=1e-14)
