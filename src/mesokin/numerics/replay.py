"""Derivatives of an adaptive solve, in both modes and to any order, from its accepted steps.

JAX cannot reverse a loop whose length is not known. Here a solve leaves a record, and derivatives
take its steps again, forwards or backwards. That also keeps the NaN of rejected steps out of them.

With F the outputs, every derivative is the form w · DᵐF [v₁, …, vₘ] with one of its arguments left
open. Differentiating adds a direction and transposing opens another argument, so one primitive
serves them all.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float, Int

from mesokin.numerics.kernel import each_member, in_one_kernel
from mesokin.numerics.sparse import entry, with_entry

Carry = Float[Array, " carried"]
Outputs = Float[Array, "times width"]
# Values for some leaves of the point at which F is differentiated, by their places.
Direction = dict[int, Array]

# A record keeps the carry before each step of the last stretch, and before the first of the others.
_STRETCH = 1024
# A replay may differ from the solve by rounding, but not by this share of the largest output.
_STRAYED = 1e-4


class Scheme(NamedTuple):
    """How steps are taken.

    Attributes:
        step: From the fixed values, a carry, and a step's two ends and kind, to the next carry and
            an interpolant. That is a pytree which gives the output at a time.
        alike: Whether two carries have made the same discrete choices.
    """

    step: Callable[[Any, Carry, Array, Array, Array], tuple[Carry, Any]]
    alike: Callable[[Carry, Carry], Bool[Array, ""]]


class Record(NamedTuple):
    """The steps of a solve, of which there are `length`.

    Step i runs from knot i to knot i + 1. The sign of that knot tells which of two kinds it is.
    """

    length: Int[Array, ""]
    knots: Float[Array, " knots"]
    carries: Float[Array, "slots carried"]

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
    point, layout = jax.tree.flatten((fixed, carry, ts))
    operands = _Operands(list(map(jnp.asarray, point)), record, outputs, None, ())
    return _bind(_Form(scheme, layout, None, ()), operands)[0]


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


class _Operands(NamedTuple):
    point: list[Array]
    record: Record
    outputs: Outputs
    weights: Outputs | None
    directions: tuple[Direction, ...]


@dataclasses.dataclass(frozen=True)
class _Form:
    """What a derivative is of, and its shape.

    Attributes:
        wanted: The leaves that an open direction has, or None if the weights are open.
        batches: For each `vmap`, outermost first, its size and whether members have their own
            point. The weights and the directions always have every batch axis.
    """

    scheme: Scheme
    layout: Any
    wanted: tuple[int, ...] | None
    batches: tuple[tuple[int, bool], ...]

    def unpacked(self, point: Sequence[Array], changed: Direction) -> tuple[Any, Carry, Array]:
        return jax.tree.unflatten(self.layout, [changed.get(i, x) for i, x in enumerate(point)])

    def in_every_batch(self, x: Array) -> Array:
        """A value with the batch axes of the point, given the others too."""
        shared = [i for i, (_, own) in enumerate(self.batches) if not own]
        shape = x.shape[len(self.batches) - len(shared) :]
        sizes = [size for size, _ in self.batches]
        return jnp.broadcast_to(jnp.expand_dims(x, shared), (*sizes, *shape))


def _close(found: Array, recorded: Array, size: Array) -> Bool[Array, ""]:
    return jnp.all(jnp.abs(found - recorded) <= _STRAYED * size)


def _forwards(form: _Form, given: _Operands, changed: Direction) -> tuple[list[Array], Array]:
    """The outputs from taking all steps again, and whether they are those of the solve."""
    fixed, carry, ts = form.unpacked(given.point, changed)

    def step(i: Array, state: tuple[Carry, Array, Outputs]) -> tuple[Carry, Array, Outputs]:
        t0, t1, kind = given.record.step(i)
        carry, interpolant = form.scheme.step(fixed, state[0], t0, t1, kind)
        return carry, *write_outputs(interpolant, ts, t1, *state[1:])

    start = (carry, jnp.array(0), jnp.full_like(given.outputs, jnp.nan))
    outputs = lax.fori_loop(0, given.record.length, step, start)[2]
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


def _backwards(form: _Form, given: _Operands, changed: Direction) -> tuple[list[Array], Array]:
    """The gradient of the weighted outputs, and whether the steps were those of the solve."""
    (_, first, ts), (count, *_, carries) = form.unpacked(given.point, changed), given.record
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

    # One body serves both for filling in a stretch and for going back, so the step compiles once.
    def move(state: tuple[_Sweep, Array]) -> tuple[_Sweep, Array]:
        sweep, carries = state
        i = jnp.minimum(sweep.reached, sweep.steps - 1)
        (t0, t1, kind), filling = given.record.step(i), i < sweep.steps - 1

        def step(free: Direction, carry: Carry) -> tuple[Carry, Any]:
            return form.scheme.step(form.unpacked(point, free)[0], carry, t0, t1, kind)

        (carry, interpolant), back = jax.vjp(step, free, entry(carries, _slot(i)))

        def step_back() -> _Sweep:
            earlier, by_interpolant = through_outputs(sweep, interpolant, t0)
            by_fixed, by_carry = back((sweep.by_carry, by_interpolant))
            return earlier._replace(
                steps=i,
                reached=jnp.where(lax.rem(i, _STRETCH) == 0, i - _STRETCH, i),
                faithful=earlier.faithful & form.scheme.alike(carry, entry(carries, _slot(i + 1))),
                by_carry=by_carry,
                by_fixed=jax.tree.map(jnp.add, sweep.by_fixed, by_fixed),
            )

        sweep = lax.cond(filling, lambda: sweep._replace(reached=i + 1), step_back)
        return sweep, with_entry(carries, _slot(i + 1), carry)

    # The recorded carries have no derivative, so a higher one has to find them all again.
    reached = jnp.array(0) if changed else count
    carries = with_entry(carries, jnp.array(_STRETCH), first) if changed else carries
    zeros = jax.tree.map(jnp.zeros_like, (first, free, ts))
    start = _Sweep(count, jnp.array(len(ts)), reached, jnp.array(True), *zeros)
    end, _ = lax.while_loop(lambda state: state[0].steps > 0, move, (start, carries))
    gradient = {**end.by_fixed, carry_leaf: end.by_carry, times_leaf: end.by_times}
    return [gradient[i] for i in form.wanted or ()], end.faithful & (end.outputs == 0)


def _of_one_member(form: _Form, given: _Operands) -> list[Array]:
    sweep = _forwards if form.wanted is None else _backwards

    def along(directions: tuple[Direction, ...], changed: Direction) -> tuple[list[Array], Array]:
        if not directions:
            return sweep(form, given, changed)
        here = {i: changed.get(i, given.point[i]) for i in directions[0]}
        inner = functools.partial(along, directions[1:])
        return jax.jvp(lambda x: inner(changed | x), (here,), directions[:1], has_aux=True)[1:]

    results, faithful = along(given.directions, {})
    return [jnp.where(faithful, x, jnp.nan) for x in results]


def _of_all_members(form: _Form, batches: tuple, given: _Operands) -> list[Array]:
    if not batches:
        return _of_one_member(form, given)
    inner = functools.partial(_of_all_members, form, batches[1:])
    if batches[0][1]:
        return each_member(inner, given)
    # Directions at one point share each step and its factorisation.
    return jax.vmap(inner, (_Operands(None, None, None, 0, 0),))(given)  # pyright: ignore[reportArgumentType]


def _evaluate(*leaves: Array, form: _Form, tree: Any) -> list[Array]:
    given = jax.tree.unflatten(tree, leaves)
    if form.wanted is None and not given.directions:
        return [given.outputs]
    return in_one_kernel(lambda: _of_all_members(form, form.batches, given))


def _shapes(*leaves: Any, form: _Form, tree: Any) -> list[Any]:
    given = jax.tree.unflatten(tree, leaves)
    like = [given.outputs] if form.wanted is None else [given.point[i] for i in form.wanted]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    return [jax.typeof(jax.eval_shape(form.in_every_batch, x)) for x in shapes]


def _bind(form: _Form, given: _Operands) -> list[Array]:
    leaves, tree = jax.tree.flatten(given)
    return _derivative_p.bind(*leaves, form=form, tree=tree)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, form: _Form, tree: Any) -> Any:
    given, change = (jax.tree.unflatten(tree, x) for x in (primals, tangents))

    def moving(values: Any) -> Direction:
        return {i: x for i, x in values if not isinstance(x, ad.Zero)}

    varied = []
    if direction := moving(enumerate(change.point)):
        direction = jax.tree.map(form.in_every_batch, direction)
        varied.append(given._replace(directions=(*given.directions, direction)))
    if not isinstance(change.weights, ad.Zero | None):
        varied.append(given._replace(weights=change.weights))
    for k, own in enumerate(change.directions):
        if direction := moving(own.items()):
            varied.append(given._replace(directions=(*_without(given.directions, k), direction)))
    results, terms = _bind(form, given), [_bind(form, operands) for operands in varied]
    if not terms:
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]


def _without(directions: tuple[Direction, ...], k: int) -> tuple[Direction, ...]:
    return directions[:k] + directions[k + 1 :]


def _transposed(cotangents: Sequence[Any], *leaves: Any, form: _Form, tree: Any) -> list[Any]:
    given, cotangents = (
        jax.tree.unflatten(tree, leaves),
        list(map(ad.instantiate_zeros, cotangents)),
    )
    places, found = jax.tree.unflatten(tree, range(len(leaves))), [None] * len(leaves)
    if form.wanted is None:
        closed = given._replace(weights=cotangents[0])
    else:
        direction = dict(zip(form.wanted, cotangents, strict=True))
        closed = given._replace(directions=(*given.directions, direction))
    if ad.is_undefined_primal(given.weights):
        opened = dataclasses.replace(form, wanted=None), closed._replace(weights=None)
        found[places.weights] = _bind(*opened)[0]
    for k, direction in enumerate(given.directions):
        if wanted := tuple(i for i, x in direction.items() if ad.is_undefined_primal(x)):
            others = closed._replace(directions=_without(closed.directions, k))
            results = _bind(dataclasses.replace(form, wanted=wanted), others)
            for i, result in zip(wanted, results, strict=True):
                found[places.directions[k][i]] = result
    return found


def _batched(leaves: Sequence[Array], axes: Sequence[Any], *, form: _Form, tree: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    shared = len(jax.tree.leaves(jax.tree.unflatten(tree, leaves)[:3]))
    own = any(axis is not None for axis in axes[:shared])

    def in_front(x: Array, axis: int | None) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

    first = 0 if own else shared
    leaves = [*leaves[:first], *map(in_front, leaves[first:], axes[first:])]
    form = dataclasses.replace(form, batches=((size, own), *form.batches))
    results = _derivative_p.bind(*leaves, form=form, tree=tree)
    return results, [0] * len(results)


_derivative_p = Primitive("mesokin_replay")
_derivative_p.multiple_results = True
_derivative_p.def_impl(_evaluate)
_derivative_p.def_abstract_eval(_shapes)
ad.primitive_jvps[_derivative_p] = _jvp
ad.primitive_transposes[_derivative_p] = _transposed
batching.primitive_batchers[_derivative_p] = _batched
mlir.register_lowering(_derivative_p, mlir.lower_fun(_evaluate))
