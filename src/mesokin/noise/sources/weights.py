"""A factor on the noise of each source.

Linear noise is linear in the variance that each source feeds in. So the part of a variance that is
due to one of them is the derivative by its factor, at 1, whichever way the variance is computed.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.network.draws import draws_in, is_draw
from mesokin.network.event import Event
from mesokin.network.structure import Structure
from mesokin.process.stages import origins_in_stages

START = "start"


class Weights(NamedTuple):
    """The factors, in the order of the structure that is solved.

    Attributes:
        steps: For the delayed steps that have not become stages.
        events: For the draws of each event other than division.
        start: For the covariance at t = 0.
    """

    reactions: Float[Array, " reactions"]
    steps: Float[Array, " steps"]
    events: Float[Array, " events"]
    start: Float[Array, ""]

    @classmethod
    def of(
        cls, factors: Float[Array, " sources"], stated: Structure, solved: Structure
    ) -> "Weights":
        """From one factor for each of the `labels` of the structure as the user `stated` it."""
        reactions, steps = len(stated.reactions), len(stated.steps)
        own = factors[origins_in_stages(stated, solved)]
        return cls(own, factors[reactions:][:steps], factors[reactions + steps : -1], factors[-1])


def labels(structure: Structure, spread_at_start: bool) -> list[str | None]:
    """Of the reactions, their steps, the events and the start. None for one that has no noise."""
    reactions = [reaction.name or reaction.equation for reaction in structure.reactions]
    steps = [
        f"delay of {reactions[j]}" if is_draw(step.after) or step.bursts else None
        for j, step in structure.steps.items()
    ]
    events = [_label(event) for event in structure.events if event is not structure.division]
    return [*reactions, *steps, *events, START if spread_at_start else None]


def _label(event: Event) -> str | None:
    draws = any(draws_in(value) for _, value in event.assignments)
    return (event.name or repr(event)) if draws else None


def distinct(names: Sequence[str]) -> list[str]:
    """With a number after each name that has occurred before."""
    seen, result = Counter[str](), []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result


def for_each_draw(structure: Structure, weights: Weights) -> Float[Array, " draws"]:
    """In the order in which a `Drawer` numbers them. Those of a division have the factor 1."""
    others = [event for event in structure.events if event is not structure.division]
    owners = [
        [event is other for other in others]
        for event in structure.events
        for _, value in event.assignments
        for _ in draws_in(value)
    ]
    return 1 + jnp.array(owners, float) @ (weights.events - 1)
