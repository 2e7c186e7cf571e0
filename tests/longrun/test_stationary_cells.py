"""Stationary runs with bursts, delays, division and values that differ between cells."""

import math

import jax
import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from scipy import stats

import mesokin as mk
from mesokin.longrun import exact

exhaustive = pytest.mark.exhaustive
REPLICATING = parse(
    "G -> G + M, k; M -> 0, 2; k = 20; G = 1; T = 1\n"
    "when age >= 0.4 * T: G = 2 * G; divide after T: G = 1"
)
PROTEIN = "0 -> geometric(b) P, 10; b = 5; "
GAMMA_CYCLES = parse(PROTEIN + "divide after gamma(T, cv); T = 1; cv = 0.5")
# The same cycles, as N steps that the state counts.
COUNTED_CYCLES = parse(PROTEIN + "0 -> S, N / T; divide when S >= N: S = 0; N = 4; T = 1")
PROTEIN_MOMENTS = {
    "lineage": {1: (100, 4100), 4: (81.25, 1354.688), 20: (76.25, 820.521)},
    "population": {1: (50, 1216.667), 4: (66.065, 980.863), 20: (70.892, 740.587)},
}


def assert_at_rest(rest, name, precision=0.05, **expected):
    assert type(rest) is not exact.ExactStationary
    for statistic, value in expected.items():
        found, error = (getattr(x, statistic)[name] for x in (rest, rest.stderr))
        assert_within(found, error, value, precision=precision)


def assert_chances(rest, name, chances):
    for count, chance in chances.items():
        by_run = np.mean(np.asarray(rest.runs[name]) == count, axis=1)
        found = rest.probability(f"{name} == {count}")
        assert_within(found, stats.sem(by_run), chance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampling", "mean", "fano", "age", "doubled"),
    [
        ("lineage", 11.80764, 1.71582, 0.5, 0.6),
        ("population", 11.25610, 1.69331, 1 / math.log(2) - 1, 2**0.6 - 1),
    ],
)
def test_a_replicated_gene_in_fixed_cycles(sampling, mean, fano, age, doubled):
    rest = mk.stationary(REPLICATING, key=KEY, sampling=sampling)
    assert_at_rest(rest, "M", 0.01, mean=mean, fano=fano)
    assert_at_rest(rest, "age", 1e-3, mean=age)
    assert_within(rest.probability("G == 2"), rest.stderr.mean["G"], doubled, precision=1e-3)
    assert rest.cov("M", "M") == pytest.approx(rest.variance["M"])
    assert "#" not in repr(rest)
    with pytest.raises(mk.ModelError, match="a start cannot carry"):
        mk.simulate(REPLICATING, [1.0], key=KEY, start=rest)
    # Samples a whole cycle apart would all find the same age, if the runs were in step.
    aliased = mk.stationary(REPLICATING, key=KEY, sampling=sampling, timing=(12.0, 255.0))
    assert_at_rest(aliased, "M", mean=mean)


@pytest.mark.parametrize(
    ("text", "sampling", "message"),
    [
        ("divide after 1", None, "these cells divide, so pass sampling"),
        ("T ~ gamma(1, 0.1); divide after T", "population", "fastest cells take over"),
        ("0 -> P, k; k ~ gamma(1, 0.1); divide when P >= 9", "population", "k differs between"),
        ("divide after 1; when P >= t: P = 0", "lineage", "reads t, so the cells never"),
        ("divide when t >= 1", "lineage", "reads t, so the cells never"),
        ("L' = 1 - L", None, "cannot take rate rules"),
    ],
)
def test_cells_that_have_no_rest_are_refused(text, sampling, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.stationary(parse(PROTEIN + text), key=KEY, sampling=sampling)


@pytest.mark.slow
@exhaustive
def test_bursts():
    rest = mk.stationary(parse("0 -> geometric(5) P, 3; P -> 0, 1"), key=KEY)
    assert_at_rest(rest, "P", mean=15, fano=6)
    assert_chances(rest, "P", {n: stats.nbinom.pmf(n, 3, 1 / 6) for n in (5, 15)})
    rest = mk.stationary(parse("0 -> (n) P, 3; P -> 0, 1; n = 4; volume = 10"), key=KEY)
    assert_at_rest(rest, "P", mean=12, fano=2.5)
    rest = mk.stationary(parse("0 -> geometric(5) U, 1; U -> M, 2; M -> 0, 0.5"), key=KEY, n=1024)
    assert_at_rest(rest, "U", variance=15)
    assert_at_rest(rest, "M", variance=50)
    assert rest.cov("U", "M") == pytest.approx(10, abs=0.4)


@pytest.mark.slow
@exhaustive
def test_a_burst_that_no_run_sees_is_in_the_errors(monkeypatch):
    monkeypatch.setattr(exact, "_MOST_STATES", 1)
    rest = mk.stationary(parse("0 <-> P, 5, 1; 0 -> geometric(300) P, 2e-5"), key=KEY)
    assert_at_rest(rest, "P", 5.0, mean=5.006, variance=5.006 + 2e-5 * 300**2)


@pytest.mark.slow
@exhaustive
def test_fixed_lifetimes():
    bursts = parse("0 -> geometric(3.46) N, 0.0282, then N -> 0 after 130")
    rest = mk.stationary(bursts, key=KEY)
    assert_at_rest(rest, "N", mean=12.68436, fano=7.92)
    assert_chances(rest, "N", {0: 0.0581909})
    gene = parse("off <-> on, 0.6, 1.4; on -> on + N, 20, then N -> 0 after 2; off = 1")
    rest = mk.stationary(gene, key=KEY)
    assert_at_rest(rest, "N", mean=12, fano=11.564105)
    chances = (0.24141769, 0.03069006, 0.03009874, 0.02750031, 0.01052912)
    assert_chances(rest, "N", dict(zip((0, 1, 5, 10, 30), chances, strict=True)))


@pytest.mark.slow
@exhaustive
def test_delayed_feedback():
    net = parse("0 => 0, 400 / (1 + (X / 200)^4), then 0 -> X after tau; X -> 0, 1; tau = 0")
    for tau, fano in ((0.0, 0.333333), (0.3, 0.575055), (0.6, 0.990863)):
        delayed = net.set(tau=tau)
        rest = mk.stationary(delayed, key=KEY, timing=mk.stationary_timing(delayed))
        assert_at_rest(rest, "X", fano=fano)


@pytest.mark.slow
@exhaustive
def test_drawn_delays_of_molecules_that_also_decay():
    net = parse("0 -> N, 10, then N -> M after uniform(1, 3); N -> 0, 0.5; M -> 0, 1")
    arriving = math.exp(-0.5) - math.exp(-1.5)
    rest = mk.stationary(net, key=KEY)
    assert_at_rest(rest, "M", mean=10 * arriving, fano=1)
    assert_at_rest(rest, "N", mean=20 * (1 - arriving), fano=1)


@pytest.mark.slow
@exhaustive
def test_the_variance_has_the_spread_between_cells():
    net = parse("0 -> M, k; M -> 0, g; k ~ lognormal(10, 0.3); g = 1")
    assert_at_rest(mk.stationary(net, key=KEY, n=2048), "M", mean=10, variance=19)
    # Some of these cells settle five times more slowly than the average one.
    slow = mk.stationary(net.set(k=10.0, g="lognormal(1, 0.6)"), key=KEY, n=2048)
    assert_at_rest(slow, "M", mean=13.6)


@pytest.mark.slow
@exhaustive
def test_the_age_adds_noise_to_constant_production():
    net = parse("0 -> P, 100; divide after 1")
    for sampling, mean, added in (
        ("lineage", 150, 1 / 27),
        ("population", 100 / math.log(2), 1 - 2 * math.log(2) ** 2),
    ):
        rest = mk.stationary(net, key=KEY, sampling=sampling)
        assert_at_rest(rest, "P", 0.01, mean=mean, variance=mean + added * mean**2)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [pytest.param("lineage", marks=exhaustive), "population"])
@pytest.mark.parametrize("counted", [pytest.param(False, marks=exhaustive), True])
def test_a_stable_protein_in_cycles_of_stages(counted, sampling):
    for stages, (mean, variance) in PROTEIN_MOMENTS[sampling].items():
        net = COUNTED_CYCLES.set(N=stages) if counted else GAMMA_CYCLES.set(cv=stages**-0.5)
        rest = mk.stationary(net, key=KEY, sampling=sampling)
        assert_at_rest(rest, "P", mean=mean, variance=variance)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("net", [GAMMA_CYCLES.set(cv=1.0), COUNTED_CYCLES.set(N=1)])
def test_the_errors_of_a_population_are_honest_and_show_no_bias(net):
    scores = []
    for key in jax.random.split(KEY, 24):
        rest = mk.stationary(net, key=key, sampling="population", timing=(16.0, 40.0))
        found = np.array([rest["P"], rest.variance["P"]]) - PROTEIN_MOMENTS["population"][1]
        scores.append(found / np.array([rest.stderr.mean["P"], rest.stderr.variance["P"]]))
    assert np.abs(np.mean(scores, axis=0)).max() < 3.5 / 24**0.5
    np.testing.assert_allclose(np.std(scores, axis=0), 1, atol=0.45)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize(
    ("sampling", "mean", "fano", "size"),
    [
        ("lineage", 11.80764, 1.71582, 1 / math.log(2)),
        ("population", 11.2561, 1.69331, math.log(4)),
    ],
)
def test_cells_that_grow_in_step(sampling, mean, fano, size):
    net = parse(
        "G -> G + M, 20; M -> 0, 2; G = 1; L = 1; L' = log(2) * L\n"
        "when L >= 2^0.4: G = 2 * G; divide when L >= 2: G = 1"
    )
    rest = mk.stationary(net, key=KEY, sampling=sampling)
    assert_at_rest(rest, "M", 0.01, mean=mean, fano=fano)
    assert_at_rest(rest, "L", 1e-3, mean=size)


def whole_tree(rng, end):
    """P, G and L of all descendants of one cell. Bursts of P make it grow faster."""
    leaves, cells = [], [(0.0, 20, math.log(2 / (1 + rng.random())))]
    while cells:
        t, p, size = cells.pop()
        while True:
            genes, growth = 1 + (size >= math.log(1.5)), 0.2 + 0.025 * p
            threshold = math.log(2 if genes == 2 else 1.5)
            burst, grown = rng.exponential(1 / (2 * genes)), (threshold - size) / growth
            if t + min(burst, grown) > end:
                leaves.append((p, genes, math.exp(size + growth * (end - t))))
                break
            t += min(burst, grown)
            if burst < grown:
                p, size = p + rng.geometric(1 / 6) - 1, size + growth * burst
            elif genes == 1:
                size = threshold
            else:
                first = rng.binomial(p, 0.5)
                cells += [(t, first, 0.0), (t, p - first, 0.0)]
                break
    return np.array(leaves)


@pytest.mark.slow
@exhaustive
def test_a_population_whose_growth_follows_its_state_is_that_of_whole_trees():
    net = parse(
        "G -> G + geometric(5) P, 2; G = 1; L = 1; L' = (0.2 + 0.025 * P) * L\n"
        "when L >= 1.5: G = 2 * G; divide when L >= 2: G = 1"
    )
    rng = np.random.default_rng(0)
    trees = [whole_tree(rng, 10.0) for _ in range(200)]
    cells = np.concatenate(trees)
    rest, lineage = (mk.stationary(net, key=KEY, sampling=x) for x in ("population", "lineage"))
    for i, name in enumerate("PGL"):
        mean, variance = cells[:, i].mean(), cells[:, i].var()
        for statistic, value, deviation in (
            ("mean", mean, lambda x, mean=mean: x - mean),
            ("variance", variance, lambda x, m=mean, v=variance: (x - m) ** 2 - v),
        ):
            own = np.linalg.norm([deviation(tree[:, i]).sum() for tree in trees]) / len(cells)
            error = np.hypot(own, getattr(rest.stderr, statistic)[name])
            assert_within(getattr(rest, statistic)[name], error, value, precision=0.015)
    assert lineage["L"] - rest["L"] > 20 * rest.stderr.mean["L"]


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("cycle", ["divide after 1", "divide when age >= 1"])
def test_a_population_with_delays_and_rates_of_its_own(cycle):
    net = parse(f"0 -> N, k, then N -> M after 2; k ~ gamma(10, 0.2); {cycle}")
    rest = mk.stationary(net, key=KEY, sampling="population")
    # The population grows at the rate ln 2, which dilutes all that a cell holds.
    assert_at_rest(rest, "N", mean=7.5 / math.log(2))
    assert_at_rest(rest, "M", mean=2.5 / math.log(2))


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize(
    "text",
    [
        "0 => P, 10 + 400 * P^4 / (150^4 + P^4); divide after 1",
        "0 => 0, 10 + 400 * P^4 / (150^4 + P^4), then 0 -> P after 1; P -> 0, 1",
    ],
)
def test_a_switch_that_runs_do_not_cross_is_noticed(text, monkeypatch):
    monkeypatch.setattr(exact, "_MOST_STATES", 1)
    net, options = parse(text), {"key": KEY, "sampling": "lineage", "timing": (12.0, 40.0)}
    with pytest.raises(mk.UnreliableError, match="do not mix between the network's 2 stable"):
        mk.stationary(net, **options)
    hidden = jax.jit(lambda net: mk.stationary(net, **options))(net)
    assert hidden.status == mk.Status.SEVERAL_STATES


@pytest.mark.slow
@exhaustive
def test_a_gene_that_is_seldom_on_has_no_error_bar():
    net = parse("off <-> on, 1e-4, 1; on -> on + N, 50, then N -> 0 after uniform(1, 2); off = 1")
    assert mk.stationary(net, key=KEY, timing=(10.0, 40.0)).stderr.mean["N"] == np.inf


@pytest.mark.slow
@exhaustive
def test_the_master_equation_answers_for_dividing_cells_whose_gene_is_seldom_on():
    net = parse(
        "off <-> on, 1e-4, 1; on -> on + M, 20; M -> 0, 1; off = 1\n"
        "divide after gamma(1, 0.5): on = 0, off = 1"
    )
    rest = mk.stationary(net, key=KEY, sampling="population")
    assert "Solved exactly, since rare states" in repr(rest.counts())
    np.testing.assert_allclose(rest["M"], mk.lna(net, sampling="population")["M"], 1e-4)
    with pytest.raises(mk.ModelError, match="age is not given by the master equation"):
        rest["age"]


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("counted", [False, True])
def test_gradients_of_a_population_under_transforms(counted):
    net = COUNTED_CYCLES if counted else GAMMA_CYCLES

    def mean(values, key):
        changed = net.set(b=values[0], T=values[1])
        return mk.stationary(changed, key=key, sampling="population", timing=(8.0, 10.0))["P"]

    keys = jax.random.split(KEY, 16)
    run = jax.jit(jax.vmap(jax.value_and_grad(mean), (None, 0)))
    found = np.column_stack(run(np.array([5.0, 1.0]), keys))
    # The mean is in proportion to both the burst size and the cycle.
    expected = 66.065 * np.array([1, 1 / 5, 1])
    assert_within(found.mean(axis=0), stats.sem(found), expected, precision=0.06)


@pytest.mark.slow
@exhaustive
def test_a_fixed_cycle_has_no_sampled_gradient_in_a_population():
    def mean(net):
        return mk.stationary(net, key=KEY, n=2048, sampling="population")["M"]

    slopes = jax.grad(mean)(REPLICATING).parameters
    assert np.isnan(slopes["T"])
    assert slopes["k"] == pytest.approx(11.2561 / 20, rel=0.15)
