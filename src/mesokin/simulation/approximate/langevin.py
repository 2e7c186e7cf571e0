"""The chemical Langevin equation, in Itô's sense.

A step is the weak trapezoidal rule of Anderson and Mattingly: two Euler-Maruyama half steps, the
second with the propensities extrapolated through the midpoint. It is of weak order two and needs
no derivative of the noise, which has none at zero.
"""

import dataclasses
import math
import numbers
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mesokin.errors import ModelError
from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.numerics.streams import Stream
from mesokin.process import features
from mesokin.simulation.approximate import scarcity, stepsize
from mesokin.simulation.approximate.channels import Channels, PerLane, PerReaction, PerSpecies
from mesokin.simulation.approximate.scarcity import Scarcity
from mesokin.simulation.engine import pair
from mesokin.simulation.engine.discontinuities import watch
from mesokin.simulation.engine.lanes import Lanes, select, shortest_step
from mesokin.simulation.engine.layout import ReactionLayout, layout_of
from mesokin.simulation.engine.model import JumpModel

# Within this many typical firings of zero a step stops shrinking, or zero would never be reached.
_FEW = 8.0


@dataclasses.dataclass(frozen=True)
class Langevin(stepsize.Approximate):
    """The chemical Langevin equation, for networks in which every species is abundant.

    Values are not rounded, and `firings` is zero. Near zero the equation itself fails: a species
    can turn negative. A brief dip is reported as it is, so that conserved totals hold, and
    propensities read it as zero. More than that, in any species, is a `SolveError`.

    Args:
        epsilon: The relative change that a propensity may make in one step.
        dt: A fixed step in place of the one that `epsilon` gives. It is still cut short at outputs
            and events, and to the fastest relaxation time, beyond which it would be unstable.
    """

    dt: float | None = dataclasses.field(default=None, kw_only=True)

    title: ClassVar[str] = "Langevin simulation"
    family: ClassVar[features.Family] = features.LANGEVIN
    relative_step: ClassVar[float] = 0.002

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dt is not None:
            if not (isinstance(self.dt, numbers.Real) and 0 < self.dt < math.inf):
                raise ModelError(
                    f"dt must be a plain positive number, not {self.dt!r}: "
                    "leave it out to have the step chosen"
                )
            object.__setattr__(self, "dt", float(self.dt))

    def layout(self, structure: Structure, halts: bool) -> ReactionLayout:
        return layout_of(structure, None, halts, continuous=True)

    def step(self, channels: Channels, lanes: Lanes) -> Lanes:
        return _step(channels, self, lanes)

    def fresh_memory(self, model: JumpModel, lanes: Lanes) -> "_StepMemory":
        return _StepMemory(
            jnp.full_like(lanes.t, jnp.inf), scarcity.fresh(model.structure, lanes.t)
        )

    def diagnostics(self, lanes: Lanes) -> Scarcity:
        return lanes.memory.totals

    def review(self, structure: Structure, diagnostics: Scarcity) -> Int[Array, ""]:
        return scarcity.verdict(structure, diagnostics)


class _StepMemory(NamedTuple):
    # The longest step to try, which falls when the clock moves a rate too far within one.
    limit: PerLane
    totals: Scarcity


def _step(channels: Channels, method: Langevin, lanes: Lanes) -> Lanes:
    active, counts, t = lanes.t < lanes.stop, lanes.counts, lanes.t
    propensities, valid = channels.propensities(counts, t)
    shortest, layout = shortest_step(t), channels.model.layout
    limit, totals = lanes.memory
    longest = jnp.minimum(_longest_step(channels, method, counts, t, propensities), limit)
    longest = pair.least(layout, longest)
    tau = jnp.where(active, jnp.minimum(jnp.maximum(longest, shortest), lanes.stop - t), 0.0)
    fits = jnp.ones_like(active)
    if channels.structure.clocks and method.dt is None:
        bounds = channels.bounds(counts, t, t + tau)
        fits = stepsize.steady_in_time(bounds, tau, method.epsilon).all(axis=0) | (tau <= shortest)
        fits = pair.both(layout, fits)

    size = len(propensities)
    first, second = streams.branch(lanes.stream, 2 * size).reshape(2, size, -1)
    counts = _euler(channels, first, counts, tau / 2, propensities)
    midway, still_valid = channels.propensities(counts, t + tau / 2)
    counts = _euler(channels, second, counts, tau / 2, 2 * midway - propensities)

    valid &= ~fits | (still_valid & jnp.isfinite(counts).all(axis=0))
    end = jnp.where(tau >= lanes.stop - t, lanes.stop, t + tau)
    moved = lanes._replace(counts=counts, t=end, stream=streams.skip(lanes.stream, 2 * size))
    taken = jnp.where(fits, tau, 0.0)
    totals = scarcity.after_step(channels, totals, lanes.counts, t, propensities, taken)
    limit = jnp.where(active, stepsize.next_limit(limit, tau, fits), limit)
    lanes = select(active & fits, moved, lanes)
    lanes = lanes._replace(
        t=jnp.where(active & ~valid, jnp.nan, lanes.t), memory=_StepMemory(limit, totals)
    )
    return watch(channels.model, lanes, active & fits & valid)


def _longest_step(
    channels: Channels, method: Langevin, counts: PerSpecies, t: PerLane, propensities: PerReaction
) -> PerLane:
    traffic, variance = channels.change(propensities, 1), channels.change(propensities, 2)
    least = _FEW * method.epsilon * jnp.where(traffic > 0, variance / traffic, 1.0)
    # Looking a little ahead finds the fast reactions whose reactants are only about to appear.
    counts = jnp.maximum(counts, least * (traffic > 0))
    room = stepsize.leeway(channels, counts, t, method.epsilon)
    if method.dt is not None:
        relaxation = stepsize.fastest_relaxation(channels, counts, room.response)
        return jnp.minimum(method.dt, 1 / relaxation)
    room = room._replace(allowed=jnp.maximum(room.allowed, least))
    return stepsize.longest_step(channels, counts, propensities, room, method.epsilon)


def _euler(
    channels: Channels, stream: Stream, counts: PerSpecies, dt: PerLane, propensities: PerReaction
) -> PerSpecies:
    """Only whole columns of the stoichiometry are added, which keeps every conserved total."""
    normals = math.sqrt(2) * lax.erf_inv(2 * streams.uniform(stream) - 1)
    noise = jnp.sqrt(jnp.maximum(propensities, 0.0)) * (jnp.sqrt(dt) * normals)
    return counts + channels.change(propensities * dt + noise)
