"""Quasi-steady states in closed form, which exist where the fast species react only linearly."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from mesokin.network.expression import Call, Expr, call
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure, Unit
from mesokin.noise.reduction import Reduction

# The formulas grow factorially with the number of fast species that are coupled.
_MOST_COUPLED = 6


def rate_expression(reaction: Reaction) -> Expr:
    """The whole macroscopic rate of a reaction whose rate is an expression."""
    assert not callable(reaction.rate)
    if not (reaction.mass_action and reaction.reactants):
        return reaction.rate
    factors = (name if count == 1 else call("^", name, count) for name, count in reaction.reactants)
    return call("*", reaction.rate, *factors)


def solve_fast(split: Reduction, starts: Mapping[str, str]) -> dict[str, Expr] | None:
    """Each fast species as a formula in the slow ones, or None if there is no simple one.

    `starts` names the parameters that hold the fast species' initial values.
    """
    import sympy
    from sympy.polys.matrices import DomainMatrix
    from sympy.polys.matrices.exceptions import DMNonInvertibleMatrixError

    structure, fast = split.structure, split.fast
    if structure.functions:
        return None
    unknowns = [sympy.Symbol(name) for name in split.fast_names]
    opaque: dict[Any, Expr] = {}
    symbolic = functools.partial(_to_sympy, structure, set(split.fast_names), opaque)
    try:
        rows = structure.stoichiometry[fast.coordinates.pick.argmax(axis=1)]
        rates = {
            j: symbolic(rate_expression(structure.reactions[j]))
            for j in np.flatnonzero(rows.any(axis=0))
        }
        equations = [
            sum(sympy.nsimplify(row[j]) * rate for j, rate in rates.items()) for row in rows
        ]
        for law in fast.laws:
            sizes = (
                symbolic(structure.units.get(name, Unit()).relative_volume)
                for name in split.fast_names
            )
            terms = zip(law, sizes, unknowns, strict=True)
            equations.append(
                sum(int(w) * size * (x - sympy.Symbol(starts[x.name])) for w, size, x in terms)
            )
        matrix, target = sympy.linear_eq_to_matrix([sympy.expand(e) for e in equations], unknowns)
    except ValueError:  # not linear in the fast species
        return None

    formulas = {}
    for columns, lines in _blocks(matrix):
        if len(columns) > _MOST_COUPLED or len(columns) != len(lines):
            return None
        left, right = DomainMatrix.from_Matrix(matrix[lines, columns]).unify(
            DomainMatrix.from_Matrix(target[lines, :])
        )
        try:
            tops, bottom = left.solve_den(right)
        except DMNonInvertibleMatrixError:
            return None
        for i, top in zip(columns, tops.to_Matrix(), strict=True):
            solution = sympy.factor(top / left.domain.to_sympy(bottom))
            formulas[split.fast_names[i]] = _from_sympy(solution, opaque)
    return {name: formulas[name] for name in split.fast_names}


def _blocks(matrix: Any) -> list[tuple[list[int], list[int]]]:
    """The groups of unknowns that are coupled, each with its equations."""
    groups: list[tuple[set[int], list[int]]] = []
    for line in range(matrix.rows):
        columns, lines = {i for i in range(matrix.cols) if matrix[line, i] != 0}, [line]
        for group in [group for group in groups if group[0] & columns]:
            groups.remove(group)
            columns, lines = columns | group[0], group[1] + lines
        groups.append((columns, lines))
    return [(sorted(columns), lines) for columns, lines in groups]


def _to_sympy(structure: Structure, fast: set[str], opaque: dict[Any, Expr], expr: Expr) -> Any:
    """`expr` in SymPy, where each part that involves no fast species is one opaque symbol."""
    import sympy

    if isinstance(expr, float) and expr.is_integer():
        return sympy.Integer(int(expr))
    if fast.isdisjoint(structure.reads([expr])) and not isinstance(expr, str):
        symbol = sympy.Symbol(f"#{expr!r}")
        opaque[symbol] = expr
        return symbol
    if isinstance(expr, str):
        if expr in structure.running and not fast.isdisjoint(structure.reads([expr])):
            return _to_sympy(structure, fast, opaque, structure.running[expr])
        return sympy.Symbol(expr)
    operators = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    if not (isinstance(expr, Call) and expr.op in operators):
        raise ValueError("not linear")
    return functools.reduce(
        operators[expr.op], (_to_sympy(structure, fast, opaque, x) for x in expr.args)
    )


def _from_sympy(expr: Any, opaque: Mapping[Any, Expr]) -> Expr:
    if expr.is_Symbol:
        return opaque.get(expr, expr.name)
    if expr.is_Number:
        return float(expr)
    top, bottom = expr.as_numer_denom()
    if bottom != 1:
        return call("/", _from_sympy(top, opaque), _from_sympy(bottom, opaque))
    op = "+" if expr.is_Add else "*" if expr.is_Mul else "^"
    return call(op, *(_from_sympy(arg, opaque) for arg in expr.args))
