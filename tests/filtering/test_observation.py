import jax
import numpy as np
import pytest
from scipy import stats

import mesokin as mk

KEY = jax.random.key(0)
NET = mk.Network.parse("P -> 0, g", {"g": 0.0}, {"P": 20})


def test_samples_have_the_stated_distributions():
    seen = mk.Observation(
        {"a": "gain * P + t + g", "b": "P", "c": lambda v: v["P"] / 5, "d": "P"},
        sd={"a": "P / 10", "b": 0.3},
        noise={"b": "lognormal", "c": "poisson", "d": "binomial"},
        probability=0.25,
        parameters={"gain": 3.0},
    )
    data = seen.sample(mk.simulate(NET, [0.0, 2.0], key=KEY, n=2000), key=KEY, net=NET)
    assert data.ts.shape == (2000, 2)
    expected = (
        stats.norm(62, 2),
        stats.lognorm(0.3, scale=20),
        stats.poisson(4),
        stats.binom(20, 0.25),
    )
    for name, exact in zip("abcd", expected, strict=True):
        values = np.asarray(data[name][:, 1])
        squares = (values - exact.mean()) ** 2
        assert abs(values.mean() - exact.mean()) < 4 * stats.sem(values)
        assert abs(squares.mean() - exact.var()) < 4 * stats.sem(squares)
    for first, second in ((data["a"][:, 0], data["a"][:, 1]), (data["a"][:, 0], data["b"][:, 0])):
        assert abs(np.corrcoef(first, second)[0, 1]) < 4 / np.sqrt(2000)


def test_counting_noise_keeps_its_variance_at_large_numbers():
    noise = {"a": "poisson", "b": "binomial"}
    seen = mk.Observation({"a": "5e6 * P", "b": "5e8 * P"}, noise=noise, probability=0.25)
    data = seen.sample(mk.simulate(NET, [0.0, 2.0], key=KEY, n=2000), key=KEY)
    for name, exact in (("a", stats.poisson(1e8)), ("b", stats.binom(10**10, 0.25))):
        scores = (np.ravel(data[name]) - exact.mean()) / exact.std()
        assert abs(np.mean(scores**2) - 1) < 4 * stats.sem(scores**2)
        assert abs(np.mean(np.ravel(data[name]) % 2) - 0.5) < 4 * 0.5 / np.sqrt(4000)


def test_a_numerical_sd_is_a_parameter():
    seen = mk.Observation({"y": "gain * P"}, sd=0.5, parameters={"gain": 2.0}).set(y_sd=0.7)
    assert dict(seen.parameters) == {"gain": 2.0, "y_sd": 0.7}
    assert repr(seen).startswith("y ~ normal(gain * P, sd=y_sd)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sd": -1.0}, "P_sd must be zero or more"),
        ({"sd": {"p": 1.0}}, "did you mean 'P'"),
        ({"sd": [0.1, 0.2]}, "in a column of the data"),
        ({"noise": "poison"}, "did you mean 'poisson'"),
        ({"noise": "poisson", "sd": 1.0}, "sd= does not apply"),
        ({"noise": "binomial", "probability": 1.2}, "between 0 and 1"),
    ],
)
def test_a_malformed_observation_is_refused(options, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.Observation("P", **options)


SWITCHED = mk.Network.parse(
    "P -> 0, 0; P = 100; sig := gain * P; gain = 1; a = 1; b = 2 * a; u = 0; volume = 10\n"
    "when t >= 5: gain = 2",
    {"u": mk.Input([0, 10], [0.0, 20.0])},
)
EXACTLY = mk.Observation({"formula": "sig", "product": "gain * P", "others": "b + u"}, sd=0.0)
RESULTS = {
    "ode": lambda ts: mk.ode(SWITCHED, ts),
    "simulate": lambda ts: mk.simulate(SWITCHED, ts, key=KEY, n=2, vary={"a": [1.0, 3.0]}),
    "keep": lambda ts: mk.simulate(SWITCHED, ts, key=KEY, n=2, vary={"a": [1.0, 3.0]}, keep="P"),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_samples_read_the_parameters_of_each_run_and_time(kind):
    result = RESULTS[kind]([1.0, 6.0])
    others = [4, 14] if kind == "ode" else [[4, 14], [8, 18]]
    for runs, net, per_unit in ((result, None, 1), (result.counts(), SWITCHED, 10)):
        data = EXACTLY.sample(runs, key=KEY, net=net)
        signal = np.broadcast_to([100, 200], np.shape(others))
        np.testing.assert_allclose(data["formula"], signal)
        np.testing.assert_allclose(data["product"], per_unit * signal)
        np.testing.assert_allclose(data["others"], others)
