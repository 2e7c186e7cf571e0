"""The stationary third cumulant: the Lyapunov equation with three indices.

As one linear system it would cost O(n⁹). Its solution is the source integrated along the decaying
flow, and doubling the span of that integral costs O(n⁴) a step, in products alone.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Tensor = Float[Array, "n n n"]

_TERMS = 12
_MOST_DOUBLINGS = 200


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
