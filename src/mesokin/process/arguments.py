"""Checks of the arguments that many methods share: the network, times, counts, keys, sampling."""

import numbers
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.numerics.replicas import replica_key
from mesokin.numerics.tracing import is_traced, require_float64

Sampling: TypeAlias = Literal["lineage", "population"]


def as_sampling(sampling: object, structure: Structure, *, at_rest: bool) -> Sampling:
    """Which dividing cells are looked at. Without division the two are the same: a lineage."""
    if sampling is None and at_rest and structure.division:
        raise ModelError(
            'these cells divide, so pass sampling="population" for a snapshot of a growing '
            'culture, as in smFISH or cytometry, or sampling="lineage" for one daughter followed '
            "at each division, as in a mother machine"
        )
    if sampling not in (None, "lineage", "population"):
        raise ModelError(f'sampling is "lineage" or "population", not {sampling!r}')
    return "population" if sampling == "population" and structure.division else "lineage"


def require_network(net: object) -> None:
    """One network, in float64."""
    require_float64()
    if not isinstance(net, Network):
        raise ModelError(
            f"expected a Network, not {type(net).__name__}: make one with Network.parse or load"
        )
    if net.parameters.array.ndim != 1 or net.initial.array.ndim != 1:
        raise ModelError("this is a batch of networks: map the method over it with jax.vmap")


def as_times(ts: ArrayLike) -> Float[Array, " times"]:
    """Output times as an array, checked if they are concrete."""
    return jnp.asarray(ts, float) if is_traced(ts := checked_times(ts)) else jax.device_put(ts)


def checked_times(ts: ArrayLike) -> Float[Array | np.ndarray, " times"]:
    """Likewise, but left on the host if they are concrete."""
    times = jnp.asarray(ts, float) if is_traced(ts) else np.asarray(ts, float)
    if times.ndim != 1 or not times.size:
        raise ModelError(
            f"ts must be a list of output times such as jnp.linspace(0, 10, 101), "
            f"not an array of shape {times.shape}"
        )
    if not is_traced(times) and not times_valid(times):
        raise ModelError("the output times must be finite, not negative, and in increasing order")
    return times


def times_valid(ts: Float[Array | np.ndarray, " times"]) -> Bool[Array, ""]:
    """Whether `ts` can be output times."""
    return (ts[1:] >= ts[:-1]).all() & (ts[0] >= 0) & (ts[-1] < np.inf)  # pyright: ignore[reportReturnType]


def as_number(value: ArrayLike | None) -> ArrayLike | None:
    """A Python number as an array, so that another value recompiles nothing."""
    return np.float64(value) if isinstance(value, int | float) else value


def as_count(n: object, name: str = "n") -> int:
    """A number of runs, which sets shapes and so must be concrete."""
    if is_traced(n):
        raise ModelError(f"{name} sets the shape of the result: make it a static argument of jit")
    if not (isinstance(n, numbers.Real | jax.Array) and float(n).is_integer() and n >= 1):  # pyright: ignore[reportOperatorIssue]
        raise ModelError(f"{name} must be a whole number of at least 1, not {n!r}")
    return int(float(n))


def as_key(key: object) -> PRNGKeyArray:
    """One JAX random key, of either the typed or the raw kind."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return replica_key(jax.random.wrap_key_data(jnp.asarray(key)))
    if (
        isinstance(key, jax.Array)
        and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        and not key.ndim
    ):
        return replica_key(key)
    raise ModelError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}")
