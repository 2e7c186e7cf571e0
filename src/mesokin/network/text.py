"""The text form of a network, which `.crn` files hold."""

import dataclasses
import re
from collections.abc import Iterator

from mesokin.errors import ModelError
from mesokin.network.declare import as_value
from mesokin.network.event import Event
from mesokin.network.expression import Expr, names_in
from mesokin.network.reaction import Reaction, check_name
from mesokin.network.syntax import parse_expression

# What word processors and papers make of the plain characters.
_TYPOGRAPHY = str.maketrans(
    {"→": "->", "⟶": "->", "↔": "<->", "⇌": "<->", "⇄": "<->", "⇒": "=>", "≥": ">=", "≤": "<="}
    | {"−": "-", "–": "-", "×": "*", "·": "*", "\ufeff": " "}
)
_ARROW = re.compile(r"(<=>|<->|->|=>)")
_ASSIGNMENT = re.compile(r"([^=:<>!]*)(:?=)(?!=)(.*)")


@dataclasses.dataclass
class Declarations:
    """What a text declares. `values` holds parameters, initial values and the volume alike."""

    species: dict[str, None] = dataclasses.field(default_factory=dict)
    reactions: list[Reaction] = dataclasses.field(default_factory=list)
    values: dict[str, Expr] = dataclasses.field(default_factory=dict)
    formulas: dict[str, Expr] = dataclasses.field(default_factory=dict)
    events: list[Event] = dataclasses.field(default_factory=list)
    lines: dict[str, int] = dataclasses.field(default_factory=dict)
    """The line that defines each name or, failing that, first uses it."""


def read_text(text: str) -> Declarations:
    """Read the text form. An error gives the line and the cause."""
    found = Declarations()
    for number, statement in _statements(text):
        try:
            _read_statement(statement, number, found)
        except ModelError as error:
            raise ModelError(f"line {number}: {error}") from None
    return found


def _statements(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.translate(_TYPOGRAPHY).splitlines(), start=1):
        for statement in line.partition("#")[0].split(";"):
            if statement.strip():
                yield number, statement.strip()


def _read_statement(statement: str, line: int, found: Declarations) -> None:
    used: list[Expr] = []
    if match := re.fullmatch(r"when\b(.*)", statement):
        found.events.append(event := _event(match[1]))
        used = [event.condition, *(part for pair in event.assignments for part in pair)]
    elif _ARROW.search(statement):
        for reaction in _reactions(statement):
            found.reactions.append(reaction)
            found.species |= {name: None for name, _ in (*reaction.reactants, *reaction.products)}
            used += [] if callable(reaction.rate) else [reaction.rate]
    elif match := re.fullmatch(r"species\s+([^=]*)", statement):
        for name in match[1].replace(",", " ").split():
            check_name(name)
            found.species[name] = None
    elif match := _ASSIGNMENT.fullmatch(statement):
        name, is_formula = match[1].strip(), match[2] == ":="
        if name != "volume" or is_formula:
            check_name(name)
        if name in found.values or name in found.formulas:
            raise ModelError(f"{name} was already defined on line {found.lines[name]}")
        used = [parse_expression(match[3])]
        (found.formulas if is_formula else found.values)[name] = used[0]
        found.lines[name] = line
    else:
        raise ModelError(
            f"cannot read {statement[:60]!r}: expected a reaction (A -> B, k), a value (k = 1), "
            "a formula (total := A + B), `species` or `when`"
        )
    for expr in used:
        for name in names_in(expr):
            found.lines.setdefault(name, line)


def _reactions(statement: str) -> list[Reaction]:
    left, arrow, rest, *more = _ARROW.split(statement)
    if more:
        raise ModelError("a line holds one arrow: write each step of a chain on its own line")
    if arrow == "<=>":
        raise ModelError("write <-> for mass action both ways, or two => lines for whole laws")
    right, *rates = _split_at_commas(rest)
    # The sides come first, so that `A B -> C` is told about its sides whatever its rates are.
    sides = Reaction(left, right, law=0.0)
    if not (left.strip() and right.strip()):
        raise ModelError("a side of the reaction is blank: write 0 for nothing")
    expected = 2 if arrow == "<->" else 1
    if len(rates) != expected:
        hint = " (write decimals with a point)" if re.search(r"\d,\d", rest) else ""
        wanted = "a forward and a backward rate" if expected == 2 else "one rate"
        raise ModelError(f"{arrow} takes {wanted} after a comma, not {len(rates)}{hint}")
    forward, *backward = map(_rate, rates)
    if arrow == "=>":
        return [sides.with_rate(forward)]
    reverse = [Reaction(sides.products, sides.reactants, rate) for rate in backward]
    return [Reaction(sides.reactants, sides.products, forward), *reverse]


def _rate(text: str) -> Expr:
    rate = parse_expression(text)
    if not names_in(rate) and not 0 <= as_value("a rate", rate) < float("inf"):
        raise ModelError(f"the rate {text.strip()} is negative or not finite")
    return rate


def _event(text: str) -> Event:
    condition, colon, changes = text.partition(":")
    matches = [_ASSIGNMENT.fullmatch(change.strip()) for change in _split_at_commas(changes)]
    if not colon or not all(match and match[2] == "=" for match in matches):
        raise ModelError("write an event as `when t >= 5: A = 0, k = 2 * k`")
    assignments = {match[1].strip(): parse_expression(match[3]) for match in matches if match}
    if len(assignments) < len(matches):
        raise ModelError("the event assigns the same name twice")
    return Event(parse_expression(condition), assignments)


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for i, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append(text[start:i])
            start = i + 1
    return [*parts, text[start:]]
