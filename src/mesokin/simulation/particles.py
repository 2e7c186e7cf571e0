"""Exact simulation as a method that can be resumed: a batch of cells carried to a later time."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.process.events import before_start
from mesokin.process.population import Population, draw_own, own_draws, reached_from
from mesokin.process.schedule import Leg
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.simulation.engine.gradient import run_chunk
from mesokin.simulation.engine.lanes import Tree
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.plan import BlockPlan, Chunk, Resumption
from mesokin.simulation.engine.steps import Queues, empty_queues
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
        own: The `own_constants` of each.
        queues: The delayed steps under way, with a first axis of particles.
        firings: The reactions fired by each, if they are to be counted.
    """

    t: Float[Array, ""]
    amounts: Float[Array, "particles species"]
    regime: Regime
    log_weight: Float[Array, " particles"]
    key: PRNGKeyArray
    status: Int[Array, ""]
    own: dict[str, Float[Array, " particles"]] | None = None
    queues: Queues | None = None
    firings: Int[Array, " particles"] | None = None

    @property
    def states(self) -> State:
        """With a first axis of particles in every array, for `vmap`."""
        return State(jnp.broadcast_to(self.t, self.log_weight.shape), self.amounts, self.regime)


class JumpProcess(eqx.Module):
    """The `Method` of `Particles`, for use in compiled code. It finds its own jumps in any leg."""

    net: Network
    method: Exact = eqx.field(static=True, default=Exact())

    def begin(self, start: Population, n: int, key: PRNGKeyArray) -> Particles:
        """`n` cells at t = 0. The events of that instant fire in the first leg, however short."""
        structure, plan = self.net.structure, self._plan(n)
        differ = bool(start.varied(structure) or structure.varied)

        def one(key: PRNGKeyArray) -> tuple[State, dict[str, Array], Array, Array]:
            own, score = draw_own(self.net, key) if own_draws(structure) else ({}, 0.0)
            kinetics = self.net.kinetics(own)
            initial, log_density = start.draw(kinetics, key)
            counts, molecules, status = starting_counts(plan, kinetics, initial)
            gone = not differ and vanishes(plan.layout, molecules)
            status = first_failure(status, (gone, Status.NO_MOLECULES))
            amounts = counts + (molecules - lax.stop_gradient(molecules))
            state = before_start(JumpModel.of(kinetics, plan.layout), amounts)
            own = {name: kinetics.constants[name] for name in own_constants(structure)}
            return state, own, log_density + score, status

        first, later = jax.random.split(key)
        states, own, log_weight, statuses = jax.vmap(one)(jax.random.split(first, n))
        status, queues = statuses.max(), _by_particle(empty_queues(plan.layout, n))
        log_weight = blank_unless_ok(log_weight, status)
        return Particles(
            jnp.zeros(()), states.amounts, states.regime, log_weight, later, status, own, queues
        )

    def advance(self, known: Particles, leg: Leg) -> Particles:
        """From the start of the leg, with the events up to its end and at it."""
        n, plan = len(known.amounts), self._plan(len(known.amounts))
        key, later = jax.random.split(known.key)
        runs = jnp.minimum(jnp.arange(plan.capacity), n - 1)
        amounts, regime, own = jax.tree.map(
            lambda x: x[runs], (known.amounts, known.regime, known.own)
        )
        kinetics = self.net.kinetics()
        chunk = Chunk(
            model=self._model(plan, kinetics, regime.assigned, own),
            counts=lax.stop_gradient(amounts.T),
            root=streams.root_of(key),
            first=jnp.array(0),
            size=jnp.array(n),
            ts=jnp.asarray(leg.end, float)[None],
            times=1,
            status=first_failure(known.status, (~kinetics.valid, Status.INVALID_VALUES)),
            resumed=Resumption(
                jnp.asarray(leg.start, float), *_by_lane((regime.triggers, known.queues))
            ),
        )
        finished = run_chunk(plan, chunk, amounts)
        triggers, queues = jax.tree.map(
            lambda x: x[:n], _by_particle((finished.triggers, finished.queues))
        )
        parameters = regime.assigned.like(finished.parameters[:n, 0])
        log_weight = blank_unless_ok(known.log_weight + finished.log_weight[:n, 0], finished.status)
        return known._replace(
            t=chunk.ts[0],
            amounts=finished.counts[:n, 0],
            regime=known.regime._replace(parameters=parameters, triggers=triggers),
            log_weight=log_weight,
            key=later,
            status=finished.status,
            queues=queues,
            firings=None if known.firings is None else known.firings + finished.firings[:n],
        )

    def across(self, known: Particles, leg: Leg) -> Particles:
        return known

    def _plan(self, n: int) -> BlockPlan:
        return resumable_plan(self.method.layout(self.net.structure, False), self.method, n)

    def _model(
        self, plan: BlockPlan, kinetics: Kinetics, assigned: Named, own: Mapping[str, Array] | None
    ) -> JumpModel:
        """Each run takes its assigned parameters for its own constants, which the score covers."""
        model = JumpModel.of(kinetics, plan.layout)
        if own:
            numbers = jax.vmap(
                lambda own: JumpModel.of(self.net.kinetics(own), plan.layout).numbers, out_axes=-1
            )(own)
        elif assigned.names:
            numbers = model.per_lane(lambda one, _: one.numbers, jnp.zeros(plan.capacity))
        else:
            return model
        numbers = numbers._replace(constants={**numbers.constants, **assigned})
        return dataclasses.replace(model, numbers=numbers, varied=True)


def own_constants(structure: Structure) -> tuple[str, ...]:
    """The parameters that start differently in each cell."""
    differing = reached_from(structure, ()) if structure.varied else set()
    units = (structure.unit_of(name).relative_volume for name in structure.species)
    if sizes := differing & structure.reads(["volume", *units]) - {*structure.outputs}:
        raise ModelError(
            f"{min(sizes)} differs between cells, so particles share no unit: vary a rate instead"
        )
    return tuple(name for name in structure.constants if name in differing)


def _by_lane(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def _by_particle(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)
