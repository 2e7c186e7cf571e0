"""The Lyapunov equation, by the scaled matrix sign iteration.

The iteration needs only inverses and products, so it costs O(n³), runs on any device, and keeps
its accuracy on stiff matrices where Schur-based solvers lose all of theirs.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.errors import ModelError, SolveError
from mesokin.numerics.compiled import jit
from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.linalg import congruence, inverse
from mesokin.numerics.product import product
from mesokin.numerics.sparse import entry, with_entry
from mesokin.numerics.tracing import is_traced, require_float64

_MOST_ITERATIONS = 60
# Only a matrix at the edge of stability needs more, and then a shorter step is tried.
_MOST_KEPT = 16
Matrix = Float[Array, "n n"]
_State = tuple[Array, Array | None, Array, Array]


def solve_lyapunov(jacobian: ArrayLike, diffusion: ArrayLike) -> Float[Array, "n n"]:
    """The C with J C + C Jᵀ + D = 0, for a stable J.

    It can be differentiated in both modes and to any order. If J is not stable it raises
    `SolveError`, or under a transform returns NaN.
    """
    require_float64()
    jacobian, diffusion = jnp.asarray(jacobian, float), jnp.asarray(diffusion, float)
    if jacobian.ndim != 2 or not jacobian.shape == jacobian.T.shape == diffusion.shape:
        raise ModelError(
            f"expected two square matrices of one size, not {jacobian.shape} and {diffusion.shape}"
        )
    solution = lyapunov(jacobian, diffusion)
    if not is_traced(solution) and not jnp.isfinite(solution).all():
        raise SolveError(
            "the Lyapunov equation has no stationary solution: the matrices must be finite and "
            "every eigenvalue of the Jacobian must have a negative real part (a conserved total "
            "gives a zero: eliminate one species for each)"
        )
    return solution


@jit
def lyapunov(jacobian: Float[Array, "n n"], source: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`solve_lyapunov` without its checks."""
    if len(jacobian) <= 1:
        return source / (-2 * jacobian) * jnp.where(jacobian < 0, 1.0, jnp.nan)
    return lax.custom_linear_solve(
        functools.partial(_decay, jacobian),
        source,
        solve=lambda _, q: _solve(jacobian, q),
        transpose_solve=lambda _, q: _solve(jacobian.T, q),
    )


def lyapunov_solver(jacobian: Matrix) -> Callable[[Matrix], Matrix]:
    """`lyapunov` for many sources, which share the inverses of one iteration."""
    if len(jacobian) <= 1:
        return functools.partial(lyapunov, jacobian)

    def keep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, inverses, scales, _, count = state
        new, a_inverse, scale, moving = _towards_sign(a)
        kept = with_entry(inverses, count, a_inverse), with_entry(scales, count, scale)
        return new, *kept, moving, count + 1

    room = jnp.zeros((_MOST_KEPT, *jacobian.shape)), jnp.zeros(_MOST_KEPT)
    start = (lax.stop_gradient(jacobian), *room, jnp.array(True), jnp.array(0))
    sign, inverses, scales, _, count = lax.while_loop(
        lambda s: s[3] & (s[4] < _MOST_KEPT), keep, start
    )
    half = jnp.where(_is_minus_one(sign), 0.5, jnp.nan)

    def solve(_: object, source: Matrix, transposed: bool = False) -> Matrix:
        def carry(k: Array, q: Matrix) -> Matrix:
            a_inverse = entry(inverses, k)
            return _carried(q, a_inverse.T if transposed else a_inverse, entry(scales, k))

        return half * lax.fori_loop(0, count, carry, source)

    decay = functools.partial(_decay, jacobian)
    transposed = functools.partial(solve, transposed=True)
    return lambda source: lax.custom_linear_solve(decay, source, solve, transposed)


def _decay(jacobian: Matrix, c: Matrix) -> Matrix:
    return -(product(jacobian, c) + product(c, jacobian.T))


def is_stable(jacobian: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether every eigenvalue has a negative real part, without computing any."""
    return _sign_iteration(lax.stop_gradient(jacobian), None)[0]


def _solve(jacobian: Array, source: Array) -> Array:
    stable, doubled = _sign_iteration(jacobian, source)
    assert doubled is not None
    return jnp.where(stable, doubled / 2, jnp.nan)


def _sign_iteration(jacobian: Array, source: Array | None) -> tuple[Array, Array | None]:
    """Drive A to its sign. Each step keeps A C + C Aᵀ + Q = 0, so that Q = 2 C once A = -I."""

    def step(state: _State) -> _State:
        a, q, _, count = state
        new, a_inverse, scale, moving = _towards_sign(a)
        return new, None if q is None else _carried(q, a_inverse, scale), moving, count + 1

    def iterate() -> tuple[Array, Array | None]:
        start = (jacobian, source, jnp.array(True), jnp.array(0))
        sign, q, *_ = lax.while_loop(lambda s: s[2] & (s[3] < _MOST_ITERATIONS), step, start)
        return _is_minus_one(sign), q

    return in_one_kernel(iterate)


def _towards_sign(a: Matrix) -> tuple[Matrix, Matrix, Array, Bool[Array, ""]]:
    """The next matrix, the inverse and the scale that gave it, and whether to go on."""
    a_inverse = inverse(a)
    scale = jnp.sqrt(jnp.sqrt(jnp.sum(a_inverse**2) / jnp.sum(a**2)))
    new = (scale * a + a_inverse / scale) / 2
    # Convergence is quadratic: a change of 1e-8 leaves an error of 1e-16.
    return new, a_inverse, scale, jnp.sum((new - a) ** 2) > 1e-16 * jnp.sum(new**2)


def _carried(q: Matrix, a_inverse: Matrix, scale: Array) -> Matrix:
    return (scale * q + congruence(a_inverse, q) / scale) / 2


def _is_minus_one(sign: Matrix) -> Bool[Array, ""]:
    return jnp.all(jnp.abs(sign + np.eye(len(sign))) < 1e-6)
