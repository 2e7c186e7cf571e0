"""Where a time course must stop: at the jumps of its schedule, and on a mesh for brief pulses."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.space.graph import ALTERNATIVES
from mesokin.network.expression import Call
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.stacking import stack_values
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.interval import hides_detail, next_jump
from mesokin.process.schedule import Leg, Schedule, knots_of, legs, room_for
from mesokin.process.switches import Law, nodes_of

# Every time in the mesh costs each solve a leg.
_MOST_MESH = 4096
# Where a rate is sampled, as shares of a span. At its very ends the rate may jump.
_SAMPLES = np.linspace(1e-9, 1 - 1e-9, 5)
# A span this short for its time is not split: bounds that are still loose there never tighten.
_FINEST = 1e-6
_POLYNOMIAL = ("+", "-", "*", "neg")


def is_stepwise(kinetics: Kinetics) -> bool:
    """Whether the rates are constant between the knots of the inputs."""
    inputs = kinetics.inputs
    return all(name in inputs and inputs[name].kind == "step" for name in kinetics.structure.clocks)


@functools.partial(jit, static_argnums=4)
def legs_of(
    kinetics: Kinetics, ts: Array, epochs: Array, mesh: Array, room: int
) -> tuple[Leg, Int[Array, " times"], Bool[Array, ""]]:
    """The legs, those that end at the outputs, and whether the rates' switches had enough `room`.

    The `kinetics` has no events: they come in as the times at which the `epochs` change.
    """
    # With events, a first leg of no length ends in those of t = 0.
    stops, complete = [jnp.zeros_like(epochs[:1]), knots_of(kinetics), mesh], jnp.array(True)
    if room:
        schedule = Schedule.of(kinetics, kinetics.initial_levels, ts[-1], room)
        stops, complete = [*stops, schedule.times[1:]], schedule.complete
    # Listed first, a stop comes before an output at the same time, which its derivative needs.
    cut, ends = legs(jnp.concatenate([*stops, ts]), epochs, jnp.zeros(0))
    unknown = no_derivative_by(_compared_with_clock(kinetics))
    return cut._replace(end=cut.end + unknown), ends[-len(ts) :], complete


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

    return list(filter(may_pulse, dict.fromkeys(structure.rates)))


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
    pieces = {name: course.piece_at(middle) for name, course in kinetics.inputs.items()}

    def search(variant: Named) -> Array:
        def values(laws: Sequence[Law], t: Array) -> Array:
            return stack_values(
                laws, kinetics.scope(State(t, variant, Regime(variant, None, pieces)))
            )

        found = jnp.where(hides_detail(functools.partial(values, laws), samples), middle, jnp.inf)
        # A schedule has the switches of expressions, but cannot see into a function.
        if functions := [law for law in laws if isinstance(law, Function)]:
            jump = next_jump(functools.partial(values, functions), samples[0], samples[-1])
            return jnp.where(jump < jnp.inf, jump, found)
        return found

    return jnp.where(end - start > _FINEST * end, jax.vmap(search)(variants).min(), jnp.inf)


def choose_breakpoints(
    kinetics: Kinetics, variants: Named, ts: Float[np.ndarray, " times"]
) -> tuple[Float[np.ndarray, " mesh"], int]:
    """The mesh and the room for switches that these values need."""
    if is_stepwise(kinetics):
        return np.zeros(0), 0
    room, mesh = room_for(kinetics, kinetics.initial_levels, ts[-1]), []
    cut = jax.device_get(legs_of(kinetics, ts, np.zeros(0), np.zeros(0), room)[0])
    pending = list(zip(cut.start, cut.end, strict=True))
    while pending:
        start, end = pending.pop()
        if (split := np.float64(unseen_time(kinetics, variants, start, end))) < np.inf:
            mesh.append(split)
            pending += [(start, split), (split, end)]
        if len(mesh) > _MOST_MESH:
            raise TooLargeError(f"the rates turn more than {_MOST_MESH:,} times: {ALTERNATIVES}")
    return np.array(mesh), room
