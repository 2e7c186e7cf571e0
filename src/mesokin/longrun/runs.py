"""The long runs themselves. Those of dividing cells are born at random times, to be out of step."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.deterministic.steady.state import without_stationary_value
from mesokin.errors import ModelError
from mesokin.longrun.cloning import COLONIES, grow
from mesokin.network.division import AGE, BIRTH
from mesokin.network.influence import upstream
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.network.subsystem import accumulating, non_accumulating
from mesokin.numerics.compiled import jit
from mesokin.process.arguments import Sampling
from mesokin.process.cycles import Cycle
from mesokin.results.ensemble import Ensemble
from mesokin.results.stationary import PooledStationary, Stationary, Timing
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble.weights import can_tilt
from mesokin.simulation.simulate import sample_at_rest, simulate

# Several to a relaxation time by default: more would add little, and cost memory.
SAMPLES = 256
# The runs take their keys from the numbers below these.
EXCURSIONS_KEY, _BIRTHS_KEY = 2**32 - 1, 2**32 - 2
# Where the state decides on division, births are spread over this share of the duration.
_SPREAD = 0.25


class LongRuns(NamedTuple):
    """All that was asked for but the timing."""

    net: Network
    key: PRNGKeyArray
    n: int
    method: Simulator | None
    sampling: Sampling

    def sample(self, timing: Timing, start: Mapping[str, Any] | None = None) -> Stationary:
        """Their statistics, unchecked."""
        net, key, n, method, _ = self
        structure = net.structure
        ts = timing.burn_in + timing.duration * np.linspace(0, 1, SAMPLES)
        absent = without_stationary_value(structure)
        names = tuple(name for name in structure.outputs if name not in absent)
        species = (non_accumulating(structure), accumulating(structure))
        fields = (tuple(absent.items()), *species, jnp.zeros((2, len(names))))
        if structure.division is None:
            runs = sample_at_rest(net, ts, key, n, method, start, names)
            return Stationary(runs, *fields)

        cloned = self.sampling == "population" and not is_timed(structure)
        cells = COLONIES * max(-(-n // 8), 2) if cloned else n
        lead, births = _births(net, timing.duration, jax.random.fold_in(key, _BIRTHS_KEY), cells)
        born = net.extended(parameters={BIRTH: 0.0})
        if cloned:
            runs, hasty = grow(born, lead, lead + ts, births, key, method, start, names)
            return PooledStationary(_shifted(runs, ts, lead), *fields, COLONIES, hasty)
        tilted = self.sampling == "population" and can_tilt(structure)
        options = {"method": method, "start": start, "vary": {BIRTH: births}, "keep": names}
        runs = simulate(
            born, lead + ts, key=key, n=n, sampling="population" if tilted else None, **options
        )
        if self.sampling == "population":
            logs = _by_age(net, runs._values[AGE], runs._log_weight)
            # The pairs of a difference would each need the weights of their own network.
            nearby = runs._neighbours and runs._neighbours.map(_unknown)
            runs = dataclasses.replace(runs, _log_weight=logs, population=True, _neighbours=nearby)
        return PooledStationary(_shifted(runs, ts, lead), *fields, n, None)


def has_history(structure: Structure) -> bool:
    """Whether a cell's future depends on more than its counts."""
    return bool(structure.steps or structure.division or structure.varied)


def is_timed(structure: Structure) -> bool:
    """Whether the cycles of a lineage are independent of its state, and of each other."""
    after = structure.division and structure.division.after
    return after is not None and not structure.changes(after)


def require_no_selection(structure: Structure) -> None:
    """Refuse a population in which some families divide faster than others for good."""
    assert structure.division is not None
    causes = upstream(structure, [structure.division.condition])
    # An initial value is forgotten, unless nothing ever changes it.
    changing = {name for reaction in structure.reactions for name in reaction.changed}
    for name in (name for name in structure.varied if name in causes - changing):
        raise ModelError(
            f"{name} differs between cells, is inherited and affects `{structure.division}`, so "
            'the fastest cells take over and no population is at rest: use sampling="lineage", '
            'follow it in time with simulate(sampling="population"), or give it one value'
        )


@functools.partial(jit, static_argnums=3)
def _births(
    net: Network, duration: Any, key: PRNGKeyArray, cells: int
) -> tuple[Float[Array, ""], Float[Array, " cells"]]:
    """The time by which all cells are born, and when each is.

    Births that are even over one cycle leave no trace of a common phase. If the cycle is not known,
    a smooth spread over several does as well.
    """
    net, duration = lax.stop_gradient((net, duration))
    shares = jax.random.uniform(key, (2, cells))
    if is_timed(net.structure):
        lead = Cycle.of(net.kinetics(), "lineage").length.mean
        return lead, lead * shares[0]
    return _SPREAD * duration, _SPREAD * duration * shares.mean(axis=0)


@jit
def _by_age(
    net: Network, ages: Float[Array, "runs times"], logs: Float[Array, "runs times"] | None
) -> Float[Array, "runs times"]:
    """The log-weights of a population with timed cycles, on one scale for all times."""
    ages = lax.stop_gradient(ages)
    if can_tilt(net.structure):
        assert logs is not None
        youngest = jnp.take_along_axis(logs, ages.argmin(axis=0)[None], axis=0)
        return logs - lax.stop_gradient(youngest)
    growth_rate = Cycle.of(lax.stop_gradient(net).kinetics(), "population").growth_rate
    return (0.0 if logs is None else logs) - growth_rate * ages


def _unknown(runs: Ensemble) -> Ensemble:
    return dataclasses.replace(runs, _log_weight=jnp.full(runs._values.array.shape[:2], jnp.nan))


def _shifted(runs: Ensemble, ts: Any, lead: Array) -> Ensemble:
    """On a clock that starts once all cells are born."""
    ts, parameters = jnp.asarray(ts), dict(runs.readouts.parameters)
    parameters[BIRTH] -= lead
    clock = {**runs.readouts.clock, "t": ts}
    readouts = dataclasses.replace(runs.readouts, clock=clock, parameters=parameters)
    nearby = runs._neighbours and runs._neighbours.map(_shifted, ts, lead)
    return dataclasses.replace(runs, ts=ts, readouts=readouts, _neighbours=nearby)
