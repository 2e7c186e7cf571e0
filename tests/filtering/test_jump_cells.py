"""The jump filter on cells with delays, division and values of their own."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from scipy import stats

import mesokin as mk

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
SD, REPLICATES = 0.15, 16


def replicated(net, data, read):
    def run(net, key):
        method = mk.JumpFilter(particles=4000, alpha=1.0, queue=63)
        seen = mk.Observation(["N", "M"], sd=SD)
        return read(mk.run_filter(net, seen, data, method=method, key=key))

    found = np.asarray(jax.jit(jax.vmap(run, (None, 0)))(net, jax.random.split(KEY, REPLICATES)))
    return found.mean(axis=0), found.std(axis=0, ddof=1) / REPLICATES**0.5


def test_a_particle_keeps_its_steps_under_way_and_its_own_rate():
    """The counts tell that three molecules began in the first unit of time and one in the next."""
    net = parse("0 -> N, k, then N -> M after 1; k ~ gamma(2, 0.5)")
    data = mk.Data([1.0, 2.0], {"N": [3.0, 1.0], "M": [0.0, 3.0]})
    found = replicated(net, data, lambda x: jax.numpy.stack([x.log_likelihood, x.mean["k"][-1]]))
    chance = stats.nbinom.pmf(4, 4, 0.5) * stats.binom.pmf(3, 4, 0.5)
    assert_within(*found, [np.log(chance) + 4 * stats.norm.logpdf(0, 0, SD), 8 / 4], sigmas=5)


def test_a_particle_keeps_its_size_and_its_cycle():
    net = parse("L' = 1; L = 1; 0 -> A, L; divide after gamma(2, 0.5)")
    seen, data = mk.Observation("A", sd=1e3), mk.Data([0.5, 1.0, 1.5, 3.0], {"A": [0.0] * 4})
    cloud = mk.run_filter(net, seen, data, method=mk.JumpFilter(particles=20_000), key=KEY)
    runs = mk.simulate(net, data.ts, key=jax.random.key(1), n=20_000)
    assert cloud.mean.names[:3] == ("L", "A", "age")
    assert not any("#" in name for name in cloud.mean.names)
    for name in ("L", "A", "age"):
        assert_within(cloud.mean[name], 1.5 * runs.stderr.mean[name], runs.mean[name])


def test_a_plain_call_makes_room_and_the_likelihood_has_the_gradient_of_a_delay():
    net = parse("0 -> N, 3, then N -> 0 after gamma(tau, 1); tau = 2")
    seen, data = mk.Observation("N", sd=SD), mk.Data([1.0, 2.0], {"N": [np.nan, 2.0]})

    def exact(tau):
        return stats.poisson.logpmf(2, 3 * tau * (1 - np.exp(-2 / tau))) + stats.norm.logpdf(
            0, 0, SD
        )

    def found(tau, key, queue):
        method = mk.JumpFilter(particles=4000, alpha=1.0, queue=queue)
        return mk.run_filter(net.set(tau=tau), seen, data, method=method, key=key).log_likelihood

    assert_within(found(2.0, KEY, 3), 0.05, exact(2.0), precision=0.1)
    slope = jax.jit(jax.vmap(jax.grad(lambda tau, key: found(tau, key, 63)), (None, 0)))
    slopes = slope(2.0, jax.random.split(KEY, 64))
    assert_within(slopes.mean(), slopes.std() / 8, (exact(2.001) - exact(1.999)) / 0.002)
