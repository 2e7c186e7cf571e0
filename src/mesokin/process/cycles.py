"""Timed cell cycles in the long run: the ages of cells, and the lengths of their past cycles.

A lineage follows one daughter. A growing population holds more young cells, and more whose
ancestors divided early: with the growth rate λ, a past cycle of length τ counts 2 exp(-λτ) times.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.network.draws import source_of
from mesokin.network.event import Event
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure
from mesokin.numerics.distributions import Continuous, Fixed, Gamma
from mesokin.process.arguments import Sampling
from mesokin.process.quadrature import continuous_nodes

_ORDER, _NEWTON_STEPS = 96, 12


def recurring_events(structure: Structure) -> tuple[Event, ...]:
    """The events of every cycle, if cells divide: those that neither t nor an input sets off."""
    if structure.division is None:
        return ()
    clocks = {"t", *structure.inputs}
    return tuple(
        x for x in structure.events if clocks.isdisjoint(structure.reads_at_age([x.condition]))
    )


def follows_the_clock(structure: Structure) -> bool:
    """Whether t, an input or an event changes the network, other than by the cell cycle."""
    read = structure.reads_at_age([*structure.rates, *structure.sizes])
    timed = not read.isdisjoint({"t", *structure.inputs})
    return timed or len(recurring_events(structure)) < len(structure.events)


class Cycle(NamedTuple):
    """The length of one cycle, and the rate at which the sampled cells multiply: 0 in a lineage.

    Attributes:
        daughters: How many are followed at each division.
    """

    length: Fixed | Continuous
    growth_rate: Float[Array, ""]
    daughters: Any

    @classmethod
    def of(cls, kinetics: Kinetics, sampling: Sampling) -> "Cycle":
        division = kinetics.structure.division
        assert division is not None
        assert division.after is not None
        length = source_of(division.after, kinetics.scope(kinetics.at_start))
        assert isinstance(length, Fixed | Continuous)
        return cls.lasting(length, sampling)

    @classmethod
    def lasting(cls, length: Fixed | Continuous, sampling: Sampling) -> "Cycle":
        if sampling == "lineage":
            return cls(length, jnp.zeros(()), 1.0)
        return cls(length, growth_rate_of(length), 2.0)

    def past_weight(self, length: Any) -> Array:
        """The density of a sampled cell's past cycles, over that of `length`."""
        return self.daughters * jnp.exp(-self.growth_rate * length)

    def age_weight(self, age: Any) -> Array:
        """The density of the sampled cells' ages, up to a factor."""
        length = self.length
        survival = age < length.mean if isinstance(length, Fixed) else length.survival(age)
        return jnp.exp(-self.growth_rate * age) * survival


def growth_rate_of(length: Fixed | Continuous) -> Array:
    """The λ at which 2 E[exp(-λτ)] = 1."""
    rate = jnp.log(2.0) / length.mean
    if isinstance(length, Fixed):
        return rate
    if isinstance(length, Gamma):
        return length.shape * jnp.expm1(jnp.log(2.0) / length.shape) / length.mean
    lengths, weights = continuous_nodes(length, _ORDER)

    def improve(_: int, rate: Array) -> Array:
        terms = 2 * weights * jnp.exp(-rate * lengths)
        return rate + jnp.log(terms.sum()) * terms.sum() / (terms @ lengths)

    return lax.fori_loop(0, _NEWTON_STEPS, improve, rate)
