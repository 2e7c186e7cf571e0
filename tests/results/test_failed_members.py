"""Under a transform, every statistic of a failed member is NaN, and so is its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, parse

import mesokin as mk

NET, TS = parse("0 -> M, k; M -> 0, 1; k = 3"), np.linspace(0, 2, 8)
NEVER = "M < 0"  # a product of NaN and falsehood is where a zero can slip in


def read(result, names, **more):
    return {name: getattr(result, name) for name in names.split()} | more


def moments(result, names="", **more):
    return read(result, f"mean variance sd fano cv {names}", counts=result.counts().mean, **more)


def samples(result, names=""):
    calls = {"cov": result.cov("M", "M"), "spectrum": result.spectrum()[1:]}
    return moments(result, names, probability=result.probability(NEVER), **calls)


def passage(net):
    result = mk.first_passage(net, "M >= 2", t_max=50.0, key=KEY, n=8)
    return read(result, "probability stderr mean", cdf=result.cdf(TS))


def ensembles(net):
    stationary = mk.stationary(net, key=KEY, n=4, timing=(1.0, 2.0))
    runs = stationary.runs
    expected = runs.expect(lambda run: (run["M"] < 0, run["M"][0] < 0))
    return [samples(stationary), samples(runs, "stderr"), expected]


def summary(net):
    result = mk.simulate(net, TS, key=KEY, n=8, keep=mk.Streamed(histograms={"M": [0, 1, 99]}))
    return moments(result, "stderr", histogram=result.histogram("M")[1:])


def distribution(net, states):
    result = mk.master_equation(net, TS, until="M >= 8", states=states)
    calls = {"marginal": result.marginal("M"), "probability": result.probability(NEVER)}
    return moments(result, "probabilities error_bound covariance passed passage_density", **calls)


def rare(net, method):
    result = mk.rare_event(net, "M >= 5", t_max=2.0, key=KEY, method=method, n=4096)
    return read(result, "probability log_probability stderr interval")


def solutions(net):
    return [mk.ode(net, TS).values, mk.steady_state(net).values]


def noise(net):
    result = mk.lna(net)
    curves = {"spectrum": result.spectrum(1.0), "autocorrelation": result.autocorrelation(1.0)}
    return [
        moments(result, "covariance jacobian diffusion firing_rate", **curves),
        moments(result.corrected(), "mean_error variance_error"),
        read(result.sources("M"), "parts shares total"),
    ]


def filtered(net):
    seen, data = mk.Observation("M", sd=1.0), mk.Data([1.0, 2.0], {"M": [1.0, 2.0]})
    result = mk.run_filter(net, seen, data, method=mk.EKF(), substeps=8)
    return read(result, "mean sd residuals", band=result.band("M"), next=result.predicted.mean)


def assert_nan_unless_valid(function):
    found = jax.jit(jax.vmap(function))(jnp.array([3.0, -1.0, jnp.nan]))
    for path, values in jax.tree.leaves_with_path(found):
        assert np.isnan(values[1:]).all(), jax.tree_util.keystr(path)
    assert np.isfinite(jax.tree.leaves(found)[0][0]).any()


def assert_nan_with_gradients(statistics):
    def totals(k):
        found = statistics(NET.set(k=k))
        return jax.tree.map(jnp.sum, found), found

    assert_nan_unless_valid(lambda k: jax.jacrev(totals, has_aux=True)(k)[::-1])


def test_a_failed_passage_has_no_probability():
    assert_nan_unless_valid(lambda k: passage(NET.set(k=k)))


@pytest.mark.slow
@pytest.mark.parametrize("statistics", [solutions, noise, filtered, summary])
def test_values(statistics):
    assert_nan_unless_valid(lambda k: statistics(NET.set(k=k)))


@pytest.mark.slow
@pytest.mark.parametrize("statistics", [ensembles, lambda net: rare(net, mk.Exact())])
def test_values_and_gradients_of_samples(statistics):
    assert_nan_with_gradients(statistics)


@pytest.mark.slow
def test_values_and_gradients_of_the_master_equation():
    states = mk.master_equation(NET, TS, until="M >= 8").states
    choice = mk.rare_event(NET, "M >= 5", t_max=2.0).choice
    assert_nan_with_gradients(lambda net: [distribution(net, states), rare(net, choice)])
