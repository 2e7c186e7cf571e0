import types

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, sparse, special, stats

import mesokin as mk

BURSTY = mk.Network.parse("0 -> geometric(b) M, k; M -> 0, 1; k = 1; b = 2")
TWO_STATES = mk.Network.parse(
    "off <-> on, kon, koff; on -> on + M, rate; M -> 0, 1; off = 1; kon = 1; koff = 2; rate = 50"
)
AT_REST = {"method": mk.MasterEquation(), "start": "stationary"}
# The fall of the log-likelihood at the end of a 95% interval.
DROP = stats.chi2.ppf(0.95, 1) / 2


def fit_bursts(counts, **options):
    return mk.fit_each(BURSTY, "M", counts, **{"free": ["k", "b"], **AT_REST, **options})


def negative_binomial(counts, k, b):
    return np.nansum(stats.nbinom.logpmf(counts, k, 1 / (1 + b)))


def beta_poisson(counts, kon, koff, rate):
    """By Kummer's function, as a sum of positive terms."""
    values, cells = np.unique(counts, return_counts=True)
    n, j = values[:, None], np.arange(int(rate + 12 * rate**0.5 + 50))
    logs = (n + j) * np.log(rate) - rate - special.gammaln(n + 1) - special.gammaln(j + 1)
    logs += special.betaln(kon + n, koff + j) - special.betaln(kon, koff)
    return cells @ special.logsumexp(logs, axis=1)


def highest(function, start):
    found = optimize.minimize(lambda x: -function(*np.exp(x)), np.log(start), method="Nelder-Mead")
    return -found.fun


def bursty_counts(genes):
    return np.random.default_rng(0).negative_binomial(1.5, 0.6, (250, genes))


def test_a_table_with_good_and_bad_genes():
    table = pd.DataFrame(bursty_counts(2), columns=["good", "=cmd()"])
    good, first = table["good"], table.index == 0
    bad = {
        "all zero": 0,
        "too many states": good.mask(first, 10**6),
        "negative counts": good - 1,
        "fractional counts": good / 2,
        "all missing": np.nan,
        "infinite counts": good.mask(first, np.inf),
        "not numbers": good.astype(object).mask(first, "n/a"),
    }
    table = table.assign(
        barcode="ACGT", gaps=good.astype("Int64").mask(table.index % 3 == 0), **bad
    )
    fits = fit_bursts(table, capture=0.25)
    rows = fits.to_dataframe()

    assert list(fits) == ["good", "=cmd()", "gaps", *bad]
    for cause in bad:
        assert fits[cause]["status"].startswith(cause)
        assert rows.loc[cause, ["k", "k_low", "log_likelihood"]].isna().all()
    for gene in ("good", "=cmd()", "gaps"):
        row, counts = fits[gene], table[gene].to_numpy(float, na_value=np.nan)

        def exact(k, b, counts=counts):
            return negative_binomial(counts, k, 0.25 * b)

        assert row["status"] == "ok"
        assert row["log_likelihood"] == pytest.approx(exact(row["k"], row["b"]), abs=1e-4)
        assert row["log_likelihood"] == pytest.approx(highest(exact, [1, 1]), abs=1e-4)
        for end in (row["k_low"], row["k_high"]):
            fall = row["log_likelihood"] - highest(lambda b, end=end: exact(end, b), [1])
            assert fall == pytest.approx(DROP, abs=0.03)
    assert fits.network("good")["b"] == fits["good"]["b"]
    assert "'=cmd()" in rows.to_csv()
    assert "barcode" in repr(fits)
    assert "#" not in repr(fits)
    assert [ax.get_ylabel() for ax in fits.plot().axes] == ["k", "b"]
    plt.close("all")
    with pytest.raises(mk.UnknownNameError, match="did you mean 'good'"):
        fits["Good"]
    with pytest.raises(mk.ModelError, match="all zero"):
        fits.network("all zero")


def test_every_kind_of_table_gives_the_same_fits():
    counts = bursty_counts(2)
    annotated = types.SimpleNamespace(
        X=sparse.csr_matrix(counts.astype(np.float32)),
        obs=pd.DataFrame({"efficiency": np.full(len(counts), 0.25)}),
        var_names=pd.Index(["a", "b"]),
    )
    expected = fit_bursts(counts, capture=0.25).to_dataframe()
    found = fit_bursts(annotated, capture="efficiency").to_dataframe()

    assert list(found.index) == ["a", "b"]
    pd.testing.assert_frame_equal(found.set_axis(expected.index), expected)
    alone = fit_bursts(sparse.coo_array(counts[:, 1:]), capture=0.25)
    assert alone[0]["k_high"] == pytest.approx(expected["k_high"][1], rel=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": np.ones(5)}, "cells by genes"),
        ({"counts": pd.DataFrame({"barcode": ["A"]})}, "nothing to fit"),
        ({"capture": 10}, "up to 1"),
        ({"capture": [0.1, 0.2]}, "each of the 5 cells"),
        ({"capture": "size"}, "unknown column"),
        ({"capture": pd.Series(0.1, list("abcde"))}, "other labels"),
        ({"times": [0, 1, 2, 3, np.nan]}, "needs a time"),
        ({"start": None}, "stationary"),
        ({"start": None, "times": [-1, 1, 2, 3, 4]}, "before t = 0"),
        ({"method": mk.LNA()}, "MasterEquation"),
        ({"free": ["burst"]}, "unknown parameter"),
        ({"level": 95}, "between 0 and 1"),
    ],
)
def test_a_slip_in_the_call_is_named(options, message):
    with pytest.raises(mk.ModelError, match=message):
        fit_bursts(**{"counts": pd.DataFrame(np.ones((5, 2))), **options})


@pytest.mark.slow
def test_intervals_of_two_state_genes_are_honest():
    rng, genes = np.random.default_rng(1), 300
    ranges = {"kon": (0.5, 3), "koff": (0.5, 20), "rate": (80, 200)}
    truth = pd.DataFrame({k: np.exp(rng.uniform(*np.log(x), genes)) for k, x in ranges.items()})
    counts = rng.poisson(
        0.1 * truth.rate.to_numpy() * rng.beta(truth.kon, truth.koff, (200, genes))
    )
    fits = mk.fit_each(TWO_STATES, "M", counts, free=list(ranges), capture=0.1, **AT_REST)
    rows = fits.to_dataframe()

    for name in ranges:
        held = truth[name].between(rows[f"{name}_low"], rows[f"{name}_high"])
        assert 0.95 - 3 * (0.95 * 0.05 / genes) ** 0.5 < held.mean() < 0.995
    bursty = rows[rows.status.str.startswith("burst size only")]
    assert len(bursty) > 50
    assert set(bursty.combination) == {"rate / koff"}
    assert np.isinf(bursty[["koff_high", "rate_high"]]).all(axis=None)
    sizes = (truth.rate / truth.koff)[bursty.index]
    assert sizes.between(bursty.combination_low, bursty.combination_high).mean() > 0.9

    for gene, row in rows[rows.status == "ok"].head(3).iterrows():

        def exact(kon, koff, rate, gene=gene):
            return beta_poisson(counts[:, gene], kon, koff, 0.1 * rate)

        assert row.log_likelihood == pytest.approx(exact(row.kon, row.koff, row.rate), abs=2e-3)
        assert row.log_likelihood > highest(exact, truth.loc[gene]) - 2e-3
        at_end = highest(lambda a, b, row=row: exact(a, row.koff_low, b), [row.kon, row.rate])
        assert row.log_likelihood - at_end == pytest.approx(DROP, abs=0.03)
    # A side is open just where the limit of a negative binomial fits too.
    for gene, row in rows.head(40).iterrows():
        limit = highest(lambda k, b, gene=gene: negative_binomial(counts[:, gene], k, b), [1, 1])
        assert row.log_likelihood > limit - 2e-3
        if abs(row.log_likelihood - limit - DROP) > 0.03:
            assert (row.koff_high == np.inf) == (row.log_likelihood - limit < DROP)


@pytest.mark.slow
def test_a_stimulus_with_a_time_and_a_capture_for_each_cell():
    net = mk.Network.parse(
        "0 -> M, k; M -> 0, d; when t >= 1: k = k * fold; k = 3; d = 1; fold = 2"
    )
    rng, times = np.random.default_rng(2), np.repeat([4.0, -1, 1.5, 2, 0.5], 50)
    capture = rng.uniform(0.1, 0.5, len(times))

    def mean(k, d, fold):
        return capture * k / d * (1 + (fold - 1) * -np.expm1(-d * np.maximum(times - 1, 0)))

    table = pd.DataFrame({"gene": rng.poisson(mean(4, 1, 3)), "time": times, "size": capture})
    options = {"free": ["k", "d", "fold"], "capture": "size", "bounds": {"d": (0.2, 5)}, **AT_REST}
    fits = mk.fit_each(net, "M", table, **options)
    row = fits["gene"]

    def exact(*values):
        return stats.poisson.logpmf(table.gene, mean(*values)).sum()

    assert list(fits) == ["gene"]
    assert row.log_likelihood == pytest.approx(exact(row.k, row.d, row.fold), abs=2e-3)
    assert row.log_likelihood == pytest.approx(highest(exact, [4, 1, 3]), abs=2e-3)
    at_end = highest(lambda k, d: exact(k, d, row.fold_high), [row.k, row.d])
    assert row.log_likelihood - at_end == pytest.approx(DROP, abs=0.05)
    with pytest.raises(mk.ModelError, match="pass times="):
        mk.fit_each(net, "M", table.drop(columns="time"), **options)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("text", "start"),
    [
        # Capture may not be moved into the making of what acts back, or was there at the start.
        ("0 => M, 1 + k * M^2 / (25 + M^2); M -> 0, d", "stationary"),
        ("0 -> M, k; 2 M -> 0, d / 10", "stationary"),
        ("0 -> M, k; M -> 0, d; M = 12", None),
        ("0 -> U, k; U -> M, 2; M -> 0, 1; M -> M + P, 3; P -> 0, 1; 0 -> 2 U, d", "stationary"),
        ("off -> on + M, k; on -> off, d; M -> 0, 0.1; off = 1", "stationary"),
        ("0 -> geometric(d) M, k * (1 + 3 * exp(-t) * (t > 0)); M -> 0, 1", "stationary"),
        ("0 -> M, k * (1 + 40 * exp(-((t - 1.7) / 0.02)^2)); M -> 0, d", None),
        ("0 -> M, 5 * (t > d / 2); M -> 0, k / 5; volume = 2", None),
        ("0 => M, k * (1 - M / 8); M -> 0, d", "stationary"),
        # These go through the likelihood of `fit`.
        ("0 -> poisson(d) M, k; M -> 0, 1", "stationary"),
        ("0 -> poisson(3 * d) M, k / 3; M -> 0, 1", "stationary"),
        ("0 -> M, k; M -> 0, 1; when t >= 1: M = M + 3; 0 -> 2 M, d", None),
    ],
)
def test_other_networks_reach_the_optimum_of_fit(text, start):
    net, times = mk.Network.parse(f"{text}; k = 5; d = 1"), np.array([0.3, 1.0, 2.0])
    volume = float(net.volume)
    seen = mk.Observation({"y": f"{volume} * M"}, noise="binomial", probability=0.6)
    design = mk.Data(times.repeat(150), {"y": np.zeros(450)}, replicates=True)
    options = {"method": mk.MasterEquation(), "start": start}
    data = mk.likelihood(net, seen, design, **options).sample(key=jax.random.key(0))
    expected = mk.fit(net, seen, data, free=["k", "d"], **options)
    counts, times = np.asarray(data["y"]).reshape(-1, 1), np.ravel(data.ts)
    row = mk.fit_each(net, "M", counts, free=["k", "d"], times=times, capture=0.6, **options)[0]

    assert row.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)
    np.testing.assert_allclose([row.k_low, row.k_high], expected.interval["k"], rtol=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_mode_beyond_a_valley_is_not_missed():
    """Few molecules fit a low mode well, unless the cells would all end in the high one."""
    net = mk.Network.parse("0 => M, k + 400 * M^8 / (60^8 + M^8); M -> 0, 1; k = 5")
    counts = np.random.default_rng(3).poisson(5, (100, 1))
    row = mk.fit_each(net, "M", counts, free="k", **AT_REST)[0]

    assert not row.log_likelihood > stats.poisson.logpmf(counts, counts.mean()).sum() - 10


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_prior_joins_the_likelihood_and_a_bound_ends_an_interval():
    counts = bursty_counts(1)[:, 0]
    row = fit_bursts(counts[:, None], priors={"k": dist.LogNormal(1.0, 0.1)})[0]

    def posterior(k, b):
        return negative_binomial(counts, k, b) + stats.lognorm.logpdf(k, 0.1, scale=np.e)

    assert posterior(row.k, row.b) == pytest.approx(highest(posterior, [2, 1]), abs=1e-4)
    assert row.log_likelihood == pytest.approx(negative_binomial(counts, row.k, row.b), abs=1e-4)
    row = fit_bursts(counts[:, None], bounds={"k": (3, 10)})[0]
    assert (row.k, row.k_low, row.status) == (pytest.approx(3), 3, "undetermined: k")
    assert 3 < row.k_high < 10
