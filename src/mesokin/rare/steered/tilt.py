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
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, Int

from mesokin.numerics import streams
from mesokin.numerics.compiled import jit
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.weights import Matrix, Situation
from mesokin.rare.steered.coordinate import ReactionCoordinate
from mesokin.rare.steered.guide import STRATA, SteeringGuide
from mesokin.rare.steered.instanton import Instanton, flow, rates_and_slopes

# The rows of a tilt's table, as fractions of its time. Like the knots they crowd towards the end.
ROWS = 1 - np.linspace(1, 0, 257) ** 2
# Limits for lanes so far behind the path that the Gaussian forecast means nothing.
_STRONGEST_FEEDBACK, _LARGEST_LOG_FACTOR = 3.0, 20.0


class TiltRow(NamedTuple):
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
    """The guide along one path, which arrives at `end`. From then on it stays as it is."""

    end: Float[Any, ""]
    table: TiltRow

    def at(self, t: Float[Array, " lanes"]) -> TiltRow:
        """The rows for these times, with the lanes along the last axis."""
        last = len(ROWS) - 1
        place = last * (1 - jnp.sqrt(jnp.clip(1 - t / self.end, 0.0, 1.0)))
        row = jnp.minimum(place, last - 1).astype(jnp.int32)

        def between(values: Array) -> Array:
            before, after = (
                x.at[..., row].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for x in (values.T[..., :-1], values.T[..., 1:])
            )
            return before + (place - row) * (after - before)

        return jax.tree.map(between, self.table)


def _hazard(row: TiltRow, counts: Float[Array, "species lanes"]) -> Float[Array, " lanes"]:
    """Close to φ(u) / Φ(−u) at u = (s² − y) / s, but a lane in the lead is never left to chance."""
    lag = row.spread - sum(row.leads * (counts - row.counts)) / row.spread
    return (lag + jnp.sqrt(lag**2 + 8 / np.pi)) / 2


def _log_chance(row: TiltRow, counts: Float[Array, "species lanes"]) -> Float[Array, " lanes"]:
    bend = sum((row.tilts - row.leads) * (counts - row.counts))
    squared = _hazard(row, counts) ** 2
    # This is log Φ(−u) to within 0.1, at a fraction of the cost.
    return row.log_scale + bend - (squared + streams.log(1 + 1.85 * squared)) / 2


@jit
def log_chance_at(tilt: Tilt, t: Array, counts: Array) -> Float[Array, " lanes"]:
    """log h by one tilt."""
    return _log_chance(tilt.at(t), counts)


def _factors(row: TiltRow, counts: Array, change: Float[np.ndarray, "species moves"]) -> Matrix:
    feedback = jnp.minimum(_hazard(row, counts) / row.spread, _STRONGEST_FEEDBACK)
    tilts = row.tilts + row.leads * (feedback - 1)
    logs = [
        sum((n * x for n, x in zip(nu, tilts, strict=True) if n), 0 * feedback) for nu in change.T
    ]
    return jnp.exp(jnp.clip(jnp.stack(logs), -_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR))


class TiltedGuide(SteeringGuide):
    """A mixture of tilts, for the clauses and for the times at which each can be met.

    Attributes:
        tilts: All of them, along a first axis.
        distance: That of the start from the event.
    """

    tilts: Tilt
    distance: Float[Any, ""]

    def suits(self, problem: RareProblem) -> bool:
        return self.tilts.table.counts.shape[-1] == len(problem.layout.structure.species)

    def factors(self, now: Situation) -> Matrix:
        rows = jax.vmap(Tilt.at, (0, None))(self.tilts, now.t)
        factors = jax.vmap(lambda row: _factors(row, now.counts, now.structure.stoichiometry))(rows)
        if len(factors) == 1:
            return factors[0]
        shares = jax.nn.softmax(jax.vmap(_log_chance, (0, None))(rows, now.counts), axis=0)
        return jnp.sum(shares[:, None] * factors, axis=0)

    def log_chance(
        self, knot: Int[Array, ""], t: Float[Array, ""], counts: Array, distances: list[Array]
    ) -> Float[Array, " lanes"]:
        return logsumexp(jax.vmap(log_chance_at, (0, None, None))(self.tilts, t[None], counts), 0)

    def strata(self, distances: list[Array]) -> Float[Array, " lanes"]:
        nearest = functools.reduce(jnp.minimum, distances)[0]
        return (STRATA - 1) * jnp.sqrt(jnp.minimum(nearest / (2 * self.distance), 1.0))


def tilt_along(coordinate: ReactionCoordinate, path: Instanton) -> Tilt:
    """The tilt along a path that was found."""
    from scipy.integrate import cumulative_trapezoid
    from scipy.linalg import expm

    assert path.at is not None
    ts, change = ROWS * path.end, coordinate.moves.change
    counts, tilts = path.at(ts)
    moving = flow(coordinate, ts, counts, tilts)
    slopes = rates_and_slopes(coordinate, ts, counts)[1] * np.exp(tilts @ change.T)[..., None]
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
    table = TiltRow(counts, tilts, leads, np.sqrt(variance), (variance + np.log(blur)) / 2 - action)
    return Tilt(ts[-1], table)
