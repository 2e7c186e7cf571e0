"""One cell of an experiment with time courses, as a function of its own values."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values, with_values
from mesokin.inference.likelihoods.mixed.modes import Reading, Scores
from mesokin.inference.likelihoods.start import Own
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.noise.stepping import Euler, Substeps
from mesokin.numerics.gaussian import with_slope
from mesokin.numerics.linalg import inverse
from mesokin.numerics.product import product
from mesokin.observation.data import Data
from mesokin.process.population import draw_own
from mesokin.process.quadrature import at_scores
from mesokin.process.status import Status

# Enough to go eight sds from the centre and then gain every digit.
_INVERSIONS = 14


class Cell(eqx.Module):
    """An experiment's `condition` with the data of one individual, at the population's `values`.

    Attributes:
        properties: The parameters that a column gives for it.
    """

    condition: Condition
    values: Values
    properties: dict[str, Array]

    @classmethod
    def of(cls, condition: Condition, values: Values, data: Data, properties: Any) -> Self:
        """`data` is a row of the experiment's, and `properties` pairs names with columns."""
        data = Data(data.ts, data.values, replicates=data.replicates)
        term = dataclasses.replace(condition.term, data=data)
        if not isinstance(term, TimeSeriesTerm):
            ts = lax.cummax(jnp.maximum(jnp.nan_to_num(data.ts), 0.0))
            places = jnp.where(data.ts < 0, 0, jnp.arange(len(ts)) + term.wiring.baseline)
            term = dataclasses.replace(term, ts=ts, places=places)
        plain = Condition(
            term, condition.model, condition.observation, condition.rule, condition.held
        )
        return cls(plain, values, {name: jnp.nanmax(data[column]) for name, column in properties})

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.condition.model.structure.varied)

    def fixed(self) -> Self:
        """Without derivatives, so that its loops need not be reversible."""
        cell = jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x, self)
        steps = getattr(cell.condition.term, "substeps", None)
        if not isinstance(steps, Substeps | Euler):
            return cell
        return cell._with_term(substeps=steps.fixed().flexible())

    def _with_term(self, **fields: Any) -> Self:
        term = dataclasses.replace(self.condition.term, **fields)
        return dataclasses.replace(self, condition=dataclasses.replace(self.condition, term=term))

    def own_values(self, scores: Scores) -> tuple[Named, Float[Array, ""]]:
        """With the log-density of the scores, but for its constant."""
        net = with_values(self.condition.model, self.values, self.condition.held)
        values, log_factor = at_scores(self._measured(net), dict(Named(self.names, scores)))
        own = Named(self.names, jnp.array([values[name] for name in self.names]))
        return own, log_factor - scores @ scores / 2

    def scores_at(self, values: Float[Array, " names"]) -> Scores:
        """The inverse of `own_values`, by Newton's method."""

        def improve(_: int, scores: Scores) -> Scores:
            own, slopes = with_slope(lambda x: self.own_values(x)[0].array, scores)
            return scores + jnp.clip(product(inverse(slopes), values - own), -1.0, 1.0)

        return lax.fori_loop(0, _INVERSIONS, improve, jnp.zeros_like(values))

    def _measured(self, net: Network) -> Network:
        return net.set(self.properties) if self.properties else net

    def _given(self, find: Any) -> Own:
        def own(net: Network) -> Network:
            values = find(net := self._measured(net))
            return net.set({name: values[name] for name in self.names if name in values})

        return own

    def own(self, scores: Scores) -> Own:
        return self._given(lambda net: at_scores(net, dict(Named(self.names, scores)))[0])

    def at(self, scores: Scores) -> Condition:
        return self.condition.of_one_cell(self.values, self.own(scores))

    def read(self, scores: Scores) -> Reading:
        filters = isinstance(self.condition.term, TimeSeriesTerm)
        cell = self._with_term(checked=False) if filters else self
        outcome = cell.at(scores).evaluate({}, jax.random.key(0), checking=True)
        return Reading(
            outcome.log_likelihood + self.own_values(scores)[1],
            outcome.status,
            jnp.concatenate([x.ravel() for x in outcome.roots]),
            jnp.nan_to_num(outcome.residuals.deviates.ravel()),
        )

    def coarseness(self, scores: Scores) -> Int[Array, ""]:
        """A status that tells whether a filter's sub-steps suffice, which a reading does not."""
        if not isinstance(self.condition.term, TimeSeriesTerm):
            return jnp.int32(Status.OK)
        return self.at(scores).evaluate({}, jax.random.key(0)).status

    def sample(self, key: PRNGKeyArray, **options: Any) -> Data:
        """The data of a new cell."""
        first, second = jax.random.split(key)
        own = self._given(lambda net: draw_own(net, first)[0])
        return self.condition.of_one_cell(self.values, own).sample({}, second, **options)
