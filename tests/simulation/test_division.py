"""Dividing cells, along a lineage and as a population."""

import math
import random

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_within, parse, poisson, sampled_in_ci

import mesokin as mk
from mesokin.process.status import Status

PROTEIN = parse("0 -> geometric(5) P, 10; divide after gamma(1, cv); cv = 1")
COPIED = "G -> G + M, 20; M -> 0, 2; when age >= 0.4: G = 2 * G; divide after 1: G = 1; G = 1"


def assert_statistics(runs, name, mean, variance, at=-1):
    assert_within(runs.mean[name][at], runs.stderr.mean[name][at], mean)
    assert_within(runs.variance[name][at], runs.stderr.variance[name][at], variance)


@pytest.mark.slow
def test_a_lineage_is_poisson_given_its_age():
    net = parse("0 -> P, 5; 0 -> Q, 8 * age; divide after 1", volume=3.0)
    runs = mk.simulate(net, [20.0, 20.25], key=KEY, n=10_000).counts()
    assert runs.values.names == ("P", "Q", "age")
    np.testing.assert_allclose(runs.mean["age"], [0, 0.25])
    assert_distributed(runs["P"][:, 0], poisson(15))
    assert_distributed(runs["P"][:, 1], poisson(15 * 1.25))
    assert_distributed(runs["Q"][:, 1], poisson(12 * (1 + 0.25**2)))


TABLE = {
    "lineage": {1: (100, 4100), 4: (81.25, 1354.688), 20: (76.25, 820.521)},
    "population": {1: (50, 1216.667), 4: (66.065, 980.863), 20: (70.892, 740.587)},
}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("sampling", TABLE)
def test_a_stable_protein_in_gamma_cycles(sampling):
    for stages, expected in TABLE[sampling].items():
        net = PROTEIN.set(cv=stages**-0.5)
        runs = mk.simulate(net, [30.0], key=KEY, n=20_000, sampling=sampling)
        assert_statistics(runs, "P", *expected)
        assert runs.effective_runs > 0.9 * runs.n


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_ages_of_a_fixed_cycle_and_replication():
    """Runs stay in step, so the long run is an average over one cycle."""
    ages = (np.arange(100) + 0.5) / 100
    runs = mk.simulate(parse(COPIED + "; 0 -> P, 50"), 20 + ages, key=KEY, n=40_000)
    counts = {name: np.asarray(runs[name]) for name in "MP"}
    cases = [(np.ones(100), 11.80764, 1.71582, 1 / 27), (2**-ages, 11.25610, 1.69331, 0.039094)]
    for weights, mean, fano, extra in cases:
        batches = {}
        for name, values in counts.items():
            first, second = ((values**p @ weights / weights.sum()).reshape(40, -1) for p in (1, 2))
            first, second = first.mean(axis=1), second.mean(axis=1)
            batches[name] = first, (second - first**2) / first
        found = np.array([*batches["M"], (batches["P"][1] - 1) / batches["P"][0]])
        for own, exact in zip(found, (mean, fano, extra), strict=True):
            assert_within(own.mean(), own.std(ddof=1) / 40**0.5, exact)


def tree(rng, end, cycle, threshold):
    """The count in every descendant of one cell, by Gillespie's method and none of the library.

    Molecules are started at the rate 10 / (1 + P / 20), appear after 0.3 and decay at 0.2.
    """
    cells, leaves = [(0.0, 0, [])], []
    while cells:
        t, count, waiting = cells.pop()
        division = t + cycle(rng)
        while count < threshold:
            start, decay = 10 / (1 + count / 20), 0.2 * count
            firing = t + rng.expovariate(start + decay)
            t = min(firing, division, end, *waiting[:1])
            if t in (division, end):
                break
            if t < firing:
                count, waiting = count + 1, waiting[1:]
            elif rng.random() * (start + decay) < start:
                waiting = [*waiting, t + 0.3]
            else:
                count -= 1
        if t == end:
            leaves.append(count)
            continue
        own = sum(rng.random() < 0.5 for _ in range(count))
        steps = [due for due in waiting if rng.random() < 0.5]
        cells += [(t, own, steps), (t, count - own, [x for x in waiting if x not in steps])]
    return leaves


SIGMA = math.log1p(0.8**2) ** 0.5
TREES = {
    "when P >= 10": (lambda _: math.inf, 10),
    "after lognormal(1, 0.8)": (lambda rng: rng.lognormvariate(-(SIGMA**2) / 2, SIGMA), math.inf),
    "after uniform(0.1, 2)": (lambda rng: rng.uniform(0.1, 2), math.inf),
}


@pytest.mark.slow
@pytest.mark.parametrize("division", sampled_in_ci(TREES, "when P >= 10"))
def test_a_population_is_that_of_whole_trees(division):
    text = f"0 => 0, 10 / (1 + P / 20), then 0 -> P after 0.3; P -> 0, 0.2; divide {division}"
    runs = mk.simulate(parse(text), [1.5, 4.0], key=KEY, n=50_000, sampling="population")
    rng = random.Random(0)
    for at, (end, number) in enumerate([(1.5, 10_000), (4.0, 3000)]):
        trees = [np.array(tree(rng, end, *TREES[division])) for _ in range(number)]
        cells, sizes = np.concatenate(trees), np.array(list(map(len, trees)))
        mean = cells.mean()
        found = [
            (runs.mean["P"], runs.stderr.mean["P"], lambda x: x),
            (runs.variance["P"], runs.stderr.variance["P"], lambda x, m=mean: (x - m) ** 2),
            (runs.probability("P <= 4"), 0.5 / runs.effective_runs**0.5, lambda x: x <= 4),
        ]
        for value, stderr, statistic in found:
            exact = statistic(cells).mean()
            residuals = np.array([statistic(x).sum() for x in trees]) - exact * sizes
            error = np.hypot(np.linalg.norm(residuals) / len(cells), stderr[at])
            assert_within(value[at], error, exact)


THRESHOLD = parse("0 -> P, 4; divide when P >= 4")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_population_s_standard_errors_are_the_scatter_between_keys():
    def run(key):
        runs = mk.simulate(THRESHOLD, [2.5], key=key, n=2000, sampling="population")
        return [(getattr(runs, x)["P"], getattr(runs.stderr, x)["P"]) for x in runs.stderr._fields]

    for values, errors in jax.jit(jax.vmap(run))(jax.random.split(KEY, 400)):
        np.testing.assert_allclose(np.sqrt(np.mean(errors**2)), values.std(), rtol=0.15)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_everything_that_a_population_gives_honours_its_weights():
    options = {"key": KEY, "n": 20_000, "sampling": "population"}
    runs = mk.simulate(THRESHOLD.set(volume=2.0), [1.0, 3.0], **options).counts()
    keep = mk.Streamed(histograms={"P": [0.0, 1.25, 9.0]})
    summary = mk.simulate(THRESHOLD.set(volume=2.0), [1.0, 3.0], keep=keep, **options).counts()
    for name in ("mean", "variance", "stderr", "effective_runs"):
        pairs = (jax.tree.leaves(getattr(x, name)) for x in (runs, summary))
        np.testing.assert_allclose(*pairs, rtol=1e-9)
    np.testing.assert_allclose(summary.histogram("P").fractions[:, 0], runs.probability("P <= 2"))

    paths, weights = runs.lineages
    np.testing.assert_allclose((paths["P"] * weights).sum(axis=0), runs.mean["P"])
    snapshots = [
        runs["P"].mean(axis=0),
        runs.to_dataframe()["P"].groupby("time").mean(),
        runs.to_xarray()["P"].mean("cell"),
    ]
    for means in snapshots:
        assert_within(means, runs.stderr.mean["P"], runs.mean["P"])
    assert abs(paths["P"].mean(axis=0) - runs.mean["P"]).max() > 8 * runs.stderr.mean["P"].max()
    assert "population" in repr(runs)
    assert len(runs.plot("P").lines) == 1
    with pytest.raises(mk.ModelError, match="other cells at each time"):
        runs.expect(lambda run: run["P"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_weights_that_have_collapsed_are_refused():
    def run(key):
        return mk.simulate(THRESHOLD, [1.0, 60.0], key=key, n=2000, sampling="population")

    with pytest.raises(mk.UnreliableError, match=r"at t = 60 .* divided far more often"):
        run(KEY)
    failed = jax.jit(run)(KEY)
    assert failed.status == Status.FEW_LINEAGES
    assert np.isnan(failed.mean["P"]).all()


def test_what_follows_one_cell_refuses_a_population():
    with pytest.raises(mk.ModelError, match="follows one cell"):
        mk.first_passage(PROTEIN, "P > 9", t_max=1.0, key=KEY, n=2, sampling="population")
    with pytest.raises(mk.ModelError, match="follows one cell"):
        mk.trajectory(PROTEIN, t_max=1.0, key=KEY, sampling="population")
    with pytest.raises(mk.ModelError, match="sampling is"):
        mk.simulate(PROTEIN, [1.0], key=KEY, sampling="tree")
    with pytest.raises(mk.ModelError, match="unknown name") as refusal:
        mk.simulate(PROTEIN, [1.0], key=KEY, keep="cycle")
    assert "#" not in str(refusal.value)
