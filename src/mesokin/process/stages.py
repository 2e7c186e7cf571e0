"""Gamma delays as chains of stages, for the methods that know no history.

A gamma delay of whole shape is exactly the time through so many equal first-order steps. A species
that waits becomes the sum of hidden ones: its free molecules, and those in each stage.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mesokin.errors import ModelError
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.division import Division
from mesokin.network.draws import is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, call, evaluate, names_in
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.sides import terms_of
from mesokin.network.structure import Structure, Unit
from mesokin.network.text.syntax import format_expression, is_hidden
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.tracing import concrete
from mesokin.process.arguments import as_count

# A shape this close to a whole number is meant to be one.
_WHOLE = 1e-6
MOST_STAGES = 400
# It keeps a pool's share of no molecules from being 0 / 0.
_NONE = 1e-100
_FREE = "#free "

Terms = list[tuple[str, Expr]]
# What `stages=` takes: the number for each gamma delay in turn, or for all.
Stages = tuple[int, ...] | int | None


def is_gamma(duration: Expr | None) -> bool:
    return is_draw(duration) and duration.op == "gamma"


def free_pool(species: str) -> str:
    """The hidden species of the molecules that wait for no step."""
    return f"{_FREE}{species}"


def shown(text: str) -> str:
    """A name or a message, with each free pool under the name of its species."""
    return text.replace(_FREE, "")


@functools.lru_cache(maxsize=128)
def shown_species(structure: Structure) -> dict[str, dict[str, float]]:
    """The species as they were before `in_stages`, each with the weights of those that it sums."""
    parts: dict[str, dict[str, float]] = {}
    for name in structure.species:
        if not is_hidden(name):
            parts[name] = {name: 1.0}
        elif name.startswith(_FREE):
            terms: Any = structure.formulas[shown(name)]
            pairs = ((x, 1.0) if isinstance(x, str) else x.args[::-1] for x in terms.args)
            parts[shown(name)] = dict(pairs)
    return parts


@functools.lru_cache(maxsize=128)
def shown_outputs(structure: Structure) -> tuple[str, ...]:
    """Likewise the species and the formulas."""
    names = (*shown_species(structure), *structure.formulas)
    return tuple(name for name in dict.fromkeys(names) if not is_hidden(name))


def pools_of(structure: Structure, names: Iterable[str]) -> tuple[str, ...]:
    """The `names`, with the hidden species that it sums in place of each that waits."""
    parts = shown_species(structure)
    return tuple(part for name in names for part in parts.get(name, [name]))


def stage(reaction: int, number: int) -> str:
    """The hidden species that counts the steps of a reaction in one stage."""
    return f"#stage {number} of {reaction}"


def count_stages(net: Network, duration: Expr) -> int:
    """The whole shape of a gamma delay or cycle. It sets shapes, so its CV must be concrete."""
    assert isinstance(duration, Call)
    text, cv = format_expression(duration), duration.args[1]
    if not names_in(cv):
        value = float(evaluate(cv, {}, np))
    elif (known := concrete(net)) is not None:
        value = float(known.scope().value(cv))
    else:
        raise ModelError(
            f"the CV of {text} sets a number of stages, and jit and vmap hide it: write it in the "
            "model as a number, or pass stages= where the method takes it"
        )
    shape = min(value**-2 if value else math.inf, 1e18)
    if shape > MOST_STAGES * (1 + _WHOLE):
        raise ModelError(f"{text} takes more than {MOST_STAGES} stages: raise its CV, or simulate")
    if not math.isclose(shape, round(shape), rel_tol=_WHOLE):
        nearest = " or ".join(f"1 / sqrt({n})" for n in (int(shape), int(shape) + 1) if n)
        raise ModelError(
            f"this method takes {text} as a chain of stages, and a CV of {value:g} would need "
            f"{shape:.7g} of them: make it {nearest}, or simulate"
        )
    return round(shape)


def stage_counts(net: Network) -> dict[int, int]:
    """For each reaction that has a gamma delay, its number of stages."""
    steps = net.structure.steps.items()
    return {j: count_stages(net, step.after) for j, step in steps if is_gamma(step.after)}


def as_stage_counts(net: Network, given: Stages) -> dict[int, int]:
    """The `stage_counts`, which are those `given` where a transform hides the values."""
    if given is None or concrete(net) is not None:
        return stage_counts(net)
    places = [j for j, step in net.structure.steps.items() if is_gamma(step.after)]
    counts = given if isinstance(given, tuple | list) else [given] * len(places)
    if len(counts) != len(places):
        raise ModelError(f"stages needs a number for each of the {len(places)} gamma delays")
    return {j: as_count(count, "stages") for j, count in zip(places, counts, strict=True)}


def stages_in(staged: Structure) -> tuple[int, ...]:
    """The number for each gamma delay of a network `in_stages`."""
    owners = (name.rpartition(" ")[2] for name in staged.species if name.startswith("#stage "))
    return tuple(collections.Counter(owners).values())


def in_stages(net: Network, counts: Mapping[int, int] | None = None) -> Network:
    """The same process with no gamma delay. The derivative by the CV of one is NaN.

    Args:
        counts: The `stage_counts`, if they were found before the values were hidden.
    """
    if not (counts := stage_counts(net) if counts is None else counts):
        return net
    structure, values = net.structure, net.declared_values()
    chains, pools = _chains_and_pools(structure, counts)
    if shared := [x for j, x in structure.steps.items() if j not in chains and _waits(x, pools)]:
        raise ModelError(f"what waits in `{shared[0]}` also has a gamma delay: give it two names")

    reactions = []
    for j, reaction in enumerate(net.reactions):
        reactions += _by_pools(reaction, pools, chains.get(j))
    for j, chain in chains.items():
        step, shape = structure.steps[j], f"#stages of {j}"
        values[shape] = checked_shape(net, step.after, len(chain))
        unit = structure.unit_of(step.reactants[0][0]) if step.reactants else Unit()
        reactions += _through(chain, step, shape, unit.relative_volume, pools)

    units, formulas = dict(structure.units), dict(structure.stated_formulas)
    for name, parts in pools.items():
        values[free_pool(name)] = values.pop(name)
        terms = [k if n == 1 else call("*", n, k) for k, n in parts.items()]
        formulas[name] = call("+", *terms)
        units |= dict.fromkeys(parts, units[name]) if name in units else {}
    species = [free_pool(name) if name in pools else name for name in structure.species]
    species += [name for chain in chains.values() for name in chain]
    events = [_sharing(event, map(free_pool, pools)) for event in structure.events]
    return net.rebuilt(
        values, reactions=reactions, species=species, formulas=formulas, units=units, events=events
    )


def _chains_and_pools(
    structure: Structure, counts: Mapping[int, int]
) -> tuple[dict[int, list[str]], dict[str, dict[str, float]]]:
    """The stages of each step; and what each waiting species sums, with the molecules in each."""
    chains = {j: [stage(j, i + 1) for i in range(n)] for j, n in counts.items()}
    pools: dict[str, dict[str, float]] = {}
    for j, chain in chains.items():
        for name, count in structure.steps[j].reactants:
            pools.setdefault(name, {free_pool(name): 1.0}).update(dict.fromkeys(chain, count))
    return chains, pools


def origins_in_stages(stated: Structure, staged: Structure) -> np.ndarray:
    """What each `staged` reaction is a part of, among the stated reactions and then their steps."""
    delayed = (j for j, step in stated.steps.items() if is_gamma(step.after))
    chains, pools = _chains_and_pools(stated, dict(zip(delayed, stages_in(staged), strict=False)))
    forms = (_by_pools(r, pools, chains.get(j)) for j, r in enumerate(stated.reactions))
    lengths = [*(len(list(x)) for x in forms), *(len(chains.get(j, ())) for j in stated.steps)]
    return np.repeat(np.arange(len(lengths)), lengths)


def _sharing(event: Event, pools: Iterable[str]) -> Event:
    """A division must share the free molecules too, though they may be in no reaction."""
    if not isinstance(event, Division):
        return event
    assignments = dict(event.stated) | {name: call("binomial", name, 0.5) for name in pools}
    if event.after is None:
        return Division(when=event.condition, assignments=assignments)
    return Division(after=event.after, assignments=assignments)


def _waits(step: DelayedStep, pools: Mapping[str, object]) -> bool:
    return any(name in pools for name, _ in step.reactants)


def checked_shape(net: Network, duration: Expr, count: int) -> Any:
    """The `count` of a gamma's stages, or NaN if its CV asks for another."""
    assert isinstance(duration, Call)
    if not names_in(duration.args[1]):
        if count != (own := count_stages(net, duration)):
            raise ModelError(f"{format_expression(duration)} has {own} stages, not {count}")
        return float(count)
    cv = net.scope().value(duration.args[1])
    matches = jnp.abs(count * cv**2 - 1) <= 2 * _WHOLE
    return jnp.where(matches, count, jnp.nan) * (1 + no_derivative_by(cv))


def _made(terms: Terms, pools: Mapping[str, object]) -> Terms:
    return [(free_pool(name) if name in pools else name, count) for name, count in terms]


def _through(
    chain: list[str], step: DelayedStep, shape: str, size: Expr, pools: Mapping[str, object]
) -> Iterator[Reaction]:
    """The steps along a chain. Mass action reads values, which `size` turns into levels."""
    assert isinstance(step.after, Call)
    rate = call("/", call("*", shape, size), step.after.args[0])
    last = _made(terms_of(step.products, step.bursts), pools)
    for here, following in zip(chain, [*([name] for name in chain[1:]), last], strict=True):
        yield Reaction([here], following, rate)


def _by_pools(
    reaction: Reaction, pools: Mapping[str, Mapping[str, float]], chain: list[str] | None
) -> Iterator[Reaction]:
    """The reaction, once for each choice of the pools that its reactants come from."""
    if chain is None and pools.keys().isdisjoint(reaction.species):
        yield reaction
        return
    products, then = _products(reaction, pools, chain), None
    if chain is None and (step := reaction.then):
        made = _made(terms_of(step.products, step.bursts), pools)
        then = DelayedStep(step.reactants, made, after=step.after)
    others = [(name, count) for name, count in reaction.reactants if name not in pools]
    # Of the molecules that meet, the first are used up and the others come out as they were.
    slots = [
        (name, i < -reaction.change.get(name, 0.0))
        for name, count in reaction.reactants
        if name in pools
        for i in range(math.ceil(count))
    ]
    if not reaction.mass_action:
        slots = [(name, used) for name, used in slots if used]
        if len({name for name, _ in slots}) < len(slots) or (slots and callable(reaction.rate)):
            raise ModelError(
                f"{reaction.label} removes molecules that wait in a gamma delay: write it with "
                "mass action, or as an expression that removes one at a time"
            )
    for chosen in itertools.product(*(pools[name] for name, _ in slots)):
        pairs = list(zip(chosen, slots, strict=True))
        kept = [(pool, 1.0) for pool, (_, used) in pairs if not used]
        sides = [*others, *((pool, 1.0) for pool in chosen)], [*products, *kept]
        if reaction.mass_action:
            ways = math.prod(pools[name][pool] for pool, (name, _) in pairs)
            rate = reaction.rate if ways == 1 else call("*", ways, reaction.rate)  # pyright: ignore[reportArgumentType]
            yield Reaction(*sides, rate, name=reaction.name, then=then)
        else:
            shares = [call("/", pool, call("max", name, _NONE)) for pool, (name, _) in pairs]
            law = call("*", reaction.rate, *shares) if shares else reaction.rate  # pyright: ignore[reportArgumentType]
            yield Reaction(
                *sides, law=law, name=reaction.name, net_rate=reaction.net_rate, then=then
            )


def _products(reaction: Reaction, pools: Mapping[str, object], chain: list[str] | None) -> Terms:
    """What a firing adds: to the first stage of its own step, or else to the free pools."""
    gained = {name: count for name, count in reaction.change.items() if count > 0}
    fixed = [(name, count) for name, count in reaction.products if name not in pools]
    fixed += [(name, count) for name, count in gained.items() if name in pools]
    if chain is None or reaction.then is None:
        return _made(terms_of(tuple(fixed), reaction.bursts), pools)
    waiting, (started, _) = dict(reaction.then.reactants), reaction.steps_started
    fixed = [(name, count) for name, count in fixed if name not in waiting]
    fixed += [(chain[0], started)] if started else []
    bursts = tuple((chain[0] if name in waiting else name, size) for name, size in reaction.bursts)
    return _made(terms_of(tuple(fixed), bursts), pools)
