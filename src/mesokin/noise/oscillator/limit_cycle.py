"""`limit_cycle`, and what it returns."""

import dataclasses
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.periodic import shooting
from mesokin.deterministic.periodic.orbit import orbit, phase_responses
from mesokin.deterministic.periodic.search import find_cycle
from mesokin.deterministic.periodic.shooting import Turn, held_closed
from mesokin.deterministic.solver.integrate import RTOL
from mesokin.deterministic.steady.state import without_stationary_value
from mesokin.errors import MesokinError, ModelError, SolveError
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import accumulating, non_accumulating, subsystem
from mesokin.noise.oscillator.diffusion import period_sources, period_variance
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.tracing import concrete, is_plain_call
from mesokin.process import features
from mesokin.process.arguments import as_count, as_number, require_network
from mesokin.process.findings import features_of
from mesokin.process.stages import (
    Stages,
    as_stage_counts,
    in_stages,
    shown,
    shown_outputs,
    shown_species,
    stages_in,
)
from mesokin.process.status import Status, blank_unless_ok, raise_if_concrete
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.curves import PHASE_RESPONSE, Curves
from mesokin.results.readouts import Readouts
from mesokin.results.result import Result
from mesokin.results.solution import Solution, accumulation_note
from mesokin.results.sources import Sources, equations_of
from mesokin.results.units import Units

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class LimitCycle(Result):
    """A stable periodic solution of the rate equations. `cycle["X"]` runs once round it.

    Attributes:
        period: The time of one turn.
        multiplier: The share of a deviation from the orbit that is left after one turn, for the
            slowest: the largest Floquet multiplier but one. It has no derivative.
    """

    period: Float[Array, ""]
    multiplier: Float[Array, ""]
    status: Int[Array, ""]
    _turn: Turn
    _stated: Structure = eqx.field(static=True)
    _points: int = eqx.field(static=True)
    # The variance of the period and its status, if they are known already.
    _variance: tuple[Array, Array] | None = None

    def _each(self, function: Any, *arguments: Any) -> Any:
        """`function(turn, status, *arguments)`, also for a result that came out of `vmap`."""

        def call(turn: Turn, status: Array) -> Any:
            return function(turn, status, *arguments)

        for _ in range(self.status.ndim):
            call = jax.vmap(call)
        return call(self._turn, self.status)

    @property
    def period_cv(self) -> Float[Array, ""]:
        """The noise of the period where it is weak: n turns take a time with the CV this / √n."""
        features.require(self._stated, features.PERIOD_NOISE)
        variance, status = self._variance or self._each(period_variance)
        if not status.ndim:
            raise_if_concrete(status, variance)
        return jnp.sqrt(variance) / self.period

    def sources(self) -> Sources:
        """The variance of the period, (`period_cv` × `period`)², by reaction and delay."""
        features.require(self._stated, features.PERIOD_NOISE)
        parts, status = self._each(period_sources, self._stated)
        title, equations = "the variance of the period", equations_of(self._stated)
        result = Sources(parts, None, status, title, equations)
        return result if status.ndim else result.checked()

    @property
    def phases(self) -> Float[np.ndarray, " points"]:
        """Shares of the period. At 0 a cosine fitted to the first oscillating species peaks."""
        return np.linspace(0, 1, self._points)

    @property
    def ts(self) -> Float[Array, " points"]:
        """The times of the `phases`."""
        return self.period[..., None] * self.phases

    @property
    def orbit(self) -> Solution:
        """The species and formulas at the `phases`, as a time course."""
        return self._each(_solution, self._points)

    def __getitem__(self, name: str) -> Float[Array, " points"]:
        return self.orbit[name]

    def __contains__(self, name: str) -> bool:
        return name in self.orbit

    @property
    def phase_response(self) -> Curves:
        """The time that later turns gain for each unit of a species added at each of the `phases`.

        Where a total is conserved, the unit is taken from its first species, whose own is then 0.
        """
        return Curves.of(self._each(_responses, self._points), PHASE_RESPONSE, self.phases)

    @property
    def stages(self) -> tuple[int, ...]:
        """Those of each gamma delay. Pass them as `stages=` under `jit`."""
        return stages_in(self._turn.kinetics.structure)

    def _title(self) -> str:
        return "Limit cycle"

    def _summary(self) -> "pd.DataFrame":
        rows = {"period": self.period, "multiplier": self.multiplier}
        if not self._why_no_noise():
            rows = {"period": self.period, "period_cv": self.period_cv} | rows
        return tables.statistics(None, {"value": Named(list(rows), jnp.array([*rows.values()]))})

    def _why_no_noise(self) -> list[str]:
        try:
            _ = self.period_cv
        except MesokinError as error:
            return [f"No period_cv: {error}"]
        return []

    def _notes(self) -> list[str]:
        return accumulation_note(accumulating(self._stated)) + self._why_no_noise()

    def _table(self) -> "pd.DataFrame":
        return tables.by_time(self.ts, self.orbit.values)

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw one turn against time."""
        return self.orbit.plot(names, ax=ax, **style)


def limit_cycle(
    net: Network,
    *,
    points: int = 201,
    stages: Stages = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> LimitCycle:
    """The oscillation that the initial state flows to, with its period and the noise in that.

    Derivatives come from the condition that the orbit closes, not from the search.

    Args:
        net: The network.
        points: The number of phases at which the orbit and the phase response are given.
        stages: `cycle.stages` of an earlier call, where `jit` or `vmap` hides a gamma delay's CV.
        rtol: As in `ode`.
        max_steps: As in `ode`, for each stretch of the search.

    Raises:
        SolveError: If the network settles, grows without bound, or has no isolated stable cycle.
    """
    require_network(net)
    features.require(stated := net.structure, features.LIMIT_CYCLE)
    if as_count(points, "points") < 2:
        raise ModelError("points must be at least 2, for the two ends of a turn")
    if stated.steps:
        net = in_stages(net, as_stage_counts(net, stages))
    if subsystem(net.structure, non_accumulating(net.structure)).rank < 2:
        cause = "the rate equations cannot oscillate, since fewer than two species are independent"
        raise SolveError(f"{cause}: {Status.NO_OSCILLATION.remedy}", cause)
    # Under `grad` alone the values are known, and the program of a plain call can search.
    known = net if (plain := is_plain_call()) else concrete(net)
    found = _searched(net if known is None else known, as_number(rtol), max_steps)
    period, multiplier, status, turn = _held(net, *found)
    cycle = LimitCycle(period, multiplier, status, turn, stated, int(points)).checked()
    if plain and all(x.feature in features.PERIOD_NOISE.takes for x in features_of(stated)):
        return dataclasses.replace(cycle, _variance=period_variance(cycle._turn, cycle.status))
    return cycle


@filter_jit
def _searched(net: Network, rtol: ArrayLike, max_steps: int | None) -> tuple[Turn, Array, Array]:
    kinetics, allowed = lax.stop_gradient((net.kinetics(), jnp.asarray(rtol, float)))
    turn, status = find_cycle(kinetics, allowed, max_steps)
    # With no period, no later solve takes a step.
    turn = dataclasses.replace(turn, period=blank_unless_ok(turn.period, status))
    return turn, shooting.multiplier(turn), status


@filter_jit
def _held(
    net: Network, found: Turn, multiplier: Array, status: Array
) -> tuple[Array, Array, Array, Turn]:
    turn = held_closed(net.kinetics(), found)
    numbers = turn.period, multiplier + no_derivative_by(turn.period)
    period, multiplier = blank_unless_ok(numbers, status, net)
    return period, multiplier, status, turn


@filter_jit
def _solution(turn: Turn, status: Array, points: int) -> Solution:
    kinetics, structure = turn.kinetics, turn.kinetics.structure
    absent = {shown(k): shown(why) for k, why in without_stationary_value(structure).items()}
    names = [name for name in shown_outputs(structure) if name not in absent]
    ts, states = turn.period * np.linspace(0, 1, points), orbit(turn, points)[1]

    def read(levels: Array) -> tuple[Array, Units]:
        state = State.initial(levels)
        return kinetics.read(names, state), Units.of(kinetics, names, kinetics.scope(state))

    values, units = jax.vmap(read)(states)
    values = Named(names, blank_unless_ok(values, status), tuple(absent.items()))
    species = tuple(name for name in shown_species(structure) if name not in absent)
    return Solution(ts, values, Readouts.of(kinetics, ts, {}), units, status, species)


@filter_jit
def _responses(turn: Turn, status: Array, points: int) -> Named:
    kinetics, structure = turn.kinetics, turn.kinetics.structure
    ts, states = orbit(turn, points)
    pick, link = turn.moving.coordinates
    responses = phase_responses(turn, ts, states) @ (link @ pick)

    def per_level(levels: Array) -> Array:
        return jnp.diag(
            jax.jacfwd(lambda x: kinetics.read(structure.species, State.initial(x)))(levels)
        )

    responses = blank_unless_ok(responses / jax.vmap(per_level)(states), status)
    responses = jnp.where(shooting.frozen_species(turn), jnp.nan, responses)
    # Molecules that are added wait for no delayed step.
    own = {name: next(iter(parts)) for name, parts in shown_species(structure).items()}
    own = {name: part for name, part in own.items() if part not in accumulating(structure)}
    return Named(list(own), Named(structure.species, responses).select(list(own.values())).array)
