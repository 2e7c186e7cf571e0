"""The text form of a network, which `.crn` files hold."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from mesokin.errors import ModelError
from mesokin.network.declare import as_value
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.division import Division
from mesokin.network.draws import is_draw
from mesokin.network.event import OPTIONS, Event
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.input import Input
from mesokin.network.limits import check_length
from mesokin.network.reaction import Reaction
from mesokin.network.sides import as_side, terms_of
from mesokin.network.structure import Unit
from mesokin.network.text.syntax import (
    NAME,
    NUMBER,
    TYPOGRAPHY,
    check_name,
    parse_expression,
    split_outside_brackets,
)

_ARROW = re.compile(r"(<=>|<->|->|=>)")
_ASSIGNMENT = re.compile(r"([^=:<>!]*)(:?=)(?!=)(.*)")
# Whole numbers on both sides, so neither `0.1,0.2` nor `k1,2`.
_DECIMAL_COMMA = re.compile(r"(?<![\w.])(?<![\d.][eE][+-])[0-9]+,[0-9]+(?![\d.])")
_THEN = re.compile(r"(.*?[-=]>.*?\S)(?:\s*,\s*|\s+)then\s(.*[-=]>.*)")
# What other tools and papers write for an empty side. The second kind can also name a state.
_NOTHING = ("null", "nil", "none", "nothing", "emptyset", "φ")
_MAYBE_NOTHING = ("o", "empty", "source", "phi")


@dataclasses.dataclass
class Declarations:
    """What a text declares. `values` holds parameters, initial values and the volume alike."""

    species: dict[str, None] = dataclasses.field(default_factory=dict)
    reactions: list[Reaction] = dataclasses.field(default_factory=list)
    values: dict[str, Expr | Input] = dataclasses.field(default_factory=dict)
    formulas: dict[str, Expr] = dataclasses.field(default_factory=dict)
    events: list[Event] = dataclasses.field(default_factory=list)
    units: dict[str, Unit] = dataclasses.field(default_factory=dict)
    readouts: dict[str, Expr] = dataclasses.field(default_factory=dict)
    uncounted: str | None = None
    listed: set[str] = dataclasses.field(default_factory=set)
    """The species that a `species` line names."""
    read: set[str] = dataclasses.field(default_factory=set)
    lines: dict[str, int] = dataclasses.field(default_factory=dict)
    """The line that defines each name or, failing that, first uses it."""


def read_text(text: str) -> Declarations:
    """Read the text form. An error gives the line and the cause."""
    check_length(text)
    found = Declarations()
    for number, statement in _statements(text):
        try:
            _read_statement(statement, number, found)
        except ModelError as error:
            raise ModelError(f"line {number}: {error}") from None
    for name in found.units.keys() - found.species.keys() - found.formulas.keys():
        raise ModelError(f"{name} has a unit, but is neither a species nor a formula")
    return found


def refuse_misspelt_volume(found: Declarations) -> None:
    """`Volume = 100` would leave the volume at 1."""
    for name in found.values.keys() - found.species.keys() - found.read:
        if name.lower() == "volume" and "volume" not in found.values:
            raise ModelError(f"line {found.lines[name]}: nothing uses {name}: did you mean volume?")


def refuse_words_for_nothing(found: Declarations, initial: Collection[str]) -> None:
    """`null -> P, k` would be a reaction that never fires, for want of the species `null`."""
    meant = {*found.values, *found.listed, *found.read, *initial}
    meant |= {name for event in found.events for name, _ in event.assignments}
    halves = [half for reaction in found.reactions for half in reaction.halves]
    made = {name for half in halves for name, _ in (*half.products, *half.bursts)}
    for reaction in (r for r in found.reactions if len(r.reactants) == 1 and r.species[1:]):
        name = reaction.reactants[0][0]
        words = _NOTHING if name in made else _NOTHING + _MAYBE_NOTHING
        if name.casefold() in words and name not in meant:
            raise ModelError(
                f"{name} in `{reaction.equation}` is a species, and starts at 0: write 0 for "
                f"nothing, or give it a value, as in {name} = 0"
            )


def _statements(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.translate(TYPOGRAPHY).splitlines(), start=1):
        for statement in line.partition("#")[0].split(";"):
            if statement.strip():
                yield number, statement.strip()


def _read_statement(statement: str, line: int, found: Declarations) -> None:
    _refuse_decimal_comma(statement)
    used: list[Expr] = []
    if match := re.fullmatch(r"when\b(.*)", statement):
        found.events.append(event := _event(match[1]))
        used = list(event.expressions)
    elif match := re.fullmatch(r"divide\s+(after|when)\b(.*)", statement):
        found.events.append(division := _division(match[1], match[2]))
        used = [*division.expressions, *division.clock.values()]
    elif _ARROW.search(statement) or re.match(rf"{NAME}\s*'", statement):
        for reaction in _reactions(statement, found.reactions[-1] if found.reactions else None):
            found.reactions.append(reaction)
            found.species |= dict.fromkeys(reaction.species)
            used += [] if callable(reaction.rate) else [reaction.rate, *reaction.sizes]
    elif match := re.fullmatch(r"species\s+([^=]*)", statement):
        for name in match[1].replace(",", " ").split():
            check_name(name)
            found.species[name] = None
            found.listed.add(name)
    elif match := re.fullmatch(r"unit\s+([^\s=:][^=:]*):(?!=)(.*)", statement):
        options = _options(split_outside_brackets(match[2], ","), Unit._fields)
        unit = Unit(**{key: parse_expression(text) for key, text in options.items()})
        found.units |= dict.fromkeys(match[1].replace(",", " ").split(), unit)
        used = list(unit)
    elif match := re.fullmatch(rf"readout\s+({NAME})\s*:=(.*)", statement):
        used = [parse_expression(match[2])]
        _define(match[1], used[0], found.readouts, line, found)
    elif re.fullmatch(r"volume\s*=\s*\?", statement):
        _define("volume", 1.0, found.values, line, found)
        found.uncounted = "the volume is not known"
    elif match := re.fullmatch(rf"({NAME})\s*=\s*(step|linear)\s*\((.*)\)", statement):
        _define(match[1], _input(match[2], match[3]), found.values, line, found)
    elif match := re.fullmatch(rf"({NAME})\s*~(?!=)(.*)", statement):
        used = [parse_expression(match[2], draws=True)]
        if not isinstance(value := as_value(match[1], used[0]), Call) or not is_draw(value):
            raise ModelError(f"~ takes a draw, as in {match[1]} ~ lognormal(mean, cv)")
        _define(match[1], value, found.values, line, found)
    elif match := _ASSIGNMENT.fullmatch(statement):
        kind = found.formulas if match[2] == ":=" else found.values
        used = [parse_expression(match[3])]
        _define(match[1].strip(), used[0], kind, line, found)
    else:
        raise ModelError(
            f"cannot read {statement[:60]!r}: expected a reaction (A -> B, k), a value (k = 1), "
            "a formula (total := A + B), `species`, `when`, `divide after` or `divide when`"
        )
    for expr in used:
        for name in names_in(expr):
            found.lines.setdefault(name, line)
            found.read.add(name)


def _refuse_decimal_comma(statement: str) -> None:
    """In `A <-> B, 0,5` and `min(X, 0,5)` the spacing says that a comma is a decimal mark."""
    for number in _DECIMAL_COMMA.finditer(statement):
        before = _own_list(statement[: number.start()][::-1], ")", "(")[::-1]
        after = _own_list(statement[number.end() :], "(", ")")
        spaced = ", " in before or ", " in after
        no_forward_rate = number[0].startswith("0,") and "<->" in before and not after
        if (spaced or no_forward_rate) and not after.lstrip().startswith(":"):
            raise ModelError(
                f"{number[0]} could be one number or two: write decimals with a point, or put a "
                "space after the comma"
            )


def _own_list(text: str, opening: str, closing: str) -> str:
    """`text` up to the bracket that closes the list it is in, without what is nested in it."""
    kept, depth = [], 0
    for character in text:
        depth += (character == opening) - (character == closing)
        if depth < 0:
            break
        if depth == 0:
            kept.append(character)
    return "".join(kept)


def _define(name: str, value: Expr | Input, kind: dict, line: int, found: Declarations) -> None:
    if name != "volume" or kind is not found.values:
        check_name(name)
    if name in found.values or name in found.formulas or name in found.readouts:
        raise ModelError(f"{name} was already defined on line {found.lines[name]}")
    kind[name], found.lines[name] = value, line


def _input(kind: Any, text: str) -> Input:
    point = rf"\s*([-+]?{NUMBER})\s*:\s*([-+]?{NUMBER})\s*"
    matches = [re.fullmatch(point, part) for part in text.split(",")]
    if not all(matches):
        raise ModelError(f"write an input as times and values, as in {kind}(0: 1, 10: 2.5)")
    ts, values = np.array([match.groups() for match in matches if match], float).T
    return Input(ts, values, kind)


def _reactions(statement: str, previous: Reaction | None) -> list[Reaction]:
    if match := re.fullmatch(rf"({NAME})\s*'\s*=(?!>)(.*)", statement):
        return [Reaction.rate_rule(match[1], parse_expression(match[2]))]
    if not _ARROW.search(statement):
        raise ModelError("write a rate rule as `V' = g * V`")
    name = step = None
    if match := re.fullmatch(rf"({NAME})\s*:(?!=)(.*)", statement):
        name, statement = match.groups()
    if match := _THEN.fullmatch(statement):
        statement, step = match[1], DelayedStep.parse(match[2])
    left, arrow, rest, *more = _ARROW.split(statement)
    if more:
        raise ModelError("a line holds one arrow: write each step of a chain on its own line")
    if arrow == "<=>":
        raise ModelError("write <-> for mass action both ways, or two => lines for whole laws")
    right, *rates = split_outside_brackets(rest, ",")
    if net := (arrow == "=>" and len(rates) == 2 and rates[1].strip() == "net"):
        rates.pop()
    # The sides come first, so that `A B -> C` is told about its sides whatever its rates are.
    (reactants, used), (products, made) = as_side(left), as_side(right)
    if not (left.strip() and right.strip()):
        raise ModelError("a side of the reaction is blank: write 0 for nothing")
    _check_rates(arrow, rates, rest)
    if arrow == "<->" and (used or made or step):
        raise ModelError("<-> takes no burst, brackets or delay: write each direction on its own")
    if arrow != "=>":
        if used:
            raise ModelError("a reactant's number in brackets needs the whole rate law, after =>")
        forward, *backward = map(_rate, rates)
        back = name and f"{name}_backward"
        reverse = [Reaction(products, reactants, rate, name=back) for rate in backward]
        return [
            Reaction(reactants, terms_of(products, made), forward, name=name, then=step),
            *reverse,
        ]
    law = parse_expression(rates[0]) if net or used or made else _rate(rates[0])
    alone = not (reactants or products or step or any(is_draw(size) for _, size in made))
    # Two lines with one name and one law may be the parts of one firing.
    continues = alone and previous is not None and _law_of(previous) == (name, law)
    if not (used or (made and (net or continues or any(_is_negated(n) for _, n in made)))):
        sides = reactants, terms_of(products, made)
        return [Reaction(*sides, law=law, name=name, net_rate=net, then=step)]
    if step or any(is_draw(size) for _, size in (*used, *made)):
        raise ModelError("a burst or a delay cannot go with a net rate or a computed reactant")
    counts = [*((species, call("neg", count)) for species, count in used), *made]
    parts = [Reaction.computed_stoichiometry(k, n, law, name=name) for k, n in counts]
    fixed = Reaction(reactants, products, law=law, name=name, net_rate=net)
    return [fixed, *parts] if reactants or products else parts


def _check_rates(arrow: str, rates: list[str], text: str) -> None:
    expected = 2 if arrow == "<->" else 1
    if len(rates) != expected:
        hint = " (write decimals with a point)" if re.search(r"\d,\d", text) else ""
        wanted = "a forward and a backward rate" if expected == 2 else "one rate"
        raise ModelError(f"{arrow} takes {wanted} after a comma, not {len(rates)}{hint}")


def _law_of(reaction: Reaction) -> tuple[str | None, object]:
    """Its name, and the whole law of the firing that it is part of."""
    match reaction.role, reaction.rate:
        case "stoichiometry", Call("*", (_, law)):
            return reaction.name, law
    return reaction.name, None if reaction.mass_action else reaction.rate


def _is_negated(size: Expr) -> bool:
    return size <= 0 if isinstance(size, float) else isinstance(size, Call) and size.op == "neg"


def _rate(text: str) -> Expr:
    rate = parse_expression(text)
    if not names_in(rate) and not 0 <= as_value("a rate", rate) < float("inf"):
        raise ModelError(f"the rate {text.strip()} is negative or not finite")
    return rate


def _assignments(text: str, example: str) -> dict[str, Expr]:
    matches = [_ASSIGNMENT.fullmatch(part.strip()) for part in split_outside_brackets(text, ",")]
    if not all(match and match[2] == "=" for match in matches):
        raise ModelError(f"write {example}")
    assignments = {m[1].strip(): parse_expression(m[3], draws=True) for m in matches if m}
    if len(assignments) < len(matches):
        raise ModelError("the event assigns the same name twice")
    return assignments


def _division(kind: str, text: str) -> Division:
    cause, colon, changes = text.partition(":")
    example = "a division as `divide after T: G = 1` or `divide when L >= 2`"
    if len(split_outside_brackets(cause, ",")) > 1:
        raise ModelError(f"write {example}")
    return Division(**{kind: cause}, assignments=_assignments(changes, example) if colon else {})


def _event(text: str) -> Event:
    head, _, changes = text.partition(":")
    condition, *options = split_outside_brackets(head, ",")
    assignments = _assignments(changes, "an event as `when t >= 5: A = 0, k = 2 * k`")
    given: dict[str, Any] = _options(options, OPTIONS)
    for flag in given.keys() - {"delay", "priority", "name"}:
        if given[flag] not in ("true", "false"):
            raise ModelError(f"{flag} is true or false, not {given[flag]!r}")
        given[flag] = given[flag] == "true"
    return Event(parse_expression(condition), assignments, **given)


def _options(parts: list[str], known: Collection[str]) -> dict[str, str]:
    """The text after each `option =`."""
    options = {}
    for part in parts:
        key, equals, value = map(str.strip, part.partition("="))
        if not equals or key not in known or key in options:
            raise ModelError(
                f"cannot read {part.strip()!r}: expected `option = value`, once at most for "
                f"each of {', '.join(known)}"
            )
        options[key] = value
    return options
