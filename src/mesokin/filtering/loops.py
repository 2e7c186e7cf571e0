"""Loops over rows or individuals, of which some may be spare."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.noise.stepping import FixedSteps
from mesokin.numerics.tracing import in_any_member, is_traced
from mesokin.process.driver import Visible

Carry = TypeVar("Carry")
Step = Callable[[Carry, Any], tuple[Carry, Any]]


def scan_needed(
    steps: FixedSteps, step: Step[Carry], carry: Carry, items: Any, spare: Bool[Array, " items"]
) -> tuple[Carry, Any]:
    """`lax.scan`, with zeros as the results of `spare` items, unless the `steps` are reversible."""
    if steps.reversible:
        return lax.scan(step, carry, items)
    return lax.scan(skipping(step, carry, items), carry, (items, spare))


def skipping(step: Step[Carry], carry: Carry, items: Any) -> Step[Carry]:
    """The step of a scan over items and whether each is spare, which then gives zeros."""
    # The form of the results is needed beforehand, and this traces the step only once.
    item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
    traced, form = jax.make_jaxpr(step, return_shape=True)(carry, item)

    def taken(carry: Carry, item: Any) -> tuple[Carry, Any]:
        found = jaxpr_as_fun(traced)(*jax.tree.leaves((carry, item)))
        return jax.tree.unflatten(jax.tree.structure(form), found)

    def skipped(carry: Carry, _: Any) -> tuple[Carry, Any]:
        return carry, jax.tree.map(jnp.zeros_like, form[1])

    def either(carry: Carry, both: tuple[Any, Array]) -> tuple[Carry, Any]:
        return lax.cond(in_any_member(~both[1]), taken, skipped, carry, both[0])

    return either


def scan_visibly(
    driver: Visible, step: Step[Carry], carry: Carry, items: Any, spare: Bool[ArrayLike, " items"]
) -> tuple[Carry, Any]:
    """Likewise in Python, where only the spare items at the end are skipped, and never all."""
    count = np.flatnonzero(~np.asarray(spare)).max(initial=0) + 1
    carry, found = driver.scan(step, carry, jax.tree.map(lambda x: np.asarray(x)[:count], items))

    def filled(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, np.zeros((np.size(spare) - count, *x.shape[1:]), x.dtype)])

    return carry, jax.tree.map(filled, found)


class Packed(eqx.Module):
    """Several arrays in one, since each array that a loop fills is compiled by itself.

    It suits forward mode alone: in reverse, a NaN in one would reach the gradient of the others.
    """

    table: Float[Array, "*items entries"]
    form: Any = eqx.field(static=True)

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        table = jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])
        return cls(table, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree))

    def opened(self) -> Any:
        """The arrays, with the axes that loops have added. Concrete ones are cut on the host."""
        table = self.table if is_traced(self.table) else np.asarray(self.table)
        forms, definition = jax.tree.flatten(self.form)
        spans = itertools.pairwise(itertools.accumulate((x.size for x in forms), initial=0))
        pairs = zip(spans, forms, strict=True)
        leaves = (table[..., a:b].reshape(*table.shape[:-1], *x.shape) for (a, b), x in pairs)
        return jax.tree.unflatten(definition, leaves)
