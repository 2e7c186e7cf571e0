"""Cells of many kinds or ages taken together, by the law of total variance."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.noise.reduction import Reduction
from mesokin.process.quadrature import Quadrature

# A moment is judged against no less than this share of the largest that it reaches along time.
_DEPTH = 1e-3
DIVIDING = {
    "lineage": "dividing cells along a lineage",
    "population": "dividing cells in a population",
}


class Pooled(eqx.Module):
    """What stands for the dynamics of a result that no one Langevin equation describes.

    Attributes:
        cells: What they are, in a message.
        quadrature: Its nodes, if they differ in values that have a `~`.
        net: The network with those values, if each cell's rest can serve as its start.
        reduction: That with which it is then found again.
        stages: Those of their cycle, if it was followed by stages.
        parameters: Those that events assign along time, if all cells share them.
    """

    cells: str = eqx.field(static=True)
    quadrature: Quadrature | None = eqx.field(static=True, default=None)
    net: Network | None = None
    reduction: Reduction | None = eqx.field(static=True, default=None)
    stages: tuple[int, ...] = eqx.field(static=True, default=())
    parameters: Named | None = None


def pooled_covariance(
    weights: Float[Array, " cells"],
    means: Float[Array, "cells *times n"],
    covariances: Float[Array, "cells *times n n"],
) -> Float[Array, "*times n n"]:
    deviations = means - jnp.tensordot(weights, means, 1)
    between = deviations[..., :, None] * deviations[..., None, :]
    return jnp.tensordot(weights, covariances + between, 1)


def disagree(
    means: Float[Array, "2 *times n"],
    variances: Float[Array, "2 *times n"],
    tolerance: ArrayLike,
    rtol: ArrayLike,
) -> Bool[Array, ""]:
    """Whether two rules differ by more than the `tolerance`, and than `rtol` explains."""
    variance, mean = jnp.abs(variances[0]), jnp.abs(means[0])
    if mean.ndim > 1:
        variance, mean = (x + _DEPTH * x.max(axis=0) for x in (variance, mean))
    sd, blur = jnp.sqrt(variance), 10 * rtol * mean + 1e-14 * mean.max(initial=0.0)
    in_mean = jnp.abs(means[1] - means[0]) > tolerance * (mean + sd) + blur
    in_variance = jnp.abs(variances[1] - variances[0]) > tolerance * variance + blur * (sd + blur)
    return in_mean.any() | in_variance.any()
