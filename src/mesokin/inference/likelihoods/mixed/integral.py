"""One cell's likelihood, integrated over the normal scores of its own values.

A rule is laid over the Gaussian of Laplace's approximation about a mode. It is moved until it has
the mean and the covariance that it finds itself (Naylor and Smith 1982).
Unlike a mode, that place moves smoothly with the parameters where the likelihood
has kinks, as it has in an onset. Its derivative needs only first derivatives of the likelihood.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int

from mesokin.filtering.adaptive import Placement
from mesokin.filtering.loops import skipping
from mesokin.inference.likelihoods.mixed.modes import Mode, Read, Scores, repeated, with_slopes
from mesokin.inference.likelihoods.mixed.rules import Rule
from mesokin.numerics.linalg import inverse, psd_factor
from mesokin.numerics.product import product
from mesokin.process.status import Status, first_failure

Logs = Float[Array, " nodes"]

# In the rule's own sds: the mismatch from which on Newton's method serves, and at which it ends.
_NEAR, _MATCHED, _MOST_MATCHES = 0.3, 1e-4, 16
# Where one node has all the weight, this share of the variance is kept.
_KEPT = 0.1
# Nodes with so much weight may fail, as where a normal rate turns negative.
_NEGLIGIBLE = 1e-3


class Fitted(NamedTuple):
    """A rule in its place, and what its nodes read there.

    Attributes:
        mismatch: Between the moments that it has and those that it finds.
        newton: What turns a mismatch into the move that mends it.
    """

    placement: Placement
    logs: Logs
    slopes: Float[Array, "nodes names"]
    statuses: Int[Array, " nodes"]
    mismatch: Float[Array, " moves"]
    newton: Float[Array, "moves moves"]

    @property
    def matched(self) -> Bool[Array, ""]:
        return jnp.abs(self.mismatch).max() < _MATCHED


class Integral(NamedTuple):
    """The `roots` are those of an `Outcome`."""

    log: Float[Array, ""]
    status: Int[Array, ""]
    roots: Float[Array, " entries"]


def scores_of(rule: Rule, placement: Placement) -> Float[Array, "nodes names"]:
    return placement.centre + product(rule.nodes, placement.factor.T)


def at_nodes(read: Callable[[Scores], Any], scores: Array, spare: Bool[Any, " nodes"]) -> Any:
    """With zeros for those that are `spare`."""
    return _scan(lambda _, own: (None, read(own)), None, scores, spare)[1]


def _scan(step: Callable, carry: Any, scores: Array, spare: Bool[Any, " nodes"]) -> tuple:
    """A gradient keeps nothing of a node's solution."""
    unless_spare = jax.checkpoint(skipping(step, carry, scores), prevent_cse=False)
    return lax.scan(unless_spare, carry, (scores, spare))


def _terms(rule: Rule, logs: Logs) -> Logs:
    """The logarithm of each node's share in the integral, for a rule of unit size."""
    return logs + rule.log_weights + jnp.sum(rule.nodes**2, axis=1) / 2


def log_integral(rule: Rule, placement: Placement, logs: Logs) -> Float[Array, ""]:
    return special.logsumexp(_terms(rule, logs)) + jnp.log(jnp.diag(placement.factor)).sum()


def shares(rule: Rule, logs: Logs) -> Float[Array, " nodes"]:
    """The posterior's weight on each node."""
    return jax.nn.softmax(_terms(rule, logs))


def _moments(rule: Rule, logs: Logs) -> tuple[Scores, Float[Array, "names names"]]:
    """Of the posterior, in the rule's own coordinates."""
    weights = shares(rule, logs)
    mean = product(rule.nodes.T, weights)
    return mean, product(rule.nodes.T * weights, rule.nodes) - jnp.outer(mean, mean)


def _mismatch(rule: Rule, logs: Logs) -> Float[Array, " moves"]:
    """It is about the move that would mend it."""
    mean, covariance = _moments(rule, logs)
    unit = np.eye(len(mean))
    return jnp.append(mean, ((covariance - unit) / (1 + unit))[np.tril_indices(len(mean))])


def _moved(placement: Placement, move: Float[Array, " moves"]) -> Placement:
    """By a shift and then the triangle of a stretch, both in its own coordinates."""
    (centre, factor), size = placement, len(placement.centre)
    entries = np.eye(size * size)[:, np.ravel(np.tri(size, dtype=bool))]
    stretch = np.eye(size) + product(entries, move[size:]).reshape(size, size)
    return Placement(centre + product(factor, move[:size]), product(factor, stretch))


def _after(rule: Rule, placement: Placement, logs: Logs, slopes: Array, move: Array) -> Logs:
    """What the nodes would read after a small move."""
    change = scores_of(rule, _moved(placement, move)) - scores_of(rule, placement)
    return logs + jnp.sum(slopes * change, axis=1)


def fitted(read: Read, rule: Rule, mode: Mode) -> Fitted:
    """`read` must not carry a derivative."""

    def node(scores: Scores) -> tuple[Array, Array, Array]:
        found, slopes = with_slopes(read, scores)
        return jnp.where(found.status == Status.OK, found.log, -jnp.inf), slopes.log, found.status

    def improve(placement: Placement) -> tuple[Fitted, Placement]:
        logs, slopes, statuses = at_nodes(node, scores_of(rule, placement), rule.spare)
        mismatch = _mismatch(rule, logs)
        response = jax.jacfwd(lambda x: _mismatch(rule, _after(rule, placement, logs, slopes, x)))
        newton = -inverse(response(jnp.zeros_like(mismatch)))
        move, (mean, covariance) = product(newton, mismatch), _moments(rule, logs)
        stretch = psd_factor((1 - _KEPT) * covariance + _KEPT * np.eye(len(mean)))
        plain = jnp.append(mean, (stretch - np.eye(len(mean)))[np.tril_indices(len(mean))])
        near = jnp.abs(jnp.append(move, mismatch)).max() < _NEAR
        found = Fitted(placement, logs, slopes, statuses, mismatch, newton)
        return found, _moved(placement, jnp.where(near, move, plain))

    def going(found: Fitted, _: Placement) -> Array:
        return ~found.matched & jnp.isfinite(found.mismatch).all()

    laplace = Placement(mode.scores, psd_factor(mode.covariance))
    return repeated(improve, going, laplace, _MOST_MATCHES)[0]


def failure(rule: Rule, mode: Mode, found: Fitted) -> Int[Array, ""]:
    """A node at which the data are impossible only has no weight."""
    failed = (found.statuses != Status.OK) & (found.statuses != Status.IMPOSSIBLE_DATA)
    lost = jnp.where(failed, jnp.exp(rule.log_weights), 0.0)
    return first_failure(
        mode.reading.status, (lost.sum() > _NEGLIGIBLE, found.statuses[jnp.argmax(lost)])
    )


def integral(read: Read, rule: Rule, mode: Mode, found: Fitted) -> Integral:
    """With the derivatives that `read` carries, also through the place of the rule."""

    def node(_: Array, scores: Scores) -> tuple[Array, Array]:
        reading = read(scores)
        return reading.roots, reading.log

    # A failed node is left out, since its NaN would reach the gradient.
    unused = rule.spare | (found.statuses != Status.OK)
    # The mode comes last, since only its roots are wanted.
    scores = jnp.vstack([scores_of(rule, found.placement), mode.scores])
    roots, logs = _scan(node, mode.reading.roots, scores, jnp.append(unused, False))
    logs = jnp.where(unused, -jnp.inf, logs[:-1])
    # A rule that has not settled follows the mode, as Gauss and Newton would move that.
    shift = -product(mode.covariance, product(mode.slopes.roots.T, roots))
    along = product(inverse(found.placement.factor), shift - lax.stop_gradient(shift))
    following = jnp.pad(along, (0, len(found.mismatch) - len(along)))
    matching = product(jnp.where(found.matched, found.newton, 0.0), _mismatch(rule, logs))
    move = jnp.where(found.matched, matching, following)
    placement = _moved(found.placement, move)
    total = log_integral(rule, placement, _after(rule, found.placement, logs, found.slopes, move))
    # What is left of the information once the cell's own values have taken up their part. The
    # widths of the posterior hold half of what the cell tells of the population's spread.
    left, widths = roots + product(mode.slopes.roots, shift), jnp.diag(placement.factor)
    roots = jnp.concatenate([left, shift, jnp.log(widths) * _is_near_normal(found)])
    return Integral(total, failure(rule, mode, found), roots)


def _is_near_normal(found: Fitted) -> Bool[Array, ""]:
    return jnp.abs(found.newton - np.eye(len(found.newton))).max() < _NEAR
