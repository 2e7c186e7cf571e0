"""A reaction with a fixed delay as two: one that leaves its step waiting, one that completes it."""

import functools
from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.draws import is_draw
from mesokin.network.expression import Expr, call
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.sides import terms_of
from mesokin.network.structure import Structure

REMEDY = "draw its delay from a gamma, or use simulate"


class Variant(NamedTuple):
    """The place of a reaction without a delay, and of the one with a step that it stands for."""

    reaction: int
    original: int
    completes: bool


def without_delays(net: Network) -> tuple[Network, tuple[Variant, ...]]:
    """Each waiting form keeps the place of its reaction, and the completing ones come last."""
    structure, reactions, variants = net.structure, list(net.reactions), []
    for j, step in structure.steps.items():
        if structure.division:
            raise ModelError(
                f"the master equation cannot share the steps `{step}` between daughters, since "
                f"their delay is fixed: {REMEDY}"
            )
        reaction = reactions[j]
        reactions[j] = _like(reaction, terms_of(reaction.products, reaction.bursts))
        completing = _completing(reaction, step, _survival(structure, step))
        variants.append(Variant(j, j, False))
        variants += [Variant(len(reactions) + i, j, True) for i in range(len(completing))]
        reactions += completing
    if not variants:
        return net, ()
    return net.rebuilt(net.declared_values(), reactions=reactions), tuple(variants)


@functools.lru_cache(maxsize=128)
def decays(structure: Structure) -> tuple[int, ...]:
    """The reactions that do nothing but remove a waiting molecule, at a constant rate."""
    return tuple(
        j
        for j, r in enumerate(structure.reactions)
        if r.mass_action
        and len(r.species) == 1
        and r.reactants in [((name, 1.0),) for name in structure.waiting]
        and j not in structure.varying
        and not (callable(r.rate) or r.then)
    )


def _survival(structure: Structure, step: DelayedStep) -> Expr | None:
    """The chance that what waits is not removed first, if anything can remove it."""
    rates = []
    for j, reaction in enumerate(structure.reactions):
        for name in (name for name, _ in step.reactants if reaction.change.get(name, 0) < 0):
            if j not in decays(structure):
                raise ModelError(
                    f"{reaction.label} removes molecules that wait in `{step}`, and with a fixed "
                    f"delay the master equation takes only their decay at a constant rate: {REMEDY}"
                )
            rates.append(call("/", reaction.rate, structure.unit_of(name).relative_volume))  # pyright: ignore[reportArgumentType]
    return call("exp", call("neg", call("*", call("+", *rates), step.after))) if rates else None


def _completing(reaction: Reaction, step: DelayedStep, survival: Expr | None) -> list[Reaction]:
    waiting, (started, bursts) = dict(step.reactants), reaction.steps_started
    kept = [
        (k, n - reaction.change[k] * (k in waiting)) if k in reaction.change else (k, n)
        for k, n in reaction.products
    ]
    others = tuple(burst for burst in reaction.bursts if burst[0] not in waiting)
    at_once = terms_of(tuple(term for term in kept if term[1]), others)
    made = terms_of(step.products, step.bursts)
    if not made or (survival is None and not bursts):
        return [_like(reaction, at_once + made * int(started))]
    if survival is not None and started == 1 and not bursts:
        lost = call("-", 1.0, survival)
        return [_like(reaction, at_once + made, survival), _like(reaction, at_once, lost)]
    if step.bursts or [count for _, count in step.products] != [1]:
        raise ModelError(
            f"{reaction.label} starts a random number of the steps `{step}`, and with a fixed "
            f"delay the master equation needs each to make one molecule at most: {REMEDY}"
        )
    sizes = [reaction.bursts[i][1] for i in bursts] + ([started] if started else [])
    sizes = sizes if survival is None else [_thinned(size, survival) for size in sizes]
    return [_like(reaction, at_once + terms_of((), tuple((made[0][0], x) for x in sizes)))]


def _thinned(size: Expr, survival: Expr) -> Expr:
    """Each kind of draw stays of its kind, with its last argument scaled."""
    if not is_draw(size):
        return call("binomial", size, survival)
    return call(size.op, *size.args[:-1], call("*", size.args[-1], survival))


def _like(reaction: Reaction, products: list, share: Expr | None = None) -> Reaction:
    """With other products and no step, for a `share` of its firings."""
    rate = reaction.rate
    if share is not None:
        if callable(rate):
            raise ModelError(f"{reaction.label} needs an expression for its rate here: {REMEDY}")
        rate = call("*", rate, share)
    constant, law = (rate, None) if reaction.mass_action else (None, rate)
    return Reaction(reaction.reactants, products, constant, law=law)
