"""Single-cell time courses: the likelihood of a filter."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.filter import Filter
from mesokin.filtering.likelihood import filter_likelihood
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.particle.rbpf import RBPF
from mesokin.filtering.problem import FilterProblem, runs_in_turn, shared_shape
from mesokin.filtering.result import Filtered
from mesokin.filtering.run import solve
from mesokin.filtering.substeps import steps_for
from mesokin.inference.likelihoods.linear_noise import LNA, SSLNA
from mesokin.inference.likelihoods.master_equation import FiniteStateProjection
from mesokin.inference.likelihoods.residuals import Residuals
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.inference.likelihoods.term import (
    ForwardModel,
    LikelihoodTerm,
    Outcome,
    Setting,
    scatter_root,
)
from mesokin.network.division import AGE
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.state import Regime, State
from mesokin.noise.stepping import Euler, FixedSteps, Substeps
from mesokin.observation.data import Data
from mesokin.observation.padding import padded_courses, round_size
from mesokin.process.population import Population
from mesokin.process.stages import Stages

# The Fisher information is the mean square of the scores of this many simulated individuals.
SIMULATED_CELLS = 2000
# Room for the fast species that a slow-scale filter leaves out.
_DOUBLINGS_FOR_FAST = 24


class TimeSeriesTerm(LikelihoodTerm):
    """`substeps` are those `given` by the user, or else the most that any setting has needed.

    Attributes:
        own_noise: Whether the model is a network with the noise of its reactions.
        states: How many the model has.
        stages: Those of each gamma delay.
        checked: Whether each evaluation tests its sub-steps.
    """

    process_noise: Float[Array, "states states"] | None
    method: Filter = eqx.field(static=True)
    substeps: Any
    given: Any = eqx.field(static=True)
    own_noise: bool = eqx.field(static=True)
    states: int = eqx.field(static=True)
    stages: Stages = eqx.field(static=True, default=None)
    checked: bool = eqx.field(static=True, default=True)

    follows_cells: ClassVar[bool] = True

    @classmethod
    def of(cls, problem: FilterProblem, method: Filter, substeps: Any) -> Self:
        noise = problem.process_noise
        own_noise = isinstance(problem.model, Network) and noise is None
        sizes = len(problem.states), problem.stages
        return cls(problem.data, problem.wiring, noise, method, None, substeps, own_noise, *sizes)

    @property
    def random(self) -> bool:
        return self.method.random

    @property
    def approximate(self) -> bool:
        return self.own_noise and not self.method.exact

    @property
    def title(self) -> str:
        return type(self.method).__name__

    def at_equilibrium(self, net: Network) -> ForwardModel:
        if not self.own_noise:
            raise ModelError(
                "a stationary start needs a network with its own noise: give a distribution"
            )
        if self.method.exact:
            return FiniteStateProjection().at_equilibrium(net)
        fast = self.method.fast_species
        return (SSLNA(fast) if fast else LNA()).at_equilibrium(net)

    def _problem(
        self, setting: Setting, key: PRNGKeyArray | None, data: Data, exact: bool = False
    ) -> FilterProblem:
        model, observation, start = setting
        noise = self.process_noise
        problem = FilterProblem(
            model, observation, data, key, Population.of(None), noise, (), (), self.wiring
        )
        return problem.starting(start, exact or self.method.exact, self.stages)

    def run(self, setting: Setting, key: PRNGKeyArray, data: Data | None = None) -> Filtered:
        problem = self._problem(setting, key, self.data if data is None else data)
        return solve(problem, self.method, self.substeps)

    def chosen(self, setting: Setting) -> Self:
        problem = self._problem(setting, None, self.data)
        steps = steps_for(self.method.plan(problem), problem, self.given)
        if isinstance(steps, Substeps) and self.given is None:
            # In coarse steps, so that similar data share a compilation.
            steps = dataclasses.replace(steps, doublings=4 * math.ceil(steps.doublings / 4))
            steps = steps.covering(self.substeps or steps)
        return dataclasses.replace(self, substeps=steps)

    def review(self, setting: Setting, key: PRNGKeyArray) -> None:
        if self.random or self.method.fast_species:
            self.run(setting, key)

    def padded(self) -> Self:
        shape = tuple(map(round_size, self.data.ts.shape))
        return dataclasses.replace(self, data=padded_courses(self.data, shape))

    def flexible(self) -> Self:
        if self.random or not isinstance(self.substeps, Substeps | Euler):
            return self
        shape = shared_shape(self.data.ts.shape, runs_in_turn(self.states))
        data, steps = padded_courses(self.data, shape), self.substeps.fixed().flexible()
        return dataclasses.replace(self, data=data, substeps=steps)

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        problem, steps = self._problem(setting, key, self.data), self.substeps
        if not isinstance(steps, FixedSteps):
            steps = steps.fixed() if steps else FixedSteps()
        found = filter_likelihood(self.method.plan(problem), problem, steps, self.checked)
        pointwise, roots, residuals = (
            (jnp.atleast_2d(jnp.nan_to_num(found.terms)),),
            found.roots,
            None,
        )
        if roots and problem.mixes(self.method.exact):
            # The innovations of one node know nothing of the spread of the cells.
            terms = found.terms.reshape(1, -1)
            roots = (scatter_root(jnp.nan_to_num(terms), 1.0 * ~jnp.isnan(terms)),)
        elif roots:
            residuals = functools.partial(Residuals, self.data.ts, found.deviates)
        return Outcome(found.totals.sum(), found.status, pointwise, roots, residuals)

    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        return dict(self.run(setting, key).residuals)

    def sample(self, setting: Setting, key: PRNGKeyArray, exact: bool = False) -> Data:
        """With no data to weigh it, the one particle of a filter is a simulated individual."""
        first, second = jax.random.split(key)
        method, steps = RBPF(1, sampled="all", adapted=False), self.substeps
        varied = isinstance(setting.model, Network) and setting.model.structure.varied
        if exact or self.method.exact or varied:
            method, steps = JumpFilter(1), None
        elif self.method.fast_species and isinstance(steps, Substeps):
            steps = dataclasses.replace(steps, doublings=steps.doublings + _DOUBLINGS_FOR_FAST)
        (model, observation, _), rows = setting, DataRows(self.data, self.wiring)
        problem = self._problem(setting, first, rows.filled(jnp.nan), method.exact)
        paths = solve(problem, method, steps).mean
        paths = paths.like(paths.array.reshape(self.data.ts.size, -1))
        inputs = dict(self.wiring.inputs)

        def row(t: Array, values: Named, driven: Named, covariates: Array) -> tuple[Array, Array]:
            if isinstance(model, Network):
                own = [k for k in (*problem.carried, AGE) if k in values]
                regime = Regime({**values.select(own), **driven})
                scope = model.kinetics().scope(State(t, values.select(model.species), regime))
            else:
                scope = Scope((values, {"t": t}, driven, model.parameters), {})
            return rows.signals(observation, scope, covariates)

        driven = Named(tuple(inputs), rows.columns(tuple(inputs.values())))
        signal, spread = jax.vmap(row)(rows.times, paths, driven, rows.covariates)
        return rows.filled(observation.measurement.draw(second, signal, spread))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        if self.random:
            raise ModelError(
                "the Fisher information of time courses needs a likelihood without Monte Carlo "
                "noise: use method=EKF() or UKF()"
            )
        repeats = -(-SIMULATED_CELLS // len(self.data.individuals or [None]))

        def repeat(key: PRNGKeyArray) -> Array:
            data = self.sample(lax.stop_gradient(setting), key)
            return self.run(setting, key, data).log_likelihoods

        return lax.map(repeat, jax.random.split(key, repeats)).ravel() / repeats**0.5
