"""Scores that are moved, as little as can be, until they give a better estimate of ∂ E ψ.

A statistic then gets that estimate for the part of it that ψ explains, and the plain likelihood
ratio for the rest. For means, variances and covariances there is no rest.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.simulation.controls.basis import Basis
from mesokin.simulation.controls.regression import (
    GROUPS,
    Estimate,
    Runs,
    Sample,
    Whitening,
    each_half,
    mean_over,
)

# Noise is known only to this share of that in the worst direction.
_RESOLUTION = 1e-12


def calibrated(
    basis: Basis,
    runs: Runs,
    sample: Callable[[Array, Array], Sample],
    blocks: int,
    estimates: Estimate,
    recentred: bool,
) -> Float[Array, "runs times blocks size"]:
    """The scores at some times, which on average over those give the `estimates`.

    Args:
        sample: That of a half of the runs, at a block of the times.
        recentred: Whether second moments are to be about the estimated means, not the runs' own.
    """
    basis = basis.quadratic

    def covariances(half: Array, block: Array) -> tuple[Array, Estimate]:
        found = sample(half, block)
        values = runs.functions(basis, found)
        mean, values = found.mean(values), found.centred(values)
        plain = Estimate(mean, found.covariances(values, found.centred(found.score)))
        return found.pooled(values, values), plain

    spread, plain = each_half(lambda half: mean_over(lambda i: covariances(half, i), blocks))
    whitening, count = Whitening.of(spread.mean(axis=0)), len(basis.species)
    gaps = _trusted_gaps(whitening, plain.slope, estimates.slope[:, :, : basis.size])
    if basis.degree > 1:
        own, better = (x.value[:, :, :count, None] for x in (plain, estimates))
        linear = Whitening(*(x[:count, :count] for x in whitening))
        shift = _trusted_gaps(linear, own, better) if recentred else 0 * own[:, 0]
        best = own.mean(axis=(0, 1)) + jnp.nan_to_num(shift).mean(axis=0)
        shares = (runs.size + GROUPS - 1 - np.arange(GROUPS)) // GROUPS / runs.size
        mean = jnp.tensordot(shares.reshape(2, -1), own, 2)
        slopes = plain.slope.mean(axis=(0, 1)) + gaps.mean(axis=0)
        # A product that repeats earlier functions, like the square of a 0 or 1, must follow them.
        is_new = jnp.diag(whitening.seen)[:, None] > 0.9
        gaps += is_new * _for_variances(slopes, mean, best, runs.n)

    def moved(half: Array) -> Array:
        forth = Whitening.of(spread[half]).forth
        slopes = forth.T @ (forth @ gaps[1 - half])
        slopes = jnp.where(jnp.isfinite(slopes).all(axis=0), slopes, 0.0)

        def of_block(block: Array) -> Array:
            found = sample(half, block)
            scores = found.score + jnp.tensordot(slopes, runs.functions(basis, found), (0, 0))
            return found.centred(scores) / found.freedom

        return lax.map(of_block, jnp.arange(blocks))

    scores = jnp.einsum("hbpgtr->rhgtbp", each_half(moved)) * (runs.size / GROUPS)
    return scores.reshape(-1, *scores.shape[3:])


def _for_variances(
    slopes: Float[Array, "basis size"], mean: Float[Array, "species 1"], best: Array, n: int
) -> Float[Array, "basis size"]:
    """What to add to the `slopes` of the products, given how a sample variance is made of them.

    It is taken about the runs' own `mean`, not the `best` one, and has Bessel's factor.
    """
    i, j = np.triu_indices(count := len(mean))

    def about(mean: Array) -> Array:
        return slopes[count:] - mean[i] * slopes[j] - mean[j] * slopes[i]

    return jnp.pad(about(best) * (1 - 1 / n) - about(mean), ((count, 0), (0, 0)))


def _trusted_gaps(
    whitening: Whitening, plain: Array, estimates: Array
) -> Float[Array, "2 basis size"]:
    """How far to go from the `plain` estimates to the others: as far as those scatter less."""
    forth, back, seen = whitening
    usable = jnp.isfinite(plain + estimates).all(axis=(0, 1, 2))
    plain, estimates = (seen @ forth @ jnp.where(usable, x, 0.0) for x in (plain, estimates))

    # All of the model's numbers tell about the same directions, each on the scale of its score.
    first, second = (x - x.mean(axis=(0, 1)) for x in (plain, estimates))
    scale = jnp.sum(first**2, axis=(0, 1, 2))
    weights = jnp.where(scale > 0, 1 / scale, 0.0)
    old, new = (jnp.einsum("hgip,hgjp->ij", x * weights, x) for x in (first, second))
    identity = np.eye(len(seen))
    old += identity * jnp.trace(old) / jnp.maximum(jnp.trace(seen), 1.0)
    new += identity * jnp.trace(new) * _RESOLUTION
    trust = jnp.linalg.solve(old + new, old).T
    return back @ trust @ (estimates - plain).mean(axis=1)
