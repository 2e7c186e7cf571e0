"""The times at which a solution with time-dependent rates must stop: knots, switches and a mesh."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.space.graph import ALTERNATIVES
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics, stack_values
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics.compiled import jit
from mesokin.numerics.interval import hides_detail, next_jump
from mesokin.process.switches import cause_of, switches_in

_MOST_TIMES = 4096
_SAMPLES = np.linspace(1e-9, 1 - 1e-9, 5)


def is_stepwise(kinetics: Kinetics) -> bool:
    """Whether the rates are constant between the knots of the inputs."""
    inputs = kinetics.inputs
    return all(name in inputs and inputs[name].kind == "step" for name in kinetics.structure.clocks)


@functools.lru_cache(maxsize=128)
def _switches(structure: Structure) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The switches in the rates that the clock alone can flip, and their causes."""
    found, state = {}, {*structure.species, *structure.assigned}
    rates = [structure.rates[j] for j in structure.varying]
    for switch in switches_in(structure, rates):
        names = structure.reads([switch])
        if not names.isdisjoint(structure.clocks) and names.isdisjoint(state):
            found[switch] = cause_of(switch)
    return tuple(found), tuple(found.values())


def _values(exprs: tuple[Expr, ...], kinetics: Kinetics, t: Array) -> Float[Array, " exprs"]:
    return stack_values(exprs, kinetics.scope(kinetics.at_start._replace(t=t)))


def switch_times(kinetics: Kinetics, end: Array, count: int) -> Float[Array, " count"]:
    """The first `count` times at which a rate law jumps; infinity for those after `end`."""
    outcomes, causes = _switches(kinetics.structure)
    if not outcomes or not count:
        return jnp.zeros(0)
    frozen, end = lax.stop_gradient((kinetics, end))
    outcome = functools.partial(_values, outcomes, frozen)

    def find(t: Array, _: None) -> tuple[Array, Array]:
        found = next_jump(outcome, jnp.minimum(t, end), end)
        return found, found

    def with_derivative(found: Array) -> Array:
        # By the implicit function theorem, or the time of a switch would have a gradient of zero.
        t = jnp.minimum(found, end)
        flips = outcome(t) != outcome(t * (1 - 1e-12))
        speeds = jax.jvp(functools.partial(_values, causes, frozen), (t,), (jnp.ones(()),))[1]
        which = jnp.argmax(flips & (speeds != 0))
        cause, speed = _values(causes, kinetics, t)[which], speeds[which]
        transitions = flips[which] & (speed != 0)
        return found - transitions * (cause - lax.stop_gradient(cause)) / jnp.where(
            transitions, speed, 1.0
        )

    return jax.vmap(with_derivative)(lax.scan(find, jnp.zeros(()), length=count)[1])


class Stops(NamedTuple):
    """All stops in order from 0, and the epoch from each one on.

    Attributes:
        outputs: Where the output times stand among them.
        unseen: Whether a switch may be missing.
    """

    times: Float[Array, " stops"]
    epochs: Int[Array, " stops"]
    outputs: Int[Array, " times"]
    unseen: Bool[Array, ""]


def stops(
    kinetics: Kinetics,
    ts: Float[Array, " times"],
    mesh: Float[Array, " mesh"],
    switches: int,
    changes: Float[Array, " changes"],
) -> Stops:
    """Where a solution must stop, if a new epoch starts at each of the `changes`."""
    end, clocks = lax.stop_gradient(ts[-1]), kinetics.structure.clocks
    jumps = switch_times(kinetics, end, switches)
    knots = [course.ts for name, course in kinetics.inputs.items() if name in clocks]
    extra = jnp.concatenate([jnp.zeros(1), changes, *knots, jumps, mesh])
    extra = jnp.where(extra < 0, 0.0, jnp.where(extra > end, end, extra))
    # A stable sort puts a knot before an output at the same time, which its derivative needs.
    times = jnp.concatenate([extra, ts])
    order = jnp.argsort(lax.stop_gradient(times), stable=True)
    opens = jnp.pad(changes <= end, (1, len(times) - len(changes) - 1))
    outputs = jnp.argsort(order)[len(extra) :]
    return Stops(times[order], jnp.cumsum(opens[order]), outputs, jnp.any(jumps[-1:] < end))


def too_coarse(
    kinetics: Kinetics,
    counts: Float[Array, " species"],
    variants: Named | None,
    start: Array,
    end: Array,
) -> Bool[Array, ""]:
    """Whether a rate may have a brief pulse between two stops that a few samples would miss.

    It is sought at each row of `variants`, or else at the `counts`.
    """
    if "t" not in kinetics.structure.clocks:
        return jnp.array(False)
    kinetics, counts, variants = lax.stop_gradient((kinetics, counts, variants))
    start, end = lax.stop_gradient((start, end))
    structure, levels = kinetics.structure, counts / kinetics.volume
    timed = [rate for rate in structure.rates if "t" in structure.reads([rate])]

    def laws(assigned: Named | dict, t: Array) -> Array:
        pieces = {name: u.piece_at((start + end) / 2)(t) for name, u in kinetics.inputs.items()}
        return stack_values(timed, kinetics.scope(State(t, levels, Regime({**pieces, **assigned}))))

    def hides(assigned: Named | dict) -> Array:
        return hides_detail(functools.partial(laws, assigned), start + (end - start) * _SAMPLES)

    hidden = hides({}) if variants is None else jax.vmap(hides)(variants).any()
    return hidden & (end - start > 1e-6 * end)


def choose_breakpoints(
    kinetics: Kinetics,
    counts: Float[np.ndarray, " species"],
    ts: Float[np.ndarray, " times"],
    variants: Named | None = None,
) -> tuple[Float[np.ndarray, " mesh"], int]:
    """The mesh and the room for switches that these values need."""
    if is_stepwise(kinetics):
        return np.zeros(0), 0
    switches = 4
    while (found := _stops(kinetics, ts, np.zeros(0), switches, np.zeros(0))).unseen:
        switches = _within_limit(4 * switches)
    times, mesh = np.unique(found.times), []
    pending = list(itertools.pairwise(times))
    while pending:
        start, end = pending.pop()
        if _too_coarse(kinetics, counts, variants, start, end):
            mesh.append((start + end) / 2)
            pending += [(start, mesh[-1]), (mesh[-1], end)]
            _within_limit(len(mesh))
    return np.array(mesh), switches


_stops = jit(stops, static_argnums=3)
_too_coarse = jit(too_coarse)


def _within_limit(count: int) -> int:
    if count > _MOST_TIMES:
        raise TooLargeError(
            f"the rates switch or turn more than {_MOST_TIMES:,} times: {ALTERNATIVES}"
        )
    return count
