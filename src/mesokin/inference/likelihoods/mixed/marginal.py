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
from mesokin.inference.likelihoods.mixed.modes import Mode, Modes, hops, innovations, modes_of
from mesokin.inference.likelihoods.mixed.rules import Rule, first_sample, ladder, table
from mesokin.inference.likelihoods.residuals import when
from mesokin.network.named import Named
from mesokin.process.status import Status, first_failure

# The error put down to a rule that does not settle in its place, whose derivative is rough.
_UNSETTLED = 0.1


class Checked(NamedTuple):
    """A cell's integral beside a larger sample, and the moments of its own values in that.

    Attributes:
        scores: Those of its best mode.
        hops: The starts that found a mode.
    """

    error: Float[Any, "*cells"]
    status: Int[Any, "*cells"]
    scores: Float[Any, "*cells names"]
    hops: Bool[Any, "*cells hops"]
    mean: Named
    sd: Named


def _rule(names: int, rungs: int, level: Array) -> Rule:
    return Rule(*(jnp.asarray(x)[level] for x in table(names, rungs)))


def _total(modes: Modes, logs: Float[Array, "2 ..."]) -> Array:
    return special.logsumexp(jnp.where(modes.spare, -jnp.inf, logs))


def marginal(
    cell: Cell, level: Int[Array, ""], *, rungs: int, hops: Bool[Any, " hops"], checking: Any
) -> tuple[Integral, Float[Array, " values"]]:
    """By the rule at this `level`, and with its residuals if it is `checking`."""
    fixed, names = cell.fixed(), len(cell.names)
    if not names:
        own = cell.read(jnp.zeros(0))
        status = first_failure(own.status, fixed.coarseness(jnp.zeros(0)))
        return Integral(own.log, status, own.roots), own.deviates
    rule, modes = _rule(names, rungs, level), modes_of(fixed.read, names, hops)

    def about(mode: Mode) -> Integral:
        placed = integral.fitted(modes.share_of(fixed.read, mode), rule, mode)
        return integral.integral(modes.share_of(cell.read, mode), rule, mode, placed)

    logs, statuses, roots = modes.each(about)
    status = first_failure(*statuses, fixed.coarseness(modes.best.scores))
    residuals = when(checking, lambda: innovations(modes.best))
    return Integral(_total(modes, logs), status, roots[0]), residuals


def checked(cell: Cell, level: Int[Array, ""]) -> Checked:
    """From every start. The sample has heavy tails, and more nodes than the rule at this level."""
    if not (names := len(cell.names)):
        nothing, status = Named((), jnp.zeros(0)), cell.coarseness(jnp.zeros(0))
        return Checked(jnp.zeros(()), status, nothing.array, jnp.zeros(4, bool), nothing, nothing)
    rungs, modes = (
        len(ladder(names)),
        modes_of(cell.read, names, np.ones(len(hops(names)[0]), bool)),
    )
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
    return Checked(error, status, modes.best.scores, modes.hops, *moments)
