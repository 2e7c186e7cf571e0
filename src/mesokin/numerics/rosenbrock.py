"""One step of Rodas5P, a linearly implicit method of order 5 for stiff systems M y' = f(t, y).

The coefficients are those of Steinebach, BIT 63:27 (2023). The method needs no Newton iteration,
so a step is a fixed piece of arithmetic: quick to compile and plain to differentiate. The caller
supplies the linear solve and can exploit its own structure there.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.numerics.interval import Interval
from mesokin.numerics.sparse import entry, with_entry

Vector = Float[Array, " size"]

_GAMMA = 0.21193756319429014


def lower_triangle(*rows: tuple[float, ...]) -> np.ndarray:
    """The square matrix with these rows below its diagonal."""
    return np.array([[*row, *[0.0] * (len(rows) + 1 - len(row))] for row in ((), *rows)])


# fmt: off
_LAST = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
         0.030198172008377946)
_A = lower_triangle(
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _LAST, (*_LAST, 1.0), (*_LAST, 1.0, 1.0),
)
_C = lower_triangle(
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627),
)
_NODES = np.array([0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716,
                   0.4288403609558664, 1, 1, 1])
_TIME_WEIGHTS = np.array([_GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
                          2.325825639765069, 0, 0, 0])
_WEIGHTS = np.array([*_LAST, 1.0, 1.0, 1.0])
_DENSE = np.array([
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
])
# fmt: on

# Where in a step, from first to last, the method is sure to look at the velocity.
SAMPLED_FRACTIONS = _NODES[[0, 2, 1, 5]]

# A ninth stage solves for the defect of the interpolant at mid-step. The end of a step is accurate
# for a stiff species however long the step is; the interpolant is not, and outputs come from it.
_MIDPOINT = _WEIGHTS / 2 + np.array([1 / 4, 1 / 8, 1 / 16]) @ _DENSE
_MIDPOINT_SLOPE = _WEIGHTS + np.array([0, 1 / 4, 1 / 4]) @ _DENSE
# A row for each stage: its weights for the state and for the forcing, its node and its time weight.
_STAGES = np.column_stack(
    [
        np.vstack([_A, _MIDPOINT]),
        np.vstack([_C, -_MIDPOINT_SLOPE]),
        np.append(_NODES, 0.5),
        np.append(_TIME_WEIGHTS, 0.0),
    ]
)

# The interpolant is a quartic. These take its coefficients to another origin, and to the control
# points of its Bernstein form, between which it lies.
_POWERS = np.arange(5)
_BINOMIALS = np.array([[math.comb(n, k) for k in _POWERS] for n in _POWERS], float)
_BERNSTEIN = _BINOMIALS / _BINOMIALS[-1]


class Step(NamedTuple):
    """A step's two ends, its error estimates at the end and in the middle, and its interpolant."""

    start: Vector
    end: Vector
    error: Vector
    defect: Vector
    curvature: Float[Array, "3 size"]

    def at(self, fraction: Array | float) -> Vector:
        """The solution at this fraction of the step, to order 4."""
        bend = self.curvature[0] + fraction * (self.curvature[1] + fraction * self.curvature[2])
        # Measuring from the nearer end is exact at both ends, and for what stands still.
        late = fraction > 0.5
        change = (fraction - late) * (self.end - self.start) + fraction * (1 - fraction) * bend
        return jnp.where(late, self.end, self.start) + change

    def bounds(self, first: Array | float, last: Array | float) -> Interval:
        """Bounds on the interpolant between two fractions of the step, tight to second order."""
        a, b, c = self.curvature
        coefficients = jnp.stack([self.start, self.end - self.start + a, b - a, c - b, -c])
        xp = np if isinstance(first, float) else jnp
        origin, width = (xp.array([x**k for k in range(5)]) for x in (first, last - first))
        shift = _BINOMIALS.T * origin[np.maximum(_POWERS - _POWERS[:, None], 0)]
        points = combined(combined(_BERNSTEIN * width, shift), coefficients)
        return Interval(points.min(axis=0), points.max(axis=0))


def combined(weights: Any, rows: Any) -> Any:
    """`weights @ rows`, in a form that fuses with its neighbours."""
    return (weights[..., None] * rows).sum(axis=-2)


def rosenbrock_step(
    velocity: Callable[[Array, Vector], Vector],
    linear_solver: Callable[[Array], Callable[[Vector], Vector]],
    t: Array,
    y: Vector,
    h: Array,
    *,
    mass: ArrayLike = 1.0,
    autonomous: bool = True,
    with_defect: Bool[Array, ""] | bool = True,
) -> Step:
    """Advance `y` from `t` by `h`.

    Args:
        velocity: f(t, y).
        linear_solver: Given a shift, returns the solver of (shift M - ∂f/∂y) k = b at (t, y).
        mass: The diagonal of M. A zero marks an algebraic equation.
        autonomous: Whether f ignores t.
        with_defect: Whether to estimate the error of the interpolant. If not, it is given as 0.
    """
    solve = linear_solver(1 / (_GAMMA * h))
    ageing = 0.0 if autonomous else h * jax.jacfwd(velocity)(t, y)

    def stage(i: Array, slopes: Array) -> Array:
        a, c, (node,), (time_weight,) = lax.split(entry(_STAGES, i), (8, 8, 1, 1))
        forcing = mass * combined(c, slopes[:8]) / h
        forcing += 0.0 if autonomous else time_weight * ageing
        motion = velocity(t + node * h, y + combined(a, slopes[:8]))
        return with_entry(slopes, i, solve(motion + forcing))

    slopes = lax.fori_loop(0, 8 + with_defect, stage, jnp.zeros((9, len(y))))
    sums = combined(np.vstack([_WEIGHTS, _DENSE]), slopes[:8])
    return Step(y, y + sums[0], slopes[7], slopes[8], sums[1:])


def error_ratio(error: Vector, tolerance: Vector) -> Float[Array, ""]:
    """The largest error as a multiple of its tolerance. NaN counts as infinite."""
    ratios = jnp.where(error == 0, 0.0, jnp.abs(error) / tolerance)
    return jnp.max(jnp.where(jnp.isnan(ratios), jnp.inf, ratios), initial=0.0)


def step_factor(ratio: Float[Array, ""]) -> Float[Array, ""]:
    """How much longer than this one, whose error had that ratio, the next step should be."""
    return jnp.clip(0.85 * ratio**-0.2, 0.1, 8.0)
