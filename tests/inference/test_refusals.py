import numpy as np
import pytest
from helpers import parse
from numpyro.distributions import Poisson

import mesokin as mk

NET = parse("0 -> P, k; P -> 0, g; k = 10; g = 0.5")
SEEN = mk.Observation("P", sd=1.0)
DATA = mk.Data([1.0, 2.0], {"P": [7.0, 13.0]})
FANO = mk.Statistics(fano={"P": (1.0, 0.1)})
DOSED = mk.Data([1.0, 1.0], {"P": [7.0, 13.0], "k": [1.0, 2.0]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": None}, r"(?s)RateEquations\(\).*EKF\(\).*MasterEquation\(\)"),
        ({"method": "ekf"}, "cannot be 'ekf'"),
        ({"free": ["kk"]}, "did you mean 'k'"),
        ({"free": []}, "at least one"),
        ({"free": {"k": 2.0}}, "list of names"),
        ({"bounds": {"g": (1, 2)}}, "g is in bounds= but not in free="),
        ({"bounds": {"k": (2, 1)}}, "low < high"),
        ({"bounds": {"k": (-2, -1)}}, "no value that makes sense"),
        ({"priors": {"k": Poisson(1.0)}}, "continuous"),
        ({"starts": 3}, "key must be"),
        ({"level": 95}, "between 0 and 1"),
        ({"start": "steady"}, "stationary"),
        ({"substeps": 4}, "filters only"),
        ({"data": "cells.csv"}, "read_data"),
        ({"data": []}, "empty"),
        ({"data": mk.Experiment(DATA, {"k": 1.0})}, "condition of every experiment"),
        ({"data": mk.Experiment(DATA, {"dose": 1.0})}, "unknown condition"),
        ({"data": DOSED, "method": mk.LNA()}, "k cannot be estimated: it follows a column"),
        ({"data": FANO}, "pass None"),
        ({"data": FANO, "observation": None}, "gives no fano"),
        ({"data": FANO, "observation": None, "method": mk.EKF()}, "needs time courses"),
        ({"observation": mk.Observation("P")}, "P has no sd"),
        ({"observation": mk.Observation("P", noise="binomial", probability=1)}, "whole counts"),
    ],
)
def test_a_bad_call_names_its_cause(changes, message):
    call = {"observation": SEEN, "data": DATA, "free": ["k"], "method": mk.RateEquations()}
    with pytest.raises(mk.ModelError, match=message):
        mk.fit(NET, **call | changes)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "at least one"),
        ({"mean": {"P": 3.0}}, "pair"),
        ({"mean": {"P": (3.0, 0.0)}}, "positive"),
        ({"mean": {"P": (np.ones(2), 0.1)}}, "ts="),
        ({"spectrum": {"P": (np.ones(2), 0.1)}}, "omega="),
    ],
)
def test_bad_statistics_name_their_cause(given, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.Statistics(**given)
