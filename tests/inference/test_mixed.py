"""Cells with values of their own, against integrals that SciPy works out."""

import jax
import numpy as np
import pytest
from helpers import KEY, parse, sampled_in_ci
from scipy import integrate, special, stats

import mesokin as mk

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
TS, SD, ODE = np.array([0.5, 1.0, 2.0, 3.0, 5.0]), 1.5, {"method": mk.RateEquations()}
SEEN, BIRTH_DEATH = mk.Observation("X", sd=SD), "0 -> X, k; X -> 0, g; g = 0.5"
RISE = 2 * (1 - np.exp(-TS / 2))
LINEAR = parse(f"{BIRTH_DEATH}; k ~ normal(mean, spread); mean = 20; spread = 3")


def lognormal(mean, cv):
    return stats.lognorm(np.log1p(cv**2) ** 0.5, scale=mean / (1 + cv**2) ** 0.5)


def courses(law, cells):
    rng = np.random.default_rng(0)
    return rng.normal(law.rvs((cells, 1), rng) * RISE, SD)


def linear_model(ys, mean, spread):
    """With a normal rate, the course of a cell is a multivariate normal draw."""
    covariance = spread**2 * np.outer(RISE, RISE) + SD**2 * np.eye(len(TS))
    return stats.multivariate_normal(mean * RISE, covariance).logpdf(ys).sum()


def integrated(log_likelihoods, law, points=4001):
    """Over a fine grid of the values of `law`, which are a first axis of `log_likelihoods`."""
    scores = np.linspace(-7, 7, points)
    logs = log_likelihoods(law.ppf(stats.norm.cdf(scores)))
    weights = stats.norm.pdf(scores) * (scores[1] - scores[0])
    return special.logsumexp(logs, axis=0, b=weights[:, None]).sum()


@pytest.fixture(scope="module")
def linear():
    ys = courses(stats.norm(20, 3), 25)
    free = ["mean", "spread"]
    return ys, mk.fit(LINEAR.set(mean=15, spread=5), SEEN, mk.Data(TS, {"X": ys}), free=free, **ODE)


@slow
def test_a_linear_mixed_model_has_its_closed_form(linear):
    ys, fit = linear
    own, variance = ys @ RISE / (RISE @ RISE), SD**2 / (RISE @ RISE)
    mean, spread = own.mean(), (own.var() - variance) ** 0.5
    trust = spread**2 / (spread**2 + variance)

    np.testing.assert_allclose([fit["mean"], fit["spread"]], [mean, spread], 1e-4)
    np.testing.assert_allclose(fit.log_likelihood, linear_model(ys, mean, spread), 1e-6)
    np.testing.assert_allclose(fit.stderr["mean"], own.std() / 5, 1e-2)
    np.testing.assert_allclose(fit.cells["k"], mean + trust * (own - mean), 1e-4)
    np.testing.assert_allclose(fit.cells.stderr["k"], (trust * variance) ** 0.5, 1e-2)
    assert list(fit.cells.to_dataframe()) == ["k", "k_stderr"]
    assert fit.check().ok
    assert "Each of 25 cells has its own k" in repr(fit)


@slow
@exhaustive
def test_a_mixed_fit_is_drawn_and_saved(linear, tmp_path):
    fit = linear[1]
    mk.save(fit, tmp_path / "fit.json")
    again = mk.load(tmp_path / "fit.json")

    assert again.converged
    np.testing.assert_allclose(again.cells["k"], fit.cells["k"])
    assert all(x.axes for x in (fit.plot(), fit.plot_residuals(), fit.cells.plot()))


@slow
@exhaustive
def test_the_likelihood_composes_with_transforms(linear):
    ys, fit = linear
    spreads = np.array([2.0, 4.0])
    each = jax.jit(jax.vmap(jax.value_and_grad(lambda x: fit.likelihood({"spread": x}))))(spreads)
    exact = np.array([[linear_model(ys, 15, x + h) for x in spreads] for h in (-1e-4, 0, 1e-4)])

    np.testing.assert_allclose(each[0], exact[1], 1e-5)
    np.testing.assert_allclose(each[1], (exact[2] - exact[0]) / 2e-4, 1e-4)


@slow
@exhaustive
def test_the_information_of_a_linear_mixed_model():
    design = mk.Data(TS, {"X": np.full((2, len(TS)), np.nan)})
    variance = 9 + SD**2 / (RISE @ RISE)
    for plan, n in ((design, 20), (TS, 40)):
        found = mk.fisher_information(LINEAR, SEEN, plan, n=n, free=["mean", "spread"], **ODE)
        # From 2,000 simulated cells, a score's variance errs by 3%, and that of a spread by 8%.
        np.testing.assert_allclose(found.matrix[0, 0], 40 / variance, 0.1)
        np.testing.assert_allclose(found.matrix[1, 1], 40 * 18 / variance**2, 0.25)


@slow
@exhaustive
def test_the_posterior_of_a_linear_mixed_model():
    ys, priors = courses(stats.norm(20, 3), 4), {"mean": (5.0, 35.0)}
    options = {"key": KEY, "warmup": 100, "draws": 300, **ODE}
    found = mk.posterior(LINEAR, SEEN, mk.Data(TS, {"X": ys}), priors=priors, **options)
    sd = ((9 + SD**2 / (RISE @ RISE)) / 4) ** 0.5
    error = sd / found.ess["mean"] ** 0.5

    assert abs(found.mean["mean"] - (ys @ RISE).mean() / (RISE @ RISE)) < 4 * error < sd / 3
    assert abs(found.sd["mean"] - sd) < 4 * error


LAWS = {
    "lognormal(20, 0.6)": lognormal(20, 0.6),
    "gamma(20, 0.5)": stats.gamma(4, scale=5),
    "uniform(10, 30)": stats.uniform(10, 20),
}


@slow
@pytest.mark.parametrize("draw", sampled_in_ci(LAWS))
def test_each_law_is_integrated_out(draw):
    ys = courses(LAWS[draw], 12)
    ys[0, 1:], ys[1, 2] = np.nan, np.nan
    found = mk.likelihood(parse(f"{BIRTH_DEATH}; k ~ {draw}"), SEEN, mk.Data(TS, {"X": ys}), **ODE)

    def given(k):
        return np.nansum(stats.norm.logpdf(ys, k[:, None, None] * RISE, SD), axis=2)

    assert found() == pytest.approx(integrated(given, LAWS[draw]), abs=12 * 2e-3)


@slow
@exhaustive
def test_an_onset_and_an_amount_with_kinks_and_several_modes():
    net = parse(
        "M -> M + X, 1; when t >= onset: M = amount; M = 0; X = 0"
        "; onset ~ lognormal(2, 0.5); amount ~ lognormal(3, 0.5)"
    )
    rng, onset, amount = np.random.default_rng(1), lognormal(2, 0.5), lognormal(3, 0.5)
    rise = np.maximum(TS - onset.rvs((10, 1), rng), 0)
    ys = rng.normal(amount.rvs((10, 1), rng) * rise, 0.5)
    found = mk.likelihood(net, mk.Observation("X", sd=0.5), mk.Data(TS, {"X": ys}), **ODE)

    scores = np.linspace(-6, 6, 801)
    onsets, amounts = (law.ppf(stats.norm.cdf(scores)) for law in (onset, amount))
    means = np.maximum(TS - onsets[:, None, None], 0) * amounts[:, None]
    weights = np.outer(*[stats.norm.pdf(scores) * 0.015] * 2)
    exact = sum(special.logsumexp(stats.norm.logpdf(y, means, 0.5).sum(2), b=weights) for y in ys)
    assert found() == pytest.approx(exact, abs=10 * 8e-3)


@slow
@pytest.mark.parametrize("start", sampled_in_ci([None, "stationary"]))
def test_a_filter_is_integrated_over_each_cell(start):
    net = parse(f"{BIRTH_DEATH}; k ~ lognormal(20, 0.3)")
    runs = mk.simulate(net, TS + 30.0 * bool(start), key=KEY, n=8)
    ys, law = np.random.default_rng(0).normal(runs["X"], SD), lognormal(20, 0.3)
    found = mk.likelihood(net, SEEN, mk.Data(TS, {"X": ys}), method=mk.EKF(), start=start)

    def given(k):
        """Kalman's filter, with the exact moments of birth and death."""
        level, total = 2 * k[:, None], 0.0
        mean = variance = level * bool(start)
        for y, kept in zip(ys.T, np.exp(-np.diff(TS, prepend=0) / 2), strict=True):
            variance = variance * kept**2 + (mean * kept + level) * (1 - kept)
            mean = mean * kept + level * (1 - kept)
            total += stats.norm.logpdf(y, mean, np.sqrt(variance + SD**2))
            gain = variance / (variance + SD**2)
            mean, variance = mean + gain * (y - mean), variance * (1 - gain)
        return total

    assert found() == pytest.approx(integrated(given, law, 401), abs=8 * 2e-3)


@slow
@exhaustive
def test_a_property_of_each_cell_enters_its_time_course():
    sizes = np.random.default_rng(1).uniform(0.5, 2, (6, 1))
    ys = sizes * courses(stats.norm(20, 3), 6)
    net = parse("0 -> X, k * size; X -> 0, 0.5; k ~ normal(20, 3); size = 1")
    data = mk.Data(TS, {"X": ys, "size": np.broadcast_to(sizes, ys.shape)})
    pairs = zip(ys, sizes * RISE, strict=True)
    noise = SD**2 * np.eye(len(TS))
    exact = sum(
        stats.multivariate_normal.logpdf(y, 20 * x, 9 * np.outer(x, x) + noise) for y, x in pairs
    )

    assert mk.likelihood(net, SEEN, data, **ODE)() == pytest.approx(exact, abs=1e-3)


SIZED = parse("0 -> M, k * size; M -> 0, 1; k = 6; size = 1")
AT_REST = {"method": mk.MasterEquation(), "start": "stationary"}


def sized_cells(sizes):
    counts = np.random.default_rng(0).poisson(8 * sizes)
    return counts, mk.Data(np.zeros(len(sizes)), {"M": counts, "size": sizes}, replicates=True)


@slow
def test_the_size_of_each_cell_enters_a_snapshot():
    sizes = np.random.default_rng(1).lognormal(0, 0.4, 300)
    counts, data = sized_cells(sizes)
    fit = mk.fit(SIZED, mk.Observation("M"), data, free="k", **AT_REST)
    k = counts.sum() / sizes.sum()

    assert fit["k"] == pytest.approx(k, rel=1e-4)
    assert fit.log_likelihood == pytest.approx(
        stats.poisson.logpmf(counts, k * sizes).sum(), abs=0.01
    )
    assert fit.information[0, 0] == pytest.approx(sizes.sum() / k, rel=0.01)
    spread = fit.check().to_dataframe().set_index("test").value["spread"]
    assert spread == pytest.approx(np.mean((counts - k * sizes) ** 2 / (k * sizes)), rel=0.05)
    assert "Each cell has its own size" in repr(fit)


@slow
@exhaustive
def test_sized_snapshots_are_sampled_planned_and_drawn():
    sizes = np.random.default_rng(1).lognormal(0, 0.4, 2000)
    data, seen = sized_cells(sizes)[1], mk.Observation("M")
    fit = mk.fit(SIZED, seen, data, free="k", **AT_REST)
    drawn = np.ravel(fit.likelihood.sample(key=KEY)["M"])
    deviates = (drawn - 6 * sizes) / (6 * sizes) ** 0.5
    plan = mk.fisher_information(SIZED, seen, data, free="k", **AT_REST)

    assert abs(deviates.mean()) < 4 / 2000**0.5
    assert abs(deviates.var() - 1) < 4 * (2.2 / 2000) ** 0.5
    assert plan.matrix[0, 0] == pytest.approx(sizes.sum() / 6, rel=0.01)
    assert fit.plot().axes
    assert fit.plot_residuals().axes


@slow
@exhaustive
@pytest.mark.parametrize("method", [mk.MasterEquation(), mk.LNA()])
def test_a_size_a_varied_rate_and_a_capture_together(method):
    rng = np.random.default_rng(2)
    sizes, capture = rng.uniform(0.5, 2, 60), rng.uniform(0.4, 0.9, 60)
    counts = rng.poisson(rng.gamma(16, 0.5, 60) * sizes * capture)
    net = parse("0 -> M, k * size; M -> 0, 1; k ~ gamma(8, 0.25); size = 1")
    data = mk.Data(np.zeros(60), {"M": counts, "size": sizes, "p": capture}, replicates=True)
    exact = stats.nbinom.logpmf(counts, 16, 1 / (1 + sizes * capture / 2)).sum()
    seen = mk.Observation("M", noise="binomial", probability="p")
    if isinstance(method, mk.LNA):
        seen, law = mk.Observation("M", sd=1.0), stats.gamma(16, scale=0.5)

        def density(k):
            return stats.norm.pdf(counts, k * sizes, (k * sizes + 1) ** 0.5) * law.pdf(k)

        exact = np.log(integrate.quad_vec(density, 0, 40)[0]).sum()

    found = mk.likelihood(net, seen, data, method=method, start="stationary")
    assert found() == pytest.approx(exact, abs=0.01)


def test_what_cannot_be_integrated_is_refused():
    counts = [4, 9, 20]
    lacking = mk.Data(np.zeros(3), {"M": counts, "size": [1.0, 2.0, np.nan]}, replicates=True)
    with pytest.raises(mk.ModelError, match="1 measured cells have no size"):
        mk.likelihood(SIZED, mk.Observation("M"), lacking, **AT_REST)
    whole, courses = parse(f"{BIRTH_DEATH}; k = 1; X ~ poisson(5)"), np.ones((2, len(TS)))
    with pytest.raises(mk.ModelError, match="no whole molecules"):
        mk.likelihood(whole, SEEN, mk.Data(TS, {"X": courses}), **ODE)
    net = parse("0 -> X, k; X -> 0, 1; k ~ gamma(u, 0.2); u = 1")
    with pytest.raises(mk.ModelError, match="a `~` reads u"):
        mk.likelihood(net, SEEN, mk.Data(TS, {"X": courses, "u": courses * TS}), **ODE)
