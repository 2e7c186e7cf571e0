import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_within, master_equation, parse, sampled_in_ci

import mesokin as mk


def slopes(f, net):
    """Derivatives and their standard errors, from the sensitivities."""
    found = mk.sensitivity(jax.jit(f), net, key=KEY)
    scale = found.value[..., None] / net.parameters.array
    return net.parameters.like(found.parameters.array * scale), net.parameters.like(
        found.stderr.array * jnp.abs(scale)
    )


@pytest.mark.slow
def test_mean_and_fano_factor_of_a_linear_network():
    net = parse("0 -> M, 2; M -> 0, 1; M -> M + P, k; P -> 0, 0.5; k = 3")

    def statistics(result):
        return jnp.array([result.mean["P"][-1], result.fano["P"][-1]])

    found, stderr = slopes(
        lambda net, key: statistics(mk.simulate(net, [8.0], key=key, n=1000)), net
    )
    assert_within(found["k"], stderr["k"], [3.855, 0.687])
    assert (stderr["k"] < 0.05).all()
    exact = jax.jacfwd(lambda net: statistics(mk.lna(net, [8.0])))(net).parameters
    assert_within(found.array, stderr.array, exact.array)


@pytest.mark.slow
@pytest.mark.parametrize("method", [mk.Exact(), mk.Exact(sparse=True)])
def test_a_bimolecular_network_with_a_whole_law_against_the_master_equation(method):
    net = parse("0 => A, v / (1 + (A / K)^2); 2 A -> 0, c; v = 8; K = 5; c = 0.1; volume = 2")

    def exact(v, big_k, c):
        def propensities(a):
            return [2 * v / (1 + (a / 2 / big_k) ** 2), c / 2 * a * (a - 1)]

        p, a = master_equation([(1,), (-2,)], propensities, (0,), (50,), 2.0), np.arange(51)
        return np.array([p @ a / 2, p @ a**2 / (p @ a) - p @ a, p[10:].sum()])

    def estimate(net, key):
        runs = mk.simulate(net, [2.0], key=key, n=5000, method=method)
        return jnp.concatenate(
            [runs.mean["A"], runs.fano["A"], runs.expect(lambda run: run["A"] >= 5)]
        )

    found, stderr = slopes(estimate, net)
    point = np.asarray(net.parameters)
    differences = [(exact(*point + h) - exact(*point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_within(found.array, stderr.array, np.transpose(differences))
    assert (stderr.array[0] < 0.05 * abs(found.array[0])).all()


BIRTH = parse("0 -> X, k; Y -> 0, 1; 0 -> Z, off; k = 5; Y = 10; off = 0")


@pytest.mark.slow
@pytest.mark.parametrize("transform", sampled_in_ci([jax.jacrev, jax.jacfwd], jax.jacrev))
def test_what_has_no_derivative_is_nan_and_spoils_nothing_else(transform):
    def mean(net):
        runs = mk.simulate(net, [2.0], key=KEY, n=20_000)
        return runs.mean["X"][0] + runs.mean["Y"][0]

    gradient = transform(mean)(BIRTH)
    # The score of k is (X - 10) / 5, which gives this standard error.
    assert_within(gradient.parameters["k"], np.sqrt(2 * 10**2 + 10 + 12) / 5 / np.sqrt(20_000), 2)
    assert np.isfinite(gradient.parameters["k2"])
    assert np.isnan(gradient.parameters["off"])
    # One molecule more or less is still there with the chance e^-2, in each of 3,333 pairs.
    assert_within(gradient.initial["Y"], np.sqrt(np.exp(-2) / 2 / 3333), np.exp(-2))


@pytest.mark.slow
def test_derivatives_that_would_be_wrong_are_refused():
    def runs(k):
        return mk.simulate(BIRTH.set(k=k), [2.0], key=KEY, n=4)

    with pytest.raises(mk.ModelError, match=r"use runs\.mean"):
        jax.grad(lambda k: runs(k)["X"].var())(5.0)
    with pytest.raises(mk.ModelError, match="first derivatives only"):
        jax.hessian(lambda k: runs(k).mean["X"][0])(5.0)


@pytest.mark.slow
def test_rates_in_time_inputs_and_events():
    net = parse(
        """
        0 => X, a * t^2 + u + piecewise(1, t < S, 0)
        0 -> X, k
        when t >= T: k = f * k
        a = 1.5;  u = 0;  k = 1;  f = 3;  T = 1;  S = 0.5;  height = 2
        rate := k
        """
    )

    def mean(net, key):
        driven = net.set(u=mk.Input([0, 2], jnp.array([0, net["height"]])))
        runs = mk.simulate(driven, [2.0], key=key, n=4000)
        return runs.mean["X"][0] + runs.mean["rate"][0]

    found, stderr = slopes(mean, net)
    names = ["a", "k", "f", "height", "T", "S"]
    assert_within(found.select(names), stderr.select(names), [8 / 3, 4 + 3, 1 + 1, 1, -2, 1])


class Gain(eqx.Module):
    weights: jax.Array

    def __call__(self, values):
        return jnp.sum(self.weights**2)


@pytest.mark.slow
def test_module_weights_volume_and_distributions_of_runs():
    def variance(p, key):
        net = mk.Network(
            [mk.Reaction("0", "X", law=Gain(p[:2])), mk.Reaction("0", "X", 1.0)], volume=p[2]
        )
        options = {"vary": {"k2": dist.Uniform(0.0, p[3])}, "start": {"X": dist.Poisson(p[4])}}
        keep = mk.Streamed(histograms={"X": [0, 1]})
        return mk.simulate(net, [1.0], key=key, n=10_000, keep=keep, **options).variance["X"][0]

    point = jnp.array([1.0, 2.0, 2.0, 3.0, 4.0])
    samples = jax.lax.map(lambda key: jax.grad(variance)(point, key), jax.random.split(KEY, 16))
    usable = samples[:, np.array([0, 1, 3, 4])]
    assert_within(usable.mean(axis=0), usable.std(axis=0, ddof=1) / 4, [1, 2, 0.25 + 0.5, 1])
    assert np.isnan(samples[:, 2]).all()  # the volume also sets initial counts that are drawn


@pytest.mark.slow
def test_the_volume_has_a_derivative_when_runs_start_empty():
    def variance(volume, key):
        return mk.simulate(parse("0 -> X, 6", volume=volume), [1.0], key=key, n=5000).variance["X"][
            0
        ]

    samples = jax.vmap(jax.grad(variance), (None, 0))(2.0, jax.random.split(KEY, 16))
    assert_within(samples.mean(), samples.std(ddof=1) / 4, -1.5)


def poisson_statistics(net):
    runs = mk.simulate(net, [2.0], key=KEY, n=2000)
    return jnp.array([runs.mean["X"][0], runs.fano["X"][0]])


@pytest.mark.slow
def test_a_key_inside_the_statistic_still_gives_an_error_that_covers():
    found = mk.sensitivity(poisson_statistics, BIRTH)
    assert_within(found["k"], found.stderr["k"], [1, 0])
    # The derivative is exact, so the error is that of the mean of 10 by which it is divided.
    assert found.stderr["k"][0] == pytest.approx(np.sqrt(0.1 / 2000 / 16), rel=0.6)
    assert f"{found['k'][0]:.4f} ± {found.stderr['k'][0]:.4f}" in repr(found)


@pytest.mark.slow
def test_a_key_that_jit_has_fixed_is_refused():
    fixed = jax.jit(poisson_statistics)
    with pytest.raises(mk.ModelError, match="pass the key on"):
        mk.sensitivity(fixed, BIRTH)
    with pytest.raises(mk.ModelError, match="pass the key on"):
        mk.sensitivity(lambda net, key: fixed(net), BIRTH, key=KEY)


@pytest.mark.slow
def test_a_switching_time_in_a_rate_function():
    def law(v):
        return v["k"] * jnp.where(v["t"] > v["T"], 1.0, 0.0) * (v["X"] < v["most"])

    net = mk.Network([mk.Reaction("0", "X", law=law)], {"k": 3.0, "T": 1.0, "most": 99.5})
    found = mk.sensitivity(lambda net: mk.simulate(net, [2.0], key=KEY, n=4000).mean["X"][0], net)
    assert_within(found["k"], found.stderr["k"], 1)
    assert_within(found["T"], found.stderr["T"], -1)
    assert found["most"] == 0
