"""Bursts in the rate equations: each is one more reaction, which runs at the mean rate.

The sparse Jacobian and the solver's guards then need to know only of rates and a stoichiometry.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from mesokin.network.draws import by_means
from mesokin.network.expression import Expr, call, names_in
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.reaction import Reaction
from mesokin.network.stacking import stack_values
from mesokin.network.structure import Structure, rate_of

Law = Expr | Function


def with_mean_bursts(kinetics: Kinetics) -> Kinetics:
    """The same rate equations with no bursts. The reactions that stand for them come last."""
    if not kinetics.structure.bursts:
        return kinetics
    return with_further_reactions(kinetics, bursts_as_reactions(kinetics.structure))


def with_further_reactions(kinetics: Kinetics, structure: Structure) -> Kinetics:
    """For a structure whose first reactions have the rates of those of `kinetics`."""
    further = range(len(kinetics.coefficients), len(structure.reactions))
    fixed = [1.0 if j in structure.varying else structure.rates[j] for j in further]
    kinetics = dataclasses.replace(kinetics, structure=structure)
    more = stack_values(fixed, kinetics.scope(kinetics.at_start))
    return dataclasses.replace(kinetics, coefficients=jnp.append(kinetics.coefficients, more))


@functools.lru_cache(maxsize=128)
def bursts_as_reactions(structure: Structure) -> Structure:
    """The structure of `with_mean_bursts`."""
    if not structure.bursts:
        return structure
    reactions = [with_bursts(r, ()) if r.bursts else r for r in structure.reactions]
    formulas = dict(structure.formulas)
    for number, (j, species, size) in enumerate(structure.bursts):
        # Under a name of its own, the size may read a reactant of mass action.
        formulas[name := f"#burst {number}"] = by_means(size)
        reactions.append(alongside(structure.reactions[j], structure.species[species], name))
    return dataclasses.replace(structure, reactions=tuple(reactions), formulas=formulas)


def with_bursts(reaction: Reaction, bursts: tuple[tuple[str, Expr], ...]) -> Reaction:
    """The same reaction with other bursts."""
    changed = reaction.with_rate(reaction.rate)
    object.__setattr__(changed, "bursts", bursts)
    return changed


def alongside(reaction: Reaction, species: str, count: str) -> Reaction:
    """A reaction that makes `count` of a species for each firing of another."""
    rate = scaled(rate_of(reaction), count)
    if not reaction.mass_action:
        return Reaction((), [species], law=rate)
    return Reaction(reaction.reactants, [*reaction.reactants, species], rate)


def scaled(law: Law, factor: Expr) -> Law:
    """An expression or a rate function, times an expression."""
    if isinstance(law, Function):
        return _Scaled(law.index, law.static, (*law.reads, *names_in(factor)), law, factor)
    return call("*", factor, law)


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaled(Function):
    law: Function
    factor: Expr

    def __call__(self, values: Any) -> Array:
        return self.law(values) * values.value(self.factor)


@functools.lru_cache(maxsize=128)
def changing_laws(structure: Structure) -> tuple[Law, ...]:
    """The rates and the mean sizes of bursts that can change along a run."""
    sizes = (by_means(burst.size) for burst in structure.bursts if structure.changes(burst.size))
    return (*(structure.rates[j] for j in structure.varying), *sizes)
