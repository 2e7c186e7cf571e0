"""How the gap between two times is cut into sub-steps, and the Gaussian transition over one."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array

from mesokin.errors import ModelError
from mesokin.process.arguments import as_count


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Substeps:
    """Equal sub-steps, over each of which the linearised model is solved exactly.

    Args:
        count: The number between one time and the next.
        doublings: A sub-step can be about 2^doublings times as long as the fastest timescale.
    """

    count: int
    doublings: int = 20

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", as_count(self.count, "substeps"))
        object.__setattr__(self, "doublings", as_count(self.doublings, "doublings"))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Euler:
    """Euler-Maruyama steps. They define a discrete model, whose accuracy is not checked.

    Args:
        dt: The longest step. Each gap is cut into the fewest equal steps that are no longer.
        count: The most steps that any gap needs. It is found from the times if they are concrete.
    """

    dt: float
    count: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.dt < np.inf:
            raise ModelError(f"the Euler step dt must be positive, not {self.dt}")


def steps_needed(gap: Array | np.ndarray, dt: float) -> Array | np.ndarray:
    """Of at most `dt` each, forgiving the rounding error of the times."""
    return -((1e-6 - gap / dt) // 1)
