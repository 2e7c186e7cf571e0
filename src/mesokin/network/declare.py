"""From what a user declares to a checked structure and checked values."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from mesokin.errors import ModelError, NamedValueError, listing, nearest, unknown_name
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, evaluate, names_in
from mesokin.network.functions import Function, split_function
from mesokin.network.input import Input
from mesokin.network.named import Named
from mesokin.network.reaction import Reaction, check_name
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure, Unit, read_by
from mesokin.network.text.syntax import as_expression, unused_name
from mesokin.numerics.tracing import is_traced

Value: TypeAlias = ArrayLike | Expr | Input

NO_SPECIES = "the network has no species: write a reaction such as A -> B, k"


def check_values(
    structure: Structure,
    parameters: Named,
    initial: Named,
    volume: Array | None,
    inputs: Mapping[str, Input],
) -> None:
    """Refuse NaN, negative initial values and rate constants, and a volume that is not positive."""
    if is_traced(parameters, initial, volume, inputs):
        return
    known: dict[str, np.float64] = {"t": np.float64(0.0)}
    for named in (parameters, initial):
        known |= zip(named, np.asarray(named.array, float), strict=True)
    known |= {name: course.initial_value() for name, course in inputs.items()}
    if volume is not None:
        known["volume"] = np.float64(volume)
    start = Scope([known], {**structure.derived, **structure.formulas}, xp=np)
    with np.errstate(all="ignore"):
        _check(structure, start)


def _check(structure: Structure, start: Scope) -> None:
    for name in structure.constants:
        if math.isnan(start[name]):
            raise NamedValueError(name, f"the value of {name} is not a number")
    if not 0 < start["volume"] < math.inf:
        raise NamedValueError("volume", f"the volume must be positive, not {start['volume']}")
    for name, signed in zip(structure.species, structure.signed, strict=True):
        if not 0 <= (abs(start[name]) if signed else start[name]) < math.inf:
            message = f"the initial value of {name} must be finite and not negative"
            raise NamedValueError(name, f"{message}, not {start[name]}")
    signed = (j for j, reaction in enumerate(structure.reactions) if reaction.net_rate)
    exempt = {*structure.varying, *signed}
    fixed = {rate: j for j, rate in enumerate(structure.rates) if j not in exempt}
    for rate, j in fixed.items():
        if not isinstance(rate, Function) and not 0 <= (value := start.value(rate)) < math.inf:
            reaction = structure.reactions[j]
            message = f"the rate constant of `{reaction}` is negative or not finite ({value:g})"
            raise NamedValueError(names_in(rate)[0], message)


def as_value(name: str, value: Value) -> Any:
    """A float, a traced scalar, an input, or an expression that reads at least one name."""
    if isinstance(value, Input):
        return value
    if isinstance(value, str | Call):
        expr = as_expression(value)
        if names_in(expr):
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
    on_sides = (name for r in reactions for name, _ in (*r.reactants, *r.products))
    species = tuple(dict.fromkeys((*species, *on_sides)))
    formulas = {name: as_expression(expr) for name, expr in formulas.items()}
    readouts = {name: as_expression(expr) for name, expr in readouts.items()}
    units = {name: Unit(*map(as_expression, unit)) for name, unit in units.items()}
    if twice := formulas.keys() & readouts.keys():
        raise ModelError(f"{min(twice)} cannot be both a formula and a readout")
    _check_declarations(species, parameters, initial, formulas | readouts)

    given = {**parameters, **dict.fromkeys(species, 0.0), **initial, "volume": volume}
    values = {name: as_value(name, value) for name, value in given.items()}
    known = dict.fromkeys((*values, *formulas, "t"))
    derived = {name: value for name, value in values.items() if isinstance(value, str | Call)}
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
    _check_motion(structure)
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


def _check_motion(structure: Structure) -> None:
    changes = collections.Counter(k for r in structure.reactions for k in r.change)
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
    users += definitions.items()
    users += [(event, expr) for event in events for expr in event.expressions]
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
    literals = {}
    for j, reaction in enumerate(reactions):
        if callable(reaction.rate) or names_in(reaction.rate):
            continue
        name = unused_name(f"k{j + 1}", taken)
        literals[name] = as_value(name, reaction.rate)
        if not (reaction.net_rate or 0 <= literals[name] < math.inf):
            raise ModelError(f"the rate of `{reaction}` is negative or not finite")
        reactions[j] = reaction.with_rate(name)
    return literals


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
