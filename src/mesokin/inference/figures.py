"""The figures of a fit and of a posterior."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.inference.checks.series import time_groups
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values
from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.likelihoods.mixed.courses import MixedCourses
from mesokin.inference.likelihoods.periods import PeriodsTerm
from mesokin.inference.likelihoods.rate_equations import RateEquationTerm
from mesokin.inference.likelihoods.statistics import StatisticsTerm
from mesokin.inference.likelihoods.term import LikelihoodTerm
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.numerics.compiled import jit
from mesokin.observation.data import Data
from mesokin.results import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Panel = tuple[str, Callable[["Axes"], Any]]

_DATA, _REFERENCE = "0.45", "black"
# More panels, bins or traces than these could not be told apart.
_MOST_TIMES, _MOST_BINS, _MOST_TRACES = 16, 50, 100
# The simulated cells behind the model's histogram at each time, and behind a band about traces.
_IN_HISTOGRAM, _IN_BAND = 50_000, 1600
# The fewest cells behind a point of the mean or the variance, and the most points.
_FEWEST_FOR_MOMENTS, _MOST_MOMENTS = 10, 64


def grid(panels: Sequence[Panel]) -> "Figure":
    import matplotlib.pyplot as plt

    columns = len(panels) if len(panels) <= 3 else min(4, math.ceil(len(panels) ** 0.5))
    rows = math.ceil(len(panels) / columns)
    width, height = (4.6, 3.4) if len(panels) <= 2 else (3.2, 2.4)
    figure = plt.figure(figsize=(width * columns, height * rows), layout="constrained")
    for i, (title, draw) in enumerate(panels):
        ax = figure.add_subplot(rows, columns, i + 1)
        draw(ax)
        ax.set_title(plots.literal(title), fontsize="medium")
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.axes[0].legend(edgecolor="none", fontsize="small")
    return figure


def _numbered(groups: Sequence[Sequence[Panel]]) -> "Figure":
    prefix = "experiment {}: " if len(groups) > 1 else ""
    panels = ((i, panel) for i, group in enumerate(groups, 1) for panel in group)
    return grid([(prefix.format(i) + title, draw) for i, (title, draw) in panels])


def fit(likelihood: Likelihood, values: Values, key: PRNGKeyArray) -> "Figure":
    return _numbered([list(_drawing(x)(x, values, key)) for x in likelihood.conditions])


def _drawing(condition: Condition) -> Callable[..., Iterator[Panel]]:
    if isinstance(condition, MixedCourses):
        return _traces
    kinds = {RateEquationTerm: _curves, TimeSeriesTerm: _traces, StatisticsTerm: _statistics}
    return (kinds | {PeriodsTerm: _curves}).get(type(condition.term), _snapshots)


def _colour(term: LikelihoodTerm) -> str:
    return plots.METHOD_COLOURS[term.title]


def _observed(condition: Condition) -> Iterator[tuple[str, np.ndarray]]:
    assert condition.observation is not None
    return ((name, np.asarray(condition.term.data[name])) for name in condition.observation.names)


def _curves(condition: Condition, values: Values, key: PRNGKeyArray) -> Iterator[Panel]:
    term, setting = condition.term, condition.setting(values)
    assert isinstance(term, RateEquationTerm)
    chosen = [dict(term.wiring.covariates)[name] for name, _ in setting.observation.choices]
    smooth, ts = term.densely(chosen), np.asarray(term.data.ts)
    times = np.asarray(smooth.data.ts)
    curves = np.asarray(smooth.signals(setting)[0]).reshape(*times.shape, -1)
    signal, spread, _ = term.signals(setting)
    sds = np.sqrt(setting.observation.measurement.moments(signal, spread)[1])
    logged = setting.observation.measurement.logged
    for j, (name, y) in enumerate(_observed(condition)):
        y, sd = y.ravel(), sds[:, j]
        errors = [y - y * np.exp(-sd), y * np.exp(sd) - y] if logged[j] else sd

        def draw(
            ax: "Axes", name: str = name, y: Any = y, errors: Any = errors, j: int = j
        ) -> None:
            ax.errorbar(ts.ravel(), y, errors, fmt=".", color=_DATA, lw=0.8, label="data ± sd")
            ax.plot(times.T, curves[..., j].T, color=_colour(term))[0].set_label(term.title)
            ax.set(xlabel="time", ylabel=plots.literal(name))

        yield name, draw


def _traces(condition: Condition, values: Values, key: PRNGKeyArray) -> Iterator[Panel]:
    term, ts = condition.term, np.atleast_2d(condition.term.data.ts)
    copies = _copies(condition, values, jax.random.split(key, math.ceil(_IN_BAND / len(ts))))
    # Cells have times of their own, so the band is of those at like times.
    edges = np.unique(np.nanquantile(ts, np.linspace(0, 1, 2 * ts.shape[1]), method="lower"))
    groups = np.where(np.isnan(ts), -1, np.searchsorted(edges, ts))
    centres = [ts[groups == i].mean() for i in range(len(edges))]
    for name, y in _observed(condition):
        drawn = np.asarray(copies[name]).reshape(-1, *ts.shape)
        pools = (x[~np.isnan(x)] for x in (drawn[:, groups == i] for i in range(len(edges))))
        band = np.array([np.quantile(x if x.size else np.nan, [0.025, 0.5, 0.975]) for x in pools])

        def draw(ax: "Axes", name: str = name, y: Any = y, band: Any = band.T) -> None:
            traces = ts[:_MOST_TRACES].T, np.atleast_2d(y)[:_MOST_TRACES].T
            ax.plot(*traces, ".-", c=_DATA, lw=0.4, ms=1)[0].set_label("data")
            ax.plot(centres, band[1], color=_colour(term), label="model: median, 95% of cells")
            ax.fill_between(centres, band[0], band[2], color=_colour(term), alpha=0.2, lw=0)
            ax.set(xlabel="time", ylabel=plots.literal(name))

        yield name, draw
        if len(ts) >= _FEWEST_FOR_MOMENTS:
            yield from _moments(term, name, ts, np.atleast_2d(y), drawn)


@jit
def _copies(condition: Condition, values: Values, keys: PRNGKeyArray) -> Data:
    return jax.vmap(condition.sample, (None, 0))(values, keys)


def _snapshots(condition: Condition, values: Values, key: PRNGKeyArray) -> Iterator[Panel]:
    term, ts = condition.term, np.asarray(condition.term.data.ts)
    times = np.unique(ts[~np.isnan(ts)])
    shown = times[np.unique(np.linspace(0, len(times) - 1, _MOST_TIMES).round().astype(int))]
    keys = jax.random.split(key, math.ceil(_IN_HISTOGRAM * len(shown) / ts.size))
    copies = _copies(condition, values, keys)
    for name, y in _observed(condition):
        drawn, measured = np.asarray(copies[name]), ~np.isnan(y)
        masks = {t: here for t in shown if (here := (ts == t) & measured).any()}
        if not masks:
            continue
        edges = _edges(y[measured], drawn[:, measured], len(masks))
        pairs = {
            t: [_density(x[..., here], edges) for x in (y, drawn)] for t, here in masks.items()
        }
        # From below one cell in a bin, so that the tails show.
        least = 0.3 / max(here.sum() for here in masks.values()) / (edges[1] - edges[0])
        limits = least, 2 * np.max(list(pairs.values()))
        for t, pair in pairs.items():
            yield f"t = {t:g}", functools.partial(_histograms, term, name, edges, pair, limits)
        yield from _moments(term, name, ts, y, drawn)


def _edges(measured: np.ndarray, simulated: np.ndarray, times: int) -> np.ndarray:
    """Bins for all times, which hold the data and as far as the model expects a cell."""
    reach = 1 / (len(measured) + 1)
    ends = np.append(measured, np.nanquantile(simulated, [reach, 1 - reach], method="nearest"))
    bins = min(_MOST_BINS, math.ceil(1.5 * (len(measured) / times) ** 0.5))
    if not np.all(measured == measured.round()):
        return np.histogram_bin_edges(ends, bins)
    low, high = np.floor(ends.min()), ends.max()
    width = math.ceil((high - low + 1) / bins)
    return np.arange(low - 0.5, high + width, width)


def _density(cells: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.histogram(cells, edges)[0] / cells.size / np.diff(edges)


def _histograms(
    term: LikelihoodTerm, name: str, edges: np.ndarray, pair: Any, limits: Any, ax: "Axes"
) -> None:
    ax.stairs(pair[0], edges, fill=True, color="0.75", label="data")
    ax.stairs(pair[1], edges, baseline=None, color=_colour(term), label=term.title)
    ax.set(xlabel=plots.literal(name), xlim=edges[[0, -1]], ylabel="density")
    ax.set(yscale="log", ylim=limits)


def _moments(
    term: LikelihoodTerm, name: str, ts: np.ndarray, y: np.ndarray, drawn: np.ndarray
) -> Iterator[Panel]:
    """The mean and variance of the cells against time, if enough were measured at like times."""
    measured = ~np.isnan(y + ts)
    ts, y, drawn = ts[measured], y[measured], drawn[:, measured]
    groups = time_groups(ts, _FEWEST_FOR_MOMENTS, _MOST_MOMENTS)
    if not groups.any():
        return
    masks = [groups == i for i in range(groups.max() + 1)]
    times, cells = [ts[here].mean() for here in masks], [y[here] for here in masks]
    squares = [(x - x.mean()) ** 2 * len(x) / (len(x) - 1) for x in cells]
    for title, terms, of_model in (("mean", cells, np.mean), ("variance", squares, np.var)):
        found = np.transpose([(x.mean(), x.std(ddof=1) / len(x) ** 0.5) for x in terms])
        model = [of_model(drawn[:, here]) for here in masks]

        def draw(ax: "Axes", title: str = title, found: Any = found, model: Any = model) -> None:
            ax.errorbar(times, *found, fmt="o", color=_DATA, ms=3, lw=0.8)
            ax.plot(times, model, color=_colour(term))
            ax.set(xlabel="time", ylabel=f"{title} of {plots.literal(name)}")

        yield f"{title} ± s.e.", draw


def _statistics(condition: Condition, values: Values, key: PRNGKeyArray) -> Iterator[Panel]:
    term = condition.term
    assert isinstance(term, StatisticsTerm)
    for label, model in term.predicted(condition.setting(values))[0].items():

        def draw(ax: "Axes", label: str = label, model: Any = model) -> None:
            data, along = term.data, term.data.along(label)
            x = 0.0 if along is None else np.asarray(along)
            errors = np.where(np.isinf(data.errors[label]), np.nan, data.errors[label])
            ax.errorbar(x, data[label], errors, fmt="o", color=_DATA, ms=4, label="data ± s.e.")
            shape = "_" if along is None else "-"
            ax.plot(x, model, shape, color=_colour(term), ms=40, label=term.title)
            if along is None:
                ax.set_xticks([])
            elif along is data.omega:
                ax.set(xlabel="angular frequency", xscale="log", yscale="log")
            else:
                ax.set_xlabel("time")

        yield label, draw


def residuals(likelihood: Likelihood, found: Sequence[Mapping[str, Any]]) -> "Figure":
    def panels(condition: Condition, by_name: Mapping[str, Any]) -> Iterator[Panel]:
        data = condition.term.data
        for name, values in by_name.items():
            along = data.ts if isinstance(data, Data) else data.along(name)
            x, y = np.ravel(0.0 if along is None else along), np.ravel(values)
            xlabel = "angular frequency" if name.startswith("spectrum ") else "time"

            def draw(ax: "Axes", x: Any = x, y: Any = y, xlabel: str = xlabel) -> None:
                ax.axhspan(-2, 2, color=_REFERENCE, alpha=0.1, lw=0)
                ax.plot(x, y, ".", color=_DATA, ms=6 if len(x) < 500 else 1)
                ax.set(xlabel=xlabel, ylabel="residual (sd)")

            yield name, draw
        yield "all residuals", lambda ax: _against_normal(ax, by_name)

    return _numbered([[*panels(*pair)] for pair in zip(likelihood.conditions, found, strict=True)])


def _against_normal(ax: "Axes", by_name: Mapping[str, Any]) -> None:
    values, z = np.concatenate([np.ravel(x) for x in by_name.values()]), np.linspace(-4, 4, 101)
    ax.hist(values[~np.isnan(values)], "sqrt", density=True, color="0.75")
    ax.plot(z, np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5, color=_REFERENCE)
    ax.set(xlabel="residual (sd)", ylabel="density")


def waterfall(likelihood: Likelihood, ends: np.ndarray) -> "Figure":
    """Starts that reach one optimum make a level step. Those that failed are left out."""

    def draw(ax: "Axes") -> None:
        gaps, colour = (ends[0] - ends)[np.isfinite(ends)], plots.METHOD_COLOURS[likelihood.title]
        ax.plot(np.arange(len(gaps)) + 1, gaps, "o-", markersize=3, color=colour)
        ax.set_yscale("symlog", linthresh=1.0)
        ax.set(xlabel="start, by rank", ylabel="log-likelihood below the best")
        ax.set(xlim=(0, len(ends) + 1), ylim=(min(gaps.min(), 0) - 0.1, max(2 * gaps.max(), 1)))

    return grid([(f"{len(ends)} starts", draw)])


def profiles(
    likelihood: Likelihood,
    found: Mapping[str, Any],
    logged: Sequence[str],
    best: float,
    drops: Mapping[str, np.ndarray],
) -> "Figure":
    def draw(ax: "Axes", name: str) -> None:
        (values, log_likelihood), drop = found[name], drops[name].max()
        ax.plot(values, log_likelihood - best, ".-", color=plots.METHOD_COLOURS[likelihood.title])
        peak = values[np.argmax(log_likelihood)]
        ax.hlines(-drops[name], [values[0], peak], [peak, values[-1]], _REFERENCE, "--", lw=1)
        wide = name in logged and values[-1] > 10 * values[0]
        ax.set(
            xscale="log" if wide else "linear",
            xlabel=plots.literal(name),
            ylabel="Δ log-likelihood",
        )
        ax.set_ylim(-2 * drop, max(drop / 5, 1.2 * (log_likelihood.max() - best)))

    return grid([(name, lambda ax, name=name: draw(ax, name)) for name in found])


def marginals(draws: Mapping[str, np.ndarray]) -> "Figure":
    """A histogram for each chain."""

    def draw(ax: "Axes", name: str) -> None:
        chains = draws[name]
        edges = np.histogram_bin_edges(chains, 30, tuple(np.quantile(chains, [0.001, 0.999])))
        for i, chain in enumerate(chains, 1):
            ax.hist(chain, edges.tolist(), density=True, histtype="step", label=f"chain {i}")
        ax.set(xlabel=plots.literal(name), ylabel="density")

    return grid([(name, lambda ax, name=name: draw(ax, name)) for name in draws])
