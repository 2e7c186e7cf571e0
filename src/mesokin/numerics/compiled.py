"""`jax.jit` for this library's own functions, whose compiled code is released when there is much.

JAX keeps every executable for as long as its function lives. Each network compiles to some hundreds
of memory mappings, and Linux ends a process that needs more than 65,530. `jax.clear_caches()` would
discard the user's compiled functions too, so ours are replaced by fresh ones instead.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

# Either is the work of some twenty small networks, and about half a gigabyte.
_MOST_NEW_MAPPINGS, _MOST_TRACES = 16_000, 1000
_KERNEL_LIMIT = 65_530
_MAPPINGS = Path("/proc/self/maps")
# Counting the mappings takes milliseconds, and many traces are quicker than that.
_TRACES_BETWEEN_COUNTS = 8


class _Holder:
    """One function's compiled forms, all of which go when `renew` drops the last reference."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self.renew()

    def renew(self) -> None:
        function = self._function

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            _STORE.note_trace()
            return function(*args, **kwargs)

        self.compiled = jax.jit(traced, **self._options)  # noqa: TID251


class _Store:
    """All the holders, and how much they have compiled since they were last renewed."""

    def __init__(self) -> None:
        self.holders: weakref.WeakSet[_Holder] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._traces, self._baseline = 0, 0

    def note_trace(self) -> None:
        with self.lock:
            self._traces += 1
            if self._traces % _TRACES_BETWEEN_COUNTS:
                return
            # The function that was being traced at the last release has let go only since.
            mappings = count_mappings()
            self._baseline = min(self._baseline, mappings)
            # Where the user's own code holds many mappings, less is left for ours.
            room = min(_MOST_NEW_MAPPINGS, (_KERNEL_LIMIT - self._baseline) / 2)
            if self._traces >= _MOST_TRACES or mappings - self._baseline > room:
                self.release()

    def release(self) -> None:
        with self.lock:
            for holder in list(self.holders):
                holder.renew()
            gc.collect()
            self._traces, self._baseline = 0, count_mappings()


_STORE = _Store()
release = _STORE.release


def count_mappings() -> int:
    """The memory mappings of this process, or 0 on a system that does not list them."""
    return _MAPPINGS.read_bytes().count(b"\n") if _MAPPINGS.exists() else 0


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`."""
    holder = _Holder(function, options)
    with _STORE.lock:
        _STORE.holders.add(holder)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return holder.compiled(*args, **kwargs)

    return call


def filter_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`equinox.filter_jit`: whatever is not an array is static, in arguments and results."""

    @functools.wraps(function)
    def on_arrays(split: _Split) -> _Split:
        args, kwargs = split.joined()
        return _Split.of(function(*args, **kwargs))

    del on_arrays.__wrapped__  # whose signature JAX would take for this one's
    compiled = jit(on_arrays)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(_Split.of((args, kwargs))).joined()

    return call


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
class _Split:
    """A pytree whose leaves are the arrays of another."""

    def __init__(self, arrays: list, rest: tuple) -> None:
        self.arrays, self.rest = arrays, rest

    @classmethod
    def of(cls, tree: Any) -> "_Split":
        leaves, definition = jax.tree.flatten(tree)
        others = tuple(None if eqx.is_array(x) else x for x in leaves)
        return cls([x for x in leaves if eqx.is_array(x)], (others, definition))

    def joined(self) -> Any:
        (others, definition), arrays = self.rest, iter(self.arrays)
        return jax.tree.unflatten(definition, [next(arrays) if x is None else x for x in others])
