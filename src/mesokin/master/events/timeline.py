"""How events move probability among the states of a plan, at the values of the moment.

Where these values lead to a state that the plan lacks, the probability is lost, and so counts
toward the error bound.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.master.events.draws import chances_of
from mesokin.master.events.plan import Cascades, Entries, EventPlan, Witnesses
from mesokin.master.events.rounding import is_whole, outcomes
from mesokin.master.events.rules import Kind, Rules, Valuation, clock_at
from mesokin.master.events.thinning import Thinning
from mesokin.master.generator import Chain, Relay, Timeline
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.lattice import find_rows
from mesokin.process.events import JUST_BEFORE
from mesokin.process.switches import reads_clock, switches_in

# An assigned value is the one in the table if it is this close, for its size. The size includes a
# share of the former value, whose rounding error outlasts a cancellation.
_SAME_VALUE, _FORMER_SHARE = 1e-9, 1e-3


def chain_with_events(plain: Chain, rules: Rules, plan: EventPlan, end: Float[Array, ""]) -> Chain:
    """The `plain` chain, which has only the counts of a plan's states, with all else in them."""
    kinetics, graph, rows = plain.kinetics, plain.graph, rules.split(plan.rows)
    fixed = jnp.where(plain.transitions.counted, 0.0, plain.counts[0])
    valuation = Valuation.at_start(rules, kinetics, fixed, jnp)
    valuation, starts, clear = _values_and_times(valuation, plan, end)
    epochs, kinds = rows.epoch[:, 0].astype(int), rows.kind[:, 0]
    # An epoch that never comes holds no probability, and any finite time will do for it.
    times = jnp.where(starts < jnp.inf, starts, 0.0), jnp.where(clear < jnp.inf, clear, 0.0)
    settled = graph.real & valuation.settled(rows, clock_at(kinetics, times[1][epochs]))
    opening, unplanned = _relay(valuation, plan, plan.opening, *times)
    sudden = _relay(valuation, plan, plan.sudden, *times)[0] if plan.sudden.depth else None
    broken = kinds == Kind.BROKEN
    births = None
    if plan.births is not None:
        births, more = _relay(valuation, plan, plan.births, *times, dividing=True)
        unplanned = [unplanned, more]
    thinnings = _thinnings(valuation, plan)
    timeline = Timeline(
        starts,
        epochs,
        plan.onward,
        plan.firsts,
        broken,
        opening,
        sudden,
        plan.width,
        thinnings,
        births,
    )
    assigned, counts = valuation.registers(rows), plain.counts
    for name in filter(rules.structure.index.__contains__, assigned):
        i = rules.structure.index[name]
        counts = counts.at[:, i].set(assigned[name] * kinetics.molecules_per_unit[i])
    unknown = no_derivative_by(unplanned, _thresholds(valuation, plan))
    return dataclasses.replace(
        plain,
        graph=graph._replace(inner=graph.inner & settled),
        counts=counts,
        initial=jnp.where(kinds == Kind.STARTING, plain.initial, 0.0) * (1 + unknown),
        passed=settled & (rows.passed[:, 0] > 0),
        assigned=assigned,
        timeline=timeline,
    )


def _thinnings(valuation: Valuation, plan: EventPlan) -> tuple[Thinning, ...]:
    """What a birth thins is thinned as the first epoch opens."""
    if plan.thinning is None:
        return ()
    rules, kinetics = valuation.rules, valuation.kinetics
    scope, first = kinetics.scope(kinetics.at_start), jnp.arange(len(plan.firsts)) == 0
    return tuple(
        Thinning.of(lines, scope.value(x.kept), epochs | (first & (x.event == rules.birth)))
        for x, lines, epochs in zip(rules.thinned, plan.lines, plan.thinning.T, strict=True)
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

    def epoch(
        state: tuple[Array, Array, Array], part: tuple[Entries, Witnesses]
    ) -> tuple[tuple, tuple]:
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
        since = lax.stop_gradient(clear)
        times = witnesses.next_epoch(valuation._replace(table=table), since, end)
        return (table, *times), times

    first = valuation.table
    state = (jnp.pad(first, (0, plan.values - len(first))), jnp.zeros(()), jnp.zeros(()))
    (table, *_), times = lax.scan(epoch, state, (plan.entries, plan.witnesses))
    starts, clear = (jnp.append(0.0, t) for t in times)
    return valuation._replace(table=table), starts, clear


def _relay(
    valuation: Valuation,
    plan: EventPlan,
    cascades: Cascades,
    starts: Array,
    clear: Array,
    dividing: bool = False,
) -> tuple[Relay, Array]:
    """One step from each unsettled state; and counts whose derivative needs states not planned."""
    rules, kinetics, size, shape = (
        valuation.rules,
        valuation.kinetics,
        len(plan.rows),
        cascades.places.shape,
    )
    places = cascades.places.ravel()
    real = places < size
    rows = rules.split(plan.rows[jnp.where(real, places, places[0])])
    rows = rules.dividing(rows) if dividing else rows
    epochs = rows.epoch[:, 0].astype(int)
    now = clock_at(kinetics, clear[epochs])
    rows = valuation.look(valuation.begin(rows, clock_at(kinetics, JUST_BEFORE)), now)
    chosen = valuation.first_due(rows)
    drawn = None if cascades.drawn is None else cascades.drawn.reshape(len(places), -1)
    then = clock_at(kinetics, starts[epochs])
    molecules, values = valuation.assigned(rows, chosen, then, drawn)
    registers = cascades.registers.reshape(values.shape)
    scale = jnp.abs(values) + _FORMER_SHARE * jnp.abs(valuation.registers(rows).array)
    as_planned = (chosen == cascades.chosen.reshape(chosen.shape)).all(axis=1)
    as_planned &= (jnp.abs(values - valuation.table[registers]) <= _SAME_VALUE * scale).all(axis=1)
    rounded = np.zeros((chosen.shape[1], molecules.shape[1]), bool)
    for group in plan.uneven:
        rounded[group.event, group.species] = True
    as_planned &= (is_whole(molecules, jnp) | (chosen @ rounded)).all(axis=1)

    reached = outcomes(molecules, chosen, plan.uneven, jnp)
    member = jnp.zeros(size, bool).at[places].set(True, mode="drop")
    if dividing:
        targets, found = find_rows(rules.starting(reached.counts, jnp), plan.rows)
        restored = jnp.abs(values - valuation.table[: values.shape[1]]) <= _SAME_VALUE * scale
        found &= as_planned & (restored | rules.reset).all(axis=1)
    else:
        after = rules.fired(rows, chosen)._replace(counts=reached.counts, registers=registers)
        targets, found = find_rows(valuation.look(after, now).joined(jnp), plan.rows)
        unsettled = jnp.zeros(size, bool).at[plan.opening.places].set(True, mode="drop")
        found &= as_planned & (member | ~unsettled)[targets]
    valid, unplanned = reached.valid, real & (reached.near & reached.valid & ~found).any(axis=0)
    if drawn is not None:
        chances, usable = chances_of(valuation, rows, chosen, then, drawn)
        beyond = (drawn < 0).any(axis=1)
        valid, found, unplanned = (valid | beyond) & usable, found & ~beyond, unplanned & ~beyond
        reached = reached._replace(chances=reached.chances * chances)
    lost, broken = plan.firsts[epochs], plan.firsts[epochs] + 1
    targets = jnp.where(valid, jnp.where(found, targets, lost), broken)
    chances = jnp.where(jnp.isfinite(reached.chances), reached.chances, 1 / len(targets))
    targets, chances = (jnp.moveaxis(x.reshape(-1, *shape), 0, 1) for x in (targets, chances))
    relay = Relay(cascades.places, targets, chances, plan.firsts, member, cascades.depth)
    return relay, jnp.where(unplanned, molecules.T, 0.0)


def _thresholds(valuation: Valuation, plan: EventPlan) -> list[Array]:
    """The numbers that move in whole steps the states at which something happens."""
    rules, structure = valuation.rules, valuation.rules.structure
    stepped = [
        switch
        for switch in switches_in(structure, [event.condition for event in rules.events])
        if not reads_clock(structure, switch) and structure.reads([switch]) & {*structure.species}
    ]
    read = structure.reads([*stepped, *([] if rules.until is None else [rules.until])])
    scope = valuation.scope(rules.split(plan.rows), {})
    numbers = [scope[k] for k in (*structure.constants, *structure.species) if k in read]
    return [valuation.kinetics.molecules_per_unit, *numbers]
