"""How often the draws of a weighted run come from their tails.

Each such draw adds noise to the weights of the usual paths, so a run gets only a few.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.network.division import AGE
from mesokin.network.state import State
from mesokin.process.events import count_draws
from mesokin.simulation.engine.model import JumpModel

# So many in the whole time span, of the bursts of one reaction or of the draws at division.
_WIDE_DRAWS, _LARGEST_SHARE = 4.0, 0.5


def share_of_bursts(
    reaction: int, model: JumpModel, state: State, span: Float[Array, ""], steps: Array
) -> Float[Array, ""]:
    """For one lane with so many `steps` under way, which will make their bursts at any rate."""
    firings = model.unrolled(state)[reaction] * span + steps
    return _WIDE_DRAWS / jnp.maximum(firings, _WIDE_DRAWS / _LARGEST_SHARE)


def share_of_events(model: JumpModel, state: State, span: Float[Array, ""]) -> Float[Array, ""]:
    """For each draw of one lane's events, which recur only if its cell divides."""
    structure, share = model.structure, jnp.array(_LARGEST_SHARE)
    if structure.division:
        share = jnp.clip(_WIDE_DRAWS * model.scope(state)[AGE] / span, 0.0, share)
    return share / max(count_draws(structure), 1)
