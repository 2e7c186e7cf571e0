"""The most likely path to one clause of an event, in the limit of many molecules.

The counts x and their tilts λ obey Hamilton's equations for H = Σ_j a_j(x) (exp(λ·ν_j) − 1). At
the end λ is the pull of a penalty on what the clause still misses. The penalty starts so weak that
the path is that of the rate equations, and stiffens until the path arrives.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.network.kinetics import Kinetics
from mesokin.rare.terrain import Terrain, in_chunks

Vector = Float[np.ndarray, " species"]
Course = Float[np.ndarray, "times species"]

# A path whose action is this much above the least has a negligible share of the probability.
NEGLIGIBLE = 7.0
_END_TIMES = 1 - np.linspace(1, 0, 13)[1:] ** 2
_MOST_NODES = 1024
_MOST_SOLVES = 40
_STIFFENING, _LEAST_STIFFENING = 8.0, 1.2
_ARRIVED = 0.1


class Instanton(NamedTuple):
    """A path, whose probability is about exp(−action)."""

    ts: Float[np.ndarray, " times"]
    at: Callable[[np.ndarray], tuple[Course, Course]]
    action: float


class Flow(NamedTuple):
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


def flow(terrain: Terrain, ts: np.ndarray, counts: Course, tilts: Course) -> Flow:
    """Hamilton's equations at these times, counts and tilts."""
    moves = terrain.moves
    gains = np.expm1(np.minimum(tilts @ moves.change.T, 200.0))
    rates, slopes = rates_and_slopes(terrain, ts, counts)
    tilted = rates * (1 + gains)
    push = -np.einsum("tm,tms->ts", gains, slopes)
    return Flow(np.sum(rates * gains, axis=1), tilted, tilted @ moves.change, push)


def rates_and_slopes(
    terrain: Terrain, ts: np.ndarray, counts: Course
) -> tuple[Float[np.ndarray, "times moves"], Float[np.ndarray, "times moves species"]]:
    """The macroscopic rates in firings per time, and their derivatives by the counts that vary."""
    rates, slopes = in_chunks(_rates_and_slopes, terrain.kinetics, 64, np.maximum(counts, 1e-9), ts)
    moves = terrain.moves
    return rates[:, moves.reactions], slopes[:, moves.reactions] * moves.counted


@jax.jit
def _rates_and_slopes(kinetics: Kinetics, counts: Array, ts: Array) -> tuple[Array, Array]:
    def rates(counts: Array, t: Array) -> Array:
        return jnp.maximum(kinetics.volume * kinetics.rates(counts / kinetics.volume, t), 0.0)

    return jax.vmap(rates)(counts, ts), jax.vmap(jax.jacfwd(rates))(counts, ts)


def instantons(terrain: Terrain, start: Vector) -> list[Instanton]:
    """The paths that matter among those that arrive at a range of times, the likeliest first.

    The list is empty if the path for a time that might matter could not be found.
    """
    from scipy.integrate import solve_ivp
    from scipy.optimize import minimize_scalar

    def drift(t: float, counts: Vector) -> Vector:
        return flow(terrain, np.array([t]), counts[None], 0 * counts[None]).drift[0]

    found: dict[float, Instanton | float] = {}

    def action(end: float) -> float:
        least = min((x.action for x in found.values() if isinstance(x, Instanton)), default=np.inf)
        path = found[end] = _arriving(terrain, usual.t, usual.sol, end, least + NEGLIGIBLE)
        return path.action if isinstance(path, Instanton) else path

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        span = (0.0, terrain.t_max)
        usual = solve_ivp(drift, span, start, "LSODA", dense_output=True, rtol=1e-4, atol=1e-2)
        if not usual.success:
            return []
        closest = usual.t[1:][np.argmin(terrain.levels(usual.y.T[1:]))]
        ends = np.unique([closest, *terrain.t_max * _END_TIMES])
        actions = {end: action(end) for end in sorted(ends, key=lambda end: abs(end - closest))}
        best = int(np.argmin([actions[end] for end in ends]))
        if best < len(ends) - 1:
            bounds = (ends[best - 1] if best else 0.0, ends[best + 1])
            minimize_scalar(action, bounds=bounds, options={"xatol": 0.01 * ends[best]})
    paths = sorted((x for x in found.values() if isinstance(x, Instanton)), key=lambda x: x.action)
    limit = paths[0].action + NEGLIGIBLE if paths else np.inf
    if any(not isinstance(x, Instanton) and x < limit for x in found.values()):
        return []
    return [path for path in paths if path.action < limit]


def _arriving(
    terrain: Terrain, steps: np.ndarray, usual: Callable, end: float, hopeless: float
) -> Instanton | float:
    """The path that arrives at `end` or, failing that, a lower bound on its action."""
    from scipy.integrate import simpson, solve_bvp

    early = steps[steps < end / 16]
    mesh = np.union1d(early[:: 1 + len(early) // 16] / end, np.linspace(0, 1, 17))
    counts = usual(mesh * end).T
    start, scale = counts[0], np.sqrt(counts.max(axis=0) + 1)
    # In these units counts and tilts both move by about 1 for each standard deviation.
    state = np.hstack([counts / scale, 0 * counts]).T

    def parts(state: np.ndarray) -> tuple[Course, Course]:
        counts, tilts = np.split(state.T, 2, axis=-1)
        return counts * scale, tilts / scale

    def equations(fractions: np.ndarray, state: np.ndarray) -> np.ndarray:
        moving = flow(terrain, fractions * end, *parts(state))
        return end * np.hstack([moving.drift / scale, moving.push * scale]).T

    def conditions(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        counts, tilts = parts(last)
        pull = -stiffness * _penalty(terrain, counts)[1]
        return np.append((parts(first)[0] - start) / scale, (tilts - pull) * scale)

    reached, step, cost = 1 / (_penalty(terrain, counts[-1])[0] + 1), _STIFFENING, 0.0
    for _ in range(_MOST_SOLVES):
        stiffness = reached * step
        solved = solve_bvp(equations, conditions, mesh, state, tol=1e-2, max_nodes=_MOST_NODES)
        if not solved.success:
            step **= 0.5
            if step < _LEAST_STIFFENING:
                break
            continue
        mesh, state, reached, step = solved.x, solved.y, stiffness, min(step**2, _STIFFENING)
        counts, tilts = parts(state)
        moving = flow(terrain, mesh * end, counts, tilts)
        missing = stiffness * _penalty(terrain, counts[-1])[0]
        cost = missing + simpson(np.sum(tilts * moving.drift, axis=1) - moving.energy, mesh * end)
        if cost > hopeless:
            break
        if missing < _ARRIVED:
            return Instanton(mesh * end, lambda ts, f=solved.sol: parts(f(ts / end)), float(cost))
    return float(cost)


def _penalty(terrain: Terrain, counts: Vector) -> tuple[float, Vector]:
    """Half the squares of what the clause's bounds miss, and its gradient."""
    steps = np.diag(terrain.moves.counted / 2)
    missing = terrain.missing(counts + np.vstack([0 * counts, steps, -steps]))
    short, (above, below) = np.maximum(missing[0], 0.0), np.split(missing[1:], 2)
    return short @ short / 2, (above - below) @ short
