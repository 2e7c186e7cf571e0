"""Linear algebra over the rationals, where rank needs no tolerance."""

from fractions import Fraction

import numpy as np
from jaxtyping import Float

Row = dict[int, Fraction]


def row_reduce(matrix: Float[np.ndarray, "rows columns"]) -> dict[int, Row]:
    """The reduced row echelon form, as sparse rows under their pivot columns.

    The pivots are the columns that are independent of all before them.
    """
    from sympy import QQ
    from sympy.polys.matrices import DomainMatrix

    entries: dict[int, dict[int, object]] = {}
    for i, j in zip(*np.nonzero(matrix), strict=True):
        # A stoichiometry of 0.1 means one tenth, not the binary number nearest to it.
        exact = Fraction(float(matrix[i, j])).limit_denominator(10**9)
        entries.setdefault(int(i), {})[int(j)] = QQ(exact.numerator, exact.denominator)
    reduced, pivots = DomainMatrix(entries, matrix.shape, QQ).rref()
    rows = reduced.to_dod()
    return {
        pivot: {j: Fraction(int(x.numerator), int(x.denominator)) for j, x in rows[i].items()}
        for i, pivot in enumerate(pivots)
    }


def null_space(matrix: Float[np.ndarray, "rows columns"]) -> list[list[Fraction]]:
    """A basis of the vectors v with `matrix @ v = 0`, one for each column that is no pivot."""
    rows, size = row_reduce(matrix), matrix.shape[1]
    basis = []
    for free in (j for j in range(size) if j not in rows):
        vector = [Fraction(j == free) for j in range(size)]
        for pivot, row in rows.items():
            vector[pivot] = -row.get(free, Fraction(0))
        basis.append(vector)
    return basis


def column_basis(
    matrix: Float[np.ndarray, "rows columns"],
) -> tuple[np.ndarray, Float[np.ndarray, "rank columns"]]:
    """The first independent columns, and the weights W with `matrix[:, chosen] @ W = matrix`."""
    rows = row_reduce(matrix)
    weights = np.zeros((len(rows), matrix.shape[1]))
    for i, row in enumerate(rows.values()):
        weights[i, list(row)] = [float(x) for x in row.values()]
    return np.array(list(rows), dtype=int), weights
