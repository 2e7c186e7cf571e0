"""Power spectra of a stationary linear Langevin process, and their peaks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.numerics.linalg import expm, inverse, psd_factor
from mesokin.numerics.lyapunov import lyapunov


class Process(NamedTuple):
    """dη = `drift` η dt + noise of covariance `source` dt, in independent coordinates.

    `readout` η is the fluctuation of each species and formula, and `covariance` is stationary.
    """

    drift: Float[Array, "rank rank"]
    source: Float[Array, "rank rank"]
    covariance: Float[Array, "rank rank"]
    readout: Float[Array, "names rank"]

    @classmethod
    def stationary(cls, drift: Array, source: Array, readout: Array) -> "Process":
        covariance = lyapunov(drift, source)
        return cls(drift, source, (covariance + covariance.T) / 2, readout)

    @property
    def band(self) -> tuple[Array, Array]:
        """The frequencies between which the spectrum has its features: bounds on eigenvalues."""
        return 1 / jnp.abs(inverse(self.drift)).sum(), jnp.abs(self.drift).sum()


class Peak(NamedTuple):
    """The highest point of a power spectrum.

    Attributes:
        frequency: Its angular frequency: 0 if the spectrum only falls.
        power: The spectrum there.
        gain: That power divided by the power at frequency 0. Above 1, noise drives oscillations.
    """

    frequency: Array
    power: Array
    gain: Array


def power(process: Process, omega: Float[Array, ""]) -> Float[Array, " names"]:
    """The two-sided spectrum at one angular frequency."""
    response = process.readout @ inverse(1j * omega * jnp.eye(len(process.drift)) - process.drift)
    return jnp.sum((response @ process.source) * response.conj(), axis=1).real / (2 * jnp.pi)


def autocovariance(process: Process, lag: Float[Array, ""]) -> Float[Array, " names"]:
    """Each name's covariance with itself `lag` earlier."""
    later = process.readout @ expm(process.drift * jnp.abs(lag))
    return jnp.sum((later @ process.covariance) * process.readout, axis=1)


def transition(process: Process, span: Float[Array, ""]) -> tuple[Array, Array]:
    """Φ and L of the exact step η ← Φ η + L z over `span`, with z standard normal."""
    decay = expm(process.drift * span)
    return decay, psd_factor(process.covariance - decay @ process.covariance @ decay.T)


def peak(power: Callable[[Any, Array], Array], process: Any) -> Peak:
    """The peak of the first name's `power`, for a process that has a `band`."""
    frozen = lax.stop_gradient(process)

    def height(log_omega: Array, process: Any = frozen) -> Array:
        return power(process, jnp.exp(log_omega))[0]

    slope = jax.jacfwd(height)

    def climb(low: Array, high: Array) -> Array:
        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            rising = slope(middle) > 0
            return jnp.where(rising, middle, ends[0]), jnp.where(rising, ends[1], middle)

        return lax.fori_loop(0, 45, halve, (low, high))[0]

    # A narrow resonance can look lower on the grid than a broad one, so the best few are climbed
    # before they are compared.
    slowest, fastest = frozen.band
    grid = jnp.linspace(jnp.log(slowest / 1000), jnp.log(2 * fastest), 1024)
    heights = lax.map(height, grid, batch_size=64)
    summits = (heights[1:-1] >= heights[:-2]) & (heights[1:-1] >= heights[2:])
    _, best = lax.top_k(jnp.where(summits, heights[1:-1], -jnp.inf), 3)
    candidates = jax.vmap(climb)(grid[best], grid[best + 2])
    top = candidates[jnp.argmax(jax.vmap(height)(candidates))]

    at_zero = power(process, jnp.zeros(()))[0]
    exists = height(top) > at_zero * (1 + 1e-9)
    # Newton steps from the summit go nowhere, but give its position a first and second derivative.
    bend = jnp.where(exists, jax.jacfwd(slope)(top), -1.0)
    for _ in range(2):
        top = top - jnp.where(exists, slope(top, process), 0.0) / bend
    highest = jnp.where(exists, height(top, process), at_zero)
    return Peak(jnp.exp(top) * exists + 0 * at_zero, highest, highest / at_zero)
