"""Many runs of one network."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError
from mesokin.network.expression import holds
from mesokin.network.named import Named
from mesokin.network.text.syntax import as_expression
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.derivatives import refuse_derivative
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots, tables
from mesokin.results.moments import Errors, Moments, bessel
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


class SampleSpectrum(NamedTuple):
    """A power spectrum estimated from runs, on the scale of `Noise.spectrum`."""

    omega: Float[Array, " frequencies"]
    power: Named
    stderr: Named


class Ensemble(Result, Moments):
    """Sample paths at the output times. `runs["A"]` has shape (runs, times).

    Attributes:
        ts: The output times.
        firings: The reactions fired in each run.
        method: What made the paths.
    """

    ts: Float[Array, " times"]
    firings: Int[Array, " runs"]
    readouts: Readouts
    units: Units
    status: Int[Array, ""]
    _values: Named
    # Zeros whose derivative is each run's score. None if the paths are smooth or concrete.
    _log_weight: Float[Array, "runs times"] | None
    method: str = eqx.field(static=True)

    @property
    def values(self) -> Named:
        """The species and formulas in model units, shaped (runs, times, names)."""
        if self._log_weight is None or not is_traced(self):
            return self._values
        values, zeros = refuse_derivative((self._values, self._log_weight), _NO_PATH_DERIVATIVE)
        return values.like(values.array + zeros[..., None])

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
    def mean(self) -> Named:
        """The mean over the runs at each time."""
        return self._values.like(_mean(self._values.array, self._log_weight))

    @property
    def variance(self) -> Named:
        """The unbiased sample variance at each time."""
        return self._values.like(_central(self._values.array, self._log_weight, 2) * bessel(self.n))

    @property
    def stderr(self) -> Errors:
        """The standard errors of `mean`, `variance`, `fano` and `cv`, under those names."""
        m2, m3, m4 = (_central(self._values.array, self._log_weight, p) for p in (2, 3, 4))
        return self._errors(*(x / (self.n - 1) for x in (m2, m4 - m2**2, m3)))

    def cov(self, first: str, second: str) -> Float[Array, " times"]:
        """The unbiased sample covariance of two names."""
        offsets = [self._values[k] - self.mean[k][..., None, :] for k in (first, second)]
        return _mean((offsets[0] * offsets[1])[..., None], self._log_weight)[..., 0] * bessel(
            self.n
        )

    def probability(self, condition: str) -> Float[Array, " times"]:
        """The fraction of runs in which a condition such as `"A + 2 * B >= 40"` holds.

        Species and formulas are in the units of this result: after `counts()`, in molecules.
        """
        self._require_single()
        met = holds(as_expression(condition), self.readouts.scope(self._values))
        met = jnp.broadcast_to(met, (self.n, len(self.ts))) + jnp.where(self.ok, 0.0, jnp.nan)
        return _mean(met[..., None], self._log_weight)[..., 0]

    def expect(self, function: Callable[[Named], Any]) -> Any:
        """The mean over the runs of `function(run)`, where `run["A"]` has shape (times,).

        Unlike the paths themselves it can be differentiated, even if `function` is an indicator.
        """
        self._require_single()
        if not callable(function):
            raise ModelError("expect takes a function of one run: for text, use probability")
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

    def _rescaled(self, factors: Named) -> Self:
        values, units = scaled_paths(self._values, factors), self.units.after(factors)
        readouts = self.readouts.before_converting(self._values)
        return dataclasses.replace(self, _values=values, readouts=readouts, units=units)

    def _title(self) -> str:
        return f"{self.method}: {self.n:,} run{'s' * (self.n > 1)}"

    def _summary(self) -> "pd.DataFrame":
        if self.n == 1:
            return tables.by_time(self.ts, self.mean)
        return tables.statistics(self.ts, {"mean": self.mean, "variance": self.variance})

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = pd.MultiIndex.from_product(
            [range(self.n), np.asarray(self.ts)], names=["run", "time"]
        )
        values = np.asarray(self.values).reshape(len(rows), -1)
        return pd.DataFrame(values, index=rows, columns=pd.Index(self.values.names))

    def to_xarray(self) -> "xr.Dataset":
        """The paths as a dataset over the dimensions `run` and `time`."""
        import xarray as xr

        self._require_single()
        variables = {name: (("run", "time"), np.asarray(self[name])) for name in self.values}
        return xr.Dataset(variables, coords={"run": np.arange(self.n), "time": np.asarray(self.ts)})

    def plot(
        self, names: plots.Names = None, *, ax: "Axes | None" = None, paths: int = 3, **style: Any
    ) -> "Axes":
        """Draw the mean, a band of one standard deviation, and the first few paths."""
        self._require_single()
        names = plots.chosen(names, self.values.names)
        singles = {name: self[name][:paths] for name in names}
        return plots.mean_and_sd(self.ts, self.mean.select(names), self.sd, ax, style, singles)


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
