"""A network's numbers as the jump step reads them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics
from mesokin.network.scope import Scope
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.numerics.lattice import quotient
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
        constants: The parameters, and the volume, that varying rates and events read.
        sizes: The molecules per unit of the species that they read.
    """

    scales: Float[Array, " unrolled"]
    table_scales: Float[Array, " tabled"]
    constants: dict[str, Array]
    sizes: dict[str, Array]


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
        per_combination = jnp.append(sizes, 1.0)[structure.tables.factors].prod(axis=1)
        scales = kinetics.volume * kinetics.coefficients / per_combination
        constants = {k: kinetics.constants[k] for k in structure.constants if k in layout.read}
        numbers = Numbers(
            scales=scales[np.array(layout.unrolled, int)],
            table_scales=scales[layout.tabled],
            constants=constants | ({"volume": kinetics.volume} if "volume" in layout.read else {}),
            sizes={name: sizes[i] for name, i in structure.index.items() if name in layout.read},
        )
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
        sources = (state.regime.parameters, species, clock, self.numbers.constants)
        return Scope(sources, self.structure.running, self.modules)

    def unrolled(self, state: State) -> list[Array]:
        """The propensity of each unrolled reaction."""
        structure, tables, size = self.structure, self.structure.tables, len(self.structure.species)
        counts, scope, varying = state.amounts, self.scope(state), set(structure.varying)
        propensities = []
        scales = jnp.unstack(self.numbers.scales) if self.layout.unrolled else ()
        for j, propensity in zip(self.layout.unrolled, scales, strict=True):
            for i, offset in zip(tables.factors[j], tables.offsets[j], strict=True):
                if i < size:
                    factor = jnp.maximum(counts[i] - offset, 0.0) if offset else counts[i]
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

    def tabled(self, counts: Counts) -> Float[Array, "tabled *lanes"]:
        """The propensity of each reaction in the table."""
        tables, rows = self.structure.tables, self.layout.tabled
        scales, padded = (
            self.numbers.table_scales,
            jnp.concatenate([counts, jnp.ones_like(counts[:1])]),
        )
        propensities = scales.reshape(scales.shape + (1,) * (counts.ndim - scales.ndim))
        for column, offset in zip(tables.factors[rows].T, tables.offsets[rows].T, strict=True):
            factor = padded[column]
            if offset.any():
                factor = jnp.maximum(
                    factor - np.expand_dims(offset, tuple(range(1, counts.ndim))), 0
                )
            propensities = propensities * factor
        return propensities


class _Values(Mapping[str, Array]):
    def __init__(self, model: JumpModel, counts: Counts) -> None:
        self._sizes, self._index, self._counts = model.numbers.sizes, model.structure.index, counts
        # Expressions allow for rounding when they compare, but a rate function cannot.
        self._divide = quotient if model.structure.functions else jnp.divide

    def __getitem__(self, name: str) -> Array:
        return self._divide(self._counts[self._index[name]], self._sizes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)
