"""On random networks, the methods agree wherever theory says that they must."""

import functools

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_within, parse, sampled_in_ci, with_random_rates
from scipy import stats

import mesokin as mk

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", sampled_in_ci(range(3), 0))]

TS = np.array([0.3, 1.0, 2.5])
close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-8)


def draws(lines, seed, initial=None, count=3):
    """One wiring with several sets of rates, which share their compilation."""
    net, rng = parse("\n".join(lines), initial=initial), np.random.default_rng(seed)
    return [with_random_rates(net, rng, spread=0.5) for _ in range(count)]


def first_order(seed):
    """Bursts and conversions, none of which can grow without bound."""
    rng = np.random.default_rng(seed)
    first, second = rng.permutation(["A", "B"])
    step = rng.choice([f"{first} -> {first} + {second}", f"{first} -> 2 {second}"])
    lines = ["A -> 0, 1", "B -> 0, 1", f"0 -> {rng.integers(1, 4)} {first}, 2", f"{step}, 1"]
    return draws(lines, seed, {"A": rng.integers(5), "B": rng.integers(5)})


def closed(seed):
    """Reversible steps of second order among three species, which keep their total."""
    rng, lines = np.random.default_rng(seed), ["species A B C", "A <-> B, 1, 1", "B <-> C, 1, 1"]
    for _ in range(2):
        a, b, c = rng.permutation(["A", "B", "C"])
        lines.append(rng.choice([f"2 {a} -> {b} + {c}", f"{a} + {b} -> 2 {c}"]) + ", 0.05")
    return draws(lines, seed, {"A": 12, "B": 6, "C": 2})


def test_the_lna_is_exact_at_first_order(seed):
    for net in first_order(seed):
        course, rest = mk.lna(net, TS), mk.lna(net)
        for noise, exact in (course, mk.master_equation(net, TS)), (rest, mk.master_equation(net)):
            close(noise.mean, exact.mean)
            close(noise.covariance, exact.covariance)
        close(mk.ode(net, TS).values, course.mean)
        close(mk.steady_state(net).values, rest.mean)
        close(rest.corrected().variance_error, 0)


def test_filters_without_data_give_the_lna_at_first_order(seed):
    seen, blank = mk.Observation("B", sd=1.0), mk.Data(TS, {"B": np.full(len(TS), np.nan)})
    for net in first_order(seed):
        noise = mk.lna(net, TS)
        for method in (mk.EKF(), mk.UKF()):
            found = mk.run_filter(net, seen, blank, method=method, substeps=128)
            close(found.mean, noise.mean, rtol=1e-3)
            close(found.variance, noise.variance, rtol=1e-3)


def test_one_measurement_of_each_cell_is_a_snapshot(seed):
    ys = np.random.default_rng(seed).uniform(2, 8, 5)
    seen, data = mk.Observation("B", sd=1.5), mk.Data([1.0], {"B": ys[:, None]})
    for net in first_order(seed)[:1]:
        noise, counts = mk.lna(net, TS), mk.master_equation(net, TS).marginal("B")[1]
        normal = stats.norm.logpdf(ys, noise["B"][1], np.hypot(noise.sd["B"][1], 1.5)).sum()
        mixed = np.log(stats.norm.pdf(ys[:, None], np.arange(len(counts)), 1.5) @ counts).sum()
        close(mk.likelihood(net, seen, data, method=mk.LNA())(), normal, rtol=1e-5)
        close(mk.likelihood(net, seen, data, method=mk.EKF())(), normal, atol=0.01)
        close(mk.likelihood(net, seen, data, method=mk.MasterEquation())(), mixed, atol=1e-3)
        particles = mk.likelihood(net, seen, data, method=mk.JumpFilter(200))
        ratios = np.exp([particles(key=key) - mixed for key in jax.random.split(KEY, 100)])
        assert_within(ratios.mean(), stats.sem(ratios), 1.0)


def test_simulation_draws_from_the_master_equation(seed):
    for net in closed(seed):
        exact = mk.master_equation(net, TS)
        for method in (mk.Exact(), mk.Exact(sparse=True)):
            runs = mk.simulate(net, TS, key=KEY, n=10_000, method=method)
            assert (runs["A"] + runs["B"] + runs["C"] == 20).all()
            assert_distributed(runs["C"][:, 1], np.asarray(exact.marginal("C")[1]))


def test_a_simulated_gradient_is_the_master_equation_s(seed):
    def simulated(net, key):
        return mk.simulate(net, TS, key=key, n=2000).variance["C"][1]

    for net in closed(seed)[:1]:
        exact = mk.sensitivity(lambda net: mk.master_equation(net, TS).variance["C"][1], net)
        found = mk.sensitivity(simulated, net, key=KEY)
        assert_within(found.parameters, found.stderr, exact.parameters, sigmas=5, precision=0.3)


def test_every_way_to_a_passage_probability_agrees(seed):
    rng = np.random.default_rng(seed)
    for net in closed(seed):
        course = mk.master_equation(net, TS)
        event = f"C >= {np.ceil(course.mean['C'][-1] + 2.5 * course.sd['C'][-1]):g}"
        exact = mk.master_equation(net, TS, until=event).passed[-1]
        close(mk.rare_event(net, event, t_max=TS[-1], key=KEY).probability, exact)
    weighted = mk.WSSA(rng.uniform(0.9, 1.1, len(net.reactions)))
    for found in (
        mk.first_passage(net, event, t_max=TS[-1], key=KEY, n=20_000),
        mk.rare_event(net, event, t_max=TS[-1], key=KEY, method=weighted, n=50_000),
    ):
        assert_within(found.probability, found.stderr, exact)


def test_the_lna_s_error_falls_with_the_volume_and_its_estimate_is_right(seed):
    for net in closed(seed):
        errors = []
        for volume in (1, 2):
            noise, exact = (f(net.set(volume=volume)) for f in (mk.lna, mk.master_equation))
            errors.append(np.abs(np.asarray(noise.mean) - np.asarray(exact.mean)).max())
            left = np.abs(np.asarray(noise.corrected().mean) - np.asarray(exact.mean)).max()
            assert left < 2 / (20 * volume) * errors[-1]
        assert errors[0] / errors[1] == pytest.approx(2, rel=0.1)
