"""Loops that the CPU runs as one compiled function.

XLA's CPU runtime otherwise dispatches each fused operation of a loop's body by itself, which costs
more than the arithmetic of a small network does. The tag that prevents it is no promised interface
of JAX, so it is set here and nowhere else.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from mesokin.numerics.tracing import is_traced

Result = TypeVar("Result")

# Before jax 0.12 a kernel fails to compile if it holds a scatter or a call into a library, as a
# product of matrices or a long sum is. So there it is made only of operations known to be safe.
TAKES_ANYTHING = jax.__version_info__ >= (0, 12)
_LONGEST_SUM = 4096
BLOCK = 256
_SAFE = frozenset(
    """abs acos add add_any and argmax argmin asin atan bitcast_convert_type broadcast_in_dim ceil
    clamp concatenate cond convert_element_type copy cos cosh custom_jvp_call div dynamic_slice
    dynamic_update_slice eq eq_to erf erf_inv exp expm1 floor gather ge gt integer_pow iota
    is_finite jit le le_to log log1p logistic lt lt_to max min mul ne neg nextafter not
    optimization_barrier or pad pow reduce_precision rem reshape rev round rsqrt scan select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square
    squeeze stack stop_gradient sub tan tanh transpose unstack while xor custom_linear_solve
    unvmap_any unvmap_max mesokin_kernel mesokin_row_operations
    checkpoint remat2 mesokin_product mesokin_spoil""".split()  # noqa: SIM905
)


def on_cpu() -> bool:
    """Whether work goes to the CPU. It decides how to compute, and never what."""
    device = jax.config.jax_default_device or jax.default_backend()  # pyright: ignore[reportAttributeAccessIssue]
    return getattr(device, "platform", device) == "cpu"


def in_one_kernel(work: Callable[[], Result]) -> Result:
    """`work()`, as one kernel where that is possible.

    Under `vmap` the members run in turn, so that none waits for the loops of another. A derivative
    is ordinary JAX code again, unless it is itself taken within `work`.
    """
    if not on_cpu():
        return work()
    traced, shapes = jax.make_jaxpr(work, return_shape=True)()
    constants: list[Any] = [x if np.size(x) else np.zeros(x.shape, x.dtype) for x in traced.consts]
    known = _Known(tuple(None if is_traced(x) else x for x in constants))
    possible = TAKES_ANYTHING or all(map(_is_safe, _equations(traced.jaxpr)))
    run = _kernel_p.bind if possible else _run
    results = run(*filter(is_traced, constants), jaxpr=traced.jaxpr, known=known)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def scan_in_blocks(step: Callable, carry: Any, items: Any, reverse: bool = False) -> Any:
    """`lax.scan`, in blocks if the items are several whole `BLOCK`s.

    From jax 0.12 a loop that fills several large arrays is no kernel, and ten times as slow.
    """
    blocks, rest = divmod(len(jax.tree.leaves(items)[0]), BLOCK)
    if rest or blocks < 2 or not (TAKES_ANYTHING and on_cpu()):
        return lax.scan(step, carry, items, reverse=reverse)
    carry, filled = lax.scan(
        lambda carry, block: lax.scan(step, carry, block, reverse=reverse),
        carry,
        jax.tree.map(lambda x: x.reshape(blocks, BLOCK, *x.shape[1:]), items),
        reverse=reverse,
    )
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), filled)


def each_member(function: Callable[..., Result], *batches: Any) -> Result:
    """`vmap`, for a function with loops of its own, which the CPU runs faster one after another."""
    if on_cpu():
        return lax.map(lambda member: function(*member), batches)
    return jax.vmap(function)(*batches)


def batch_in_turn(primitive: core.Primitive) -> None:
    """Have `vmap` run the members of a primitive with several results one after another."""

    def batched(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        batch = {
            i: jax.numpy.moveaxis(operands[i], axis, 0)
            for i, axis in enumerate(axes)
            if axis is not None
        }

        def member(own: dict[int, Array]) -> list[Array]:
            return primitive.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

        results = lax.map(member, batch)
        return results, [0] * len(results)

    batching.primitive_batchers[primitive] = batched


class _Known:
    """The constants of a kernel, with None in the place of each operand."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


def _run(*operands: Array, jaxpr: Any, known: _Known) -> list[Array]:
    given = iter(operands)
    constants = [next(given) if x is None else x for x in known.values]
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, constants))()


def _tagged(*operands: Array, jaxpr: Any, known: _Known) -> list[Array]:
    def kernel(*operands: Array) -> list[Array]:
        return _run(*operands, jaxpr=jaxpr, known=known)

    if not TAKES_ANYTHING:
        # XLA would copy a constant operand into the kernel, and leave the operand unread.
        operands = lax.optimization_barrier(operands)
    call = jax.jit(lambda *operands: (_mark(operands), kernel(*operands)))  # noqa: TID251
    first, results = call(*operands)
    set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    return results


def _mark(operands: Sequence[Array]) -> Array:
    """A result of the kernel's own, for the tag to go on.

    Before jax 0.12 the process aborts if a kernel reads nothing of an operand, so this reads each.
    """
    mark = lax.full((), 0)
    for x in () if TAKES_ANYTHING else operands:
        first = lax.reshape(lax.slice(x, (0,) * x.ndim, (1,) * x.ndim), ())
        mark += lax.convert_element_type(first, mark.dtype)
    return mark


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        # Of the programs in a `custom_linear_solve`, only one is run.
        solves = equation.primitive.name == "custom_linear_solve"
        for inner in jax.tree.leaves(
            equation.params["jaxprs"].solve if solves else equation.params
        ):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def _is_safe(equation: Any) -> bool:
    name, shapes = equation.primitive.name, [x.aval.shape for x in equation.invars]
    if name == "dot_general":
        return sorted(map(len, shapes)) in ([1, 1], [1, 2])
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"):
        return math.prod(shapes[0]) < _LONGEST_SUM
    return name in _SAFE


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def run(changed: dict[int, Array]) -> list[Array]:
        return _run(*(changed.get(i, x) for i, x in enumerate(primals)), **params)

    results, changes = jax.jvp(run, ({i: primals[i] for i in moving},), (moving,))
    still = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    pairs = zip(changes, still, strict=True)
    return results, [zero if x.dtype == jax.float0 else x for x, zero in pairs]


_kernel_p = core.Primitive("mesokin_kernel")
_kernel_p.multiple_results = True
# From jax 0.12 a primitive that holds a program must say that its own rule lowers all of that.
_kernel_p.is_high = lambda *_, **__: False  # pyright: ignore[reportAttributeAccessIssue]
_kernel_p.def_impl(_run)
_kernel_p.def_abstract_eval(lambda *_, jaxpr, known: [x.aval for x in jaxpr.outvars])
ad.primitive_jvps[_kernel_p] = _jvp
batch_in_turn(_kernel_p)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_run))
mlir.register_lowering(_kernel_p, mlir.lower_fun(_tagged), platform="cpu")
