"""Each individual's data as the rows that a filter steps through, cut where its equations jump."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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

# Room for the jumps where they cannot be counted: two months of daily doses. Each costs a row.
_USUAL_ROOM = 64
# A cell with values of its own may have so many times the jumps of the mean one.
_FOR_QUICK_CELLS = 3


class DataRow(NamedTuple):
    """A leg, and the columns of the data at its end. NaN is missing.

    Attributes:
        spare: Whether it comes after the individual's last time, and only fills an array.
    """

    number: Int[Array, "*rows"]
    leg: Leg
    measured: Float[Array, "*rows observables"]
    covariates: Float[Array, "*rows covariates"]
    spare: Bool[Array, "*rows"]

    @property
    def present(self) -> Bool[Array, "*rows observables"]:
        return ~jnp.isnan(self.measured)


class Individual(NamedTuple):
    """Its data, its jumps, its rows in blocks, and which rows are its times, if not the first."""

    number: Int[Array, "*individuals"]
    ts: Float[Array, "*individuals times"]
    columns: Named
    schedule: Schedule | None
    blocks: DataRow
    places: Int[Array, "*individuals times"] | None

    @property
    def rows(self) -> DataRow:
        return unblocked(self.blocks, self.number.ndim)


def unblocked(blocks: Any, axis: int) -> Any:
    """With the rows of all blocks along one axis."""

    def join(x: Array) -> Array:
        return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])

    return jax.tree.map(join, blocks)


def _tables(problem: FilterProblem) -> tuple[Float[Array, "individuals times"], Named]:
    """The times and the columns. One with no times borrows another's, for its inputs' sake."""
    ts, values = jnp.atleast_2d(problem.data.ts), problem.data.values
    if problem.wiring.inputs:
        empty = jnp.isnan(ts[:, :1])
        ts = jnp.where(empty, ts[jnp.where(empty[:, 0], 0, jnp.arange(len(ts))).max()], ts)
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
    room = max(room_for(*jax.tree.unflatten(definition, x)) for x in zip(*leaves, strict=True))
    return room * _FOR_QUICK_CELLS if structure.varied else room


@filter_jit
def individuals_of(
    problem: FilterProblem, steps: FixedSteps, at_knots: bool, longest: int | None
) -> Individual:
    """All of them, along a first axis, in blocks of at most `longest` rows.

    With `at_knots`, a row also ends at each input's knots.
    """
    model, wiring, length = problem.model, problem.wiring, problem.data.ts.shape[-1]
    stops = knots_of(model.kinetics()) if at_knots and isinstance(model, Network) else jnp.zeros(0)
    cuts = len(stops) + (0 if steps.room is None else steps.room + 1)
    blocks = math.ceil((length + cuts) / longest) if longest else 1
    filling = -(length + cuts) % blocks if problem.times is None else 0

    def one(number: Array, own: Array, ts: Array, columns: Named) -> Individual:
        schedule, jumps = None, jnp.zeros(0)
        if steps.room is not None:
            schedule = Schedule.of(*_to_schedule(problem, ts, columns), steps.room)
            jumps = schedule.times
        times = jnp.pad(own, (0, filling), constant_values=np.nan) if filling else own
        absent = jnp.isnan(times)
        times = jnp.where(absent, jnp.nanmax(own, initial=0.0), times)
        origin = jnp.minimum(times[0], 0.0)
        leg, places = legs(times, jumps, stops, origin) if cuts else (_uncut(times, origin), None)
        numbers = jnp.arange(len(leg.end))

        def by_row(names: Any) -> Array:
            values = columns.select(names).array
            values = jnp.pad(values, [(0, filling), (0, 0)]) if filling else values
            values = jnp.where(absent[:, None], jnp.nan, values)
            empty = jnp.full((len(numbers), len(names)), jnp.nan)
            return values if places is None else empty.at[places].set(values)

        covariates = by_row([column for _, column in wiring.covariates])
        spare = absent if places is None else numbers > jnp.where(absent, -1, places).max()
        rows = DataRow(numbers, leg, by_row(wiring.measured), covariates, spare)
        places = None if places is None else places[:length]
        if longest and problem.times is not None:
            places = jnp.arange(length) if places is None else places
            rows, places = _spread_out(rows, places, problem.times + cuts, longest)
        rows = jax.tree.map(lambda x: x.reshape(blocks, len(x) // blocks, *x.shape[1:]), rows)
        return Individual(number, ts, columns, schedule, rows, places)

    ts, columns = _tables(problem)
    return jax.vmap(one)(jnp.arange(len(ts)), jnp.atleast_2d(problem.data.ts), ts, columns)


def _spread_out(rows: DataRow, places: Array, count: Any, longest: int) -> tuple[DataRow, Array]:
    """Padded rows in blocks of `longest`, each with those that it would have without padding.

    A guide looks to the end of a block, so that other blocks would give other numbers.
    """
    blocks = -(-count // longest)
    used = -(-count // blocks)
    block, place = np.divmod(np.arange(math.ceil(len(rows.number) / longest) * longest), longest)
    sources = block * used + place
    rows = jax.tree.map(lambda x: jnp.take(x, sources, axis=0, mode="clip"), rows)
    spare = rows.spare | (place >= used) | (sources >= count)
    return rows._replace(spare=spare), places // used * longest + places % used


def _uncut(times: Float[Array, " times"], origin: Array) -> Leg:
    """What `legs` gives where nothing cuts them, with no sort to compile."""
    epochs = jnp.zeros(len(times), int)
    return Leg(jnp.append(origin, times[:-1]), times, epochs, epochs)


def at_times(problem: FilterProblem, individuals: Individual, by_row: Array) -> Array:
    """The rows that are the data's own, shaped like them and NaN in their padding."""
    picked = by_row[:, : individuals.ts.shape[1]]
    if individuals.places is not None:
        picked = jax.vmap(lambda x, places: x[places])(by_row, individuals.places)
    padding = jnp.isnan(problem.data.ts).reshape(picked.shape[:2] + (1,) * (picked.ndim - 2))
    return jnp.where(padding, jnp.nan, picked).reshape(*problem.data.ts.shape, *picked.shape[2:])
