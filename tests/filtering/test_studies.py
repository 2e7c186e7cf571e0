"""Published problems, and the slow-scale likelihood."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import mesokin as mk

KEY = jax.random.key(0)
STAT5 = mk.Observation(
    {"pSTAT": "s1 * phosphorylated", "tSTAT": "s2 * cytoplasmic"},
    parameters={"s1": 1.33, "s2": 0.97},
)


@pytest.fixture(scope="module")
def swameye(data_dir):
    """Experiment 1. The first pSTAT value is zero by construction, so it is left out."""
    table = mk.read_data(data_dir / "jak-stat" / "experiment1.csv").to_dataframe()
    table.loc[0, "pSTAT"] = np.nan
    return mk.read_data(table)


def chi_square(result):
    return np.nansum(np.square(result.residuals))


def test_jak_stat_with_default_steps(swameye):
    result = mk.run_filter(mk.models.jak_stat(), STAT5, swameye, method=mk.EKF())
    assert chi_square(result) == pytest.approx(45.10, abs=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_jak_stat_with_particles(swameye):
    options = {"method": mk.RBPF(20), "key": KEY}
    net = mk.models.jak_stat()
    euler = mk.run_filter(net, STAT5, swameye, substeps=mk.Euler(0.1), **options)
    assert euler.sampled == ("x2",)
    assert chi_square(euler) == pytest.approx(45.91, abs=0.02)
    assert euler.log_likelihood == pytest.approx(44.316, abs=0.01)
    accurate = mk.run_filter(net, STAT5, swameye, **options)
    assert accurate.log_likelihood == pytest.approx(44.316 + (45.91 - 45.10) / 2, abs=0.03)


@pytest.mark.slow
def test_jak_stat_fits_need_export(swameye):
    net = mk.models.jak_stat()

    @jax.jit
    def residuals(theta):
        model = net.set(k1=theta[0], k3=theta[1], tau=theta[4])
        seen, steps = STAT5.set(s1=theta[2], s2=theta[3]), mk.Substeps(32, 10)
        result = mk.run_filter(model, seen, swameye, method=mk.EKF(), substeps=steps)
        return result.residuals.array.ravel()[1:]

    fit = optimize.least_squares(lambda x: residuals(np.exp(x)), np.log([1, 0.2, 1, 1, 6]))
    assert 2 * fit.cost <= 45.2
    assert np.all(np.abs(np.exp(fit.x[[0, 1, 4]]) - [1.9, 0.129, 4.6]) < [0.05, 0.005, 0.2])
    trapped = optimize.least_squares(lambda x: residuals(np.append(np.exp(x), 1e12)), fit.x[:4])
    assert 2 * trapped.cost > 250


def repressilator_data(seed):
    """Euler steps of 0.1 with unit process variance, measured every 0.5 with unit noise."""
    rng, states = np.random.default_rng(seed), []
    x, cubes = rng.random(6), np.array([50, 40, 60]) ** 3
    for _ in range(500):
        made = [150, 80, 100] * cubes / (cubes + np.maximum(x[[4, 5, 3]], 0) ** 3)
        x = x + 0.1 * (np.append(made, [1, 2, 3] * x[:3]) - x) + 0.1**0.5 * rng.normal(size=6)
        states.append(x)
    return np.array(states[4::5]), np.array(states[4::5]) + rng.normal(size=(100, 6))


@pytest.mark.slow
@pytest.mark.parametrize("method", [mk.EKF(), mk.UKF()], ids=["EKF", "UKF"])
def test_the_repressilator_is_recovered_from_the_study_s_priors(method):
    from numpyro.distributions import Uniform

    net = mk.models.repressilator()
    boxes = {"V1": (140, 160), "V2": (70, 90), "V3": (90, 110)}
    boxes |= {"K12": (40, 60), "K23": (20, 40), "K31": (30, 50)}
    start = dict.fromkeys(net.species, Uniform(0.0, 1.0))
    options = {"start": start, "process_noise": 1.0, "estimate": boxes, "substeps": mk.Euler(0.1)}
    errors, misses, covered = [], [], []
    for seed in range(10):
        states, ys = repressilator_data(seed)
        data = mk.Data(np.arange(1, 101) / 2, dict(zip(net.species, ys.T, strict=True)))
        result = mk.run_filter(
            net, mk.Observation(net.species, 1.0), data, method=method, **options
        )
        errors.append(max(abs(result.parameters[k] / net.parameters[k] - 1) for k in boxes))
        misses.append(np.sqrt(np.mean((result.mean.select(net.species).array - states) ** 2)))
        covered += [
            result.band(k)[0][-1] < net.parameters[k] < result.band(k)[1][-1] for k in boxes
        ]
    assert np.median(errors) < 0.03
    assert np.median(misses) < 0.7
    assert np.mean(covered) > 0.85


BURSTS = mk.Network.parse(
    "0 -> M, k; M -> 0, g; M -> M + P, b * g; P -> 0, 1", {"k": 20, "g": 100, "b": 5}, {"P": 100}
)


@pytest.mark.slow
def test_the_slow_scale_likelihood_matches_the_full_one():
    seen = mk.Observation("P", sd=5.0)
    data = seen.sample(mk.simulate(BURSTS, np.arange(1, 2001) / 2, key=KEY), key=jax.random.key(1))
    at_truth = []
    for method in (mk.EKF(), mk.EKF(fast="M")):
        first = mk.run_filter(BURSTS, seen, data, method=method)
        at_truth.append(first.log_likelihood)

        def loss(x, method=method, substeps=first.substeps):
            net = BURSTS.set(k=jax.numpy.exp(x[0]), b=jax.numpy.exp(x[1]))
            return -mk.run_filter(net, seen, data, method=method, substeps=substeps).log_likelihood

        best = optimize.minimize(jax.jit(loss), np.log([20, 5]), method="Nelder-Mead", tol=0.01)
        np.testing.assert_allclose(np.exp(best.x), [20, 5], rtol=0.15)
    assert abs(at_truth[0] - at_truth[1]) < 3


@pytest.mark.slow
def test_a_fast_species_adds_its_own_noise_and_poor_separation_is_reported():
    """From the steady state, P has the variance 100 (1 + b) (1 − e^−2t) and M is Poisson."""
    seen, data = mk.Observation(["M", "P"], sd=0.5), mk.Data([0.7], {"M": [3.0], "P": [120.0]})
    with pytest.warns(mk.MesokinWarning, match="poorly separated .ε1 = 0.1,"):
        result = mk.run_filter(BURSTS.set(g=10), seen, data, method=mk.EKF(fast="M"), substeps=1)
    variances = np.array([2, 600 * (1 - np.exp(-1.4))]) + 0.25
    exact = stats.norm.logpdf([3, 120], [2, 100], np.sqrt(variances)).sum()
    assert result.log_likelihood == pytest.approx(exact, abs=1e-8)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_stiff_enzyme_has_the_same_likelihood_and_gradient_in_the_slow_scale_form():
    net = mk.Network.parse(
        "0 -> S, kin; S + E <-> C, 100, 5000; C -> E, 5000",
        {"kin": 50.0},
        {"E": 0.02, "S": 100},
        volume=100,
    )
    seen, data = mk.Observation("S", sd=1.0), mk.Data([1, 2, 4, 8], {"S": [101, 98, 103, 99]})

    def full(kin):
        return mk.run_filter(net.set(kin=kin), seen, data, method=mk.EKF()).log_likelihood

    def slow(kin):
        method, substeps = mk.EKF(fast=["E", "C"]), mk.Substeps(8, 4)
        return mk.run_filter(net.set(kin=kin), seen, data, method=method, substeps=substeps)

    value, slope = jax.jit(jax.value_and_grad(lambda kin: slow(kin).log_likelihood))(50.5)
    assert value == pytest.approx(float(full(50.5)), abs=0.01)
    assert slope == pytest.approx(float(full(50.501) - full(50.499)) / 0.002, rel=0.01)
