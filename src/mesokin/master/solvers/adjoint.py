"""Derivatives of the implicit steps, taken along the steps that the values chose.

The tangent of a step solves the step's own system, with the recorded distributions on its right.
That is linear, so JAX transposes it into the adjoint: a gradient costs about one more pass.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jaxtyping import Array, Float

from mesokin.master.solvers import bdf
from mesokin.master.solvers.implicit import (
    BandedChain,
    Course,
    Errors,
    Marched,
    Steps,
    march,
    time_in,
)
from mesokin.numerics.banded import occupation
from mesokin.numerics.kernel import TAKES_ANYTHING, batch_in_turn, in_one_kernel
from mesokin.numerics.sparse import entry, with_entry
from mesokin.numerics.tracing import in_any_member
from mesokin.process.driver import Traced
from mesokin.process.schedule import Leg


def differentiable_march(course: Course, capacity: int, recording: bool = False) -> Marched:
    """`march`, of at most `capacity` steps."""
    leaves, tree = jax.tree.flatten(course)
    found = _march_p.bind(*leaves, tree=tree, capacity=capacity, recording=recording)
    return jax.tree.unflatten(jax.tree.structure(_shapes(course, capacity, recording)), found)


def _shapes(course: Course, capacity: int, recording: bool) -> Marched:
    def shape(kind: type, *sizes: int) -> Any:
        return jax.core.ShapedArray(sizes, np.dtype(kind))

    (legs,), (rows,), steps = course.jumps.shape, course.band.states.shape, capacity + 1
    record = Steps(shape(float, steps, rows), *(shape(x, steps) for x in (int, int, float, float)))
    errors, flags = Errors(*[shape(float, legs)] * 3), (shape(bool), shape(int))
    return Marched(shape(float, legs, rows), errors, *flags, record if recording else None)


def _evaluate(*leaves: Array, tree: Any, capacity: int, recording: bool) -> list[Array]:
    course = jax.tree.unflatten(tree, leaves)
    steps = functools.partial(march, Traced(), course, capacity + 1 if recording else None)
    # Older XLA has aborted on kernels this large, so there only the sweeps are kernels.
    return jax.tree.leaves(in_one_kernel(steps) if TAKES_ANYTHING else steps())


def _march_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, tree: Any, capacity: int, recording: bool
) -> tuple[list[Array], list[Any]]:
    course = jax.tree.unflatten(tree, primals)
    moving = jax.tree.unflatten(tree, [None if isinstance(x, ad.Zero) else x for x in tangents])
    # The record has its own derivative, which a second derivative needs.
    found = differentiable_march(course, capacity, recording=True)
    by_leg, by_step = _tangents(course, moving, found, recording)
    found = found if recording else found._replace(record=None)
    still = jax.tree.map(lambda x: ad.Zero(jax.typeof(x).to_tangent_aval()), found)
    tangent = still._replace(p=by_leg, record=still.record and still.record._replace(p=by_step))
    return jax.tree.leaves(found), jax.tree.leaves(tangent, lambda x: isinstance(x, ad.Zero))


# A `custom_jvp` would not do: within a loop JAX may drop it, and a second derivative be wrong.
_march_p = Primitive("mesokin_implicit_steps")
_march_p.multiple_results = True
_march_p.def_impl(_evaluate)
_march_p.def_abstract_eval(
    lambda *leaves, tree, **room: jax.tree.leaves(_shapes(jax.tree.unflatten(tree, leaves), **room))
)
ad.primitive_jvps[_march_p] = _march_jvp
batch_in_turn(_march_p)  # Each member takes steps of its own.
mlir.register_lowering(_march_p, mlir.lower_fun(_evaluate))


class _Formula(NamedTuple):
    """The time of a step, and its weights and reach."""

    t: Array
    weights: Array
    reach: Array


def _formulas(legs: Leg, steps: Steps) -> _Formula:
    """Each step keeps its share of its leg, so it moves with the times of outputs and switches."""
    own = jax.tree.map(lambda x: x[steps.leg], legs)
    lengths = steps.share * (own.end - own.start)
    padded = jnp.pad(lengths, (bdf.HELD, 0))
    gaps = jnp.stack([padded[bdf.HELD - i :][: len(lengths)] for i in range(bdf.HELD)], axis=1)
    weights, reach = jax.vmap(bdf.formula)(gaps, jnp.maximum(steps.order, 1))
    return _Formula(time_in(own, steps.position), weights, reach)


def _tangents(
    course: Course, moving: Course, found: Marched, recording: bool
) -> tuple[Float[Array, "legs rows"], Float[Array, "steps rows"] | None]:
    """Those of the distribution at the end of each leg and, if `recording`, after each step."""
    steps = found.record
    assert steps is not None
    start, change = course.banded.chain.initial, moving.banded.chain.initial
    formulas, shifts = _jvp(functools.partial(_formulas, steps=steps), course.legs, moving.legs)
    frozen = lax.stop_gradient(course.banded)

    def earlier_values(n: Array) -> Array:
        rows = n - 1 - np.arange(bdf.MOST_ORDER)
        return jnp.stack([jnp.where(i < 0, start, entry(steps.p, jnp.maximum(i, 0))) for i in rows])

    def solved(earlier: Array, n: Array, formula: _Formula, shift: Any) -> Array:
        def right_side(given: tuple[BandedChain, _Formula]) -> Array:
            banded, (t, weights, reach) = given
            p = entry(steps.p, n)
            return weights[:-1] @ (earlier_values(n) - p) + reach * banded.change(t, p)

        forcing = _jvp(right_side, (course.banded, formula), (moving.banded, shift))[1]
        entering = functools.reduce(jnp.add, map(jnp.multiply, formula.weights, earlier))
        factors = frozen.factors(*lax.stop_gradient((formula.t, formula.reach)))[0]
        return lax.custom_linear_solve(
            lambda p: p - formula.reach * course.banded.change(formula.t, p),
            entering if forcing is None else entering + forcing,
            solve=lambda _, b: in_one_kernel(lambda: occupation(factors, b, often=True)),
            transpose_solve=lambda _, b: in_one_kernel(
                lambda: occupation(factors.transposed, b, often=True)
            ),
        )

    def crossed(earlier: Array, n: Array, *_: Any) -> Array:
        leg = jax.tree.map(lambda x: x[steps.leg[n]], course.legs)
        given, changes = (course, earlier_values(n)[0]), (moving, earlier[0])
        return _jvp(lambda x: x[0].across(x[1], leg), given, changes)[1]

    def taken(earlier: Array, n: Array, *formula: Any) -> Array:
        if course.whole.timeline is None:
            return solved(earlier, n, *formula)
        return lax.cond(steps.order[n] == 0, crossed, solved, earlier, n, *formula)

    @jax.checkpoint
    def step(carry: tuple[Array, Array], item: tuple) -> tuple[tuple, Array | None]:
        (earlier, by_leg), n = carry, item[0]
        new = lax.cond(in_any_member(n < found.taken), taken, lambda x, *_: x[0], earlier, *item)
        by_leg = with_entry(by_leg, jnp.where(n < found.taken, steps.leg[n], len(found.p)), new)
        return (jnp.concatenate([new[None], earlier[:-1]]), by_leg), new if recording else None

    earlier = jnp.broadcast_to(0.0 if change is None else change, (bdf.MOST_ORDER, len(start)))
    by_leg = jnp.zeros((len(found.p) + 1, len(start)))
    items = (jnp.arange(len(steps.p)), formulas, shifts)
    (_, by_leg), by_step = lax.scan(step, (earlier, by_leg), items)
    return by_leg[:-1], by_step


def _jvp(function: Any, primal: Any, tangent: Any) -> tuple[Any, Any]:
    """With None for each tangent that is known to be zero."""
    if not jax.tree.leaves(tangent):
        return (value := function(primal)), jax.tree.map(lambda _: None, value)
    moves = jax.tree.map(lambda x: x is not None, tangent, is_leaf=lambda x: x is None)
    moving, still = eqx.partition(primal, moves)
    return jax.jvp(lambda x: function(eqx.combine(x, still)), (moving,), (tangent,))
