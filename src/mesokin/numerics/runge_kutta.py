"""One step of the explicit method of order 5 by Dormand and Prince, with Shampine's interpolant.

Where a system is not stiff it does the work of a Rosenbrock step with no Jacobian and no solve.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mesokin.numerics.rosenbrock import Step, Vector, combined, lower_triangle
from mesokin.numerics.sparse import entry, with_entry

_A = lower_triangle(
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_STAGES = np.column_stack([_A, [0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1]])
_ERROR = np.array([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40])
_BULGE = np.array(
    [-12715105075, 0, 87487479700, -10690763975, 701980252875, -1453857185, 69997945]
) / np.array([11282082432, 1, 32700410799, 1880347072, 199316789632, 822651844, 29380423])
_WEIGHTS, (_FIRST, *_, _LAST) = _A[-1], np.eye(7)
_DENSE = np.array([_FIRST - _WEIGHTS, 2 * _WEIGHTS - _FIRST - _LAST + _BULGE, -_BULGE])
# Counting the estimate this many times makes a solve as exact as one by Rosenbrock steps.
_CAUTION = 4.0


def explicit_step(
    velocity: Callable[[Array, Vector], Vector], t: Array, y: Vector, h: Array
) -> Step:
    """Advance `y` from `t` by `h`. The one error estimate serves for the interpolant too."""

    def stage(i: Array, slopes: Array) -> Array:
        a, (node,) = lax.split(entry(_STAGES, i), (7, 1))
        return with_entry(slopes, i, h * velocity(t + node * h, y + combined(a, slopes)))

    slopes = lax.fori_loop(0, 7, stage, jnp.zeros((7, len(y))))
    sums = combined(np.vstack([_WEIGHTS, _CAUTION * _ERROR, _DENSE]), slopes)
    return Step(y, y + sums[0], sums[1], sums[1], sums[2:])
