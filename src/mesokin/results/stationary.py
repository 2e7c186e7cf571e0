"""Statistics over the times and the runs of a stationary ensemble."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.numerics.tracing import is_traced
from mesokin.process.starts import Sample
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.curves import SampleSpectrum
from mesokin.results.ensemble import Ensemble
from mesokin.results.moments import Errors, Moments, bessel
from mesokin.results.neighbours import Neighbours, differenced
from mesokin.results.result import Result
from mesokin.results.solution import accumulation_note
from mesokin.results.units import Units, aligned

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Timing(NamedTuple):
    """How long each run settles, and how long it is then sampled."""

    burn_in: float
    duration: float


class Stationary(Result, Moments):
    """The stationary `mean`, `variance`, `fano` and `cv` by name, with `stderr`.

    Attributes:
        runs: The samples behind them.
        accumulating: The species left out because they only accumulate.
    """

    runs: Ensemble
    _absent: tuple[tuple[str, str], ...] = eqx.field(static=True)
    species: tuple[str, ...] = eqx.field(static=True)
    accumulating: tuple[str, ...] = eqx.field(static=True)
    # The least sampling variances of the mean and the variance, from states seldom or never seen.
    _floor: Float[Array, "2 names"]

    @property
    def status(self) -> Int[Array, ""]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.runs.status

    @property
    def units(self) -> Units:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.runs.units

    @property
    def timing(self) -> Timing:
        """The timing that was used. Pass it back as `timing=` under `jit` or `vmap`."""
        first, *_, last = np.asarray(self.runs.ts).tolist()
        return Timing(first, last - first)

    def _named(self, array: Array) -> Named:
        return Named(self.runs.mean.names, array, self._absent)

    @property
    def mean(self) -> Named:
        """The mean over all times and runs."""
        return self._named(self.runs.mean.array.mean(axis=-2))

    @property
    def variance(self) -> Named:
        """The variance between the runs, which is unbiased, averaged over the times."""
        variance = self.runs.variance.array.mean(axis=-2)
        return self._named(variance + self._recentring())

    def cov(self, first: str, second: str) -> Float[Array, ""]:
        """The covariance of two names, in the same way."""
        return self.runs.cov(first, second).mean(axis=-1) + self._recentring(first, second)

    def _recentring(self, *names: str) -> Any:
        """Zero, with a derivative that cancels the noise of centring each time by itself."""
        runs = self.runs
        if runs._log_weight is None or not is_traced(runs):
            return 0.0
        means = dataclasses.replace(runs, _values=lax.stop_gradient(runs._values)).mean
        offsets = means.like(means.array - means.array.mean(axis=-2, keepdims=True))
        between = (
            (offsets[names[0]] * offsets[names[1]]).mean(-1)
            if names
            else (offsets.array**2).mean(-2)
        )
        return (between - lax.stop_gradient(between)) * bessel(runs.n)

    def probability(self, condition: str) -> Float[Array, ""]:
        """The fraction of all samples in which a condition holds."""
        return self.runs.probability(condition).mean(axis=-1)

    @property
    def stderr(self) -> Errors:
        """The standard errors of `mean`, `variance`, `fano` and `cv`, under those names.

        Samples within a run are correlated, so the errors come from the scatter between runs.
        """
        first, second = self._influences()
        products, freedom = (first**2, second**2, first * second), first.shape[-2] - 1
        of_mean, of_variance, between = (x.mean(axis=-2) / freedom for x in products)
        of_mean = jnp.maximum(of_mean, self._floor[..., 0, :])
        return self._errors(of_mean, jnp.maximum(of_variance, self._floor[..., 1, :]), between)

    def _influences(self) -> tuple[Float[Array, "runs names"], Float[Array, "runs names"]]:
        """How far each independent run lies from the mean, and from the variance."""
        deviations = self.runs.values.array - self.runs.mean.array[..., None, :, :]
        first, second = deviations.mean(axis=-2), (deviations**2).mean(axis=-2)
        return first, second - second.mean(axis=-2, keepdims=True)

    def _powers(self) -> Float[np.ndarray, "2 runs times names"]:
        """The deviations from the mean and their squares, up to a constant."""
        deviations = np.asarray(self.runs.values) - np.asarray(self.mean)
        return np.stack([deviations, deviations**2])

    @property
    def drifting(self) -> tuple[str, ...]:
        """The names whose mean or spread differs beyond doubt between early and late samples."""
        from scipy.stats import t

        powers, moving = self._powers(), False
        n = powers.shape[1]
        late = np.array_split(powers, 2, axis=2)[1].mean(axis=2, keepdims=True)
        # The first half shows a slow drift, and the first few samples a brief one.
        for parts in (2, 32):
            blocks = np.stack([x.mean(axis=2) for x in np.array_split(powers, parts, axis=2)], 2)
            change = (blocks - late)[:, :, 0]
            # Rare excursions can leave the first block with too little scatter of its own.
            scatter = np.maximum(change.var(axis=1, ddof=1), (blocks - late).var(axis=(1, 2)))
            limit = t.isf(1e-6, n - 1) * np.sqrt(scatter / n)
            moving |= np.abs(change.mean(axis=1)) > limit + 1e-9 * np.abs(np.asarray(self.mean))
        return tuple(np.array(self.mean.names)[np.any(moving, axis=0)].tolist())

    def spectrum(self) -> SampleSpectrum:
        """The sample spectrum, up to the angular frequency π over the spacing of the samples."""
        return self.runs.spectrum()

    def _samples(self) -> Float[Array, "samples species"]:
        structure = self.runs.readouts.structure
        if structure.steps or structure.division or structure.varied:
            raise ModelError(
                "these cells have steps under way, ages or values of their own, which a start "
                "cannot carry: begin the time course early enough for them to settle"
            )
        return self.runs.values.select(self.species).array.reshape(-1, len(self.species))

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        covariance = jnp.atleast_2d(jnp.cov(self._samples(), rowvar=False))
        return self.mean.select(self.species), covariance, self.units

    def as_sample(self) -> Sample:
        values = self._samples()
        return values, jnp.full(len(values), 1 / len(values))

    def _rescaled(self, factors: Named) -> Self:
        scale = aligned(factors, self.runs.mean.names, self._floor.ndim)
        floor = self._floor * scale ** np.array([[2], [4]])
        return dataclasses.replace(self, runs=self.runs._rescaled(factors), _floor=floor)

    def _title(self) -> str:
        return f"{self.runs.method}, stationary: {self.runs.n:,} runs"

    def _table(self) -> "pd.DataFrame":
        columns = {}
        for statistic, stderr in self.stderr._asdict().items():
            columns |= {statistic: getattr(self, statistic), f"{statistic}_stderr": stderr}
        return tables.statistics(None, columns)

    def _notes(self) -> list[str]:
        return accumulation_note(self.accumulating)

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars of the Fano factors with their standard errors."""
        fano = self.fano.select(plots.chosen(names, self.mean.names))
        return plots.bars(fano, ax, "Fano factor (simulation)", style, self.stderr.fano)


class PooledStationary(Stationary):
    """The statistics of dividing cells, with the weighted samples of all times in one pool.

    The mix of ages at any one time is off by chance, while each run goes through all ages in turn.
    """

    # The runs fall into so many independent groups, in order.
    _groups: int = eqx.field(static=True)
    # The log-weights that half as long a memory of growth gives, where weights have a memory.
    _hasty: Float[Array, "runs times"] | None

    @property
    def _alone(self) -> Self:
        return dataclasses.replace(self, runs=self.runs._alone)

    @property
    def _neighbours(self) -> Neighbours | None:
        def pooled(runs: Ensemble, floor: Array) -> Self:
            return dataclasses.replace(self, runs=runs, _floor=floor, _groups=runs.n, _hasty=None)

        return self.runs._neighbours and self.runs._neighbours.map(pooled, self._floor)

    @property
    def _weights(self) -> Float[Array, "runs times 1"]:
        """With a mean of 1."""
        if (logs := self.runs._log_weight) is None:
            return jnp.ones_like(self.runs._values.array[..., :1])
        weights = jnp.exp(logs)[..., None]
        return weights / weights.mean(axis=(-3, -2), keepdims=True)

    def _by_group(self, values: Float[Array, "runs times names"]) -> Array:
        """The weighted mean of each group at each time."""
        *batch, _, times, names = values.shape
        return (self._weights * values).reshape(*batch, self._groups, -1, times, names).mean(-3)

    def _pooled(self, values: Float[Array, "runs times names"]) -> Float[Array, " names"]:
        return (self._weights * values).mean(axis=(-3, -2))

    @property
    def _deviations(self) -> Named:
        values = self.runs._values
        return values.like(values.array - self.mean.array[..., None, None, :])

    def _covariance(self, first: Array, second: Array) -> Float[Array, " names"]:
        """With what deviations from an estimated mean lack: the variance of that estimate."""
        a, b = (self._by_group(x).mean(axis=-2) for x in (first, second))
        return self._pooled(first * second) + (a * b).mean(axis=-2) / (self._groups - 1)

    @property
    @differenced
    def mean(self) -> Named:
        """The mean over all times and runs."""
        values = self.runs._values.array
        # A constant then comes out as it is, and not off by the rounding of the weights.
        origin = lax.stop_gradient(values[..., :1, :1, :])
        return self._named(origin[..., 0, 0, :] + self._pooled(values - origin))

    @property
    @differenced
    def variance(self) -> Named:
        """The variance over all times and runs."""
        return self._named(self._covariance(*[self._deviations.array] * 2))

    @differenced
    def cov(self, first: str, second: str) -> Float[Array, ""]:
        deviations = self._deviations
        return self._covariance(deviations[first][..., None], deviations[second][..., None])[..., 0]

    def probability(self, condition: str) -> Float[Array, ""]:
        return jnp.mean(self.runs.probability(condition) * self._weights.mean(axis=(0, 2)))

    @property
    @differenced
    def stderr(self) -> Errors:
        return super().stderr

    def _moments_by_group(self) -> tuple[Array, Array]:
        deviations = self._deviations.array
        excess = deviations**2 - self._pooled(deviations**2)[..., None, None, :]
        return self._by_group(deviations), self._by_group(excess)

    def _influences(self) -> tuple[Float[Array, "runs names"], Float[Array, "runs names"]]:
        first, second = self._moments_by_group()
        return first.mean(axis=-2), second.mean(axis=-2)

    def _powers(self) -> Float[np.ndarray, "2 runs times names"]:
        return np.stack(self._moments_by_group())

    @property
    def hasty(self) -> Self | None:
        """The same samples weighted by half as much of their past, if any of it counts."""
        runs = dataclasses.replace(self.runs, _log_weight=self._hasty)
        return None if self._hasty is None else dataclasses.replace(self, runs=runs)

    def spectrum(self) -> SampleSpectrum:
        if self.runs.population:
            raise ModelError('a spectrum follows one cell in time: pass sampling="lineage"')
        return super().spectrum()

    def _title(self) -> str:
        return f"{super()._title()}, {'as a population' if self.runs.population else 'lineages'}"
