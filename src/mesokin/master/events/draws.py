"""What events draw: each value that a draw can take, with its chance.

A state in which such an event is due has a row for each combination of values. The last value of a
draw is negative, and stands for that many or more, which are lost.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.events.rules import Augmented, Clock, Valuation
from mesokin.master.masses import at_least, is_count, masses, range_of
from mesokin.master.space.graph import ALTERNATIVES

_MOST_ROWS = 2_000_000


def every_draw(
    valuation: Valuation, rows: Augmented, chosen: Bool[np.ndarray, "states events"], clock: Clock
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, "rows draws"]]:
    """On the host, the state of each row, and what its `chosen` event draws there."""
    counts = valuation.rules.draws
    places: Any = np.arange(len(chosen))
    drawn = np.zeros((len(chosen), max(counts)))
    for number in range(max(counts)):
        sizes, own = np.zeros(len(places), int), Augmented(*(x[places] for x in rows))
        for event in (i for i, count in enumerate(counts) if count > number):
            source = valuation.sources(own, event, clock, drawn)[number]
            drawing = chosen[places, event] & (drawn >= 0).all(axis=1)
            sizes = np.where(drawing, range_of(source), sizes)
        if (total := np.sum(sizes + 1)) > _MOST_ROWS:
            raise TooLargeError(
                f"what the events draw has over {_MOST_ROWS:,} outcomes in all the states: "
                f"{ALTERNATIVES}"
            )
        repeats = (sizes + 1).astype(int)
        values = np.arange(total) - np.repeat(np.cumsum(repeats) - repeats, repeats)
        places, drawn, sizes = (np.repeat(x, repeats, axis=0) for x in (places, drawn, sizes))
        drawn[:, number] = np.where(values == sizes, -values, values)
    return places, drawn


def chances_of(
    valuation: Valuation, rows: Augmented, chosen: Array, clock: Clock, drawn: Array
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """The chance of each row's values, and whether its draws are distributions of counts."""
    chances, valid = jnp.ones(len(drawn)), jnp.ones(len(drawn), bool)
    for event in range(len(valuation.rules.events)):
        drawing = chosen[:, event]
        for source, value in zip(
            valuation.sources(rows, event, clock, drawn), drawn.T, strict=False
        ):
            usable = is_count(source)
            source = type(source)(*(jnp.where(drawing & usable, x, 0.0) for x in source))
            chance = jnp.where(value < 0, at_least(source, -value), masses(source, abs(value)))
            chances, valid = chances * jnp.where(drawing, chance, 1.0), valid & (usable | ~drawing)
            drawing &= value >= 0
    return chances, valid
