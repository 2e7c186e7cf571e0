"""Each individual's data as the rows that a filter steps through, cut where its equations jump."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mesokin.filtering.problem import FilterProblem
from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.noise.sde import NetworkSde
from mesokin.noise.stepping import FixedSteps
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.tracing import concrete
from mesokin.process.schedule import (
    Leg,
    Schedule,
    certain_room,
    knots_of,
    legs,
    room_for,
    timed_switches,
)

# A block is how far a guide looks ahead, and how long a filter runs before Ctrl-C can stop it.
_ROWS_PER_BLOCK, _SUBSTEPS_PER_BLOCK = 32, 512
# Room for the jumps where they cannot be counted: two months of daily doses. Each costs a row.
_USUAL_ROOM = 64


class DataRow(NamedTuple):
    """A leg, and the columns of the data at its end. NaN is missing."""

    number: Int[Array, "*rows"]
    leg: Leg
    measured: Float[Array, "*rows observables"]
    covariates: Float[Array, "*rows covariates"]

    @property
    def present(self) -> Bool[Array, "*rows observables"]:
        return ~jnp.isnan(self.measured)


class Individual(NamedTuple):
    """Its data, its jumps, its rows in blocks, and which of the rows are the data's times."""

    number: Int[Array, "*individuals"]
    ts: Float[Array, "*individuals times"]
    columns: Named
    schedule: Schedule | None
    blocks: DataRow
    places: Int[Array, "*individuals times"]

    @property
    def rows(self) -> DataRow:
        return unblocked(self.blocks, self.number.ndim)


def unblocked(blocks: Any, axis: int) -> Any:
    """With the rows of all blocks along one axis."""

    def join(x: Array) -> Array:
        return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])

    return jax.tree.map(join, blocks)


def _tables(problem: FilterProblem) -> tuple[Float[Array, "individuals times"], Named]:
    ts, values = jnp.atleast_2d(problem.data.ts), problem.data.values
    return ts, values.like(values.array.reshape(*ts.shape, -1))


def _to_schedule(
    problem: FilterProblem, ts: Array, columns: Named
) -> tuple[Kinetics, Array, Array]:
    """The equations, the starting levels and the last time, which decide an individual's jumps."""
    sde = problem.sde(ts, columns)
    assert isinstance(sde, NetworkSde)
    return sde.kinetics, problem.start.mean(sde.kinetics), jnp.nanmax(ts, initial=0.0)


_each_to_schedule = jit(
    lambda problem: jax.vmap(_to_schedule, (None, 0, 0))(problem, *_tables(problem))
)


def room_of(problem: FilterProblem, given: int | None) -> int | None:
    """Room for the jumps of every individual, or None if the equations never jump at a set time."""
    if not isinstance(model := problem.model, Network):
        return None
    # Which parameters follow a column decides what is a switch, whatever the values.
    structure = model.set({k: Input([0.0], [1.0]) for k, _ in problem.wiring.inputs}).structure  # pyright: ignore[reportArgumentType]
    if not (structure.events or timed_switches(structure)):
        return None
    if (room := certain_room(structure)) is not None:
        return room
    if given is not None or (known := concrete(problem)) is None:
        return _USUAL_ROOM if given is None else given
    leaves, definition = jax.tree.flatten(jax.device_get(_each_to_schedule(known)))
    return max(room_for(*jax.tree.unflatten(definition, own)) for own in zip(*leaves, strict=True))


@filter_jit
def individuals_of(problem: FilterProblem, steps: FixedSteps, at_knots: bool) -> Individual:
    """All of them, along a first axis. With `at_knots`, a row also ends at each input's knots."""
    model, wiring = problem.model, problem.wiring
    stops = knots_of(model.kinetics()) if at_knots and isinstance(model, Network) else jnp.zeros(0)
    count = problem.data.ts.shape[-1] + len(stops) + (0 if steps.room is None else steps.room + 1)
    longest = min(_ROWS_PER_BLOCK, max(1, _SUBSTEPS_PER_BLOCK // steps.known_count))
    blocks = math.ceil(count / longest)
    stops = jnp.append(stops, jnp.full(-count % blocks, jnp.inf))

    def one(number: Array, ts: Array, columns: Named) -> Individual:
        schedule, jumps = None, jnp.zeros(0)
        if steps.room is not None:
            schedule = Schedule.of(*_to_schedule(problem, ts, columns), steps.room)
            jumps = schedule.times
        times = jnp.where(jnp.isnan(ts), jnp.nanmax(ts, initial=0.0), ts)
        leg, places = legs(times, jumps, stops, origin=jnp.minimum(times[0], 0.0))

        def by_row(names: Any) -> Array:
            values = jnp.where(jnp.isnan(ts)[:, None], jnp.nan, columns.select(names).array)
            return jnp.full((len(leg.end), len(names)), jnp.nan).at[places].set(values)

        covariates = by_row([column for _, column in wiring.covariates])
        rows = DataRow(jnp.arange(len(leg.end)), leg, by_row(wiring.measured), covariates)
        rows = jax.tree.map(lambda x: x.reshape(blocks, len(x) // blocks, *x.shape[1:]), rows)
        return Individual(number, ts, columns, schedule, rows, places)

    ts, columns = _tables(problem)
    return jax.vmap(one)(jnp.arange(len(ts)), ts, columns)


def at_times(problem: FilterProblem, individuals: Individual, by_row: Array) -> Array:
    """The rows that are the data's own, shaped like them and NaN in their padding."""
    picked = jax.vmap(lambda x, places: x[places])(by_row, individuals.places)
    padding = jnp.isnan(individuals.ts).reshape(individuals.ts.shape + (1,) * (picked.ndim - 2))
    return jnp.where(padding, jnp.nan, picked).reshape(*problem.data.ts.shape, *picked.shape[2:])
