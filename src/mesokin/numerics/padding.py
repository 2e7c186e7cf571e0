"""Sizes rounded up, so that one compiled program serves many numbers of times, runs or cells."""

from typing import Any

import jax
import jax.core
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped

from mesokin.numerics.tracing import is_staged


def rounded_up(size: int, least: int = 1) -> int:
    """The first power of two that is no less than `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()


def padded(values: ArrayLike, size: int) -> Shaped[np.ndarray, "size ..."]:
    """Concrete `values`, with the last repeated up to this length."""
    values = np.asarray(values)
    return values[np.minimum(np.arange(size), len(values) - 1)]


def trimmed(values: Shaped[Array, "padded ..."], size: int) -> Shaped[Array, "size ..."]:
    """The first `size` of `values`."""
    return values if len(values) == size else sliced(values, slice(size))


def sliced(values: Any, index: Any) -> Array:
    """`values[index]`. A concrete array on the CPU is cut by NumPy, which compiles nothing."""
    if not isinstance(values, jax.Array) or isinstance(values, jax.core.Tracer) or is_staged():
        return values[index]
    if [device.platform for device in values.devices()] != ["cpu"]:
        return values[index]
    part, place = np.asarray(values)[index], values.sharding if values.committed else None
    return jax.device_put(part, place) if part.size else part  # pyright: ignore[reportReturnType]
