"""From solutions on states to a result, with its moments and its error bound."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.master.generator import EACH_STATE, Chain, arrivals, inflow
from mesokin.master.independence import varied_behind
from mesokin.master.parts import Part, joint
from mesokin.master.pools import pooling
from mesokin.master.result import Distribution
from mesokin.master.solution import Projection
from mesokin.master.task import Task
from mesokin.master.truncation import Truncation, Truncations
from mesokin.network.division import AGE
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.padding import padded, trimmed
from mesokin.process.stages import shown
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.units import Units

_LEFT_OUT = "was left out: it is not needed for keep, or it only accumulates and ts is not given"
_BY_AGE = "reads the age, which the master equation has summed over: use simulate or stationary"
_TOO_WIDE = "reads independent parts with too many joint states: combine their moments instead"
# A formula that reads several parts is summed over so many joint states: at once, and in all.
_MOST_JOINT, _MOST_SUMMED = 1e7, 1e9


def describe(
    tasks: Sequence[Task], found: Sequence[Projection], states: Sequence[Truncation] | None
) -> Distribution:
    """The result for independent parts. Their `states` are None where a transform hides them."""
    results = [_at_own_times(*pair) for pair in zip(tasks, found, strict=True)]
    if len(results) == 1:
        return dataclasses.replace(results[0], states=states and states[0])
    sizes = states and tuple(int(np.flatnonzero(x.graph.real).max()) + 1 for x in states)
    return dataclasses.replace(
        _combined(results, sizes), states=states and Truncations(tuple(states))
    )


def _at_own_times(task: Task, found: Projection) -> Distribution:
    """A solution may repeat the last time, to make their number a round one."""
    if task.ts is None or len(task.ts) == (size := len(found.error)):
        return _described(task, found)
    result = _described(dataclasses.replace(task, ts=padded(task.ts, size)), found)
    cut, (part,) = functools.partial(trimmed, size=len(task.ts)), result.parts
    timed = ("_mean", "_variance", "_passed", "_passing")
    fields = {name: jax.tree.map(cut, getattr(result, name)) for name in timed}
    part = dataclasses.replace(part, probabilities=cut(part.probabilities))
    return dataclasses.replace(result, ts=task.ts, parts=(part,), **fields)


class Summary(NamedTuple):
    """The moments of what can be read, and the probability of having passed with its rate."""

    mean: Float[Array, "times names"]
    variance: Float[Array, "times names"]
    passed: Float[Array, " times"]
    passing: Float[Array, " times"]


class _View(NamedTuple):
    """A chain's states in the names that the user wrote, and those that can be read from them."""

    counts: Float[Array, "states species"]
    assigned: Named
    followed: list[str]
    varying: tuple[str, ...]
    names: list[str]

    @classmethod
    def of(cls, task: Task, chain: Chain) -> "_View":
        structure, sums = task.shown.structure, pooling(task.kinetics.structure)
        counts = chain.counts @ sums if task.stages else chain.counts
        species, transitions = np.array(structure.species), task.transitions
        followed = species[~transitions.known @ sums == 0].tolist()
        counted = [k for k in species[transitions.counted @ sums > 0].tolist() if k in followed]
        own = [k for k in chain.assigned if k in structure.index or k in structure.assigned]
        names = _readable(structure, {*followed, *own})
        mixed = set() if task.cells is None else {*map(shown, task.cells.varied.structure.varied)}
        names = [name for name in names if _varied_in(structure, name, counted) <= mixed]
        return cls(counts, chain.assigned.select(own), followed, (*counted, *own), names)


def _varied_in(structure: Structure, name: str, counted: Collection[str]) -> set[str]:
    """The values that it reads and that differ between cells, other than through the `counted`."""
    return varied_behind(structure, structure.reads([name]) - {*counted, *structure.formulas})


def with_totals(task: Task, p: Float[Array, "times states"]) -> Float[Array, "times states"]:
    """With no derivative by the conserved totals of a stationary solve."""
    return p if task.ts is not None else p * _totals_factor(task)


def summarise(task: Task, chain: Chain, p: Array, names: list[str] | None = None) -> Summary:
    """For one cell's network. A stationary summary has no axis of times."""
    view = _View.of(task, chain)
    names = view.names if names is None else names

    def at(row: tuple[Array, Array]) -> Summary:
        moments = _moments(task.shown, names, view.counts, view.assigned, *row)
        if task.until is None:
            return Summary(*moments, jnp.zeros(()), jnp.zeros(()))
        factor = threshold_factor(task.kinetics, task.until)
        return Summary(*(x * factor for x in (*moments, *_passage(chain, *row))))

    # A network with a stationary distribution does not read the time.
    return at((jnp.zeros(()), p[0])) if task.ts is None else lax.map(at, (task.ts, p))


def names_of(task: Task, chain: Chain) -> list[str]:
    return _View.of(task, chain).names


@jit
def _described(task: Task, found: Projection) -> Distribution:
    chain, kinetics, structure = found.chain, task.shown, task.shown.structure
    counts, assigned, followed, varying, names = _View.of(task, chain)
    absent = tuple(
        (name, _why_absent(structure, name)) for name in structure.outputs if name not in names
    )
    p = blank_unless_ok(found.solved.probabilities, found.status, task.kinetics)
    if found.summary is None:
        summary = summarise(task, chain, p := with_totals(task, p))
    else:
        summary = blank_unless_ok(found.summary, found.status, task.kinetics)
    molecules = Named(structure.species, counts).select(followed)
    initial = blank_unless_ok(chain.initial, found.status)
    part = Part(p[0] if task.ts is None else p, initial, molecules, assigned, varying)
    has_bound = jnp.isin(
        found.status, np.array([Status.OK, Status.TRUNCATED, Status.TOO_FEW_NODES])
    )
    return Distribution(
        ts=task.ts,
        parts=(part,),
        error_bound=jnp.where(has_bound, jnp.minimum(found.error.max(), 1.0), jnp.nan),
        units=Units.of(kinetics, names),
        status=found.status,
        _mean=Named(names, summary.mean, absent),
        _variance=Named(names, summary.variance, absent),
        _passed=summary.passed,
        _passing=summary.passing,
        _kinetics=kinetics,
        states=None,  # pyright: ignore[reportArgumentType]
    )


def _why_absent(structure: Structure, name: str) -> str:
    return _BY_AGE if structure.division and AGE in structure.reads([name]) else _LEFT_OUT


@functools.partial(jit, static_argnums=1)
def _combined(results: list[Distribution], sizes: tuple[int, ...] | None) -> Distribution:
    """One result for several parts, with their states cut to these `sizes`."""
    first, parts = results[0], [result.parts[0] for result in results]
    parts = parts if sizes is None else list(map(Part.first, parts, sizes))
    kinetics, structure = first._kinetics, first._kinetics.structure
    readable = _readable(
        structure, {k for part in parts for k in (*part.molecules, *part.assigned)}
    )
    moments = {k: (x.mean[k], x.variance[k]) for x in reversed(results) for k in x.mean}
    varying = [name for part in parts for name in part.varying]
    readable = [k for k in readable if k in moments or not _varied_in(structure, k, varying)]
    for name in (name for name in readable if name not in moments):
        read = [part for part in parts if part.holds_any(structure.reads([name]))]
        states = math.prod(part.size for part in read)
        if states <= min(_MOST_JOINT, _MOST_SUMMED / (1 if first.ts is None else len(first.ts))):
            moments[name] = _joint_moments(kinetics, name, read, first.ts)
    names = [name for name in readable if name in moments]
    lacking = (name for name in structure.outputs if name not in moments)
    absent = tuple(
        (name, _TOO_WIDE if name in readable else _why_absent(structure, name)) for name in lacking
    )

    status = first_failure(*(result.status for result in results))
    failed = functools.partial(blank_unless_ok, status=status, source=kinetics)
    mean, variance = (failed(jnp.stack([moments[k][i] for k in names], axis=-1)) for i in (0, 1))
    return dataclasses.replace(
        first,
        parts=tuple(
            dataclasses.replace(x, probabilities=failed(x.probabilities), initial=failed(x.initial))
            for x in parts
        ),
        error_bound=jnp.minimum(sum(result.error_bound for result in results), 1.0),
        units=Units.of(kinetics, names),
        status=status,
        _mean=Named(names, mean, absent),
        _variance=Named(names, variance, absent),
    )


def _readable(structure: Structure, followed: Collection[str]) -> list[str]:
    """The species and formulas that read no other species or assigned parameters."""
    left_out = {*structure.species, *structure.assigned}.difference(followed)
    return [name for name in structure.outputs if left_out.isdisjoint(structure.reads([name]))]


def _moments(
    kinetics: Kinetics,
    names: list[str],
    counts: Float[Array, "states species"],
    assigned: Named,
    t: Array,
    p: Float[Array, " states"],
) -> tuple[Float[Array, " names"], Float[Array, " names"]]:
    """The means and the variances at one time."""
    cells = State(t, counts / kinetics.volume, Regime(assigned))
    values = jax.vmap(functools.partial(kinetics.read, names), [EACH_STATE])(cells)
    # A formula may be undefined at a state that is never visited.
    values = jnp.where((p == 0)[:, None] & ~jnp.isfinite(values), 0.0, values)
    mean = p @ values
    return mean, p @ (values - mean) ** 2


def _joint_moments(
    kinetics: Kinetics, name: str, parts: list[Part], ts: Array | None
) -> tuple[Float[Array, "*times"], Float[Array, "*times"]]:
    """The mean and variance of a formula that reads several parts."""

    @jax.checkpoint
    def at(row: tuple[Array, list[Array]]) -> tuple[Array, Array]:
        pairs = zip(parts, row[1], strict=True)
        now = joint([dataclasses.replace(part, probabilities=p) for part, p in pairs])
        unread, species = jnp.zeros(now.size), kinetics.structure.species
        counts = jnp.stack([{**now.molecules}.get(k, unread) for k in species], axis=1)
        found = _moments(kinetics, [name], counts, now.assigned, row[0], now.probabilities)
        return found[0][0], found[1][0]

    chances = [part.probabilities for part in parts]
    return at((jnp.zeros(()), chances)) if ts is None else lax.map(at, (ts, chances))


def _passage(chain: Chain, t: Array, p: Float[Array, " states"]) -> tuple[Array, Array]:
    """The probability of having passed, and its rate."""
    sources = chain.graph.sources
    arriving = inflow(sources, arrivals(sources, chain.rates(t).values), p)
    if chain.timeline and chain.timeline.sudden:
        arriving = chain.timeline.sudden(arriving)
    return p @ chain.passed, arriving @ chain.passed


def _totals_factor(task: Task) -> Float[Array, ""]:
    """1, with NaN for its derivative by the conserved totals, which move in whole steps."""
    (conserved,) = np.nonzero(task.transitions.conserved)
    return 1 + no_derivative_by(task.start.molecules(task.kinetics)[conserved])


def threshold_factor(kinetics: Kinetics, until: Expr) -> Float[Array, ""]:
    """1, with NaN for its derivative by what the condition reads, which moves it in whole steps."""
    read = kinetics.structure.reads([until])
    constants = [kinetics.constants[name] for name in kinetics.constants if name in read]
    return 1 + no_derivative_by(kinetics.volume, constants)
