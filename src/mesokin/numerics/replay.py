"""Derivatives of an adaptive solve, in both modes and to any order, from its accepted steps.

JAX cannot reverse a loop whose length is not known. Here a solve leaves a record, and derivatives
take its steps again, forwards or backwards. That also keeps the NaN of rejected steps out of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.numerics.log import Log, Sum, logged
from mesokin.numerics.sparse import entry, with_entry
from mesokin.numerics.sweeps import Direction, Form, Operands, Swept, with_derivatives

Carry = Float[Array, " carried"]
Outputs = Float[Array, "times width"]

# A record keeps the carry before each step of the last stretch, and before the first of the others.
_STRETCH = 1024
# A replay may differ from the solve by rounding, but not by this share of the largest output.
_STRAYED = 1e-4


class Scheme(NamedTuple):
    """How steps are taken.

    Attributes:
        step: From the fixed values, a carry, a step's two ends and kind, and the totals of its
            sums, to the next carry and an interpolant: a pytree which gives the output at a time.
        alike: Whether two carries have made the same discrete choices.
        sums: From the fixed values, a carry, any log and a step's two ends, what it reads there.
    """

    step: Callable[[Any, Carry, Array, Array, Array, list], tuple[Carry, Any]]
    alike: Callable[[Carry, Carry], Bool[Array, ""]]
    sums: Callable[[Any, Carry, Log, Array, Array], list[Sum]]

    def reads(self, fixed: Any, carry: Carry, log: Log | None, t0: Array, t1: Array) -> list[Sum]:
        return [] if log is None else self.sums(*lax.stop_gradient((fixed, carry, log)), t0, t1)

    def forwards(self, form: Form, given: Operands, changed: Direction) -> Swept:
        return _forwards(self, form, given, changed)

    def backwards(self, form: Form, given: Operands, changed: Direction) -> Swept:
        return _backwards(self, form, given, changed)


class Record(NamedTuple):
    """The steps of a solve, of which there are `length`.

    Step i runs from knot i to knot i + 1. The sign of that knot tells which of two kinds it is.
    If steps read their past, row i of the `log` is the end of the carry before step i.
    """

    length: Int[Array, ""]
    knots: Float[Array, " knots"]
    carries: Float[Array, "slots carried"]
    log: Log | None = None

    @classmethod
    def starting(cls, t: Array, carry: Carry, most_steps: int) -> "Record":
        carries = jnp.zeros((_STRETCH + most_steps // _STRETCH + 1, len(carry)))
        empty = cls(jnp.array(-1), jnp.zeros(most_steps + 1), carries)
        return empty.after(t, jnp.array(False), jnp.array(True), carry)

    def after(self, end: Array, kind: Array, accepted: Array, carry: Carry) -> "Record":
        """With one more step, if it was accepted, and the carry that the next starts from."""
        count, knot = self.length + accepted, jnp.where(kind, -end, end)
        knots = with_entry(self.knots, self.length + 1, knot)
        return Record(count, knots, with_entry(self.carries, _slot(count), carry))

    def step(self, i: Int[Array, ""]) -> tuple[Array, Array, Array]:
        """The ends and the kind of a step."""
        start, end = entry(self.knots, i), entry(self.knots, i + 1)
        return jnp.abs(start), jnp.abs(end), end < 0


def _slot(i: Int[Array, ""]) -> Int[Array, ""]:
    within = lax.rem(i, _STRETCH)
    return jnp.where(within == 0, _STRETCH + lax.div(i, _STRETCH), within)


def differentiable(
    scheme: Scheme, fixed: Any, carry: Carry, ts: Array, record: Record, outputs: Outputs
) -> Outputs:
    """The `outputs` of a solve from `carry`, with derivatives; NaN ones if the replay strays."""
    return with_derivatives(scheme, (fixed, carry, ts), record, outputs)


def write_outputs(
    interpolant: Any, ts: Array, end: Array, written: Int[Array, ""], outputs: Outputs
) -> tuple[Int[Array, ""], Outputs]:
    """Go on from the number `written` with all the outputs up to the time `end`."""

    def write(state: tuple[Array, Outputs]) -> tuple[Array, Outputs]:
        j, outputs = state
        return j + 1, with_entry(outputs, j, interpolant(entry(ts, j)))

    def due(state: tuple[Array, Outputs]) -> Array:
        return (state[0] < len(ts)) & (entry(ts, state[0]) <= end)

    return lax.while_loop(due, write, (written, outputs))


def _with_row(log: Any, i: Int[Array, ""], carry: Carry) -> Any:
    return None if log is None else logged(log, i, carry)


def _close(found: Array, recorded: Array, size: Array) -> Bool[Array, ""]:
    return jnp.all(jnp.abs(found - recorded) <= _STRAYED * size)


def _forwards(scheme: Scheme, form: Form, given: Operands, changed: Direction) -> Swept:
    """The outputs from taking all steps again, and whether they are those of the solve."""
    fixed, carry, ts = form.unpacked(given.point, changed)

    def step(i: Array, state: tuple) -> tuple:
        (carry, log, *written), (t0, t1, kind) = state, given.record.step(i)
        log = _with_row(log, i, carry)
        totals = [terms.total(fixed, log) for terms in scheme.reads(fixed, carry, log, t0, t1)]
        carry, interpolant = scheme.step(fixed, carry, t0, t1, kind, totals)
        return carry, log, *write_outputs(interpolant, ts, t1, *written)

    start = (carry, given.record.log, jnp.array(0), jnp.full_like(given.outputs, jnp.nan))
    outputs = lax.fori_loop(0, given.record.length, step, start)[-1]
    return [outputs], _close(outputs, given.outputs, jnp.abs(given.outputs).max(initial=0.0))


class _Sweep(NamedTuple):
    """The way back: `steps` and `outputs` are left, and the carries are at hand up to `reached`."""

    steps: Int[Array, ""]
    outputs: Int[Array, ""]
    reached: Int[Array, ""]
    faithful: Bool[Array, ""]
    by_carry: Carry
    by_fixed: Direction
    by_times: Float[Array, " times"]


def _backwards(scheme: Scheme, form: Form, given: Operands, changed: Direction) -> Swept:
    """The gradient of the weighted outputs, and whether the steps were those of the solve."""
    (_, first, ts), (count, _, carries, log) = form.unpacked(given.point, changed), given.record
    point = [changed.get(i, x) for i, x in enumerate(given.point)]
    carry_leaf, times_leaf = len(point) - 2, len(point) - 1
    free = {i: point[i] for i in form.wanted or () if i < carry_leaf}
    size, weights = jnp.abs(given.outputs).max(initial=0.0), given.weights
    assert weights is not None

    def through_outputs(sweep: _Sweep, interpolant: Any, t0: Array) -> tuple[_Sweep, Any]:
        def due(state: tuple[_Sweep, Any]) -> Array:
            left = state[0].outputs
            return (left > 0) & ((entry(ts, left - 1) > t0) | (sweep.steps == 1))

        def read(state: tuple[_Sweep, Any]) -> tuple[_Sweep, Any]:
            sweep, total = state
            j = sweep.outputs - 1
            output, back = jax.vjp(lambda f, t: f(t), interpolant, entry(ts, j))
            by_interpolant, by_time = back(entry(weights, j))
            if times_leaf in (form.wanted or ()):
                sweep = sweep._replace(by_times=with_entry(sweep.by_times, j, by_time))
            faithful = sweep.faithful & _close(output, entry(given.outputs, j), size)
            sweep = sweep._replace(outputs=j, faithful=faithful)
            return sweep, jax.tree.map(jnp.add, total, by_interpolant)

        return lax.while_loop(due, read, (sweep, jax.tree.map(jnp.zeros_like, interpolant)))

    def fixed_of(free: Direction) -> Any:
        return form.unpacked(point, free)[0]

    # One body serves both for filling in a stretch and for going back, so the step compiles once.
    def move(state: tuple) -> tuple:
        sweep, carries, log, by_log = state
        i = jnp.minimum(sweep.reached, sweep.steps - 1)
        (t0, t1, kind), filling = given.record.step(i), i < sweep.steps - 1
        before = entry(carries, _slot(i))
        log = _with_row(log, i, before) if changed else log
        sums = scheme.reads(fixed_of(free), before, log, t0, t1)
        totals = [terms.total(fixed_of(free), log) for terms in sums]

        def step(free: Direction, carry: Carry, totals: list) -> tuple[Carry, Any]:
            return scheme.step(fixed_of(free), carry, t0, t1, kind, totals)

        (carry, interpolant), back = jax.vjp(step, free, before, totals)
        by_next = sweep.by_carry
        if log is not None:
            by_next += jnp.pad(entry(by_log, i + 1), (len(carry) - log.shape[1], 0))

        def step_back() -> tuple[_Sweep, list]:
            earlier, by_interpolant = through_outputs(sweep, interpolant, t0)
            by_fixed, by_carry, by_totals = back((by_next, by_interpolant))
            earlier = earlier._replace(
                steps=i,
                reached=jnp.where(lax.rem(i, _STRETCH) == 0, i - _STRETCH, i),
                faithful=earlier.faithful & scheme.alike(carry, entry(carries, _slot(i + 1))),
                by_carry=by_carry,
                by_fixed=jax.tree.map(jnp.add, sweep.by_fixed, by_fixed),
            )
            return earlier, by_totals

        def fill() -> tuple[_Sweep, list]:
            return sweep._replace(reached=i + 1), jax.tree.map(jnp.zeros_like, totals)

        sweep, by_totals = lax.cond(filling, fill, step_back)
        gradients = sweep.by_fixed, by_log
        for terms, by_total in zip(sums, by_totals, strict=True):
            terms = terms._replace(length=jnp.where(filling, 0, terms.length))
            assert log is not None
            gradients = terms.pulled_back(fixed_of, free, log, by_total, gradients)
        carries = with_entry(carries, _slot(i + 1), carry)
        return sweep._replace(by_fixed=gradients[0]), carries, log, gradients[1]

    # The recorded carries have no derivative, so a higher one has to find them all again.
    reached = jnp.array(0) if changed else count
    carries = with_entry(carries, jnp.array(_STRETCH), first) if changed else carries
    zeros = jax.tree.map(jnp.zeros_like, (first, free, ts))
    start = _Sweep(count, jnp.array(len(ts)), reached, jnp.array(True), *zeros)
    logs = log, jax.tree.map(jnp.zeros_like, log)
    end, *_ = lax.while_loop(lambda state: state[0].steps > 0, move, (start, carries, *logs))
    gradient = {**end.by_fixed, carry_leaf: end.by_carry, times_leaf: end.by_times}
    return [gradient[i] for i in form.wanted or ()], end.faithful & (end.outputs == 0)
