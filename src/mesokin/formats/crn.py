"""A network as the text that `Network.parse` reads back."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from mesokin.errors import ModelError, listing
from mesokin.network.division import Division
from mesokin.network.draws import is_draw
from mesokin.network.event import OPTIONS, Event
from mesokin.network.expression import Call, Expr
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction, reversible_pairs
from mesokin.network.sides import format_side
from mesokin.network.structure import Unit
from mesokin.network.text.syntax import format_expression, format_number, is_name
from mesokin.numerics.tracing import is_traced
from mesokin.process.arguments import require_network

_NAMES_PER_LINE = 10


def write_text(net: Network) -> str:
    """The whole network in the text form, with every digit of its values."""
    structure, values = net.structure, written_values(net)
    rows = range(0, len(net.species), _NAMES_PER_LINE)
    sections = (
        (f"species {' '.join(net.species[i : i + _NAMES_PER_LINE])}" for i in rows),
        itertools.starmap(_reaction, reversible_pairs(structure.reactions)),
        (f"{k} := {format_expression(v)}" for k, v in structure.stated_formulas.items()),
        (f"readout {k} := {format_expression(v)}" for k, v in structure.readouts.items()),
        (_event(event) for event in structure.events if event.assignments),
        _values(net, values),
        _units(structure.units),
    )
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def written_values(net: Network) -> dict[str, Expr | Input]:
    """The declared values, parameters first, of a network that a file can hold."""
    require_network(net)
    if functions := [r.label for r in net.structure.reactions if callable(r.rate)]:
        raise ModelError(
            f"the rate of {listing(functions, 3)} is a Python function, which a file cannot "
            "hold: give it as an expression"
        )
    if is_traced(net):
        raise ModelError("writing a network needs concrete values: do it outside jit, vmap or grad")
    values, last = net.declared_values(), dict.fromkeys((*net.species, "volume"))
    ordered = ((k, values[k]) for k in (*(k for k in values if k not in last), *last))
    return {k: v if isinstance(v, str | Call | Input) else float(v) for k, v in ordered}  # pyright: ignore[reportArgumentType]


def as_name(label: str) -> str:
    """A name for a reaction or an event, whose label can be any text."""
    name = "".join(c if is_name(f"_{c}") else "_" for c in re.sub(r"\W+", "_", label))
    return name if is_name(name) else f"_{name}"


def _reaction(reaction: Reaction, back: Reaction | None) -> str:
    prefix = f"{as_name(reaction.name)}: " if reaction.name else ""
    if back is None:
        # Without the mark, a computed stoichiometry that is constant would come back as a burst.
        return f"{prefix}{reaction!r}" + (", net" if reaction.role == "stoichiometry" else "")
    parts = [f"{format_side(reaction.reactants)} <-> {format_side(reaction.products)}"]
    parts += [format_expression(r.rate) for r in (reaction, back) if not callable(r.rate)]
    return prefix + ", ".join(parts) + (", net" if reaction.net_rate else "")


def _event(event: Event) -> str:
    if isinstance(event, Division):
        return repr(event)
    options = {option: getattr(event, option) for option in OPTIONS}
    options["name"] = as_name(event.name) if event.name else None
    return repr(Event(event.condition, dict(event.assignments), **options))


def _values(net: Network, values: Mapping[str, Expr | Input]) -> Iterator[str]:
    structure = net.structure
    for name, value in values.items():
        if isinstance(value, Input):
            times, levels = (map(format_number, x.tolist()) for x in (value.ts, value.values))
            points = ", ".join(f"{t}: {level}" for t, level in zip(times, levels, strict=True))
            yield f"{name} = {value.kind}({points})"
        elif name == "volume" and structure.uncounted:
            yield "volume = ?"
        elif name not in structure.index or value != 0:
            yield f"{name} {'~' if is_draw(value) else '='} {format_expression(value)}"


def _units(units: Mapping[str, Unit]) -> Iterable[str]:
    for unit, names in itertools.groupby(units, units.__getitem__):
        parts = (f"{k} = {format_expression(v)}" for k, v in unit._asdict().items())
        yield f"unit {' '.join(names)}: {', '.join(parts)}"
