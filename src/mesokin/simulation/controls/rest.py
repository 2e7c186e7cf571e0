"""The derivative of E ψ at rest, where y' = 0, from the score of a window before each sample.

The runs forget what fired before the window, so leaving that out takes away only noise.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.simulation.controls.basis import Basis
from mesokin.simulation.controls.calibration import calibrated
from mesokin.simulation.controls.regression import (
    GROUPS,
    Estimate,
    Fit,
    Moments,
    Runs,
    Sample,
    Whitening,
    each_half,
    mapped,
    mean_over,
    member,
    moments,
)
from mesokin.simulation.engine.plan import Chunk

# So many spacings before the first output there are records too, for the first windows to start at.
_LEADS = np.array([128, 64, 32, 16, 8])
# The outputs are worked on in so many blocks, each of which is spread over the whole time.
_BLOCKS = 16
# A sample costs as much as some firings, so with fewer than these between two, some are left out.
_FIRINGS_EACH = 40
# A window ends where the counts' correlation with the present has fallen to this.
_FORGOTTEN = 0.005
# The lags at which it is measured, and how far it must stand out from zero and from its noise.
_LAGS, _LEAST_CORRELATION, _SIGNIFICANT = (
    np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96]),
    0.05,
    8.0,
)


def at_rest(basis: Basis, chunk: Chunk) -> tuple[Float[Array, "groups records"], Callable]:
    """As `along_time`, for evenly spaced outputs whose statistics are to be averaged."""
    ts, blocks = chunk.ts, math.gcd(len(chunk.ts), _BLOCKS)
    spacing = ts[1] - ts[0]
    records = jnp.concatenate([jnp.zeros(1), jnp.maximum(ts[0] - spacing * _LEADS, 0.0), ts])
    outputs = jnp.arange(len(records) - len(ts), len(records))

    def scores(runs: Runs) -> tuple[Array, Array]:
        window = spacing * _memory(basis, runs, outputs)
        since = jnp.maximum(jnp.searchsorted(records, ts - window, side="right") - 1, 0)
        # A function of whole runs, such as a spectrum, takes the last score, so that stays whole.
        in_blocks = [x.reshape(-1, blocks).T for x in (outputs, since.at[-1].set(0))]

        def sample(half: Array, block: Array) -> Sample:
            return runs.sample(half, *(x[block] for x in in_blocks))

        between = runs.finished.firings[:GROUPS].mean() * spacing / ts[-1]
        used = jnp.clip(jnp.nan_to_num(blocks * between / _FIRINGS_EACH), 2, blocks).astype(int)

        def of_half(half: Array) -> Moments:
            def of_block(i: Array) -> Moments:
                return moments(basis, runs, sample(half, i * blocks // used), True)

            return mean_over(of_block, used)

        both = each_half(of_half)

        def solved(half: Array) -> Estimate:
            fit = Fit.of(member(both, 1 - half))
            return mapped(fit.whitening.back, fit.apply(_balance, fit.sources(member(both, half))))

        found = calibrated(basis, runs, sample, blocks, each_half(solved), True)
        return outputs, found.reshape(len(found), len(ts), -1)

    return jnp.tile(records, (GROUPS, 1)), scores


def _balance(matrix: Array, sources: Float[Array, "groups basis"]) -> Array:
    return jnp.linalg.solve(-matrix, sources.T).T


def _memory(basis: Basis, runs: Runs, outputs: Array) -> Float[Array, ""]:
    """After how many outputs no combination of the counts is correlated with any other."""
    counts = runs.finished.counts[:, outputs[:, None], np.array(basis.species)]
    counted = (jnp.arange(len(counts)) < runs.size)[:, None, None]
    counts = jnp.where(counted, counts, 0.0)
    counts = jnp.where(counted, counts - counts.sum(axis=0) / runs.size, 0.0)
    counts = counts.reshape(-1, GROUPS, *counts.shape[1:])
    starts = np.arange(0, len(outputs), 4)

    def covariances(lag: Array) -> Float[Array, "groups species species"]:
        inside = starts + lag < len(outputs)
        later = counts.at[:, :, starts + lag].get(mode="fill", fill_value=0.0)
        sums = jnp.einsum("rgti,rgtj->gij", later, counts[:, :, starts])
        return sums / (inside.sum() * runs.size / GROUPS)

    found = lax.map(covariances, np.append(0, _LAGS))
    forth = Whitening.of(found[0].mean(axis=0)).forth
    correlations = forth @ found[1:] @ forth.T
    noise = correlations.var(axis=1, ddof=1) / GROUPS
    squares = jnp.sum(correlations.mean(axis=1) ** 2 - noise, axis=(1, 2))
    doubt = jnp.sqrt(2 * jnp.sum(noise**2, axis=(1, 2)))
    seen = squares > jnp.maximum(_SIGNIFICANT * doubt, _LEAST_CORRELATION**2)
    # From the last lag that shows any, the correlation is taken to fall exponentially.
    last = jnp.max(seen * np.arange(len(_LAGS)))
    correlation = jnp.sqrt(jnp.clip(squares[last], _LEAST_CORRELATION**2, 0.8))
    return jnp.asarray(_LAGS)[last] * np.log(_FORGOTTEN) / jnp.log(correlation)
