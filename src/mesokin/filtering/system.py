"""One individual's model, with the estimated parameters as further coordinates of its state."""

from collections.abc import Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.filtering.individuals import DataRow
from mesokin.filtering.priors import Bounds, prior_moments
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import Split
from mesokin.network.named import Named
from mesokin.noise.sde import Sde
from mesokin.noise.stepping import FixedSteps
from mesokin.noise.transition import GaussianTransition
from mesokin.numerics.gaussian import Affine, Gaussian, join, with_slope
from mesokin.numerics.product import product
from mesokin.observation.measurement import log_term
from mesokin.process.schedule import Schedule

Point = Float[Array, " size"]
Readings = Float[Array, " observables"]


class System(eqx.Module):
    """What a filter asks of a model, at points z = (state, estimated or `carried` parameters).

    Attributes:
        split: The coordinates' roles. A parameter that is not linear is held within its `bounds`.
        carried: The assigned parameters, if they differ between particles and have no `schedule`.
        rough: Whether to treat all measurement noise as normal, which is enough to judge sub-steps.
    """

    problem: FilterProblem
    sde: Sde
    schedule: Schedule | None
    steps: FixedSteps
    bounds: tuple[Bounds, ...]
    split: Split = eqx.field(static=True)
    carried: tuple[str, ...] = eqx.field(static=True)
    rough: bool = eqx.field(static=True)

    @property
    def states(self) -> int:
        return len(self.problem.states)

    @property
    def size(self) -> int:
        return self.states + len(self.problem.estimated) + len(self.carried)

    @property
    def transition(self) -> GaussianTransition:
        sizes = self.states, self.size
        return GaussianTransition(self.sde, self.schedule, self.steps, *sizes, self._of_model)

    def places(self, names: Collection[str]) -> np.ndarray:
        """Which coordinates are among `names`."""
        return np.flatnonzero([k in names for k in (*self.problem.states, *self.problem.estimated)])

    def _estimates(self, theta: Array) -> dict[str, Array]:
        return {
            name: theta[i] if name in self.split.linear else self.bounds[i].value(theta[i])
            for i, name in enumerate(self.problem.estimated)
        }

    def _of_model(self, theta: Array) -> dict[str, Array]:
        own = self.problem.observation.parameters
        return {name: value for name, value in self._estimates(theta).items() if name not in own}

    def prior(self) -> Gaussian:
        """Of the estimated parameters."""
        pairs = zip(self.problem.estimated, self.problem.priors, strict=True)
        moments = [prior_moments(prior, name in self.split.linear) for name, prior in pairs]
        mean, variance = jnp.array(moments, float).reshape(-1, 2).T
        return Gaussian(mean, jnp.diag(variance))

    def initial(self, theta: Gaussian) -> Gaussian:
        """Of all coordinates at t = 0, given the distribution of the estimated parameters."""

        def start(theta: Array) -> Gaussian:
            return self.sde.set(self._of_model(theta)).initial(self.problem.start)

        if not self.problem.estimated:
            return start(theta.mean)
        mean, slope = with_slope(lambda theta: start(theta).mean, theta.mean)
        state = Affine(mean, slope, start(theta.mean).covariance)
        return join(theta, state, np.arange(len(theta.mean)), slice(None))

    def _scope(self, z: Point, row: DataRow) -> Mapping[str, Any]:
        """The model's names at the end of a row, after any events there."""
        sde, state = self.transition.at(z, row.leg.end, row.leg.following)
        if self.carried:
            state = state.changed(parameters=Named(self.carried, z[self.states :]))
        return sde.scope(state)

    def _signals(self, z: Point, row: DataRow, covariates: Array) -> tuple[Readings, Readings]:
        observation, estimates = self.problem.observation, self._estimates(z[self.states :])
        if own := {name: estimates[name] for name in observation.parameters if name in estimates}:
            observation = observation.set(own)
        columns = Named([name for name, _ in self.problem.wiring.covariates], covariates)
        return observation.evaluate(columns, self._scope(z, row))

    def _row_signals(self, z: Point, row: DataRow) -> tuple[Readings, Readings]:
        # NaN must go before any arithmetic, or it would reach the gradients.
        return self._signals(z, row, jnp.nan_to_num(row.covariates, nan=1.0))

    def _has(self, *noises: str) -> Bool[np.ndarray, " observables"]:
        return self.problem.observation.measurement.has(*noises)

    def measured(self, row: DataRow) -> tuple[Readings, Bool[Array, " observables"]]:
        """The data on the scale of `expected`, and which of them get the Kalman update."""
        y = jnp.where(row.present, row.measured, 1.0)
        if self.rough:
            return y, row.present
        y = self.problem.observation.measurement.scaled(y)
        return y, row.present & self._has("normal", "lognormal")

    def expected(self, z: Point, row: DataRow) -> tuple[Readings, Readings]:
        """The mean and variance of the data at `z`, of the logarithm if they are log-normal."""
        signal, spread = self._row_signals(z, row)
        signal = jnp.where(row.present, signal, 1.0)
        spread = jnp.where(row.present, jnp.where(spread < 0, jnp.nan, spread), 0.0)
        if not self.rough:
            return self.problem.observation.measurement.moments(signal, spread)
        y, mean = self.measured(row)[0], jnp.where(self._has("binomial"), signal * spread, signal)
        variance = jnp.where(self._has("lognormal"), y * spread, spread) ** 2
        return mean, jnp.where(self._has("poisson", "binomial"), y + 1, variance)

    def log_weight(self, z: Point, row: DataRow) -> Float[Array, ""]:
        """The part of the data's log-density that the Kalman update leaves out."""
        total = jnp.zeros(())
        if self.rough or self._has("normal").all():
            return total
        signals, spreads = self._row_signals(z, row)
        for j, channel in enumerate(self.problem.observation.channels):
            y, signal = jnp.where(row.present[j], row.measured[j], 1.0), signals[j]
            if channel.noise != "normal":
                total += jnp.where(
                    row.present[j], log_term(channel.noise, y, signal, spreads[j]), 0
                )
        return total

    def reading(self, z: Point, row: DataRow, reference: Point | None = None) -> Affine:
        """The data as a function of the state near `z`, with slope and noise at any `reference`."""
        at = z if reference is None else reference
        slope, variance = jax.jacfwd(self.expected, has_aux=True)(at, row)
        return Affine(self.expected(z, row)[0], slope, jnp.diag(variance))

    def read(self, x: Gaussian, row: DataRow) -> tuple[Array, Array]:
        """The means and variances of the outputs, and then of the noiseless observables."""

        def values(z: Point) -> Array:
            scope = self._scope(z, row)
            estimates = self._estimates(z[self.states :])
            outputs = [estimates[k] if k in estimates else scope[k] for k in self.problem.outputs]
            signal, spread = self._signals(z, row, row.covariates)
            signal = signal * jnp.where(self._has("binomial"), spread, 1.0)
            return jnp.concatenate([jnp.array(outputs, float), signal])

        x = x.part(slice(self.size))
        mean, slope = with_slope(values, x.mean)
        variance = jnp.sum(product(slope, x.covariance) * slope, axis=1)
        return mean, jnp.where(variance < 0, 0 * variance, variance)
