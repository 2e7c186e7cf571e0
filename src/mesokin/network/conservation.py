"""Conservation laws, found in exact arithmetic."""

import math

import numpy as np
from jaxtyping import Float

from mesokin.numerics.exact import null_space


def conservation_laws(
    stoichiometry: Float[np.ndarray, "species reactions"],
) -> Float[np.ndarray, "laws species"]:
    """A basis of the whole-number vectors L with L S = 0.

    Eliminating from the last species backwards gives each law one early species of its own. Free
    forms are usually declared before their complexes, so the laws tend to read as moiety totals.
    """
    laws = []
    for law in reversed(null_space(stoichiometry[::-1].T)):
        scale = math.lcm(*(weight.denominator for weight in law))
        laws.append([int(weight * scale) for weight in reversed(law)])
    return np.array(laws, dtype=float).reshape(len(laws), len(stoichiometry))
