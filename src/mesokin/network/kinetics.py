"""A network with its derived values worked out: what the methods compute with.

The methods work in *levels*, molecule counts divided by the volume. For most networks these are
the model's own values. They differ where species have volumes of their own, and in levels the
stoichiometry stays whole and the conservation laws exact.
"""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from mesokin.network.draws import source_of
from mesokin.network.input import Input
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.network.state import UNCHANGED, State
from mesokin.network.structure import Structure, Unit, first_size, undiluted
from mesokin.network.validity import demands
from mesokin.numerics.distributions import Source
from mesokin.numerics.lattice import quotient
from mesokin.numerics.sparse import sum_by, take, times

# Above this many entries the stoichiometry is never held as a dense matrix.
_DENSE_ENTRIES = 1_000_000


class Kinetics(eqx.Module):
    """Rates and propensities, with all that is constant along a run computed once.

    Attributes:
        constants: The parameters at t = 0, derived ones included.
        initial: The initial values in model units.
        volume: Molecules per level.
        relative_volumes: Levels per model unit, for each species, at t = 0.
        coefficients: The rate constant or law of each reaction, or 1 if it varies.
    """

    constants: Named
    initial: Float[Array, " species"]
    volume: Float[Array, ""]
    relative_volumes: Float[Array, " species"]
    coefficients: Float[Array, " reactions"]
    inputs: dict[str, Input]
    modules: tuple[PyTree, ...]
    structure: Structure = eqx.field(static=True)

    @property
    def initial_levels(self) -> Float[Array, " species"]:
        return self.initial * self.relative_volumes

    @property
    def molecules_per_unit(self) -> Float[Array, " species"]:
        return self.volume * self.relative_volumes

    @property
    def valid(self) -> Bool[Array, ""]:
        """Whether the values make sense. Under a transform nothing has checked them yet."""
        mass_action = np.array([reaction.mass_action for reaction in self.structure.reactions])
        constants = jnp.where(mass_action.astype(bool), self.coefficients, 0.0)
        signed = self.structure.signed
        initial = (
            jnp.where(signed, abs(self.initial), self.initial) if signed.any() else self.initial
        )
        values = jnp.concatenate([constants, initial, self.molecules_per_unit])
        valid = jnp.all(jnp.isfinite(values) & (values >= 0)) & jnp.all(self.molecules_per_unit > 0)
        for demand in demands(self.structure, self.scope(self.at_start)):
            valid &= demand.holds
        return valid

    @property
    def at_start(self) -> State:
        return State.initial(self.initial_levels)

    def per_unit(self, species: str) -> Float[Array, ""]:
        return self.relative_volumes[self.structure.index[species]]

    def scope(self, state: State) -> Scope:
        """Every name at this state, in model units."""
        amounts = state.amounts
        species = amounts if isinstance(amounts, Mapping) else self._named(self._values(amounts))
        sizes = {first_size(name): self.per_unit(name) for name in self.structure.dilution}
        fixed = {"volume": self.volume, **sizes}
        sources = (
            state.regime.parameters,
            species,
            state.clock(self.inputs),
            fixed,
            self.constants,
        )
        return Scope(sources, self.structure.running, self.modules)

    def _values(self, levels: Float[Array, "*batch species"]) -> Float[Array, "*batch species"]:
        """In model units, which a change of size has yet to dilute."""
        return levels / self.relative_volumes if self.structure.units else levels

    def _named(self, values: Float[Array, "*batch species"]) -> Named:
        names, diluted = self.structure.species, self.structure.dilution
        return Named([undiluted(k) if k in diluted else k for k in names], values)

    def levels(self, values: Float[Array, " species"], t: ArrayLike) -> Float[Array, " species"]:
        """The levels at which the species have these values at time `t`, if no event has fired."""
        structure = self.structure
        scope = self.scope(State(t, Named(structure.species, values), UNCHANGED))
        factors = stack_values([structure.dilution.get(k, 1.0) for k in structure.species], scope)
        return values * self.relative_volumes / factors

    def _coefficients_at(self, state: State, values: Array) -> Float[Array, " reactions"]:
        varying = self.structure.varying
        if not varying:
            return self.coefficients
        scope = self.scope(state.holding(self._named(values)))
        current = stack_values([self.structure.rates[j] for j in varying], scope)
        places = np.arange(len(self.coefficients))
        places[list(varying)] = len(places) + np.arange(len(varying))
        return take(lax.concatenate([self.coefficients, current], 0), places)

    def rates(self, state: State) -> Float[Array, " reactions"]:
        """Macroscopic rates, in levels per time."""
        values = self._values(state.amounts)
        padded, rates = lax.pad(values, 1.0, [(0, 1, 0)]), self._coefficients_at(state, values)
        for column in self.structure.tables.factors.T:
            rates = rates * take(padded, column)
        return rates

    def propensities(self, state: State) -> Float[Array, " reactions"]:
        """Firings per time, at a state whose amounts are molecule counts."""
        tables, sizes, counts = self.structure.tables, self.molecules_per_unit, state.amounts
        padded, padded_sizes = jnp.append(counts, 1.0), jnp.append(sizes, 1.0)
        rates = self.volume * self._coefficients_at(state, quotient(counts, sizes))
        for column, offset in zip(tables.factors.T, tables.offsets.T, strict=True):
            rates = rates * jnp.maximum(padded[column] - offset, 0.0) / padded_sizes[column]
        if tables.needed.any():
            rates = jnp.where(jnp.all(padded[tables.changed] >= tables.needed, axis=1), rates, 0.0)
        return rates

    def net_change(self, extents: Float[Array, " reactions"]) -> Float[Array, " species"]:
        """The stoichiometry times `extents`."""
        structure, size = self.structure, len(self.structure.species)
        if size * len(structure.reactions) <= _DENSE_ENTRIES:
            return times(structure.stoichiometry, extents)
        terms = extents[:, None] * structure.tables.change
        return sum_by(structure.tables.changed.ravel(), terms.ravel(), size + 1)[:-1]

    def drift(self, state: State) -> Float[Array, " species"]:
        """The right-hand side of the rate equations, without the completion of delayed steps."""
        change = self.net_change(rates := self.rates(state))
        if not (bursts := self.structure.bursts):
            return change
        made = stack_values([burst.size for burst in bursts], self.scope(state))
        made *= take(rates, [burst.reaction for burst in bursts])
        return change + sum_by(np.array([burst.species for burst in bursts]), made, len(change))

    def burst_sizes(self, state: State) -> list[Source]:
        """The distribution of each of the structure's `bursts`, in molecules."""
        scope = self.scope(state)
        return [source_of(burst.size, scope) for burst in self.structure.bursts]

    def read(self, names: Sequence[str], state: State) -> Float[Array, " names"]:
        """The values of species and formulas, in model units."""
        values = self._named(self._values(state.amounts))
        return stack_values(names, self.scope(state.holding(values)))


def build_kinetics(structure: Structure, start: Scope, inputs: dict[str, Input]) -> Kinetics:
    """Work out the derived values, given the scope at t = 0."""
    constants = Named(structure.constants, stack_values(structure.constants, start))
    varying = set(structure.varying)
    fixed = [1.0 if j in varying else rate for j, rate in enumerate(structure.rates)]
    ruled = dict.fromkeys(structure.ruled, Unit())
    units = [ruled.get(name) or structure.units.get(name, Unit()) for name in structure.species]
    return Kinetics(
        constants=constants,
        initial=stack_values(structure.species, start),
        volume=jnp.asarray(start["volume"], float),
        relative_volumes=stack_values([unit.relative_volume for unit in units], start),
        coefficients=stack_values(fixed, start.with_known(constants)),
        inputs=inputs,
        modules=start.modules,
        structure=structure,
    )
