"""Conditions on the state that hold only briefly, or that the flow cannot get past."""

import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk

WINDOWS = parse(
    """
    0 -> W, 2; 0 -> Twin, 2
    species Near Between Never
    when abs(W - 30.5) < w: Near = Near + 1
    when 2 * W - Twin > 20 and W < 20 + w: Between = Between + 1
    when W > Twin + 1e-9: Never = 1
    0 => Open, piecewise(1 / w, abs(W - 7) < w, 0)
    w = 0.5
    """
)


@pytest.mark.parametrize("end", [20.0, 50.0, 500.0])
@pytest.mark.parametrize("width", [0.5, 1e-3, 1e-6])
def test_a_brief_window_is_found(width, end):
    course = mk.ode(WINDOWS.set(w=width), [end])
    assert [course[name].item() for name in ("Near", "Between", "Never")] == [1, 1, 0]
    assert course["Open"][0] == pytest.approx(1, rel=1e-3)


def test_a_peak_that_barely_passes_a_threshold_fires_once():
    net = parse("0 => X, cos(t); species Hit; when X > top: Hit = Hit + 1; top = 1")
    for excess, peaks in [(1e-4, 16), (1e-7, 16), (-1e-7, 0)]:
        assert mk.ode(net.set(top=1 - excess), [100.0])["Hit"][0] == peaks


@pytest.mark.slow
def test_a_narrow_smooth_peak_in_a_law_is_not_stepped_over():
    net = parse(
        """
        0 -> W, 2
        x := (W - 30.5) / 1e-3
        0 => Bell, exp(-x^2)
        0 => Tent, max(0, 1 - abs(x))
        0 => Gate, (W - 3) / (1 - exp(3 - W))
        """
    )
    course = mk.ode(net, [500.0])
    assert course["Bell"][0] == pytest.approx(np.sqrt(np.pi) * 5e-4, rel=1e-6)
    assert course["Tent"][0] == pytest.approx(5e-4, rel=1e-6)


POOL = parse("0 -> F, s; F => G, piecewise(v, F > c, 0); F = 12; s = 2; v = 5; c = 0")


@pytest.mark.parametrize(
    ("values", "made"),
    [({}, 32), ({"c": 3}, 29), ({"F": 0}, 20), ({"F": 1, "c": 3}, 18), ({"s": 6}, 50)],
)
def test_an_empty_pool_passes_on_its_supply(values, made):
    assert mk.ode(POOL.set(**values), [10.0])["G"][0] == pytest.approx(made, rel=1e-8)


@pytest.mark.slow
def test_a_rate_constant_that_switches_on_its_own_reactant_holds_it_at_the_threshold():
    course = mk.ode(parse("0 -> F, 2; F -> G, k; k := piecewise(5, F > 3, 0.1)"), [10.0])
    assert (course["F"][0], course["G"][0]) == pytest.approx((3, 17), rel=1e-8)


@pytest.mark.slow
def test_the_gradient_along_a_switch():
    slopes = jax.jacfwd(lambda net: mk.ode(net, [10.0])["G"][0])(POOL)
    found = [*(slopes.parameters[name] for name in "svc"), slopes.initial["F"]]
    np.testing.assert_allclose(found, [10, 0, -1, 1], atol=1e-6)


@pytest.mark.slow
def test_pools_in_a_chain_empty_and_fill_again():
    net = parse(
        """
        0 => F, 1 + sin(t)
        flow := piecewise(1.8, F > 0, 0)
        F => G, flow
        G => H, piecewise(0, G <= 0, 1.4)
        when t >= 12: F = F + 3
        """
    )
    ts = np.linspace(0, 30, 300_001)

    def served(arrived, capacity):
        """What has left a queue, by Skorokhod's formula."""
        return capacity * ts + np.minimum.accumulate(np.minimum(arrived - capacity * ts, 0))

    second = served(1 + ts - np.cos(ts) + 3 * (ts > 12), 1.8)
    course = mk.ode(net, ts[::10_000])
    np.testing.assert_allclose(course["G"] + course["H"], second[::10_000], atol=1e-6)
    np.testing.assert_allclose(course["H"], served(second, 1.4)[::10_000], atol=1e-6)


@pytest.mark.slow
def test_a_law_that_flips_at_a_rounding_fails_early():
    with pytest.raises(mk.SolveError, match="at one instant"):
        mk.ode(parse("0 -> F, 2.5; F => G, floor(F)"), [10.0], max_steps=2000)
