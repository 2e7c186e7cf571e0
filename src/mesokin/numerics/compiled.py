"""`jax.jit` for this library's own functions, whose compiled code is released when there is much.

JAX keeps every executable for as long as its function lives. Each network compiles to some hundreds
of memory mappings, and Linux ends a process that needs more than 65,530. `jax.clear_caches()` would
discard the user's compiled functions too, so ours are replaced by fresh ones instead.

A plain call on the CPU also keeps its program for later processes.
"""

import contextlib
import functools
import gc
import inspect
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mesokin.numerics import cache, stored
from mesokin.numerics.tracing import is_plain_call, is_staged, is_traced

# Either is the work of some twenty small networks, and about half a gigabyte.
_MOST_NEW_MAPPINGS, _MOST_TRACES = 16_000, 1000
_KERNEL_LIMIT = 65_530
_MAPPINGS = Path("/proc/self/maps")
# Counting the mappings takes milliseconds, and many traces are quicker than that.
_TRACES_BETWEEN_COUNTS = 8
# The settings that a user may change for a while: those that alter a result, and debugging aids.
_settings = operator.attrgetter(
    "jax_enable_x64", "jax_threefry_partitionable", "jax_default_prng_impl", "jax_default_device"
)
_debugging = operator.attrgetter("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class _Holder:
    """One function's compiled forms, all of which go when `renew` drops the last reference."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], origin: Any) -> None:
        self._function, self._options, self._origin = function, options, origin
        self._static = _static_arguments(function, options)
        self._lock = threading.RLock()
        self.renew()

    def renew(self) -> None:
        function = self._function

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            _STORE.note_trace()
            with _without_collection():
                return function(*args, **kwargs)

        self._jitted = jax.jit(traced, **self._options)  # noqa: TID251
        self._programs: dict[tuple, jax.stages.Compiled] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _can_store((args, kwargs)):
            return self._jitted(*args, **kwargs)
        given = [*enumerate(args), *kwargs.items()]
        static = tuple((k, x) for k, x in given if k in self._static)
        by_place = tuple(x for k, x in enumerate(args) if k not in self._static)
        by_name = {k: x for k, x in kwargs.items() if k not in self._static}
        leaves, arguments = jax.tree.flatten((by_place, by_name))
        types = tuple(getattr(x, "aval", None) or jax.typeof(x) for x in leaves)
        call = (static, arguments, types, _settings(jax.config))
        if (program := self._programs.get(call)) is None:
            with self._lock:
                program = self._programs.get(call) or stored.program(
                    (self._origin, self._options, call),
                    arguments,
                    lambda: self._jitted.lower(*args, **kwargs).compile(),
                )
                self._programs[call] = program
            _STORE.note_trace()
        return program(*by_place, **by_name)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Tracing makes many objects and little garbage. Looking for that takes a fifth of its time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _static_arguments(function: Callable[..., Any], options: dict[str, Any]) -> set[int | str]:
    """Their places and their names."""
    given = [options.get(k, ()) for k in ("static_argnums", "static_argnames")]
    static = {x for part in given for x in (part if isinstance(part, tuple | list) else [part])}
    pairs = enumerate(inspect.signature(function).parameters) if static else ()
    return static.union(*(pair for pair in pairs if not static.isdisjoint(pair)))


def _can_store(arguments: Any) -> bool:
    if cache.folder is None:
        return False
    if not is_plain_call() and (is_traced(arguments) or is_staged()):
        return False
    return _has_one_cpu() and not any(_debugging(jax.config))


@functools.cache
def _has_one_cpu() -> bool:
    return [device.platform for device in jax.devices()] == ["cpu"]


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
    holder = _held(function, options, function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return holder(*args, **kwargs)

    return call


def filter_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`equinox.filter_jit`: whatever is not an array is static, in arguments and results."""

    @functools.wraps(function)
    def on_arrays(split: _Split) -> _Split:
        args, kwargs = split.joined()
        return _Split.of(function(*args, **kwargs))

    del on_arrays.__wrapped__  # whose signature JAX would take for this one's
    holder = _held(on_arrays, {}, function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return holder(_Split.of((args, kwargs))).joined()

    return call


def _held(function: Callable[..., Any], options: dict[str, Any], origin: Any) -> _Holder:
    holder = _Holder(function, options, origin)
    with _STORE.lock:
        _STORE.holders.add(holder)
    return holder


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["rest"])
class _Split:
    """A pytree whose leaves are the arrays of another."""

    def __init__(self, arrays: list, rest: tuple) -> None:
        self.arrays, self.rest = arrays, rest

    @classmethod
    def of(cls, tree: Any) -> "_Split":
        leaves, definition = jax.tree.flatten(tree)
        others = tuple(None if eqx.is_array(x) else x for x in leaves)
        arrays = [x for x, other in zip(leaves, others, strict=True) if other is None]
        return cls(arrays, (others, definition))

    def __reduce__(self) -> tuple[Any, ...]:
        """A tree's definition does not survive pickling, as the tree does."""
        return _Split.of, (_Split([np.zeros(()) for _ in self.arrays], self.rest).joined(),)

    def joined(self) -> Any:
        (others, definition), arrays = self.rest, iter(self.arrays)
        return jax.tree.unflatten(definition, [next(arrays) if x is None else x for x in others])
