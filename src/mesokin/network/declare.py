"""From what a user declares to a checked structure and checked values."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from mesokin.errors import ModelError, NamedValueError, listing, nearest, unknown_name
from mesokin.network.division import AGE, AGE_FORMULA, Division
from mesokin.network.draws import draws_in, is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, evaluate, names_in
from mesokin.network.functions import Function, split_function
from mesokin.network.input import Input
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure, Unit, read_by
from mesokin.network.text.syntax import as_expression, check_name, format_expression, unused_name
from mesokin.numerics.tracing import is_traced

Value: TypeAlias = ArrayLike | Expr | Input

NO_SPECIES = "the network has no species: write a reaction such as A -> B, k"


def as_value(name: str, value: Value) -> Any:
    """A float, a traced scalar, an input, a draw, or an expression that reads a name."""
    if isinstance(value, Input):
        return value
    if isinstance(value, str | Call):
        expr = as_expression(value, draws=True)
        if len(draws_in(expr)) > is_draw(expr):
            raise NamedValueError(
                name,
                f"{name} cannot be `{format_expression(expr)}`: give the draw a name of its own, "
                f"as in z ~ {format_expression(draws_in(expr)[-1])}, and use that",
            )
        if names_in(expr) or is_draw(expr):
            return expr
        with np.errstate(all="ignore"):
            return float(evaluate(expr, {}, np))
    if np.shape(value) != ():
        raise ModelError(
            f"{name} takes one number, not an array of shape {np.shape(value)}: "
            "to sweep it, use jax.vmap over a function that calls set"
        )
    if is_traced(value):
        return jnp.asarray(value, float)
    try:
        return float(value)  # pyright: ignore[reportArgumentType]
    except TypeError:
        raise ModelError(f"{name} must be a number or an expression, not {value!r}") from None


def declare(
    reactions: Iterable[Reaction],
    parameters: Mapping[str, Value],
    initial: Mapping[str, Value],
    volume: Value,
    species: Iterable[str],
    formulas: Mapping[str, Expr],
    events: Iterable[Event],
    units: Mapping[str, Unit],
    readouts: Mapping[str, Expr],
    uncounted: str | None,
) -> tuple[Structure, dict[str, Any], tuple[PyTree, ...]]:
    """The structure, every value that is no expression, and the arrays of the rate functions."""
    reactions, events = list(reactions), tuple(events)
    if not all(isinstance(reaction, Reaction) for reaction in reactions):
        raise ModelError("Network takes Reaction objects: for text, use Network.parse")
    species = tuple(dict.fromkeys((*species, *(name for r in reactions for name in r.species))))
    formulas = {name: as_expression(expr) for name, expr in formulas.items()}
    readouts = {name: as_expression(expr) for name, expr in readouts.items()}
    units = {name: Unit(*map(as_expression, unit)) for name, unit in units.items()}
    if twice := formulas.keys() & readouts.keys():
        raise ModelError(f"{min(twice)} cannot be both a formula and a readout")
    _check_declarations(species, parameters, initial, formulas | readouts)

    clock: dict[str, Expr] = {}
    if division := _division(events, {*species, *parameters, *formulas, *readouts}):
        events = tuple(_sharing(x, reactions, species) if x is division else x for x in events)
        # A time of birth among the parameters makes a simulated run begin then.
        clock = {name: value for name, value in division.clock.items() if name not in parameters}
        formulas |= {AGE: AGE_FORMULA}

    given = {**parameters, **dict.fromkeys(species, 0.0), **initial, "volume": volume}
    values = {name: as_value(name, value) for name, value in given.items()}
    known = dict.fromkeys((*values, *formulas, *clock, "t"))
    derived = {k: v for k, v in values.items() if isinstance(v, str | Call)} | clock
    _check_references(known, reactions, events, {**derived, **formulas, **readouts}, units)

    values |= _name_literal_rates(reactions, known | dict.fromkeys(readouts))
    modules = _split_functions(reactions, known)
    inputs = tuple(name for name, value in values.items() if isinstance(value, Input))
    if misplaced := [name for name in inputs if name not in parameters]:
        raise ModelError(f"only a parameter can be an Input, and {misplaced[0]} is not one")
    not_free = {*species, *derived, *inputs, "volume"}
    structure = Structure(
        species=species,
        reactions=tuple(reactions),
        parameters=tuple(name for name in values if name not in not_free),
        derived=derived,
        formulas=formulas,
        events=events,
        inputs=inputs,
        units=units,
        readouts=readouts,
        uncounted=uncounted,
    )
    structure = _with_computed_stoichiometry(structure)
    _check_motion(structure)
    _check_waiting(structure)
    if "volume" in structure.varied:
        raise NamedValueError("volume", "the volume cannot differ between cells: vary a rate")
    constants = set(structure.constants)  # this also refuses circular definitions
    for target in structure.assigned:
        if target not in constants:
            raise ModelError(f"an event assigns {target}, which is a formula or an input")
    return structure, {k: v for k, v in values.items() if k not in derived}, modules


def _check_declarations(
    species: Sequence[str],
    parameters: Mapping[str, Value],
    initial: Mapping[str, Value],
    formulas: Mapping[str, Expr],
) -> None:
    if not (species or parameters or formulas):
        raise ModelError(NO_SPECIES)
    for name in (*species, *parameters, *formulas):
        check_name(name)
    is_species = set(species)
    for name in initial:
        if name not in is_species:
            raise unknown_name(name, species, "species")
    for name in parameters:
        if name in is_species:
            raise ModelError(f"{name} is a species: give its value in initial, not in parameters")
    for name in formulas:
        if name in is_species or name in parameters:
            raise ModelError(f"{name} is a formula, so it cannot also be a species or a parameter")


def _division(events: Sequence[Event], names: set[str]) -> Division | None:
    divisions = [event for event in events if isinstance(event, Division)]
    if len(divisions) > 1:
        raise ModelError("a network has one division: join its conditions with `or`")
    if divisions and AGE in names:
        raise NamedValueError(
            AGE, "in cells that divide, age is the time since birth: rename yours"
        )
    return divisions[0] if divisions else None


def _sharing(division: Any, reactions: Sequence[Reaction], species: Sequence[str]) -> Division:
    ruled = [r.products[0][0] for r in reactions if r.role == "rate rule"]
    counted = {name for reaction in reactions for name in reaction.species}.difference(ruled)
    return division.sharing([name for name in species if name in counted], ruled)


def _with_computed_stoichiometry(structure: Structure) -> Structure:
    """A size in brackets is a burst if it is constant, and else one for the rate equations only."""

    def is_computed(size: Expr) -> bool:
        return not is_draw(size) and structure.changes(size)

    reactions = []
    for r in structure.reactions:
        if not any(is_computed(size) for half in r.halves for _, size in half.bursts):
            reactions.append(r)
        elif r.mass_action or r.then or callable(r.rate) or any(map(is_draw, r.sizes)):
            raise ModelError(
                f"a size in brackets in `{r}` changes along a run: that needs the whole rate law "
                "after =>, with no draw or delay"
            )
        else:
            if r.reactants or r.products:
                reactions.append(Reaction(r.reactants, r.products, law=r.rate, name=r.name))
            for species, size in r.bursts:
                reactions.append(
                    Reaction.computed_stoichiometry(species, size, r.rate, name=r.name)
                )
    if reactions == list(structure.reactions):
        return structure
    return dataclasses.replace(structure, reactions=tuple(reactions))


def _check_waiting(structure: Structure) -> None:
    """It must be clear what becomes of a delayed step when its molecules are taken away."""
    for step in structure.steps.values():
        together = sum(count for _, count in step.reactants) > 1
        for name, _ in step.reactants:
            for event in structure.events:
                stated = event.stated if isinstance(event, Division) else event.assignments
                if name in dict(stated):
                    raise ModelError(
                        f"`{event}` assigns {name}, whose molecules wait in `{step}`: have a "
                        "reaction make or remove them"
                    )
            removed = any(r.change.get(name, 0.0) < 0 for r in structure.reactions)
            if together and (removed or structure.division):
                raise ModelError(
                    f"several molecules wait together in `{step}`, so no reaction or division may "
                    f"take {name} away: have them wait as one complex"
                )


def _check_motion(structure: Structure) -> None:
    changes = collections.Counter(k for r in structure.reactions for k in r.changed)
    for name in structure.ruled:
        if changes[name] > 1:
            raise ModelError(f"{name} has a rate rule, so no reaction or other rule may change it")
    for reaction in (r for r in structure.reactions if r.mass_action):
        if any(name in structure.dilution for name, _ in reaction.reactants):
            raise ModelError(
                f"a reactant of {reaction.label} is in a compartment that changes size: "
                "give the whole rate law with =>"
            )


def _check_references(
    known: Mapping[str, None],
    reactions: Sequence[Reaction],
    events: Sequence[Event],
    definitions: Mapping[str, Expr],
    units: Mapping[str, Unit],
) -> None:
    users: list[tuple[object, Expr]] = [(r, r.rate) for r in reactions if not callable(r.rate)]
    users += [(r, size) for r in reactions for size in r.sizes]
    users += [(event, expr) for event in events for expr in event.expressions]
    users += definitions.items()
    users += [(f"unit {name}", expr) for name, unit in units.items() for expr in unit]
    missing = {name: user for user, expr in users for name in read_by(expr) if name not in known}
    if missing:
        name, user = next(iter(missing.items()))
        message = f"{name} has no value, but `{user}` uses it: give it one, as in {name} = 1"
        if match := nearest(name, known):
            message += f" (or did you mean {match}?)"
        if len(missing) > 1:
            message += f"; also without a value: {listing(list(missing)[1:])}"
        raise NamedValueError(name, message)


def _name_literal_rates(reactions: list[Reaction], taken: Mapping[str, None]) -> dict[str, float]:
    """Replace each literal rate by a parameter, so that it has a sensitivity like any other."""
    literals, number = {}, 1
    for j, reaction in enumerate(reactions):
        name = unused_name(f"k{number}", taken)
        number += _numbers_taken(reaction)
        if callable(reaction.rate) or names_in(reaction.rate):
            continue
        literals[name] = as_value(name, reaction.rate)
        if not (reaction.net_rate or 0 <= literals[name] < math.inf):
            raise ModelError(f"the rate of `{reaction}` is negative or not finite")
        reactions[j] = reaction.with_rate(name)
    return literals


def _numbers_taken(reaction: Reaction) -> int:
    """Under a whole law each term in brackets counts as a reaction, constant or not."""
    in_brackets = sum(not (reaction.mass_action or is_draw(size)) for _, size in reaction.bursts)
    return max(1, in_brackets + bool(reaction.reactants or reaction.products))


def _split_functions(reactions: list[Reaction], known: Mapping[str, None]) -> tuple[PyTree, ...]:
    """Replace each rate function by its static half. Reactions that share one share its arrays."""
    split: dict[int, tuple[Function, PyTree]] = {}
    originals = list(reactions)  # keeps each function alive, so that its id stays its own
    for j, reaction in enumerate(originals):
        if callable(reaction.rate):
            if id(reaction.rate) not in split:
                split[id(reaction.rate)] = split_function(reaction.rate, len(split), known)
            reactions[j] = reaction.with_rate(split[id(reaction.rate)][0])
    return tuple(arrays for _, arrays in split.values())
