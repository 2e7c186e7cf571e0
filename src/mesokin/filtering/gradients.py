"""The derivatives that a filter cannot give. They are NaN, since 0 would pass for convergence."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from mesokin.network.network import Network
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.process.state_space import StateSpace
from mesokin.process.switches import random_names, rate_switches


def unless_failed(log_likelihood: Array, failed: Array, inputs: Any) -> Array:
    """−∞ for a failure, with NaN derivatives by `inputs`."""
    witness = sum((leaf.sum() for leaf in jax.tree.leaves(inputs)), 0.0)
    return _mask(log_likelihood, failed.astype(float), witness)


@jax.custom_jvp
def _mask(value: Array, failed: Array, witness: ArrayLike) -> Array:
    return jnp.where(failed > 0, -jnp.inf, value)


@_mask.defjvp
def _mask_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    spoilt = jnp.where(primals[1] > 0, jnp.nan, 0.0)
    return _mask(*primals), tangents[0] * (1 + spoilt) + tangents[2] * spoilt


def doubting_thresholds(model: Network | StateSpace, values: Any) -> Any:
    """With NaN for the derivatives by what sets a jump of a rate that no schedule has."""
    if not (isinstance(model, Network) and (names := _thresholds(model))):
        return values
    doubt = no_derivative_by([model.inputs[k] if k in model.inputs else model[k] for k in names])
    return jax.tree.map(lambda x: x + doubt, values)


def _thresholds(net: Network) -> list[str]:
    """The certain values that a law compares with the state, or a function with anything."""
    structure, random = net.structure, random_names(net.structure)
    names = structure.reads(x for x in rate_switches(structure) if random & structure.reads([x]))
    for function in structure.functions:
        for group in function.compared(net.modules[function.index]):
            compared = [name for name in group if isinstance(name, str)]
            names |= structure.reads(compared if any(map(structure.changes, compared)) else [])
    assignments = [pair for event in structure.events for pair in event.assignments]
    for _ in assignments:
        names |= structure.reads([value for k, value in assignments if k in names - random])
    return sorted(names - random - structure.running.keys())
