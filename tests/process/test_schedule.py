"""The jumps that the clock decides, against times worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.process.schedule import Schedule, certain_room, legs, room_for


def schedule_of(net, end, room):
    kinetics = net.kinetics()
    return Schedule.of(kinetics, kinetics.initial_levels, end, room)


@pytest.mark.slow
def test_jumps_of_every_kind_come_in_order_with_their_derivatives():
    net = parse(
        """
        0 -> A, k * (u > thr) + (sin(t) > 0.999)
        when t >= next: A = A + 10, next = next + period, k = 2 * k
        k = 1; thr = 3; next = 0; period = 2.5; u = 0
        """
    ).set(u=mk.Input([0, 1, 10], [0.0, 2.0, 20.0]))
    kinetics, peak = net.kinetics(), np.arcsin(0.999)
    assert certain_room(net.structure) is None
    room = room_for(kinetics, kinetics.initial_levels, 6.0)

    def times(values):
        found = schedule_of(net.set(thr=values[0], period=values[1]), 6.0, room)
        return found.times[:6], found

    slopes, found = jax.jit(jax.jacrev(times, has_aux=True))(jnp.array([3.0, 2.5]))
    # Values within 1e-12 of each other count as equal, so `u > thr` holds that much later.
    np.testing.assert_allclose(found.times[:6], [0, 1.5, peak, np.pi - peak, 2.5, 5], rtol=2e-12)
    np.testing.assert_allclose(slopes, [[0, 0], [0.5, 0], [0, 0], [0, 0], [0, 1], [0, 2]])
    assert found.complete
    assert np.isinf(found.times[6:]).all()
    np.testing.assert_array_equal(found.regimes.assigned["k"][:7], [1, 2, 2, 2, 2, 4, 8])


@pytest.mark.parametrize(
    ("condition", "shown"), [("t >= 2", True), ("2 <= t", True), ("t > 2", False), ("t == 2", True)]
)
def test_an_output_at_the_time_of_an_event_shows_it_unless_the_event_comes_just_after(
    condition, shown
):
    net = parse(f"0 -> A, k; k = 1; when {condition}: k = 5")
    found = jax.jit(schedule_of, static_argnums=2)(net, 3.0, certain_room(net.structure))
    cut, outputs = legs(jnp.array([1.0, 2.0, 3.0]), found.times, jnp.zeros(0))
    rates = found.regimes.assigned["k"][cut.following[outputs]]
    np.testing.assert_array_equal(rates, [1, 5 if shown else 1, 5])
    assert found.complete


def test_too_little_room_shows():
    net = parse("0 -> A, mod(t, 1) < 0.5")
    assert not jax.jit(schedule_of, static_argnums=2)(net, 3.0, 4).complete
