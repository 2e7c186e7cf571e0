"""Where to look for a task's states: its seeds, a rough path, and the states within any bounds."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mesokin.master.condition import satisfied, scope_at
from mesokin.master.delays.layers import Layers
from mesokin.master.events.rules import Kind
from mesokin.master.events.search import search
from mesokin.master.pools import pooling, totals_of
from mesokin.master.solvers import classes
from mesokin.master.space import bursts
from mesokin.master.space.band import narrowed
from mesokin.master.space.bounds import CountBounds, Vector, mean_path
from mesokin.master.space.graph import Counts, explore
from mesokin.master.space.transitions import Transitions
from mesokin.master.task import Task, starting
from mesokin.master.truncation import Truncation
from mesokin.network.draws import source_of
from mesokin.network.influence import downstream
from mesokin.numerics.compiled import jit
from mesokin.numerics.distributions import Geometric
from mesokin.process.status import raise_if_concrete

# Each widening compiles the events anew, which costs far more than so many states on one axis do.
_AMPLE = 200

_lengths = jit(Layers.lengths, static_argnums=0)


class Region(NamedTuple):
    """For a task on the host. Its bounds are on each count, each total of stages and each register.

    Attributes:
        fixed: The starting counts, which the species that are not counted keep.
        end: The last time, unless it is stationary.
        modes: The steady states of the rate equations, if it is.
        corners: Counts that the first bounds must hold.
        earlier: States that they must hold too.
    """

    task: Task
    most: int
    fixed: Vector
    end: float | None
    seeds: Counts
    path: Counts
    modes: Counts
    corners: Counts
    earlier: Truncation | None

    @classmethod
    def of(
        cls,
        task: Task,
        most: int,
        toward: Vector | None,
        earlier: Truncation | None,
        more_seeds: Counts | None,
    ) -> "Region":
        host, transitions = task.kinetics, task.transitions
        untimed = dataclasses.replace(task, ts=None, written=None)
        mean, fixed, status = jax.device_get(starting(untimed))
        raise_if_concrete(status, ())
        end = None if task.ts is None else float(np.asarray(task.ts)[-1])
        seeds = task.start.support(host, transitions.known, most)
        others = [] if more_seeds is None else [more_seeds]
        others += [] if earlier is None else [_seeds_of(earlier)]
        seeds, modes = np.vstack([seeds, *others]), seeds[:0]
        if end is None:
            counts, steady = jax.device_get(classes.fixed_points(host, transitions, fixed))
            modes = counts[steady]
        corners = [seeds.min(axis=0), seeds.max(axis=0)]
        corners += [] if toward is None else [pooling(host.structure).clip(max=1) @ toward]
        path = _rough_path(
            task, mean, _growing(task, end), functools.partial(_stopped, task, fixed)
        )
        corners = np.array(corners) * transitions.counted
        corners[0, [x.species for x in (task.rules.thinned if task.rules else ())]] = 0
        return cls(task, most, fixed, end, seeds, path, modes, corners, earlier)

    def extent(self, columns: Float[np.ndarray, "*states columns"]) -> np.ndarray:
        """What the bounds are on, given the counts and the ages of any registers."""
        if not self.task.stages:
            return columns
        totals = totals_of(self.task.kinetics.structure, self.task.stages)
        return np.concatenate([columns, columns[..., : len(totals)] @ totals], axis=-1)

    def extent_of(self, states: Truncation) -> Float[np.ndarray, "states axes"]:
        counts, plan = states.graph.counts, states.plan
        return self.extent(counts if plan is None else np.c_[counts, plan.ages])

    def _new(self, counts: Counts) -> Float[np.ndarray, "states axes"]:
        """The extent before any event."""
        rules = self.task.rules
        return self.extent(np.pad(counts, ((0, 0), (0, len(rules.registers) if rules else 0))))

    def first_bounds(self) -> CountBounds:
        transitions = self.task.transitions
        bulk = np.vstack([self.path, self.modes, self.fixed * transitions.counted])
        bounds = CountBounds.around(self._new(bulk))
        if transitions.bursts:
            bounds = bounds.for_bursts(*self._new(self._burst_scales()))
        rules, free = self.task.rules, transitions.counted & ~transitions.conserved
        if rules and (rules.thinned or any(rules.draws) or self.task.cycling) and free.sum() <= 1:
            bounds = bounds._replace(
                margins=np.minimum(3 * bounds.margins, bounds.margins + _AMPLE)
            )
        # A total of stages need reach no further than each of them.
        extents = [self._new(self.corners).clip(max=self.corners.max()), self._new(self.seeds)]
        if (earlier := self.earlier) is not None:
            extents.append(self.extent_of(earlier)[earlier.graph.inner])
        extents = np.vstack(extents)
        return bounds.including(extents.min(axis=0)).including(extents.max(axis=0))

    def _burst_scales(self) -> Float[np.ndarray, "2 species"]:
        """For each species, the largest mean and geometric mean of the bursts that lead to it."""
        kinetics, transitions = self.task.kinetics, self.task.transitions
        structure, scales = kinetics.structure, np.zeros((2, len(self.fixed)))
        sources = bursts.sources_at(kinetics, transitions, self._whole(self.path))
        for burst, source in zip(transitions.bursts, sources, strict=True):
            reached = downstream(structure, structure.species)[burst.species] & transitions.counted
            mean = np.nan_to_num(np.max(source.mean), posinf=0.0)
            scales = np.maximum(
                scales, np.outer([mean, mean * isinstance(source, Geometric)], reached)
            )
        # The stages of a delay share out what a burst brings.
        totals = totals_of(structure, self.task.stages)
        return scales / np.maximum(totals @ totals.sum(axis=0), 1)

    def _whole(self, counts: Counts) -> Counts:
        """With the species that are not counted."""
        return np.where(self.task.transitions.counted, counts, self.fixed)

    def first_transitions(self) -> Transitions:
        task = self.task
        if not task.transitions.bursts:
            return task.transitions
        watchful = task.until is not None or (task.rules is not None and not all(task.rules.timed))
        found = bursts.with_ranges(
            task.kinetics, task.transitions, self._whole(self.path), watchful
        )
        return (
            bursts.with_wider_ranges(found, self.earlier.transitions.ranges)
            if self.earlier
            else found
        )

    def states(self, bounds: CountBounds, transitions: Transitions) -> Truncation:
        task, plan, moves = self.task, None, transitions.moves

        def contains(columns: np.ndarray) -> np.ndarray:
            return bounds.contains(self.extent(columns))

        if (rules := task.rules) is None:
            stopped = functools.partial(_stopped, task, self.fixed)
            graph = explore(moves, self.seeds, lambda x: contains(x) & ~stopped(x), self.most)
            graph = narrowed(moves, graph) if self.end is None else graph
        else:
            given = (task.kinetics, self.fixed * ~transitions.counted, self.seeds, contains)
            graph, plan = search(rules, moves, *given, self.end or 0.0, self.most)
        if transitions.copies > 1:
            longest = np.ptp(graph.counts[:, [x.species for x in transitions.bursts]], axis=0).max()
            transitions = transitions.sized(transitions.ranges, _doublings(int(longest)))
        choices = (task.until, self.end is None, rules, plan)
        at_rest = task.ts is None or bool(task.cycling or (task.layers and task.layers.resting))
        found = Truncation(task.kinetics.structure, transitions, graph, *choices)
        return dataclasses.replace(found, stages=task.stages, at_rest=at_rest)


def _doublings(longest: int) -> int:
    """In coarse steps, so that wider states seldom compile anew for this."""
    return next(count for count in (8, 10, 13, 16, 32) if longest < 2**count)


def _stopped(task: Task, fixed: Vector, counts: np.ndarray) -> Any:
    if task.until is None:
        return np.False_
    with np.errstate(all="ignore"):
        counts = np.where(task.transitions.counted, counts, fixed)
        return satisfied(task.until, task.kinetics, counts, np)


def _seeds_of(states: Truncation) -> Counts:
    if states.plan is None or states.rules is None:
        return states.graph.counts[states.graph.inner]
    return states.graph.counts[states.rules.split(states.plan.rows).kind[:, 0] == Kind.STARTING]


def _growing(task: Task, end: float | None) -> float | None:
    """For how long to follow the rate equations, which leave out that cells divide."""
    division = task.shown.structure.division
    if (
        end is None
        or division is None
        or division.after is None
        or task.shown.structure.changes(division.after)
    ):
        # Cycles that only repeat a network without division must last until it settles.
        end = None if task.cycling else end
        return end
    scope = scope_at(task.shown, task.shown.initial * task.shown.molecules_per_unit, np, {"t": 0.0})
    length = source_of(division.after, scope)
    # A stable species has two cycles' worth at division, and more after a long one.
    longest = float(2 * length.mean + 6 * np.sqrt(length.variance))
    return longest if task.cycling else min(end, longest)


def _rough_path(task: Task, start: Vector, end: float | None, stopped: Any) -> Counts:
    kinetics, transitions, layers = task.kinetics, task.transitions, task.layers
    if layers is None:
        return mean_path(kinetics, transitions, start, end, stopped)
    completing = transitions.only(tuple(not waits for waits in layers.waits))
    path = mean_path(kinetics, completing, start, end, stopped)
    lead = float(np.max(_lengths(layers, kinetics)))
    lead = lead if layers.resting else min(lead, end or 0.0)
    highest = np.where(transitions.counted, path.max(axis=0), start)
    return np.vstack(
        [path, mean_path(kinetics, transitions.only(layers.waits), highest, lead, stopped)]
    )
