"""Any computation for each of the cells that stand for the values with a `~`, by two rules.

The rougher rule shows the error of the other, also under `jit`, where nothing can be refined.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.errors import ModelError, listing
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.numerics.distributions import COUNTS
from mesokin.numerics.tracing import concrete
from mesokin.process.arguments import as_count
from mesokin.process.quadrature import (
    HIGHEST_ORDER,
    Quadrature,
    holding_the_counts,
    nodes,
    within_limit,
)
from mesokin.process.status import Status, first_failure

Found = TypeVar("Found")
Values = dict[str, Array]

# For one continuous name, two, and so on. Each rule is compiled anew, so few are tried.
_ORDERS, _GROWTH, _ROUGHER = (33, 21, 15, 9, 7, 5, 3), (4, 2, 1.5), (2 / 3, 2 / 3, 0.8)
# For one count and for more, where `jit` hides how high they go.
_COUNTS = 257, 33
# The rougher rule also stops this much sooner in the tails, to show whether they matter.
_SHALLOWER = 100
# So many of the cells may fail, as where a normal rate turns negative.
NEGLIGIBLE = 1e-6
# And so many may have higher counts than the rule.
_UNCOUNTED = 1e-9


def as_quadrature(given: Quadrature | int | None, structure: Structure) -> Quadrature | None:
    """The checked `quadrature=`."""
    if given is None or not structure.varied:
        return None
    if not isinstance(given, Quadrature):
        given = Quadrature((as_count(given, "quadrature"),) * len(structure.varied))
    if len(given.orders) != len(structure.varied) or min(given.orders) < 3:
        raise ModelError(
            f"quadrature needs 3 or more nodes for each of {listing(structure.varied)}"
        )
    return given


def is_count(structure: Structure) -> list[bool]:
    return [draw.op in COUNTS for draw in structure.varied.values()]


def _by_names(net: Network, choices: tuple) -> Any:
    return choices[min(is_count(net.structure).count(False), len(choices)) - 1]


def usual_quadrature(net: Network, orders: tuple[int, ...] = _ORDERS) -> Quadrature:
    """One that suits smooth results and moderate spreads."""
    counted, known = is_count(net.structure), concrete(net)
    order = _by_names(net, orders)
    most = _COUNTS[counted.count(True) > 1] if known is None else 3
    quadrature = Quadrature(tuple(most if count else order for count in counted))
    return quadrature if known is None else holding_the_counts(known, quadrature)


def lacks_counts(net: Any, quadrature: Quadrature) -> Bool[ArrayLike, ""]:
    """Whether more than a negligible share of the cells have higher counts than the rule."""
    if not any(is_count(net.structure)):
        return False
    return nodes(net, quadrature).weights.sum() < 1 - _UNCOUNTED


def with_orders(net: Network, quadrature: Quadrature, change: Callable[[int], int]) -> Quadrature:
    """With other orders for the continuous names."""
    pairs = zip(quadrature.orders, is_count(net.structure), strict=True)
    orders = tuple(order if count else change(order) for order, count in pairs)
    return dataclasses.replace(quadrature, orders=orders)


def sufficient(
    net: Network,
    quadrature: Quadrature,
    solve: Callable[[Quadrature], Found],
    highest: int = HIGHEST_ORDER,
) -> tuple[Quadrature, Found]:
    """The first from `quadrature` on whose result has enough nodes, for concrete values."""
    growth = _by_names(net, _GROWTH)
    while np.max((found := solve(quadrature)).status) == Status.TOO_FEW_NODES:  # pyright: ignore[reportAttributeAccessIssue]
        if (finer := holding_the_counts(net, quadrature)) == quadrature:
            finer = with_orders(net, quadrature, lambda order: round(growth * (order - 1)) + 1)
        if finer == quadrature:
            break
        quadrature = within_limit(net, finer, highest)
    return quadrature, found


def both_rules(net: Network, quadrature: Quadrature) -> tuple[Values, Float[Array, "2 cells"]]:
    """The nodes of the `quadrature` and then those of a rougher one, with a row of weights each."""
    fine, share = nodes(net, quadrature), _by_names(net, _ROUGHER)
    rougher = with_orders(net, quadrature, lambda order: int(share * order))
    if rougher == quadrature:
        return fine.values, jnp.stack([fine.weights] * 2)
    rough = nodes(net, dataclasses.replace(rougher, floor=_SHALLOWER * rougher.floor))
    values = jax.tree.map(jnp.append, fine.values, rough.values)
    after, before = len(rough.weights), len(fine.weights)
    weights = jnp.pad(fine.weights, (0, after)), jnp.pad(rough.weights, (before, 0))
    return values, jnp.stack(weights)


class Cells(NamedTuple):
    """What was found of each cell. One that failed has zeros, and no weight.

    Attributes:
        status: That of the commonest failure, unless all of them together are negligible.
    """

    found: Any
    weights: Float[Array, "2 cells"]
    status: Int[Array, ""]


def each_cell(
    solve: Callable[[Any, Any], tuple[Any, Array]], shared: Any, values: Any, weights: Array
) -> Cells:
    """`solve(shared, own values)` gives a result and a status. It must close over no tracer."""
    found, statuses = lax.map(functools.partial(unless_failed, solve, shared), values)
    lost = jnp.where(statuses == Status.OK, 0.0, weights[0])
    status = first_failure(
        (~jnp.isfinite(weights).all(), Status.INVALID_VALUES),
        (lost.sum() > NEGLIGIBLE, statuses[jnp.argmax(lost)]),
        (weights[0].sum() < 1 - _UNCOUNTED, Status.TOO_FEW_NODES),
    )
    kept = jnp.where(statuses == Status.OK, weights, 0.0)
    return Cells(found, kept / kept.sum(axis=1, keepdims=True), status)


def unless_failed(solve: Callable, shared: Any, own: Any) -> tuple[Any, Int[Array, ""]]:
    """`solve(shared, own)`, with zeros for a failure: also in place of its NaN derivatives."""
    leaves, definition = jax.tree.flatten((shared, own))
    places = [i for i, x in enumerate(leaves) if _is_real(x)]
    others = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array) and i not in places]

    def whole(reals: list[Array], arrays: list[Array]) -> tuple[Any, Array]:
        given = dict(zip((*places, *others), (*reals, *arrays), strict=True))
        return solve(*jax.tree.unflatten(definition, [given.get(*x) for x in enumerate(leaves)]))

    @jax.custom_jvp
    def masked(reals: list[Array], arrays: list[Array]) -> tuple[Any, Array]:
        found, status = whole(reals, arrays)
        return _where_ok(status, found), status

    @functools.partial(masked.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        reals, arrays = primals
        moving = {i: x for i, x in enumerate(tangents[0]) if isinstance(x, jax.Array)}

        def along(changed: dict[int, Array]) -> tuple[Any, Array]:
            return whole([changed.get(i, x) for i, x in enumerate(reals)], arrays)  # pyright: ignore[reportArgumentType]

        found, linear, status = jax.linearize(along, {i: reals[i] for i in moving}, has_aux=True)
        # A mask on each side, since reverse mode goes through them in the other order.
        change = _where_ok(status, linear(_where_ok(status, moving)))
        return (_where_ok(status, found), status), (change, np.zeros((), jax.dtypes.float0))

    return masked([jnp.asarray(leaves[i]) for i in places], [leaves[i] for i in others])


def _is_real(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def _where_ok(status: Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(status == Status.OK, x, 0) if _is_real(x) else x, tree)
