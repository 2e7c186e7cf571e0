"""How many standard errors an interval reaches to each side.

SciPy has these quantiles, but importing it takes longer than all the steps of a small fit.
"""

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
