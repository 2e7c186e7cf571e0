"""A weighted ensemble for a passage time, and the pilots that choose its horizon."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.master.condition import as_condition
from mesokin.network.draws import by_means
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network, kinetics_of
from mesokin.network.state import State
from mesokin.numerics.compiled import jit
from mesokin.process.status import raise_if_concrete
from mesokin.rare.estimator.problem import RareProblem, SideRuns
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision
from mesokin.rare.splitting.emphasis import emphasis
from mesokin.simulation.ensemble.problem import pose
from mesokin.simulation.simulate import simulate
from mesokin.switches.flux import Flux, Settling, measure
from mesokin.switches.waiting import Question

_PILOT_REPLICAS = 4
# The first horizon has time for so many firings or, if cells divide, for so many cycles.
_FIRST_FIRINGS, _FIRST_CYCLES = 100.0, 8
# The paths on the routes to the condition, for each that goes on exploring.
_FOCUS = 4.0
# The logarithm of a pilot's rate may change by its noise, within these limits.
_PILOT_CHANGE = (0.25, 0.7)
# A time this few horizons long is better waited for.
_FEW_HORIZONS = 2.0
# A reaction matters if this share of cells fire it before they pass, and the test for states that
# are filling can see it if the paths fired it so often.
_MATTERING_SHARE, _SEEN_FIRINGS = 0.02, 100.0
_TYPICAL_CELLS = 64


class WeightedEnsemble(eqx.Module):
    """Splitting, for a passage time that is too long to wait for and has too many states to solve.

    Args:
        horizon: For how long the ensemble is followed. Cells must settle in their state within a
            quarter of it. By default pilots choose it, and it doubles while they have not.
        splitting: How an earlier result spread its paths: `result.choice` holds it.
        queue: How many copies of a delayed step can be under way in one path. A plain call makes
            more room if it needs to.
    """

    horizon: Float[Any, ""] | float | None = None
    splitting: Settling | None = None
    queue: int = eqx.field(static=True, default=127, kw_only=True)

    def problem(self, question: Question) -> RareProblem:
        net, start, key, condition = question
        paths = pose(net, np.ones(1), key, 1, start, None)
        problem = RareProblem.of(paths, as_condition(net.structure, condition), self.queue)
        if self.splitting is not None and not self.splitting.suits(problem):
            raise ModelError(
                "this choice is for another network or condition: use WeightedEnsemble()"
            )
        return _until(problem, self.horizon)


def _until(problem: RareProblem, horizon: Any) -> RareProblem:
    ts = jnp.asarray(horizon, float)[None]
    return dataclasses.replace(problem, paths=problem.paths._replace(ts=ts))


class Trial(NamedTuple):
    """A choice, what its replicas showed, and the work of all trials so far."""

    choice: WeightedEnsemble
    flux: Flux
    work: float

    @property
    def horizon(self) -> float:
        assert self.choice.horizon is not None
        return float(self.choice.horizon)

    @property
    def least_work(self) -> float:
        """That of an estimate with this horizon."""
        return float(FEWEST_REPLICAS * self.flux.tally.work / self.flux.tally.runs)

    @property
    def is_brief(self) -> bool:
        """Whether most cells pass before they could have settled."""
        return bool(self.flux.log_time < np.log(_FEW_HORIZONS * self.horizon))

    def refined(self, factor: float) -> WeightedEnsemble:
        """With what these replicas learnt of the routes, and a horizon so many times as long."""
        horizon = np.float64(factor * self.horizon)
        splitting = _learnt(self.flux, horizon)
        return dataclasses.replace(self.choice, horizon=horizon, splitting=splitting)


@jit
def _learnt(flux: Flux, horizon: Float[Any, ""]) -> Settling:
    log_scale = jnp.minimum(flux.log_rate + jnp.log(horizon), 0.0)
    log_scale = jnp.where(jnp.isnan(log_scale), -np.inf, log_scale)
    return Settling(log_scale, _FOCUS * emphasis(flux.tally.occupancy))


def first_horizon(net: Network, pace: float) -> float:
    """Given the firings in a unit of time. Each quarter has whole cycles, as rates follow age."""
    division = net.structure.division
    if division is None or division.after is None:
        return _FIRST_FIRINGS / pace
    return _FIRST_CYCLES * float(net.scope().value(by_means(division.after)))


def explore(question: Question, choice: WeightedEnsemble, budget: float, fixed: bool) -> Trial:
    """Pilots at concrete values, with a horizon that doubles unless it is `fixed`.

    They end when the rate has stopped rising, when cells pass too soon, or at the budget.
    """
    problem, work = choice.problem(question), 0.0
    choice = dataclasses.replace(choice, splitting=Settling.even(problem, np.float64(-np.inf)))
    few = Precision(np.float64(0), np.float64(budget), np.float64(_PILOT_REPLICAS))
    earlier = np.nan
    while True:
        problem = _until(problem.aside(SideRuns.EXPLORING), choice.horizon)
        flux = jax.device_get(measure(choice.splitting, problem, few))
        raise_if_concrete(flux.tally.status, ())
        trial = Trial(choice, flux, work := work + float(flux.tally.work))
        # The rate is also level at the top of a transient, where the horizon still matters.
        changes = np.abs([flux.rise, flux.log_time - earlier])
        steady = np.all(changes < np.clip(2 * flux.rise_error, *_PILOT_CHANGE))
        steady |= fixed and not np.isnan(earlier)
        if steady or trial.is_brief or work + trial.least_work > budget:
            return trial
        choice, earlier = trial.refined(1 if fixed else 2), flux.log_time


def unseen_reactions(question: Question, trial: Trial) -> list[str]:
    """Those too slow for the paths to have tried, which cells still fire before they pass."""
    net, start, key, _ = question
    span, flux = trial.horizon, trial.flux
    key = jax.random.fold_in(key, int(SideRuns.PILOTS))
    cells = simulate(net, np.array([span]), key=key, n=_TYPICAL_CELLS, start=start).counts()
    counts = np.stack([cells[name][:, 0] for name in net.species], axis=-1)
    rates = np.asarray(_mean_propensities(kinetics_of(net), counts))
    matters = rates * np.exp(flux.log_time) > _MATTERING_SHARE
    seen = rates * span * Settling.paths * float(flux.tally.runs) > _SEEN_FIRINGS
    return [net.reactions[j].equation for j in np.flatnonzero(matters & ~seen)]


@jit
def _mean_propensities(kinetics: Kinetics, counts: Float[Any, "cells species"]) -> Array:
    return jax.vmap(lambda own: kinetics.propensities(State.initial(own)))(counts).mean(axis=0)
