"""The rates of the master equation on a set of states."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.master.condition import satisfied
from mesokin.master.moves import Moves
from mesokin.master.states import Graph
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics

# A negative propensity this small against the state's others is rounding error.
_ROUNDING = 1e-12


class Rates(NamedTuple):
    """The propensity of each move at each state, and the states at which one is invalid."""

    values: Float[Array, "moves states"]
    invalid: Bool[Array, " states"]


class Chain(eqx.Module):
    """A network on a set of states.

    Attributes:
        counts: The molecules of all species, those outside the state at their starting values.
        initial: The probability of each state at t = 0.
        passed: The states at which the stopping condition holds.
    """

    kinetics: Kinetics
    graph: Graph
    counts: Float[Array, "states species"]
    initial: Float[Array, " states"]
    passed: Bool[Array, " states"]
    moves: Moves = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        kinetics: Kinetics,
        moves: Moves,
        graph: Graph,
        fixed: Float[Array, " species"],
        initial: Float[Array, " states"],
        until: Expr | None,
    ) -> "Chain":
        counts = jnp.where(moves.counted, graph.counts, fixed)
        passed = graph.real & satisfied(until, kinetics, counts)
        return cls(kinetics, graph, counts, initial, passed, moves)

    @property
    def lost(self) -> Bool[Array, " states"]:
        """The states beyond the truncation."""
        return ~self.graph.inner & ~self.passed

    def rates(self, t: ArrayLike = 0.0) -> Rates:
        """The propensities at time `t`, with 0 in place of an invalid one."""
        graph = self.graph
        every = jax.vmap(self.kinetics.propensities, (0, None), 1)(self.counts, t)
        possible = graph.real[graph.targets] & ~self.passed
        values = jnp.where(possible, every[self.moves.reactions], 0.0)
        usable = (values >= 0) & (values < jnp.inf)
        kept = jnp.where(usable, values, 0.0)
        rounding = (values < 0) & (values >= -_ROUNDING * (kept.sum(axis=0) + 1))
        return Rates(kept, jnp.any(~usable & ~rounding, axis=0))


def arrivals(graph: Graph, values: Float[Array, "moves states"]) -> Float[Array, "moves states"]:
    """Values that stand at the state that a move leaves, put at the state that it reaches."""
    return jnp.take_along_axis(values, graph.sources, axis=1, mode="promise_in_bounds")


def inflow(
    graph: Graph, arriving: Float[Array, "moves states"], p: Float[Array, " states"]
) -> Float[Array, " states"]:
    """What flows into each state, given the `arrivals` of the rates."""
    pairs = zip(arriving, graph.sources, strict=True)
    terms = (
        rate * p.at[source].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for rate, source in pairs
    )
    return sum(terms, jnp.zeros_like(p))
