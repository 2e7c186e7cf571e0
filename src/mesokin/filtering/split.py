"""Which coordinates a particle must sample so that the model is linear in the others.

Two names are coupled if a rate, event or observable has a mixed second derivative in them, as read
from its expression. The sampled species are a smallest set that touches every coupled pair.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.draws import by_means
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.functions import Function
from mesokin.network.network import Network
from mesokin.network.text.syntax import is_name
from mesokin.observation.observables import Observation
from mesokin.process.stages import shown
from mesokin.process.state_space import StateSpace

# One name that is coupled with itself, or two different ones.
Pair = frozenset[str]

# A search tries up to 2 to this power sets of species, which takes a fraction of a second.
_MOST_FOR_SEARCH = 14


class Split(NamedTuple):
    """The roles of the states and of the estimated parameters.

    Attributes:
        sampled: Those that each particle holds one value of.
        linear: Those that it holds a Gaussian of.
        linear_readings: Whether the data are Gaussian about a linear function of the state.
        separable: Whether no coefficient of a linear coordinate depends on a sampled one.
        linear_events: Whether all that events assign is linear in the state.
    """

    sampled: tuple[str, ...]
    linear: tuple[str, ...]
    linear_readings: bool = False
    separable: bool = False
    linear_events: bool = False


class _Terms(NamedTuple):
    reads: frozenset[str] = frozenset()
    pairs: frozenset[Pair] = frozenset()

    def curved(self) -> "_Terms":
        return _Terms(self.reads, self.pairs | {frozenset([name]) for name in self.reads})


def _sum(parts: Iterable[_Terms]) -> _Terms:
    return _Terms(*(frozenset().union(*sets) for sets in zip(_Terms(), *parts, strict=True)))


def _product(parts: list[_Terms]) -> _Terms:
    factors = itertools.combinations((part.reads for part in parts), 2)
    pairs = frozenset(frozenset([a, b]) for left, right in factors for a in left for b in right)
    return _sum([*parts, _Terms(pairs=pairs)])


def _terms(expr: Expr | Function, known: Mapping[str, _Terms]) -> _Terms:
    """The variables that `expr` reads, and the pairs of them that it couples."""
    if isinstance(expr, Function):
        return _sum(_terms(name, known) for name in expr.reads).curved()
    if not isinstance(expr, Call):
        return known.get(expr, _Terms()) if isinstance(expr, str) else _Terms()
    parts = [_terms(arg, known) for arg in expr.args]
    if expr.op in ("+", "-", "neg") or (expr.op == "^" and expr.args[1] == 1.0):
        return _sum(parts)
    if expr.op == "*":
        return _product(parts)
    if expr.op == "/":
        return _product([parts[0], parts[1].curved()])
    if expr.op == "piecewise":
        return _product([_sum(parts[::2]), _sum(parts[1::2]).curved()])
    return _sum(parts).curved()


def _dynamics(model: Network | StateSpace, known: dict[str, _Terms]) -> _Terms:
    """The terms of the rates. Formulas and derived parameters join `known`."""
    if isinstance(model, StateSpace):
        return _sum(known[k] for k in known if k in (*model.states, *model.parameters)).curved()
    structure, at_start = model.structure, []
    constant = {name: terms for name, terms in known.items() if name not in structure.index}
    for name in structure.evaluation_order:
        expr = structure.formulas[name] if name in structure.formulas else structure.derived[name]
        if name in constant and name in known and name not in structure.formulas:
            continue
        constant[name] = _terms(expr, constant)
        if name in structure.index or name == "volume":
            at_start.append(constant[name].curved())
        else:
            known[name] = _terms(expr, known) if name in structure.running else constant[name]
    rates = []
    for reaction, rate in zip(structure.reactions, structure.rates, strict=True):
        reactants = reaction.reactants if reaction.mass_action else ()
        factors = [_terms(call("^", name, count), known) for name, count in reactants]
        rates.append(firing := _product([_terms(rate, known), *factors]))
        rates += [_product([firing, _terms(by_means(size), known)]) for _, size in reaction.bursts]
    return _sum([*rates, *at_start])


def _assigned_values(model: Network | StateSpace) -> list[Expr]:
    events = model.structure.events if isinstance(model, Network) else ()
    return [by_means(value) for event in events for _, value in event.assignments]


def _cover(pairs: set[Pair], order: tuple[str, ...]) -> set[str]:
    """A vertex cover: the smallest if a search is cheap, else a greedy one."""
    cover = {name for pair in pairs if len(pair) == 1 for name in pair}
    while pairs := {pair for pair in pairs if not pair & cover}:
        degrees = collections.Counter(name for pair in pairs for name in pair)
        names = [name for name in order if name in degrees]
        if len(names) > _MOST_FOR_SEARCH:
            cover.add(max(names, key=degrees.__getitem__))
            continue
        subsets = (itertools.combinations(names, size) for size in range(1, len(names) + 1))
        candidates = map(set, itertools.chain.from_iterable(subsets))
        cover |= next(c for c in candidates if all(pair & c for pair in pairs))
    return cover


def find_split(
    model: Network | StateSpace,
    observation: Observation,
    estimated: tuple[str, ...] = (),
    sampled: Iterable[str] | None = None,
    bounded: Collection[str] = (),
) -> Split:
    """The split with these `sampled` names or, by default, with as few as possible.

    A `bounded` parameter is never linear, since a Gaussian would leave its bounds.
    """
    states = model.species if isinstance(model, Network) else model.states
    known = {name: _Terms(frozenset([name])) for name in (*states, *estimated)}
    everything, dynamics = _sum(known.values()).curved(), _dynamics(model, known)
    readings, counted = [], set()
    for channel in observation.channels:
        signal = everything if callable(channel.signal) else _terms(channel.signal, known)
        readings += [signal if channel.noise == "normal" else signal.curved()]
        readings += [_terms(channel.spread, known).curved()]
        counted |= signal.reads.intersection(states) if channel.counts else set()
    seen = _sum(readings).pairs
    assigned = _sum(_terms(value, known) for value in _assigned_values(model)).pairs
    pairs = dynamics.pairs | assigned | seen

    if sampled is None:
        chosen = _cover({pair for pair in pairs if pair.issubset(states)}, states)
    else:
        chosen = set(sampled)
        for name in chosen - {*states, *estimated}:
            raise unknown_name(
                name, filter(is_name, map(shown, (*states, *estimated))), "name in sampled=,"
            )
        if missing := sorted(counted - chosen):
            names = listing(filter(is_name, map(shown, missing))) or "a species that waits"
            raise ModelError(f"{names} is measured as counts, so it must be sampled")
    linear = [name for name in states if name not in chosen]
    for name in (name for name in estimated if name not in bounded):
        if name not in chosen and not any(frozenset([name, k]) in pairs for k in (*linear, name)):
            linear.append(name)
    uncertain = {*states, *linear}
    return Split(
        sampled=tuple(name for name in (*states, *estimated) if name not in linear),
        linear=tuple(linear),
        linear_readings=not any(pair <= uncertain for pair in seen)
        and all(channel.noise == "normal" for channel in observation.channels),
        separable=not any(pair.intersection(linear) for pair in pairs),
        linear_events=not assigned,
    )


def drives_mean(model: Network | StateSpace, observation: Observation, name: str) -> bool:
    """Whether a parameter can move the state or a signal, and is not only part of some noise."""
    signals = [channel.signal for channel in observation.channels]
    if any(callable(signal) or name in names_in(signal) for signal in signals):
        return True
    if isinstance(model, StateSpace):
        return name in model.parameters
    structure = model.structure
    definitions = (*structure.derived.values(), *structure.formulas.values())
    return name in structure.reads(
        [*structure.rates, *structure.sizes, *definitions, *_assigned_values(model)]
    )
