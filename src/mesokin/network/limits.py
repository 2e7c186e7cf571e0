"""The limits on a model's size and nesting, far above what real models need.

Past them, reading or compiling would take hours or exhaust the stack.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.network.expression import Call, Expr

MAX_CHARACTERS = 200_000_000
MAX_TERMS = 100_000
MAX_DEPTH = 200


class Extent(NamedTuple):
    """How many operators and operands an expression has, and how deeply they are nested."""

    terms: int = 1
    depth: int = 0


def extent(expr: Expr, of_names: Mapping[str, Extent] | None = None) -> Extent:
    """The extent of `expr`, with the names in `of_names` written out.

    It visits a shared subexpression once, so it is quick even where the answer is astronomical.
    """
    found: dict[int, Extent] = {}

    def of(part: Expr) -> Extent:
        if isinstance(part, Call):
            return found[id(part)]
        return of_names.get(part, Extent()) if of_names and isinstance(part, str) else Extent()

    pending = [expr] if isinstance(expr, Call) else []
    while pending:
        node = pending[-1]
        if inner := [arg for arg in node.args if isinstance(arg, Call) and id(arg) not in found]:
            pending += inner
            continue
        terms, depths = zip(*map(of, node.args), strict=True)
        found[id(pending.pop())] = Extent(1 + sum(terms), 1 + max(depths))
    return of(expr)


def check_extent(expr: Expr, where: str) -> Extent:
    """Refuse an expression that is too large or too deep, and else give its extent."""
    terms, depth = found = extent(expr)
    if depth > MAX_DEPTH:
        raise too_deep(where)
    if terms > MAX_TERMS:
        raise ModelError(f"{where} expands to more than {MAX_TERMS:,} terms")
    return found


def too_deep(where: str) -> ModelError:
    return ModelError(f"{where} is nested too deeply: the limit is {MAX_DEPTH} levels")


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ModelError(f"it is too large: the limit is {MAX_CHARACTERS:,} characters")
