"""The genealogy smoother: a Kalman smoother along each particle's line of ancestors.

Far enough back all lines meet in one ancestor, and the bands would shrink to nothing. Each time
therefore looks only as far ahead as leaves it many ancestors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.filtering.individuals import DataRow
from mesokin.filtering.system import System
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Gaussian

# Each time keeps this share of the particles as effective ancestors, or their square root if more.
_FEWEST_SHARE = 1 / 20


class History(NamedTuple):
    """The cloud after each row's data.

    Attributes:
        joint: Of each particle's state there and at the row before.
        ancestors: The particle that each one of the next row descends from.
    """

    joint: Gaussian
    weights: Float[Array, "*rows particles"]
    ancestors: Int[Array, "*rows particles"]


class _View(NamedTuple):
    """Each row as the particles of a row some way ahead see it."""

    states: Gaussian
    lines: Int[Array, "rows particles"]
    weights: Float[Array, "rows particles"]


def genealogy_smoother(system: System, history: History, rows: DataRow) -> tuple[Array, Array]:
    """The smoothed moments at each row."""
    (count, particles), (mean, covariance) = history.weights.shape, history.joint
    if covariance.ndim == 3:
        covariance = jnp.broadcast_to(covariance[:, None], (*mean.shape, mean.shape[-1]))
    joint = Gaussian(mean, covariance)
    kernels = jax.vmap(jax.vmap(gaussian.backward))(joint)
    fewest = max(particles**0.5, _FEWEST_SHARE * particles)

    def moments(view: _View) -> tuple[Array, Array]:
        read = jax.vmap(jax.vmap(system.read, (0, None)))(view.states, rows)
        return jax.vmap(gaussian.mixture)(view.weights, *read)

    def back(later: _View, kernel: gaussian.Affine, ancestors: Array) -> tuple[_View, Array]:
        own = jax.tree.map(lambda x: x[later.lines], kernel)
        lines = ancestors[later.lines]
        diversity = 1 / jnp.sum(jnp.zeros(particles).at[lines].add(later.weights) ** 2)
        return _View(
            jax.vmap(gaussian.step_back)(own, later.states), lines, later.weights
        ), diversity

    def further(search: tuple) -> tuple:
        lag, view, best, _ = search
        view, diversity = jax.vmap(back)(_next(view), _next(kernels), history.ancestors)
        usable = (diversity >= fewest) & (rows.number + lag < count)
        best = jax.tree.map(lambda a, b: jnp.where(usable[:, None], a, b), moments(view), best)
        return lag + 1, view, best, usable.any()

    lines = jnp.broadcast_to(jnp.arange(particles), (count, particles))
    view = _View(joint.part(slice(system.size)), lines, history.weights)
    return lax.while_loop(lambda s: s[3], further, (1, view, moments(view), jnp.array(True)))[2]


def _next(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.roll(x, -1, axis=0), tree)
