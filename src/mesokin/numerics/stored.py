"""Programs kept in the cache under the name of a call, so that a later process need not trace them.

JAX's own cache finds machine code by the traced program, and tracing is a third of a first call. A
call has a name here only if all that is static in it is plain data or this library's own code: a
user's function can change while its name stays.
"""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import io
import itertools
import os
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.monitoring
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from mesokin.numerics import cache

_TRUSTED = ("mesokin", "builtins", "jax", "equinox", "numpy", "optax", "numpyro")
_WRITES_BETWEEN_TIDYING = 32
_writes = itertools.count(1)


def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


# Taken at import, while the files are still those that this process runs.
_CODE = (_source_digest(), sys.version, *(x.__version__ for x in (jax, jaxlib, eqx, np)))


def _automatic_layout() -> Any:
    return Layout.AUTO


# JAX 0.12 pickles a copy of this singleton, after which a loaded program's results match no type.
copyreg.pickle(type(Layout.AUTO), lambda _: (_automatic_layout, ()))


def _note(event: str, **_: object) -> None:
    if event == "/jax/compilation_cache/cache_misses":
        _compiler.has_run = True


_compiler = threading.local()
jax.monitoring.register_event_listener(_note)


class _Nameless(Exception):
    """Something in a call that another process could not recognise."""


def program(call: object, arguments: Any, compile_: Callable[[], Compiled]) -> Compiled:
    """The program for `call`, which holds all that it depends on: as stored, or else compiled."""
    shared: list[object] = []
    try:
        description = (_CODE, _settings(), _described(call, shared))
    except _Nameless:
        return compile_()
    name = f"{hashlib.sha256(repr(description).encode()).hexdigest()}.program"
    if content := cache.read(name):
        return _loaded(content, arguments, shared)
    _compiler.has_run = False
    compiled = compile_()
    # Machine code that came out of JAX's cache cannot be serialised again: its functions get lost.
    if _compiler.has_run and (content := _dumped(compiled, shared)):
        cache.write(name, content)
    if next(_writes) % _WRITES_BETWEEN_TIDYING == 0:
        cache.tidy()
    return compiled


def _settings() -> tuple[object, ...]:
    options = sorted((k, str(v)) for k, v in jax.config.values.items() if "cache" not in k)
    return options, os.environ.get("XLA_FLAGS")


def _described(x: Any, shared: list[object]) -> object:
    """Plain data that is the same in every process. Records are also added to `shared`."""

    def each(*parts: Any) -> list[object]:
        return [_described(part, shared) for part in parts]

    match x:
        case None | int() | float() | str() | enum.Enum() | np.dtype() | np.generic():
            return repr(x)
        case np.ndarray() if x.dtype != object:
            return x.shape, x.dtype.str, hashlib.sha256(x.tobytes()).hexdigest()
        case jax.core.ShapedArray():
            return x.shape, str(x.dtype), x.weak_type
        case tuple() | list():
            return each(type(x), *x)
        case dict():
            return each(type(x), *x.items())
        case frozenset():
            return sorted(map(repr, each(*x)))
        case PyTreeDef():
            return each(x.num_leaves, x.node_data(), x.children())
        case types.MethodType():
            return each(x.__func__, x.__self__)
        case functools.partial() if type(x) is functools.partial:
            return each(x.func, x.args, x.keywords)
        case type() | types.FunctionType():
            return _public_name(x)
        case _ if dataclasses.is_dataclass(x):
            shared.append(x)
            fields = [getattr(x, field.name) for field in dataclasses.fields(x)]
            return each(type(x), getattr(x, "in_short", fields))
        case _ if type(x).__module__.startswith("equinox") and not jax.tree.leaves(x):
            return each(type(x))  # its mark for an absent field
    raise _Nameless


def _public_name(code: Any) -> str:
    name = f"{code.__module__}:{code.__qualname__}"
    if code.__module__.partition(".")[0] not in _TRUSTED or "<" in name:
        raise _Nameless
    # A wrapper bears the name of what it wraps, and may hold anything.
    if getattr(code, "__closure__", None) and pkgutil.resolve_name(name) is not code:
        raise _Nameless
    return name


def _dumped(compiled: Compiled, shared: list[object]) -> bytes | None:
    """The machine code and the form of the result, if that comes back as it was."""
    places = {id(x): i for i, x in enumerate(shared)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            return places.get(id(obj))

    try:
        code, _, result = serialize_executable.serialize(compiled)
        Pickler(form := io.BytesIO()).dump(result.unflatten(range(result.num_leaves)))
        if _form(form.getvalue(), shared) != result:
            return None
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, NotImplementedError):
        return None
    return pickle.dumps((code, form.getvalue()))


def _form(pickled: bytes, shared: list[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> object:
            return shared[pid]

    return jax.tree.structure(Unpickler(io.BytesIO(pickled)).load())


def _loaded(content: bytes, arguments: Any, shared: list[object]) -> Compiled:
    code, form = pickle.loads(content)
    if b"lapack_" in code:
        _link_lapack()
    return serialize_executable.deserialize_and_load(code, arguments, _form(form, shared))


@functools.cache
def _link_lapack() -> None:
    """JAX links LAPACK when it first lowers a call to it. Without that, loaded code would crash."""
    jax.jit(jax.lax.linalg.lu).lower(np.eye(2))  # noqa: TID251
