"""Nodes for one individual's values with a `~`, placed where its data put them.

A long time course pins a value down far more narrowly than the population does, while its first few
times do not. So the rule, over normal scores, is dense about the last posterior and thins out as a
sinh until it spans the prior. Every other node makes a rougher rule, which shows the error.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special, stats
from jaxtyping import Array, Bool, Float

from mesokin.errors import TooLargeError, listing
from mesokin.network.network import Network
from mesokin.noise.cells import is_count, with_orders
from mesokin.numerics.linalg import inverse, psd_factor
from mesokin.process.quadrature import MOST_NODES, Quadrature, nodes_at

# The nodes for each of one, two, three and more continuous names.
ORDERS = (33, 25, 17, 9)
# In the posterior's sds, where the nodes begin to thin out; and in the prior's, how far they reach.
_CORE, _REACH = 1.5, 6.0
_SEARCH_ORDER, _MOST_SEARCHES = 13, 16


class Placement(NamedTuple):
    """The mean of the continuous names' normal scores, and a factor of their covariance."""

    centre: Float[Array, " names"]
    factor: Float[Array, "names names"]


class Rule(NamedTuple):
    """Values, and the logarithms of their weights under the prior: by the rule, and the rougher.

    Attributes:
        spacing: Along each axis, in units of the placement's factor.
    """

    values: Any
    log_weights: Float[Array, "2 nodes"]
    scores: Float[Array, "nodes names"]
    spacing: Float[Array, "nodes names"]


def rule_at(net: Network, quadrature: Quadrature, placement: Placement) -> Rule:
    """A count takes each of its values in turn."""
    counted, (centre, factor) = np.array(is_count(net.structure)), placement
    orders = np.where(counted, quadrature.orders, np.bitwise_or(quadrature.orders, 1))
    if math.prod(map(int, orders)) > MOST_NODES:
        raise TooLargeError(
            f"mixing over {listing(net.structure.varied)} needs more than {MOST_NODES:,} filters "
            "for each individual: vary fewer names, or use JumpFilter"
        )
    places = np.indices(orders.tolist()).reshape(len(orders), -1).T
    steps, halves = places[:, ~counted], orders[~counted] // 2
    reach = (_REACH + jnp.abs(centre)) / jnp.diag(factor)
    stride = jnp.arcsinh(reach / _CORE) / halves
    along = (steps - halves) * stride
    scores, spacing = centre + _CORE * jnp.sinh(along) @ factor.T, _CORE * jnp.cosh(along) * stride

    uniform = np.array([draw.op == "uniform" for draw in net.structure.varied.values()])
    points = jnp.asarray(places, float).at[:, np.flatnonzero(~counted)].set(scores)
    points = jnp.where(uniform, special.ndtr(points), points)
    values, masses = nodes_at(net, points, np.ones(len(places)), quadrature)
    logs = jnp.sum(stats.norm.logpdf(scores) + jnp.log(spacing * jnp.diag(factor)), axis=1)
    logs += jnp.where(masses > 0, jnp.log(jnp.where(masses > 0, masses, 1.0)), -jnp.inf)
    rougher = np.where((steps % 2).any(axis=1), -np.inf, len(halves) * math.log(2))
    return Rule(values, jnp.stack([logs, logs + rougher]), scores, spacing)


def placed(
    rule_of: Callable[[Quadrature, Placement], Rule],
    net: Network,
    quadrature: Quadrature,
    terms: Callable[[Rule], Float[Array, "nodes times"]],
) -> Placement:
    """By the posterior moments that a small rule gives, until they stay (Naylor and Smith 1982)."""
    size = is_count(net.structure).count(False)
    prior = Placement(jnp.zeros(size), jnp.eye(size))
    small = with_orders(net, quadrature, functools.partial(min, _SEARCH_ORDER))

    def improved(search: tuple[Placement, Array, Array]) -> tuple[Placement, Array, Array]:
        placement, _, count = search
        rule = rule_of(small, placement)
        weights = jax.nn.softmax(rule.log_weights[0] + terms(rule).sum(axis=1))
        deviations = rule.scores - (centre := weights @ rule.scores)
        # Where one node has all the weight, the posterior may still be anywhere about it.
        blur = placement.factor * (weights @ rule.spacing) / 3
        new = Placement(centre, psd_factor((deviations.T * weights) @ deviations + blur @ blur.T))
        usable = jnp.isfinite(new.factor).all()
        new = jax.tree.map(functools.partial(jnp.where, usable), new, placement)
        return new, _moved(placement, new), count + 1

    if not size:
        return prior
    start = prior, jnp.array(True), jnp.array(0)
    return lax.while_loop(lambda x: x[1] & (x[2] < _MOST_SEARCHES), improved, start)[0]


def _moved(old: Placement, new: Placement) -> Bool[Array, ""]:
    shift = inverse(new.factor) @ (new.centre - old.centre)
    stretch = jnp.log(jnp.diag(new.factor) / jnp.diag(old.factor))
    return jnp.any((jnp.abs(shift) > 0.7) | (jnp.abs(stretch) > 0.3))
