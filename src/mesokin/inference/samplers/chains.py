"""Markov chains that advance side by side, in NumPyro's loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Bool, Float

# A rare failure is a step that was too long for a tail. More mean a region that was missed.
MOST_FAILED = 0.01
# Runs of up to this many draws share one compilation.
_LEAST_ROOM = 4096


class Chains(NamedTuple):
    """`failed` marks a divergent transition, or a proposal whose choices did not suffice."""

    x: Float[Any, "chains *draws coordinates"]
    log_density: Float[Any, "chains *draws"]
    acceptance: Float[Any, "chains *draws"]
    failed: Bool[Any, "chains *draws"]


@dataclasses.dataclass(frozen=True)
class _Body:
    """NumPyro keeps the compiled loops of its last few bodies, which it tells apart by equality.

    The target's arrays go round with the state, so that new data compile nothing.
    """

    transition: Callable[[Any, Any], Any]
    target: Any

    def __call__(self, loop: tuple[Any, list]) -> tuple[Any, list]:
        state, arrays = loop
        return self.transition(jax.tree.unflatten(self.target, arrays), state), arrays


def _latest(loop: tuple[Any, list]) -> Chains:
    return loop[0].latest


def _progress(loop: tuple[Any, list]) -> str:
    """Reading a result also keeps the loop from running ahead of the work."""
    return f"log-density {jax.device_get(_latest(loop).log_density).mean():.6g}"


def run_chains(
    transition: Callable[[Any, Any], Any], target: Any, state: Any, steps: range, task: str
) -> tuple[Chains, Any]:
    """Repeat `transition(target, state)`: each state's `latest` in these `steps`, and the last.

    One step is compiled and called from Python, so it shows its progress and stops at Ctrl-C.
    """
    from numpyro.util import fori_collect

    arrays, structure = jax.tree.flatten(jax.device_put(target))
    drawn, (state, _) = fori_collect(
        steps.start,
        steps.stop,
        _Body(transition, structure),
        (jax.device_put(state), arrays),
        _latest,
        return_last_val=True,
        collection_size=max(_LEAST_ROOM, len(steps)),
        progbar_desc=lambda _: task,
        diagnostics_fn=_progress,
    )
    return jax.tree.map(lambda x: x[: len(steps)].swapaxes(0, 1), jax.device_get(drawn)), state
