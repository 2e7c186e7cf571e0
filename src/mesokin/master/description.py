"""From solutions on states to a result, with its moments and its error bound."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.master.generator import EACH_STATE, Chain, arrivals, inflow
from mesokin.master.parts import Part, joint
from mesokin.master.result import Distribution
from mesokin.master.solution import Projection
from mesokin.master.task import Task
from mesokin.master.truncation import Truncation, Truncations
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import conservation_laws
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.padding import padded, trimmed
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.units import Units

_LEFT_OUT = "was left out: it is not needed for keep, or it only accumulates and ts is not given"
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


@jit
def _described(task: Task, found: Projection) -> Distribution:
    chain, kinetics, structure = found.chain, task.kinetics, task.kinetics.structure
    species = np.array(structure.species)
    followed = species[task.transitions.known].tolist()
    names = _readable(structure, {*followed, *chain.assigned})
    absent = tuple((name, _LEFT_OUT) for name in structure.outputs if name not in names)

    def at(row: tuple[Array, Array]) -> tuple[Array, ...]:
        moments = _moments(kinetics, names, chain.counts, chain.assigned, *row)
        if task.until is None:
            return *moments, jnp.zeros(()), jnp.zeros(())
        factor = threshold_factor(kinetics, task.until)
        return tuple(x * factor for x in (*moments, *_passage(chain, *row)))

    p = blank_unless_ok(found.solved.probabilities, found.status, kinetics)
    if task.ts is None:  # A network with a stationary distribution does not read the time.
        p = p[0] * _totals_factor(task)
    mean, variance, passed, passing = (
        at((jnp.zeros(()), p)) if task.ts is None else lax.map(at, (task.ts, p))
    )
    molecules = Named(structure.species, chain.counts).select(followed)
    varying = (*species[task.transitions.counted].tolist(), *chain.assigned)
    part = Part(p, blank_unless_ok(chain.initial, found.status), molecules, chain.assigned, varying)
    has_bound = (found.status == Status.OK) | (found.status == Status.TRUNCATED)
    return Distribution(
        ts=task.ts,
        parts=(part,),
        error_bound=jnp.where(has_bound, jnp.minimum(found.error.max(), 1.0), jnp.nan),
        units=Units.of(kinetics, names),
        status=found.status,
        _mean=Named(names, mean, absent),
        _variance=Named(names, variance, absent),
        _passed=passed,
        _passing=passing,
        _kinetics=kinetics,
        states=None,  # pyright: ignore[reportArgumentType]
    )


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
    for name in (name for name in readable if name not in moments):
        read = [part for part in parts if part.holds_any(structure.reads([name]))]
        states = math.prod(part.size for part in read)
        if states <= min(_MOST_JOINT, _MOST_SUMMED / (1 if first.ts is None else len(first.ts))):
            moments[name] = _joint_moments(kinetics, name, read, first.ts)
    names = [name for name in readable if name in moments]
    lacking = (name for name in structure.outputs if name not in moments)
    absent = tuple((name, _TOO_WIDE if name in readable else _LEFT_OUT) for name in lacking)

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
    (counted,) = np.nonzero(task.transitions.counted)
    conserved = counted[conservation_laws(task.transitions.change.T[counted]).any(axis=0)]
    return 1 + no_derivative_by(task.start.molecules(task.kinetics)[conserved])


def threshold_factor(kinetics: Kinetics, until: Expr) -> Float[Array, ""]:
    """1, with NaN for its derivative by what the condition reads, which moves it in whole steps."""
    read = kinetics.structure.reads([until])
    constants = [kinetics.constants[name] for name in kinetics.constants if name in read]
    return 1 + no_derivative_by(kinetics.volume, constants)
