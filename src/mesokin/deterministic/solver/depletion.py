"""Species that run out.

A law such as `S / (K + S)` or `sqrt(S)` stops at S = 0, and the true solution with it. Just below
zero it has a pole or no value, and beyond the pole it looks as it did before, so a long step lands
there with no error to show. Here such laws see no less than zero, and a species ends a step below
zero only if its equation takes it there.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.deterministic.bursts import bursts_as_reactions, changing_laws, with_mean_bursts
from mesokin.deterministic.flow import Flow, Vector
from mesokin.network.expression import Call
from mesokin.network.functions import Function
from mesokin.network.influence import read_species
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics.rosenbrock import Step
from mesokin.numerics.sparse import times
from mesokin.numerics.tracing import in_any_member
from mesokin.process.switches import nodes_of

# What would run out within this fraction of the time so far is too little for steps to follow.
_INSTANT = 1e-12


@functools.lru_cache(maxsize=128)
def _guarded(structure: Structure) -> Bool[np.ndarray, " species"]:
    """The species that some law reads in a divisor, a root, a logarithm or a function."""
    parts = []
    for node in nodes_of(structure, changing_laws(structure)):
        match node:
            case Call("^", (_, float(power))) if power >= 0 and power.is_integer():
                pass
            case Call("^" | "sqrt" | "log" | "log2" | "log10", (part, *_)):
                parts.append(part)
            case Call("/", (_, part)) | (Function() as part):
                parts.append(part)
    return np.isin(structure.species, list(structure.reads(parts)))


@functools.lru_cache(maxsize=128)
def _exhaustible(structure: Structure) -> bool:
    """Whether a guarded species can be used up in a finite time, which mass action never does."""
    structure = bursts_as_reactions(structure)
    changes = structure.stoichiometry[:, list(structure.varying)][_guarded(structure)]
    net_rate = np.array([structure.reactions[j].net_rate for j in structure.varying], bool)
    return bool(np.any((changes < 0) | (net_rate & (changes > 0))))


def _readers(structure: Structure) -> Float[np.ndarray, "reactions species"]:
    """1 where a rate depends on a guarded species."""
    return 1.0 * (read_species(structure) & _guarded(structure))


def can_run_out(flow: Flow) -> bool:
    """Whether some law may be singular where a species reaches zero."""
    return bool(_guarded(flow.kinetics.structure).any())


def _among(flow: Flow, species: np.ndarray) -> Bool[np.ndarray, " size"]:
    """The components of the state that are these species and have a differential equation."""
    return np.pad(species, (0, len(flow.mass) - len(species))) & (flow.mass > 0)


def lifted(y: Vector, where: ArrayLike) -> Vector:
    """`y` with no less than zero in these places. It mends rounding, so derivatives stay."""
    return y - lax.stop_gradient(jnp.where(where & (y < 0), y, 0.0))


def as_laws_see(flow: Flow, y: Vector, start: Vector) -> Vector:
    """A state within the step from `start`, with nothing below zero that a law cannot take."""
    if not can_run_out(flow):
        return y
    return lifted(y, _among(flow, _guarded(flow.kinetics.structure)) & (start >= 0))


class Landing(NamedTuple):
    """The end of a step, with the species that have run out at zero.

    Attributes:
        end: The state.
        held: The species that a law must not see below zero, and that have stayed clear of that.
        error: What it has cost each component to hold them there.
    """

    end: Vector
    held: Bool[Array, " size"]
    error: Vector


def land(flow: Flow, step: Step, span: tuple[Array, Array], at: tuple[Array, Regime]) -> Landing:
    """Finish a step over the time `span`. `at` has the time and regime for laws at its end."""
    if not can_run_out(flow):
        return Landing(step.end, jnp.zeros(len(step.end), bool), jnp.zeros_like(step.end))
    structure, (t0, t1), found = flow.kinetics.structure, span, lax.stop_gradient(step)
    start, end = found.start, found.end
    guarded = (start >= 0) & _among(flow, _guarded(structure))
    # The others count too, since rounding below zero in a source would pull down what it feeds.
    watched = guarded | ((start >= 0) & _among(flow, ~structure.signed))
    last = jnp.zeros_like(guarded)
    if _exhaustible(structure):
        last = guarded & (jnp.abs(end) * (t1 - t0) < _INSTANT * t1 * (start - end))
    ends = _Ends(start, step.end, guarded, watched, last)
    landing = lax.cond(
        in_any_member(ends.low.any()),
        lambda: _at_zero(flow, ends, t1 - t0, at),
        lambda: Landing(step.end, watched, jnp.zeros_like(end)),
    )
    held = landing.held & guarded
    # Bounds on the interpolant show a dip within the step, as far as the interpolant is right.
    inner = jnp.minimum(found.bounds(0.0, 1.0).lo + 10 * jnp.abs(found.defect), 0.0)
    error = jnp.maximum(landing.error, jnp.where(held & ~last, -inner / 3, 0.0))
    return Landing(landing.end, held, error)


class _Ends(NamedTuple):
    """The ends of a step, and the species that are `watched` for going below zero.

    Attributes:
        last: Those of which too little is left for steps to follow.
    """

    start: Vector
    end: Vector
    guarded: Bool[Array, " size"]
    watched: Bool[Array, " size"]
    last: Bool[Array, " size"]

    @property
    def low(self) -> Bool[Array, " size"]:
        return self.last | (self.watched & (self.end < 0))


def _at_zero(flow: Flow, ends: _Ends, length: Array, at: tuple[Array, Regime]) -> Landing:
    """The landing of a step in which some species reach zero."""
    kinetics = with_mean_bursts(flow.kinetics)
    structure = kinetics.structure
    (start, end, guarded, watched, last), fixed, (t, regime) = lax.stop_gradient(
        (ends, kinetics, at)
    )
    empty = jnp.where(ends.low, 0.0, end)
    states = jnp.stack([empty, jnp.where(last, start, empty), jnp.where(guarded, end, empty)])
    at_zero, before, beyond = jax.vmap(lambda y: fixed.rates(State(t, flow.levels(y), regime)))(
        states
    )

    def drift(rates: Array) -> Vector:
        return jnp.pad(kinetics.net_change(rates), (0, len(end) - len(kinetics.initial)))

    sinks = ends.low & (drift(at_zero) < 0)
    held = watched & ~sinks
    # The laws of a species that does sink were read at zero, which only a short step may do.
    misled = times(_readers(structure), 1.0 * flow.levels(sinks & guarded)) > 0
    misread = jnp.where(misled & jnp.isfinite(beyond), beyond - at_zero, 0.0)
    dip = jnp.where(held & ~last, jnp.maximum(-end, 0.0), 0.0)
    used_up = ends.end
    if _exhaustible(structure):
        stopping = jnp.where((last & held).any(), before - at_zero, 0.0)
        used_up = flow.moved(used_up, functools.partial(_use_up, flow, last & held, stopping))
    return Landing(lifted(used_up, held), held, dip + length * jnp.abs(drift(misread)))


def _use_up(flow: Flow, last: Array, stopping: Array, levels: Array) -> Array:
    """Let the reactions that are `stopping` run for as long as the `last` of a species lasts.

    The amounts are negligible, but their derivatives and their noise pass to the products.
    """
    kinetics, last = with_mean_bursts(flow.kinetics), flow.levels(last)
    readers = _readers(kinetics.structure)
    use = -kinetics.net_change(stopping)
    last &= use > 0
    life = jnp.where(last, levels / jnp.where(last, use, 1.0), 0.0)
    duration = times(readers, life) / jnp.maximum(times(readers, 1.0 * last), 1.0)
    return jnp.where(last, 0.0, levels + kinetics.net_change(stopping * duration))
