"""The algebra of Gaussians that pass through affine maps, and are conditioned.

Observing a value and drawing one are the same Kalman update, made one coordinate at a time. No
matrix is inverted, so a covariance may be singular, as conservation laws make it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.numerics.linalg import congruence, inverse, psd_factor
from mesokin.numerics.product import product

# A coordinate with less than this fraction of its variance left is fixed by the earlier ones.
_DETERMINED = 1e-10
# A measurement with less than this fraction left is certain: the rest is rounding error.
_EXACTLY_MEASURED = 1e-14
# It agrees with its prediction to this share of its value, or to the least number there is.
_AGREES, _TINY = 1e-9, 1e-300


class Gaussian(NamedTuple):
    mean: Float[Array, "*batch size"]
    covariance: Float[Array, "*batch size size"]

    def part(self, which: slice) -> "Gaussian":
        """The marginal of some coordinates."""
        return Gaussian(self.mean[..., which], self.covariance[..., which, which])


class Affine(NamedTuple):
    """y = `mean` + `slope` (x − E x) + e, where e has the covariance `noise`."""

    mean: Float[Array, " outputs"]
    slope: Float[Array, "outputs inputs"]
    noise: Float[Array, "outputs outputs"]


def _as_slice(places: np.ndarray) -> slice | np.ndarray:
    """A slice if there is one: the derivative of a gather is a scatter, which is slow."""
    consecutive = len(places) and np.all(np.diff(places) == 1)
    return slice(int(places[0]), int(places[-1]) + 1) if consecutive else places


def join(x: Gaussian, y: Affine, inputs: np.ndarray, kept: slice) -> Gaussian:
    """The joint distribution of y, a function of x's `inputs`, and the `kept` part of x."""
    read = _as_slice(inputs)
    cross = product(y.slope, x.covariance[read])
    own = product(cross[:, read], y.slope.T) + y.noise
    own, rest = (own + own.T) / 2, x.part(kept)
    if not rest.mean.size:
        return Gaussian(y.mean, own)
    covariance = jnp.block([[own, cross[:, kept]], [cross[:, kept].T, rest.covariance]])
    return Gaussian(jnp.concatenate([y.mean, rest.mean]), covariance)


def propagate(x: Gaussian, step: Affine, inputs: np.ndarray | None = None) -> Gaussian:
    """The state after `step`. Coordinates beyond the state, which a smoother adds, stay."""
    size = len(step.mean)
    return join(x, step, np.arange(size) if inputs is None else inputs, slice(size, None))


def _pin(covariance: Array, j: Array, skip: Array) -> tuple[Array, Array, Array]:
    """The covariance given coordinate j, how the mean moves for each sd of it, and 1 / sd."""
    scale = jnp.where(skip, 0.0, lax.rsqrt(jnp.where(skip, 1.0, covariance[j, j])))
    column = covariance[j] * scale
    return covariance - jnp.outer(column, column), column, scale


def loadings(
    covariance: Float[Array, "size size"], sampled: Int[np.ndarray, " n"], due: ArrayLike = True
) -> tuple[Float[Array, "size n"], Float[Array, "size size"]]:
    """How standard normal draws of the `sampled` coordinates move the mean, and what is left.

    If they are not `due`, nothing moves.
    """
    floor = _DETERMINED * jnp.abs(jnp.diag(covariance))

    def one(covariance: Array, j: Array) -> tuple[Array, Array]:
        return _pin(covariance, j, covariance[j, j] <= floor[j])[:2]

    rest, columns = lax.scan(one, covariance, jnp.asarray(sampled))
    free = ~np.isin(np.arange(len(covariance)), sampled)
    columns, rest = columns.T, rest * np.outer(free, free)
    return (columns, rest) if due is True else (columns * due, jnp.where(due, rest, covariance))


def draw(
    x: Gaussian, sampled: Int[np.ndarray, " n"], normals: Float[Array, " n"], due: ArrayLike = True
) -> Gaussian:
    """Draw the `sampled` coordinates, and condition the others on them."""
    if not len(sampled):
        return x
    columns, covariance = loadings(x.covariance, sampled, due)
    return Gaussian(x.mean + columns @ normals, covariance)


def observe(
    x: Gaussian, reading: Affine, y: Float[Array, " m"], present: Bool[Array, " m"]
) -> tuple[Gaussian, Float[Array, ""], Gaussian]:
    """The state given `y`, the log-density of `y`, and the distribution that `y` was to have."""
    count, size = reading.slope.shape
    joint = join(x, reading, np.arange(size), slice(None))
    floor = _EXACTLY_MEASURED * jnp.diag(joint.covariance)

    def one(joint: Gaussian, j: Array) -> tuple[Gaussian, Array]:
        variance, residual = joint.covariance[j, j], y[j] - joint.mean[j]
        certain = variance <= floor[j]
        skip = certain | ~present[j]
        covariance, column, scale = _pin(joint.covariance, j, skip)
        deviate = residual * scale
        density = -(deviate**2 + jnp.log(2 * math.pi * jnp.where(skip, 1.0, variance))) / 2
        # A value that was certain has probability 1, and any other has none.
        missed = present[j] & (jnp.abs(residual) > _AGREES * jnp.abs(y[j]) + _TINY)
        term = jnp.where(skip, jnp.where(missed, -jnp.inf, 0.0), density)
        return Gaussian(joint.mean + column * deviate, covariance), term

    posterior, terms = lax.scan(one, joint, jnp.arange(count))
    return posterior.part(slice(count, None)), terms.sum(), joint.part(slice(count))


def whitener(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A generalised inverse of a triangular factor that may have zero columns."""
    dead = jnp.diag(factor) == 0
    return inverse(factor + jnp.diag(dead.astype(float))) * ~dead[:, None]


def with_slope(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """A function's value and Jacobian."""
    slope, value = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(x)
    return value, slope


def at_mean(local: Callable[[Array], Affine], x: Gaussian) -> Affine:
    """The linearisation of a map, given its `local` form at any point."""
    return local(x.mean)


def unscented(local: Callable[[Array], Affine], x: Gaussian) -> Affine:
    """Likewise its unscented transform (α = 1, β = 2, κ = 0), which reads no slope."""
    size, factor = len(x.mean), psd_factor(x.covariance)
    offsets = math.sqrt(size) * factor.T
    images, _, noises = jax.vmap(local)(x.mean + jnp.vstack([jnp.zeros(size), offsets, -offsets]))
    centre, above, below = images[0], images[1 : size + 1], images[size + 1 :]
    # Taken about the centre, so that a certain coordinate gathers no rounding error.
    mean = centre + (images[1:] - centre).mean(axis=0)
    slope = (above - below).T / (2 * math.sqrt(size)) @ whitener(factor)
    bends, shift = (above + below) / 2 - mean, centre - mean
    return Affine(mean, slope, bends.T @ bends / size + 2 * jnp.outer(shift, shift) + noises[0])


def backward(joint: Gaussian) -> Affine:
    """The second half of `joint` as a function of the first. The mean is its value at zero."""
    size = len(joint.mean) // 2
    whiten = whitener(psd_factor(joint.covariance[:size, :size]))
    explained = joint.covariance[size:, :size] @ whiten.T
    gain = explained @ whiten
    noise = joint.covariance[size:, size:] - explained @ explained.T
    return Affine(joint.mean[size:] - gain @ joint.mean[:size], gain, noise)


def step_back(kernel: Affine, later: Gaussian) -> Gaussian:
    """The earlier state, given the `later` one and the result of `backward`."""
    covariance = kernel.noise + congruence(kernel.slope, later.covariance)
    return Gaussian(kernel.mean + kernel.slope @ later.mean, covariance)


def mixture(
    weights: Float[Array, " particles"], means: Float[Array, "particles n"], variances: Array
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The mean and variance of weighted components."""
    mean = weights @ means
    return mean, weights @ (variances + (means - mean) ** 2)
