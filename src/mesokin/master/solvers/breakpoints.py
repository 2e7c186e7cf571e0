"""Where a time course must stop: at the jumps of its schedule, and on a mesh for brief pulses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.delays.layers import Layers, Windows
from mesokin.master.space.graph import ALTERNATIVES
from mesokin.network.draws import by_means
from mesokin.network.expression import COMPARISONS, Call
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.stacking import stack_values
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.interval import hides_detail, next_jump
from mesokin.process.cycles import Cycle
from mesokin.process.schedule import Leg, Schedule, knots_of, legs
from mesokin.process.switches import Law, nodes_of, reads_clock

# Every time in the mesh costs each solve a leg.
_MOST_MESH = 4096
# Where a rate is sampled, as shares of a span. At its very ends the rate may jump.
_SAMPLES = np.linspace(1e-9, 1 - 1e-9, 5)
# A span this short for its time is not split: bounds that are still loose there never tighten.
_FINEST = 1e-6
# Nor is this share of a step, which matters at t = 0.
_SHORTEST_STRIDE = 1e-9
_POLYNOMIAL = ("+", "-", "*", "neg")


def is_stepwise(kinetics: Kinetics) -> bool:
    """Whether the rates are constant between the knots of the inputs."""
    inputs = kinetics.inputs
    return all(name in inputs and inputs[name].kind == "step" for name in kinetics.structure.clocks)


def holds_between_switches(kinetics: Kinetics) -> bool:
    """Whether the rates read the clock only in comparisons and roundings."""
    structure = kinetics.structure

    def drifts(law: Law) -> bool:
        if isinstance(law, Call):
            return law.op not in (*COMPARISONS, "floor", "ceil") and any(map(drifts, law.args))
        if isinstance(law, str) and law in structure.running:
            return drifts(structure.running[law])
        return reads_clock(structure, law)

    return not any(map(drifts, (*structure.rates, *structure.sizes)))


class Branches(NamedTuple):
    """For each output time, the legs of the last delay before it, and the one that ends there.

    Attributes:
        trunk: The windows on the way to all of them.
    """

    legs: Leg
    outputs: Int[Array, " times"]
    windows: Windows
    trunk: Windows


class Itinerary(NamedTuple):
    """The legs of a time course.

    Attributes:
        outputs: The legs that end at the output times, or None if all do.
        jumps: The others, at whose end the equations may jump.
        complete: Whether the rates' switches had enough room.
        branches: With fixed delays, what follows from each of the `outputs`.
        cycle: The one that the legs make up, for dividing cells at rest.
    """

    legs: Leg
    outputs: Int[Array, " times"] | None
    jumps: Bool[Array, " legs"]
    complete: Bool[Array, ""]
    branches: Branches | None = None
    cycle: Cycle | None = None

    @property
    def every_leg(self) -> Leg:
        """With those of the branches, as the clock sees them. It works on the host too."""
        if self.branches is None:
            return self.legs
        xp = np if isinstance(self.legs.end, np.ndarray) else jnp
        return by_the_clock(jax.tree.map(xp.append, self.legs, self.branches.legs), xp)

    def scaled(self, factor: Array) -> "Itinerary":
        def scaled(legs: Leg) -> Leg:
            return legs._replace(start=legs.start * factor, end=legs.end * factor)

        branches = self.branches and self.branches._replace(legs=scaled(self.branches.legs))
        return self._replace(legs=scaled(self.legs), branches=branches)

    def at_outputs(self, by_leg: Any) -> Any:
        return by_leg if self.outputs is None else jax.tree.map(lambda x: x[self.outputs], by_leg)


def itinerary_of(kinetics: Kinetics, ts: Array, epochs: Array, mesh: Array, room: int) -> Itinerary:
    """The `kinetics` has no events: they come in as the times at which the `epochs` change."""
    # With events, a first leg of no length ends in those of t = 0.
    stops = [jnp.zeros_like(epochs[:1])]
    more, complete = _stops(kinetics, ts, mesh, room)
    stops += more
    if sum(map(len, stops)):
        # Listed first, a stop comes before an output at the same time, which its derivative needs.
        cut, ends = legs(jnp.concatenate([*stops, ts]), epochs, jnp.zeros(0))
        outputs = ends[-len(ts) :]
        jumps = jnp.ones(len(cut.end), bool).at[outputs].set(False)
    else:  # Sorting would take a fifth of the time of a first answer.
        none, outputs = jnp.zeros(len(ts), int), None
        cut, jumps = Leg(jnp.append(0.0, ts[:-1]), ts, none, none), none.astype(bool)
    unknown = no_derivative_by(_compared_with_clock(kinetics))
    return Itinerary(cut._replace(end=cut.end + unknown), outputs, jumps, complete)


def _stops(kinetics: Kinetics, ts: Array, mesh: Array, room: int) -> tuple[list[Array], Array]:
    """Where the rates may jump or pulse, and whether their switches had enough room."""
    stops, complete = [knots_of(kinetics), mesh], jnp.array(True)
    if room:
        schedule = Schedule.of(kinetics, kinetics.initial_levels, ts[-1], room)
        stops, complete = [*stops, schedule.times[1:]], schedule.complete
    return stops, complete


def delayed_itinerary(
    kinetics: Kinetics, layers: Layers, ts: Array, epochs: Array, mesh: Array, room: int
) -> Itinerary:
    """From the start of the layer that is furthest ahead to where it stops, and on from there."""
    (stops, complete), leads = _stops(kinetics, ts, mesh, room), layers.lengths(kinetics)
    ts = ts + no_derivative_by(_compared_with_clock(kinetics))
    lead, stops = leads[jnp.argmax(leads)], jnp.concatenate([-leads, *stops])

    def branch(t: Array) -> tuple[Leg, Array, Windows]:
        cut, ends = legs(t[None], epochs, jnp.append(stops, t - leads), t - lead)
        return cut, ends[0], layers.windows(leads, t)

    trunk, outputs = legs(ts - lead, epochs, stops, -lead)
    branches = Branches(*jax.vmap(branch)(ts), layers.windows(leads, jnp.inf))
    return Itinerary(trunk, outputs, jnp.ones(len(trunk.end), bool), complete, branches)


def by_the_clock(leg: Leg, xp: Any = jnp) -> Leg:
    """Moved to start at 0 if it is earlier, where only rates that ignore the clock are in force."""
    early = xp.minimum(leg.start, 0.0)
    early = early if xp is np else lax.stop_gradient(early)
    return leg._replace(start=leg.start - early, end=leg.end - early)


def _compared_with_clock(kinetics: Kinetics) -> list:
    """The numbers that say when a rate function jumps. The mesh does not move with them."""
    structure, found = kinetics.structure, []
    for function in (law for law in _may_pulse(kinetics) if isinstance(law, Function)):
        arrays = kinetics.modules[function.index]
        numbers = {
            **kinetics.constants,
            **kinetics.inputs,
            **dict(enumerate(jax.tree.leaves(arrays))),
        }
        for group in function.compared(arrays):
            read = group | structure.reads(name for name in group if isinstance(name, str))
            if not read.isdisjoint(structure.clocks):
                found += [number for label, number in numbers.items() if label in read]
    return found


def _may_pulse(kinetics: Kinetics) -> list[Law]:
    """The rates that read the time, or are more than a polynomial of an input that ramps."""
    structure = kinetics.structure
    ramps = {name for name, course in kinetics.inputs.items() if course.kind != "step"}

    def may_pulse(rate: Law) -> bool:
        read, nodes = structure.reads([rate]), list(nodes_of(structure, [rate]))
        bends = any(isinstance(node, Call) and node.op not in _POLYNOMIAL for node in nodes)
        return "t" in read or (bool(read & ramps) and (bends or isinstance(rate, Function)))

    return list(
        filter(may_pulse, dict.fromkeys((*structure.rates, *map(by_means, structure.sizes))))
    )


def read_by_pulses(kinetics: Kinetics) -> set[str]:
    """The names on which it can depend whether a rate has a pulse."""
    return kinetics.structure.reads(_may_pulse(kinetics))


@jit
def unseen_time(kinetics: Kinetics, variants: Named, start: Array, end: Array) -> Float[Array, ""]:
    """Where to split a span in which samples could miss a pulse or a jump; otherwise infinity.

    Each row of the `variants` gives values to the species, and to what events assign.
    """
    if not (laws := _may_pulse(kinetics)):
        return jnp.array(jnp.inf)
    kinetics, variants, start, end = lax.stop_gradient((kinetics, variants, start, end))
    middle, samples = (start + end) / 2, start + (end - start) * _SAMPLES

    def search(variant: Named) -> Array:
        found = jnp.where(
            hides_detail(_along(kinetics, laws, variant, middle), samples), middle, jnp.inf
        )
        # A schedule has the switches of expressions, but cannot see into a function.
        if functions := [law for law in laws if isinstance(law, Function)]:
            jump = next_jump(_along(kinetics, functions, variant, middle), samples[0], samples[-1])
            return jnp.where(jump < jnp.inf, jump, found)
        return found

    return jnp.where(end - start > _FINEST * end, jax.vmap(search)(variants).min(), jnp.inf)


class _Walk(NamedTuple):
    """How far a step is clear of pulses, and the range of each part of the rates so far."""

    clear: Float[Array, ""]
    stride: Float[Array, ""]
    low: Float[Array, "variants parts"]
    high: Float[Array, "variants parts"]
    going: Bool[Array, ""]


def clear_of_pulses(
    kinetics: Kinetics, variants: Named, start: Array, step: Array, stride: Array
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """How much of a `step` shows all that the rates do by its ends, and the next `stride`.

    Bounds on a rate are tight only over short strides. A step takes in as many of these as leave
    every part of every rate on its way from one end to the other.
    """
    if not (laws := _may_pulse(kinetics)):
        return step, stride
    structure = kinetics.structure
    # Nothing shows the parts of a function, so one stride is all that it gets.
    opaque = any(isinstance(law, Function) for law in laws)
    nodes = () if opaque else dict.fromkeys(nodes_of(structure, laws))
    parts = [node for node in nodes if isinstance(node, Call) and reads_clock(structure, node)]

    def parts_at(t: Array) -> Array:
        return jax.vmap(lambda x: _along(kinetics, parts, x, start + step / 2)(t))(variants)

    def further(walk: _Walk) -> _Walk:
        least = _SHORTEST_STRIDE * step
        end = jnp.minimum(walk.clear + jnp.maximum(walk.stride, least), step)
        hidden = _hides_pulse(kinetics, laws, variants, start + walk.clear, start + end)
        hidden &= walk.stride > least
        values = parts_at(start + end * _SAMPLES[-1])
        low, high = jnp.minimum(walk.low, values), jnp.maximum(walk.high, values)
        shown = 4 * jnp.abs(values - first) + 0.05 * jnp.maximum(-low, high)
        stays = hidden | jnp.any(high - low > shown)
        tried = end - walk.clear
        return _Walk(
            jnp.where(stays, walk.clear, end),
            jnp.where(hidden, 0.6 * tried, jnp.maximum(walk.stride, 1.1 * tried)),
            jnp.where(stays, walk.low, low),
            jnp.where(stays, walk.high, high),
            hidden | (~stays & (end < step) & (not opaque)),
        )

    first = parts_at(start + step * _SAMPLES[0])
    walk = _Walk(jnp.zeros(()), stride, first, first, step > 0)
    return lax.while_loop(lambda walk: walk.going, further, walk)[:2]


def _hides_pulse(
    kinetics: Kinetics, laws: Sequence[Law], variants: Named, start: Array, end: Array
) -> Bool[Array, ""]:
    """Whether a rate may do much more in a step than its values at both ends show."""
    ends = start + (end - start) * _SAMPLES[[0, -1]]

    def search(variant: Named) -> Array:
        return hides_detail(_along(kinetics, laws, variant, (start + end) / 2), ends)

    return (end - start > _FINEST * end) & jax.vmap(search)(variants).any()


def _along(
    kinetics: Kinetics, laws: Sequence[Law], variant: Named, near: Array
) -> Callable[[Array], Array]:
    """The laws as a function of time, with the inputs on the stretches that they follow `near`."""
    pieces = {name: course.piece_at(near) for name, course in kinetics.inputs.items()}
    regime = Regime(variant, None, pieces)
    return lambda t: stack_values(laws, kinetics.scope(State(t, variant, regime)))


def choose_mesh(kinetics: Kinetics, variants: Named, spans: Leg) -> Float[np.ndarray, " mesh"]:
    """The times at which to split these legs, so that samples miss nothing at these values."""
    if not _may_pulse(kinetics):
        return np.zeros(0)
    pending, mesh = [x for x in zip(spans.start, spans.end, strict=True) if x[1] > x[0]], []
    while pending:
        start, end = pending.pop()
        if (split := np.float64(unseen_time(kinetics, variants, start, end))) < np.inf:
            mesh.append(split)
            pending += [(start, split), (split, end)]
        if len(mesh) > _MOST_MESH:
            raise TooLargeError(f"the rates turn more than {_MOST_MESH:,} times: {ALTERNATIVES}")
    return np.array(mesh)
