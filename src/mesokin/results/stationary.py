"""Statistics over the times and the runs of a stationary ensemble."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.network.named import Named
from mesokin.process.starts import Sample
from mesokin.results import plots, tables
from mesokin.results.ensemble import Ensemble, SampleSpectrum
from mesokin.results.moments import Errors, Moments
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
        return self._named(self.runs.variance.array.mean(axis=-2))

    def cov(self, first: str, second: str) -> Float[Array, ""]:
        """The covariance of two names, in the same way."""
        return self.runs.cov(first, second).mean(axis=-1)

    def probability(self, condition: str) -> Float[Array, ""]:
        """The fraction of all samples in which a condition holds."""
        return self.runs.probability(condition).mean(axis=-1)

    @property
    def stderr(self) -> Errors:
        """The standard errors of `mean`, `variance`, `fano` and `cv`, under those names.

        Samples within a run are correlated, so the errors come from the scatter between runs.
        """
        deviations = self.runs.values.array - self.runs.mean.array[..., None, :, :]
        first, second = deviations.mean(axis=-2), (deviations**2).mean(axis=-2)
        second = second - second.mean(axis=-2, keepdims=True)
        products = (first**2, second**2, first * second)
        of_mean, of_variance, between = (x.mean(axis=-2) / (self.runs.n - 1) for x in products)
        of_mean = jnp.maximum(of_mean, self._floor[..., 0, :])
        return self._errors(of_mean, jnp.maximum(of_variance, self._floor[..., 1, :]), between)

    @property
    def drifting(self) -> tuple[str, ...]:
        """The names whose mean or spread differs beyond doubt between early and late samples."""
        from scipy.stats import t

        deviations = np.asarray(self.runs.values) - np.asarray(self.mean)
        powers, moving = np.stack([deviations, deviations**2]), False
        late = np.array_split(powers, 2, axis=2)[1].mean(axis=2, keepdims=True)
        # The first half shows a slow drift, and the first few samples a brief one.
        for parts in (2, 32):
            blocks = np.stack([x.mean(axis=2) for x in np.array_split(powers, parts, axis=2)], 2)
            change = (blocks - late)[:, :, 0]
            # Rare excursions can leave the first block with too little scatter of its own.
            scatter = np.maximum(change.var(axis=1, ddof=1), (blocks - late).var(axis=(1, 2)))
            limit = t.isf(1e-6, self.runs.n - 1) * np.sqrt(scatter / self.runs.n)
            moving |= np.abs(change.mean(axis=1)) > limit + 1e-9 * np.abs(np.asarray(self.mean))
        return tuple(np.array(self.mean.names)[np.any(moving, axis=0)].tolist())

    def spectrum(self) -> SampleSpectrum:
        """The sample spectrum, up to the angular frequency π over the spacing of the samples."""
        return self.runs.spectrum()

    def _samples(self) -> Float[Array, "samples species"]:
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

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars of the Fano factors with their standard errors."""
        self._require_single()
        fano = self.fano.select(plots.chosen(names, self.mean.names))
        return plots.bars(fano, ax, "Fano factor (simulation)", style, self.stderr.fano)
