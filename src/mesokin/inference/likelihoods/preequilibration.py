"""Inputs that the data hold, and the network that stands still until t = 0."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mesokin.errors import ModelError
from mesokin.network.expression import COMPARISONS, Call, Expr, call, evaluate, names_in, substitute
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.process.events import JUST_BEFORE


def as_at_start(net: Network, held: Collection[str]) -> Network:
    """The network with its inputs and its clock stopped just before t = 0, and with no events.

    A reaction that the `held` values switch off is left with no effect. What it alone would change
    is then conserved, where otherwise the steady state would be one of many, with no derivative.
    """
    structure = net.structure
    values: dict[str, Any] = net.declared_values()
    values |= {name: float(course(JUST_BEFORE)) for name, course in net.inputs.items()}
    formulas = {name: _stopped(expr) for name, expr in structure.formulas.items()}
    changed = {name for reaction in structure.reactions for name in reaction.change}
    fixed = {*held, *net.inputs} - changed
    known = {k: _stopped(v) for k, v in structure.derived.items() if k not in structure.index}
    known |= formulas | {
        name: value if isinstance(value, str | Call) else float(value)
        for name, value in values.items()
        if name in fixed
    }
    reactions = tuple(_at_rest(reaction, known) for reaction in net.reactions)
    if not (structure.clocks or structure.events or any(not r.change for r in reactions)):
        return net
    volume = values.pop("volume")
    return Network(
        reactions,
        {name: value for name, value in values.items() if name not in structure.index},
        {name: values[name] for name in structure.species},
        volume,
        species=structure.species,
        formulas=formulas,
        units=structure.units,
        uncounted=structure.uncounted,
    )


def _stopped(expr: Expr, t: float = 0.0) -> Expr:
    """At t = 0, but with the switches at that time still to come."""
    if not isinstance(expr, Call):
        return t if expr == "t" else expr
    t = JUST_BEFORE if expr.op in COMPARISONS else t
    return Call(expr.op, tuple(_stopped(arg, t) for arg in expr.args))


def _at_rest(reaction: Reaction, known: Mapping[str, Expr]) -> Reaction:
    if callable(reaction.rate):
        return reaction
    reaction = reaction.with_rate(rate := _stopped(reaction.rate))
    factors = (rate, *(name for name, _ in reaction.reactants if reaction.mass_action))
    if reaction.role or not any(_vanishes(x, known) for x in factors):
        return reaction
    # Its species stay reactants, or they would count as accumulating and be left out.
    species = [name for name, _ in (*reaction.reactants, *reaction.products)]
    return Reaction(species, species, law=0.0)


def _vanishes(expr: Expr, known: Mapping[str, Expr]) -> bool:
    """Whether it is zero whatever the values of the names that are not `known`."""
    if isinstance(expr, str):
        return expr in known and _vanishes(known[expr], known)
    if not isinstance(expr, Call):
        return expr == 0
    if not names_in(settled := substitute(expr, known)):
        return bool(evaluate(settled, {}, np) == 0)
    if expr.op == "piecewise":
        choices = zip(expr.args[::2], (*expr.args[1::2], 1.0), strict=True)
        return all(_vanishes(call("*", *choice), known) for choice in choices)
    zeros = [_vanishes(arg, known) for arg in expr.args]
    rules = {"*": any(zeros), "/": zeros[0], "^": zeros[0], "+": all(zeros), "-": all(zeros)}
    return rules.get(expr.op, False)


def switched_by_events(net: Network) -> tuple[str, ...]:
    """The parameters that are zero until an event sets them."""
    return tuple(name for name in net.structure.assigned if net[name] == 0)


def starting_inputs(
    data: Any, driven: Mapping[str, str], before: Mapping[str, Any]
) -> dict[str, float]:
    """The first value of each input column, unless `before` gives one."""
    values = {}
    for name in driven.keys() - before.keys():
        rows = np.atleast_2d(data[driven[name]])
        firsts = rows[np.arange(len(rows)), np.argmax(~np.isnan(rows), axis=1)]
        if np.ptp(firsts) > 0:
            raise ModelError(
                f"the input {name} starts at different values, so the individuals share no "
                f'stationary state: pass Experiment(data, before={{"{name}": value}})'
            )
        values[name] = float(firsts[0])
    return values


def common_inputs(
    net: Network, data: Any, driven: Mapping[str, str], *, strict: bool
) -> dict[str, Input]:
    """The input columns that have one value at each time. If `strict`, all must."""
    inputs = {}
    for name, column in driven.items():
        points = np.column_stack([np.ravel(data.ts), np.ravel(data[column])])
        ts, values = np.unique(points[~np.isnan(points).any(axis=1)], axis=0).T
        if np.all(np.diff(ts) > 0):
            kind: Any = net.inputs[name].kind if name in net.inputs else "linear"
            inputs[name] = Input(ts, values, kind)
        elif strict:
            raise ModelError(
                f"the input {name} differs between cells of one time: make an "
                f'Experiment(data, {{"{name}": value}}) of each condition, without that column'
            )
    return inputs
