"""The priors of parameters that a filter estimates."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY
from numpyro.distributions import transforms
from scipy import stats

import mesokin as mk
from mesokin.process.priors import support

Transformed = dist.TransformedDistribution
ONE_TO_TWO = Transformed(dist.Uniform(0.0, np.log(2)), transforms.ExpTransform())
HALVES = dist.Categorical(np.array([0.5, 0.5]))


@pytest.mark.parametrize(
    ("prior", "ends"),
    [
        (ONE_TO_TWO, (1, 2)),
        (Transformed(dist.Beta(2.0, 2.0), transforms.AffineTransform(5.0, -3.0)), (2, 5)),
        (Transformed(dist.HalfNormal(1.0), transforms.ExpTransform()), (1, np.inf)),
        (Transformed(dist.Normal(0.0, 1.0), transforms.SigmoidTransform()), (0, 1)),
        (Transformed(ONE_TO_TWO, transforms.PowerTransform(-1.0)), (0.5, 1)),
        (dist.FoldedDistribution(dist.Uniform(-3.0, 2.0)), (0, 3)),
        (dist.TruncatedNormal(0.0, 1.0, low=1.0, high=4.0), (1, 4)),
        (dist.MixtureSameFamily(HALVES, dist.Normal(np.zeros(2), 1.0)), (-np.inf, np.inf)),
        (dist.InverseGamma(2.0, 1.0), (0, np.inf)),
        (dist.Pareto(3.0, 2.0), (3, np.inf)),
    ],
)
def test_the_support_of_a_distribution(prior, ends):
    assert tuple(map(float, support(prior))) == pytest.approx(ends, rel=1e-12, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mk.EKF(), pytest.param(mk.RBPF(500), marks=pytest.mark.slow)])
def test_an_estimate_keeps_within_its_prior(method):
    still = mk.StateSpace("x", transition=lambda x, t, p: x, noise=0.0)
    seen = mk.Observation({"y": "k"}, sd=4.0, parameters={"k": 1.5})
    data = mk.Data(np.arange(1, 21), {"y": np.full(20, 10.0)})
    result = mk.run_filter(still, seen, data, method=method, key=KEY, estimate={"k": ONE_TO_TWO})
    low, high = result.band("k")
    assert np.all((low > 1) & (low < result["k"]) & (result["k"] < high) & (high <= 2))
    grid = np.linspace(1, 2, 1001)
    exact = np.average(grid, weights=np.exp(-20 * (grid - 10) ** 2 / 32) / grid)
    assert low[-1] < exact < high[-1]


@pytest.mark.slow
def test_particles_learn_a_parameter_that_only_sets_the_noise():
    still = mk.StateSpace("x", transition=lambda x, t, p: x, noise=0.0)
    y, grid = 2 * np.random.default_rng(0).normal(size=50), np.linspace(0.5, 6, 2000)
    problem = still, mk.Observation("x", sd=1.0), mk.Data(np.arange(1, 51), {"x": y})
    estimate = {"x_sd": dist.LogNormal(0.0, 0.5)}
    result = mk.run_filter(*problem, method=mk.RBPF(2000), key=KEY, estimate=estimate)
    weights = stats.lognorm.pdf(grid, 0.5) * stats.norm.pdf(y[:, None], 0, grid).prod(axis=0)
    low, high = np.interp([0.025, 0.975], weights.cumsum() / weights.sum(), grid)
    np.testing.assert_allclose(np.array(result.band("x_sd"))[:, -1], [low, high], rtol=0.1)


@pytest.mark.slow
def test_the_bands_of_liu_west_moves_hold_a_posterior_that_the_state_is_tied_to():
    """A walk with the drift log k is linear in it, so the posterior is a regression's."""
    walk = mk.StateSpace(
        "x", transition=lambda x, t, p: x + jnp.log(p["k"]), noise=0.01, parameters={"k": 1.0}
    )
    ts, rng = np.arange(1.0, 61), np.random.default_rng(0)
    y = np.cumsum(0.7 + 0.1 * rng.normal(size=60)) + rng.normal(size=60)
    pull = np.linalg.solve(0.01 * np.minimum.outer(ts, ts) + np.eye(60), ts)
    variance = 1 / (1 + pull @ ts)
    exact = stats.lognorm(variance**0.5, scale=np.exp(variance * pull @ y))

    problem = walk, mk.Observation("x", sd=1.0), mk.Data(ts, {"x": y})

    def final(key):
        estimate = {"k": dist.LogNormal(0.0, 1.0)}
        result = mk.run_filter(*problem, method=mk.RBPF(), key=key, estimate=estimate)
        return result["k"][-1], result.sd["k"][-1]

    means, sds = jax.jit(jax.vmap(final))(jax.random.split(KEY, 40))
    assert abs(means.mean() - exact.mean()) < 4 * stats.sem(means)
    # The truth lies about the estimate by the posterior's sd and by the filter's own error.
    assert np.mean(sds) == pytest.approx(np.hypot(exact.std(), means.std()), rel=0.15)
    assert means.std() < exact.std()
