"""Which products of undetermined parameters the data do determine."""

from collections.abc import Sequence

import numpy as np

from mesokin.errors import listing
from mesokin.inference.optimisers.curvature import Matrix
from mesokin.inference.transform import ParameterTransform, Vector


def determined_products(
    transform: ParameterTransform,
    covariance: Matrix,
    undetermined: tuple[str, ...],
    ridge: Sequence[Vector] = (),
) -> list[str]:
    """Such as `k * gain` or `a / b^2`, from the narrow axes of their logarithms' covariance.

    A product must hold at all the points of a `ridge` that fit as well: a sum has such an axis too.
    """
    names = [k for k in undetermined if transform.kinds[transform.names.index(k)] == "log"]
    places = [transform.names.index(name) for name in names]
    variances, axes = np.linalg.eigh(covariance[np.ix_(places, places)])
    rows = axes.T[variances < min(1.0, variances.max(initial=0.0) / 100)]
    # In reduced row echelon form each product has as few factors as it can.
    done = 0
    for column in range(len(names)):
        if done < len(rows) and np.abs(rows[done:, column]).max() > 0.05:
            pivot = done + np.argmax(np.abs(rows[done:, column]))
            rows[[done, pivot]] = rows[[pivot, done]]
            leader = rows[done] / rows[done, column]
            rows -= np.outer(rows[:, column], leader)
            rows[done], done = leader, done + 1
    rows = np.where(np.abs(rows - rows.round()) < 0.03, rows.round(), rows.round(2))
    logs = np.reshape(ridge, (-1, len(covariance)))[:, places]
    # Four of the largest sd that a product may have.
    held = (row for row in rows[:done] if np.all(np.abs((logs - logs[:1]) @ row) < 4))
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
