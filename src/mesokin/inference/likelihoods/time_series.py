"""Single-cell time courses: the likelihood of a filter."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.filter import Filter
from mesokin.filtering.kalman import EKF
from mesokin.filtering.particle.cloud import ParticleFilter
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.particle.rbpf import RBPF
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.result import Filtered
from mesokin.filtering.run import solve, substeps_for
from mesokin.inference.likelihoods.rows import columns, filled, signals
from mesokin.inference.likelihoods.term import LikelihoodTerm, Outcome, Setting
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.state import Regime, State
from mesokin.noise.stepping import Substeps
from mesokin.observation.data import Data
from mesokin.observation.wiring import Wiring
from mesokin.process.population import Population

# The Fisher information is the mean square of the scores of this many simulated individuals.
_SIMULATED = 2000
# Room for the fast species that a slow-scale filter leaves out.
_DOUBLINGS_FOR_FAST = 24


class TimeSeriesTerm(LikelihoodTerm):
    """`substeps` are the user's if they are `given`, and else the most that any setting needed."""

    data: Data
    process_noise: Float[Array, "states states"] | None
    wiring: Wiring = eqx.field(static=True)
    method: Filter = eqx.field(static=True)
    substeps: Any = eqx.field(static=True)
    given: bool = eqx.field(static=True)
    langevin: bool = eqx.field(static=True)

    @property
    def random(self) -> bool:
        return isinstance(self.method, ParticleFilter)

    @property
    def approximate(self) -> bool:
        return self.langevin and not isinstance(self.method, JumpFilter)

    @property
    def title(self) -> str:
        return type(self.method).__name__

    @property
    def baseline(self) -> bool:
        return self.wiring.baseline

    @property
    def driven(self) -> dict[str, str]:
        return dict(self.wiring.inputs)

    def _problem(self, setting: Setting, key: PRNGKeyArray | None, data: Data) -> FilterProblem:
        model, observation, start = setting
        noise = self.process_noise
        return FilterProblem(
            model, observation, data, key, Population.of(start), noise, (), (), self.wiring
        )

    def run(self, setting: Setting, key: PRNGKeyArray, data: Data | None = None) -> Filtered:
        problem = self._problem(setting, key, self.data if data is None else data)
        return solve(problem, self.method, self.substeps)

    @property
    def blank(self) -> Data:
        """The data without their measurements."""
        return filled(self.data, self.wiring, jnp.nan)

    def chosen(self, setting: Setting) -> Self:
        problem = self._problem(setting, None, self.data)
        steps = substeps_for(problem, self.method, self.substeps if self.given else None)
        if isinstance(steps, Substeps) and not self.given:
            # In coarse steps, so that similar data share a compilation.
            old = self.substeps or Substeps(1, 1)
            doublings = max(old.doublings, -(-steps.doublings // 4) * 4)
            steps = Substeps(max(old.count, steps.count), doublings)
        return dataclasses.replace(self, substeps=steps)

    def review(self, setting: Setting, key: PRNGKeyArray) -> None:
        if self.random or (isinstance(self.method, EKF) and self.method.fast):
            self.run(setting, key)

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        result = self.run(setting, key)
        terms = (jnp.atleast_2d(jnp.nan_to_num(result.terms)),) if self.approximate else ()
        return Outcome(result.log_likelihood, result.status, terms)

    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        return dict(self.run(setting, key).residuals)

    def sample(self, setting: Setting, key: PRNGKeyArray, exact: bool = False) -> Data:
        """With no data to weigh it, the one particle of a filter is a simulated individual."""
        first, second = jax.random.split(key)
        method, steps = RBPF(1, sampled="all", adapted=False), self.substeps
        if exact or isinstance(self.method, JumpFilter):
            method, steps = JumpFilter(1), None
        elif isinstance(self.method, EKF) and self.method.fast and isinstance(steps, Substeps):
            steps = Substeps(steps.count, steps.doublings + _DOUBLINGS_FOR_FAST)
        problem = self._problem(setting, first, self.blank)
        paths = solve(problem, method, steps).mean.select(problem.states).array
        model, wiring = setting.model, self.wiring

        def row(state: Array, t: Array, covariates: Array, inputs: Array) -> tuple[Array, Array]:
            values = Named(problem.states, state)
            driven = Named([name for name, _ in wiring.inputs], inputs)
            if isinstance(model, Network):
                scope = model.kinetics().scope(State(t, values, Regime(driven)))
            else:
                scope = Scope((values, {"t": t}, driven, model.parameters), {})
            return signals(setting.observation, wiring, covariates, scope)

        read = (
            tuple(column for _, column in pairs) for pairs in (wiring.covariates, wiring.inputs)
        )
        rows = (paths.reshape(self.data.ts.size, -1), self.data.ts.ravel())
        given = jax.vmap(row)(*rows, *(columns(self.data, names) for names in read))
        return filled(self.data, wiring, setting.observation.measurement.draw(second, *given))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        if self.random:
            raise ModelError(
                "the Fisher information of time courses needs a likelihood without Monte Carlo "
                "noise: use method=EKF() or UKF()"
            )
        repeats = -(-_SIMULATED // len(self.data.individuals or [None]))

        def repeat(key: PRNGKeyArray) -> Array:
            data = self.sample(lax.stop_gradient(setting), key)
            return self.run(setting, key, data).log_likelihoods

        return lax.map(repeat, jax.random.split(key, repeats)).ravel() / repeats**0.5
