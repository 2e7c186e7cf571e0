"""What a solve keeps of its past, and how the steps that are completed now are read from that.

A step that started at s is still alive at t with the chance exp(H(s) - H(t)), where H is its
cumulative hazard. The completions are the starts times that chance, averaged over the delay.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.deterministic.delays.flow import NODES, horner
from mesokin.deterministic.delays.kernels import DrawnKernel, Kernel, Rule
from mesokin.numerics.log import Log, Sum, first_above
from mesokin.numerics.sparse import entry

# The history is read at the nodes of a step and, to check that they miss nothing, at its ends.
FRACTIONS = np.append(NODES, [0.0, 1.0])
LONG_AGO = -1e100


class Row(NamedTuple):
    """One step of the solver. Row 0 is all the time before t = 0.

    Attributes:
        end: Where it ends. The log is searched by this and by `breaks`, so they come first.
        breaks: How many breakpoints there have been, any at its end included.
        order: The derivative of the starts that may jump at its end.
        edges: Its start and end, with the derivatives of any discontinuity there.
        started: How many steps had started before it.
        starts: The polynomial of the rate at which they start.
        hazard: Likewise of their cumulative hazard.
    """

    end: Float[Array, ""]
    breaks: Float[Array, ""]
    number: Float[Array, ""]
    start: Float[Array, ""]
    order: Float[Array, ""]
    edges: Float[Array, " 2"]
    started: Float[Array, " steps"]
    starts: Float[Array, "steps nodes"]
    hazard: Float[Array, "steps nodes"]

    @classmethod
    def before_start(cls, steps: int) -> "Row":
        zero, none = jnp.zeros(()), jnp.zeros((steps, len(NODES)))
        edges = jnp.array([LONG_AGO, 0.0])
        return cls(zero, zero + 1, zero, zero - 1, zero, edges, jnp.zeros(steps), none, none)

    @classmethod
    def unpacked(cls, entries: Float[Array, " width"]) -> "Row":
        (end, breaks, number, start, order), edges, rest = entries[:5], entries[5:7], entries[7:]
        steps = len(rest) // (1 + 2 * len(NODES))
        starts, hazard = rest[steps:].reshape(2, steps, len(NODES))
        return cls(end, breaks, number, start, order, edges, rest[:steps], starts, hazard)

    @property
    def place(self) -> Int[Array, ""]:
        return self.number.astype(int)

    def started_by(self, step: int, x: Array) -> Array:
        """How many steps had started at x, which runs from -1 to 1 over the row."""
        powers = 1.0 + np.arange(len(NODES))
        integral = self.starts[step] / powers
        since = x * horner(integral, x) - jnp.sum(integral * (-1) ** powers)
        return self.started[step] + since * (self.end - self.start) / 2


class Reading(NamedTuple):
    """What some part of the history adds at the `FRACTIONS` of a step.

    Attributes:
        share: Of the delay's distribution.
        due: The rate at which steps come due.
        alive: The same for those that had not been cut off at a given cumulative hazard.
        pending: How many of those that started before the step have yet to come due.
    """

    share: Float[Array, " fractions"]
    due: Float[Array, " fractions"]
    alive: Float[Array, " fractions"]
    pending: Float[Array, " fractions"]


class Window(NamedTuple):
    """A step of the solver as one delayed step sees it, with its values as they stand then."""

    step: int
    start: Float[Array, ""]
    end: Float[Array, ""]
    started: Float[Array, ""]
    hazard: Float[Array, " fractions"]

    @property
    def times(self) -> Float[Array, " fractions"]:
        return self.start + (self.end - self.start) * FRACTIONS

    def read(self, row: Row, rule: Rule) -> Reading:
        """From one row, by a rule for each time."""
        delays, weights = (x.reshape(len(FRACTIONS), -1) for x in rule)
        offsets = self.start - row.start + (self.end - self.start) * FRACTIONS[:, None] - delays
        x = jnp.where(weights != 0, 2 * offsets / (row.end - row.start) - 1, 0.0)
        due = weights * horner(row.starts[self.step], x)
        lost = jnp.where(weights != 0, self.hazard[:, None] - horner(row.hazard[self.step], x), 0.0)
        pending = weights * (self.started - row.started_by(self.step, x))
        return Reading(*(x.sum(axis=1) for x in (weights, due, due * jnp.exp(-lost), pending)))


def own_rule(kernel: Kernel, window: Window, edge: Array, past: Reading) -> Rule:
    """The rule for the delays so short that their steps started after the `edge` of this row."""
    if not isinstance(kernel, DrawnKernel):
        return jnp.full(len(FRACTIONS), kernel.mean), 1 - past.share
    elapsed = window.times[:, None] - edge
    return kernel.part(jnp.zeros_like(elapsed), elapsed, (kernel.edges[:-1], kernel.edges[1:]))


def fixed_past(
    kernel_in: Callable[..., Kernel],
    delay: Array,
    window: Window,
    log: Log,
    rows: tuple[Array, Array, Array],
) -> Sum:
    """The reading for a fixed delay.

    Args:
        rows: The first and last that lie between the same breakpoints, and the last in the log.
    """
    first, last, count = rows
    places = jnp.clip(first_above(log, 0, count, window.times - delay), first, last)

    def term(fixed: object, k: Array, entries: Array) -> Reading:
        weights = 1.0 * ((np.arange(len(FRACTIONS)) == k) & (places <= count))
        delays = jnp.full(len(FRACTIONS), kernel_in(fixed).mean)
        return window.read(Row.unpacked(entries), (delays, weights))

    return Sum(len(FRACTIONS), lambda k: jnp.minimum(entry(places, k), count), term)


def drawn_past(
    kernel_in: Callable[..., DrawnKernel], bounds: Array, window: Window, log: Log, count: Array
) -> Sum:
    """The reading for a drawn delay, whose panels end at the delays `bounds`.

    It has a term for each row and each panel that overlap, on which all is smooth.
    """
    earliest = jnp.stack([window.start - bounds[1:], window.end - bounds[:-1]])
    first, last = jnp.minimum(first_above(log, 0, count, earliest), count)
    before = jnp.sum(np.tri(len(first) + 1, len(first), -1, int) * (last - first + 1), axis=1)

    def panel(k: Array) -> Array:
        return jnp.sum(before[1:] <= k)

    def term(fixed: object, k: Array, entries: Array) -> Reading:
        kernel, row = kernel_in(fixed), Row.unpacked(entries)
        edges = lax.dynamic_slice_in_dim(kernel.edges, panel(k), 2)
        ages = window.times - row.edges[1], window.times - row.edges[0]
        return window.read(row, kernel.part(*ages, (edges[0], edges[1])))

    return Sum(before[-1], lambda k: k + entry(first - before[:-1], panel(k)), term)
