"""Many runs of one network."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.errors import ModelError
from mesokin.network.expression import holds
from mesokin.network.named import Named
from mesokin.network.text.syntax import as_expression
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.derivatives import refuse_derivative
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.curves import SampleSpectrum
from mesokin.results.moments import Errors, Moments, bessel, weighted_errors
from mesokin.results.neighbours import Neighbours, differenced
from mesokin.results.oscillation import Oscillation, oscillation
from mesokin.results.readouts import Readouts
from mesokin.results.result import Result
from mesokin.results.units import Units, scaled_paths

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes

_NO_PATH_DERIVATIVE = (
    "single runs are whole numbers and have no derivative, so a statistic computed from them would "
    "get a wrong one: use runs.mean, runs.variance, runs.fano or runs.expect(fn)"
)


class Lineages(NamedTuple):
    """The paths behind a population, and the share of its cells that each stands for."""

    values: Named
    weights: Float[Array, "runs times"]


class Ensemble(Result, Moments):
    """Sample paths at the output times. `runs["A"]` has shape (runs, times).

    For a population, each time has a snapshot of as many cells as there are runs, drawn from the
    `lineages` by their weights. The rows are then no paths.

    Attributes:
        ts: The output times.
        firings: The reactions fired in each run.
        method: What made the paths.
        population: Whether the runs are weighted to describe all descendants of dividing cells.
    """

    ts: Float[Array, " times"]
    firings: Int[Array, " runs"]
    readouts: Readouts
    units: Units
    status: Int[Array, ""]
    _values: Named
    # Its derivative is each run's score. Outside a population it is zero, or None if the paths are
    # smooth or concrete.
    _log_weight: Float[Array, "runs times"] | None
    method: str = eqx.field(static=True)
    population: bool = eqx.field(static=True, default=False)
    _neighbours: Neighbours | None = None

    @property
    def _alone(self) -> Self:
        return dataclasses.replace(self, _neighbours=None)

    @property
    def values(self) -> Named:
        """The species and formulas in model units, shaped (runs, times, names)."""
        if not self.population:
            return self._paths
        values, weights = self.lineages
        return values.like(_resampled(values.array, weights))

    @property
    def _paths(self) -> Named:
        if self._log_weight is None or not is_traced(self):
            return self._values
        values, logs = self._values, self._log_weight
        if self._neighbours is not None:
            logs += self._neighbours.moves.sum(axis=-1)[..., None, None]
        values, logs = refuse_derivative((values, logs), _NO_PATH_DERIVATIVE)
        return values.like(values.array + 0 * logs[..., None])

    @property
    def lineages(self) -> Lineages:
        """The paths as they were run. Their weights add up to 1 at each time."""
        logs = jnp.zeros(self._values.array.shape[:-1]) if not self.population else self._log_weight
        return Lineages(self._paths, jax.nn.softmax(jnp.asarray(logs), axis=-2))

    @property
    def effective_runs(self) -> Float[Array, " times"]:
        """`n`, or for a population as many runs of equal weight as would serve as well."""
        if not self.population:
            return jnp.full(self.ts.shape, float(self.n))
        return effective_runs(self._log_weight)

    @property
    def _sample_size(self) -> Any:
        return self.effective_runs[..., None] if self.population else self.n

    def __getitem__(self, name: str) -> Float[Array, "runs times"]:
        return self.values[name]

    @property
    def _by_name(self) -> Named:
        return self._values

    @property
    def n(self) -> int:
        """The number of runs."""
        return self._values.array.shape[-3]

    @property
    @differenced
    def mean(self) -> Named:
        """The mean over the runs at each time."""
        return self._values.like(_mean(self._values.array, self._log_weight))

    @property
    @differenced
    def variance(self) -> Named:
        """The unbiased sample variance at each time."""
        spread = _central(self._values.array, self._log_weight, 2)
        return self._values.like(spread * bessel(self._sample_size))

    @property
    def fano(self) -> Named:
        """The variance of the molecule count over its mean: 1 for a Poisson distribution."""
        return self.counts().fano if self._lacks("molecules") else super().fano

    @property
    @differenced
    def stderr(self) -> Errors:
        """The standard errors of `mean`, `variance`, `fano` and `cv`, under those names."""
        values, logs = self._values.array, self._log_weight
        if self.population:
            spread, heavy = _central(values, logs, 2), _heavy_moments(values, logs)
            errors = self._errors(*weighted_errors(spread, heavy, self._sample_size))
        else:
            m2, m3, m4 = (_central(values, logs, p) for p in (2, 3, 4))
            errors = self._errors(*(x / (self.n - 1) for x in (m2, m4 - m2**2, m3)))
        if self._lacks("molecules") and self._records_sizes:
            return errors._replace(fano=self.counts().stderr.fano)
        return errors

    @differenced
    def cov(self, first: str, second: str) -> Float[Array, " times"]:
        """The unbiased sample covariance of two names."""
        offsets = [self._values[k] - self.mean[k][..., None, :] for k in (first, second)]
        products = _mean((offsets[0] * offsets[1])[..., None], self._log_weight)
        return (products * bessel(self._sample_size))[..., 0]

    @differenced
    def probability(self, condition: str) -> Float[Array, " times"]:
        """The fraction of runs in which a condition such as `"A + 2 * B >= 40"` holds.

        Species and formulas are in the units of this result: after `counts()`, in molecules.
        """
        self._require_single()
        met = holds(as_expression(condition), self.readouts.scope(self._values))
        met = jnp.broadcast_to(met, (self.n, len(self.ts))) + jnp.where(self.ok, 0.0, jnp.nan)
        return _mean(met[..., None], self._log_weight)[..., 0]

    @differenced
    def expect(self, function: Callable[[Named], Any]) -> Any:
        """The mean over the runs of `function(run)`, where `run["A"]` has shape (times,).

        Unlike the paths themselves it can be differentiated, even if `function` is an indicator.
        """
        self._require_single()
        if not callable(function):
            raise ModelError("expect takes a function of one run: for text, use probability")
        if self.population and len(self.ts) > 1:
            raise ModelError(
                "a population has other cells at each time, so a function of whole runs has no "
                "mean over it: simulate one output time, or use mean, cov or probability"
            )
        outputs = jax.vmap(function)(self._values)
        weights = jnp.ones(self.n) if self._log_weight is None else jnp.exp(self._log_weight[:, -1])
        # NaN weights would not do: XLA turns a product with a truth value into a choice of zero.
        blank = jnp.where(self.ok, 0.0, jnp.nan)
        return jax.tree.map(lambda x: jnp.tensordot(weights / weights.sum(), x + blank, 1), outputs)

    def spectrum(self) -> SampleSpectrum:
        """The mean periodogram, with a Hann window. Times must be evenly spaced and stationary.

        Power above the angular frequency π / spacing is folded back into the range shown.
        """
        self._require_single()
        spacing, times = (self.ts[-1] - self.ts[0]) / max(len(self.ts) - 1, 1), len(self.ts)
        if times < 8 or not (is_traced(self.ts) or np.allclose(np.diff(self.ts), spacing, 1e-6, 0)):
            raise ModelError("a sample spectrum needs at least 8 evenly spaced output times")
        window = np.hanning(times + 2)[1:-1, None]
        centre = self.mean.array.mean(axis=0)

        def periodogram(run: Named) -> tuple[Array, Array]:
            transform = jnp.fft.rfft(window * (run.array - centre), axis=0)
            power = (transform * transform.conj()).real * spacing / (2 * np.pi * np.sum(window**2))
            return power, power**2

        power, square = self.expect(periodogram)
        stderr = jnp.sqrt(jnp.maximum(square - power**2, 0.0) / (self.n - 1))
        omega = 2 * np.pi * jnp.fft.rfftfreq(times) / spacing
        return SampleSpectrum(omega, self._values.like(power), self._values.like(stderr))

    def oscillation(self, name: str, *, levels: ArrayLike | None = None) -> Oscillation:
        """The period of a name and its noise, with errors. Times must be evenly spaced.

        A turn is a rise through the higher of two `levels` after a fall through the lower. By
        default the runs are smoothed first, and the levels lie close to their mean. The first fifth
        of the turns is left out.
        """
        self._require_single()
        if self.population:
            raise ModelError("a population has other cells at each time: simulate lineages")
        return oscillation(self.ts, self[name], self.status, name, levels)

    def _rescaled(self, factors: Named) -> Self:
        values, units = scaled_paths(self._values, factors), self.units.after(factors)
        readouts = self.readouts.before_converting(self._values)
        nearby = self._neighbours and self._neighbours.map(Ensemble._rescaled, factors)
        return dataclasses.replace(
            self, _values=values, readouts=readouts, units=units, _neighbours=nearby
        )

    def _lacks(self, field: str) -> bool:
        """Whether this unit differs from run to run and along them, as compartments change size."""
        resized = self.readouts.structure.resized
        return field in dict(self.units.unknown) and any(name in self._values for name in resized)

    @property
    def _records_sizes(self) -> bool:
        structure = self.readouts.structure
        sizes = structure.reads(x for name in self._values for x in structure.unit_of(name))
        return all(name in self._values for name in sizes if name in structure.index)

    def _in_units(self, field: str) -> Self:
        if not (self._lacks(field) and self._records_sizes):
            return super()._in_units(field)
        readouts = self.readouts.before_converting(self._values)
        own, factors = readouts.in_units(field)
        units = self.units.lost("convert the runs first")
        units = dataclasses.replace(
            units,
            unknown=tuple(pair for pair in units.unknown if pair[0] != field),
            **{field: units.molecules.like(jnp.ones_like(units.molecules.array))},
        )
        values = scaled_paths(own, factors)
        nearby = self._neighbours and self._neighbours.map(lambda other: other._in_units(field))
        return dataclasses.replace(
            self, _values=values, readouts=readouts, units=units, _neighbours=nearby
        )

    def _title(self) -> str:
        title = f"{self.method}: {self.n:,} run{'s' * (self.n > 1)}"
        return f"{title}, as a population" if self.population else title

    def _summary(self) -> "pd.DataFrame":
        if self.n == 1:
            return tables.by_time(self.ts, self.mean)
        return tables.statistics(self.ts, {"mean": self.mean, "variance": self.variance})

    @property
    def _row(self) -> str:
        return "cell" if self.population else "run"

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        names = [self._row, "time"]
        rows = pd.MultiIndex.from_product([range(self.n), np.asarray(self.ts)], names=names)
        values = np.asarray(self.values).reshape(len(rows), -1)
        return pd.DataFrame(values, index=rows, columns=pd.Index(self.values.names))

    def to_xarray(self) -> "xr.Dataset":
        """The paths as a dataset over `run`, or a population's `cell`, and `time`."""
        import xarray as xr

        self._require_single()
        coords = {self._row: np.arange(self.n), "time": np.asarray(self.ts)}
        variables = {name: (tuple(coords), np.asarray(x)) for name, x in self.values.items()}
        return xr.Dataset(variables, coords=coords)

    @over_members
    def plot(
        self, names: plots.Names = None, *, ax: "Axes | None" = None, paths: int = 3, **style: Any
    ) -> "Axes":
        """Draw the mean, a band of one standard deviation, and the first few paths."""
        names = plots.chosen(names, self._values.names)
        singles = None if self.population else {name: self[name][:paths] for name in names}
        return plots.mean_and_sd(self.ts, self.mean.select(names), self.sd, ax, style, singles)


@jit
def effective_runs(log_weight: Float[Array, "runs times"]) -> Float[Array, " times"]:
    return 1 / jnp.sum(jax.nn.softmax(log_weight, axis=-2) ** 2, axis=-2)


@jit
def _resampled(values: Float[Array, "runs times names"], weights: Array) -> Array:
    """Systematic resampling at each time. The runs are in random order, so it needs no key."""
    runs = weights.shape[-2]
    comb = (np.arange(runs) + 0.5) / runs
    search = jnp.vectorize(lambda ends: jnp.searchsorted(ends, comb), signature="(n)->(n)")
    chosen = search(jnp.cumsum(weights, axis=-2).swapaxes(-1, -2)).swapaxes(-1, -2)
    return jnp.take_along_axis(values, chosen[..., None], axis=-3, mode="clip")


@jit
def _heavy_moments(values: Array, log_weight: Array) -> list[Array]:
    offsets = values - _mean(values, log_weight)[..., None, :, :]
    return [_mean(offsets**power, 2 * log_weight) for power in (1, 2, 3, 4)]


@jit
def _mean(values: Array, log_weight: Array | None) -> Array:
    if log_weight is None:
        return values.mean(axis=-3)
    # Dividing by the summed weights gives the likelihood-ratio gradient its baseline.
    weights = jnp.exp(log_weight)[..., None]
    return jnp.sum(weights * values, axis=-3) / weights.sum(axis=-3)


@filter_jit
def _central(values: Array, log_weight: Array | None, power: int) -> Array:
    return _mean((values - _mean(values, log_weight)[..., None, :, :]) ** power, log_weight)
