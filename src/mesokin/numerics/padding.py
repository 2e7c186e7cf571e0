"""Sizes rounded up, so that one compiled program serves many numbers of times, runs or cells."""

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped


def rounded_up(size: int, least: int = 1) -> int:
    """The first power of two that is no less than `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()


def padded(values: ArrayLike, size: int) -> Shaped[np.ndarray, "size ..."]:
    """Concrete `values`, with the last repeated up to this length."""
    values = np.asarray(values)
    return values[np.minimum(np.arange(size), len(values) - 1)]


def trimmed(values: Shaped[Array, "padded ..."], size: int) -> Shaped[Array, "size ..."]:
    """The first `size` of concrete `values`, cut on the host, where it compiles nothing."""
    if len(values) == size:
        return values
    return jax.device_put(np.asarray(values)[:size], values.sharding if values.committed else None)
