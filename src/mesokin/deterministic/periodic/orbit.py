"""The levels and the phase response all round a limit cycle.

The search leaves its anchor anywhere. Phase 0 is where the first species that oscillates peaks, as
a cosine fitted to it does: unlike its highest point, that moves smoothly with the parameters.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.deterministic.periodic.shooting import Turn, phase_response
from mesokin.process.status import blank_unless_ok

# The cosine is fitted to at least so many points, which resolve most spikes.
_FITTED = 1000


def orbit(
    turn: Turn, points: int
) -> tuple[Float[Array, " points"], Float[Array, "points species"]]:
    """At evenly spaced phases from 0 to 1, the times since the anchor and the levels."""
    finer = math.ceil(_FITTED / (points - 1))
    phases = np.linspace(0, 1, finer * (points - 1) + 1)

    def sample(origin: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        ts = turn.period * (origin + phases)
        course = turn.solve(turn.flow, turn.anchor, ts)
        levels = blank_unless_ok(course.states, course.status)
        return _acrophase(levels[:-1] * turn.moving.mask), (ts[::finer], levels[::finer])

    # The first pass finds the origin, and one loop for both compiles the solver once.
    ts, levels = lax.scan(sample, jnp.zeros(()), length=2)[1]
    return ts[1], levels[1]


def _acrophase(levels: Float[Array, "phases species"]) -> Float[Array, ""]:
    angles = np.linspace(0, 2 * np.pi, len(levels), endpoint=False)
    waves = np.stack([np.sin(angles), np.cos(angles)]) @ levels
    size = jnp.abs(levels).max(axis=0)
    depth = jnp.abs(waves).max(axis=0) / (size + 1e-9 * size.max())
    sine, cosine = waves[:, jnp.argmax(depth > 0.01 * depth.max())]
    return jnp.arctan2(sine, cosine) / (2 * np.pi) % 1


def phase_responses(
    turn: Turn, ts: Float[Array, " points"], levels: Float[Array, "points species"]
) -> Float[Array, "points species"]:
    """At the points of an `orbit`. They are carried backwards, in which direction errors fade."""

    def back(later: Array, leg: tuple[Array, Array]) -> tuple[Array, Array]:
        def end(start: Array) -> Array:
            course = turn.solve(turn.flow, start, leg[1][None])
            return blank_unless_ok(course.states[0], course.status)

        (earlier,) = jax.vjp(end, leg[0])[1](later)
        return earlier, earlier

    spans = jnp.diff(ts, append=2 * turn.period)
    return lax.scan(back, phase_response(turn), (levels, spans), reverse=True)[1]
