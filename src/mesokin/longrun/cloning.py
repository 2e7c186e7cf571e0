"""A growing population in which the state decides on division, from colonies of a fixed size.

Each cell follows one daughter, so its weight doubles at each division. When a colony's weights have
spread, its heavy cells are copied and its light ones dropped. That alone would slight fast growth
by about one part in the colony's size, so each colony also counts by how much it has lately grown.
Colonies are independent, and their scatter gives the errors.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.division import BIRTH
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.process.driver import Driver, drive
from mesokin.process.schedule import Leg
from mesokin.process.status import Status, blank_unless_ok, first_failure, raise_if_concrete
from mesokin.results.ensemble import Ensemble
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble.keep import Kept, checked_keep, describe, read
from mesokin.simulation.ensemble.problem import EnsembleProblem, pose
from mesokin.simulation.ensemble.weights import counting_generations, log_weights
from mesokin.simulation.exact.room import with_enough_room
from mesokin.simulation.exact.ssa import Exact
from mesokin.simulation.particles import JumpProcess, Particles

COLONIES = 32
_BURN_IN_LEGS = 64
# A colony is resampled once its weights are worth less than this share of its cells.
_UNEVEN = 0.5
# Queues are copied with their cells, so they start short.
_FIRST_QUEUE, _QUEUE_GROWTH = 255, 4

LogWeights = Float[Array, "cells times"]


class _Colonies(NamedTuple):
    """The cells, and the logs of their shares of their colonies."""

    cells: Particles
    logs: Float[Array, "colonies size"]


class _Census(NamedTuple):
    """At the end of a leg. `growth` is the log of the factor by which each colony grew in it."""

    values: Float[Array, "cells names"]
    parameters: dict[str, Float[Array, " cells"]]
    logs: Float[Array, " cells"]
    growth: Float[Array, " colonies"]


def grow(
    net: Network,
    lead: Float[Array, ""],
    ts: Float[Array, " times"],
    births: Float[Array, " cells"],
    key: PRNGKeyArray,
    method: Simulator | None,
    start: Mapping[str, Any] | None,
    names: tuple[str, ...],
) -> tuple[Ensemble, LogWeights]:
    """The cells at the times `ts`, colony by colony; and their weights with half the memory.

    Args:
        lead: When all have been born. Growth is remembered for as long as the burn-in that follows.
    """
    if not isinstance(method, Exact | None):
        raise ModelError(
            "a population in which the state decides on division needs exact simulation: "
            "leave method= out"
        )
    problem = pose(counting_generations(net), ts, key, len(births), start, None)
    kept = checked_keep(net.structure, names, ())

    def attempt(method: Exact) -> tuple[Ensemble, LogWeights]:
        process = JumpProcess(problem.net, method)
        colonies, legs = _founded(process, problem, births), _legs(lead, problem.ts)
        colonies, history = drive(_history, process, kept.names, colonies, legs, task="simulating")
        runs, hasty = _weighed(kept, problem, lead, legs[1], colonies.cells, history)
        return runs.checked(), hasty

    return with_enough_room(attempt, method or Exact(queue=_FIRST_QUEUE), _QUEUE_GROWTH)


def _memory(ago: Array, span: Array) -> Array:
    """How much a division counts so long `ago`: in full at first, and not at all after the `span`.

    A sharp end would cut regular cycles at some phase, and favour the ages that go with it.
    """
    fading = jnp.clip(1.5 * ago / span - 0.5, 0.0, 1.0)
    return 1 - fading + jnp.sin(2 * np.pi * fading) / (2 * np.pi)


@jit
def _legs(lead: Array, ts: Array) -> tuple[Array, Array, Array]:
    """The start and end of each, and how much its divisions count."""
    burn_in = jnp.linspace(lead, ts[0], _BURN_IN_LEGS, endpoint=False)
    ends = jnp.concatenate([burn_in, ts])
    return jnp.append(0.0, ends[:-1]), ends, _memory(ts[0] - ends, ts[0] - lead)


@jit
def _founded(process: JumpProcess, problem: EnsembleProblem, births: Array) -> _Colonies:
    cells = process.begin(problem.start, len(births), problem.key)
    assigned = cells.regime.assigned
    assigned = assigned.like(assigned.array.at[:, assigned.position(BIRTH)].set(births))
    regime, firings = cells.regime._replace(parameters=assigned), jnp.zeros(len(births), int)
    size = len(births) // COLONIES
    logs = jnp.zeros((COLONIES, size)) - np.log(size)
    return _Colonies(cells._replace(regime=regime, firings=firings), logs)


def _history(
    driver: Driver, process: JumpProcess, names: tuple[str, ...], colonies: _Colonies, legs: tuple
) -> tuple[_Colonies, _Census]:
    def step(colonies: _Colonies, leg: tuple) -> tuple[_Colonies, _Census]:
        colonies, census = _through_leg(process, names, colonies, leg)
        raise_if_concrete(colonies.cells.status, colonies)
        return colonies, census

    return driver.scan(step, colonies, legs)


@functools.partial(jit, static_argnums=1)
def _through_leg(
    process: JumpProcess, names: tuple[str, ...], colonies: _Colonies, leg: tuple
) -> tuple[_Colonies, _Census]:
    (before, logs), (start, end, counts), net = colonies, leg, process.net
    cells = process.advance(before, Leg(start, end, jnp.array(0), jnp.array(0)))
    old, new = (log_weights(net.kinetics(), x.regime.assigned.array, end) for x in (before, cells))
    logs += counts * (new - old).reshape(logs.shape)
    growth = logsumexp(logs, axis=1)
    logs -= growth[:, None]

    def values(own: Any, amounts: Array, assigned: Array) -> Array:
        every = tuple(range(len(amounts)))
        return read(every, Kept(names), net.kinetics(own), amounts, assigned, end)

    assigned = cells.regime.assigned
    census = _Census(
        jax.vmap(values)(cells.own, cells.amounts, assigned.array),
        {**(cells.own or {}), **assigned},
        logs.ravel() + cells.log_weight,
        growth,
    )
    return _resampled(cells, logs), census


def _resampled(cells: Particles, logs: Float[Array, "colonies size"]) -> _Colonies:
    """Systematically, and only where it is needed, since it makes the cells of a colony alike."""
    (colonies, size), shares = logs.shape, jnp.exp(logs)
    key, later = jax.random.split(cells.key)
    points = (jax.random.uniform(key, (colonies, 1)) + np.arange(size)) / size
    chosen = jax.vmap(jnp.searchsorted)(jnp.cumsum(shares, axis=1)[:, :-1], points)
    uneven = _UNEVEN * size * jnp.sum(shares**2, axis=1, keepdims=True) > 1
    parents = jnp.where(uneven, chosen, np.arange(size)) + size * np.arange(colonies)[:, None]
    logs = jnp.where(uneven, -np.log(size), logs)
    return _Colonies(_copies(cells, parents.ravel())._replace(key=later), logs)


def _copies(cells: Particles, parents: Int[Array, " cells"]) -> Particles:
    fields = ("amounts", "regime", "log_weight", "own", "queues")
    inherited = {name: getattr(cells, name) for name in fields}
    return cells._replace(**jax.tree.map(lambda x: x[parents], inherited))


@functools.partial(jit, static_argnums=0)
def _weighed(
    kept: Kept,
    problem: EnsembleProblem,
    lead: Array,
    ends: Array,
    cells: Particles,
    history: _Census,
) -> tuple[Ensemble, LogWeights]:
    ts, size = problem.ts, len(cells.amounts) // COLONIES
    values, parameters, shares = jax.tree.map(
        lambda x: jnp.swapaxes(x[_BURN_IN_LEGS:], 0, 1), history[:3]
    )
    past = np.tri(len(ends), dtype=bool)[_BURN_IN_LEGS:]

    def grown(span: Array) -> Float[Array, "colonies times"]:
        counted = jnp.where(past, _memory(ts[:, None] - ends, span), 0.0) @ history.growth
        return lax.stop_gradient(counted - counted.max()).T

    growth, hasty = grown(ts[0] - lead), grown((ts[0] - lead) / 2)
    totals = jnp.exp(growth).sum(axis=1)
    lopsided = 2 * totals.sum() ** 2 < COLONIES * jnp.sum(totals**2)
    status = first_failure(cells.status, (lopsided, Status.FEW_LINEAGES))
    logs, hasty = (shares + jnp.repeat(x, size, axis=0) for x in (growth, hasty))
    units, readouts = describe(kept, problem)
    values, logs = blank_unless_ok((Named(kept.names, values), logs), status)
    readouts = dataclasses.replace(readouts, parameters=parameters)
    assert cells.firings is not None
    runs = Ensemble(ts, cells.firings, readouts, units, status, values, logs, Exact.title, True)
    return runs, lax.stop_gradient(hasty)
