"""Derivatives in both modes and to any order, from a sweep forwards and a sweep backwards.

With F the outputs, every derivative is the form w · DᵐF [v₁, …, vₘ] with one of its arguments left
open. Differentiating adds a direction and transposing opens another argument, so one primitive
serves them all. JAX never has to reverse a sweep, so its loops may be of any length.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool

from mesokin.numerics.kernel import each_member, in_one_kernel

# Values for some leaves of the point at which F is differentiated, by their places.
Direction = dict[int, Array]
# What a sweep found, and whether it followed the solve.
Swept = tuple[list[Array], Bool[Array, ""]]


class Operands(NamedTuple):
    """Where F is differentiated, what its solve left there, and the closed arguments."""

    point: list[Array]
    record: Any
    outputs: Array
    weights: Array | None
    directions: tuple[Direction, ...]


@dataclasses.dataclass(frozen=True)
class Form:
    """What a derivative is of, and its shape.

    Attributes:
        wanted: The leaves that an open direction has, or None if the weights are open.
        batches: For each `vmap`, outermost first, its size and whether members have their own
            point. The weights and the directions always have every batch axis.
    """

    sweeps: "Sweeps"
    layout: Any
    wanted: tuple[int, ...] | None
    batches: tuple[tuple[int, bool], ...]

    def unpacked(self, point: Sequence[Array], changed: Direction) -> Any:
        return jax.tree.unflatten(self.layout, [changed.get(i, x) for i, x in enumerate(point)])

    def in_every_batch(self, x: Array) -> Array:
        """A value with the batch axes of the point, given the others too."""
        shared = [i for i, (_, own) in enumerate(self.batches) if not own]
        shape = x.shape[len(self.batches) - len(shared) :]
        sizes = [size for size, _ in self.batches]
        return jnp.broadcast_to(jnp.expand_dims(x, shared), (*sizes, *shape))


class Sweeps(Protocol):
    """Two passes at the point with some leaves `changed`, by which the record has no derivative."""

    def forwards(self, form: Form, given: Operands, changed: Direction) -> Swept:
        """The outputs."""
        ...

    def backwards(self, form: Form, given: Operands, changed: Direction) -> Swept:
        """The gradient of the weighted outputs by the wanted leaves."""
        ...


def with_derivatives(sweeps: Sweeps, point: Any, record: Any, outputs: Array) -> Array:
    """The `outputs` of a solve at `point`, with derivatives; NaN ones if a sweep strays."""
    leaves, layout = jax.tree.flatten(point)
    operands = Operands(list(map(jnp.asarray, leaves)), record, outputs, None, ())
    return _bind(Form(sweeps, layout, None, ()), operands)[0]


def _of_one_member(form: Form, given: Operands) -> list[Array]:
    sweep = form.sweeps.forwards if form.wanted is None else form.sweeps.backwards

    def along(directions: tuple[Direction, ...], changed: Direction) -> tuple[list[Array], Array]:
        if not directions:
            return sweep(form, given, changed)
        here = {i: changed.get(i, given.point[i]) for i in directions[0]}
        inner = functools.partial(along, directions[1:])
        return jax.jvp(lambda x: inner(changed | x), (here,), directions[:1], has_aux=True)[1:]

    results, faithful = along(given.directions, {})
    return [jnp.where(faithful, x, jnp.nan) for x in results]


def _of_all_members(form: Form, batches: tuple, given: Operands) -> list[Array]:
    if not batches:
        return _of_one_member(form, given)
    inner = functools.partial(_of_all_members, form, batches[1:])
    if batches[0][1]:
        return each_member(inner, given)
    # Directions at one point share each step and its factorisation.
    return jax.vmap(inner, (Operands(None, None, None, 0, 0),))(given)  # pyright: ignore[reportArgumentType]


def _evaluate(*leaves: Array, form: Form, tree: Any) -> list[Array]:
    given = jax.tree.unflatten(tree, leaves)
    if form.wanted is None and not given.directions:
        return [given.outputs]
    return in_one_kernel(lambda: _of_all_members(form, form.batches, given))


def _shapes(*leaves: Any, form: Form, tree: Any) -> list[Any]:
    given = jax.tree.unflatten(tree, leaves)
    like = [given.outputs] if form.wanted is None else [given.point[i] for i in form.wanted]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    return [jax.typeof(jax.eval_shape(form.in_every_batch, x)) for x in shapes]


def _bind(form: Form, given: Operands) -> list[Array]:
    leaves, tree = jax.tree.flatten(given)
    return _derivative_p.bind(*leaves, form=form, tree=tree)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, form: Form, tree: Any) -> Any:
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


def _transposed(cotangents: Sequence[Any], *leaves: Any, form: Form, tree: Any) -> list[Any]:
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


def _batched(leaves: Sequence[Array], axes: Sequence[Any], *, form: Form, tree: Any) -> Any:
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


_derivative_p = Primitive("mesokin_sweeps")
_derivative_p.multiple_results = True
_derivative_p.def_impl(_evaluate)
_derivative_p.def_abstract_eval(_shapes)
ad.primitive_jvps[_derivative_p] = _jvp
ad.primitive_transposes[_derivative_p] = _transposed
batching.primitive_batchers[_derivative_p] = _batched
mlir.register_lowering(_derivative_p, mlir.lower_fun(_evaluate))
