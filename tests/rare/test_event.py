import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, parse
from rare_helpers import CASES, network, solve
from scipy import stats

import mesokin as mk

QUICK = ["futile_40", "futile_25", "futile_10", "birth_death_105"]
SLOW = [
    "isomerisation",
    "sirs",
    "schlogl",
    "toggle",
    "motility",
    "gene_expression",
    "hidden_switch",
]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_reference_cases_are_solved_exactly_by_default(name):
    found = solve(name, key=KEY)
    assert (found.method, found.firings, found.stderr) == ("master equation", 0, 0)
    assert found.probability / CASES[name]["probability"] == pytest.approx(1, abs=1e-6)


def test_a_probability_of_1e_minus_200_keeps_its_digits():
    net = network("birth_death_105").set(k2=0.0, X=0.0)
    found = mk.rare_event(net, "X >= 105", t_max=0.5, method=mk.MasterEquation())
    assert found.log_probability == pytest.approx(stats.poisson.logsf(104, 0.5), abs=1e-6)
    assert "master equation" in repr(found)
    assert found.plot().get_xlabel() == "probability"
    plt.close("all")


@pytest.mark.parametrize(
    "name", ["birth_death_105", pytest.param("futile_25", marks=pytest.mark.slow)]
)
def test_exact_sensitivities(name):
    found = mk.sensitivity(lambda net: solve(name, net, key=KEY).probability, network(name))
    for parameter, exact in CASES[name]["dlogp_dlogk"].items():
        assert found[parameter] == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("method", [None, mk.Steered()])
@pytest.mark.parametrize(
    ("event", "probability"),
    [
        ("A >= 10", 1),
        ("A + 2 * B > 10 or B < 0", 0),
        ("A == 7", 0),
        ("A >= 6 and B >= 3", 0),
        ("Y >= 1", 0),
    ],
)
def test_certain_and_impossible_events_need_no_work(event, probability, method):
    net = parse("2 A <-> B, 1, 1; 0 -> X, 5; X + G -> G + Y, 1; A = 10")
    found = mk.rare_event(net, event, t_max=1.0, key=KEY, method=method)
    assert (found.probability, found.firings, found.method) == (probability, 0, "inspection")
    assert np.exp(found.log_probability) == probability


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_event_that_a_rate_law_rules_out():
    net = parse("0 => X, max(5 - X, 0); X -> 0, 1")
    assert mk.rare_event(net, "X >= 8", t_max=1.0, key=KEY).probability == 0
    with pytest.raises(mk.UnreliableError, match="may be impossible"):
        mk.rare_event(net, "X >= 8", t_max=1.0, key=KEY, method=mk.Steered())


def test_bad_input_is_named():
    net = network("birth_death_105")

    def run(event="X >= 80", **options):
        return mk.rare_event(net, event, **{"t_max": 1.0, "key": KEY, **options})

    calls = {
        "is not a condition": lambda: run("X + 1"),
        "did you mean 'X'": lambda: run("x > 3"),
        "depends on time": lambda: run("X > 50 + t"),
        "names no species": lambda: run("k1 > 3"),
        "t_max must be": lambda: run(t_max=-1.0),
        "rtol must be": lambda: run(rtol=5),
        "budget must be": lambda: run(budget=0),
        "method must be": lambda: run(method=mk.TauLeap()),
        "key must be": lambda: run(key=0),
        r"method=result\.choice": lambda: jax.jit(lambda t: run(t_max=t).probability)(1.0),
    }
    for message, call in calls.items():
        with pytest.raises(mk.ModelError, match=message):
            call()
