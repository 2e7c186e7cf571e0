"""What `run_filter` refuses, before it computes anything."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import mesokin as mk

NET = mk.Network.parse("0 -> P, k; P -> 0, 1", {"k": 1.0})
GOOD = {
    "net": NET,
    "observation": mk.Observation("P", sd=1.0),
    "data": mk.Data([1, 2], {"P": [1.0, 0.0]}),
    "method": mk.EKF(),
}
PARTICLES = {"method": mk.RBPF(), "key": jax.random.key(0)}
DOSED = mk.Network.parse(
    """
    0 => P, k * (P < edge); species N; k = 1; edge = 9; boost = 2; rate = 1; period = 1 / rate
    when t >= N * period: N = N + 1, k = boost * k
    """
)
WALK = mk.StateSpace("P", transition=lambda x, t, p: x, noise=1.0, dt=0.4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": mk.EKF}, "expected method=EKF()"),
        ({"method": mk.RBPF()}, "key must be"),
        ({"data": {"P": [1.0]}}, "result of read_data"),
        ({"data": mk.Data([1], {"c1": [1], "c2": [2]})}, "observable='P'"),
        ({"data": mk.Data([1, 1], {"P": [1, 2]})}, "at t = 1, a time is repeated"),
        ({"observation": mk.Observation("P")}, "P has no sd"),
        ({"observation": mk.Observation({"P": "kk * P"}, sd=1)}, "did you mean 'k'"),
        ({"observation": mk.Observation("P", 1, {"k": 1})}, "both the model and the observation"),
        ({"observation": mk.Observation("P", 1, noise="lognormal")}, "t = 2.*must be positive"),
        ({"observation": mk.Observation("P", noise="poisson")}, "needs RBPF or JumpFilter"),
        (
            {
                "observation": mk.Observation("P"),
                "data": mk.Data([1], {"P": [1], "P_sd": [np.nan]}),
            },
            "P has a value but P_sd has none",
        ),
        (
            {
                "observation": mk.Observation("P", noise="poisson"),
                "data": mk.Data([1], {"P": [[1.0], [0.5]]}, ["a", "b"]),
                **PARTICLES,
            },
            "of individual b, P must be a count",
        ),
        ({"net": DOSED, "process_noise": 1.0}, "fires at a random time"),
        ({"net": DOSED, "start": {"N": dist.Poisson(1.0)}}, "fires at a random time"),
        ({"net": DOSED, "estimate": {"rate": (1, 2)}}, "rate decides when"),
        ({"net": DOSED, "estimate": {"edge": (1, 2)}}, "edge decides when"),
        ({"net": DOSED, "estimate": {"k": (1, 2)}}, "events set k and involve k"),
        ({"net": DOSED, "estimate": {"boost": (1, 2)}}, "events set k and involve boost"),
        ({"net": WALK}, "not a multiple of dt = 0.4"),
        ({"process_noise": -1.0}, "no negative variance"),
        ({"process_noise": np.eye(2)}, "not an array of shape"),
        ({"estimate": {"k": (2.0, 1.0)}}, "low < high"),
        ({"estimate": {"k": dist.Normal(1.0, 1.0)}}, "one positive number"),
        ({"estimate": {"P": (1.0, 2.0)}}, "start="),
        ({"estimate": {"P_sd": (1.0, 2.0)}}, "moves neither the state nor an observable"),
        ({"inputs": {"k": "dose"}}, "no column for the input dose"),
        ({"substeps": 0}, "substeps must be a whole number"),
    ],
)
def test_a_problem_that_would_go_wrong_is_refused(changes, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.run_filter(**GOOD | changes)


@pytest.mark.parametrize("options", [{"particles": 0}, {"alpha": 1.1}, {"discount": 0.2}])
def test_particle_options_are_checked(options):
    with pytest.raises(mk.ModelError, match=f"{next(iter(options))} must be"):
        mk.RBPF(**options)


@pytest.mark.parametrize(
    ("ts", "message"), [([2, 1], "in order"), ([-np.inf, 1], "finite"), ([1], "a time for each")]
)
def test_times_are_checked(ts, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.Data(ts, {"P": [1.0, 2.0]})


def test_a_filter_refuses_the_time_of_the_steady_state():
    with pytest.raises(mk.ModelError, match=r"t = inf, only RateEquations\(\)"):
        mk.run_filter(**GOOD | {"data": mk.Data([1, np.inf], {"P": [1.0, 2.0]})})
