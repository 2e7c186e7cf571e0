"""The steps under way as hidden species, and the laws by which they start and are cut off.

What is left to say is how fast steps are completed. Along time the history says so, and at rest
the number under way does.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.deterministic.bursts import Law, scaled, with_further_reactions
from mesokin.network.division import Division
from mesokin.network.draws import by_means
from mesokin.network.event import Event
from mesokin.network.expression import Expr, call, substitute
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.reaction import Reaction
from mesokin.network.sides import terms_of
from mesokin.network.stacking import stack_values
from mesokin.network.state import State
from mesokin.network.structure import Structure, rate_of
from mesokin.numerics.sparse import take

# A whole law is read at no less than this, so that its rate per molecule is not 0 / 0.
_NONE = 1e-100


def in_transit(reaction: int) -> str:
    """The hidden species that counts the steps of a reaction that are under way."""
    return f"#in transit {reaction}"


def per_firing(reaction: int) -> str:
    """The hidden formula for the mean number of steps that one firing starts."""
    return f"#started by {reaction}"


@functools.lru_cache(maxsize=128)
def with_transit(structure: Structure) -> Structure:
    """With steps that are counted, started, cut off and shared at division, but never completed."""
    reactions, formulas = list(structure.reactions), dict(structure.formulas)
    names = tuple(map(in_transit, structure.steps))
    for j, name in zip(structure.steps, names, strict=True):
        reaction = structure.reactions[j]
        started, places = reaction.steps_started
        waiting = [
            (k, by_means(size)) for i, (k, size) in enumerate(reaction.bursts) if i in places
        ]
        others = tuple(burst for i, burst in enumerate(reaction.bursts) if i not in places)
        formulas[per_firing(j)] = call("+", started, *(size for _, size in waiting))
        # One reaction makes both, so that their difference shows as conserved.
        reactions += [Reaction((), [k, name], law=whole_law(reaction, size)) for k, size in waiting]
        made = terms_of(reaction.products, others) + [(name, started)] * bool(started)
        constant, law = (reaction.rate, None) if reaction.mass_action else (None, reaction.rate)
        reactions[j] = Reaction(reaction.reactants, made, constant, law=law, name=reaction.name)
        reactions += [Reaction([name], (), law=scaled(x, name)) for x in hazards(structure, j)]
    return dataclasses.replace(
        structure,
        species=(*structure.species, *names),
        reactions=tuple(reactions),
        formulas=formulas,
        events=at_division(structure, {name: call("/", name, 2.0) for name in names}),
    )


def at_division(structure: Structure, more: dict[str, Expr]) -> tuple[Event, ...]:
    """The events, with further assignments for any division."""

    def extended(division: Division) -> Division:
        longer = copy.copy(division)
        object.__setattr__(longer, "assignments", (*division.assignments, *more.items()))
        return longer

    return tuple(extended(x) if isinstance(x, Division) else x for x in structure.events)


def completing(structure: Structure, reaction: int, law: Law) -> Reaction:
    """The completion of the steps of a reaction, at this rate."""
    step = structure.steps[reaction]
    used = [*step.reactants, (in_transit(reaction), 1.0)]
    return Reaction(used, terms_of(step.products, step.bursts), law=law)


def whole_law(reaction: Reaction, *factors: Expr) -> Law:
    """The rate of a reaction, mass action included, times some factors."""
    reactants = _monomial(reaction) if reaction.mass_action else []
    return scaled(rate_of(reaction), call("*", *factors, *reactants))


def _monomial(reaction: Reaction) -> list[str]:
    return [name for name, count in reaction.reactants for _ in range(int(count))]


@functools.lru_cache(maxsize=512)
def hazards(structure: Structure, reaction: int) -> tuple[Law, ...]:
    """For each reaction that removes what waits in this one's step, its rate per molecule."""
    waiting = [name for name, _ in structure.steps[reaction].reactants]
    return tuple(law for name in waiting for law in _per_molecule(structure, name))


def _per_molecule(structure: Structure, species: str) -> Iterator[Law]:
    some = call("max", species, _NONE)
    raised: dict[str, Expr] = {species: some}
    for name, expr in structure.running.items():
        if name != species and species in structure.reads([name]):
            raised[name] = substitute(expr, raised)
    for reaction, rate in zip(structure.reactions, structure.rates, strict=True):
        if (removed := -reaction.change.get(species, 0.0)) <= 0:
            continue
        share = call("/", removed, structure.unit_of(species).relative_volume)
        if reaction.mass_action:
            (others := _monomial(reaction)).remove(species)
            yield scaled(rate, call("*", share, *others))
        elif isinstance(rate, Function):
            law = _WithSome(rate.index, rate.static, rate.reads, rate, species)
            yield scaled(law, call("/", share, some))
        else:
            yield scaled(substitute(rate, raised), call("/", share, some))


@dataclasses.dataclass(frozen=True, eq=False)
class _WithSome(Function):
    """A rate function that never sees none of a species."""

    law: Function
    species: str

    def __call__(self, values: Any) -> Array:
        return self.law(values.with_known({self.species: jnp.maximum(values[self.species], _NONE)}))


def extended(kinetics: Kinetics, structure: Structure) -> Kinetics:
    """For a structure with further reactions, and further species that start at zero."""
    more = (0, len(structure.species) - len(kinetics.initial))
    initial = jnp.pad(kinetics.initial, more)
    volumes = jnp.pad(kinetics.relative_volumes, more, constant_values=1.0)
    kinetics = dataclasses.replace(kinetics, initial=initial, relative_volumes=volumes)
    return with_further_reactions(kinetics, structure)


def starting(kinetics: Kinetics, reactions: Iterable[int], state: State) -> Float[Array, " steps"]:
    """How fast these reactions start steps, in a network `with_transit`."""
    reactions = list(reactions)
    counts = stack_values(list(map(per_firing, reactions)), kinetics.scope(state))
    return take(kinetics.rates(state), reactions) * counts
