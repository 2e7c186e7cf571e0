"""Which products of undetermined parameters the data do determine."""

from collections.abc import Sequence

import numpy as np

from mesokin.errors import listing
from mesokin.inference.transform import Matrix, ParameterTransform, Vector

# An axis is narrow if its variance is below 1, and below this fraction of the widest one's.
_NARROW = 0.01
# The errors of a numerical Hessian can part a power this far from zero, and from a whole number.
_NEGLIGIBLE, _ROUNDED = 0.05, 0.03


def determined_products(
    transform: ParameterTransform,
    covariance: Matrix,
    undetermined: tuple[str, ...],
    ridge: Sequence[Vector] = (),
) -> list[str]:
    """Such as `k * gain` or `a / b^2`, from the narrow axes of their logarithms' covariance.

    A product must hold at all the points of a `ridge` that fit as well: a sum has such an axis too.
    """
    names = [k for k in undetermined if transform.logged[transform.names.index(k)]]
    places = [transform.names.index(name) for name in names]
    variances, axes = np.linalg.eigh(covariance[np.ix_(places, places)])
    rows = axes.T[variances < min(1.0, _NARROW * variances.max(initial=0.0))]
    # In reduced row echelon form each product has as few factors as it can.
    leading: list[int] = []
    for column in range(len(names) if len(rows) else 0):
        if np.linalg.matrix_rank(rows[:, [*leading, column]], _NEGLIGIBLE) > len(leading):
            leading.append(column)
    rows = np.linalg.pinv(rows[:, leading]) @ rows
    rows = np.where(np.abs(rows - rows.round()) < _ROUNDED, rows.round(), rows.round(2))
    logs = np.reshape(ridge, (-1, len(covariance)))[:, places]
    # Four of the largest sd that a product may have.
    held = (row for row in rows if np.all(np.abs((logs - logs[:1]) @ row) < 4))
    return [_product(names, row) for row in held if np.count_nonzero(row) > 1]


def _product(names: list[str], powers: np.ndarray) -> str:
    factors = (
        f" {'*' if power > 0 else '/'} {name}{'' if abs(power) == 1 else f'^{abs(power):g}'}"
        for name, power in zip(names, powers, strict=True)
        if power
    )
    return "".join(factors).removeprefix(" * ")


def combination_note(products: tuple[str, ...]) -> list[str]:
    return [f"Near these values the data fix only {listing(products)}."] if products else []
