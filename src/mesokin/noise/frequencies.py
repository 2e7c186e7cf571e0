"""What stationary noise says about frequencies and lags, with or without delays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from mesokin.network.named import Named
from mesokin.noise import spectrum
from mesokin.noise.delayed import spectrum as delayed
from mesokin.noise.delayed.spectrum import DelayedProcess
from mesokin.noise.spectrum import Peak, Process
from mesokin.numerics.compiled import jit
from mesokin.results.curves import POWER, Curves
from mesokin.results.units import scaled


class Spectra:
    """For a result that has a stationary process."""

    _variance: Named
    _dynamics: Any

    def _stationary(self, what: str) -> Process | DelayedProcess:
        raise NotImplementedError

    def _over_members(self, function: Callable[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError

    @property
    def _power(self) -> Callable[[Any, Array], Array]:
        return delayed.power if isinstance(self._dynamics, DelayedProcess) else spectrum.power

    def _curve(self, function: Callable[[Any, Array], Array], what: str, at: ArrayLike) -> Named:
        points = jnp.asarray(at, float)
        values = self._over_members(lambda p: _along(function, p, points))(self._stationary(what))
        return self._variance.like(values)

    def spectrum(self, omega: ArrayLike) -> Curves:
        """The power spectrum at angular frequencies. Over all real ω it sums to the variance."""
        return Curves.of(self._curve(self._power, "a spectrum", omega), POWER, omega)

    def autocovariance(self, lags: ArrayLike) -> Curves:
        """Each name's covariance with itself a lag earlier."""
        kind = delayed if isinstance(self._dynamics, DelayedProcess) else spectrum
        values = self._curve(kind.autocovariance, "an autocorrelation in one lag", lags)
        return Curves.of(values, "autocovariance", lags)

    def autocorrelation(self, lags: ArrayLike) -> Curves:
        """The autocovariance divided by the variance."""
        variance = self._variance
        inverse = jnp.where(
            variance.array > 0, 1 / jnp.where(variance.array > 0, variance.array, 1), jnp.nan
        )
        values = scaled(self.autocovariance(lags), variance.like(inverse))
        return Curves.of(values, "autocorrelation", lags)

    def peak(self, name: str) -> Peak:
        """The highest point of a spectrum: `frequency`, `power`, and `gain` over ω = 0."""
        process, row = self._stationary("a spectrum"), self._variance.position(name)
        process = process._replace(readout=process.readout[..., row : row + 1, :])
        return self._over_members(functools.partial(_peak, self._power))(process)


_peak = jit(spectrum.peak, static_argnums=0)


@functools.partial(jit, static_argnums=0)
def _along(function: Callable[[Any, Array], Array], process: Any, points: Array) -> Array:
    values = jax.lax.map(lambda x: function(process, x), points.ravel(), batch_size=256)
    return values.reshape(*points.shape, len(process.readout))
