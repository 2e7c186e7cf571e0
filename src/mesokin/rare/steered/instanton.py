"""The most likely path to one clause of an event, in the limit of many molecules.

The counts x and their tilts λ obey Hamilton's equations for H = Σ_j a_j(x) (exp(λ·ν_j) − 1). At
the end λ is the pull of a penalty on what the clause still misses. The penalty starts so weak that
the path is that of the rate equations, and stiffens until the path arrives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.network.kinetics import Kinetics
from mesokin.network.state import UNCHANGED, State
from mesokin.numerics.compiled import jit
from mesokin.rare.steered.coordinate import ReactionCoordinate, in_chunks

Vector = Float[np.ndarray, " species"]
Course = Float[np.ndarray, "times species"]

# A path that needs more than these is too rough to guide by.
_MOST_NODES, _MOST_SOLVES = 1024, 40
# The factor on the penalty from one solve to the next. It shrinks after each failure.
_STIFFENING, _LEAST_STIFFENING = 8.0, 1.2
# The penalty, in units of the action, below which the path counts as having met the clause.
_ARRIVED = 0.1


class Instanton(NamedTuple):
    """A path, whose probability is about exp(−action).

    Attributes:
        at: Its counts and tilts at any times. It is None if the path was not found, and the action
            is then a lower bound.
    """

    end: float
    action: float
    at: Callable[[np.ndarray], tuple[Course, Course]] | None


class HamiltonFlow(NamedTuple):
    """Hamilton's equations at some points.

    Attributes:
        rates: The tilted rate of each move.
        drift: dx/dt.
        push: dλ/dt.
    """

    energy: Float[np.ndarray, " times"]
    rates: Float[np.ndarray, "times moves"]
    drift: Course
    push: Course


def flow(
    coordinate: ReactionCoordinate, ts: np.ndarray, counts: Course, tilts: Course
) -> HamiltonFlow:
    """Hamilton's equations at these times, counts and tilts."""
    moves = coordinate.moves
    gains = np.expm1(np.minimum(tilts @ moves.change.T, 200.0))
    rates, slopes = rates_and_slopes(coordinate, ts, counts)
    tilted = rates * (1 + gains)
    push = -np.einsum("tm,tms->ts", gains, slopes)
    return HamiltonFlow(np.sum(rates * gains, axis=1), tilted, tilted @ moves.change, push)


def rates_and_slopes(
    coordinate: ReactionCoordinate, ts: np.ndarray, counts: Course
) -> tuple[Float[np.ndarray, "times moves"], Float[np.ndarray, "times moves species"]]:
    """The macroscopic rates in firings per time, and their derivatives by the counts that vary."""
    rates, slopes = in_chunks(
        _rates_and_slopes, coordinate.kinetics, 64, np.maximum(counts, 1e-9), ts
    )
    moves = coordinate.moves
    return rates[:, moves.reactions], slopes[:, moves.reactions] * moves.counted


@jit
def _rates_and_slopes(kinetics: Kinetics, counts: Array, ts: Array) -> tuple[Array, Array]:
    def rates(counts: Array, t: Array) -> Array:
        state = State(t, counts / kinetics.volume, UNCHANGED)
        return jnp.maximum(kinetics.volume * kinetics.rates(state), 0.0)

    return jax.vmap(rates)(counts, ts), jax.vmap(jax.jacfwd(rates))(counts, ts)


def usual_course(coordinate: ReactionCoordinate, start: Vector) -> Any:
    """SciPy's solution of the rate equations. It needs no compiling, and its steps make a mesh."""
    from scipy.integrate import solve_ivp

    def drift(t: float, counts: Vector) -> Vector:
        return flow(coordinate, np.array([t]), counts[None], 0 * counts[None]).drift[0]

    span = (0.0, coordinate.t_max)
    return solve_ivp(drift, span, start, "LSODA", dense_output=True, rtol=1e-4, atol=1e-2)


def arriving(coordinate: ReactionCoordinate, usual: Any, end: float, hopeless: float) -> Instanton:
    """The path that arrives at `end`, unless its action turns out to be above `hopeless`."""
    from scipy.integrate import simpson, solve_bvp

    early = usual.t[usual.t < end / 16]
    mesh = np.union1d(early[:: 1 + len(early) // 16] / end, np.linspace(0, 1, 17))
    counts = usual.sol(mesh * end).T
    start, scale = counts[0], np.sqrt(counts.max(axis=0) + 1)
    # In these units counts and tilts both move by about 1 for each standard deviation.
    state = np.hstack([counts / scale, 0 * counts]).T

    def parts(state: np.ndarray) -> tuple[Course, Course]:
        counts, tilts = np.split(state.T, 2, axis=-1)
        return counts * scale, tilts / scale

    def equations(fractions: np.ndarray, state: np.ndarray) -> np.ndarray:
        moving = flow(coordinate, fractions * end, *parts(state))
        return end * np.hstack([moving.drift / scale, moving.push * scale]).T

    def conditions(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        counts, tilts = parts(last)
        pull = -stiffness * _penalty(coordinate, counts)[1]
        return np.append((parts(first)[0] - start) / scale, (tilts - pull) * scale)

    reached = 1 / (_penalty(coordinate, counts[-1])[0] + 1)
    step, cost = _STIFFENING, 0.0
    for _ in range(_MOST_SOLVES):
        stiffness = reached * step
        solved = solve_bvp(equations, conditions, mesh, state, tol=1e-2, max_nodes=_MOST_NODES)
        if not solved.success:
            step **= 0.5
            if step < _LEAST_STIFFENING:
                break
            continue
        mesh, state, reached = solved.x, solved.y, stiffness
        step = min(step**2, _STIFFENING)
        counts, tilts = parts(state)
        moving = flow(coordinate, mesh * end, counts, tilts)
        missing = stiffness * _penalty(coordinate, counts[-1])[0]
        cost = missing + simpson(np.sum(tilts * moving.drift, axis=1) - moving.energy, mesh * end)
        if cost > hopeless:
            break
        if missing < _ARRIVED:
            return Instanton(end, float(cost), lambda ts, f=solved.sol: parts(f(ts / end)))
    return Instanton(end, float(cost), None)


def _penalty(coordinate: ReactionCoordinate, counts: Vector) -> tuple[float, Vector]:
    """Half the squares of what the clause's bounds miss, and its gradient."""
    steps = np.diag(coordinate.moves.counted / 2)
    missing = coordinate.missing(counts + np.vstack([0 * counts, steps, -steps]))
    short = np.maximum(missing[0], 0.0)
    above, below = np.split(missing[1:], 2)
    return short @ short / 2, (above - below) @ short
