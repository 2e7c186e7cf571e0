"""A method's pass over the legs of a time course, however many they are."""

from typing import Any

import jax
import numpy as np

from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.padding import padded
from mesokin.process.driver import Traced
from mesokin.process.method import travel
from mesokin.process.schedule import Leg


def along_legs(method: Any, known: Any, legs: Leg, batch: int = 1) -> tuple[Any, Any]:
    """What is known at the end, and what the method `shows` of it after each leg.

    Python takes longer over a short leg than the solver does, so it can hand on a `batch` of them.
    """

    def step(known: Any, leg: Leg) -> tuple[Any, Any]:
        known = travel(method, known, leg)
        return known, method.shows(known)

    def batch_step(known: Any, legs: Leg) -> tuple[Any, Any]:
        found = jax.block_until_ready(_along_batch(method._replace(driver=None), known, legs))
        method.driver.count(batch)
        return found

    if batch == 1:
        return method.driver.scan(step, known, legs)
    count = len(legs.end)
    size = count + -count % batch
    end, following = padded(legs.end, size), padded(legs.following, size)
    start, epoch = np.append(legs.start, end[count:]), np.append(legs.epoch, following[count:])
    batches = Leg(*(x.reshape(-1, batch) for x in (start, end, epoch, following)))  # pyright: ignore[reportArgumentType]
    known, shown = method.driver.scan(batch_step, known, batches)
    return known, jax.tree.map(lambda x: x.reshape(size, *x.shape[2:])[:count], shown)


@filter_jit
def _along_batch(method: Any, known: Any, legs: Leg) -> tuple[Any, Any]:
    return along_legs(method._replace(driver=Traced()), known, legs)
