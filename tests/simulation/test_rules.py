"""Rate rules, and compartments that change size."""

import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_moments, assert_within, parse, poisson

import mesokin as mk

pytestmark = pytest.mark.slow
GROWTH = "L' = g * L; g = 0.7; L = 1; "


def test_a_sizer_divides_on_time_and_makes_molecules_by_its_size():
    net = parse(GROWTH + "0 -> P, 4 * L; L -> L + Q, 4; divide when L >= 2", volume=3.0)
    ts, cycle = np.array([0.5, 25.0]), np.log(2) / 0.7
    runs = mk.simulate(net, ts, key=KEY, n=5000)
    size = np.exp(0.7 * (ts % cycle))
    np.testing.assert_allclose(runs["L"], np.tile(size, (5000, 1)), rtol=1e-7)
    np.testing.assert_allclose(runs["age"][0], ts % cycle, atol=1e-7)
    for name in "PQ":
        assert_distributed(runs.counts()[name][:, 0], poisson(12 / 0.7 * (size[0] - 1)))
        assert_distributed(runs.counts()[name][:, 1], poisson(12 / 0.7 * size[1]))


@pytest.mark.exhaustive
def test_an_adder_forgets_its_first_size_and_a_trajectory_follows_it():
    net = parse(GROWTH + "0 -> P, L; born = 3; divide when L >= born + 1: born = L / 2").set(L=3)
    path = mk.trajectory(net, t_max=4.0, key=KEY)
    born = np.asarray(path["L"])[np.asarray(path["age"]) == 0]
    np.testing.assert_allclose(np.unique(born.round(7))[::-1][:4], [3, 2, 1.5, 1.25])
    assert np.diff(path.ts).max() < 0.2


@pytest.mark.exhaustive
def test_a_rule_that_reads_a_species_integrates_its_path():
    net = parse("A -> 0, 1; A = 1; 0 -> B, 3; X' = A; X = 0; Y' = -2 * (t >= 1) * (t < 1.001)")
    runs = mk.simulate(net.set(Y=1.0), [30.0], key=KEY, n=10_000)
    assert_moments(runs, "X", 1, 1)
    np.testing.assert_allclose(runs["Y"], 0.998, rtol=1e-7)
    path = mk.trajectory(net.set(Y=1.0), t_max=30.0, key=KEY)
    np.testing.assert_allclose(runs["X"][0], path.ts[path.reactions == 0], rtol=1e-8)


@pytest.mark.exhaustive
def test_a_brief_excursion_of_a_rule_is_not_stepped_over():
    net = parse("X' = 1 - t; X = 0; 0 -> A, 1")
    passage = mk.first_passage(net, "X >= 0.5 - 1e-8", t_max=50.0, key=KEY, n=4)
    np.testing.assert_allclose(passage.times, 1 - 2e-8**0.5, rtol=1e-7)


@pytest.mark.exhaustive
def test_rules_and_delayed_events_follow_the_rate_equations_at_any_volume():
    net = parse("""
        X' = -Y; Y' = X; X = 1; volume = 6e23
        when X < -0.5, delay = 0.7, values_at_trigger = true: Y = Y / 2, X = X - 0.1
    """)
    ts = np.linspace(1, 15, 15)
    found = mk.simulate(net, ts, key=KEY).values.array[0]
    np.testing.assert_allclose(found, mk.ode(net, ts).values.array, atol=1e-6)


@pytest.mark.exhaustive
def test_a_rule_that_blows_up_is_an_error():
    with pytest.raises(mk.SolveError, match="blow up"):
        mk.simulate(parse("X' = X^2; X = 1; 0 -> A, 1"), [2.0], key=KEY)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", ["V' = 0.5; V = 1", "V := 1 + t / 2"])
def test_a_growing_compartment_dilutes_its_molecules(size):
    net = parse(f"""
        {size}; 0 => M, 6 * V; A => 0, A; A = 1; unit M: relative_volume = V
        unit A: relative_volume = V; volume = 2; when t >= 1: M = binomial(M, 0.5)
    """)
    runs = mk.simulate(net, [2.0], key=KEY, n=10_000)
    mean = 12 * (1.25 / 2 + 1.75)
    assert_moments(runs, "M", mean / 4, mean / 16)
    assert_distributed(runs.counts()["M"][:, 0], poisson(mean))
    assert_within(runs.fano["M"], runs.stderr.fano["M"], 1)
    assert_distributed(runs.counts()["A"][:, 0], np.array([9, 6, 1]) / 16)
    path = mk.trajectory(net, t_max=2.0, key=KEY).counts()
    np.testing.assert_allclose(path["M"][-1], runs.counts()["M"][0, 0])
