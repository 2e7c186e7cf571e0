"""The period of simulated runs and its noise, from the times at which they turn.

A turn is a rise through an upper level after a fall through a lower one, so jitter at either counts
once. Single turns vary by more than the phase does, since a run that is off its orbit crosses a
level early and makes up for it later. What lasts is how the variance grows from m turns to 2 m.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import refuse_derivative
from mesokin.numerics.tracing import is_traced
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Paths = Float[Array, "runs times"]
Turns = Float[Array, "runs turns"]

# The first of so many parts of each run is left out, for it to settle.
_PARTS = 5
_FEWEST_OUTPUTS_A_TURN = 6
# With fewer runs than this, each is cut into batches for the standard error.
_BATCHES = 16
# Turns more regular than this are a rhythm, whatever their shape. Noise alone gives 0.5 or more.
_REGULAR = 0.3
_FORGOTTEN, _HYSTERESIS = 0.2, 0.15
# Runs that forget themselves within fewer outputs than this may hide turns between them.
_LEAST_MEMORY = 2
_NO_DERIVATIVE = "counted turns have no derivative: differentiate limit_cycle(net).period_cv"


class PeriodErrors(NamedTuple):
    period: Float[Array, ""]
    period_cv: Float[Array, ""]


class Oscillation(Result):
    """The period of simulated runs, and its noise.

    Attributes:
        period: The mean time of a turn.
        period_cv: In the long run, n turns take a time with the CV this / √n.
        stderr: The standard errors of `period` and `period_cv`, under those names.
        levels: A turn is a rise through the second after a fall through the first. Unless they were
            given, that is of a moving average.
        durations: Of the turns in each run, with NaN for those that were not used.
    """

    period: Float[Array, ""]
    period_cv: Float[Array, ""]
    stderr: PeriodErrors
    levels: Float[Array, " 2"]
    durations: Turns
    status: Int[Array, ""]
    name: str = eqx.field(static=True)

    @property
    def turns(self) -> Int[Array, ""]:
        """How many were used, in all runs together."""
        return jnp.isfinite(self.durations).sum(axis=(-2, -1))

    def _title(self) -> str:
        low, high = np.asarray(self.levels)
        return f"Oscillation of {self.name}: {int(self.turns):,} turns from {low:.4g} to {high:.4g}"

    def _table(self) -> "pd.DataFrame":
        columns = {"value": (self.period, self.period_cv), "stderr": self.stderr}
        named = {title: Named(PeriodErrors._fields, jnp.array(x)) for title, x in columns.items()}
        return tables.statistics(None, named)

    @over_members
    def plot(self, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the distribution of the durations of single turns."""
        durations, ax = np.asarray(self.durations), plots.axes(ax)
        histogram = np.histogram(durations[np.isfinite(durations)], "auto", density=True)
        ax.stairs(*histogram, **plots.styled(self.name, 1, style))
        ax.set(xlabel="time of one turn", ylabel="density")
        return plots.with_legend(ax)


def oscillation(
    ts: Array, paths: Paths, status: Array, name: str, levels: ArrayLike | None
) -> Oscillation:
    """Of runs that were simulated with this status."""
    uneven = not (is_traced(ts) or np.allclose(np.diff(ts), np.diff(ts[:2]), 1e-6, 0))
    if len(ts) < 8 * _FEWEST_OUTPUTS_A_TURN or uneven:
        raise ModelError("counting turns needs evenly spaced output times, some 50 for each turn")
    if levels is not None:
        levels = jnp.asarray(levels, float)
        if levels.shape != (2,) or not (is_traced(levels) or levels[0] < levels[1]):
            raise ModelError("levels takes a lower and a higher value, as in levels=(10, 50)")
    ts, paths = refuse_derivative((ts, paths), _NO_DERIVATIVE) if is_traced(paths) else (ts, paths)
    return Oscillation(*_measured(ts, paths, status, levels), name=name).checked()


@jit
def _measured(ts: Array, paths: Paths, status: Array, levels: Array | None) -> tuple:
    late = slice(len(ts) // _PARTS, None)
    memory = _memory(correlation := _autocorrelation(paths[:, late]))
    if levels is None:
        # Smoothing allows levels so close that small turns count too, and jitter does not.
        paths = _smoothed(paths, memory)
        levels = _usual_levels(paths[:, late])
    rises = _rises(paths, levels)
    times, counts = _times_of(rises, ts, paths, levels[1]), rises.sum(axis=1)
    # All runs give the same turns. Those that fit within a time would be biased to be short.
    last = jnp.minimum(counts.min(), times.shape[1]) - 1
    first = last // _PARTS + 1

    def pace(start: Array, end: Array) -> Array:
        return jnp.mean(times[:, end] - times[:, start]) / (end - start)

    period = pace(first, last)
    growth = _growth(times - period * np.arange(times.shape[1]), first, last)

    def error(turns: Array) -> Array:
        return jnp.sqrt((growth.variance * turns + growth.offset).clip(0) / len(paths)) / turns

    cv, middle = jnp.sqrt(growth.variance) / period, (first + last) // 2
    drifts = jnp.abs(pace(first, middle) - pace(middle, last)) > 7 * error(middle - first)
    spacing, outputs = ts[1] - ts[0], paths[:, late].size
    rhythmic = (cv < _REGULAR) | _has_a_trough(correlation, period / spacing, outputs)
    status = first_failure(
        status,
        ((memory < _LEAST_MEMORY) | (counts.max() > times.shape[1]), Status.UNRESOLVED_TURNS),
        (growth.too_few, Status.FEW_TURNS),
        (~rhythmic & (growth.variance > 0), Status.NO_RHYTHM),
        (drifts | ~growth.settled, Status.UNSETTLED_TURNS),
    )
    errors = PeriodErrors(error(last - first), cv * growth.stderr / (2 * growth.variance))
    numbers = np.arange(times.shape[1] - 1)
    durations = jnp.where((numbers >= first) & (numbers < last), jnp.diff(times), jnp.nan)
    return *blank_unless_ok((period, cv, errors, levels, durations), status), status


def _autocorrelation(paths: Paths) -> Float[Array, " lags"]:
    times = paths.shape[1]
    power = jnp.abs(jnp.fft.rfft(paths - paths.mean(), 2 * times)) ** 2
    covariance = jnp.fft.irfft(power.mean(axis=0))[: times // 2] / (times - np.arange(times // 2))
    return covariance / covariance[0]


def _memory(correlation: Float[Array, " lags"]) -> Float[Array, ""]:
    """The lag at which it first falls to `_FORGOTTEN`, in outputs: a spike, or 0.22 of a sine."""
    lag = jnp.argmax(correlation < _FORGOTTEN)
    before, after = correlation[lag - 1], correlation[lag]
    return jnp.where(lag > 0, lag - (_FORGOTTEN - after) / (before - after), jnp.inf)


def _smoothed(paths: Paths, window: Array) -> Paths:
    """The mean over the last so many outputs, which need be no whole number."""
    ends, sums = np.arange(paths.shape[1] + 1.0), jnp.cumsum(jnp.pad(paths, ((0, 0), (1, 0))), 1)
    starts = jnp.maximum(ends[1:] - window, 0.0)
    whole = starts.astype(int)
    return (sums[:, 1:] - sums[:, whole] - (starts - whole) * paths[:, whole]) / (ends[1:] - starts)


def _usual_levels(paths: Paths) -> Float[Array, " 2"]:
    """From the mean, a little way towards the mean of what is below it, and of what is above."""
    mean = paths.mean()
    sides = jnp.array([paths.mean(where=paths <= mean), paths.mean(where=paths >= mean)])
    return mean + _HYSTERESIS * (sides - mean)


def _has_a_trough(correlation: Float[Array, " lags"], period: Array, outputs: int) -> Array:
    """Whether it turns negative within a `period`, by more than Bartlett's error."""
    within = np.arange(len(correlation)) <= period
    error = jnp.sqrt(2 * jnp.sum(correlation**2, where=within) / outputs)
    return jnp.min(correlation, where=within, initial=1.0) < -4 * error


def _rises(paths: Paths, levels: Array) -> Bool[Array, "runs times"]:
    def step(primed: Array, now: Array) -> tuple[Array, Array]:
        high = now > levels[1]
        return (primed | (now < levels[0])) & ~high, primed & high

    return lax.scan(step, jnp.zeros(len(paths), bool), paths.T)[1].T


def _times_of(rises: Array, ts: Array, paths: Paths, level: Array) -> Turns:
    """Between the two outputs on either side. Those past a run's last turn mean nothing."""
    numbers = np.arange(1, len(ts) // _FEWEST_OUTPUTS_A_TURN + 1)
    after = jax.vmap(lambda x: jnp.searchsorted(jnp.cumsum(x), numbers))(rises).clip(1, len(ts) - 1)
    low, high = (jnp.take_along_axis(paths, i, axis=1) for i in (after - 1, after))
    share = jnp.where(high > low, (level - low) / (high - low), 0.0)
    return ts[after - 1] + share * (ts[1] - ts[0])


class _Growth(NamedTuple):
    """Many turns take a time whose variance is `offset`, and `variance` for each."""

    variance: Float[Array, ""]
    stderr: Float[Array, ""]
    offset: Float[Array, ""]
    too_few: Bool[Array, ""]
    settled: Bool[Array, ""]


def _growth(delays: Turns, first: Array, last: Array) -> _Growth:
    """From how late each turn is. By Lepski's rule, m is twice the least that larger ones match."""
    runs, room = delays.shape
    cuts, spans = math.ceil(_BATCHES / runs), 2 ** np.arange(int(math.log2(room)))

    def over(span: Array) -> tuple[Array, Array]:
        """For each batch, the growth for each turn; and the variance over one span."""
        later, latest = (jnp.roll(delays, -k * span, axis=1) for k in (1, 2))
        a, b, count = later - delays, latest - later, last - first - 2 * span + 1
        batch = (np.arange(room) - first) * cuts // jnp.maximum(count, 1)
        weights = (batch[:, None] == np.arange(cuts)) * (cuts / count)
        squares = (a**2 + b**2) / 2
        # The mean period was taken from the same turns, which hides some of the growth.
        hidden = 3 * span / (runs * (last - first))
        growth = (2 * a * b + squares) @ weights / (span * (1 - hidden))
        return growth.ravel(), jnp.mean(squares @ weights)

    def stderr(batches: Array) -> Array:
        return batches.std(axis=-1, ddof=1) / np.sqrt(runs * cuts)

    batches, squares = lax.map(over, spans)
    usable = last - first - 2 * spans + 1 >= (2 * spans * cuts if cuts > 1 else 1)
    gaps = batches[:, None] - batches
    differs = (jnp.abs(gaps.mean(axis=-1)) > 3 * stderr(gaps)) & usable & (spans > spans[:, None])
    least = jnp.argmin(differs.any(axis=1))
    chosen, settled = least + 1, least + 1 < usable.sum()
    variance = batches[chosen].mean()
    offset = squares[chosen] - variance * 2.0**chosen
    too_few = ~usable[1] | (settled & ~(variance > 2 * stderr(batches[chosen])))
    return _Growth(variance, stderr(batches[chosen]), offset, too_few, settled)
