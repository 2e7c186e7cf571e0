import itertools

import jax
import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from scipy import sparse
from scipy.sparse.linalg import expm_multiply

import mesokin as mk
from mesokin.rare import sampled
from mesokin.rare.estimator import paths
from mesokin.rare.splitting.ensemble import Splitting
from mesokin.rare.target import waypoints

ALARM = parse(
    "0 -> D, 2; D -> 0, 1; 0 -> P, k; P -> 0, 1; k = 10; D = 2; P = 10; alarm = 15; raised = 100;"
    "when D >= alarm: k = raised"
)


def alarm_probability(alarm, raised, threshold, t_max):
    """From a master equation on D and P, in which D = `alarm` stands for any D after the event."""
    states = itertools.product(range(alarm + 1), range(threshold + 1))
    index = {state: i for i, state in enumerate(states)}
    generator = sparse.lil_array((len(index), len(index)))
    for (d, p), i in index.items():
        jumps = {(d, p + 1): raised if d == alarm else 10, (d, p - 1): p}
        jumps |= {} if d == alarm else {(d + 1, p): 2, (d - 1, p): d}
        for after, rate in jumps.items():
            if rate and p < threshold:
                generator[index[after], i] += rate
                generator[i, i] -= rate
    final = expm_multiply(t_max * generator.tocsr(), np.arange(len(index)) == index[2, 10])
    return final.reshape(alarm + 1, -1)[:, -1].sum()


def steered(net, event, t_max, **options):
    return mk.rare_event(net, event, t_max=t_max, key=KEY, **{"method": mk.Steered(), **options})


def assert_right(found, exact):
    assert_within(found.probability, found.stderr, exact, precision=0.1)
    assert found.stderr <= 0.08 * exact


def test_triggers_and_steps_in_rate_laws_are_waypoints():
    net = parse(
        "0 => X, 1 + piecewise(9, G >= 5, 0); 0 -> G, 1; when t >= 1: G = 0;"
        "when X >= 3 and t >= 2: X = 0"
    )
    found = {tuple(bound.condition for bound in clause) for clause in waypoints(net.structure)}
    assert found == {(("<=", (3.0, "X")),), (("<=", (5.0, "G")),), (("<", ("G", 5.0)),)}


@pytest.mark.slow
def test_a_weighted_ssa_that_misses_a_route_is_refused():
    def run(net, **options):
        method = mk.WSSA([1.0, 1.0, 2.0, 0.5])
        return steered(net.set(alarm=11), "P >= 28", 1.0, method=method, **options)

    assert_right(run(ALARM.set(raised=10)), alarm_probability(11, 10, 28, 1.0))
    unchecked = run(ALARM.set(raised=300), check=False)
    assert unchecked.interval[1] < alarm_probability(11, 300, 28, 1.0)
    with pytest.raises(mk.UnreliableError, match="miss a route"):
        run(ALARM.set(raised=300))


@pytest.mark.slow
def test_a_route_through_an_event_and_new_values_that_compile_nothing(monkeypatch):
    found = steered(ALARM, "P >= 45", 20.0, n=16)
    assert found.method == "splitting"
    assert_right(found, alarm_probability(15, 100, 45, 20.0))
    monkeypatch.setattr(paths, "launch", lambda *_: pytest.fail("the runs were traced again"))
    again = steered(ALARM.set(alarm=13), "P >= 46", 20.0, n=16, method=found.choice)
    assert_right(again, alarm_probability(13, 100, 46, 20.0))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_guide_that_an_event_makes_hopeless_is_given_up():
    found = steered(ALARM.set(alarm=10), "P >= 45", 20.0)
    assert_right(found, alarm_probability(10, 100, 45, 20.0))
    assert found.firings < 1e8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_three_chains_that_finish_together():
    chains = "; ".join(f"{c}{i} <-> {c}{i + 1}, 0.1, 1" for c in "ABC" for i in range(3))
    net = parse(
        f"{chains}; 0 => P, 5 + 500*A3*B3*C3; P -> 0, g; g = 1; P = 5; A0 = 1; B0 = 1; C0 = 1;"
        "when t >= 5: g = 1.2"
    )
    assert_right(steered(net, "P >= 40", 10.0, rtol=0.2), 9.54e-9)


@pytest.mark.slow
def test_a_guide_that_failed_its_check_by_chance_is_cleared(monkeypatch):
    check, estimate = sampled.check, sampled.estimate

    def unlucky(*args):
        return check(*args)._replace(failed=np.True_)

    def too_few(sampler, problem, stop):
        few = stop._replace(runs=np.float64(7))
        return estimate(sampler, problem, few if isinstance(sampler, Splitting) else stop)

    monkeypatch.setattr(sampled, "check", unlucky)
    monkeypatch.setattr(sampled, "estimate", too_few)
    found = steered(ALARM.set(raised=10), "P >= 28", 3.0)
    assert found.method == "steered sampling"
    assert_right(found, alarm_probability(15, 10, 28, 3.0))
    with pytest.raises(mk.UnreliableError, match="by splitting failed"):
        steered(ALARM, "P >= 45", 3.0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_jit_a_guide_is_checked_at_the_new_values():
    harmless = ALARM.set(raised=10)
    found = steered(harmless, "P >= 45", 3.0)
    assert found.method == "steered sampling"
    traced = jax.jit(lambda net: steered(net, "P >= 45", 3.0, method=found.choice))
    assert traced(harmless).log_probability == pytest.approx(float(found.log_probability))
    missed = traced(ALARM)
    assert missed.status == mk.Status.UNRELIABLE
    assert np.isnan(missed.probability)
