"""How events move probability among the states of a plan, at the values of the moment.

Where these values lead to a state that the plan lacks, the probability is lost, and so counts
toward the error bound.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.events.epochs import next_epoch
from mesokin.master.events.plan import Cascades, Entries, EventPlan
from mesokin.master.events.rounding import is_whole, outcomes
from mesokin.master.events.rules import (
    BEFORE_START,
    BROKEN,
    STARTING,
    Augmented,
    Rules,
    Valuation,
    clock_at,
    first_values,
)
from mesokin.master.generator import Chain, Relay, Timeline
from mesokin.master.initial import initial_probabilities
from mesokin.master.space.graph import Graph, keys_of
from mesokin.master.space.transitions import Transitions
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.derivatives import without_derivative
from mesokin.process.population import Population
from mesokin.process.switches import switches_in


def chain_with_events(
    kinetics: Kinetics,
    transitions: Transitions,
    rules: Rules,
    graph: Graph,
    plan: EventPlan,
    fixed: Float[Array, " species"],
    start: Population,
    end: Float[Array, ""],
) -> Chain:
    """The network on the states of a plan, once the events of t = 0 have fired."""
    valuation = Valuation(
        rules, kinetics, jnp.where(transitions.counted, 0.0, fixed), jnp.zeros(0), jnp
    )
    valuation, starts, clear = _values_and_times(valuation, plan, end)
    rows = rules.split(plan.rows)
    epochs, kinds = rows.epoch[:, 0].astype(int), rows.kind[:, 0]
    # An epoch that never comes holds no probability, and any finite time will do for it.
    times = [jnp.where(t < jnp.inf, t, 0.0) for t in (starts, clear)]
    settled = graph.real & valuation.settled(rows, clock_at(kinetics, times[1][epochs]))
    opening, unknown = _relay(valuation, graph, plan, plan.opening, *times)
    sudden = _relay(valuation, graph, plan, plan.sudden, *times)[0] if plan.sudden.depth else None
    timeline = Timeline(
        starts, epochs, plan.onward, plan.firsts, kinds == BROKEN, opening, sudden, plan.width
    )
    starting = graph._replace(real=graph.real & (kinds == STARTING))
    p = opening.at(0)(initial_probabilities(kinetics, transitions, starting, start))
    unknown += without_derivative(_thresholds(valuation, rows)).sum()
    assigned, counts = valuation.registers(rows), rows.counts + valuation.fixed
    for name in filter(rules.structure.index.__contains__, assigned):
        i = rules.structure.index[name]
        counts = counts.at[:, i].set(assigned[name] * kinetics.molecules_per_unit[i])
    return Chain(
        kinetics,
        graph._replace(inner=graph.inner & settled),
        counts,
        initial=p * (1 + (unknown - lax.stop_gradient(unknown))),
        passed=settled & (rows.passed[:, 0] > 0),
        transitions=transitions,
        assigned=assigned,
        timeline=timeline,
    )


def event_links(chain: Chain) -> Any:
    """The sparse matrix that links each state to where an event or the clock can take it."""
    from scipy import sparse

    timeline, inner = jax.tree.map(np.asarray, (chain.timeline, chain.graph.inner))
    relay, size = timeline.opening, len(inner)
    places = np.broadcast_to(relay.places[:, None], relay.targets.shape)
    steps = (places < size) & (relay.chances > 0)
    (crossing,) = np.nonzero(inner & (timeline.starts[timeline.epochs + 1] < np.inf))
    here = np.append(places[steps], crossing)
    there = np.append(relay.targets[steps], timeline.onward[crossing])
    return sparse.csr_array((np.ones(len(here)), (here, there)), (size, size))


def _values_and_times(
    valuation: Valuation, plan: EventPlan, end: Array
) -> tuple[Valuation, Array, Array]:
    """The valuation with its table, when each epoch starts, and when to read its conditions.

    Values can depend on the time of their epoch, and the time of the next one on values. There is
    one more time than there are epochs: that at which the plan runs out.
    """
    rules = valuation.rules

    def epoch(state: tuple[Array, Array, Array], part: tuple[Entries, Any]) -> tuple[tuple, tuple]:
        (table, start, clear), (entries, witnesses) = state, part
        clock = clock_at(valuation.kinetics, jnp.where(start < jnp.inf, start, 0.0))

        def enter(table: Array, entry: Entries) -> tuple[Array, None]:
            def value(expr: Any, table: Array) -> Array:
                scope = valuation._replace(table=table).scope(rules.split(entry.rows), clock)
                return jnp.asarray(scope.value(expr), float)

            branches = [functools.partial(value, expr) for *_, expr in rules.settings]
            setting = jnp.where(entry.places == len(table) - 1, len(branches), entry.settings)
            new = lax.switch(setting, [*branches, lambda _: jnp.zeros(())], table)
            return table.at[entry.places].set(new), None

        table = lax.scan(enter, table, entries)[0] if rules.settings else table
        times = next_epoch(
            valuation._replace(table=table), witnesses, lax.stop_gradient(clear), end
        )
        return (table, *times), times

    first = jnp.array(first_values(rules, valuation.kinetics, valuation.fixed), float)
    state = (jnp.pad(first, (0, plan.values - len(first))), jnp.zeros(()), jnp.zeros(()))
    (table, *_), times = lax.scan(epoch, state, (plan.entries, plan.witnesses))
    starts, clear = (jnp.append(0.0, t) for t in times)
    return valuation._replace(table=table), starts, clear


def _relay(
    valuation: Valuation,
    graph: Graph,
    plan: EventPlan,
    cascades: Cascades,
    starts: Array,
    clear: Array,
) -> tuple[Relay, Float[Array, ""]]:
    """One step from each unsettled state, and a number whose derivatives are NaN if unknown."""
    kinetics, size, shape = valuation.kinetics, len(graph.real), cascades.places.shape
    places = cascades.places.ravel()
    real = places < size
    rows = valuation.rules.split(plan.rows[jnp.where(real, places, places[0])])
    epochs = rows.epoch[:, 0].astype(int)
    now = clock_at(kinetics, clear[epochs])
    rows = valuation.look(valuation.begin(rows, clock_at(kinetics, BEFORE_START)), now)
    chosen = valuation.first_due(rows)
    molecules, values = valuation.assigned(rows, chosen, clock_at(kinetics, starts[epochs]))
    registers = cascades.registers.reshape(values.shape)
    scale = jnp.abs(values) + 1e-3 * jnp.abs(valuation.registers(rows).array)
    as_planned = (chosen == cascades.chosen.reshape(chosen.shape)).all(axis=1)
    as_planned &= (jnp.abs(values - valuation.table[registers]) <= 1e-9 * scale).all(axis=1)
    rounded = np.zeros((chosen.shape[1], molecules.shape[1]), bool)
    for group in plan.uneven:
        rounded[group.event, group.species] = True
    as_planned &= (is_whole(molecules, jnp) | (chosen @ rounded)).all(axis=1)

    counts, chances, near = outcomes(molecules, chosen, plan.uneven, jnp)
    after = Augmented(counts, registers, rows.held, rows.pending & ~chosen, *rows[4:])
    targets, found = _find(valuation.look(after, now).joined(jnp), plan.rows, graph.real)
    member = jnp.zeros(size, bool).at[places].set(True, mode="drop")
    unsettled = jnp.zeros(size, bool).at[plan.opening.places].set(True, mode="drop")
    found &= as_planned & (member | ~unsettled)[targets]
    valid = jnp.all((counts >= 0) & (counts < 2.0**53), axis=-1)
    targets = jnp.where(found & valid, targets, plan.firsts[epochs] + ~valid)
    unknown = jnp.where(real & (near & valid & ~found).any(axis=0), molecules.T, 0.0)
    chances = jnp.where(jnp.isfinite(chances), chances, 1 / len(chances))
    targets, chances = (jnp.moveaxis(x.reshape(-1, *shape), 0, 1) for x in (targets, chances))
    relay = Relay(cascades.places, targets, chances, plan.firsts, member, cascades.depth)
    return relay, without_derivative(unknown).sum()


def _find(
    rows: Float[Array, "*rows columns"], among: Array, real: Bool[Array, " states"]
) -> tuple[Int[Array, "*rows"], Bool[Array, "*rows"]]:
    keys, wanted = jnp.where(real, keys_of(among), np.uint64(2**64 - 1)), keys_of(rows)
    order = jnp.argsort(keys)
    places = order[jnp.searchsorted(keys[order], wanted)]
    return places, keys[places] == wanted


def _thresholds(valuation: Valuation, rows: Augmented) -> Float[Array, " numbers"]:
    """The numbers that move in whole steps the states at which something happens."""
    rules, kinetics, structure = valuation.rules, valuation.kinetics, valuation.rules.structure
    stepped = [
        switch
        for switch in switches_in(structure, [event.condition for event in rules.events])
        if not rules.reads_clock(switch) and structure.reads([switch]) & {*structure.species}
    ]
    read = structure.reads([*stepped, *([] if rules.until is None else [rules.until])])
    scope = valuation.scope(rows, {})
    numbers = [scope[k] for k in (*structure.constants, *structure.species) if k in read]
    return jnp.concatenate([kinetics.molecules_per_unit, *map(jnp.ravel, numbers)])
