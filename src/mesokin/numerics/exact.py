"""Linear algebra over the rationals, where rank needs no tolerance.

SymPy can do this too, but takes longer to import than a first solve takes to trace.
"""

import functools
from fractions import Fraction

import numpy as np
from jaxtyping import Float

Row = dict[int, Fraction]


def row_reduce(matrix: Float[np.ndarray, "rows columns"]) -> dict[int, Row]:
    """The reduced row echelon form, as sparse rows under their pivot columns.

    The pivots are the columns that are independent of all before them.
    """
    reduced: dict[int, Row] = {}
    for entries in matrix:
        exact = ((int(j), _exactly(float(entries[j]))) for j in np.flatnonzero(entries))
        row = {j: x for j, x in exact if x}
        for pivot in row.keys() & reduced.keys():
            _subtract(row, row[pivot], reduced[pivot])
        if row:
            pivot = min(row)
            row = {j: x / row[pivot] for j, x in row.items()}
            for other in reduced.values():
                if pivot in other:
                    _subtract(other, other[pivot], row)
            reduced[pivot] = row
    return dict(sorted(reduced.items()))


@functools.lru_cache(maxsize=128)
def _exactly(number: float) -> Fraction:
    """A stoichiometry of 0.1 means one tenth, not the binary number nearest to it."""
    return Fraction(number).limit_denominator(10**9)


def _subtract(row: Row, times: Fraction, other: Row) -> None:
    for j, x in other.items():
        row[j] = row.get(j, 0) - times * x
        if not row[j]:
            del row[j]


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
