"""Statistics of an ensemble whose runs were not kept."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.errors import unknown_name
from mesokin.network.expression import slack
from mesokin.network.named import Named
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.moments import Errors, Moments, bessel, weighted_errors
from mesokin.results.neighbours import Neighbours, differenced
from mesokin.results.result import Result
from mesokin.results.units import Units, aligned

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes


class PowerSums(NamedTuple):
    """Sums over some runs, from which those of all runs can be merged without loss.

    Attributes:
        weight: The number of runs, carrying the derivative of their likelihood.
        central: The sums of the second, third and fourth powers about the mean.
        bins: The runs in each bin, with one more bin at each end for those outside the edges.
        squared: For a population, the same sums under the squares of the weights.
        log_unit: For a population, the logarithm of the weight that counts as 1.
    """

    weight: Float[Any, "times 1"]
    mean: Float[Array, "times names"]
    central: tuple[Float[Array, "times names"], ...]
    bins: dict[str, Float[Array, "times bins"]]
    firings: Int[Array, ""]
    squared: "PowerSums | None" = None
    log_unit: Float[Array, "times 1"] | None = None

    @property
    def effective_runs(self) -> Float[Array, " times"]:
        """As many runs of equal weight would give a mean as well."""
        return (self.weight if self.squared is None else self.weight**2 / self.squared.weight)[
            ..., 0
        ]

    def about(self, mean: Array) -> tuple[Array, ...]:
        """The `central` sums, about another mean."""
        d, (m2, m3, m4) = self.mean - mean, self.central
        return (
            m2 + self.weight * d**2,
            m3 + 3 * d * m2 + self.weight * d**3,
            m4 + 4 * d * m3 + 6 * d**2 * m2 + self.weight * d**4,
        )


def power_sums(
    values: Named,
    weights: Float[Any, "runs times"] | None,
    firings: Int[Any, " runs"],
    edges: Mapping[str, np.ndarray],
) -> PowerSums:
    """The sums over some runs, in NumPy or JAX. With no `weights`, each counts once."""
    xp, (runs, times, _) = jnp if is_traced(values, weights) else np, values.array.shape

    def total(terms: Any) -> Any:
        return xp.sum(terms if weights is None else weights[..., None] * terms, axis=0)

    weight = np.full((times, 1), float(runs)) if weights is None else total(1.0)
    mean = total(values.array) / (weight + (weight == 0))
    offsets = values.array - mean
    squares = offsets * offsets
    central = (total(squares), total(squares * offsets), total(squares * squares))

    def binned(samples: Any, cuts: np.ndarray) -> Any:
        size, each = len(cuts) + 1, None if weights is None else weights.ravel()
        places = xp.searchsorted(cuts - slack(cuts, np), samples, side="right")
        count = np.bincount if xp is np else functools.partial(jnp.bincount, length=times * size)
        places = (places + size * np.arange(times)).ravel()
        return count(places, each, minlength=times * size).reshape(times, size).astype(float)

    bins = {name: binned(values[name], cuts) for name, cuts in edges.items()}
    return PowerSums(weight, mean, central, bins, firings.sum())


def population_sums(
    values: Named,
    log_weights: Float[Array, "runs times"],
    firings: Int[Array, " runs"],
    edges: Mapping[str, np.ndarray],
) -> PowerSums:
    """`power_sums` under weights that double with each generation, and so could overflow."""
    log_unit = jnp.maximum(jax.lax.stop_gradient(log_weights).max(axis=0), 0.0)
    weights = jnp.exp(log_weights - log_unit)
    squared = power_sums(values, weights**2, firings, {})
    sums = power_sums(values, weights, firings, edges)
    return sums._replace(squared=squared, log_unit=log_unit[:, None])


def _reweighted(sums: PowerSums, factor: Any) -> PowerSums:
    weight, central, bins = jax.tree.map(
        lambda x: x * factor, (sums.weight, sums.central, sums.bins)
    )
    squared = sums.squared and _reweighted(sums.squared, factor**2)
    return PowerSums(weight, sums.mean, central, bins, sums.firings, squared)


def _in_other_units(sums: PowerSums, factor: Array) -> PowerSums:
    central = tuple(x * factor**p for p, x in enumerate(sums.central, start=2))
    squared = sums.squared and _in_other_units(sums.squared, factor)
    return sums._replace(mean=sums.mean * factor, central=central, squared=squared)


def merge(a: PowerSums, b: PowerSums) -> PowerSums:
    """The sums over both sets of runs, in NumPy or JAX."""
    if a.log_unit is not None and b.log_unit is not None:
        xp = jnp if is_traced(a, b) else np
        log_unit = xp.maximum(a.log_unit, b.log_unit)
        first = _reweighted(a, xp.exp(a.log_unit - log_unit))
        second = _reweighted(b, xp.exp(b.log_unit - log_unit))
        return merge(first, second)._replace(log_unit=log_unit)
    weight = a.weight + b.weight
    mean = a.mean + (b.mean - a.mean) * b.weight / (weight + (weight == 0))
    central, bins = jax.tree.map(operator.add, (a.about(mean), a.bins), (b.about(mean), b.bins))
    squared = a.squared and b.squared and merge(a.squared, b.squared)
    return PowerSums(weight, mean, central, bins, a.firings + b.firings, squared)


class Histogram(NamedTuple):
    """The fraction of runs in each bin [left, right) at each time, and outside all of them."""

    edges: Float[Array, " bins+1"]
    fractions: Float[Array, "times bins"]
    below: Float[Array, " times"]
    above: Float[Array, " times"]


class Summary(Result, Moments):
    """The mean, variance and histograms of an ensemble at each output time.

    Attributes:
        ts: The output times.
        n: The number of runs.
    """

    ts: Float[Array, " times"]
    units: Units
    status: Int[Array, ""]
    _sums: PowerSums
    _edges: dict[str, Float[Array, " edges"]]
    n: int = eqx.field(static=True)
    method: str = eqx.field(static=True)
    _neighbours: Neighbours | None = None

    @property
    def _alone(self) -> Self:
        return dataclasses.replace(self, _neighbours=None)

    @property
    @differenced
    def mean(self) -> Named:
        """The mean over the runs at each time."""
        return self.units.molecules.like(self._sums.mean)

    @property
    @differenced
    def variance(self) -> Named:
        """The unbiased sample variance at each time."""
        runs = self.n if self._sums.squared is None else self.effective_runs[..., None]
        return self.mean.like(self._sums.central[0] / self._sums.weight * bessel(runs))

    @property
    @differenced
    def stderr(self) -> Errors:
        """The standard errors of `mean`, `variance`, `fano` and `cv`, under those names."""
        m2, m3, m4 = (x / self._sums.weight for x in self._sums.central)
        if (squared := self._sums.squared) is not None:
            heavy = [x / squared.weight for x in squared.about(self._sums.mean)]
            shift, runs = squared.mean - self._sums.mean, self.effective_runs[..., None]
            return self._errors(*weighted_errors(m2, (shift, *heavy), runs))
        return self._errors(*(x / (self.n - 1) for x in (m2, m4 - m2**2, m3)))

    @property
    def effective_runs(self) -> Float[Array, " times"]:
        """`n`, or for a population as many runs of equal weight as would serve as well."""
        return self._sums.effective_runs

    @property
    def firings(self) -> Int[Array, ""]:
        """The reactions fired in all runs together."""
        return self._sums.firings

    @differenced
    def histogram(self, name: str) -> Histogram:
        """The histogram that was asked for."""
        if name not in self._edges:
            raise unknown_name(name, self._edges, "histogram")
        fractions = self._sums.bins[name] / self._sums.weight
        return Histogram(
            self._edges[name], fractions[..., 1:-1], fractions[..., 0], fractions[..., -1]
        )

    def _rescaled(self, factors: Named) -> Self:
        factor = aligned(factors, factors.names, self._sums.mean.ndim)
        return dataclasses.replace(
            self,
            units=self.units.after(factors),
            _sums=_in_other_units(self._sums, factor),
            _edges={name: cuts * factors[name][..., None] for name, cuts in self._edges.items()},
            _neighbours=self._neighbours and self._neighbours.map(Summary._rescaled, factors),
        )

    def _title(self) -> str:
        return f"{self.method}: {self.n:,} runs{', as a population' * bool(self._sums.squared)}"

    def _table(self) -> "pd.DataFrame":
        return tables.statistics(self.ts, {"mean": self.mean, "variance": self.variance})

    def to_xarray(self) -> "xr.Dataset":
        """The mean and variance as a dataset over the dimensions `statistic` and `time`."""
        import xarray as xr

        self._require_single()
        both = {
            k: (("statistic", "time"), np.array([v, self.variance[k]]))
            for k, v in self.mean.items()
        }
        return xr.Dataset(
            both, coords={"statistic": ["mean", "variance"], "time": np.asarray(self.ts)}
        )

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the mean with a band of one standard deviation."""
        mean = self.mean.select(plots.chosen(names, self.mean.names))
        return plots.mean_and_sd(self.ts, mean, self.sd, ax, style)
