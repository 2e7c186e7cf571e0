"""One cell's marginal likelihood over all its modes, and its check by importance sampling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int

from mesokin.inference.likelihoods.mixed import integral
from mesokin.inference.likelihoods.mixed.cell import Cell
from mesokin.inference.likelihoods.mixed.integral import Integral
from mesokin.inference.likelihoods.mixed.modes import (
    STAYED,
    Mode,
    Modes,
    hops,
    innovations,
    modes_of,
)
from mesokin.inference.likelihoods.mixed.rules import Rule, first_sample, ladder, table
from mesokin.inference.likelihoods.residuals import when
from mesokin.network.named import Named
from mesokin.process.status import Status, first_failure

# The error put down to a rule that does not settle in its place, whose derivative is rough.
_UNSETTLED = 0.1


class Choice(NamedTuple):
    """The place of a cell's rule in the ladder, and its own values at its modes, or NaN."""

    level: Int[Any, "*cells"]
    anchors: Float[Any, "*cells 2 names"]


class Checked(NamedTuple):
    """A cell's integral beside a larger sample, and the moments of its own values in that.

    Attributes:
        scores: Those of its best mode.
        hops: The starts that found a mode.
        anchors: Its own values at its modes.
        moved: Whether those are others than it was given.
    """

    error: Float[Any, "*cells"]
    status: Int[Any, "*cells"]
    scores: Float[Any, "*cells names"]
    hops: Bool[Any, "*cells hops"]
    anchors: Float[Any, "*cells 2 names"]
    moved: Bool[Any, "*cells"]
    mean: Named
    sd: Named


def _rule(names: int, rungs: int, level: Array) -> Rule:
    return Rule(*(jnp.asarray(x)[level] for x in table(names, rungs)))


def _total(modes: Modes, logs: Float[Array, "2 ..."]) -> Array:
    return special.logsumexp(jnp.where(modes.spare, -jnp.inf, logs))


def marginal(
    cell: Cell, choice: Choice, *, rungs: int, hops: Bool[Any, " hops"], checking: Any
) -> tuple[Integral, Float[Array, " values"]]:
    """With its residuals if it is `checking`."""
    fixed, names = cell.fixed(), len(cell.names)
    if not names:
        own = cell.read(jnp.zeros(0))
        status = first_failure(own.status, fixed.coarseness(jnp.zeros(0)))
        return Integral(own.log, status, own.roots), own.deviates
    modes = modes_of(fixed.read, jax.vmap(fixed.scores_at)(choice.anchors), hops)
    rule = _rule(names, rungs, choice.level)

    def about(mode: Mode) -> Integral:
        placed = integral.fitted(modes.share_of(fixed.read, mode), rule, mode)
        return integral.integral(modes.share_of(cell.read, mode), rule, mode, placed)

    logs, statuses, roots = modes.each(about)
    status = first_failure(*statuses, fixed.coarseness(modes.best.scores))
    residuals = when(checking, lambda: innovations(modes.best))
    return Integral(_total(modes, logs), status, roots[0]), residuals


def checked(cell: Cell, choice: Choice) -> Checked:
    """From every start. The sample has heavy tails, and more nodes than the chosen rule."""
    names, level = len(cell.names), choice.level
    every = np.ones(len(hops(names)[0]), bool)
    if not names:
        none, status = Named((), jnp.zeros(0)), cell.coarseness(jnp.zeros(0))
        return Checked(0.0, status, none.array, ~every, choice.anchors, False, none, none)
    rungs, anchors = len(ladder(names)), jax.vmap(cell.scores_at)(choice.anchors)
    modes = modes_of(cell.read, anchors, every, always=True)
    rule = _rule(names, rungs - 1, level)
    sample = _rule(names, rungs, jnp.maximum(level + 1, first_sample(names)))

    def about(mode: Mode) -> tuple[Array, ...]:
        read = modes.share_of(cell.read, mode)

        def node(scores: Array) -> tuple[Array, Array]:
            found, own = read(scores), cell.own_values(scores)[0].array
            return jnp.where(found.status == Status.OK, found.log, -jnp.inf), jnp.nan_to_num(own)

        placed = integral.fitted(read, rule, mode)
        place = placed.placement
        logs, own = integral.at_nodes(node, integral.scores_of(sample, place), sample.spare)
        rough = integral.log_integral(rule, place, placed.logs)
        fine = integral.log_integral(sample, place, logs)
        status = integral.failure(rule, mode, placed)
        return rough, fine, ~placed.matched, status, integral.shares(sample, logs), own

    rough, fine, unsettled, statuses, shares, own = modes.each(about)
    parts = jax.nn.softmax(jnp.where(modes.spare, -jnp.inf, fine))
    error = jnp.abs(_total(modes, rough) - _total(modes, fine)) + _UNSETTLED * parts @ unsettled
    weights, own = (parts[:, None] * shares).ravel(), own.reshape(-1, names)
    mean = weights @ own
    sd = jnp.sqrt(weights @ jnp.where(weights[:, None] > 0, own - mean, 0.0) ** 2)
    status = first_failure(*statuses, cell.coarseness(modes.best.scores))
    moments = (Named(cell.names, x) for x in (mean, sd))
    scores = jnp.where(modes.spare[:, None], jnp.nan, modes.both.scores)
    near = jnp.abs(scores[:, None] - anchors).max(axis=2) < STAYED / 2
    moved = jnp.any(~modes.spare & ~near.any(axis=1))
    found = jax.vmap(lambda x: cell.own_values(x)[0].array)(scores)
    return Checked(error, status, scores[0], modes.hops, found, moved, *moments)
