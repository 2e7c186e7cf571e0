"""Exact simulation as a method that can be resumed: a batch of cells carried to a later time."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.numerics import streams
from mesokin.process.events import before_start
from mesokin.process.population import Population
from mesokin.process.schedule import Leg
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.simulation.engine.gradient import run_chunk
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.plan import BlockPlan, Chunk, Resumption
from mesokin.simulation.ensemble.chunking import resumable_plan
from mesokin.simulation.ensemble.problem import starting_counts, vanishes
from mesokin.simulation.exact.ssa import Exact


class Particles(NamedTuple):
    """Cells at one time.

    Attributes:
        amounts: In molecules. A path has no derivative; that of its probability is in its weight.
        regime: The assigned parameters and the triggers, each with a first axis of particles.
        log_weight: Simulation adds zero to it, whose derivative is the score; or NaN if it fails.
        key: The source of the next leg's random numbers.
    """

    t: Float[Array, ""]
    amounts: Float[Array, "particles species"]
    regime: Regime
    log_weight: Float[Array, " particles"]
    key: PRNGKeyArray
    status: Int[Array, ""]

    @property
    def states(self) -> State:
        """With a first axis of particles in every array, for `vmap`."""
        return State(jnp.broadcast_to(self.t, self.log_weight.shape), self.amounts, self.regime)


class JumpProcess(eqx.Module):
    """The `Method` of `Particles`, for use in compiled code. It finds its own jumps in any leg."""

    kinetics: Kinetics

    def begin(self, start: Population, n: int, key: PRNGKeyArray) -> Particles:
        """`n` cells at t = 0. The events of that instant fire in the first leg, however short."""
        kinetics, plan = self.kinetics, self._plan(n)
        model, differ = JumpModel.of(kinetics, plan.layout), bool(start.varied(kinetics.structure))

        def one(key: PRNGKeyArray) -> tuple[State, Array, Array]:
            initial, log_density = start.draw(kinetics, key)
            counts, molecules, status = starting_counts(plan, kinetics, initial)
            gone = not differ and vanishes(plan.layout, molecules)
            status = first_failure(status, (gone, Status.NO_MOLECULES))
            amounts = counts + (molecules - lax.stop_gradient(molecules))
            return before_start(model, amounts), log_density, status

        first, later = jax.random.split(key)
        states, log_weight, statuses = jax.vmap(one)(jax.random.split(first, n))
        status = statuses.max()
        log_weight = blank_unless_ok(log_weight, status)
        return Particles(jnp.zeros(()), states.amounts, states.regime, log_weight, later, status)

    def advance(self, known: Particles, leg: Leg) -> Particles:
        """From the start of the leg, with the events up to its end and at it."""
        n, plan = len(known.amounts), self._plan(len(known.amounts))
        own, later = jax.random.split(known.key)
        runs = jnp.minimum(jnp.arange(plan.capacity), n - 1)
        amounts, regime = jax.tree.map(lambda x: x[runs], (known.amounts, known.regime))
        triggers = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), regime.triggers)
        chunk = Chunk(
            model=self._model(plan, regime.assigned),
            counts=lax.stop_gradient(amounts.T),
            root=streams.root_of(own),
            first=jnp.array(0),
            size=jnp.array(n),
            ts=jnp.asarray(leg.end, float)[None],
            times=1,
            status=first_failure(known.status, (~self.kinetics.valid, Status.INVALID_VALUES)),
            resumed=Resumption(jnp.asarray(leg.start, float), triggers),
        )
        finished = run_chunk(plan, chunk, amounts)
        regime = known.regime._replace(
            parameters=regime.assigned.like(finished.parameters[:n, 0]),
            triggers=jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0)[:n], finished.triggers),
        )
        log_weight = blank_unless_ok(known.log_weight + finished.log_weight[:n, 0], finished.status)
        return Particles(
            chunk.ts[0], finished.counts[:n, 0], regime, log_weight, later, finished.status
        )

    def across(self, known: Particles, leg: Leg) -> Particles:
        return known

    def _plan(self, n: int) -> BlockPlan:
        return resumable_plan(Exact().layout(self.kinetics.structure, False), Exact(), n)

    def _model(self, plan: BlockPlan, assigned: Named) -> JumpModel:
        """Each run takes its assigned parameters for its own constants, which the score covers."""
        model = JumpModel.of(self.kinetics, plan.layout)
        if not assigned.names:
            return model
        numbers = model.per_lane(lambda one, _: one.numbers, jnp.zeros(plan.capacity))
        numbers = numbers._replace(constants={**numbers.constants, **assigned})
        return dataclasses.replace(model, numbers=numbers, varied=True)
