"""A jump in the starts of a step comes back after its delay, a derivative smoother each time.

The solver's steps end on these breakpoints. Those ends move with the parameters, which is how a
derivative by a delay or by the time of an event gets the term of the jump.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.delays.flow import DelayFlow
from mesokin.deterministic.delays.history import LONG_AGO, Row
from mesokin.deterministic.delays.kernels import DrawnKernel
from mesokin.numerics.log import Log, first_above

# Times this close, as a share of them, are one. Breakpoints that coincide get steps this short.
_INSTANT = 1e-10
# The order of a knot that is no breakpoint.
SMOOTH = 100.0


class Lags(NamedTuple):
    """The distinct times after which breakpoints come back.

    Attributes:
        smoothing: By how many derivatives each smooths them.
        of_step: The place of each delayed step's first.
    """

    times: Float[Array, " lags"]
    smoothing: Float[np.ndarray, " lags"]
    of_step: list[int]

    @classmethod
    def of(cls, flow: DelayFlow) -> "Lags":
        times, smoothing, places = [], [], {}
        delays = [step.after for step in flow.stated.steps.values()]
        for after, kernel in zip(delays, flow.kernels, strict=True):
            if places.setdefault(after, len(times)) == len(times):
                times += kernel.lags
                smoothing += [kernel.smoothing or SMOOTH] * len(kernel.lags)
        return cls(jnp.stack(times), np.array(smoothing, float), [places[x] for x in delays])

    @property
    def depth(self) -> int:
        """Breakpoints of a lower order come back. Their number grows as this power of the lags."""
        return 4 if len(self.times) <= 3 else 3 if len(self.times) <= 6 else 2


class Passed(NamedTuple):
    """For each lag, how many breakpoints have come back, the row after the last, and its time."""

    breaks: Float[Array, " lags"]
    row: Float[Array, " lags"]
    time: Float[Array, " lags"]

    @classmethod
    def none(cls, lags: Lags) -> "Passed":
        zeros = jnp.zeros(len(lags.times))
        return cls(zeros, zeros, zeros + LONG_AGO)

    def following(self, log: Log, count: Array) -> Int[Array, " lags"]:
        """The row that ends in the next breakpoint for each lag, or one past the last."""
        return first_above(log, 1, count, self.breaks)


def _returns(lags: Lags, passed: Passed, rows: Row) -> Float[Array, " lags"]:
    return jnp.where(rows.breaks > passed.breaks, rows.edges[:, 1] + lags.times, -LONG_AGO)


def latest_end(lags: Lags, passed: Passed, rows: Row, t: Array, stop: Array) -> Float[Array, ""]:
    """Where a step from `t` must end. `rows` are those `following`, and `stop` is a known end."""
    first = _returns(lags, passed, rows).min()
    end = jnp.maximum(first, _just_after(t, stop))
    return jnp.where(stop <= end * (1 + _INSTANT), stop, end)


def _just_after(t: Array, stop: Array) -> Array:
    return jnp.where(t > 0, t * (1 + _INSTANT), 1e-4 * _INSTANT * stop)


def resolving_end(flow: DelayFlow, lags: Lags, passed: Passed, t: Array, stop: Array) -> Array:
    """The end of the longest step that follows the density of each drawn delay after a jump.

    The values may not need such steps, but their derivative by the time of the jump does.
    """
    longest = jnp.array(jnp.inf)
    for kernel, lag in zip(flow.kernels, lags.of_step, strict=True):
        if isinstance(kernel, DrawnKernel) and kernel.smoothing is None:
            bounds = kernel.delay_at(kernel.edges)
            age = t - passed.time[lag] + bounds[0]
            widths = jnp.where(bounds[1:] > age, bounds[1:] - bounds[:-1], jnp.inf)
            # Towards zero the panels of a normal delay are cut to no width.
            width = jnp.where(widths > 1e-3 * kernel.cv * bounds[1:], widths, jnp.inf).min()
            longest = jnp.minimum(
                longest, jnp.where(age < bounds[-1], jnp.minimum(2 * width, age), jnp.inf)
            )
    return jnp.maximum(t + longest, _just_after(t, stop))


class Arrival(NamedTuple):
    """Which lag, if any, brings a breakpoint to the end of a step, and the order that it has there.

    Attributes:
        shift: 0, with the derivative of its time.
    """

    lag: Bool[Array, " lags"]
    order: Float[Array, ""]
    shift: Float[Array, ""]

    @classmethod
    def at(cls, t: Array, lags: Lags, passed: Passed, rows: Row) -> "Arrival":
        times = _returns(lags, passed, rows)
        lag = (np.arange(len(times)) == jnp.argmin(times)) & (times <= t * (1 + 2 * _INSTANT))
        order = jnp.min(jnp.where(lag, rows.order + lags.smoothing, SMOOTH))
        return cls(lag, order, jnp.sum(lag * (times - lax.stop_gradient(times))))

    def after(self, t: Array, passed: Passed, rows: Row) -> Passed:
        new = passed.breaks + 1, rows.number + 1, t
        return Passed(*(jnp.where(self.lag, x, old) for x, old in zip(new, passed, strict=True)))
