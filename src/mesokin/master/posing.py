"""From the user's arguments to tasks, on a network that has neither delays nor history."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from mesokin.errors import ModelError
from mesokin.master.delays.layers import layers_of
from mesokin.master.delays.variants import REMEDY, Variant, without_delays
from mesokin.master.events.rules import rules_of
from mesokin.master.independence import independent_groups, varied_behind
from mesokin.master.result import Distribution
from mesokin.master.task import Cells, Task
from mesokin.network.expression import Expr, names_in
from mesokin.network.network import Network, kinetics_of
from mesokin.network.structure import Structure
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_sampling, as_times
from mesokin.process.population import Population, Start
from mesokin.process.stages import in_stages, pools_of, shown, stage_counts
from mesokin.process.starts import Sharp

Stages = tuple[tuple[int, int], ...]


class Model(NamedTuple):
    """A network as it was `written`, and the one that is `solved` in its place.

    Attributes:
        staged: With stages for its gamma delays, and its fixed ones still to be taken apart.
    """

    written: Network
    solved: Network
    staged: Structure
    stages: Stages
    variants: tuple[Variant, ...]

    @classmethod
    def of(
        cls, net: Network, at_rest: bool, sampling: Sampling | None, stages: Stages | None
    ) -> "Model":
        """Under `jit`, the `stages` of earlier states stand in for a CV that it hides."""
        structure = net.structure
        family = features.STATIONARY_MASTER_EQUATION if at_rest else features.MASTER_EQUATION
        features.require(structure, family)
        as_sampling(sampling, structure, at_rest=at_rest)
        stages = stages or tuple(stage_counts(net).items())
        _require_one_shape(structure, stages)
        staged = in_stages(net, dict(stages))
        solved, variants = without_delays(staged)
        return cls(net, solved, staged.structure, stages, variants)

    def population(self, start: Start) -> Population:
        population = Population.of(start)
        return population.in_stages(self.solved.structure) if self.stages else population

    def task(
        self, ts: ArrayLike | None, start: Population, until: Expr | None, watched: Sequence[str]
    ) -> Task:
        """For the `watched` species, formulas and assigned parameters."""
        structure = self.solved.structure
        if ts is None and until is not None:
            raise ModelError("a first passage is a time course: pass ts with until")
        watched = [*watched, *structure.reads([] if until is None else [until])]
        transitions, rules = rules_of(structure, watched, until)
        layers = (
            layers_of(self.staged, self.variants, transitions, rules) if self.variants else None
        )
        if layers is not None and until is not None:
            step = self.staged.steps[self.variants[0].original]
            raise ModelError(
                f"the master equation cannot stop paths while `{step}` has a fixed delay: {REMEDY}"
            )
        task = Task(
            kinetics_of(self.solved),
            None if ts is None else as_times(ts),
            start,
            transitions,
            until,
            rules,
            written=None if self.solved is self.written else kinetics_of(self.written),
            layers=layers,
            stages=self.stages,
        )
        return self._with_cells(task, watched) if structure.varied else task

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
        if not (varied := varied_behind(structure, structure.reads(laws))):
            return task
        others = {name: net[name] for name in structure.varied if name not in varied}
        cells = Cells(net, self.written, net.set(others) if others else net)
        return dataclasses.replace(task, cells=cells)


def _require_one_shape(structure: Structure, stages: Stages) -> None:
    for step in (structure.steps.get(j) for j, _ in stages):
        if step is None:
            raise ModelError("these states were chosen for another network: choose them again")
        if varied_behind(structure, names_in(step.after.args[1])):  # pyright: ignore[reportAttributeAccessIssue]
            raise ModelError(
                f"the CV in `{step}` sets a number of stages, so it cannot differ between cells: "
                "give it one value, or use simulate"
            )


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
    """A task for each independent part. A stop ties all together, since it stops them all."""
    model = Model.of(net, ts is None, sampling, stages)
    structure = model.solved.structure
    if until is not None:
        return [model.task(ts, model.population(start), until, watched)]
    if isinstance(start, Distribution):
        correlated = [pools_of(structure, part.varying) for part in start.parts]
    else:
        parts = model.population(start).parts(structure)
        correlated = [part.names for part in parts if not isinstance(part, Sharp)]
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
