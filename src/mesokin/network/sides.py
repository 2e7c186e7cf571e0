"""The sides of a reaction: so many molecules of each species, and any bursts."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from mesokin.errors import ModelError
from mesokin.network.draws import draws_in, is_draw
from mesokin.network.expression import Call, Expr
from mesokin.network.text.syntax import (
    NAME,
    as_expression,
    check_name,
    format_expression,
    split_outside_brackets,
)
from mesokin.numerics.distributions import COUNTS

Side: TypeAlias = tuple[tuple[str, float], ...]
# A species, and how many of it a firing makes: a draw, or an expression.
Bursts: TypeAlias = tuple[tuple[str, Expr], ...]
SideLike: TypeAlias = str | Mapping[str, Expr] | Iterable[str | tuple[str, Expr]]

# With the letters and the diameter sign that people type for the empty set.
NOTHING = ("0", "", "∅", "Ø", "ø", "⌀")
_TERM = re.compile(rf"(?:(?P<count>[0-9]+(?:\.[0-9]+)?)\s*\*?\s*)?(?P<name>{NAME})")
_BURST = re.compile(rf"(?P<size>(?:{NAME})?\s*\(.*\))\s*\*?\s*(?P<name>{NAME})")


def as_side(side: SideLike) -> tuple[Side, Bursts]:
    """The terms that are numbers, and the others."""
    terms: Iterable[tuple[Any, Any]]
    if isinstance(side, str):
        terms = _parsed(side)
    elif isinstance(side, Mapping):
        terms = side.items()
    else:
        terms = [(term, 1) if isinstance(term, str) else term for term in side]
    counts: dict[str, float] = {}
    bursts = []
    for species, count in terms:
        check_name(species)
        if isinstance(count, str | Call):
            bursts.append((str(species), _size(str(species), count)))
        elif not 0 < count < math.inf:
            raise ModelError(f"the number of {species} in a reaction must be positive, not {count}")
        else:
            counts[str(species)] = counts.get(str(species), 0.0) + float(count)
    return tuple(counts.items()), tuple(bursts)


def _size(species: str, given: Expr) -> Expr:
    size = as_expression(given, draws=True)
    if draws_in(size) and not (is_draw(size) and size.op in COUNTS and len(draws_in(size)) == 1):
        raise ModelError(
            f"a burst of {species} cannot be `{format_expression(size)}`: write one of "
            "geometric(mean), poisson(mean) and binomial(n, p), or a size in brackets"
        )
    return size


def _parsed(text: str) -> Iterator[tuple[str, float | str]]:
    if text.strip() in NOTHING:
        return
    for term in map(str.strip, split_outside_brackets(text, "+")):
        if match := _TERM.fullmatch(term):
            yield match["name"], float(match["count"] or 1)
        elif match := _BURST.fullmatch(term):
            yield match["name"], match["size"]
        elif not term:
            raise ModelError(f"a species is missing beside + in {text.strip()!r}")
        elif re.fullmatch(r"\w+(\s+\w+)+", term):
            raise ModelError(f"{term!r} is not one species: is a + or a comma missing?")
        else:
            raise ModelError(
                f"{term!r} is not a species: a name has only letters, digits and _, "
                "and starts with a letter"
            )


def terms_of(side: Side, bursts: Bursts) -> list[tuple[str, Expr]]:
    """What `as_side` takes apart again. A size that is a number has to go as text."""
    sizes = ((k, format_expression(n) if isinstance(n, float) else n) for k, n in bursts)
    return [*side, *sizes]


def net_change(reactants: Side, products: Side) -> dict[str, float]:
    change = dict(products)
    for species, count in reactants:
        change[species] = change.get(species, 0.0) - count
    return {species: count for species, count in change.items() if count}


def format_side(side: Side, bursts: Bursts = ()) -> str:
    """One side in the text form. A count takes no exponent, since `2E1` is two of E1."""
    counts = ((name, np.format_float_positional(count, trim="-")) for name, count in side)
    terms = [name if n == "1" else f"{n} {name}" for name, n in counts]
    for name, size in bursts:
        text = format_expression(size)
        terms.append(f"{text} {name}" if is_draw(size) else f"({text}) {name}")
    return " + ".join(terms) or "0"
