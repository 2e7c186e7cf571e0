"""One individual's model, with the estimated parameters as further coordinates of its state."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.filtering.dynamics import Dynamics, FunctionDynamics, NetworkDynamics, SlowDynamics
from mesokin.filtering.priors import Bounds, bounds_of, prior_moments
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.rows import Row
from mesokin.filtering.split import Split
from mesokin.network.named import Named
from mesokin.noise.reduction import reduction
from mesokin.numerics.gaussian import Affine, Gaussian, join, propagate, with_slope
from mesokin.observation.measurement import log_term
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import column_input
from mesokin.process.state_space import StateSpace

Point = Float[Array, " size"]
Readings = Float[Array, " observables"]


class System(eqx.Module):
    """What a filter asks of a model, at points z = (state, estimated parameters).

    Attributes:
        split: The coordinates' roles. A parameter that is not linear is held within its `bounds`.
        rough: Whether to treat all measurement noise as normal, which is enough to judge sub-steps.
    """

    problem: FilterProblem
    dynamics: Dynamics
    bounds: tuple[Bounds, ...]
    split: Split = eqx.field(static=True)
    rough: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        problem: FilterProblem,
        ts: Array,
        columns: Named,
        split: Split,
        fast: tuple,
        rough: bool,
    ) -> "System":
        """For the individual with these times and columns."""
        model = problem.model
        if isinstance(model, StateSpace):
            dynamics, kinds = FunctionDynamics(model, {}), {}
        else:
            parts = (model, model.kinetics(), problem.process_noise)
            dynamics = (
                SlowDynamics(*parts, reduction(model.structure, "ssLNA", fast, False))
                if fast
                else NetworkDynamics(*parts)
            )
            kinds = {name: course.kind for name, course in model.inputs.items()}
        inputs = {
            name: column_input(ts, columns[column], kinds.get(name, "linear"))
            for name, column in problem.wiring.inputs
        }
        return cls(
            problem, dynamics.set(inputs), tuple(map(bounds_of, problem.priors)), split, rough
        )

    @property
    def states(self) -> int:
        return len(self.problem.states)

    @property
    def size(self) -> int:
        return self.states + len(self.problem.estimated)

    def places(self, names: tuple[str, ...]) -> np.ndarray:
        """Which coordinates are among `names`."""
        return np.flatnonzero([k in names for k in (*self.problem.states, *self.problem.estimated)])

    def _estimates(self, theta: Array) -> dict[str, Array]:
        return {
            name: theta[i] if name in self.split.linear else self.bounds[i].value(theta[i])
            for i, name in enumerate(self.problem.estimated)
        }

    def at(self, theta: Array) -> tuple[Dynamics, Observation]:
        """The model and the observation with the estimated parameters at these coordinates."""
        values, observation = self._estimates(theta), self.problem.observation
        own = {name: values.pop(name) for name in observation.parameters if name in values}
        return self.dynamics.set(values), observation.set(own) if own else observation

    def prior(self) -> Gaussian:
        """Of the estimated parameters."""
        pairs = zip(self.problem.estimated, self.problem.priors, strict=True)
        moments = [prior_moments(prior, name in self.split.linear) for name, prior in pairs]
        mean, variance = jnp.array(moments, float).reshape(-1, 2).T
        return Gaussian(mean, jnp.diag(variance))

    def initial(self, theta: Gaussian) -> Gaussian:
        """Of all coordinates at t = 0, given the distribution of the estimated parameters."""

        def start(theta: Array) -> Gaussian:
            return self.at(theta)[0].initial(self.problem.start)

        if not self.problem.estimated:
            return start(theta.mean)
        mean, slope = with_slope(lambda theta: start(theta).mean, theta.mean)
        state = Affine(mean, slope, start(theta.mean).covariance)
        return join(theta, state, np.arange(len(theta.mean)), slice(None))

    def _padded(self, x: Array) -> Array:
        return jnp.pad(x, (0, self.size - self.states)) if self.problem.estimated else x

    def drift(self, z: Point, t: Array) -> Point:
        return self._padded(self.at(z[self.states :])[0].drift(z[: self.states], t))

    def diffusion(self, z: Point, t: Array) -> Float[Array, "size size"]:
        return self._padded(self.at(z[self.states :])[0].diffusion(z[: self.states], t))

    def settle(self, x: Gaussian, t: Array) -> Gaussian:
        """With any fast species following the slow ones, and fluctuating on their own."""
        if not isinstance(self.dynamics, SlowDynamics):
            return x

        def slow(z: Point) -> SlowDynamics:
            dynamics = self.at(z[self.states :])[0]
            assert isinstance(dynamics, SlowDynamics)
            return dynamics

        mean, slope = with_slope(
            lambda z: z.at[: self.states].set(slow(z).settle(z[: self.states], t)),
            x.mean[: self.size],
        )
        noise = self._padded(slow(mean).fast_noise(mean[: self.states], t))
        return propagate(x, Affine(mean, slope, noise))

    def _signals(self, z: Point, t: Array, covariates: Array) -> tuple[Readings, Readings]:
        dynamics, observation = self.at(z[self.states :])
        columns = Named([name for name, _ in self.problem.wiring.covariates], covariates)
        return observation.evaluate(columns, dynamics.scope(z[: self.states], t))

    def _row_signals(self, z: Point, row: Row) -> tuple[Readings, Readings]:
        # NaN must go before any arithmetic, or it would reach the gradients.
        return self._signals(z, row.end, jnp.nan_to_num(row.covariates, nan=1.0))

    def _has(self, *noises: str) -> Bool[np.ndarray, " observables"]:
        return self.problem.observation.measurement.has(*noises)

    def measured(self, row: Row) -> tuple[Readings, Bool[Array, " observables"]]:
        """The data on the scale of `expected`, and which of them get the Kalman update."""
        y = jnp.where(row.present, row.measured, 1.0)
        if self.rough:
            return y, row.present
        y = self.problem.observation.measurement.scaled(y)
        return y, row.present & self._has("normal", "lognormal")

    def expected(self, z: Point, row: Row) -> tuple[Readings, Readings]:
        """The mean and variance of the data at `z`, of the logarithm if they are log-normal."""
        signal, spread = self._row_signals(z, row)
        signal = jnp.where(row.present, signal, 1.0)
        spread = jnp.where(row.present, jnp.where(spread < 0, jnp.nan, spread), 0.0)
        if not self.rough:
            return self.problem.observation.measurement.moments(signal, spread)
        y, mean = self.measured(row)[0], jnp.where(self._has("binomial"), signal * spread, signal)
        variance = jnp.where(self._has("lognormal"), y * spread, spread) ** 2
        return mean, jnp.where(self._has("poisson", "binomial"), y + 1, variance)

    def log_weight(self, z: Point, row: Row) -> Float[Array, ""]:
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

    def read(self, x: Gaussian, row: Row) -> tuple[Array, Array]:
        """The means and variances of the outputs, and then of the noiseless observables."""

        def values(z: Point) -> Array:
            scope = self.at(z[self.states :])[0].scope(z[: self.states], row.end)
            estimates = self._estimates(z[self.states :])
            outputs = [estimates[k] if k in estimates else scope[k] for k in self.problem.outputs]
            signal, spread = self._signals(z, row.end, row.covariates)
            signal = signal * jnp.where(self._has("binomial"), spread, 1.0)
            return jnp.concatenate([jnp.array(outputs, float), signal])

        x = x.part(slice(self.size))
        mean, slope = with_slope(values, x.mean)
        variance = jnp.sum((slope @ x.covariance) * slope, axis=1)
        return mean, jnp.where(variance < 0, 0 * variance, variance)
