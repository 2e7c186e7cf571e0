"""Networks with the same counts as the user's, on few states that lie in a narrow band."""

from collections.abc import Iterator

import numpy as np

from mesokin.network.expression import Call, Expr, call
from mesokin.network.influence import downstream, read_species
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.sides import terms_of
from mesokin.network.structure import Structure
from mesokin.network.subsystem import accumulating
from mesokin.process.cycles import follows_the_clock
from mesokin.process.findings import Feature, features_of

_CAPTURE = "#capture"
# A burst is over this quickly. An elimination without subtraction loses no digit by it.
_AT_ONCE = 1e20
# What may make the measured species: so many single molecules, and so many bursts.
_BIRTHS = ((1, 0), (0, 1))
_BANDED = {
    Feature.CHANGING_RATES,
    Feature.STATE_SWITCHES,
    Feature.TIMED_EVENTS,
    Feature.BURSTS,
    Feature.CHANGING_BURSTS,
}


def is_banded(structure: Structure, name: str, stationary: bool) -> bool:
    """Whether `name` is a species, and nothing moves the counts but firings and their bursts."""
    species = {*structure.species}
    assigned = {target for event in structure.events for target, _ in event.assignments}
    sizes = [burst.size for burst in structure.bursts]
    return (
        any(name in reaction.changed for reaction in structure.reactions)
        and all(found.feature in _BANDED for found in features_of(structure))
        and species.isdisjoint(assigned)
        and all(map(_is_geometric, sizes))
        and species.isdisjoint(structure.reads(sizes))
        and not (stationary and name in accumulating(structure))
    )


def _is_geometric(size: Expr) -> bool:
    return isinstance(size, Call) and size.op == "geometric"


def _mean(size: Expr) -> Expr:
    assert isinstance(size, Call)
    return size.args[0]


def as_captured(net: Network, name: str, capture: float, stationary: bool) -> Network | None:
    """A network that makes only the molecules that will be captured, if that is exact.

    It is if they neither act on what makes them nor meet each other, since each then lives a life
    of its own, and its capture may as well be decided at its birth.
    """
    structure = net.structure
    forgets_start = stationary and not follows_the_clock(structure)
    made_earlier = not forgets_start and (name in structure.derived or net[name] != 0)
    if made_earlier or not _are_independent(structure, name):
        return None
    reactions = [part for x in net.reactions for part in _by_capture(x, name)]
    return net.rebuilt({**net.declared_values(), _CAPTURE: capture}, reactions=reactions)


def _are_independent(structure: Structure, name: str) -> bool:
    upstream = set(np.compress(downstream(structure, (name,))[:, 0], structure.species))
    reading = read_species(structure)[:, structure.index[name]]
    for reaction, rate, reads in zip(structure.reactions, structure.rates, reading, strict=True):
        changed, change = upstream.intersection(reaction.changed), reaction.change.get(name, 0)
        bursts = [k for k, _ in reaction.bursts].count(name)
        if reads:
            single = reaction.mass_action and reaction.reactants == ((name, 1),)
            decays = single and changed == {name} and (change, bursts) == (-1, 0)
            if changed and not (decays and name not in structure.reads([rate])):
                return False
        elif name in changed and not ((change, bursts) in _BIRTHS and isinstance(rate, Expr)):
            return False
    return True


def _by_capture(reaction: Reaction, name: str) -> Iterator[Reaction]:
    """The firings whose molecule will be captured, and the others if they change anything."""
    products, bursts, rate = reaction.products, reaction.bursts, reaction.rate
    if name in dict(bursts):
        thinned = call("geometric", call("*", _CAPTURE, _mean(dict(bursts)[name])))
        others = [(k, size) for k, size in bursts if k != name]
        yield _like(reaction, terms_of(products, (*others, (name, thinned))), rate)
    elif reaction.change.get(name) == 1 and not callable(rate):
        yield reaction.with_rate(call("*", _CAPTURE, rate))
        others = tuple((k, count) for k, count in products if k != name)
        missed = call("*", call("-", 1.0, _CAPTURE), rate)
        if (unseen := _like(reaction, terms_of(others, bursts), missed)).changed:
            yield unseen
    else:
        yield reaction


def _like(reaction: Reaction, products: list, rate: object) -> Reaction:
    given: dict = {"rate" if reaction.mass_action else "law": rate}
    return Reaction(reaction.reactants, products, **given)


def with_stepwise_bursts(net: Network) -> tuple[Network, tuple[str, ...]]:
    """Each geometric burst as a hidden species, which makes one molecule at a time until it ends.

    The names of those species come second.
    """
    reactions, hidden = [], []
    for reaction in net.reactions:
        own = [f"#burst {len(hidden) + i}" for i in range(len(reaction.bursts))]
        products = [*reaction.products, *((k, 1.0) for k in own)]
        reactions.append(_like(reaction, products, reaction.rate) if own else reaction)
        for burst, (made, size) in zip(own, reaction.bursts, strict=True):
            reactions.append(Reaction([burst], [burst, made], call("*", _AT_ONCE, _mean(size))))
            reactions.append(Reaction([burst], [], _AT_ONCE))
        hidden += own
    if not hidden:
        return net, ()
    values = net.declared_values() | dict.fromkeys(hidden, 0.0)
    return net.rebuilt(values, reactions=reactions, species=[*net.species, *hidden]), tuple(hidden)
