"""Tests of residuals.

Each takes the fitted values for the true ones. A fit brings the model nearer to the data than the
truth is, so that errs towards passing. A pattern is measured against the noise that the residuals
show, or that the model claims if that is larger, so that skewed cells do not pass for one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mesokin.inference.checks.series import Kind, Series, Values
from mesokin.inference.intervals.quantiles import chi_square_tail

# A small sample of skewed cells often lacks the few that make most of the variance.
_FEWEST_FOR_NARROWNESS = 50
_FEWEST_PAIRS, _MOST_LAGS = 5, 8
# Pearson's test of shape: its equal bins, the cells that a bin must expect, and its finest tail.
_MOST_BINS, _FEWEST_IN_BIN, _FINEST_TAIL = 10, 10, 0.01
# The tail is this share of the model's cells, those with the most.
_TAIL = 0.02
# Kolmogorov's 95% bound on the gap between two distribution functions, times √n.
_KOLMOGOROV = 1.36


class Curve(NamedTuple):
    """What a figure shows of a test: `y` stays within `margin` of `centre` in 95% of cases."""

    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, "points *lines"]
    centre: float
    margin: Any
    xlabel: str
    ylabel: str


class Finding(NamedTuple):
    """The outcome of one test.

    Attributes:
        value: The size of the departure, where it is clearest.
        time: Where that is, or NaN if it is of all times.
        complaint: What it would mean, with `{}` for the observable.
    """

    test: str
    value: float
    time: float
    p_value: float
    complaint: str
    curve: Curve


def findings(series: Series, estimated: int, alone: bool) -> list[Finding]:
    """Of the tests that suit these data, to which so many numbers were fitted, `alone` or not."""
    found: list[Finding | None] = [_spread(series, estimated, alone)]
    if series.kind != Kind.STATISTICS:
        found.insert(0, _mean(series))
    if series.kind in (Kind.AVERAGES, Kind.COURSES):
        found += [_correlation(series), _cells(series)]
    if series.ranks is not None:
        found += [_shape(series, series.ranks), _tail(series, series.ranks)]
    return [finding for finding in found if finding]


def _mean(series: Series) -> Finding:
    ts, means = series.by_group(series.ts), series.by_group(series.z)
    errors = np.sqrt(np.maximum(series.by_group(series.squares), 1) / series.counts)
    worst = np.argmax(np.abs(means / errors))
    p_value = chi_square_tail(np.sum((means / errors) ** 2), len(means))
    curve = Curve(ts, means, 0.0, 2 * errors, "time", "mean residual (sd)")
    return Finding("mean", means[worst], ts[worst], p_value, "it misses the mean of {}", curve)


def _spread(series: Series, estimated: int, alone: bool) -> Finding:
    """Too wide in any group or in all together, or too narrow in all together."""
    ts, ratios, counts = series.by_group(series.ts), series.by_group(series.squares), series.counts
    n, ratio = len(series.z), series.squares.mean()
    # The degrees of freedom that each value brings, which heavy tails make fewer.
    share, shares = 1.0, np.ones(len(ts))
    if not series.normal:
        share = _freedom_per_value(ratio, np.mean(series.squares**2))
        shares = np.minimum(_freedom_per_value(ratios, series.by_group(series.squares**2)), share)
    total, left = share * n * ratio, max(n - estimated, 1)
    parts = [(chi_square_tail(total, share * (left if alone else n)), ratio, math.nan)]
    if len(ts) > 1:
        tails = list(map(chi_square_tail, shares * counts * ratios, shares * counts))
        worst = np.argmin(tails)
        parts.append((tails[worst] * len(ts), ratios[worst], ts[worst]))
    if series.kind in (Kind.COURSES, Kind.SNAPSHOTS) and left >= _FEWEST_FOR_NARROWNESS:
        parts.append((chi_square_tail(total, share * left, lower=True), ratio, math.nan))
    p_value, value, time = min(parts, key=lambda part: part[0])
    complaint = f"{{}} scatters {'more' if value > 1 else 'less'} than it allows"
    curve = Curve(
        ts, ratios, 1.0, 2 * np.sqrt(2 / (shares * counts)), "time", "mean square residual"
    )
    return Finding("spread", value, time, min(1.0, p_value * len(parts)), complaint, curve)


def _freedom_per_value(square: Any, fourth: Any) -> Any:
    """Satterthwaite's, from the kurtosis. It is 1 for normal values."""
    kurtosis = fourth / np.maximum(square**2, np.finfo(float).tiny)
    return 2 / np.maximum(kurtosis - 1, 2)


def _correlation(series: Series) -> Finding | None:
    """Between each residual and the next. Later ones are only drawn."""
    z, cells = series.z, series.cells
    lagged = ((z[k:] * z[:-k])[cells[k:] == cells[:-k]] for k in range(1, _MOST_LAGS + 1))
    products = [x for x in lagged if len(x) >= _FEWEST_PAIRS]
    if not products:
        return None
    scale = series.squares.mean() or 1.0
    values = np.array([x.mean() for x in products]) / scale
    errors = np.array([max(x @ x, len(x)) ** 0.5 / len(x) for x in products]) / scale
    # Fitting a curve leaves its residuals slightly anticorrelated.
    distance = values[0] / errors[0] / 2**0.5
    p_value = math.erfc(abs(distance)) if series.kind == Kind.COURSES else math.erfc(distance) / 2
    curve = Curve(np.arange(1, len(values) + 1), values, 0.0, 2 * errors, "lag", "autocorrelation")
    complaint = "the residuals of {} are correlated in time"
    return Finding("correlation", values[0], math.nan, p_value, complaint, curve)


def _cells(series: Series) -> Finding | None:
    """Whether each cell keeps to one side of the others more than signs drawn by chance would."""
    _, cells, lengths = np.unique(series.cells, return_inverse=True, return_counts=True)
    if np.count_nonzero(lengths > 1) < 2:
        return None
    z = series.z - series.by_group(series.z)[series.groups]
    sums = np.bincount(cells, z) / np.sqrt(lengths)
    expected = np.bincount(cells, z**2) / lengths
    expected += max(1 - expected.mean(), 0.0)
    freedom = expected.sum() ** 2 / np.sum(expected**2 * (1 - 1 / lengths))
    ratio = sums @ sums / expected.sum()
    margin, places = 2 * expected.mean() ** 0.5, np.arange(1, len(sums) + 1)
    curve = Curve(places, np.sort(sums), 0.0, margin, "cell, in order", "summed residuals (sd)")
    complaint = "cells differ from each other in {} more than it allows"
    p_value = chi_square_tail(ratio * freedom, freedom)
    return Finding("cells", ratio, math.nan, p_value, complaint, curve)


def _shape(series: Series, ranks: Float[np.ndarray, "values 2"]) -> Finding | None:
    """Pearson's test in bins of the model's quantiles, over which a count is spread evenly."""
    if len(ranks) < 2 * _FEWEST_IN_BIN:
        return None
    snapshots = [ranks[series.groups == i] for i in range(len(series.counts))]
    scores, freedom = np.transpose([_pearson(each) for each in snapshots])
    ts, worst = series.by_group(series.ts), np.argmax((scores - freedom) / freedom**0.5)
    levels = np.linspace(0, 1, 51)
    gaps = np.column_stack([_share_below(each, levels) - levels for each in snapshots])
    margin = _KOLMOGOROV / series.counts.min() ** 0.5
    curve = Curve(levels, gaps, 0.0, margin, "quantile of the model", "excess of cells below it")
    p_value = chi_square_tail(scores.sum(), freedom.sum())
    complaint = "it misses the shape of the distribution of {}"
    return Finding("shape", np.abs(gaps[:, worst]).max(), ts[worst], p_value, complaint, curve)


def _tail(series: Series, ranks: Float[np.ndarray, "values 2"]) -> Finding | None:
    """How many cells lie in the upper tail, and how deep: Zaykin's truncated product.

    A fit can match the bulk of cells that differ in a rate, but not the few with the highest.
    """
    if (expected := _TAIL * len(ranks)) < 1:
        return None
    # The chance v of a larger value is uniform. A cell scores log(_TAIL / v), or else zero.
    widest, narrowest = 1 - ranks.T
    inside = np.minimum([narrowest, widest], _TAIL)
    integrals, width = inside * (1 + np.log(_TAIL / inside)), widest - narrowest
    ranged = width > 1e-6 * widest
    depths = np.where(
        ranged,
        (integrals[1] - integrals[0]) / np.where(ranged, width, 1),
        np.log(_TAIL / inside[0]),
    )
    # The sum has the mean and variance of this χ², and is less skewed.
    p_value = chi_square_tail(depths.sum(), expected)
    ratios, margin = series.by_group(depths) / _TAIL, 2 * np.sqrt(2 / (_TAIL * series.counts))
    curve = Curve(series.by_group(series.ts), ratios, 1.0, margin, "time", "weight of the top 2%")
    complaint = "more cells have a high {} than it allows"
    return Finding("tail", depths.sum() / expected, math.nan, p_value, complaint, curve)


def _pearson(ranks: Float[np.ndarray, "values 2"]) -> tuple[float, int]:
    """The statistic and its degrees of freedom."""
    n = len(ranks)
    edges = np.linspace(0, 1, min(_MOST_BINS, n // _FEWEST_IN_BIN) + 1)
    if (tail := max(_FEWEST_IN_BIN / n, _FINEST_TAIL)) <= edges[1] / 2:
        edges = np.sort([*edges, tail, 1 - tail])
    found, expected = np.diff(_share_below(ranks, edges)), np.diff(edges)
    return n * np.sum((found - expected) ** 2 / expected), len(expected) - 1


def _share_below(ranks: Float[np.ndarray, "values 2"], levels: Values) -> Values:
    # Counts repeat, and a complex number sorts a pair fastest.
    pairs, cells = np.unique(ranks @ np.array([1, 1j]), return_counts=True)
    width = np.maximum(np.imag(pairs) - np.real(pairs), np.finfo(float).eps)
    return np.clip((levels[:, None] - np.real(pairs)) / width, 0, 1) @ cells / len(ranks)
