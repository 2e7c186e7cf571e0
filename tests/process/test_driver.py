"""The driver gives the same numbers in Python as in a traced loop, and stops when asked."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mesokin as mk
from mesokin.process import driver as drivers
from mesokin.process.driver import SliceReport, Visible, drive
from mesokin.process.status import Status


@jax.jit
def count_up(n, limit, budget):
    n = jnp.minimum(n + budget, limit)
    return n, SliceReport(n < limit, n)


def every_loop(driver, x):
    def member(i):
        return x * driver.run_to_end(lambda n, budget: count_up(n, 1000 * i, budget), 0 * i)

    return (
        driver.map(member, 4),
        driver.fold(member, lambda a, b: 2 * a + b, 4),
        driver.scan(lambda total, y: (total + x * y, total), 0 * x, jnp.arange(3.0))[1],
    )


def test_both_drivers_give_the_same_numbers(monkeypatch):
    monkeypatch.setenv("MESOKIN_WORKERS", "3")
    expected = [0, 1000, 2000, 3000, 11_000, 0, 0, 1]

    def found(x):
        return jnp.hstack(drive(every_loop, x, task="counting"))

    np.testing.assert_array_equal(found(jnp.ones(())), expected)
    np.testing.assert_array_equal(jax.jacrev(found)(2.0), expected)


def test_a_fold_ends_when_it_is_told_to():
    def until_ten(driver, members):
        return driver.fold(lambda i: i, jnp.add, members, jnp.array(1), lambda total: total < 10)

    with Visible("counting", threads=3) as driver:
        assert [until_ten(driver, 1000), until_ten(driver, 3)] == [11, 4]
    assert [drivers.drive_traced(until_ten, jnp.array(n)) for n in (1000, 3)] == [11, 4]


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failure_stops_the_members_that_would_never_end(failing):
    def member(i):
        def advance(n, _):
            failed = i == failing and n > 2
            return n + 1, SliceReport(True, n, Status.OVERFLOW if failed else Status.OK)

        return driver.run_to_end(advance, 0)

    with Visible("counting", threads=3) as driver, pytest.raises(mk.SolveError, match="2\\^53"):
        driver.map(member, 50)


def test_long_work_is_checked_once_and_gets_a_bar(monkeypatch):
    checks, clock = [], itertools.count(1)
    monkeypatch.setattr(drivers.time, "perf_counter", lambda: next(clock))
    with Visible("counting", 1000, if_long=lambda: checks.append(True)) as driver:
        for _ in range(5):
            driver.count(2)
        assert driver._bar.total == 1000
    assert checks == [True]
