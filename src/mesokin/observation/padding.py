"""Data filled up to round sizes, so that similar experiments share what is compiled for them."""

import copy
from typing import Any

import jax
import numpy as np

from mesokin.network.named import Named
from mesokin.observation.data import Data
from mesokin.observation.wiring import Wiring

# A fit evaluates so often that powers of two, which can double each axis, would be too coarse.
# Up to this size compiling takes far longer than computing, and there are two sizes to a doubling.
_SMALL = 64


def round_size(size: int) -> int:
    """1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, and then at most a quarter more than `size`."""
    step = 2 ** max(1, size.bit_length() - (2 if size <= _SMALL else 3))
    return size if size == 1 else -(-size // step) * step


def padded(array: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """With the last entry of each axis repeated, by default up to round sizes."""
    array = np.asarray(array)
    shape = tuple(map(round_size, array.shape)) if shape is None else shape
    return np.pad(array, [(0, more) for more in np.subtract(shape, array.shape)], "edge")


def padded_data(data: Data, wiring: Wiring) -> Data:
    """With further times and individuals, at which nothing is measured."""
    if not {*wiring.measured}.isdisjoint(dict(wiring.inputs).values()):
        return data
    ts = padded(data.ts)
    values = padded(data.values, (*ts.shape, len(data.columns)))
    added = np.ones(ts.shape, bool)
    added[tuple(map(slice, data.ts.shape))] = False
    values[added[..., None] & np.isin(data.columns, wiring.measured)] = np.nan
    if not data.replicates:
        ts[..., data.ts.shape[-1] :] = np.nan
    new = copy.copy(data)
    object.__setattr__(new, "ts", ts)
    object.__setattr__(new, "values", Named(data.columns, jax.device_put(values)))
    object.__setattr__(new, "individuals", tuple(range(len(ts))) if ts.ndim == 2 else None)
    return new
