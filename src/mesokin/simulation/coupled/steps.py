"""The differenced numbers as one vector, and how far each is moved.

A central difference over ±h is off by about (h / s)² / 6 of itself, where s is the change over
which the statistic bends. For a number that moves a jump in time, s is no more than the change that
takes the jump to an output or to another jump.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.division import AGE
from mesokin.network.draws import is_draw
from mesokin.network.expression import COMPARISONS, Expr
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.numerics.lattice import nearest_count
from mesokin.process import events
from mesokin.process.population import reached_from
from mesokin.process.schedule import Schedule, certain_room, timed_switches
from mesokin.process.switches import event_switches, rate_switches
from mesokin.simulation.coupled.numbers import Differenced
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble.problem import EnsembleProblem, starting_counts

# A jump moves by this share of the way to the next output or jump, but a number by no less than
# that share of itself, or too few pairs would differ.
_OF_A_GAP, _LEAST = 0.1, 1e-3
# The share of a step that shows how fast the jumps move.
_NUDGE = 1e-5
# The jumps that are looked at, where their number is not known beforehand.
_ROOM = 256


class Entry(NamedTuple):
    """What one stretch of the vector is: `parameter`, `knots`, `values`, `leaf` or `species`."""

    kind: str
    name: Any
    size: int


class Step(NamedTuple):
    """The vector below and above, and the outputs at which their difference is no derivative."""

    ends: Float[Array, "2 numbers"]
    width: Float[Array, ""]
    unknown: Bool[Array, " times"]


def entries_of(numbers: Differenced, net: Network) -> tuple[Entry, ...]:
    """In the order in which they get their pairs."""
    found = [Entry("parameter", name, 1) for name in numbers.names if name not in net.inputs]
    for name, course in net.inputs.items():
        found += [Entry("knots", name, course.ts.size)] * (name in numbers.names + numbers.knots)
        found += [Entry("values", name, course.ts.size)] * (name in numbers.names)
    found += [Entry("leaf", place, _leaf(net, place).size) for place in numbers.leaves]
    return (*found, *(Entry("species", name, 1) for name in numbers.species))


def vector_of(
    entries: tuple[Entry, ...], plan: BlockPlan, problem: EnsembleProblem
) -> Float[Array, " numbers"]:
    """Their values, with the species in molecules."""
    net = problem.net
    kinetics, (initial, _) = problem.start.cell(net, jnp.array(0), problem.key)
    molecules = starting_counts(plan, kinetics, initial)[1]
    parts = [jnp.ravel(_value(net, entry)) for entry in entries if entry.kind != "species"]
    return jnp.concatenate([*parts, molecules[_places(entries, net)]])


def at(
    entries: tuple[Entry, ...], problem: EnsembleProblem, vector: Float[Array, " numbers"]
) -> EnsembleProblem:
    """The problem with these values."""
    net, places = problem.net, _places(entries, problem.net)
    parts = jnp.split(vector, np.cumsum([x.size for x in entries if x.kind != "species"]))
    own = dict(zip(entries, parts[:-1], strict=False))
    values = {entry.name: x[0] for entry, x in own.items() if entry.kind == "parameter"}
    volume = values.pop("volume", None)
    net = net.set(values) if values else net
    net = net if volume is None else eqx.tree_at(lambda net: net._volume, net, volume)
    if arrays := [entry for entry in own if entry.kind != "parameter"]:
        shaped = [own[entry].reshape(_value(net, entry).shape) for entry in arrays]
        net = eqx.tree_at(lambda net: [_value(net, entry) for entry in arrays], net, shaped)
    molecules = jnp.full(len(net.species), jnp.nan).at[places].set(parts[-1])
    return problem._replace(net=net, molecules=molecules)


def step_in(
    numbers: Differenced,
    entries: tuple[Entry, ...],
    plan: BlockPlan,
    problem: EnsembleProblem,
    vector: Float[Array, " numbers"],
    place: Int[Array, ""],
) -> Step:
    """The step in one of the numbers."""
    whole = plan.layout.whole[_places(entries, problem.net)]
    rounded = np.pad(whole, (len(vector) - len(whole), 0))
    vector = jnp.where(rounded, nearest_count(vector), vector)
    size, least = (x[place] for x in _sizes(numbers, entries, plan, problem, vector))
    direction = jnp.arange(len(vector)) == place

    unknown = jnp.zeros(len(problem.ts), bool)
    if _has_jumps(numbers, problem):
        nudged = jnp.stack([vector, vector + _NUDGE * size * direction])
        times, listed = jax.vmap(lambda x: _jumps(numbers, at(entries, problem, x)))(nudged)
        # Whatever the method, the runs differ by chance between the two times of a jump.
        timely = size * Simulator.relative_step / _share(plan)
        moves = (least < size) & jnp.any(times[0] != times[1])
        speeds = jnp.where(times[0] < jnp.inf, (times[1] - times[0]) / (_NUDGE * size), 0.0)
        largest = jnp.where(moves, timely, size)
        size, unknown = _clear_of(times[0], speeds, listed[0], problem.ts, least, largest)
        # Jumps that coincide have no derivative if the nudge parts them.
        unknown |= jnp.any(jnp.isfinite(times[0]) != jnp.isfinite(times[1]))
    # What is not negative may have to stay so.
    down = jnp.where((vector[place] >= 0) & (vector[place] < size * (1 - 1e-9)), 0.0, size)
    ends = vector + jnp.stack([-down, size])[:, None] * direction
    ends = jnp.where(direction & (vector >= 0), jnp.maximum(ends, 0.0), ends)
    return Step(ends, jnp.where(size > 0, down + size, 1.0), unknown | ~(size > 0))


def _sizes(
    numbers: Differenced,
    entries: tuple[Entry, ...],
    plan: BlockPlan,
    problem: EnsembleProblem,
    vector: Float[Array, " numbers"],
) -> tuple[Float[Array, " numbers"], Float[Array, " numbers"]]:
    """The step in each number if no jump is near, and its least. A rate of zero has none."""
    net, share, counted = problem.net, _share(plan), dict(numbers.counted)
    species = [entry for entry in entries if entry.kind == "species"]
    others = entries[: len(entries) - len(species)]
    *parts, molecules = jnp.split(jnp.abs(vector), np.cumsum([entry.size for entry in others]))

    def in_molecules(count: Array) -> Array:
        return jnp.maximum(jnp.round(share * count), 1.0)

    sizes, fixed = [], []
    for (kind, name, size), x in zip(others, parts, strict=True):
        fixed += [kind == "parameter" and name in counted] * size
        if fixed[-1]:
            per_unit = net.scope().value(counted[name])
            sizes.append(in_molecules(x * per_unit) / per_unit)
        elif kind == "knots":
            gaps = jnp.pad(jnp.diff(net.inputs[name].ts), 1, constant_values=jnp.inf)
            sizes.append(share * jnp.minimum(jnp.minimum(gaps[1:], gaps[:-1]), problem.ts[-1]))
        else:
            # An entry of an array that happens to be near zero has the scale of the others.
            sizes.append(share * jnp.maximum(x, x.mean()))
    reacting = net.structure.whole[_places(entries, net)]
    sizes = jnp.concatenate(
        [*sizes, jnp.where(reacting, in_molecules(molecules), share * molecules)]
    )
    return sizes, jnp.where(np.append(fixed, reacting), sizes, sizes * min(_LEAST / share, 1.0))


def _share(plan: BlockPlan) -> float:
    """What events draw makes the runs of any method differ by chance."""
    draws = events.count_draws(plan.layout.structure)
    return Simulator.relative_step if draws else plan.method.relative_step


def _has_jumps(numbers: Differenced, problem: EnsembleProblem) -> bool:
    structure = problem.net.structure
    return bool(structure.clocks or structure.events or structure.steps or numbers.times)


def _jumps(numbers: Differenced, problem: EnsembleProblem) -> tuple[Array, Float[Array, ""]]:
    """The times at which the equations of all runs jump, and up to when that list is complete."""
    net, structure, listed = problem.net, problem.net.structure, jnp.array(jnp.inf)
    kinetics, random = net.kinetics(), reached_from(structure, problem.start.vary)
    # Before its first time a stepwise input has its first value, so nothing jumps there.
    times = [jnp.zeros(1), *(u.ts[int(u.kind == "step") :] for u in net.inputs.values())]
    times += [jnp.ravel(net[x] if isinstance(x, str) else _leaf(net, x)) for x in numbers.times]
    times += [jnp.ravel(net.scope().value(x)) for x in _first_ages(structure, random)]
    if any(random.isdisjoint(structure.reads([x])) for x in timed_switches(structure)):
        assert problem.molecules is not None
        given = problem.molecules / kinetics.volume
        levels = jnp.where(jnp.isnan(given), kinetics.initial_levels, given)
        # A jump just after the last output counts too, and this end is unlikely to be one.
        end, room = problem.ts[-1] * 2**0.5, certain_room(structure) or _ROOM
        schedule = Schedule.of(kinetics, levels, end, room)
        times.append(schedule.times[1:])
        listed = jnp.where(schedule.complete, listed, schedule.times[-1])
    delays = [step.after for step in structure.steps.values()]
    delays += [event.delay for event in structure.events if event.delay is not None]
    fixed = [x for x in delays if not is_draw(x) and random.isdisjoint(structure.reads([x]))]
    lags = jnp.array([0.0, *map(net.scope().value, fixed)])
    return jnp.ravel(jnp.concatenate(times)[:, None] + lags), listed


def _first_ages(structure: Structure, random: set[str]) -> list[Expr]:
    """What the age is compared with. The first cells all reach that at one time."""
    switches = (*rate_switches(structure), *event_switches(structure)) if structure.division else ()
    ages = (x.args[x.args[0] == AGE] for x in switches if x.op in COMPARISONS and AGE in x.args)
    return [x for x in ages if not structure.changes(x) and random.isdisjoint(structure.reads([x]))]


def _clear_of(
    times: Array, speeds: Array, listed: Array, ts: Array, least: Array, size: Array
) -> tuple[Float[Array, ""], Bool[Array, " times"]]:
    """A step that takes no jump near an output or another jump, and the outputs it fails for."""
    times, speeds = lax.sort((times, speeds), num_keys=1)

    def reach(gaps: Array, speeds: Array) -> Array:
        return jnp.where((speeds != 0) & jnp.isfinite(gaps), jnp.abs(gaps / speeds), jnp.inf)

    to_outputs = reach(ts[:, None] - times, speeds).min(axis=1)
    to_others = reach(jnp.diff(times), jnp.diff(speeds))
    to_others = jnp.where((times[:-1] <= ts[-1]) & (to_others > _NUDGE * size), to_others, jnp.inf)
    nearest = jnp.append(jnp.where(to_outputs > least, to_outputs, jnp.inf), to_others).min()
    size = jnp.clip(_OF_A_GAP * nearest, least, size)
    crossed = jnp.where(to_others <= size, times[:-1], jnp.inf).min(initial=jnp.inf)
    beyond = jnp.minimum(crossed, jnp.where(jnp.any(speeds != 0), listed, jnp.inf))
    return size, (to_outputs <= size) | (ts >= beyond)


def _places(entries: tuple[Entry, ...], net: Network) -> np.ndarray:
    return np.array([net.structure.index[x.name] for x in entries if x.kind == "species"], int)


def _leaf(net: Network, place: tuple[int, int]) -> Array:
    return jax.tree.leaves(net.modules[place[0]])[place[1]]


def _value(net: Network, entry: Entry) -> Array:
    kind, name, _ = entry
    if kind == "parameter":
        return net.volume if name == "volume" else net.parameters[name]
    if kind == "leaf":
        return _leaf(net, name)
    return net.inputs[name].ts if kind == "knots" else net.inputs[name].values
