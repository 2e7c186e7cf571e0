"""How many standard errors an interval reaches to each side, and the tails of χ².

SciPy has these quantiles, but importing it takes longer than all the steps of a small fit.
"""

import math
import statistics

import numpy as np

# The midpoints of this many cells cover the density out to where it has fallen by e^30.
_CELLS, _WIDTH = 20_000, 32.0


def normal_reach(level: float) -> float:
    return statistics.NormalDist().inv_cdf((1 + level) / 2)


def student_reach(level: float, freedom: float) -> float:
    """For one degree of freedom or more. With t = √ν sinh u, the density of u is cosh(u)^−ν."""
    edges = np.linspace(0.0, _WIDTH / freedom**0.5, _CELLS + 1)
    mass = np.cumsum(np.cosh((edges[:-1] + edges[1:]) / 2) ** -freedom)
    return float(freedom**0.5 * np.sinh(np.interp(level * mass[-1], np.append(0.0, mass), edges)))


def chi_square_tail(value: float, freedom: float, lower: bool = False) -> float:
    """The chance of a larger value, or of a `lower` one, from the density of u = log(χ² / 2)."""
    shape, half = freedom / 2, max(value / 2, 1e-300)
    least = math.log(shape) - _WIDTH / shape - _WIDTH / 4 / shape**0.5
    most = math.log(max(half, shape) + _WIDTH + _WIDTH / 4 * shape**0.5)
    if lower:
        start, end = min(least, math.log(half) - _WIDTH / shape), min(math.log(half), most)
    else:
        start, end = max(least, math.log(half)), most
    edges, step = np.linspace(start, end, _CELLS // 10 + 1, retstep=True)
    u = edges[:-1] + step / 2
    return min(1.0, float(step * np.exp(shape * u - np.exp(u) - math.lgamma(shape)).sum()))
