"""Rare events with bursts, delays, division, draws and values that differ between cells."""

import math

import jax
import numpy as np
import pytest
from helpers import KEY, assert_within, parse, sampled_in_ci
from scipy import integrate, linalg, stats

import mesokin as mk
from mesokin.numerics import distributions, streams
from mesokin.numerics.widening import widened

BURSTS = parse("0 -> geometric(b) P, r; P -> 0, 1; b = 5; r = 1")
VARIED = parse("0 -> M, k; k ~ lognormal(m, cv); m = 5; cv = 0.3")
GAMMA_CYCLES = parse("0 -> X, k; divide after gamma(T, 0.5); k = 10; T = 1")


def absorbed(rates, t):
    """The chance of having gone from the first state to the last."""
    return linalg.expm((rates - np.diag(rates.sum(axis=1))) * t)[0, -1]


def by_bursts(n, t, b=5.0, r=1.0):
    counts, rates, sizes = np.arange(n), np.zeros((n + 1, n + 1)), stats.geom(1 / (1 + b), loc=-1)
    rates[:n, :n] = r * np.triu(sizes.pmf(counts - counts[:, None]), 1) + np.diag(counts[1:], -1)
    rates[:n, n] = r * sizes.sf(n - 1 - counts)
    return absorbed(rates, t)


def by_variation(n, m=5.0, cv=0.3):
    sigma, z = math.sqrt(math.log1p(cv**2)), np.linspace(-10, 12, 2001)
    tails = stats.poisson.sf(n - 1, m * np.exp(sigma * (z - sigma / 2)))
    return np.trapezoid(stats.norm.pdf(z) * tails, z)


def halving(n):
    return stats.binom.pmf(np.arange(n), np.arange(n)[:, None], 0.5)


def in_four_stages(n, t, k=10.0, T=1.0):
    rates, size = np.zeros((4 * n + 1, 4 * n + 1)), 4 * n
    within = np.kron(np.eye(4), k * np.eye(n, k=1)) + np.kron(np.eye(4, k=1), 4 / T * np.eye(n))
    rates[:size, :size] = within + np.kron(np.eye(4, k=-3), 4 / T * halving(n))
    rates[n - 1 : size : n, size] = k
    return absorbed(rates, t)


def in_fixed_cycles(n, cycles):
    counts, p, total = np.arange(n), np.eye(n)[0], 0.0
    for _ in range(cycles):
        total += p @ stats.poisson.sf(n - 1 - counts, 10)
        p = p @ stats.poisson.pmf(counts - counts[:, None], 10) @ halving(n)
    return total


def in_any_window(n, mean):
    """That a Poisson process has n points within some half of an interval (Naus 1982)."""
    count, tail = stats.poisson(mean), stats.poisson.sf(n - 1, mean)
    more = (n - 1) * count.pmf(n - 2) + (n - 1 - mean) * count.cdf(n - 3)
    return tail * (2 - tail) + count.pmf(n) * more


def by_late_bursts(n):
    """A Poisson number of geometric bursts, whose sum is negative binomial."""
    bursts = np.arange(1, 60)
    return stats.poisson.pmf(bursts, 2) @ stats.nbinom.sf(n - 1, bursts, 1 / 6)


FINISHED = 5 * integrate.quad(stats.gamma(4, scale=0.25).cdf, 0, 3)[0]
SIZER = "0 -> X, 10; L' = log(2) * L; L = 1; divide when L >= 2"
# The network, the event, the time, and the probability.
CASES = {
    "bursts": (BURSTS, "P >= 140", 5, lambda: by_bursts(140, 5)),
    "bursts in a volume": (
        BURSTS.set(volume=10.0, r=0.1),
        "P >= 13.95",
        5,
        lambda: by_bursts(140, 5),
    ),
    "delayed bursts": (
        "0 => 0, 1, then 0 -> geometric(5) P after 1",
        "P >= 180",
        3,
        lambda: by_late_bursts(180),
    ),
    "fixed delay": (
        "0 -> N, 5, then N -> M after 1",
        "M >= 32",
        3,
        lambda: stats.poisson.sf(31, 10),
    ),
    "fixed lifetime": (
        "0 -> N, 10, then N -> 0 after 1",
        "N >= 32",
        2,
        lambda: in_any_window(32, 10),
    ),
    "gamma delay": (
        "0 -> N, 5, then N -> M after gamma(1, 0.5)",
        "M >= 33",
        3,
        lambda: stats.poisson.sf(32, FINISHED),
    ),
    "gamma cycles": (GAMMA_CYCLES, "X >= 80", 6, lambda: in_four_stages(80, 6)),
    "fixed cycles": ("0 -> X, 10; divide after 1", "X >= 50", 4, lambda: in_fixed_cycles(50, 4)),
    "growth": (SIZER, "X >= 50", 4, lambda: in_fixed_cycles(50, 4)),
    "variation": (VARIED, "M >= 50", 1, lambda: by_variation(50)),
    "a draw": (
        "X -> 0, 0; X = 100; when t >= 1: X = binomial(X, 0.5)",
        "X <= 20",
        2,
        lambda: stats.binom.cdf(20, 100, 0.5),
    ),
    "a drawn start": ("X -> 0, 1; X ~ poisson(10)", "X >= 35", 1, lambda: stats.poisson.sf(34, 10)),
}


def estimate(case, key, **options):
    net, event, t_max, _ = CASES[case]
    net = parse(net) if isinstance(net, str) else net
    return mk.rare_event(net, event, t_max=t_max, key=key, **options)


@pytest.mark.parametrize(
    ("source", "tail", "exact"),
    [
        (distributions.Geometric(5.0), lambda x: x >= 130, (5 / 6) ** 130),
        (distributions.Poisson(10.0), lambda x: x >= 35, stats.poisson.sf(34, 10)),
        (distributions.Binomial(100.0, 0.5), lambda x: x <= 20, stats.binom.cdf(20, 100, 0.5)),
        (distributions.Gamma(1.0, 0.5), lambda x: x >= 8, stats.gamma.sf(32, 4)),
        (distributions.Normal(0.0, 2.0), lambda x: x <= -13, stats.norm.sf(6.5)),
    ],
)
def test_widened_draws_reach_far_tails_with_the_right_weight(source, tail, exact):
    draw = jax.jit(lambda source: widened(source, streams.seeds(KEY, np.arange(40_000)), True, 0.5))
    values, logs = map(np.asarray, draw(source))
    for weighted, expected in ((np.exp(logs) * tail(values), exact), (np.exp(logs), 1.0)):
        assert_within(weighted.mean(), stats.sem(weighted), expected, precision=0.1)


@pytest.mark.parametrize(
    ("text", "event", "possible"),
    [
        ("0 -> geometric(2) P, 1", "P >= 7", True),
        ("G -> G + geometric(2) P, 1", "P >= 7", False),
        ("A -> geometric(2) P, 1; A = 1", "P >= 7", True),
        ("A -> N, 1, then N -> M after 1; A = 3", "M >= 3", True),
        ("A -> N, 1, then N -> M after 1; A = 3", "M >= 4", False),
        ("0 => 0, 1, then 0 -> 2 M after 1", "M == 3", False),
        ("0 => 0, 1, then 0 -> poisson(1) M after 1", "M == 3", True),
        ("A -> 0, 1; A ~ poisson(5)", "A >= 9", True),
        ("A -> 0, 1; A ~ poisson(5)", "A >= 1", True),
        ("A -> 0, 1; L' = 1", "L >= 1", True),
    ],
)
def test_inspection_answers_only_where_it_is_certain(text, event, possible):
    def without_key():
        return mk.rare_event(parse(text), event, t_max=2.0, method=mk.Exact())

    if possible:
        with pytest.raises(mk.ModelError, match="has to be sampled"):
            without_key()
    else:
        assert (without_key().method, without_key().probability) == ("inspection", 0)


def test_what_is_refused():
    with pytest.raises(mk.ModelError, match="guided weighted SSA cannot take bursts"):
        estimate("bursts", KEY, method=mk.GuidedWSSA())
    with pytest.raises(mk.ModelError, match='cannot take "population"'):
        estimate("fixed cycles", KEY, sampling="population")
    with pytest.raises(mk.ModelError, match="fixed delay"):
        estimate("fixed lifetime", KEY, method=mk.MasterEquation())


@pytest.mark.slow
@pytest.mark.parametrize("case", sampled_in_ci(CASES, "bursts"))
def test_splitting_reaches_small_probabilities(case):
    found, exact = estimate(case, KEY, method=mk.Steered(), rtol=0.2), CASES[case][-1]()
    assert exact < 1e-6
    assert_within(found.probability, found.stderr, exact, precision=0.13)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["bursts", "variation", "fixed cycles", "a draw"])
def test_the_intervals_of_splitting_cover(case):
    keys, exact = jax.random.split(KEY, 10), CASES[case][-1]()
    found = [estimate(case, key, method=mk.Steered(), rtol=0.2) for key in keys]
    assert sum(x.interval[0] <= exact <= x.interval[1] for x in found) >= 8
    values = [x.probability for x in found]
    assert_within(np.mean(values), stats.sem(values), exact)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("net", "event", "t_max", "exact", "names"),
    [
        (BURSTS, "P >= 40", 5.0, lambda **p: by_bursts(40, 5.0, **p), ("b", "r")),
        (VARIED, "M >= 12", 1.0, lambda **p: by_variation(12, **p), ("m", "cv")),
        (GAMMA_CYCLES, "X >= 25", 2.0, lambda **p: in_four_stages(25, 2.0, **p), ("k", "T")),
    ],
)
@pytest.mark.parametrize("method", [None, mk.Exact(), mk.Steered()])
def test_values_and_gradients_by_each_method(method, net, event, t_max, exact, names):
    def log_p(values, method):
        changed = net.set(dict(zip(names, values, strict=True)))
        found = mk.rare_event(changed, event, t_max=t_max, key=KEY, method=method)
        return found.log_probability, found

    values = np.array([float(net[name]) for name in names])
    (_, found), slopes = jax.value_and_grad(log_p, has_aux=True)(values, method)
    expected = [
        math.log(exact(**{name: value * 1.00001}) / exact(**{name: value / 1.00001})) / 2e-5
        for name, value in zip(names, values, strict=True)
    ]
    solved = found.method == "master equation"
    assert_within(found.probability, found.stderr + solved * 1e-6 * exact(), exact())
    np.testing.assert_allclose(slopes * values, expected, 1e-4 if solved else 0.15)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_splitting_under_jit_and_the_gradient_of_a_fixed_delay():
    net = parse("0 -> N, k, then N -> M after tau; k = 5; tau = 1")

    def log_p(net):
        return mk.rare_event(net, "M >= 22", t_max=3.0, key=KEY, rtol=0.2).log_probability

    value, slopes = jax.jit(jax.value_and_grad(log_p))(net)
    tail = stats.poisson.sf(21, 10)
    assert value == pytest.approx(math.log(tail), abs=0.3)
    assert slopes.parameters["k"] == pytest.approx(2 * stats.poisson.pmf(21, 10) / tail, rel=0.05)
    assert np.isnan(slopes.parameters["tau"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_queues_grow_and_the_choice_keeps_their_length():
    net = parse("0 -> N, 20, then N -> M after 1")
    found = mk.rare_event(net, "N >= 25", t_max=1.0, key=KEY, method=mk.Exact(queue=15))
    assert_within(found.probability, found.stderr, stats.poisson.sf(24, 20))
    assert found.choice.queue >= 25


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_condition_on_a_growing_size():
    net = parse("0 -> X, 10; L' = L; L = 1")
    found = mk.rare_event(net, "X / L >= 5", t_max=3.0, key=KEY, method=mk.Exact())
    arrivals = np.random.default_rng(0).exponential(0.1, (200_000, 60)).cumsum(axis=1)
    chance = np.any(np.arange(1, 61) >= 5 * np.exp(arrivals), axis=1).mean()
    assert_within(found.probability, found.stderr, chance)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_weighted_firings_with_bursts():
    found = mk.rare_event(BURSTS, "P >= 50", t_max=5.0, key=KEY, method=mk.WSSA({"r": 1.3}))
    assert_within(found.probability, found.stderr, by_bursts(50, 5.0))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_check_catches_weighted_firings_that_miss_the_large_bursts():
    # One large burst is likelier than the many small firings that the bias favours.
    net = parse("0 -> P, k; 0 -> geometric(5) P, 1e-7; 0 -> Q, 100; k = 5")
    with pytest.raises(mk.UnreliableError, match="miss a route"):
        mk.rare_event(
            net, "P >= 25", t_max=1.0, key=KEY, method=mk.WSSA({"k": 6.0}), rtol=0.2, budget=3e8
        )
