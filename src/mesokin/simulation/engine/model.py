"""A network's numbers as the jump step reads them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.network.state import State
from mesokin.network.structure import Structure, first_size, undiluted
from mesokin.numerics.lattice import quotient
from mesokin.numerics.sparse import take
from mesokin.process.cycles import Cycle
from mesokin.simulation.engine.layout import ReactionLayout

Counts = Float[Array, "species *lanes"]

# A negative propensity worth fewer firings than this over the whole span is rounding error.
NEGLIGIBLE_FIRINGS = 1e-6
# From here on float64 cannot hold every whole number.
MOST_MOLECULES = 2.0**53


class Numbers(NamedTuple):
    """The numbers that can differ from run to run.

    Attributes:
        scales: For each unrolled reaction, its propensity per combination of reactant molecules,
            leaving out a rate that varies.
        table_scales: The same for the reactions in the table.
        constants: The parameters, and the volume, that unrolled rates and events read.
        sizes: The molecules per unit of the species that they read.
        form_constants: For each form of law in the table, the constants of its reactions.
        stacked_constants: The other parameters, if the unrolled rates are stacked.
        all_sizes: The molecules per unit of every species, if there are forms or a stack.
        growth_rate: That of the population, if the layout is tilted.
    """

    scales: Float[Array, " unrolled"]
    table_scales: Float[Array, " tabled"]
    constants: dict[str, Array]
    sizes: dict[str, Array]
    form_constants: tuple[Float[Array, "constants members"], ...]
    stacked_constants: Named | None
    all_sizes: Float[Array, " species"] | None
    growth_rate: Float[Array, ""] | None = None


class JumpModel(eqx.Module):
    """Propensities of one run. With `varied`, each of `numbers` has a last axis of lanes."""

    numbers: Numbers
    inputs: dict[str, Input]
    modules: tuple[PyTree, ...]
    layout: ReactionLayout = eqx.field(static=True)
    varied: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, kinetics: Kinetics, layout: ReactionLayout) -> "JumpModel":
        structure, sizes = kinetics.structure, kinetics.molecules_per_unit
        scales, padded = kinetics.volume * kinetics.coefficients, lax.pad(sizes, 1.0, [(0, 1, 0)])
        scales /= math.prod(take(padded, column) for column in structure.tables.factors.T)
        singly, start = layout.read_singly, kinetics.scope(kinetics.at_start)
        constants = {k: kinetics.constants[k] for k in structure.constants if k in singly}
        constants |= {first_size(k): kinetics.per_unit(k) for k in structure.dilution}
        others = [
            k for k in (*structure.constants, "volume") if k in layout.read and k not in singly
        ]
        numbers = Numbers(
            scales=take(scales, layout.unrolled),
            table_scales=take(scales, layout.tabled),
            constants=constants | ({"volume": kinetics.volume} if "volume" in singly else {}),
            sizes={name: sizes[i] for name, i in structure.index.items() if name in singly},
            form_constants=tuple(
                stack_values(sum(form.constants, ()), start).reshape(-1, len(form.reactions))
                for form in layout.forms
            ),
            stacked_constants=Named(others, stack_values(others, start))
            if layout.stacked
            else None,
            all_sizes=sizes if layout.forms or layout.stacked else None,
        )
        if layout.tilted:
            cycle = Cycle.of(lax.stop_gradient(kinetics), "population")
            numbers = numbers._replace(growth_rate=cycle.growth_rate)
        inputs = {name: course for name, course in kinetics.inputs.items() if name in layout.read}
        return cls(numbers, inputs, kinetics.modules, layout)

    @property
    def structure(self) -> Structure:
        return self.layout.structure

    def per_lane(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(model, *args)` for each lane. Lanes run along the last axis of every array."""

        def single(numbers: Numbers, *args: Any) -> Any:
            return function(dataclasses.replace(self, numbers=numbers, varied=False), *args)

        axes = (-1 if self.varied else None, *[-1] * len(args))
        return jax.vmap(single, axes, -1)(self.numbers, *args)

    def per_unit(self, species: str) -> Array:
        return self.numbers.sizes[species]

    def scope(self, state: State) -> Scope:
        """Every name that a varying rate or an event reads, at a state in molecules."""
        species, clock = _Values(self, state.amounts), state.clock(self.inputs)
        # A variable with a rate rule is read from its course among the clocks, if it has one.
        sources = (state.regime.parameters, clock, species, self.numbers.constants)
        return Scope(sources, self.structure.running, self.modules)

    def unrolled(self, state: State) -> list[Array]:
        """The propensity of each unrolled reaction or, if they are stacked, one array of all."""
        if self.layout.stacked:
            return [self._stacked(state)]
        structure, tables, size = self.structure, self.structure.tables, len(self.structure.species)
        counts, scope, varying = state.amounts, self.scope(state), set(structure.varying)

        def count(i: int) -> Array:
            name = structure.species[i]
            return scope[name] * self.per_unit(name) if name in structure.ruled else counts[i]

        propensities = []
        scales = jnp.unstack(self.numbers.scales) if self.layout.unrolled else ()
        for j, propensity in zip(self.layout.unrolled, scales, strict=True):
            if structure.reactions[j].role == "rate rule":
                propensities.append(jnp.zeros(()))
                continue
            for i, offset in zip(tables.factors[j], tables.offsets[j], strict=True):
                if i < size:
                    factor = jnp.maximum(count(i) - offset, 0.0) if offset else count(i)
                    propensity = propensity * factor
            if j in varying:
                # The rate may be undefined just where there is nothing to react, as in k / N.
                rate = jnp.where(propensity == 0, 0.0, scope.value(structure.rates[j]))
                propensity = propensity * rate
            for i, needed in zip(tables.changed[j], tables.needed[j], strict=True):
                if needed:
                    propensity = jnp.where(counts[i] >= needed, propensity, 0.0)
            propensities.append(propensity)
        return propensities

    def _stacked(self, state: State) -> Float[Array, " unrolled"]:
        structure, numbers, varying = self.structure, self.numbers, set(self.structure.varying)
        assert numbers.stacked_constants is not None
        scope = self.scope(state).with_known(numbers.stacked_constants)
        scope = scope.with_known(Named(structure.species, self.values(state.amounts)))
        laws = [structure.rates[j] if j in varying else 1.0 for j in self.layout.unrolled]
        combinations = self._combinations(self.layout.unrolled, numbers.scales, state.amounts)
        return times(combinations, stack_values(laws, scope))

    def values(self, counts: Float[Array, " species"]) -> Float[Array, " species"]:
        """Those of all species in model units, for forms and stacks."""
        assert self.numbers.all_sizes is not None
        return quotient(counts, self.numbers.all_sizes)

    def tabled(self, counts: Float[Array, " species"]) -> Float[Array, " tabled"]:
        """The propensity of each reaction in the table."""
        combinations = self.table_combinations(counts)
        if not self.layout.forms:
            return combinations
        return times(combinations, self.table_laws(counts))

    def table_combinations(self, counts: Counts) -> Float[Array, "tabled *lanes"]:
        """The same without the rates that vary. None of them falls when a count rises."""
        return self._combinations(self.layout.tabled, self.numbers.table_scales, counts)

    def table_laws(self, counts: Float[Array, " species"]) -> Float[Array, " tabled"]:
        """The rate that varies, or 1, for each reaction in the table."""
        values = self.values(counts)
        laws = [
            form.value([take(values, row) for row in form.species], constants)
            for form, constants in zip(self.layout.forms, self.numbers.form_constants, strict=True)
        ]
        return lax.concatenate([np.ones(len(self.layout.tabled) - sum(map(len, laws))), *laws], 0)

    def _combinations(
        self, reactions: Sequence[int] | np.ndarray, scales: Array, counts: Counts
    ) -> Float[Array, "reactions *lanes"]:
        def for_lanes(column: Any) -> Any:
            return column.reshape(column.shape + (1,) * (counts.ndim - column.ndim))

        factors, offsets, changed, _, needed = (x[list(reactions)].T for x in self.structure.tables)
        padded = lax.pad(counts, 1.0, [(0, 1, 0)] + [(0, 0, 0)] * (counts.ndim - 1))
        product = for_lanes(scales)
        for column, offset in zip(factors.astype(np.uint32), offsets, strict=True):
            factor = padded[column]
            product *= jnp.maximum(factor - for_lanes(offset), 0.0) if offset.any() else factor
        for column, least in zip(changed.astype(np.uint32), needed, strict=True):
            if least.any():
                lacking = padded[column] < for_lanes(np.where(least, least, -np.inf))
                product = jnp.where(lacking, 0.0, product)
        return product


def times(combinations: Array, rate: Array) -> Array:
    """Their product. A rate may be undefined just where there is nothing to react, as in k / N."""
    return jnp.where(combinations == 0, 0.0, combinations * rate)


class _Values(Mapping[str, Array]):
    def __init__(self, model: JumpModel, counts: Counts) -> None:
        self._sizes, self._index, self._counts = model.numbers.sizes, model.structure.index, counts
        diluted = model.structure.dilution
        self._species = {undiluted(k) if k in diluted else k: k for k in self._sizes}
        # Expressions allow for rounding when they compare, but a rate function cannot.
        self._divide = quotient if model.structure.functions else jnp.divide

    def __getitem__(self, name: str) -> Array:
        species = self._species[name]
        return self._divide(self._counts[self._index[species]], self._sizes[species])

    def __contains__(self, name: object) -> bool:
        return name in self._species

    def __iter__(self) -> Iterator[str]:
        return iter(self._species)

    def __len__(self) -> int:
        return len(self._species)
