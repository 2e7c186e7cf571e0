"""Steady states along a parameter."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.deterministic.steady.bifurcation import with_derivative
from mesokin.deterministic.steady.branch import Kind, Point
from mesokin.deterministic.steady.branches import all_branches
from mesokin.deterministic.steady.curve import Curve, Place
from mesokin.deterministic.steady.state import as_solution, require_stationary
from mesokin.errors import MesokinWarning, ModelError, listing, unknown_name
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.noise import solve
from mesokin.noise.delayed import stationary as delayed
from mesokin.noise.reduction import Reduction, reduction
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.padding import padded
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.arguments import as_count
from mesokin.process.status import Status
from mesokin.switches.diagram import Bifurcations, Branch, Continuation

# Points are read so many at a time, so that one compiled program serves any number.
_CHUNK = 64
# Two branches agree this well on the place of their branch point.
_SAME_BIFURCATION = 2e-4
_NEAR_ZERO = 1e-4
_TITLES = {Kind.FOLD: "fold", Kind.HOPF: "Hopf point", Kind.BRANCH_POINT: "branch point"}


def continuation(
    net: Network, parameter: str, bounds: tuple[float, float], *, searches: int = 9
) -> Continuation:
    """Every branch of steady states along a parameter, with its stability, bifurcations and noise.

    ```python
    diagram = continuation(net, "k", (0.1, 10.0))
    diagram.folds["k"], diagram.hopf.period, diagram.branches[0].fano["P"], diagram.plot()
    ```

    `jax.grad` gives the derivatives of folds and Hopf points by the network's other values. The
    number of branches depends on the values, so `jit` and `vmap` are refused.

    Args:
        net: The network.
        parameter: A parameter, the volume, or an initial value that sets a conserved total.
        bounds: Its lowest and highest value.
        searches: At how many values to look for all steady states. A branch that touches no other
            is found only if it reaches one of them, or the network's own value.
    """
    require_stationary(net)
    if concrete((net, bounds)) is None:
        raise ModelError(
            "the number of branches depends on the values, which jit and vmap hide: "
            "call continuation outside them, where jax.grad still works"
        )
    ends, searches = _as_bounds(concrete(bounds)), max(as_count(searches, "searches"), 2)
    net = _with_free(net, parameter)
    known, branches = all_branches(concrete(net), parameter, ends, searches)  # pyright: ignore[reportArgumentType]
    curve = dataclasses.replace(known, net=net)
    _warn_if_lost(known, branches, ends)
    return Continuation(
        tuple(_branch(curve, known, points, ends) for points in branches),
        *(_bifurcations(curve, known, branches, kind) for kind in _TITLES),
        status=_ok(),
        parameter=_label(curve),
    )


def _ok() -> Array:
    return jax.device_put(np.int32(Status.OK))


def _as_bounds(bounds: Any) -> tuple[float, float]:
    try:
        low, high = sorted(map(float, bounds))
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise ModelError(f"bounds must be two different finite numbers, not {bounds!r}")
    return low, high


def _rounded(value: Any, ends: tuple[float, float]) -> Any:
    """The parameter, with what is within rounding error of an end put on it."""
    for end in ends:
        scale = abs(end) or ends[1] - ends[0]
        value = np.where(np.abs(value - end) < 1e-9 * min(scale, ends[1] - ends[0]), end, value)
    return value


def _with_free(net: Network, name: str) -> Network:
    """With a number for this value, where it is an expression."""
    declared = net.declared_values()
    if not isinstance(name, str) or name not in declared:
        raise unknown_name(name, declared, "parameter")
    if name in net.inputs:
        raise ModelError(f"{name} is an input: give it one value with net.set")
    return net.set({name: net[name]}) if name in net.structure.derived else net


def _label(curve: Curve) -> str:
    return f"{curve.name}(0)" if curve.name in curve.net.species else curve.name


def _warn_if_lost(curve: Curve, branches: Sequence[list[Point]], ends: tuple[float, float]) -> None:
    lost = (curve.scale.values(x.place)[-1] for b in branches for x in b if x.kind is Kind.LOST)
    # At an end of zero, the equations often degenerate.
    inside = [x for x in lost if 0 not in ends or abs(x) > _NEAR_ZERO * (ends[1] - ends[0])]
    if inside:
        values = listing(dict.fromkeys(f"{x:.6g}" for x in inside))
        message = f"a branch could not be followed beyond {curve.name} = {values}"
        cause = "a rate law may jump there, or have no derivative"
        warnings.warn(f"{message}: {cause}", MesokinWarning, stacklevel=3)


@jit
def _values(curve: Curve, places: Float[Any, "points coordinates"]) -> Named:
    def one(place: Place) -> Named:
        values = as_solution(*curve.resting(place), jnp.int32(Status.OK)).values
        row = jnp.append(curve.scale.values(place, jnp)[-1], values.array)
        return Named((_label(curve), *values), row, values.absent)

    return jax.vmap(one)(places)


@functools.partial(jit, static_argnums=0)
def _noise(
    lna: Reduction,
    curve: Curve,
    places: Float[Any, "points coordinates"],
    stable: Bool[Any, " points"],
) -> tuple[Named, Named]:
    stationary = delayed.stationary if lna.structure.steps else solve.stationary

    def one(point: tuple[Place, Array]) -> tuple[Named, Named]:
        status = jnp.where(point[1], Status.OK, Status.UNSTABLE)
        noise = stationary(*curve.resting(point[0]), status, lna)
        return noise.variance, noise.fano

    return lax.map(one, (places, stable))


def _in_chunks(function: Callable, *columns: np.ndarray) -> Any:
    """What it gives for all rows, on the host."""
    size = len(columns[0])
    parts = [
        function(*(padded(x[first : first + _CHUNK], _CHUNK) for x in columns))
        for first in range(0, size, _CHUNK)
    ]
    return jax.tree.map(lambda *x: np.concatenate(x)[:size], *parts)


def _why_no_noise(structure: Structure) -> str:
    if structure.varied:
        return (
            f"{listing(structure.varied)} differs between cells, and the branches are those of "
            "the mean cell: for its noise, give it one value with net.set"
        )
    return features.refusal(structure, features.STATIONARY_LINEAR_NOISE)


def _branch(curve: Curve, known: Curve, points: list[Point], ends: tuple[float, float]) -> Branch:
    places, stable = np.array([x.place for x in points]), np.array([x.stable for x in points])
    values, noise = _in_chunks(functools.partial(_values, known), places), None
    values.array[:, 0] = _rounded(values.array[:, 0], ends)
    if not (refusal := _why_no_noise(known.net.structure)):
        lna = reduction(known.net.structure, "LNA", (), True)
        noise = _in_chunks(functools.partial(_noise, lna, known), places, stable)
    values, noise = _without_derivative(curve, jax.device_put((values, noise)))
    return Branch(
        values, jax.device_put(stable), _ok(), noise, refusal, tuple(x.kind for x in points)
    )


def _without_derivative(curve: Curve, values: Any) -> Any:
    if not is_traced(curve):
        return values
    unknown = no_derivative_by(curve.net)
    return jax.tree.map(lambda x: x + unknown, values)


def _bifurcations(
    curve: Curve, known: Curve, branches: Sequence[list[Point]], kind: Kind
) -> Bifurcations:
    points = _distinct(branches, kind)
    frequencies: Any = np.array([x.frequency for x in points])
    if is_traced(curve) and points and kind is not Kind.BRANCH_POINT:
        moving = [with_derivative(curve, known, x) for x in points]
        places, frequencies = map(jnp.stack, zip(*moving, strict=True))
        values = _values(curve, places)
    else:
        # Any point will do to find the names.
        places = np.array([x.place for x in (*points, branches[0][0])])
        values = _in_chunks(functools.partial(_values, known), places)
        values = _without_derivative(curve, values.like(jax.device_put(values.array[:-1])))
    period = jax.device_put(2 * np.pi / frequencies) if kind is Kind.HOPF else None
    return Bifurcations(values, period, _ok(), _TITLES[kind])


def _distinct(branches: Sequence[list[Point]], kind: Kind) -> list[Point]:
    """Each once, though a branch point lies on several branches."""
    points = [x for branch in branches for x in branch if x.kind is kind]
    if kind is Kind.BRANCH_POINT:
        found: list[Point] = []
        for point in points:
            if all(np.abs(point.place - x.place).max() > _SAME_BIFURCATION for x in found):
                found.append(point)
        points = found
    return sorted(points, key=lambda x: x.place[-1])
