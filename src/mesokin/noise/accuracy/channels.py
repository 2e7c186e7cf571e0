"""Bursts as reactions of fixed size, which is all that the expansion knows.

It reads a burst's first three moments, and weights on the sizes 0 to 3 can match any three. They
may be negative, which does no harm to a sum over reactions.
"""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure

_SIZES = np.arange(4.0)
_WEIGHTS_OF_MOMENTS = np.linalg.inv(_SIZES ** _SIZES[:, None])


def channel_jumps(structure: Structure) -> Float[np.ndarray, "species channels"]:
    """A column for each reaction and each choice of the sizes of its bursts."""
    if not structure.bursts:
        return structure.stoichiometry
    columns, identity = [], np.eye(len(structure.species))
    for j, change in enumerate(structure.stoichiometry.T):
        made = identity[:, [burst.species for burst in structure.bursts if burst.reaction == j]]
        columns += [change + made @ x for x in itertools.product(_SIZES, repeat=made.shape[1])]
    return np.column_stack(columns)


def by_channel(
    kinetics: Kinetics, state: State, rates: Float[Array, " reactions"]
) -> Float[Array, " channels"]:
    """Each reaction's rate, shared out among its columns."""
    if not (bursts := kinetics.structure.bursts):
        return rates
    shares: list[list[Array]] = [[rate[None]] for rate in rates]
    for burst, size in zip(bursts, kinetics.burst_sizes(state), strict=True):
        shares[burst.reaction].append(_weights(size))
    return jnp.concatenate([functools.reduce(jnp.kron, factors) for factors in shares])


def _weights(size: Any) -> Float[Array, " 4"]:
    mean, variance = size.mean, size.variance
    third = size.third_cumulant + 3 * mean * variance + mean**3
    return jnp.array([1.0, mean, variance + mean**2, third]) @ _WEIGHTS_OF_MOMENTS.T
