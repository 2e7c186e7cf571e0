"""An ensemble under a transform, with the pairs of runs that its derivative may need.

The ensemble itself is run with the differenced numbers held still. The pairs are run by a
derivative rule, so they cost nothing unless one of those numbers is being differentiated.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, Float, Int

from mesokin.network.expression import names_in
from mesokin.network.network import Network
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.derivatives import refuse_derivative, spoil
from mesokin.numerics.tracing import concrete
from mesokin.process.starts import is_distribution
from mesokin.process.status import Status
from mesokin.results.neighbours import Neighbours
from mesokin.simulation.coupled import steps
from mesokin.simulation.coupled.numbers import Differenced, differenced_in
from mesokin.simulation.coupled.steps import Entry
from mesokin.simulation.coupled.together import cut_into_pairs, run_together
from mesokin.simulation.engine.gradient import FIRST_ONLY
from mesokin.simulation.ensemble.chunking import Chunking
from mesokin.simulation.ensemble.keep import Kept, Paths, describe
from mesokin.simulation.ensemble.parts import Outcome
from mesokin.simulation.ensemble.problem import EnsembleProblem
from mesokin.simulation.ensemble.run import run_traced

# A variance takes two runs.
_FEWEST_PAIRS = 2
# Placeholders for the pairs stay in a result that leaves a transform, so they keep no more values.
_MOST_VALUES = 2**23
# The runs take their keys from the numbers below this.
_PAIRS_KEY = 2**32 - 3


class _Design(NamedTuple):
    """All that shapes the pairs: `groups` of them, each for one number, and cut by `chunking`.

    Attributes:
        shapes: Those of what the ensemble itself keeps, as its form and its leaves.
        changed: The parameters and the species that `Network.set` has just replaced.
    """

    numbers: Differenced
    entries: tuple[Entry, ...]
    chunking: Chunking
    kept: Kept
    groups: int
    shapes: Any = None
    changed: tuple[frozenset[str], ...] = ()


class _Probes(NamedTuple):
    """The user's values, whose tangents tell which numbers are being differentiated."""

    named: tuple[Any, Any]
    before_set: tuple[Any, Any]
    volume: Any
    inputs: Any
    modules: Any
    start: Any


def run_with_neighbours(
    chunking: Chunking, kept: Kept, problem: EnsembleProblem, given: Network
) -> Outcome:
    """`run_traced`, with what the pairs keep. `given` is the network as the user passed it."""
    design = _design(chunking, kept, problem)
    if design is None:
        return run_traced(chunking, kept, problem)
    outcome, vector = _run_held(design.entries, chunking, kept, problem)
    leaves, form = jax.tree.flatten(outcome.kept)
    named = (given.parameters, given.initial)
    before, changed = zip(*(x.replaced or (x, frozenset()) for x in named), strict=True)
    shapes = (form, tuple((x.shape, x.dtype) for x in leaves))
    probes = _Probes(named, before, given._volume, given.inputs, given.modules, problem.start.start)
    design = design._replace(shapes=shapes, changed=changed)
    moves, pairs = _pairs(design, vector, probes, lax.stop_gradient((problem, outcome.status)))
    return outcome._replace(neighbours=Neighbours(moves, pairs, design.chunking.n))


def _design(chunking: Chunking, kept: Kept, problem: EnsembleProblem) -> _Design | None:
    net, layout, method = problem.net, chunking.plan.layout, chunking.plan.method
    compared = tuple(
        (function, frozenset(group))
        for function in net.structure.functions
        for group in function.compared(net.modules[function.index])
    )
    numbers = differenced_in(
        layout,
        method.fires_singly,
        problem.start.varied(net.structure),
        frozenset(name for name, course in net.inputs.items() if course.kind == "step"),
        compared,
        tuple(len(jax.tree.leaves(module)) for module in net.modules),
    )
    entries = steps.entries_of(numbers, net)
    # Beside a score the pairs are as many runs again. Where they are all there is, twice that.
    count, pairs = sum(x.size for x in entries), chunking.n // (2 if method.fires_singly else 1)
    if kept.streamed is None:
        pairs = min(pairs, _MOST_VALUES // (2 * len(problem.ts) * (len(kept.names) + 1)))
    if not (groups := min(count, pairs // _FEWEST_PAIRS)):
        return None
    cut = cut_into_pairs(layout, method, kept, pairs // groups, len(problem.ts))
    return _Design(numbers, entries, cut, kept, groups)


@filter_jit
def _run_held(
    entries: tuple[Entry, ...], chunking: Chunking, kept: Kept, problem: EnsembleProblem
) -> tuple[Outcome, Float[Array, " numbers"]]:
    vector = steps.vector_of(entries, chunking.plan, problem)
    outcome = run_traced(chunking, kept, steps.at(entries, problem, lax.stop_gradient(vector)))
    # The pairs keep values in model units, so a change of units still needs its own derivative.
    units, readouts = describe(kept, problem)
    return outcome._replace(units=units, readouts=readouts), vector


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pairs(design: _Design, vector: Array, probes: _Probes, fixed: tuple) -> tuple[Array, Any]:
    """The fields of `Neighbours`, which are placeholders outside a derivative."""
    form, leaves = design.shapes
    # Paths have a first axis of runs, and sums have none.
    runs = (design.chunking.n,) if design.kept.streamed is None else ()
    zeros = [jnp.zeros((design.groups, 2, *runs, *x[len(runs) :]), dtype) for x, dtype in leaves]
    return jnp.zeros(design.groups + 1), jax.tree.unflatten(form, zeros)


@functools.partial(_pairs.defjvp, symbolic_zeros=True)
def _pairs_jvp(design: _Design, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (vector, _, (problem, status)), (change, probes, _) = primals, tangents
    wanted = np.flatnonzero(_wanted(design, problem, vector, probes))
    if isinstance(change, SymbolicZero) or not len(wanted):
        nothing = _pairs(design, *primals)
        return nothing, zero_from_primal(nothing, symbolic_zeros=True)

    # The groups are dealt out to the numbers that are wanted, so fewer numbers get more pairs each.
    places, left_out = np.resize(wanted, design.groups), wanted[design.groups :]
    vector = refuse_derivative(vector, FIRST_ONLY)
    kept, widths = _run_pairs(design[:4], problem, vector, places, status)
    shares = change[places] / (widths * np.bincount(places)[places])
    moves = jnp.append(shares, spoil(change[left_out]).sum())
    return (np.zeros(design.groups + 1), kept), (moves, zero_from_primal(kept, symbolic_zeros=True))


def _wanted(
    design: _Design, problem: EnsembleProblem, vector: Array, probes: _Probes
) -> np.ndarray:
    """The numbers whose tangent is not known to be zero."""
    structure, known = problem.net.structure, concrete(vector)

    def moves(tangents: Any) -> bool:
        return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))

    moving = {k for k, x in {"volume": probes.volume, **probes.inputs}.items() if moves(x)}
    for named, before, changed in zip(probes.named, probes.before_set, design.changed, strict=True):
        moving |= set(named if moves(before) else changed if moves(named) else ())
    for name in structure.evaluation_order:
        if not moving.isdisjoint(structure.reads([structure.derived.get(name, 0.0)])):
            moving.add(name)

    def is_wanted(entry: Entry, place: int) -> bool:
        kind, name, _ = entry
        if kind == "species":
            given = name in problem.start.given(structure)
            unit = ("volume", *names_in(structure.unit_of(name).relative_volume))
            resized = not moving.isdisjoint(structure.reads(unit))
            # No molecules are none in any volume.
            resized &= known is None or bool(np.asarray(known)[place])
            return resized or (moves(probes.start) if given else name in moving)
        if kind == "leaf":
            return moves(jax.tree.leaves(probes.modules[name[0]])[name[1]])
        if kind == "parameter":
            return name in moving
        return moves(probes.inputs[name].ts if kind == "knots" else probes.inputs[name].values)

    sizes = [entry.size for entry in design.entries]
    return np.repeat(list(map(is_wanted, design.entries, np.cumsum(sizes) - sizes)), sizes)


@filter_jit
def _run_pairs(
    design: Iterable,
    problem: EnsembleProblem,
    vector: Float[Array, " numbers"],
    places: Int[np.ndarray, " groups"],
    status: Int[Array, ""],
) -> tuple[Any, Float[Array, " groups"]]:
    """What each group keeps, and the width of its step."""
    numbers, entries, chunking, kept = design
    keys = jax.random.split(jax.random.fold_in(problem.key, _PAIRS_KEY), len(places))

    def group(item: tuple[Array, Array]) -> tuple[Any, Array]:
        place, key = item
        step = steps.step_in(numbers, entries, chunking.plan, problem, vector, place)
        own = _resampled(problem, key, chunking.n)
        outcome = run_together(
            chunking, kept, jax.vmap(lambda x: steps.at(entries, own, x))(step.ends)
        )
        # A few runs are too few for the Langevin equation's verdict, which the ensemble has had.
        failed = (outcome.status != Status.OK) & (outcome.status != Status.BELOW_ZERO)
        return _blanked(
            outcome.kept, step.unknown | failed.any() | (status != Status.OK)
        ), step.width

    return lax.map(group, (places, keys))


def _resampled(problem: EnsembleProblem, key: Array, runs: int) -> EnsembleProblem:
    """With a key of its own, and with the values of `vary=` of some runs picked at random."""

    def picked(source: Any) -> Any:
        if is_distribution(source):
            return source
        return jax.random.choice(jax.random.fold_in(key, _PAIRS_KEY), source, (runs,))

    vary = {name: picked(source) for name, source in problem.start.vary.items()}
    return problem._replace(key=key, start=type(problem.start)(problem.start.start, vary))


def _blanked(kept: Any, unknown: Array) -> Any:
    """NaN at the `unknown` outputs."""
    blank = jnp.where(unknown, jnp.nan, 0.0)
    if not isinstance(kept, Paths):
        return jax.tree.map(lambda x: x + blank[:, None] if eqx.is_inexact_array(x) else x, kept)
    assert kept.log_weight is not None
    log_weight = kept.log_weight - kept.log_weight.max(axis=-2, keepdims=True)
    return kept._replace(values=kept.values + blank[:, None], log_weight=log_weight + blank)
