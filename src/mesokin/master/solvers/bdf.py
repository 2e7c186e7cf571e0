"""Backward differentiation formulas on uneven steps: their weights, errors, and the next step.

A step of order k solves `y = weights @ earlier + reach * y'`, with the k values before it. The
`gaps` are the lengths of this step and of those before it, newest first.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# The sixth order is stable only on nearly even steps.
MOST_ORDER = 5
# The error of order k takes k + 1 earlier values.
HELD = MOST_ORDER + 1
# How fast the steps of each order may keep growing and stay stable.
_STABLE_GROWTH = np.array([0.0, 5.0, 2.0, 1.5, 1.25, 1.12, 0.0])
# A step aims at this share of the tolerance, since a rejected one costs as much as any.
_AIM = 0.3
_MOST_SHRINKING = 0.02

Gaps = Float[Array, " held"]


def _products(gaps: Gaps, orders: Int[Array, " orders"]) -> tuple[Array, Array, Array]:
    """The times in units of the newest step, their product, and the divided difference's weights.

    The last two are for each of the `orders`.
    """
    points = np.arange(HELD + 1)
    # A step of no length has order 1, whose weights are those of any other.
    shares = jnp.where(gaps[0] > 0, gaps / jnp.where(gaps[0] > 0, gaps[0], 1.0), 1.0)
    shares = jnp.where(points[:-1] < orders.max(), shares, 1.0)
    times = -jnp.sum((points[:, None] > points[:-1]) * shares, axis=1)
    used = points <= orders[:, None]
    others = used[:, None, :] & (points[:, None] != points)
    products = _product(jnp.where(others, times[:, None] - times, 1.0))
    return times, products[:, 0], jnp.asarray(used) / products


def _product(factors: Array) -> Array:
    total, *rest = jnp.moveaxis(factors, -1, 0)
    for factor in rest:
        total = total * factor
    return total


def formula(gaps: Gaps, order: Int[Array, ""]) -> tuple[Float[Array, " held"], Float[Array, ""]]:
    """The weights of the earlier values, newest first, and the reach."""
    times, product, differences = _products(gaps, order[None])
    slopes = product * differences[0, 1:] / times[1:]
    return slopes / slopes.sum(), gaps[0] / slopes.sum()


def error_weights(gaps: Gaps, orders: Int[Array, " orders"]) -> Float[Array, "orders held+1"]:
    """What the step would add to the final error at each order, from it and the earlier values."""
    times, product, differences = _products(gaps, orders + 1)
    oldest = jnp.sum(times * (np.arange(HELD + 1) == orders[:, None] + 1), axis=1)
    return differences * (product / oldest)[:, None]


def next_step(
    errors: Float[Array, " orders"], orders: Int[Array, " orders"], steady: Array
) -> tuple[Float[Array, ""], Float[Array, ""], Int[Array, ""]]:
    """The factor that the error allows the step, the most that it may grow, and the best order.

    The `errors` are in tolerances, and infinite for an order that is not to be had. A `steady` step
    grows no faster than the highest order allows, which that order then wins if it can.
    """
    allowed = jnp.exp(jnp.log(_AIM / (errors + 1e-30)) / (orders + 1))
    limits = jnp.where(steady, _STABLE_GROWTH[MOST_ORDER], jnp.asarray(_STABLE_GROWTH)[orders])
    merits = jnp.where(errors < jnp.inf, jnp.minimum(allowed, limits) * (1 + 1e-3 * orders), -1.0)
    best = merits == merits.max()
    allowed, limit, order = (jnp.where(best, x, 0).max() for x in (allowed, limits, orders))
    return jnp.clip(allowed, _MOST_SHRINKING, _STABLE_GROWTH[1]), limit, order
