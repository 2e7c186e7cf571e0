"""What a method may need of a network, each with the refusal that names the obstacle."""

import numbers
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from mesokin.errors import ModelError, listing
from mesokin.network.agenda import exposed
from mesokin.network.expression import names_in
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.network.triggers import can_tie
from mesokin.numerics.replicas import replica_key
from mesokin.numerics.tracing import is_traced, require_float64


def require_network(net: object) -> None:
    """One network, in float64."""
    require_float64()
    if not isinstance(net, Network):
        raise ModelError(
            f"expected a Network, not {type(net).__name__}: make one with Network.parse or load"
        )
    if net.parameters.array.ndim != 1 or net.initial.array.ndim != 1:
        raise ModelError("this is a batch of networks: map the method over it with jax.vmap")


def require_autonomous(structure: Structure) -> None:
    """Nothing changes with time, as a stationary method needs."""
    remedy = "so the network has no stationary state: pass ts for a time course"
    if structure.events:
        raise ModelError(f"the event `{structure.events[0]}` can change it at any time, {remedy}")
    if structure.clocks:
        clock = structure.clocks[0]
        what = "the time t" if clock == "t" else f"the input {clock}"
        raise ModelError(f"a rate depends on {what}, {remedy}")


def require_separate_directions(structure: Structure) -> None:
    """The network is molecules that change by one-way firings, as any account of noise needs.

    All that only the rate equations can follow is refused here.
    """
    for obstacle in _obstacles_to_noise(structure):
        raise ModelError(obstacle)


def _obstacles_to_noise(structure: Structure) -> Iterator[str]:
    only_ode = "which only the rate equations can follow: use ode"
    if structure.ruled:
        yield f"a rate rule changes {listing(structure.ruled, 3)}, {only_ode}, or write reactions"
    for name in structure.resized:
        # Amounts are counted as well in a compartment that grows as in one that does not.
        for size in filter(structure.changes, structure.units[name][:2]):
            yield f"the compartment {listing(names_in(size))} of {name} changes size, {only_ode}"
    for reaction in (r for r in structure.reactions if r.role == "stoichiometry"):
        where = f"{reaction.products[0][0]} in {reaction.name or f'`{reaction}`'}"
        yield f"the stoichiometry of {where} is computed, {only_ode}, or make it a number"
    if net_rates := [reaction.label for reaction in structure.reactions if reaction.net_rate]:
        yield (
            f"the law of {listing(net_rates, 3)} is a net rate that cannot be split into its two "
            "directions, so its noise is undefined: write it as two reactions"
        )
    for event in structure.events:
        if event.delay is not None:
            yield f"the event `{event}` has a delay, {only_ode}"
        if not isinstance(event.priority, float | None):
            yield f"the event `{event}` has a computed priority, {only_ode}, or make it a number"
    if can_tie(structure) and exposed(structure):
        yield (
            f"the event `{structure.events[exposed(structure)[0]]}` depends on the order of events "
            "with equal priorities, which is random: give them different priorities"
        )
    if structure.uncounted:
        yield f"{structure.uncounted}, so noise has no scale: set volume=, the molecules per unit"
    if not structure.species:
        yield "the network has no species, so it has no noise: use ode"


def as_times(ts: ArrayLike) -> Float[Array, " times"]:
    """Output times as an array, checked if they are concrete."""
    times = jnp.asarray(ts, float) if is_traced(ts) else np.asarray(ts, float)
    if times.ndim != 1 or not times.size:
        raise ModelError(
            f"ts must be a list of output times such as jnp.linspace(0, 10, 101), "
            f"not an array of shape {times.shape}"
        )
    if not is_traced(times) and not times_valid(times):
        raise ModelError("the output times must be finite, not negative, and in increasing order")
    return jnp.asarray(times)


def times_valid(ts: Float[Array | np.ndarray, " times"]) -> Bool[Array, ""]:
    """Whether `ts` can be output times."""
    return (ts[1:] >= ts[:-1]).all() & (ts[0] >= 0) & (ts[-1] < np.inf)  # pyright: ignore[reportReturnType]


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
