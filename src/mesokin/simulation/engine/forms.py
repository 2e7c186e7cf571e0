"""Rate laws that differ only in their species and constants, such as many Hill functions."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from mesokin.network.expression import SUMS, Call, Expr, evaluate
from mesokin.network.functions import Function
from mesokin.network.structure import Structure

# The code for a form and its bounds is about as long as that of so many laws written out.
_FEWEST_MEMBERS = 8
# With its formulas written out a law can be of any length, and it would share none of them.
_MOST_NODES = 64


class LawForm(NamedTuple):
    """A law on the names x0, x1, ... and c0, c1, ..., and what they stand for in each reaction."""

    law: Expr
    reactions: Int[np.ndarray, " members"]
    species: Int[np.ndarray, "x members"]
    constants: tuple[tuple[Expr, ...], ...]

    def value(self, species: Sequence[Any], constants: Any) -> Any:
        """The law at these values of its names."""
        names = {f"x{i}": species[i] for i in range(len(self.species))}
        names |= {f"c{i}": constants[i] for i in range(len(self.constants))}
        return evaluate(self.law, names)


class _FormlessError(Exception):
    """The law reads more than species and constants, or is too long."""


@functools.lru_cache(maxsize=128)
def common_forms(structure: Structure) -> tuple[LawForm, ...]:
    """The forms that many of the varying rates share."""
    groups = collections.defaultdict(list)
    for j in structure.varying if len(structure.varying) >= _FEWEST_MEMBERS else ():
        try:
            law, species, constants = _abstracted(structure, structure.rates[j])
        except _FormlessError:
            continue
        groups[law].append((j, species, constants))
    forms = []
    for law, members in groups.items():
        if len(members) >= _FEWEST_MEMBERS:
            reactions, species, constants = zip(*members, strict=True)
            by_name = tuple(zip(*constants, strict=True))
            forms.append(LawForm(law, np.array(reactions), np.array(species).T, by_name))
    return tuple(forms)


def _abstracted(structure: Structure, rate: Expr | Function) -> tuple[Expr, list[int], list[Expr]]:
    """The form of a rate, and the species and constants that its names stand for."""
    species: dict[int, str] = {}
    constants: list[Expr] = []
    nodes = 0

    def abstract(expr: Expr | Function) -> Expr:
        nonlocal nodes
        nodes += 1
        if isinstance(expr, Function) or nodes > _MOST_NODES:
            raise _FormlessError
        # A comparison looks into a sum for the size of its terms, so that is never made a value.
        if not (isinstance(expr, Call) and expr.op in SUMS) and not structure.changes(expr):
            constants.append(expr)
            return f"c{len(constants) - 1}"
        match expr:
            case Call("^", (base, float(power))) if power.is_integer():
                return Call("^", (abstract(base), power))
            case Call(op, args):
                return Call(op, tuple(map(abstract, args)))
            case str() if expr in structure.running:
                return abstract(structure.running[expr])
            case str() if expr in structure.index:
                return species.setdefault(structure.index[expr], f"x{len(species)}")
        raise _FormlessError

    return abstract(rate), list(species), constants
