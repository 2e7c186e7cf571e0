"""Snapshots in which a measured property of each cell, such as its size, is a parameter.

The network is solved on a grid of the property, and each cell's log-likelihood is interpolated. A
property with few values is solved at those.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import TooLargeError, listing
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values
from mesokin.inference.likelihoods.mixed.courses import property_notes
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.inference.likelihoods.start import Own
from mesokin.inference.likelihoods.term import Outcome, scatter_root
from mesokin.numerics.compiled import jit
from mesokin.observation.data import Data
from mesokin.process.status import Status, first_failure

Axes = tuple[Float[Any, " points"], ...]

# The points along each axis at first, and the most solves in all.
_FIRST_POINTS, _MOST_SOLVES = 12, 2500
# So many neighbours are interpolated. Fewer give a rougher value, which bounds the error.
_WINDOW, _ROUGHER = 6, 4
# What the rougher log-likelihood may be off by when the grid is chosen, and later.
_TOLERANCE, _FAILURE = 0.03, 0.5
# Simulated cells take the nearest of so many solves.
_FOR_SAMPLES = 256


class MeasuredSnapshots(Condition):
    """The `properties` are parameters with their columns, and each has one of the `axes`."""

    properties: tuple[tuple[str, str], ...] = eqx.field(static=True)
    axes: Axes
    dense: Axes
    logged: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, plain: Condition, properties: dict[str, str]) -> Self:
        columns = _columns(plain, properties.items()).T
        axes, dense = (
            tuple(_axis(x, points) for x in columns)
            for points in (_FIRST_POINTS, max(int(_FOR_SAMPLES ** (1 / len(columns))), _WINDOW))
        )
        parts = plain.term, plain.model, plain.observation, plain.rule, (*plain.held, *properties)
        logged = tuple(bool(axis[0] > 0) for axis in axes)
        return cls(*parts, tuple(properties.items()), axes, dense, logged)

    def _own(self, point: Any) -> Own:
        return lambda net: net.set(dict(zip(dict(self.properties), point, strict=True)))

    def _over(self, axes: Axes, values: Values, work: Callable, *extras: Any) -> Any:
        """`work(condition, *extras)` at each point of a grid."""
        points = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
        return lax.map(
            lambda x: work(self.of_one_cell(values, self._own(x[0])), *x[1:]), (points, *extras)
        )

    def _weights(self, axes: Axes, window: int) -> Float[Array, "points rows"]:
        total = jnp.ones((1, self.term.data.ts.size))
        columns = jnp.asarray(_columns(self, self.properties)).T
        for axis, column, logged in zip(axes, columns, self.logged, strict=True):
            scale = jnp.log if logged else jnp.asarray
            own = _lagrange(
                scale(axis), scale(jnp.where(jnp.isnan(column), axis[0], column)), window
            )
            total = (total[:, None] * own).reshape(-1, total.shape[1])
        return total

    def _interpolated(self, tables: Array, window: int = _WINDOW) -> Array:
        """From the rows at each point. A far point may give a cell no chance, and has no weight."""
        weights = self._weights(self.axes, window)[..., None]
        rows = tables.reshape(*weights.shape[:2], -1)
        return jnp.sum(weights * jnp.where(weights == 0, 0.0, rows), axis=0).reshape(
            tables.shape[1:]
        )

    def _found(self, values: Values, checking: Any) -> tuple[Outcome, Array, Int[Array, " points"]]:
        """With the error of the grid, and the status of each solve."""
        each = self._over(self.axes, values, lambda x: x.evaluate({}, jax.random.key(0), checking))
        logs, rough, nearest = (
            self._interpolated(each.pointwise[0], window) for window in (_WINDOW, _ROUGHER, 1)
        )
        change = lax.stop_gradient(logs - rough)
        error = jnp.maximum(jnp.abs(change.sum()), jnp.sqrt(jnp.sum(change**2)))
        statuses = jnp.where(each.status == Status.IMPOSSIBLE_DATA, Status.OK, each.status)
        status = first_failure(
            statuses[jnp.argmax(statuses != Status.OK)],
            (jnp.any(nearest == -jnp.inf), Status.IMPOSSIBLE_DATA),
            (~(error < _FAILURE), Status.TOO_FEW_NODES),
        )
        residuals = each.residuals and each.residuals._replace(ts=None)
        residuals = residuals and jax.tree.map(self._interpolated, residuals)
        residuals = residuals and residuals._replace(ts=self.term.data.ts)
        cells = ~jnp.isnan(DataRows(self.term.data, self.term.wiring).measured).all(axis=1)
        roots = (scatter_root(logs.T, 1.0 * cells[None]),)
        return Outcome(logs.sum(), status, (logs,), roots, residuals), error, statuses

    def evaluate(self, values: Values, key: PRNGKeyArray, checking: Any = None) -> Outcome:
        return self._found(values, checking)[0]

    def residuals(self, values: Values, key: PRNGKeyArray) -> dict[str, Array]:
        found = self._over(self.axes, values, lambda x: x.residuals({}, key))
        return {name: self._interpolated(tables) for name, tables in found.items()}

    def sample(self, values: Values, key: PRNGKeyArray, **options: Any) -> Data:
        wiring, nearest = self.term.wiring, self._weights(self.dense, 1).argmax(axis=0)

        def draw(condition: Condition) -> Array:
            return DataRows(condition.sample({}, key), wiring).measured

        drawn = self._over(self.dense, values, draw)[nearest, jnp.arange(len(nearest))]
        return DataRows(self.term.data, wiring).filled(drawn)

    def root(self, values: Values, key: PRNGKeyArray) -> Array:
        ts = self.term.data.ts

        def of_nearest(condition: Condition, here: Array) -> Array:
            only = jnp.where(here.reshape(ts.shape) > 0, ts, jnp.nan)
            return eqx.tree_at(lambda x: x.term.data.ts, condition, only).root({}, key)

        return self._over(self.dense, values, of_nearest, self._weights(self.dense, 1)).ravel()

    def _corners(self) -> list[tuple]:
        return list(itertools.product(*((axis[0], axis[-1]) for axis in self.axes)))

    def chosen(self, values: Values) -> Self:
        def for_point(condition: Self, point: tuple) -> Self:
            return condition.chosen_for(values, self._own(point))

        condition, tried = functools.reduce(for_point, self._corners(), self), set()
        while True:
            status, error, statuses = jax.device_get(_tried(condition, values))
            points = itertools.compress(itertools.product(*condition.axes), statuses != Status.OK)
            if failed := [point for point in points if point not in tried]:
                condition = for_point(condition, failed[-1])
                tried.add(failed[-1])
            elif status in (Status.OK, Status.TOO_FEW_NODES) and not error < _TOLERANCE:
                condition = condition._finer()
            else:
                return condition

    def _finer(self) -> Self:
        pairs = zip(_columns(self, self.properties).T, self.axes, strict=True)
        axes = tuple(_axis(column, 2 * len(axis)) for column, axis in pairs)
        if math.prod(map(len, axes)) > _MOST_SOLVES:
            raise TooLargeError(
                f"the cells differ too much in {listing(dict(self.properties))} for "
                f"{_MOST_SOLVES:,} solves: round each to a few values"
            )
        return dataclasses.replace(self, axes=axes)

    def review(self, values: Values, key: Any) -> None:
        middle = [np.median(axis) for axis in self.axes]
        self.of_one_cell(values, self._own(middle)).review({}, key)

    def notes(self) -> list[str]:
        return property_notes(self.properties)


@jit
def _tried(condition: MeasuredSnapshots, values: Values) -> tuple[Array, Array, Array]:
    outcome, error, statuses = condition._found(values, None)
    return outcome.status, error, statuses


def _columns(condition: Condition, properties: Any) -> Float[Any, "rows properties"]:
    rows = DataRows(condition.term.data, condition.term.wiring)
    return rows.columns(tuple(column for _, column in properties))


def _axis(column: np.ndarray, points: int) -> Float[np.ndarray, " points"]:
    """The column's own values if they are few, and else points that are even in its logarithm."""
    distinct = np.unique(column[~np.isnan(column)])
    if len(distinct) <= points:
        return distinct
    return (np.geomspace if distinct[0] > 0 else np.linspace)(distinct[0], distinct[-1], points)


def _lagrange(axis: Array, x: Float[Array, " rows"], window: int) -> Float[Array, "points rows"]:
    """The weights of the polynomial through each value's nearest points."""
    if window == 1:
        return jax.nn.one_hot(jnp.abs(axis[:, None] - x).argmin(axis=0), len(axis), axis=0)
    window = min(window, len(axis))
    first = jnp.clip(jnp.searchsorted(axis, x) - window // 2, 0, len(axis) - window)
    places = first + jnp.arange(window)[:, None]
    near, same = axis[places], np.eye(window, dtype=bool)[..., None]
    ratios = (x - near) / jnp.where(same, 1.0, near[:, None] - near)
    weights = jnp.where(same, 1.0, ratios).prod(axis=1)
    return jnp.sum(weights[:, None] * jax.nn.one_hot(places, len(axis), axis=1), axis=0)
