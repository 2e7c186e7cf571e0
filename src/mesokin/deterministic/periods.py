"""The rate equations through the periods of several experiments, in one loop.

Experiments that begin alike, as with one pre-equilibration, share those periods. So they form a
tree, each of whose *legs* is solved once, from the end of its parent.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.deterministic.bursts import with_mean_bursts
from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.solver.integrate import integrate
from mesokin.network.expression import Expr, call, holds, substitute
from mesokin.network.input import Input
from mesokin.network.kinetics import build_kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values, stack_wanted
from mesokin.network.state import Regime, State
from mesokin.numerics.sparse import entry, take, with_entry
from mesokin.process import events
from mesokin.process.status import Status

# What a leg does with a target: nothing, or it sets a number. Higher codes are of expressions.
_KEPT, _NUMBER = 0, 1
# What reads the time at a steady state reads this, which unlike infinity can be multiplied by zero.
_LONG_AFTER = 1e100


class Period(NamedTuple):
    """From the time `start` on, with these changes. One from −∞ lasts until nothing moves."""

    start: float
    changes: tuple[tuple[str, Expr], ...]


class Legs(NamedTuple):
    """Parents come before their children, and those that have none, the roots, first of all.

    Attributes:
        parent: The place of the leg before, or −1.
        codes: What becomes of each target at the start.
    """

    parent: Int[Any, " legs"]
    start: Float[Any, " legs"]
    end: Float[Any, " legs"]
    codes: Int[Any, "legs targets"]
    numbers: Float[Any, "legs targets"]


class Periods(eqx.Module):
    """The periods of all experiments.

    Attributes:
        paths: The legs in which each experiment can be measured, with the last one repeated.
        origin: The time from which the solver counts, since it needs times that are not negative.
        settles: Whether any leg or measurement waits for a steady state.
    """

    legs: Legs
    paths: Int[Any, "experiments depth"]
    targets: tuple[str, ...] = eqx.field(static=True)
    expressions: tuple[Expr, ...] = eqx.field(static=True)
    roots: int = eqx.field(static=True)
    origin: float = eqx.field(static=True)
    settles: bool = eqx.field(static=True)

    @classmethod
    def of(cls, experiments: Sequence[Sequence[Period]], settles: bool) -> Self:
        """Each experiment has its periods in order, and one at least with a finite start."""
        # A leg is known by all the periods up to it, and by its end. The last one has none.
        chains = [
            [(tuple(own[: i + 1]), _end(own, i)) for i in range(len(own))] for own in experiments
        ]
        keys = sorted(dict.fromkeys(key for chain in chains for key in chain), key=_depth)
        places = {key: i for i, key in enumerate(keys)}
        parents = {b: places[a] for chain in chains for a, b in itertools.pairwise(chain)}
        changes = [dict(periods[-1].changes) for periods, _ in keys]
        targets = tuple(dict.fromkeys(name for own in changes for name in own))
        values = [[own.get(name) for name in targets] for own in changes]
        expressions = tuple({x: None for row in values for x in row if isinstance(x, str | tuple)})
        codes: dict[Any, int] = {x: _NUMBER + 1 + i for i, x in enumerate(expressions)}
        codes[None] = _KEPT
        starts = np.array([periods[-1].start for periods, _ in keys])
        legs = Legs(
            parent=np.array([parents.get(key, -1) for key in keys]),
            start=np.where(np.isfinite(starts), starts, 0.0),
            end=np.array([end for _, end in keys]),
            codes=np.array([[codes.get(x, _NUMBER) for x in row] for row in values], np.int32),
            numbers=np.array([[x if isinstance(x, float) else 0.0 for x in row] for row in values]),
        )
        paths = [[places[key] for key in chain if key[1] != math.inf] for chain in chains]
        paths = np.array([x + x[-1:] * (max(map(len, paths)) - len(x)) for x in paths])
        roots, origin = int(np.sum(legs.parent < 0)), min(float(legs.start.min()), 0.0)
        settles = settles or not np.isfinite(starts).all()
        return cls(legs, paths, targets, expressions, roots, origin, settles)

    def output_times(
        self, ts: Float[np.ndarray, "experiments rows"]
    ) -> tuple[Float[np.ndarray, "legs times"], Int[np.ndarray, "experiments rows"]]:
        """The times to solve each leg at, and the place of each of `ts` among all of those."""
        paths, (_, starts, ends, *_) = np.asarray(self.paths), jax.device_get(self.legs)
        ts = np.where(np.isnan(ts), np.nanmin(ts, axis=1, keepdims=True), ts)
        begun = (starts[paths][:, None] <= ts[..., None]).sum(axis=-1)
        legs = np.take_along_axis(paths, begun - 1, axis=1)
        own = [np.unique(ts[legs == i]) for i in range(len(starts))]
        places = np.zeros(ts.shape, np.int32)
        for i, times in enumerate(own):
            places[legs == i] = np.searchsorted(times, ts[legs == i])
        # A leg stops just short of the next, whose changes come before any event of that time.
        stops = np.where(np.isfinite(ends), np.nextafter(ends - self.origin, 0.0), ends)
        own = [np.append(x - self.origin, end[end >= 0]) for x, end in zip(own, stops, strict=True)]
        width = max(map(len, own))
        table = np.array([np.pad(x, (0, width - len(x)), "edge") for x in own])
        return table, legs * width + places


def _end(periods: Sequence[Period], i: int) -> float:
    if periods[i].start == -math.inf:
        return math.inf
    return periods[i + 1].start if i + 1 < len(periods) else -math.inf


def _depth(key: tuple[tuple[Period, ...], float]) -> int:
    return len(key[0])


def follow_periods(
    net: Network,
    periods: Periods,
    ts: Float[Array, "legs times"],
    names: Sequence[str],
    **options: Any,
) -> tuple[Named, Int[Array, ""]]:
    """The values of `names` at the `output_times` of each leg, and the status.

    The `options` are those of `integrate`.
    """
    net = _counting_from(net, periods.origin)
    structure, branches = net.structure, periods.roots < len(ts)
    legs = periods.legs._replace(start=periods.legs.start - periods.origin)
    carried = (*structure.constants, *structure.species)
    roots = jax.tree.map(lambda x: x[: periods.roots], legs)
    firsts = jax.vmap(lambda leg: _at_start(net, periods, leg, carried))(roots)
    pending = len(structure.events)

    def scope_of(values: Array, t: Array) -> Scope:
        known = Named(carried, values), State.initial(())._replace(t=t).clock(net.inputs)
        return Scope((*known, {"volume": net.volume}), _formulas(net), net.modules)

    def solve(ends: Array, given: tuple[Array, Legs, Array]) -> tuple[Array, tuple[Array, Array]]:
        number, leg, ts = given
        before = entry(ends, jnp.where(leg.parent < 0, number, leg.parent))
        values, held = before[: len(carried)], before[len(carried) :] > 0
        if branches:
            codes = jnp.where(leg.parent < 0, _KEPT, leg.codes)
            changes = _changes(periods, leg._replace(codes=codes), scope_of(values, leg.start))
            values = _changed(Named(carried, values), periods.targets, codes, changes)
        kinetics = build_kinetics(structure, scope_of(values, leg.start), net.inputs)
        levels, regime = (
            kinetics.initial_levels,
            events.before_start(kinetics, kinetics.initial_levels).regime,
        )
        held = jnp.where(leg.parent < 0, regime.memory.held, held)
        # A solution may end a rounding error below zero, which is no fault of the next start.
        initial = jnp.where(leg.parent < 0, kinetics.initial, jnp.abs(kinetics.initial))
        flow = RateFlow(with_mean_bursts(dataclasses.replace(kinetics, initial=initial)))
        resume = leg.start, regime.assigned, held
        course = integrate(flow, levels, ts, resume=resume, settles=periods.settles, **options)
        times = jnp.minimum(ts, _LONG_AFTER)
        states = State(times, course.states, Regime(course.parameters))
        found = jax.vmap(lambda state: kinetics.read(names, state))(states)
        if branches:
            last = State(
                times[-1],
                course.states[-1],
                Regime(jax.tree.map(lambda x: x[-1], course.parameters)),
            )
            true = [holds(event.condition, kinetics.scope(last)) for event in structure.events]
            end = jnp.concatenate([kinetics.read(carried, last), jnp.array(true, float)])
            ends = with_entry(ends, number, end)
        return ends, (found, course.status)

    ends = jnp.pad(firsts, ((0, len(ts) - periods.roots), (0, pending)))
    _, (found, statuses) = lax.scan(solve, ends, (jnp.arange(len(ts)), legs, ts))
    return Named(names, found), statuses[jnp.argmax(statuses != Status.OK)]


def _formulas(net: Network) -> dict[str, Expr]:
    """All that follows from the species and the constants."""
    structure = net.structure
    return {k: v for k, v in structure.running.items() if k not in structure.index}


def _changes(periods: Periods, leg: Legs, scope: Scope) -> Float[Array, " targets"]:
    """The value that the leg gives each target, of no meaning for those that it keeps."""
    if not periods.expressions:
        return leg.numbers
    codes = _NUMBER + 1 + np.arange(len(periods.expressions))
    used = (leg.codes[:, None] == codes).any(axis=0)
    values = stack_wanted(periods.expressions, scope, used)
    chosen = values[jnp.maximum(leg.codes - codes[0], 0)]
    return jnp.where(leg.codes > _NUMBER, chosen, leg.numbers)


def _changed(values: Named, targets: Sequence[str], codes: Array, changes: Array) -> Array:
    """The `values`, with the changes of those that are targets."""
    places = [targets.index(name) if name in targets else len(targets) for name in values]
    changed = take(jnp.append(codes, _KEPT), places) != _KEPT
    return jnp.where(changed, take(jnp.append(changes, 0.0), places), values.array)


def _at_start(net: Network, periods: Periods, leg: Legs, names: Sequence[str]) -> Array:
    """The values that a root starts from. Those that are derived follow its changes."""
    clock = State.initial(())._replace(t=leg.start).clock(net.inputs)
    own, targets = net.scope().with_known(clock), periods.targets
    changes = _changes(periods, leg, own)
    free = [x.like(_changed(x, targets, leg.codes, changes)) for x in (net.parameters, net.initial)]
    new = Named([f"#new {name}" for name in targets], changes)
    given = Named([f"#given {name}" for name in targets], 1.0 * (leg.codes != _KEPT))
    definitions = {
        name: call("piecewise", f"#new {name}", f"#given {name}", expr) if name in targets else expr
        for name, expr in own.definitions.items()
    }
    sources = (*free, new, given, clock, {"volume": net.volume})
    return stack_values(names, Scope(sources, definitions, net.modules))


def _counting_from(net: Network, origin: float) -> Network:
    """The network whose t = 0 is the time `origin` of this one."""
    if not origin:
        return net

    def moved(value: Any) -> Any:
        if isinstance(value, Input):
            return Input(value.ts - origin, value.values, value.kind)  # pyright: ignore[reportArgumentType]
        return substitute(value, {"t": call("+", "t", origin)})

    def each(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: moved(value) for name, value in values.items()}

    structure = net.structure
    later = [
        dataclasses.replace(
            event,
            assignments=each(dict(event.assignments)),
            **each({k: getattr(event, k) for k in ("condition", "delay", "priority")}),
        )
        for event in structure.events
    ]
    return net.rebuilt(
        each(net.declared_values()),
        reactions=[reaction.with_rate(moved(reaction.rate)) for reaction in net.reactions],
        formulas=each(structure.stated_formulas),
        readouts=each(structure.readouts),
        events=later,
    )
