"""The discontinuities in a network's rates and conditions, pulled out as named switches."""

import dataclasses
import functools
from typing import NamedTuple

from mesokin.deterministic.bursts import changing_laws, with_bursts
from mesokin.network.expression import COMPARISONS, Call, Expr, call, names_in
from mesokin.network.structure import Structure, undiluted


class Switch(NamedTuple):
    """A comparison or rounding whose outcome can change along a run.

    Attributes:
        name: What stands for it in the smooth structure. No user can write such a name.
        expr: The comparison or rounding, with any switches inside it replaced by their names.
        reads_species: Whether the state, and not only the clock, can flip it.
    """

    name: str
    expr: Call
    reads_species: bool


@functools.lru_cache(maxsize=128)
def pull_switches(structure: Structure) -> tuple[Structure, tuple[Switch, ...]]:
    """The structure with rates that are smooth while the switches stand still, and the switches.

    To the smooth structure the switches are inputs. Each comes after those that it reads.
    """
    switches: dict[Call, Switch] = {}
    on_species, on_clock = set(structure.species), {"t", *structure.inputs}
    on_species.update(map(undiluted, structure.dilution))

    def pull(expr: Expr) -> Expr:
        if not isinstance(expr, Call):
            return expr
        if expr.op == "mod":
            value, period = expr.args
            return pull(
                call("-", value, call("*", period, call("floor", call("/", value, period))))
            )
        expr = Call(expr.op, tuple(map(pull, expr.args)))
        if expr.op not in (*COMPARISONS, "floor", "ceil") or not note(f"#{len(switches)}", expr):
            return expr
        name = f"#{len(switches)}"
        return switches.setdefault(expr, Switch(name, expr, name in on_species)).name

    def note(name: str, expr: Expr) -> bool:
        for group in (on_species, on_clock):
            (group.discard if group.isdisjoint(names_in(expr)) else group.add)(name)
        return name in on_species or name in on_clock

    conditions = [event.condition for event in structure.events]
    used = structure.reads([*changing_laws(structure), *conditions])
    formulas = dict(structure.formulas)
    for name, expr in structure.running.items():
        if name in used:
            formulas |= {} if name in structure.dilution else {name: pull(expr)}
            note(name, expr)
    reactions = list(structure.reactions)
    for j in structure.varying:
        if not callable(rate := reactions[j].rate):
            reactions[j] = reactions[j].with_rate(call("*", pull(rate)))
    for j, reaction in enumerate(reactions):
        if reaction.bursts:
            reactions[j] = with_bursts(reaction, tuple((k, pull(n)) for k, n in reaction.bursts))
    for condition in conditions:
        pull(condition)
    if not switches:
        return structure, ()
    smooth = dataclasses.replace(
        structure,
        reactions=tuple(reactions),
        formulas=formulas,
        inputs=(*structure.inputs, *(switch.name for switch in switches.values())),
        derived={k: v for k, v in structure.derived.items() if k not in formulas},
    )
    return smooth, tuple(switches.values())
