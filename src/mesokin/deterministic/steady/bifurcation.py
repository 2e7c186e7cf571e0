"""How a fold or a Hopf point moves with the network's other values.

It stays a steady state, and the real part of its critical eigenvalue s stays zero. To first order s
changes by -wᴴ dΔ v / wᴴ Δ'(s) v, where w and v are the null vectors of the characteristic matrix Δ.
"""

import functools

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from mesokin.deterministic.steady.branch import Point
from mesokin.deterministic.steady.curve import Curve, Place
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import refuse_derivative
from mesokin.numerics.linalg import inverse

NullVectors = Complex[Array | np.ndarray, "2 rank"]

_characteristic = jit(Curve.characteristic, static_argnums=3)


def with_derivative(curve: Curve, known: Curve, point: Point) -> tuple[Place, Float[Array, ""]]:
    """The place and the frequency of a point of the `known` curve, as functions of the traced."""
    from scipy.linalg import eig

    # Delays do not move a fold.
    delayed, frequency = (
        bool(point.frequency and known.net.structure.steps),
        np.float64(point.frequency),
    )
    matrix = np.asarray(_characteristic(known, point.place, 1j * frequency, delayed))
    eigenvalues, left, right = eig(matrix, left=True)  # pyright: ignore[reportAssignmentType]
    null = np.argmin(np.abs(eigenvalues))
    vectors = np.stack([left[:, null].conj(), right[:, null]]).astype(complex)
    return _held(delayed, curve, point.place, frequency, vectors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _held(
    delayed: bool, curve: Curve, place: Place, frequency: Array, vectors: NullVectors
) -> tuple[Place, Array]:
    return place, frequency


@_held.defjvp
def _held_jvp(delayed: bool, primals: tuple, tangents: tuple) -> tuple:
    curve, *point = refuse_derivative(primals, "folds and Hopf points have first derivatives only")
    change = jax.jvp(lambda x: _newton_step(delayed, x, *point), (curve,), (tangents[0],))[1]
    return tuple(point[:2]), change


@functools.partial(jit, static_argnums=0)
def _newton_step(
    delayed: bool, curve: Curve, place: Place, frequency: Array, vectors: NullVectors
) -> tuple[Place, Array]:
    def defect(curve: Curve, place: Place, frequency: Array) -> Array:
        return vectors[0] @ curve.characteristic(place, 1j * frequency, delayed) @ vectors[1]

    by_place, by_frequency = jax.jacfwd(defect, (1, 2))(lax.stop_gradient(curve), place, frequency)
    slopes, shift = (-1j * x / by_frequency for x in (by_place, defect(curve, place, frequency)))
    matrix, residual = curve.newton_system(place, slopes.real, shift.real)
    step = -(inverse(matrix) @ residual)[: len(place)]
    return step, shift.imag + slopes.imag @ step
