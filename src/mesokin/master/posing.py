"""From the user's arguments to tasks, on a network that has neither delays nor history."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from mesokin.errors import ModelError, listing
from mesokin.master.delays.layers import layers_of
from mesokin.master.delays.variants import REMEDY, Variant, without_delays
from mesokin.master.division.cycle import Cycling, one_cycle
from mesokin.master.division.phases import in_phases
from mesokin.master.events.rules import rules_of, with_birth
from mesokin.master.independence import independent_groups, varied_behind
from mesokin.master.result import Distribution
from mesokin.master.rounded import WithRounded, rounded_draws
from mesokin.master.space.transitions import Transitions
from mesokin.master.task import Cells, Task
from mesokin.network.division import AGE, BIRTH, CYCLE
from mesokin.network.draws import by_means, is_draw
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.network import Network, kinetics_of
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import format_expression, is_hidden
from mesokin.numerics.tracing import concrete
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_sampling, as_times
from mesokin.process.population import Population, Start
from mesokin.process.stages import (
    count_stages,
    in_stages,
    is_gamma,
    pools_of,
    shown,
    shown_species,
    stage,
)
from mesokin.process.starts import Sharp

Stages = tuple[tuple[int, int], ...]

# The place of a gamma cycle among the `Stages`, beside those of reactions.
_CYCLE = -1
# With more species than this that vary freely, stages make the band too wide to eliminate.
_MOST_FREE = 2


class Model(NamedTuple):
    """A network as it was `written`, and the one that is `solved` in its place.

    Attributes:
        staged: With stages for its gamma delays, and its fixed ones still to be taken apart.
        draws: The initial values that are `Rounded`, and no longer have a `~`.
    """

    written: Network
    solved: Network
    staged: Structure
    stages: Stages
    variants: tuple[Variant, ...]
    cycling: Cycling | None
    draws: dict[str, Call]

    @classmethod
    def of(
        cls, net: Network, at_rest: bool, sampling: Sampling | None, stages: Stages | None
    ) -> "Model":
        """Under `jit`, the `stages` of earlier states stand in for a CV that it hides."""
        structure, division = net.structure, net.structure.division
        family = features.STATIONARY_MASTER_EQUATION if at_rest else features.MASTER_EQUATION
        features.require(structure, family)
        sampling = as_sampling(sampling, structure, at_rest=at_rest)
        _require_sampled(structure, sampling, at_rest)
        gammas: dict[int, Any] = {
            j: step.after for j, step in structure.steps.items() if is_gamma(step.after)
        }
        if division and not at_rest and is_gamma(division.after):
            gammas[_CYCLE] = division.after
        counts = _stage_counts(net, gammas, stages)
        staged = in_stages(net, {j: count for j, count in counts.items() if j != _CYCLE})
        staged = _with_counted_pools(staged) if counts else staged
        draws = rounded_draws(staged.structure)
        staged = staged.set({name: staged[name] for name in draws}) if draws else staged
        (solved, variants), cycling = without_delays(staged), None
        if _CYCLE in counts:
            solved = in_phases(solved, counts[_CYCLE])
        elif division and division.after is not None and at_rest:
            solved, cycling = one_cycle(solved), Cycling(division.after, sampling)
        return cls(net, solved, staged.structure, tuple(counts.items()), variants, cycling, draws)

    def followed(self, watched: Sequence[str]) -> Sequence[str]:
        """Without the age, unless all cells have the same one. What else it is read with stays."""
        structure = self.written.structure
        if not structure.division or (self.cycling is None and _keeps_time(structure)):
            return watched
        aged = [name for name in watched if not structure.reads([name]).isdisjoint({BIRTH, CYCLE})]
        changing = {*structure.species, *structure.assigned} - {BIRTH, CYCLE}
        return [*(k for k in watched if k not in aged), *sorted(structure.reads(aged) & changing)]

    def population(self, start: Start) -> Population:
        population = Population.of(start)
        population = population.in_stages(self.solved.structure) if self.stages else population
        return (
            WithRounded(population.start, {}, tuple(self.draws.items()))
            if self.draws
            else population
        )

    def task(
        self, ts: ArrayLike | None, start: Population, until: Expr | None, watched: Sequence[str]
    ) -> Task:
        """For the `watched` species, formulas and assigned parameters."""
        structure = self.solved.structure
        if ts is None and until is not None:
            raise ModelError("a first passage is a time course: pass ts with until")
        watched = [*self.followed(watched), *structure.reads([] if until is None else [until])]
        transitions, rules = rules_of(structure, watched, until)
        layers = (
            layers_of(self.staged, self.variants, transitions, rules) if self.variants else None
        )
        if layers is not None and until is not None:
            step = self.staged.steps[self.variants[0].original]
            raise ModelError(
                f"the master equation cannot stop paths while `{step}` has a fixed delay: {REMEDY}"
            )
        cycling = self.cycling
        if ts is None and not (cycling or layers):
            cycling = self._relaxing(transitions)
        rules = rules if cycling is None else with_birth(structure, rules)
        task = Task(
            kinetics_of(self.solved),
            None if ts is None else as_times(ts),
            start,
            transitions,
            until,
            rules,
            written=None if self.solved is self.written else kinetics_of(self.written),
            layers=layers,
            cycling=cycling,
            stages=self.stages,
        )
        return self._with_cells(task, watched) if structure.varied else task

    def _relaxing(self, transitions: Transitions) -> Cycling | None:
        """Cycles with no division at their end, if following these to rest is the cheaper way."""
        structure, steps = self.solved.structure, self.written.structure.steps
        chains = [
            j for j, n in self.stages if n > 1 and transitions.counted[structure.index[stage(j, n)]]
        ]
        if not chains or np.sum(transitions.counted & ~transitions.conserved) <= _MOST_FREE:
            return None
        return Cycling(
            call("*", 2.0, call("+", *(by_means(steps[j].after) for j in chains))), "lineage"
        )

    def _with_cells(self, task: Task, watched: Sequence[str]) -> Task:
        net, structure, transitions = self.solved, self.solved.structure, task.transitions
        laws = [*watched, *np.array(structure.species)[transitions.known].tolist()]
        laws += [
            x
            for j in transitions.reactions
            for x in (structure.rates[j], *structure.reactions[j].sizes)
        ]
        laws += [
            x for event in (task.rules.events if task.rules else ()) for x in event.expressions
        ]
        laws += [delay for lead in (task.layers.leads if task.layers else ()) for delay in lead]
        laws += [x.kept for x in (task.rules.thinned if task.rules else ())]
        laws += [task.cycling.length] if task.cycling else []
        laws += [
            draw for name, draw in self.draws.items() if transitions.known[structure.index[name]]
        ]
        if not (varied := varied_behind(structure, structure.reads(laws))):
            return task
        others = {name: net[name] for name in structure.varied if name not in varied}
        cells = Cells(net, self.written, net.set(others) if others else net)
        return dataclasses.replace(task, cells=cells)


def _with_counted_pools(staged: Network) -> Network:
    """The molecules that wait for nothing are counted too, though they may be in no reaction."""
    structure = staged.structure
    pools = [k for k, i in structure.index.items() if is_hidden(k) and not structure.whole[i]]
    idle = [Reaction(pools, pools, law=0.0)]
    return (
        staged.rebuilt(staged.declared_values(), reactions=[*staged.reactions, *idle])
        if pools
        else staged
    )


def _keeps_time(structure: Structure) -> bool:
    """Whether all cells divide at the same times, if they do at all."""
    if (division := structure.division) is None:
        return True
    return not (
        division.after is None or is_draw(division.after) or structure.changes(division.after)
    )


def _require_sampled(structure: Structure, sampling: Sampling, at_rest: bool) -> None:
    """Refuse the dividing cells that the master equation cannot describe."""
    if (division := structure.division) is None:
        return
    # A population of cells that all divide together is as a lineage is.
    if sampling == "population" and not (at_rest or _keeps_time(structure)):
        raise ModelError(
            "along time the master equation follows a lineage, which differs from a population "
            "where cycles differ: leave out ts for cells at rest, or use simulate"
        )
    timing = structure.reads([division.condition if division.after is None else division.after])
    if sampling == "population" and (varied := varied_behind(structure, timing)):
        raise ModelError(
            f"{listing(sorted(varied))} differs between cells and changes their cycle, so the "
            'fastest take over a population: pass sampling="lineage", or use simulate'
        )
    laws = [*structure.rates, *structure.sizes]
    laws += [x for event in structure.events if event is not division for x in event.expressions]
    laws += [value for _, value in division.stated]
    laws += [] if is_draw(division.after) else [division.condition]
    if not (at_rest or _keeps_time(structure)) and AGE in structure.reads(laws):
        raise ModelError(
            f"with `{division}` cells differ in age, which the network reads, and along time the "
            "master equation has no states for that: use simulate"
        )


def _stage_counts(net: Network, gammas: dict[int, Any], given: Stages | None) -> dict[int, int]:
    for duration in gammas.values():
        if varied_behind(net.structure, names_in(duration.args[1])):
            raise ModelError(
                f"the CV of {format_expression(duration)} sets a number of stages, so it cannot "
                "differ between cells: give it one value, or use simulate"
            )
    if given and dict(given).keys() == gammas.keys() and concrete(net) is None:
        return dict(given)
    return {j: count_stages(net, duration) for j, duration in gammas.items()}


def pose(
    net: Network,
    ts: ArrayLike | None,
    start: Start,
    until: Expr | None,
    watched: Sequence[str],
    sampling: Sampling | None = None,
    stages: Stages | None = None,
) -> Task:
    """The checked arguments as one task."""
    model = Model.of(net, ts is None, sampling, stages)
    return model.task(ts, model.population(start), until, watched)


def pose_parts(
    net: Network,
    ts: ArrayLike | None,
    start: Start,
    until: Expr | None,
    watched: Sequence[str],
    sampling: Sampling | None = None,
    stages: Stages | None = None,
) -> list[Task]:
    """A task for each independent part. A stop ties all together, and so does a random age."""
    model = Model.of(net, ts is None, sampling, stages)
    structure = model.solved.structure
    watched = model.followed(watched)
    if until is not None or model.cycling or not _keeps_time(net.structure):
        return [model.task(ts, model.population(start), until, watched)]
    if isinstance(start, Distribution):
        correlated = [pools_of(structure, part.varying) for part in start.parts]
    else:
        parts = model.population(start).parts(structure)
        correlated = [part.names for part in parts if not isinstance(part, Sharp)]
    correlated += [(name, *names_in(draw)) for name, draw in model.draws.items()]
    correlated += [tuple(pools) for pools in shown_species(structure).values() if model.stages]
    # A delay that differs between cells ties together all that its reaction changes.
    for j, step in model.staged.steps.items() if structure.varied else ():
        if varied_behind(structure, delay := names_in(step.after)):
            correlated.append((*model.staged.reactions[j].changed, *delay))
    groups, read = independent_groups(structure, watched, correlated), structure.reads(watched)
    if len(groups) <= 1:
        return [model.task(ts, model.population(start), None, watched)]
    varying = set().union(*groups)
    constant = {k for k in structure.species if varying.isdisjoint(structure.reads([k]))}
    formulas = [k for k in watched if k not in structure.index and varied_behind(structure, [k])]

    def posed(group: set[str]) -> Task:
        own = start.over({*group, *map(shown, group)}) if isinstance(start, Distribution) else start
        whole = [k for k in formulas if structure.reads([k]) & varying <= group]
        return model.task(
            ts, model.population(own), None, [*sorted(read & (group | constant)), *whole]
        )

    return list(map(posed, groups))
