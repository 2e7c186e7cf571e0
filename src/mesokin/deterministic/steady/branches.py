"""All the branches of steady states: those through every state that a search finds on the way."""

import functools
import itertools

import jax
import numpy as np
from jaxtyping import Float

from mesokin.deterministic.delays import rest
from mesokin.deterministic.steady.branch import Kind, Point, Tracer
from mesokin.deterministic.steady.curve import Curve, Scale, equations_of
from mesokin.deterministic.steady.multistability import steady_levels_of_all
from mesokin.errors import SolveError
from mesokin.network.network import Network, kinetics_of
from mesokin.numerics.compiled import jit

# A species that grows by this factor beyond all the states found has run off to infinity.
_UNBOUNDED = 1e6
# Round values are where textbook models bifurcate, and where a search finds no isolated state.
_OFF_ROUND = 0.0137

_with_steps = jit(rest.with_steps)


def all_branches(
    net: Network, name: str, ends: tuple[float, float], searches: int
) -> tuple[Curve, list[list[Point]]]:
    """For concrete values, with so many searches spread over the range."""
    axis, own = Scale.of_parameter(*ends), float(net[name])
    first, last = axis.place(np.array(ends))
    between = axis.values(first + (np.arange(1, searches - 1) + _OFF_ROUND) / (searches - 1))
    values = [*ends, *between, *[own] * (ends[0] < own < ends[1])]
    ordinary, moving = equations_of(kinetics_of(net))
    search = functools.partial(_search, net, name, moving.members)
    seeds = np.vstack([search(value) for value in values])
    if not len(seeds):
        raise SolveError(
            f"the network has no isolated steady state for {name} from {ends[0]:g} to {ends[1]:g}: "
            "look for a species that is made faster than it can be removed, or a zero rate constant"
        )
    scale = Scale(*map(np.append, Scale.of_species(seeds[:, :-1]), axis))
    largest = np.abs(seeds[:, :-1]).max(axis=0)
    largest = np.where(largest > 0, largest, max(largest.max(), 1.0))
    ceilings = scale.place(np.append(_UNBOUNDED * largest, np.inf))
    curve = Curve(net, jax.device_put(scale), name)
    tracer = Tracer(curve, (first, last), ceilings, ~ordinary.structure.signed[moving.members])

    branches = _through(tracer, scale.place(seeds), [])
    # A side branch between two branch points may lie wholly between two searches.
    open_ends = (Kind.BRANCH_POINT, Kind.LOST)
    marks = sorted(x.place[-1] for points in branches for x in points if x.kind in open_ends)
    searched = axis.place(np.array(values))
    for low, high in itertools.pairwise(marks):
        if high - low > 1e-5 and not np.any((low < searched) & (searched < high)):
            more = search(axis.values((low + high) / 2))
            branches = _through(tracer, scale.place(more), branches)
    return curve, branches


def _through(tracer: Tracer, seeds: np.ndarray, known: list[list[Point]]) -> list[list[Point]]:
    """The `known` branches, and one more for each seed that is on none yet."""
    branches, along = list(known), np.eye(seeds.shape[1])[-1]
    paths = [np.array([x.place for x in points]) for points in branches]
    for guess in seeds:
        seed = tracer.point(guess, along)
        if seed is not None and not any(tracer.passes(path, seed.place) for path in paths):
            branches.append(tracer.branch(seed))
            paths.append(np.array([x.place for x in branches[-1]]))
    return branches


def _search(
    net: Network, name: str, members: np.ndarray, value: float
) -> Float[np.ndarray, "states coordinates"]:
    """The steady states at one value, each followed by that value."""
    net = net.set({name: value})
    states = sorted(steady_levels_of_all(net)[0], key=tuple)
    if net.structure.steps:
        states = [np.asarray(_with_steps(kinetics_of(net), levels)) for levels in states]
    rows = [[*levels[members], value] for levels in states]
    return np.reshape(rows, (len(rows), len(members) + 1))
