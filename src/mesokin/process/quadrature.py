"""Cells that differ, as a few cells with weights: quadrature over the names that have a `~`.

A method solves the network at each node and mixes the results. `refined` finds how many it takes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from mesokin.errors import TooLargeError, listing
from mesokin.network.draws import source_of
from mesokin.network.network import Network
from mesokin.numerics.distributions import COUNTS, Continuous, Count, Source, Uniform

Found = TypeVar("Found")
MOST_NODES = 20_000
_FIRST_ORDER, _FINE_ORDER, HIGHEST_ORDER = 3, 21, 3_000


@dataclasses.dataclass(frozen=True)
class Quadrature:
    """A choice of nodes. It is plain data, and can be passed back under `jit`.

    Attributes:
        orders: For each varied name, that of its Gauss rule or, for a count, how many from 0 on.
        floor: Nodes with less weight than this under a normal density are left out.
    """

    orders: tuple[int, ...]
    floor: float = 1e-14

    def finer(self, axis: int) -> "Quadrature":
        orders = list(self.orders)
        orders[axis] = 2 * orders[axis] - 1
        return dataclasses.replace(self, orders=tuple(orders))


class Nodes(NamedTuple):
    """The values of some cells, and their weights. Both have their derivatives.

    The weights add up to 1, less the chance of counts beyond the rule, so check their sum.
    """

    values: dict[str, Float[Array, " nodes"]]
    weights: Float[Array, " nodes"]


def alike(net: Network) -> Network:
    """The network with each varied name free and at its mean, ready for `set` with a node."""
    return net.set({name: net[name] for name in net.structure.varied})


def nodes(net: Network, quadrature: Quadrature) -> Nodes:
    """A draw may read earlier ones, so each is placed at every node of those."""
    kinds = tuple(draw.op for draw in net.structure.varied.values())
    return nodes_at(net, *_grid(kinds, quadrature), quadrature)


def points_of(net: Network, quadrature: Quadrature) -> Float[np.ndarray, "nodes names"]:
    """Where each of the `nodes` lies on the grid."""
    return _grid(tuple(draw.op for draw in net.structure.varied.values()), quadrature)[0]


def nodes_at(net: Network, points: Any, weights: Any, quadrature: Quadrature) -> Nodes:
    """For any rule. Each point has a count, a uniform's share or a normal score for each name."""
    structure, start = net.structure, net.scope()
    values: dict[str, Array] = {}
    normal, masses = jnp.asarray(weights), jnp.ones(len(weights))
    for (name, draw), at in zip(structure.varied.items(), points.T, strict=True):
        scope = start.with_known(values)
        if draw.op in COUNTS:
            per_unit = scope.value(structure.molecules_per_unit(name))
            source = source_of(draw, scope)
            source = type(source)(source[0] * per_unit, *source[1:])
            assert isinstance(source, Count)
            values[name], masses = at / per_unit, masses * jnp.exp(source.log_mass(at))
            continue
        values[name], factors = _placed(source_of(draw, scope), at)
        if draw.op == "gamma":
            # The factors are known up to a constant, which differs with what the draw reads.
            own_points, own_weights = _rule(draw.op, quadrature.orders[len(values) - 1])
            totals = own_weights @ _placed(source_of(draw, scope), own_points[:, None])[1]
            masses *= factors / totals
    return Nodes(values, normal * masses)


def at_scores(net: Network, scores: Mapping[str, Array]) -> tuple[dict[str, Array], Array]:
    """One cell's values for normal scores, and the logarithm of their density over the normal's."""
    if not (varied := net.structure.varied):
        return {}, jnp.zeros(())
    point = jnp.array([scores.get(name, 0.0) for name in varied])
    point = jnp.where(np.array([x.op == "uniform" for x in varied.values()]), ndtr(point), point)
    values, mass = nodes_at(net, point[None], np.ones(1), Quadrature((_FINE_ORDER,) * len(varied)))
    return {name: value[0] for name, value in values.items()}, jnp.log(mass[0])


def continuous_nodes(source: Continuous, order: int) -> tuple[Array, Array]:
    """The values and weights of a Gauss rule for one distribution, such as that of a delay."""
    points, weights = _rule("uniform" if isinstance(source, Uniform) else "normal", order)
    values, factors = _placed(source, points)
    return values, factors * weights / (factors @ weights)


def _placed(source: Source, points: np.ndarray) -> tuple[Array, Array]:
    assert isinstance(source, Continuous)
    if isinstance(source, Uniform):
        return source.at_share(points), jnp.ones(points.shape)
    return source.at_score(jnp.asarray(points))


@functools.lru_cache(maxsize=128)
def _rule(kind: str, order: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy import special

    if kind in COUNTS:
        return np.arange(float(order)), np.ones(order)
    if kind == "uniform":
        points, weights = special.roots_legendre(order)
        return (points + 1) / 2, weights / 2
    points, weights = special.roots_hermitenorm(order)
    return points[weights > 1e-40], weights[weights > 1e-40] / weights.sum()


@functools.lru_cache(maxsize=128)
def _grid(kinds: tuple[str, ...], quadrature: Quadrature) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.zeros((1, 0)), np.ones(1)
    for kind, order in zip(kinds, quadrature.orders, strict=True):
        own_points, own_weights = _rule(kind, order)
        products = np.outer(weights, own_weights)
        earlier, own = np.nonzero(products > quadrature.floor)
        if len(own) > MOST_NODES:
            raise TooLargeError(
                f"mixing over the cells needs more than {MOST_NODES:,} nodes: vary fewer names, "
                "or use simulate"
            )
        points, weights = (
            np.column_stack([points[earlier], own_points[own]]),
            products[earlier, own],
        )
    return points, weights / weights.sum() * math.prod(_counts(kinds, quadrature))


def _counts(kinds: tuple[str, ...], quadrature: Quadrature) -> list[int]:
    return [order for kind, order in zip(kinds, quadrature.orders, strict=True) if kind in COUNTS]


def refined(
    net: Network,
    mix: Callable[[Quadrature], Found],
    agree: Callable[[Found, Found], bool],
    floor: float = Quadrature.floor,
) -> tuple[Quadrature, Found]:
    """A choice that more nodes for any one name would not change, and its result. Concrete only."""
    names = list(net.structure.varied)
    quadrature = holding_the_counts(net, Quadrature((_FIRST_ORDER,) * len(names), floor))
    found, settled, axis = mix(quadrature), 0, 0
    while settled < len(names):
        if net.structure.varied[names[axis]].op not in COUNTS:
            other = mix(finer := within_limit(net, quadrature.finer(axis)))
            if not agree(found, other):
                quadrature, found, settled = finer, other, 0
                continue
        settled, axis = settled + 1, (axis + 1) % len(names)
    return quadrature, found


def holding_the_counts(net: Network, quadrature: Quadrature) -> Quadrature:
    """With enough of each count to leave out no more than the floor, or than rounding."""
    counted = [i for i, draw in enumerate(net.structure.varied.values()) if draw.op in COUNTS]

    def mass(quadrature: Quadrature) -> float:
        return float(nodes(net, quadrature).weights.sum())

    while counted and mass(quadrature) < 1 - max(quadrature.floor, 1e-11):
        options = [within_limit(net, quadrature.finer(axis)) for axis in counted]
        quadrature = max(options, key=lambda option: (mass(option), -max(option.orders)))
    return quadrature


def within_limit(net: Network, quadrature: Quadrature, highest: int = HIGHEST_ORDER) -> Quadrature:
    if max(quadrature.orders) > highest:
        raise TooLargeError(
            f"the mixture over {listing(net.structure.varied)} does not converge, as when the "
            "answer jumps or has no finite variance: use simulate"
        )
    return quadrature
