"""The next order of the system-size expansion at a steady state.

The mean's term is the EMRE of Grima (2010), and the covariance's the IOS of Grima, Thomas and
Straube (2011). Every function here takes y, the deviations of the independent species.

The third cumulant solves a Lyapunov equation with three indices, which as one linear system would
cost O(n⁹). It is the source integrated along the decaying flow, and doubling the span of that
integral costs O(n⁴) a step, in products alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.network.kinetics import Kinetics
from mesokin.network.stacking import stack_values
from mesokin.network.state import State
from mesokin.network.subsystem import Coordinates
from mesokin.noise.accuracy.channels import by_channel, channel_jumps
from mesokin.noise.spectrum import Process
from mesokin.numerics.linalg import inverse
from mesokin.numerics.lyapunov import lyapunov

Tensor = Float[Array, "n n n"]

_TERMS = 12
_MOST_DOUBLINGS = 200

Function = Callable[[Float[Array, " rank"]], Float[Array, " values"]]


def third_cumulant(jacobian: Float[Array, "n n"], source: Tensor) -> Tensor:
    """The K with J_ia K_akl + J_ka K_ial + J_la K_ika + Q_ikl = 0, for a stable J; else NaN."""
    return lax.custom_linear_solve(
        lambda k: -_drift(jacobian, k),
        source,
        solve=lambda _, q: _integrate(jacobian, q),
        transpose_solve=lambda _, q: _integrate(jacobian.T, q),
    )


def _along(matrix: Array, tensor: Tensor, axis: int) -> Tensor:
    return jnp.moveaxis(jnp.tensordot(matrix, tensor, (1, axis)), 0, axis)


def _drift(jacobian: Array, tensor: Tensor) -> Tensor:
    return _along(jacobian, tensor, 0) + _along(jacobian, tensor, 1) + _along(jacobian, tensor, 2)


def _integrate(jacobian: Array, source: Tensor) -> Tensor:
    identity, span = jnp.eye(len(jacobian)), 1 / (16 * jnp.abs(jacobian).sum())

    def first_span(drift: Callable[[Array], Array], start: Array) -> Array:
        def horner(i: Array, total: Array) -> Array:
            return start + span / (_TERMS - i) * drift(total)

        return span * lax.fori_loop(0, _TERMS - 1, horner, start)

    # The state holds exp(J t) - I, since in exp(J t) a slow mode would round away against 1.
    def double(state: tuple[Array, Tensor, Array]) -> tuple[Array, Tensor, Array]:
        excess, total, count = state
        later = total
        for axis in range(3):
            later = _along(identity + excess, later, axis)
        return 2 * excess + excess @ excess, total + later, count + 1

    def remains(excess: Array) -> Array:
        return jnp.abs(identity + excess).sum()

    excess, total, _ = lax.while_loop(
        lambda state: (remains(state[0]) > 1e-8) & (state[2] < _MOST_DOUBLINGS),
        double,
        (
            first_span(lambda x: jacobian @ x, jacobian),
            first_span(lambda x: _drift(jacobian, x), source),
            jnp.array(0),
        ),
    )
    return jnp.where(remains(excess) <= 1e-8, total, jnp.nan)


class Fluctuations(NamedTuple):
    """The leading term of each of the first three cumulants of y."""

    mean: Float[Array, " rank"]
    covariance: Float[Array, "rank rank"]
    third: Float[Array, "rank rank rank"]

    def shift(self, function: Function, y: Array) -> Float[Array, " values"]:
        """By how much the fluctuations about `y` raise the mean of `function`."""
        return _slope(function, y, self.mean) + _bend(function, y, self.covariance) / 2

    def coupling(self, function: Function) -> Float[Array, "values rank"]:
        """What the curvature of `function` adds to its covariance with y."""
        origin = jnp.zeros_like(self.mean)
        slopes = jax.jacfwd(lambda y: self.shift(function, y))(origin)
        return slopes @ self.covariance + jnp.tensordot(_hessian(function, origin), self.third) / 2


def next_order(
    kinetics: Kinetics,
    levels: Float[Array, " species"],
    coordinates: Coordinates,
    process: Process,
    names: Sequence[str],
) -> tuple[Float[Array, " names"], Float[Array, " names"], Fluctuations]:
    """What the next order adds to the mean and the variance of `names`, in model units, and y's."""
    pick, link = coordinates
    jumps, volume = pick @ channel_jumps(kinetics.structure), kinetics.volume
    jacobian, covariance, origin = process.drift, process.covariance, jnp.zeros(len(pick))

    def rates(y: Array) -> Array:
        state = State.initial(levels + link @ y)
        return by_channel(kinetics, state, kinetics.rates(state))

    def drift(y: Array) -> Array:
        return jumps @ rates(y)

    def shortfall(y: Array) -> Array:
        state = State.initial(levels + link @ y)
        return by_channel(kinetics, state, _shortfall(kinetics, state.amounts))

    def read(y: Array) -> Array:
        return kinetics.read(names, State.initial(levels + link @ y))

    mean = -inverse(jacobian) @ jumps @ (_bend(rates, origin, covariance) / 2 - shortfall(origin))
    # A third of each source of skew: curved rates, noise that varies with y, and whole jumps.
    curved = jnp.einsum("iab,ak,bl->ikl", _hessian(drift, origin), covariance, covariance)
    varied = (jax.jacfwd(rates)(origin) @ covariance).T + jumps * rates(origin) / (3 * volume)
    skew = curved + jnp.einsum("ij,kj,lj->ikl", varied, jumps, jumps) / volume
    third = third_cumulant(jacobian, skew + skew.transpose(1, 2, 0) + skew.transpose(2, 0, 1))
    spread = Fluctuations(mean, covariance, third)

    pull = spread.coupling(drift) - jumps @ jax.jacfwd(shortfall)(origin) @ covariance
    firings = spread.shift(rates, origin) - shortfall(origin)
    added = lyapunov(jacobian, pull + pull.T + (jumps * firings) @ jumps.T / volume)

    slopes, bends = jax.jacfwd(read)(origin), _hessian(read, origin) @ covariance
    variance = jnp.sum(slopes * (slopes @ added + 2 * spread.coupling(read)), axis=1)
    variance += jnp.sum(bends * bends.mT, axis=(1, 2)) / 2
    return spread.shift(read, origin), variance, spread


def _shortfall(kinetics: Kinetics, levels: Float[Array, " species"]) -> Float[Array, " reactions"]:
    """By how much n(n - 1) for n² lowers each mass-action rate, to first order in 1 / volume."""
    structure, values = kinetics.structure, levels / kinetics.relative_volumes
    tables = structure.tables
    sizes = jnp.append(kinetics.molecules_per_unit, 1.0)[tables.factors]
    factors = jnp.append(values, 1.0)[tables.factors]
    scope = kinetics.scope(State.initial(values * kinetics.relative_volumes))
    constants = stack_values(structure.rates, scope)
    return constants * _slope(
        lambda x: jnp.prod(x, axis=1), factors, jnp.divide(tables.offsets, sizes)
    )


def _slope(function: Callable[[Array], Array], at: Array, direction: Array) -> Array:
    return jax.jvp(function, (at,), (direction,))[1]


def _hessian(function: Function, y: Array) -> Float[Array, "values rank rank"]:
    return jax.jacfwd(jax.jacfwd(function))(y)


def _bend(function: Function, y: Array, weights: Float[Array, "rank rank"]) -> Array:
    """The Hessian summed with `weights`. It is never formed, so that its derivative stays small."""

    def along(first: Array, second: Array) -> Array:
        return _slope(lambda y: _slope(function, y, first), y, second)

    return jax.vmap(along)(jnp.eye(len(y)), weights).sum(axis=0)
