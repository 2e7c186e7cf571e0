import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from filtering import cases
from scipy import integrate, linalg, stats

import mesokin as mk

KEY = jax.random.key(0)
TS, YS = np.array([0.0, 0.5, 1.0, 2.5, 3.0]), np.array([1.0, 2.0, 0.0, 4.0, 3.0])
DATA = mk.Data(TS, {"spots": YS})
SPOTS = mk.Observation({"spots": "M * volume"}, noise="binomial", probability=0.6)


def reference(k, decay, detection, rate=lambda t: 1.0):
    def births(a, b):
        return k * integrate.quad(lambda t: rate(t) * np.exp(-decay * (b - t)), a, b)[0]

    emissions = lambda counts: stats.binom.pmf(YS[:, None], counts, detection)  # noqa: E731
    return cases.birth_death_likelihood(births, decay, stats.poisson(2).pmf, TS, emissions)


@pytest.mark.slow
def test_the_likelihood_and_states_are_exact_under_rates_that_change_with_time():
    net = mk.Network.parse("0 => M, u * t; M -> 0, 1", {"u": mk.Input([0, 2], [1, 3])})
    exact, means = reference(1.0, 1.0, 0.6, lambda t: t * min(1 + t, 3))
    many = mk.Data(TS, {"spots": np.tile(YS, (40, 1))})
    start = {"M": dist.Poisson(2.0)}
    result = mk.run_filter(net, SPOTS, many, method=mk.JumpFilter(500), key=KEY, start=start)
    cases.assert_unbiased(result.log_likelihoods, exact)
    assert np.all(np.abs(result["M"].mean(axis=0) - means) < 4 * stats.sem(result["M"]))


@pytest.mark.slow
def test_the_gradient_is_the_exact_score():
    net = mk.Network.parse("0 -> M, k; M -> 0, g", {"k": 3.0, "g": 1.0})

    def likelihood(theta, key):
        model, seen = net.set(k=theta[0], g=theta[1]), SPOTS.set(spots_probability=theta[2])
        options = {"method": mk.JumpFilter(500, alpha=1.0), "start": {"M": dist.Poisson(2.0)}}
        return mk.run_filter(model, seen, DATA, key=key, **options).log_likelihood

    theta = np.array([3.0, 1.0, 0.6])
    gradients = jax.lax.map(
        lambda key: jax.grad(likelihood)(theta, key), jax.random.split(KEY, 100)
    )
    exact = cases.differences(lambda theta: reference(*theta)[0], theta)
    assert np.all(np.abs(gradients.mean(axis=0) - exact) < 4 * stats.sem(gradients))


@pytest.mark.slow
def test_a_count_that_no_particle_can_explain():
    net = mk.Network.parse("M -> 0, 1", initial={"M": 0.2}, volume=10.0)
    with pytest.warns(mk.MesokinWarning, match="collapsed at t = 2.5"):
        result = mk.run_filter(net, SPOTS, DATA, method=mk.JumpFilter(500), key=KEY)
    assert result.log_likelihood == -np.inf


@pytest.mark.slow
def test_each_particle_keeps_its_own_parameters_and_triggers():
    """Against the forward algorithm on (count, switched). Reaching 3 switches production off."""
    net = mk.Network.parse("0 -> M, k; M -> 0, 1; k = 3; when M >= 3: k = 0")
    states = [(0, 3), (1, 3), (2, 3), (0, 0), (1, 0), (2, 0), (3, 0)]
    generator, (counts, rates) = np.zeros((7, 7)), np.array(states, float).T
    for i, (count, k) in enumerate(states):
        for target, rate in (((count + 1, k * (count < 2)), k), ((count - 1, k), count)):
            if rate:
                generator[[states.index(target), i], i] += [rate, -rate]
    ys, belief, total, means = np.array([2.2, 1.0, 2.0, 0.6]), np.eye(7)[0], 0.0, []
    for y in ys:
        belief = linalg.expm(generator / 2) @ belief * stats.norm.pdf(y, counts + rates / 6, 0.7)
        total, belief = total + np.log(belief.sum()), belief / belief.sum()
        means.append(belief @ rates)

    data = mk.Data(np.arange(1, 5) / 2, {"y": np.tile(ys, (40, 1))})
    seen = mk.Observation({"y": "M + k / 6"}, sd=0.7)
    result = mk.run_filter(net, seen, data, method=mk.JumpFilter(500), key=KEY)
    cases.assert_unbiased(result.log_likelihoods, total)
    assert np.all(np.abs(result["k"].mean(axis=0) - np.array(means)) < 4 * stats.sem(result["k"]))
