"""Whole analyses, with answers from closed forms or from the literature."""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, assert_moments, assert_within, parse
from numpyro.distributions import (
    Gamma,
    LogNormal,
    Normal,
    TransformedDistribution,
    Uniform,
    transforms,
)
from scipy import stats

import mesokin as mk
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.objective import Objective, keys_from, set_up
from mesokin.inference.samplers.metropolis import _dispersed
from mesokin.inference.transform import Unconstrained

pytestmark = pytest.mark.slow

BIRTH_DEATH = parse("0 -> P, k; P -> 0, g; k = 1; g = 1")
WALK = mk.StateSpace(["x"], transition=lambda x, t, p: p["a"] * x, noise=1.0, parameters={"a": 0.5})
WALK_SEEN = mk.Observation("x", sd=0.5)
PARTICLES = mk.RBPF(200, sampled="all")


@pytest.fixture(scope="module")
def walk():
    rng, x = np.random.default_rng(0), [0.0]
    for _ in range(60):
        x.append(0.8 * x[-1] + rng.normal())
    return mk.Data(np.arange(1, 61), {"x": x[1:] + rng.normal(size=60)})


def test_jak_stat(data_dir):
    data = mk.read_data(data_dir / "jak-stat" / "experiment1.csv")
    laws = {"pSTAT": "s1 * phosphorylated", "tSTAT": "s2 * cytoplasmic"}
    seen = mk.Observation(laws, parameters={"s1": 1.0, "s2": 1.0})
    net, free = mk.models.jak_stat(k1=1, k3=0.3, tau=8), ["k1", "k2", "k3", "tau", "s1", "s2"]
    found = mk.fit(net, seen, data, free=free, method=mk.RateEquations(), bounds={"k2": (0, 500)})
    assert found.chi_square == pytest.approx(43.3, abs=0.05)
    assert found.interval["k2"] == pytest.approx((1.4, 500), rel=0.04)
    # The upper end lies on another branch of the profile, where k2 is small.
    assert found.interval["k3"] == pytest.approx((0.091, 0.187), rel=0.02)
    assert "pEpoR" in found.network.inputs


def test_a_solution_that_blows_up_does_not_end_the_fit():
    """X = 1 / (1 - k t) is infinite within the data for k > 1.1, where the first step leads."""
    ts, net = np.linspace(0.1, 0.9, 9), parse("2 X -> 3 X, k; k = 0.5; X = 1")
    data, seen = mk.Data(ts, {"X": 1 / (1 - ts)}), mk.Observation("X", sd=0.1)
    found = mk.fit(net, seen, data, free="k", method=mk.RateEquations())
    assert found.parameters["k"] == pytest.approx(1.0, rel=1e-5)
    assert found.stderr["k"] == pytest.approx(0.1 / np.linalg.norm(ts / (1 - ts) ** 2), rel=0.01)
    assert (jax.vmap(found.likelihood)({"k": np.array([1.3, 1e300, np.nan])}) == -np.inf).all()
    assert [len(f().axes) for f in (found.plot, found.plot_residuals)] == [1, 2]
    plt.close("all")


def test_counts_far_from_the_start_get_new_states():
    counts = np.random.default_rng(0).poisson(40, 300)
    data, seen = mk.Data(np.zeros(300), {"P": counts}), mk.Observation("P")
    options = {"method": mk.MasterEquation(), "start": "stationary"}
    found = mk.fit(BIRTH_DEATH, seen, data, free="k", **options)
    assert found.parameters["k"] == pytest.approx(counts.mean(), rel=1e-4)
    assert found.stderr["k"] == pytest.approx((counts.mean() / 300) ** 0.5, rel=1e-3)
    assert len(found.plot().axes) == 1
    plt.close("all")
    runs = mk.simulate(found.network, [0.0], key=KEY, n=4000, start=found.start)
    assert_moments(runs, "P", found["k"], found["k"])
    with pytest.raises(mk.ModelError, match=r"only a fit takes .* fit\.start"):
        mk.simulate(found.network, [0.0], key=KEY, start="stationary")


def test_the_noise_tells_burst_size_from_frequency():
    net, free = mk.models.two_stage(k0=1.0, ks=3.0), ["k0", "ks"]
    mean, fano = {"P": (2000.0, 10.0)}, {"P": (1 + 10 / 1.01, 0.2)}
    blind = mk.fit(net, None, mk.Statistics(mean=mean), free=free, method=mk.LNA())
    assert (blind.undetermined, blind.combinations) == (("k0", "ks"), ("k0 * ks",))
    found = mk.fit(net, None, mk.Statistics(mean=mean, fano=fano), free=free, method=mk.LNA())
    np.testing.assert_allclose(found.parameters, [2.0, 10.0], rtol=1e-4)
    assert found.stderr["ks"] == pytest.approx(0.2 * 1.01, rel=1e-2)


def test_weights_of_a_rate_function_are_fitted():
    class Line(eqx.Module):
        weights: jax.Array

        def __call__(self, values):
            return self.weights[0] + self.weights[1] * values["u"]

    reactions = [mk.Reaction("0", "P", law=Line(jnp.ones(2))), mk.Reaction("P", "0", "g")]
    net = mk.Network(reactions, {"g": 0.5, "u": 0.0})
    doses = [
        mk.Experiment(mk.Statistics(mean={"P": ((3 + 0.2 * u) / 0.5, 0.1)}), {"u": u})
        for u in (0.0, 1.0, 5.0)
    ]
    found = mk.fit(net, None, doses, free="weights", method=mk.RateEquations())
    np.testing.assert_allclose(found.network.modules[0].weights, [3.0, 0.2], atol=1e-3)


def test_a_particle_fit_agrees_with_the_kalman_filter_s(walk):
    free = ["a", "x_sd"]
    exact = mk.fit(WALK, WALK_SEEN, walk, free=free, method=mk.EKF())
    found = mk.fit(WALK, WALK_SEEN, walk, free=free, method=PARTICLES, key=KEY)
    for name in free:
        assert abs(found.parameters[name] - exact.parameters[name]) < 0.25 * exact.stderr[name]
        assert found.stderr[name] == pytest.approx(exact.stderr[name], rel=0.2)


@pytest.mark.exhaustive
def test_nuts_and_particle_mcmc_agree_with_quadrature(walk):
    priors = {"a": (0.0, 1.0), "x_sd": LogNormal(0.0, 0.5)}
    grid = np.meshgrid(np.linspace(0.005, 0.995, 100), np.linspace(0.1, 2.5, 100))
    exact = mk.likelihood(WALK, WALK_SEEN, walk, method=mk.EKF())
    logs = jax.vmap(exact)({name: x.ravel() for name, x in zip(priors, grid, strict=True)})
    weights = jax.nn.softmax(logs + priors["x_sd"].log_prob(grid[1].ravel()))
    for method, sampler, draws in ((mk.EKF(), "NUTS", 500), (PARTICLES, "PMMH", 1500)):
        options = {"method": method, "key": KEY, "chains": 2, "draws": draws, "warmup": 300}
        found = mk.posterior(WALK, WALK_SEEN, walk, priors=priors, **options)
        assert found.sampler == sampler
        for name, x in zip(priors, grid, strict=True):
            mean = weights @ x.ravel()
            sd = (weights @ (x.ravel() - mean) ** 2) ** 0.5
            assert_within(found.mean[name], sd / found.ess[name] ** 0.5, mean)
            assert_within(found.sd[name], sd / found.ess[name] ** 0.5, sd, precision=0.12)


def test_particle_chains_start_apart_although_the_prior_is_far_off(walk):
    options, priors = LikelihoodOptions(mk.EKF()), {"x_sd": LogNormal(9.0, 0.1)}
    posed = set_up(
        WALK, WALK_SEEN.set(x_sd=0.01), walk, options, "x_sd", None, priors, Unconstrained
    )
    starts = _dispersed(Objective(*posed), 4, keys_from(KEY)).x
    assert len(np.unique(starts)) == 4


def test_a_posterior_weighs_both_of_its_modes(walk):
    """Without its sign a gain fits as well, so the prior alone weighs the two."""
    seen = mk.Observation({"x": "gain * x"}, sd=1.0, parameters={"gain": 1.0})
    prior, grid = Normal(0.5, 1.0), np.linspace(-4, 4, 800)
    logs = jax.vmap(mk.likelihood(WALK, seen, walk, method=mk.EKF()))({"gain": grid})
    exact = jax.nn.softmax(logs + prior.log_prob(grid)) @ (grid < 0)
    options = {"method": mk.EKF(), "key": KEY, "chains": 2, "warmup": 100}
    found = mk.posterior(WALK, seen, walk, priors={"gain": prior}, **options)
    error = (exact * (1 - exact) / found.ess["gain"]) ** 0.5
    assert 4 * error < exact
    assert_within(np.mean(found["gain"] < 0), error, exact, precision=0.15)

    one_to_two = TransformedDistribution(Uniform(0.0, np.log(2)), transforms.ExpTransform())
    loud = mk.Data(walk.ts, {"x": 10 * walk["x"]})
    bounded = mk.posterior(WALK, seen, loud, priors={"gain": one_to_two}, **options)
    assert 1.9 < bounded["gain"].min() < bounded["gain"].max() <= 2


def test_the_posterior_of_a_poisson_rate_is_gamma():
    import arviz

    counts = np.array([3.0, 0.0, 2.0, 5.0])
    options = {"method": mk.MasterEquation(), "start": "stationary", "key": KEY, "chains": 2}
    data, seen = mk.Data(np.zeros(4), {"P": counts}), mk.Observation("P")
    found = mk.posterior(BIRTH_DEATH, seen, data, priors={"k": Gamma(2.0, 1.0)}, **options)
    exact = stats.gamma(12, scale=1 / 5)
    error = exact.std() / found.ess["k"] ** 0.5
    assert_within(found.mean["k"], error, exact.mean())
    assert_within(found.sd["k"], error, exact.std())
    assert float(arviz.rhat(found.to_arviz())["k"]) < 1.05
    replicates = found.predictive(key=KEY, n=2000)["P"]
    assert replicates.shape == (2000, 4)
    assert_within(replicates[:, 0].mean(), np.hypot(error, (2.88 / 2000) ** 0.5), exact.mean())
    assert len(found.plot().axes) == 1
    plt.close("all")
