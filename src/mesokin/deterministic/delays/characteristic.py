"""Small departures from a steady state of the delay equations, in the Laplace domain.

Steps start at the rate a and are cut off at the hazard μ. With F(s) = E exp(-(μ + s) delay), the
share p = F(0) is completed, and completions change by p δa - g(s) (s δa + a δμ), where
g(s) = (p - F(s)) / s. The steady state is stable if det Δ(s) has no root to the right of the axis.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Complex, Float

from mesokin.deterministic.delays.kernels import Kernel, kernels_of
from mesokin.deterministic.delays.transit import extended, hazards, starting, with_transit
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.subsystem import Coordinates, non_accumulating, subsystem
from mesokin.numerics.linalg import inverse

# Below this size of s times the delay, g(s) comes from its series and not from a difference.
_SERIES_BELOW = 1e-4
_MOST_FREQUENCIES = 100_000


def starts_and_hazards(kinetics: Kinetics, levels: Levels) -> Float[Array, "2 steps"]:
    """The rate at which each delayed step starts, and that at which one under way is cut off."""
    structure, scope = kinetics.structure, kinetics.scope(State.initial(levels))
    counted = extended(kinetics, with_transit(structure))
    state = State.initial(jnp.pad(levels, (0, len(structure.steps))))
    removal = [sum(map(scope.value, hazards(structure, j)), 0.0) for j in structure.steps]
    return jnp.stack([starting(counted, structure.steps, state), jnp.array(removal, float)])


def completion_changes(kinetics: Kinetics, levels: Levels) -> Float[Array, "species steps"]:
    """The mean change in each species when a step is completed."""
    structure, scope = kinetics.structure, kinetics.scope(State.initial(levels))
    species, columns = np.array(structure.species), []
    for step in structure.steps.values():
        terms = (*step.change.items(), *step.bursts)
        changes = ((species == name) * scope.value(count) for name, count in terms)
        columns.append(sum(changes, jnp.zeros(len(species))))
    return jnp.stack(columns, axis=1)


class Response(NamedTuple):
    """The linearised equations, in coordinates that leave out the totals which reactions conserve.

    Attributes:
        slopes: The Jacobian if no step took any time.
        changes: What completing each step changes.
        completed: p.
        start_slopes: How the rate of each step's starts follows the coordinates.
        hazard_slopes: Likewise its hazard, times the rate of its starts.
    """

    coordinates: Coordinates
    kernels: tuple[Kernel, ...]
    slopes: Float[Array, "rank rank"]
    changes: Float[Array, "rank steps"]
    starts: Float[Array, " steps"]
    hazards: Float[Array, " steps"]
    completed: Float[Array, " steps"]
    start_slopes: Float[Array, "steps rank"]
    hazard_slopes: Float[Array, "steps rank"]

    @classmethod
    def at(cls, kinetics: Kinetics, levels: Levels) -> "Response":
        structure, kernels = kinetics.structure, kernels_of(kinetics)
        coordinates = subsystem(structure, non_accumulating(structure)).coordinates_at(levels)
        pick, link = coordinates = Coordinates(*map(jnp.asarray, coordinates))
        starts, removal = starts_and_hazards(kinetics, levels)
        completed = _transforms(kernels, removal + 0j, None).real

        def rates(levels: Levels) -> tuple[Array, Array]:
            own = starts_and_hazards(kinetics, levels)
            later = completion_changes(kinetics, levels) @ (completed * own[0])
            return kinetics.drift(State.initial(levels)) + later, own

        slopes, own = (x @ link for x in jax.jacfwd(rates)(levels))
        changes = pick @ completion_changes(kinetics, levels)
        parts = starts, removal, completed, own[0], starts[:, None] * own[1]
        return cls(coordinates, kernels, pick @ slopes, changes, *parts)

    @property
    def completions(self) -> Float[Array, " steps"]:
        return self.completed * self.starts

    @property
    def periods(self) -> Float[Array, " periods"]:
        """Those of all the kernels, in the order in which `turns` are given."""
        return jnp.stack([period for kernel in self.kernels for period in kernel.periods])

    @property
    def fastest_rate(self) -> Float[Array, ""]:
        """Above this frequency, Δ(s) is near s."""
        slopes = jnp.abs(self.changes) @ jnp.abs(self.start_slopes)
        removal = jnp.abs(self.changes) @ jnp.abs(self.hazard_slopes)
        return jnp.abs(self.slopes).sum() + 2 * slopes.sum() + jnp.sqrt(2 * removal.sum())

    def transforms(self, s: Array, turns: Any = None) -> tuple[Array, Array]:
        """F(s) and g(s) of each step."""
        transforms, series, reach = _transforms(self.kernels, self.hazards + s, turns), [], []
        for kernel, hazard in zip(self.kernels, self.hazards, strict=True):
            delays, weights = kernel.rule()
            first, second, third = (
                jnp.sum(weights * jnp.exp(-hazard * delays) * delays**k) for k in (1, 2, 3)
            )
            series.append(first - s * (second / 2 - s * third / 6))
            reach.append(jnp.sum(weights * delays**3) / jnp.sum(weights * delays**2))
        small = jnp.abs(s) * jnp.stack(reach) < _SERIES_BELOW
        return transforms, jnp.where(small, jnp.stack(series), (self.completed - transforms) / s)

    def matrix(self, s: Array, g: Complex[Array, " steps"]) -> Complex[Array, "rank rank"]:
        """Δ(s)."""
        held_back = (self.changes * g) @ (s * self.start_slopes + self.hazard_slopes)
        return s * np.eye(len(self.slopes)) - self.slopes + held_back


def _transforms(kernels: tuple[Kernel, ...], s: Array, turns: Any) -> Complex[Array, " steps"]:
    ends = np.cumsum([0, *(len(kernel.periods) for kernel in kernels)])
    turns = np.ones(ends[-1]) if turns is None else turns
    return jnp.stack([x.transform(s[i], turns[ends[i] :]) for i, x in enumerate(kernels)])


class _Sweep(NamedTuple):
    """How far up the axis it has come, the factors of det Δ there, and the angle so far.

    Attributes:
        sharpest: The shortest step so far, over its frequency, and that frequency.
    """

    omega: Array
    step: Array
    logarithms: Complex[Array, " 2"]
    gain: Array
    angle: Array
    tried: Array
    sharpest: Float[Array, " 2"]


def growing_roots(response: Response, slowest: Array) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Their number, or NaN if it is unknown, and the frequency of any root that is on the axis.

    They show in the angle through which det Δ turns along a line just right of the imaginary axis.
    That passes the roots at 0, of totals that count steps under way. Where the delayed loop has
    little gain its factor cannot wind, so steps there need not follow its ripples.
    """
    rank, steps = response.changes.shape
    fastest, total = response.fastest_rate, sum(kernel.mean for kernel in response.kernels)
    margin, weak = 1e-6 * slowest + 1e-13 * fastest, 0.99 * math.sin(math.pi / (2 * steps))

    def factors(omega: Array) -> tuple[Array, Array]:
        s = margin + 1j * omega
        undelayed = response.matrix(s, response.completed / s)
        loop = response.transforms(s)[0][:, None] * (
            (response.start_slopes + response.hazard_slopes / s)
            @ inverse(undelayed)
            @ response.changes
        )
        logarithms = jnp.stack([_log_det(undelayed), _log_det(jnp.eye(steps) - loop)])
        return logarithms, jnp.linalg.matrix_power(jnp.abs(loop), 16).sum(axis=1).max() ** (1 / 16)

    def advance(sweep: _Sweep) -> _Sweep:
        logarithms, gain = factors(omega := sweep.omega + sweep.step)
        change = logarithms - sweep.logarithms
        turn = jnp.angle(jnp.exp(1j * change.imag))
        small = jnp.hypot(change.real, turn) < 1
        followed = small[1] & (sweep.step * total < 1)
        accepted = small[0] & (followed | (jnp.maximum(gain, sweep.gain) < weak))
        step = jnp.minimum(1.5 * sweep.step, 0.3 * (omega + margin))
        own = jnp.stack([sweep.step / omega, omega])
        sharpest = jnp.where(own[0] < sweep.sharpest[0], own, sweep.sharpest)
        angle = sweep.angle + turn.sum()
        ahead = _Sweep(omega, step, logarithms, gain, angle, sweep.tried + 1, sharpest)
        again = sweep._replace(step=sweep.step / 3, tried=sweep.tried + 1)
        # The first pass only finds the factors at 0.
        ahead = ahead._replace(
            step=jnp.where(sweep.tried == 0, 0.3 * margin, step),
            angle=jnp.where(sweep.tried == 0, 0.0, ahead.angle),
        )
        return jax.tree.map(lambda *x: jnp.where(accepted | (sweep.tried == 0), *x), ahead, again)

    def going(sweep: _Sweep) -> Array:
        stuck = (sweep.tried > 0) & ~(sweep.step > 1e-14 * (sweep.omega + margin))
        return (sweep.omega < end) & (sweep.tried < _MOST_FREQUENCIES) & ~stuck

    end, zero = 20 * (fastest + rank * slowest), jnp.zeros(())
    start = _Sweep(zero, zero, jnp.zeros(2, complex), zero, zero, jnp.array(0), jnp.ones(2))
    sweep = lax.while_loop(going, advance, start)
    count = jnp.round(rank / 2 - sweep.angle / np.pi)
    return jnp.where(sweep.omega >= end, count, jnp.nan), sweep.sharpest[1]


def _log_det(matrix: Complex[Array, "n n"]) -> Complex[Array, ""]:
    if len(matrix) == 1:
        return jnp.log(matrix[0, 0])
    # Batched LAPACK calls can deadlock XLA's CPU thread pool.
    phase, log_size = sequential_vmap(lambda x: tuple(jnp.linalg.slogdet(x)))(matrix)
    return log_size + 1j * jnp.angle(phase)
