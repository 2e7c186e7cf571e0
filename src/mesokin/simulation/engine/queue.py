"""When the steps under way are due: one queue in each lane, for each delayed step.

Steps with one constant delay end in the order in which they began, so they wait in a ring. Others
wait in a binary heap. Neither depends on how much room there is, as long as there is enough.

Each operation writes first and reads afterwards, from what it has written. XLA would otherwise
copy the whole array, and the cost of a firing would grow with the room.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.numerics.tracing import in_any_member

Times = Float[Array, "places lanes"]
PerLane = Float[Array, " lanes"]
Places = Int[Array, " lanes"]
Mask = Bool[Array, " lanes"]

# In a ring, a step that has been cancelled; and one that has been hit again since.
_CANCELLED, _HIT_AGAIN = -1.0, -2.0


class Ring(NamedTuple):
    """First in, first out. A cancelled step keeps its place until it comes to the head.

    Attributes:
        times: Their number is a power of two.
        used: The places in use, from the `head` on.
        steps: Those that have not been cancelled.
        first: The time at the head: infinity if there is none, and negative if it is cancelled.
    """

    times: Times
    head: Places
    used: Places
    steps: Places
    first: PerLane

    @classmethod
    def empty(cls, times: Times) -> Self:
        none = jnp.zeros(times.shape[1], int)
        return cls(times, none, none, none, jnp.full(times.shape[1], jnp.inf))

    def turned(self, leaves: Mask, joins: Mask, due: PerLane) -> "Ring":
        """Without its first step where that `leaves`, or with one that `joins`."""
        times = _written(self.times, self._place(self.used), due)
        used, steps = self.used + joins - leaves, self.steps + joins - (leaves & (self.first >= 0))
        return Ring(times, self.head + leaves, used, steps, self.first)._with_first()

    def without(self, chosen: Mask, place: Places) -> "Ring":
        """With the step cancelled that is in this one of the `used` places, if it has one."""
        place = self._place(jnp.where(chosen, place, self.used))
        mark = jnp.where(_read(self.times, place) >= 0, _CANCELLED, _HIT_AGAIN)
        times = _written(self.times, place, mark)
        steps = self.steps - (chosen & (_read(times, place) == _CANCELLED))
        return self._replace(times=times, steps=steps)._with_first()

    def _place(self, from_head: Places | int) -> Places:
        return (self.head + from_head) & (len(self.times) - 1)

    def _with_first(self) -> "Ring":
        first = _read(self.times, self._place(0))
        return self._replace(first=jnp.where(self.used > 0, first, jnp.inf))


class Heap(NamedTuple):
    """The earliest first. It has the attributes and methods of a `Ring`."""

    times: Times
    used: Places
    first: PerLane

    @classmethod
    def empty(cls, times: Times) -> Self:
        return cls(times, jnp.zeros(times.shape[1], int), jnp.full(times.shape[1], jnp.inf))

    @property
    def steps(self) -> Places:
        return self.used

    def turned(self, leaves: Mask, joins: Mask, due: PerLane) -> "Heap":
        return self._changed(leaves, jnp.zeros_like(self.used), joins, due)

    def without(self, chosen: Mask, place: Places) -> "Heap":
        return self._changed(chosen, place, jnp.zeros_like(chosen), self.first)

    def _changed(self, leaves: Mask, place: Places, joins: Mask, due: PerLane) -> "Heap":
        """The last step fills the place that is left. It, or a new one, then sifts up or down."""
        last, used = len(self.times) - 1, self.used + joins - leaves
        time = jnp.where(joins, due, jnp.inf)
        time = jnp.where(leaves, _read(self.times, jnp.minimum(used, last)), time)

        def onward(times: Times, hole: Places) -> tuple[Places, PerLane]:
            """Where the hole goes next, and what fills it."""
            parent, left = jnp.maximum(hole - 1, 0) >> 1, 2 * hole + 1
            above = _read(times, parent)
            first, second = (
                jnp.where(child < used, _read(times, jnp.minimum(child, last)), jnp.inf)
                for child in (left, left + 1)
            )
            up, below = (hole > 0) & (above > time), jnp.minimum(first, second)
            lower = jnp.where(below < time, left + (second < first), hole)
            return jnp.where(up, parent, lower), jnp.where(up, above, jnp.minimum(below, time))

        def sift(state: tuple) -> tuple:
            times, hole, (following, filling), _ = state
            times, moved = _written(times, hole, filling), jnp.any(following != hole)
            return times, following, onward(times, following), in_any_member(moved)

        hole = jnp.where(leaves, place, jnp.minimum(self.used, last))
        going = in_any_member(jnp.any(leaves | joins))
        start = (self.times, hole, onward(self.times, hole), going)
        times = lax.while_loop(lambda state: state[3], sift, start)[0]
        return Heap(times, used, jnp.where(used > 0, times[0], jnp.inf))


Queue = Ring | Heap


def is_full(queue: Queue) -> Mask:
    """One place stays free, for the lanes that have nothing to write."""
    return queue.used >= len(queue.times)


def due_by(queue: Queue, t: Float[Array, ""]) -> Places:
    """How many of its steps will have ended by then, unless they are cancelled."""
    places = np.arange(len(queue.times))[:, None]
    if isinstance(queue, Ring):
        places = (places - queue.head) & (len(queue.times) - 1)
    return jnp.sum((places < queue.used) & (queue.times >= 0) & (queue.times <= t), axis=0)


def _flat(times: Times, place: Places) -> Array:
    lanes = times.shape[1]
    return place.astype(np.uint32) * lanes + np.arange(lanes, dtype=np.uint32)


def _read(times: Times, place: Places) -> PerLane:
    entries = times.ravel().at[_flat(times, place)]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _written(times: Times, place: Places, values: PerLane) -> Times:
    entries = times.ravel().at[_flat(times, place)]
    options = {"unique_indices": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}
    return entries.set(values, **options).reshape(times.shape)
