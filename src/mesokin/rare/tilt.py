"""A guide for many molecules, from the most likely path to each clause.

The path's tilts λ(t) carry the mean to the threshold. A lane that runs ahead of the path or lags
behind needs less or more: its lead y, forecast for the end, is Gaussian with a variance s² that
the time left gives it, so h = exp(−action left + λ·δ) · exp(s²/2 − y) Φ((y − s²) / s) at an
offset δ from the path.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float, Int

from mesokin.rare.guide import RUNGS, Guide
from mesokin.rare.instanton import Instanton, flow, rates_and_slopes
from mesokin.rare.terrain import Terrain
from mesokin.rare.weights import Matrix, Situation

# The rows of a tilt's table, as fractions of its time. Like the knots they crowd towards the end.
_ROWS = 1 - np.linspace(1, 0, 257) ** 2
_STRONGEST_FEEDBACK = 3.0
_LARGEST_LOG_FACTOR = 20.0
# The log of the most that another arrival time may add to the variance of a path, over p².
_MOST_EXCESS = 3.0


class Row(NamedTuple):
    """A tilt at one time.

    Attributes:
        counts: Where the most likely path is.
        leads: The lead that one more molecule of each species gives.
        spread: s, the standard deviation of the lead still to come.
        log_scale: The terms of log h that do not depend on the counts.
    """

    counts: Float[Any, "*rows species"]
    tilts: Float[Any, "*rows species"]
    leads: Float[Any, "*rows species"]
    spread: Float[Any, " *rows"]
    log_scale: Float[Any, " *rows"]


class Tilt(NamedTuple):
    """The guide to one clause, which its path meets at `end`. From then on it stays as it is."""

    end: Float[Any, ""]
    table: Row

    def at(self, t: Float[Array, " lanes"]) -> Row:
        """The rows for these times, with the lanes along the last axis."""
        last = len(_ROWS) - 1
        place = last * (1 - jnp.sqrt(jnp.clip(1 - t / self.end, 0.0, 1.0)))
        row = jnp.minimum(place, last - 1).astype(jnp.int32)

        def between(values: Array) -> Array:
            before, after = (
                x.at[..., row].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for x in (values.T[..., :-1], values.T[..., 1:])
            )
            return before + (place - row) * (after - before)

        return jax.tree.map(between, self.table)


def _lag(row: Row, counts: Float[Array, "species lanes"]) -> Float[Array, " lanes"]:
    """(s² − y) / s."""
    return row.spread - sum(row.leads * (counts - row.counts)) / row.spread


def _log_chance(row: Row, counts: Float[Array, "species lanes"]) -> Float[Array, " lanes"]:
    bend = sum((row.tilts - row.leads) * (counts - row.counts))
    return row.log_scale + bend + log_ndtr(-_lag(row, counts))


def _factors(row: Row, counts: Array, change: Float[np.ndarray, "species moves"]) -> Matrix:
    lag = _lag(row, counts)
    # Close to φ(lag) / Φ(−lag), and never so small that a lane in the lead is left to chance.
    slope = (lag + jnp.sqrt(lag**2 + 8 / np.pi)) / 2
    tilts = row.tilts + row.leads * (jnp.minimum(slope / row.spread, _STRONGEST_FEEDBACK) - 1)
    logs = [sum((n * x for n, x in zip(nu, tilts, strict=True) if n), 0 * lag) for nu in change.T]
    return jnp.exp(jnp.clip(jnp.stack(logs), -_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR))


class TiltedGuide(Guide):
    """A tilt for each clause.

    Attributes:
        distance: The level of the start.
    """

    tilts: tuple[Tilt, ...]
    distance: Float[Any, ""]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tilts), self.tilts[0].table.counts.shape[-1]

    def factors(self, now: Situation) -> Matrix:
        rows = [tilt.at(now.t) for tilt in self.tilts]
        factors = [_factors(row, now.counts, now.structure.stoichiometry) for row in rows]
        if len(rows) == 1:
            return factors[0]
        shares = jax.nn.softmax(jnp.stack([_log_chance(row, now.counts) for row in rows]), axis=0)
        return sum(share * x for share, x in zip(shares, factors, strict=True))  # pyright: ignore[reportReturnType]

    def log_chance(
        self, knot: Int[Array, ""], t: Float[Array, ""], counts: Array, levels: list[Array]
    ) -> Float[Array, " lanes"]:
        logs = (_log_chance(tilt.at(t[None]), counts) for tilt in self.tilts)
        return functools.reduce(jnp.logaddexp, logs)

    def rungs(self, levels: list[Array]) -> Float[Array, " lanes"]:
        nearest = functools.reduce(jnp.minimum, levels)[0]
        return (RUNGS - 1) * jnp.sqrt(jnp.minimum(nearest / (2 * self.distance), 1.0))


def tilt_along(terrain: Terrain, path: Instanton) -> tuple[Tilt, float]:
    """The tilt, and the log h that it gives at the start."""
    from scipy.integrate import cumulative_trapezoid
    from scipy.linalg import expm
    from scipy.stats import norm

    ts, change = _ROWS * path.ts[-1], terrain.moves.change
    counts, tilts = path.at(ts)
    moving = flow(terrain, ts, counts, tilts)
    slopes = rates_and_slopes(terrain, ts, counts)[1] * np.exp(tilts @ change.T)[..., None]
    jacobians = change.T @ (slopes[:-1] + slopes[1:]) / 2
    leads = [tilts[-1]]
    for propagator in expm(jacobians * np.diff(ts)[:, None, None])[::-1]:
        leads.append(leads[-1] @ propagator)
    leads = np.array(leads[::-1])

    def left(rate: np.ndarray) -> np.ndarray:
        return -cumulative_trapezoid(rate[::-1], ts[::-1], initial=0)[::-1]

    action = left(np.sum(tilts * moving.drift, axis=1) - moving.energy)
    # The threshold is blurred by a few firings, within which a Gaussian says nothing.
    blur = 1 + np.max(2 * change @ tilts[-1]) ** 2
    variance = blur + left(np.sum(moving.rates * (leads @ change.T) ** 2, axis=1))
    table = Row(counts, tilts, leads, np.sqrt(variance), (variance + np.log(blur)) / 2 - action)
    return Tilt(ts[-1], table), float(table.log_scale[0] + norm.logsf(table.spread[0]))


def serves(terrain: Terrain, best: Instanton, other: Instanton) -> bool:
    """Whether the tilts of the best path give no outsize weight to one that arrives at another time.

    They do where the event can come at any time, as from a stationary state.
    """
    from scipy.integrate import trapezoid

    ts = _ROWS * other.ts[-1]
    (counts, own), tilts = other.at(ts), best.at(np.minimum(ts, best.ts[-1]))[1]
    work = np.sum(tilts * flow(terrain, ts, counts, own).drift, axis=1)
    log_weight = trapezoid(flow(terrain, ts, counts, tilts).energy - work, ts)
    return log_weight - other.action + 2 * best.action < _MOST_EXCESS
