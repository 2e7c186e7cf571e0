"""Delayed steps and delayed events."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_moments, assert_within, parse, poisson
from scipy import integrate, stats

import mesokin as mk
from mesokin.process.status import Status

NASCENT = parse("off <-> on, 0.6, 1.4; on -> on + N, 20, then N -> 0 after 2; off = 1")


def test_nascent_rna_has_the_counts_of_a_gene_with_no_decay():
    runs = mk.simulate(NASCENT, [12.0], key=KEY, n=40_000)
    assert_moments(runs, "N", 12, 12 * 11.564105)
    exact = np.array([0.24141769, 0.03069006, 0.03009874, 0.02750031, 0.01052912])
    found = np.mean(np.asarray(runs["N"]) == [0, 1, 5, 10, 30], axis=0)
    assert_within(found, np.sqrt(exact / runs.n), exact)


@pytest.mark.slow
def test_a_queue_grows_in_a_plain_call_and_fails_under_jit_with_no_run_depending_on_it():
    def run(key, queue):
        return mk.simulate(NASCENT, [12.0], key=key, n=100, method=mk.Exact(queue=queue))

    ample = mk.simulate(NASCENT, [12.0], key=KEY, n=300)
    np.testing.assert_array_equal(run(KEY, 15)["N"], ample["N"][:100])
    cramped = jax.jit(run, static_argnums=1)(KEY, 15)
    assert cramped.status == Status.QUEUE_FULL
    assert np.isnan(cramped.mean["N"]).all()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("delay", ["1", "gamma(1, 0.5)"])
def test_a_queue_holds_far_more_than_its_first_room(delay):
    net = parse(f"0 -> N, 20000, then N -> M after {delay}")
    runs = mk.simulate(net, [4.0], key=KEY, n=40)
    np.testing.assert_array_equal((runs["N"] + runs["M"])[:, 0], runs.firings)
    assert_within(runs.mean["N"], (20000 / 40) ** 0.5, 20000)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_molecule_of_a_burst_takes_its_own_step():
    net = parse("""
        0 -> geometric(3.46) N, 0.0282, then N -> 0 after 130
        0 -> geometric(4) A, 0.05, then A -> 0 after gamma(20, 1)
        0 -> 4 B + 2 C, 0.05, then 2 B + C -> poisson(3) D after 10
    """)
    runs = mk.simulate(net, [300.0], key=KEY, n=100_000)
    assert_moments(runs, "N", 12.68436, 12.68436 * 7.92)
    assert_within(runs.probability("N == 0"), (0.058 / runs.n) ** 0.5, 0.0581909)
    assert_distributed(runs["A"][:, 0], stats.nbinom.pmf(np.arange(200), 1, 1 / 5))
    assert_distributed(runs["B"][:, 0] / 4, poisson(0.5))
    assert_moments(runs, "D", 14.5 * 6, 14.5 * (6 + 36))


DELAYS = {
    "1.5": stats.uniform(1.5, 1e-12),
    "gamma(1.5, 0.5)": stats.gamma(4, scale=1.5 / 4),
    "uniform(1, 2)": stats.uniform(1, 1),
    "normal(1.5, 0.1)": stats.norm(1.5, 0.1),
}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("delay", "sparse"),
    [("1.5", False), ("gamma(1.5, 0.5)", False), *((delay, True) for delay in DELAYS)],
)
def test_a_molecule_that_is_consumed_or_lost_at_division_takes_its_step(delay, sparse):
    """Molecules are independent here, so every count is Poisson, but for the ten at the start."""
    net = parse(f"""
        0 -> N, 30, then N -> M after {delay}; N -> 0, 0.4; N = 10
        0 -> 0, 20, then 0 -> X after {delay}; divide after 2
    """)
    runs, end = mk.simulate(net, [3.0], key=KEY, n=20_000, method=mk.Exact(sparse)), 3.0

    def over_starts(chance):
        pieces = [(0, 1.5, 0.5), (1.5, 2, 0.5), (2, end, 1.0)]
        return sum(share * integrate.quad(chance, a, b)[0] for a, b, share in pieces)

    law = DELAYS[delay]
    lengths = law.ppf((np.arange(20_000) + 0.5) / 20_000)
    waiting = 30 * over_starts(lambda s: law.sf(end - s) * np.exp(-0.4 * (end - s)))
    starts = np.minimum(np.maximum(end - lengths, 0), 2) / 2 + np.maximum(end - lengths - 2, 0)
    kept = np.exp(-0.4 * end) / 2
    assert_moments(runs, "N", waiting + 10 * kept, waiting + 10 * kept * (1 - kept))
    assert_distributed(runs["M"][:, 0], poisson(30 * np.mean(starts * np.exp(-0.4 * lengths))))
    assert_distributed(runs["X"][:, 0], poisson(20 * starts.mean()))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_reactions_can_make_one_waiting_species():
    net = parse("""
        0 -> N, 10, then N -> A after 2; 0 -> N, 20, then N -> B after gamma(1, 1); N -> 0, 0.5
    """)
    runs = mk.simulate(net, [10.0], key=KEY, n=20_000)
    assert_distributed(runs["N"][:, 0], poisson(20 * (1 - np.exp(-1)) + 20 / 1.5))
    assert_distributed(runs["A"][:, 0], poisson(80 * np.exp(-1)))
    assert_distributed(runs["B"][:, 0], poisson(20 / 1.5 * (10 - 1 / 1.5)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_delayed_feedback_has_the_noise_of_its_linear_theory_in_a_large_volume():
    net = parse(
        "0 => 0, 400 / (1 + (X / 200)^4), then 0 -> X after tau; X -> 0, 1; X = 200; tau = 0",
        volume=20.0,
    )
    for tau, fano in [(0.0, 0.333333), (0.3, 0.575055), (0.6, 0.990863)]:
        runs = mk.simulate(net.set(tau=tau), [25.0], key=KEY, n=2500)
        assert_within(runs.fano["X"], runs.stderr.fano["X"], fano)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_delay_is_computed_when_its_step_starts_and_passages_see_completions():
    net = parse("G -> N, 1000, then N -> M after 3 * G; G = 2")
    path = mk.trajectory(net, t_max=10.0, key=KEY)
    np.testing.assert_array_equal(path.reactions, [-1, 0, 0, -1, -1])
    np.testing.assert_allclose(path.ts[3:], [path.ts[2] + 3, path.ts[1] + 6])
    passage = mk.first_passage(net, "M >= 1", t_max=10.0, key=KEY, n=1)
    np.testing.assert_allclose(passage.times, path.ts[3])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_negative_delay_is_an_error():
    with pytest.raises(mk.SolveError, match="came out negative"):
        mk.simulate(parse("0 -> N, 5, then N -> 0 after normal(1, 1)"), [9.0], key=KEY, n=9)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", [mk.Exact(), mk.TauLeap()])
def test_delayed_events_fire_on_time_unless_cancelled(method):
    net = parse("""
        A -> B, 1; B -> 0, 2; A = 1; species Fired, Lasted, Late; 0 -> C, k; k = 5
        when B >= 1, delay = 0.5: Fired = 1
        when B >= 1, delay = 0.5, persistent = false: Lasted = 1
        when t >= 0.25, delay = 0.5, values_at_trigger = true: Late = t, k = 0
    """)
    runs, entered = mk.simulate(net, [0.7, 2.0], key=KEY, n=20_000, method=method), 1 - np.exp(-1.5)
    assert_moments(runs, "Fired", entered)
    assert_moments(runs, "Lasted", entered * np.exp(-1))
    np.testing.assert_allclose(runs.mean["Late"], [0, 0.25])
    assert_distributed(runs["C"][:, 1], poisson(3.75))
