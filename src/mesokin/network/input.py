"""Measured time courses that stand in for a parameter."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mesokin.errors import ModelError
from mesokin.numerics.tracing import is_traced


class Piece(NamedTuple):
    """One straight stretch of an input."""

    start: Array
    end: Array
    value: Array
    slope: Array

    def __call__(self, t: ArrayLike) -> Array:
        return self.value + self.slope * (t - self.start)


class Input(eqx.Module):
    """A parameter that follows given values over time.

    ```python
    net.set(k=Input([0, 10, 11], [0.0, 5.0, 0.0], kind="step"))
    ```

    Before the first time and after the last, the nearest value holds.

    Args:
        ts: Strictly increasing times.
        values: The value at each time.
        kind: `"linear"` joins the points; `"step"` holds each value until the next time.
    """

    ts: Float[Array, " knots"]
    values: Float[Array, " knots"]
    kind: str = eqx.field(static=True)

    def __init__(
        self, ts: ArrayLike, values: ArrayLike, kind: Literal["linear", "step"] = "linear"
    ) -> None:
        if kind not in ("linear", "step"):
            raise ModelError(f'the kind of an input is "linear" or "step", not {kind!r}')
        self.ts, self.values = (
            jnp.asarray(x if is_traced(x) else np.asarray(x, float), float) for x in (ts, values)
        )
        self.kind = kind
        if self.ts.ndim != 1 or self.ts.shape != self.values.shape or not self.ts.size:
            raise ModelError(
                "an input needs one value for each of its times, not times of shape "
                f"{self.ts.shape} and values of shape {self.values.shape}"
            )
        if not is_traced(ts) and not (np.all(np.diff(ts) > 0) and np.all(np.isfinite(ts))):
            raise ModelError("the times of an input must be finite and strictly increasing")
        if not is_traced(values) and not np.all(np.isfinite(values)):
            raise ModelError("the values of an input must be finite: drop the missing ones")

    def __call__(self, t: ArrayLike) -> Array:
        """The value at time `t`."""
        return self.piece_at(t)(t)

    def _knots_passed(self, t: ArrayLike) -> Array:
        method = "compare_all" if self.ts.size <= 32 else "scan_unrolled"
        return jnp.searchsorted(self.ts, t, side="right", method=method)

    def piece_at(self, t: ArrayLike) -> "Piece":
        """The straight line that the input follows from `t` until its next knot."""
        passed, last = self._knots_passed(t), self.ts.size - 1
        left, right = jnp.maximum(passed - 1, 0), jnp.minimum(passed, last)
        span = jnp.where(left == right, 1.0, self.ts[right] - self.ts[left])
        slope = (self.values[right] - self.values[left]) / span * (self.kind == "linear")
        end = jnp.where(passed > last, jnp.inf, self.ts[right])
        return Piece(self.ts[left], end, self.values[left], slope)

    def initial_value(self) -> np.float64:
        """The value at t = 0, on the host."""
        ts, values = np.asarray(self.ts), np.asarray(self.values)
        if self.kind == "linear":
            return np.interp(0.0, ts, values)
        return values[max(np.searchsorted(ts, 0.0, side="right") - 1, 0)]
