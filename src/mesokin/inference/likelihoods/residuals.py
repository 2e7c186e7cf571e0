"""How far each measurement lies from what a likelihood expects of it, for the check of a fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float

from mesokin.observation.measurement import Measurement, Readings, log_term, matches

# A batch takes a table of this many rows by all the states.
_OUTCOMES_AT_ONCE = 256


class Residuals(NamedTuple):
    """Of one experiment, with NaN where nothing was measured. One of the last two is given.

    Attributes:
        deviates: The data less their prediction, in standard deviations.
        ranks: The model's chance of a smaller value, and of one that is no larger.
    """

    ts: Float[Any, "*cells times"]
    deviates: Float[Any, "*cells times observables"] | None = None
    ranks: Float[Any, "*cells times observables 2"] | None = None


def when(wanted: Bool[Array, ""] | bool | None, find: Callable[[], Any] | None) -> Any:
    """Residuals that share the program of a fit, and cost nothing in its other evaluations."""
    if wanted is None or find is None:
        return None
    if wanted is True:
        return find()
    traced, shapes = jax.make_jaxpr(find, return_shape=True)()
    nothing = [jnp.zeros(x.shape, x.dtype) for x in jax.tree.leaves(shapes)]
    inputs = lax.stop_gradient(traced.consts)
    found = lax.cond(wanted, lambda: jax.core.eval_jaxpr(traced.jaxpr, inputs), lambda: nothing)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def standardised(data: Any, measurement: Measurement, y: Array, *moments: Array) -> Residuals:
    """Of the rows `y` of the data. Their derivatives are those of the means alone."""
    mean, variance = moments[0], lax.stop_gradient(moments[1])
    deviates = (measurement.scaled(y) - mean) / jnp.sqrt(jnp.where(variance > 0, variance, jnp.nan))
    deviates = jnp.where(jnp.isnan(y), jnp.nan, deviates)
    return Residuals(data.ts, deviates.reshape(*data.ts.shape, -1))


def ranked(term: Any, measurement: Measurement, groups: Sequence[Any]) -> Residuals:
    """Of a `MasterEquationTerm`, from the distributions that it has solved for."""

    def outcome(row: tuple[Array, Array, Array]) -> Float[Array, "places 2 observables"]:
        found = 0.0
        for seen in groups:
            chances = jnp.nan_to_num(_cumulative(measurement, row[0], *seen.read(*row[1:])))
            found = seen.own(jnp.tensordot(seen.p, chances, 1), found)
        return jnp.asarray(found)

    table = lax.map(outcome, term.tally[:3], batch_size=_OUTCOMES_AT_ONCE)
    ranks = table[term.tally.outcomes, term.places].swapaxes(1, 2)
    ranks = jnp.where(jnp.isnan(term.rows.measured)[..., None], jnp.nan, ranks)
    return Residuals(term.data.ts, ranks=ranks.reshape(*term.data.ts.shape, -1, 2))


def _cumulative(
    measurement: Measurement, y: Array, signal: Readings, spread: Readings
) -> Float[Array, "states 2 observables"]:
    """In each state, the chance of measuring less than `y`, and that of measuring no more."""
    y, signal, columns = measurement.scaled(jnp.nan_to_num(y)), measurement.scaled(signal), []
    for j, noise in enumerate(measurement.noises):
        given = y[j], signal[:, j], spread[:, j]
        up_to, at = _counted(noise, *given) if noise in ("poisson", "binomial") else _normal(*given)
        columns.append(jnp.stack([up_to - at, up_to], axis=1))
    return jnp.stack(columns, axis=2)


def _normal(y: Array, mean: Array, sd: Array) -> tuple[Array, Array]:
    """The chances of no more than `y`, and of just `y`."""
    at = (sd == 0) & matches(y, mean)
    return jnp.where(sd == 0, at | (mean < y), special.ndtr((y - mean) / sd)), at


def _counted(noise: str, y: Array, signal: Array, spread: Array) -> tuple[Array, Array]:
    """Likewise for counting noise."""
    at = jnp.exp(log_term(noise, y, signal, spread))
    if noise == "poisson":
        return special.gammaincc(y + 1, jnp.maximum(signal, 0.0)), at
    missed = jnp.round(signal) - y
    return jnp.where(
        missed > 0, special.betainc(jnp.maximum(missed, 1), y + 1, 1 - spread), 1.0
    ), at
