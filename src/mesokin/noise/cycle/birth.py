"""The mean and covariance at birth that one cycle and one division give back.

Both are the limits from the first cell on. What a division hands down whole, such as the total of a
gene's states, keeps its first value, and gives the map an eigenvalue of 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.steady.relaxation import Levels
from mesokin.noise.cycle.life import Life, Lifetime
from mesokin.numerics.linalg import congruence, inverse
from mesokin.process.status import Status, first_failure

Matrix = Float[Array, "n n"]

# The long run is 2 to this power cycles. Many more would blow up the rounding of a 1.
_DOUBLINGS = 26
_MOST_CYCLES, _MOST_SWEEPS = 200, 500
# Newton's method may lead plain iteration by this share, which keeps to the first cell's basin.
_LONGEST_LEAP = 0.3


def lasting_part(heredity: Matrix) -> tuple[Matrix, Bool[Array, ""]]:
    """The projection on what is handed down whole, and whether all else fades."""
    heredity = lax.stop_gradient(heredity)
    limit = lax.fori_loop(0, _DOUBLINGS, lambda _, x: x @ x, heredity)
    lasting = lax.fori_loop(0, 3, lambda _, x: x @ x @ (3 * np.eye(len(x)) - 2 * x), limit)
    traces = jnp.array([jnp.trace(limit), jnp.trace(limit @ heredity)])
    stable = jnp.all(jnp.abs(traces - jnp.round(jnp.trace(lasting))) < 1e-4)
    return jnp.where(stable, lasting, 0.0), stable


def _newton_step(heredity: Matrix, lasting: Matrix, gain: Levels, drift: Levels) -> Levels:
    """For a `gain` over one cycle, and a `drift` from the first cell's levels."""
    return inverse(np.eye(len(gain)) - heredity + lasting) @ (gain - lasting @ drift)


class Recurrence(NamedTuple):
    birth: Levels
    lifetime: Lifetime
    status: Int[Array, ""]


class _Search(NamedTuple):
    found: Recurrence
    following: Levels
    peak: Levels
    settled: Bool[Array, ""]
    cycles: Int[Array, ""]


@jax.custom_jvp
def recurring(life: Life) -> Recurrence:
    """The mean levels at birth, with the life that leads back to them."""

    def cycle(birth: Levels, peak: Levels, cycles: Array) -> _Search:
        lifetime, status = life.lived(birth)
        size, gain = jnp.abs(lifetime.daughter), lifetime.daughter - birth
        lasting, stable = lasting_part(lifetime.heredity)
        step = _newton_step(lifetime.heredity, lasting, gain, birth - life.first)
        peak = jnp.maximum(peak, size)
        nothing = 1e-12 * peak + 1e-14 * peak.max() + 1e-300
        excess = jnp.max(jnp.abs(step - gain) / (_LONGEST_LEAP * size + nothing))
        leap = jnp.where(stable, (step - gain) / jnp.maximum(excess, 1.0), 0.0)
        allowed = 30 * life.rtol * size + nothing
        settled = stable & jnp.all(jnp.maximum(jnp.abs(step), jnp.abs(gain)) <= allowed)
        following = lifetime.daughter + leap
        following = jnp.where(jnp.abs(following) <= nothing, 0.0, following)
        return _Search(Recurrence(birth, lifetime, status), following, peak, settled, cycles + 1)

    def going(search: _Search) -> Array:
        return ~search.settled & (search.found.status == Status.OK) & (search.cycles < _MOST_CYCLES)

    step = jax.jit(cycle)  # noqa: TID251 - only so that it is traced once
    form = jax.eval_shape(step, life.first, life.first, jnp.zeros((), int))
    start = jax.tree.map(jnp.zeros_like, form)._replace(following=life.first)
    end = lax.while_loop(going, lambda x: step(x.following, x.peak, x.cycles), start)
    # A solve that fails only after some cycles has met levels that grew out of bounds.
    status = first_failure((~end.settled & (end.cycles > 2), Status.NO_CYCLE), end.found.status)
    return end.found._replace(status=status)


@recurring.defjvp
def _recurring_jvp(primals: tuple[Life], tangents: tuple[Life]) -> tuple[Recurrence, Any]:
    (life,), (change,) = primals, tangents
    birth, _, status = recurring(life)
    lifetime, linear = jax.linearize(lambda *x: Life.lived(*x)[0], life, birth)
    gain = linear(change, jnp.zeros_like(birth)).daughter
    shift = _newton_step(lifetime.heredity, lasting_part(lifetime.heredity)[0], gain, -change.first)
    none = np.zeros((), jax.dtypes.float0)
    return Recurrence(birth, lifetime, status), Recurrence(shift, linear(change, shift), none)  # pyright: ignore[reportArgumentType]


def recurring_covariance(
    weights: Float[Array, " ends"], heredities: Float[Array, "ends n n"], source: Matrix
) -> Matrix:
    """The C = `source` + E[H C Hᵀ], with H the heredity of each cycle; NaN if it grows for ever.

    The part of the mean heredity is summed by doubling. What the differences between cycles add to
    it is much less, and takes a few sweeps.
    """
    mean = jnp.tensordot(weights, heredities, 1)
    lasting, stable = lasting_part(mean)
    fading, differences = mean - lasting, heredities - mean

    def between(c: Matrix, differences: Array) -> Matrix:
        return jnp.tensordot(weights, differences @ c @ differences.mT, 1)

    def solve(source: Matrix, fading: Matrix, differences: Array) -> Matrix:
        def sweep(search: tuple[Matrix, Array, Array]) -> tuple[Matrix, Array, Array]:
            c, _, count = search
            new = _summed(fading, source + between(c, differences))
            return new, jnp.abs(new - c).max() > 1e-14 * jnp.abs(new).max(), count + 1

        start = jnp.zeros_like(source), jnp.array(True), jnp.array(0)
        c, moving, _ = lax.while_loop(lambda x: x[1] & (x[2] < _MOST_SWEEPS), sweep, start)
        return jnp.where(moving, jnp.nan, c)

    covariance = lax.custom_linear_solve(
        lambda c: c - congruence(fading, c) - between(c, differences),
        source,
        solve=lambda _, q: solve(q, fading, differences),
        transpose_solve=lambda _, q: solve(q, fading.T, differences.mT),
    )
    # Noise in what is handed down whole would add up without end.
    rounding = 1e-9 * congruence(jnp.abs(lasting), jnp.abs(source)) + 1e-18 * source.max() + 1e-24
    bounded = jnp.all(jnp.diag(congruence(lasting, source)) <= jnp.diag(rounding))
    return covariance * jnp.where(stable & bounded, 1.0, jnp.nan)


def _summed(fading: Matrix, source: Matrix) -> Matrix:
    """Over all generations."""

    def double(_: int, sums: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        power, total = sums
        return power @ power, total + congruence(power, total)

    return lax.fori_loop(0, _DOUBLINGS + 2, double, (fading, source))[1]
