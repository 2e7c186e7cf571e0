"""The Lyapunov equation, by the scaled matrix sign iteration.

The iteration needs only inverses and products, so it costs O(n³), runs on any device, and keeps
its accuracy on stiff matrices where Schur-based solvers lose all of theirs.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.errors import ModelError, SolveError
from mesokin.numerics.compiled import jit
from mesokin.numerics.linalg import congruence, inverse
from mesokin.numerics.tracing import is_traced, require_float64

_MOST_ITERATIONS = 60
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
        lambda c: -(jacobian @ c + c @ jacobian.T),
        source,
        solve=lambda _, q: _solve(jacobian, q),
        transpose_solve=lambda _, q: _solve(jacobian.T, q),
    )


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
        a_inverse = inverse(a)
        scale = (jnp.sum(a_inverse**2) / jnp.sum(a**2)) ** 0.25
        new = (scale * a + a_inverse / scale) / 2
        q = None if q is None else (scale * q + congruence(a_inverse, q) / scale) / 2
        # Convergence is quadratic: a change of 1e-8 leaves an error of 1e-16.
        moving = jnp.sum((new - a) ** 2) > 1e-16 * jnp.sum(new**2)
        return new, q, moving, count + 1

    start = (jacobian, source, jnp.array(True), jnp.array(0))
    sign, source, *_ = lax.while_loop(lambda s: s[2] & (s[3] < _MOST_ITERATIONS), step, start)
    return jnp.all(jnp.abs(sign + jnp.eye(len(sign))) < 1e-6), source
