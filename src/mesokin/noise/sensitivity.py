"""Which constants control a statistic."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.numerics.replicas import replica, sampled_in
from mesokin.numerics.tracing import is_traced
from mesokin.process.arguments import as_count, as_key, require_network
from mesokin.process.status import Status, first_failure
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@jax.tree_util.register_pytree_node_class
class _Errors(Named):
    """Those of the parameters, which also give those of the `others` when asked by name."""

    __slots__ = ("others",)

    def __init__(self, parameters: Named, others: Named) -> None:
        super().__init__(parameters.names, parameters.array, parameters.absent)
        self.others = others

    def __getitem__(self, name: str) -> Array:
        return self.others[name] if name in self.others else super().__getitem__(name)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.like(self.array), self.others), None

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "_Errors":
        return cls(*leaves)


class Sensitivity(Result):
    """d ln f / d ln k: the percentage by which f changes when k changes by 1%.

    It reads as a mapping over the parameters, and also gives a species or `"volume"` by name. NaN
    marks a derivative that does not exist.

    Attributes:
        value: f itself.
        parameters: The sensitivity to each parameter.
        initial: The sensitivity to each initial value, and so to the conserved totals.
        volume: That to the volume at fixed concentrations. None if the volume is derived.
        stderr: The standard errors of `parameters`, if f is estimated by simulation. By name it
            also gives those of a species and of the volume.
        value_stderr: That of `value`, likewise.
    """

    value: Array
    parameters: Named
    initial: Named
    volume: Array | None
    stderr: Named | None
    status: Int[Array, ""]
    value_stderr: Array | None = None

    def __getitem__(self, name: str) -> Array:
        if name == "volume" and self.volume is not None:
            return self.volume
        return (self.initial if name in self.initial else self.parameters)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def keys(self) -> Any:
        return self.parameters.keys()

    def values(self) -> Any:
        return self.parameters.values()

    def items(self) -> Any:
        return self.parameters.items()

    def largest(self, count: int | None = None) -> Named:
        """The `count` parameters that matter most, in order."""
        sizes = np.abs(np.asarray(self.parameters)).reshape(-1, len(self)).max(axis=0, initial=0.0)
        order = np.argsort(-sizes.round(9), kind="stable")[:count]
        return self.parameters.select([self.parameters.names[i] for i in order])

    def _title(self) -> str:
        if self.value.ndim:
            return "d ln f / d ln k"
        stderr = 0.0 if self.value_stderr is None else float(self.value_stderr)
        return f"d ln f / d ln k at f = {_with_error(float(self.value), stderr)}"

    def _summary(self) -> "pd.DataFrame":
        import pandas as pd

        table = self._table()
        if self.stderr is None:
            return table
        values, errors = table["sensitivity"], table["stderr"]
        if not self.value.ndim:
            values, errors = values.to_frame(), errors.to_frame()
        cells = {k: list(map(_with_error, values[k], errors[k])) for k in values.columns}
        return pd.DataFrame(cells, values.index)

    def _table(self) -> "pd.DataFrame":
        names = (*self.largest(), *(() if self.volume is None else ("volume",)))
        sources = {"sensitivity": self} | ({} if self.stderr is None else {"stderr": self.stderr})
        columns = {}
        for title, source in sources.items():
            entries = np.array([source[name] for name in names], float)
            columns[title] = Named(names, np.moveaxis(entries, 0, -1))  # pyright: ignore[reportArgumentType]
        if not self.value.ndim:
            return tables.statistics(None, columns)
        rows = {k: v.like(v.array.reshape(-1, len(v))) for k, v in columns.items()}
        return tables.statistics(np.arange(self.value.size), rows).rename_axis(index="entry")

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars, by default of the largest sensitivities."""
        if self.value.ndim:
            raise ModelError("bars show the sensitivities of one number: have f return one")
        names = plots.chosen(names, self.largest().names)
        values = {name: self[name] for name in names}
        return plots.bars(values, ax, "d ln f / d ln k", style, self.stderr)


def sensitivity(
    f: Callable[..., Array], net: Network, *, key: PRNGKeyArray | None = None, replicas: int = 16
) -> Sensitivity:
    """d ln f / d ln k for every parameter k, every initial value and the volume.

    ```python
    sensitivity(lambda net: lna(net).fano["P"], net)
    sensitivity(lambda net, key: simulate(net, ts, key=key, n=1000).fano["P"][-1], net, key=key)
    ```

    Args:
        f: Any statistic of the network. With `key` it is called as `f(net, key)`.
        net: The network.
        key: For a statistic that is estimated by simulation. If `f` has a key of its own instead,
            each replica exchanges that for another.
        replicas: How many independent estimates then give the result and its standard error.
    """
    require_network(net)
    if as_count(replicas, "replicas") < 2:
        raise ModelError("a standard error needs at least 2 replicas")
    keys = None if key is None else jax.random.split(as_key(key), replicas)
    return _pooled(net, _samples(f, net, keys, replicas)).checked()


@jit
def _pooled(net: Network, samples: list[tuple[Array, ...]]) -> Sensitivity:
    values, *slopes = jax.tree.map(lambda *xs: jnp.stack(xs), *samples)
    value = values.mean(axis=0)
    parameters, others = (x.mean(axis=0) / value[..., None] for x in slopes)
    others = _others(net).like(others)
    stderr = value_stderr = None
    if len(samples) > 1:
        # The result is a ratio of two means, so each replica counts by its residual.
        of_parameters, of_others = (
            _stderr((x - mean * values[..., None]) / value[..., None])
            for x, mean in zip(slopes, (parameters, others.array), strict=True)
        )
        stderr = _Errors(net.parameters.like(of_parameters), others.like(of_others))
        value_stderr = _stderr(values)
    undefined = jnp.all(~jnp.isfinite(value) | (value == 0))
    status = first_failure((undefined, Status.NO_LOGARITHM))
    initial = net.initial.like(others.array[..., : len(net.initial)])
    named = (net.parameters.like(parameters), initial, others.get("volume"))
    return Sensitivity(value, *named, stderr, status, value_stderr)


def _others(net: Network) -> Named:
    """The initial values and then the volume, unless that is derived."""
    if net._volume is None:
        return net.initial
    volume = net._volume[..., None]
    return Named((*net.initial, "volume"), jnp.concatenate([net.initial.array, volume], axis=-1))


def _stderr(samples: Array) -> Array:
    return samples.std(axis=0, ddof=1) / np.sqrt(len(samples))


def _samples(
    f: Callable[..., Array], net: Network, keys: PRNGKeyArray | None, replicas: int
) -> list[tuple[Array, ...]]:
    """f, and k df/dk by parameters and by `_others`: once or, if it varies, for each replica."""
    samples = []
    for number in range(replicas):
        args = () if keys is None else (keys[number],)
        with replica(number) as own:
            value, pullback = _linearised(lambda net, args=args: _checked(f(net, *args)), net)
            if not is_traced(value) and jnp.isnan(value).all():
                f(net, *args)  # outside the derivative, a failure raises and names its cause
        samples.append((value, *_scaled_gradient(net, value, pullback)))
        if number > 1:
            continue
        sampled = sampled_in(pullback, value)
        if not (sampled or own.used_key or args):
            break
        repeats = number == 1 and _same(*samples)
        if sampled and (repeats if args else sampled != {number}):
            raise ModelError(
                "f simulates with a key that jit has fixed, so its replicas cannot give an error: "
                "pass the key on, as in sensitivity(lambda net, key: ..., net, key=key)"
            )
        if repeats and not args:
            return samples[:1]  # f has a key, but found an exact way
    return samples


def _linearised(f: Callable[[Network], Array], net: Network) -> tuple[Array, Callable]:
    value, pullback = jax.vjp(f, net)
    # To name a bare pullback, JAX's transforms print all of it, which takes longer than its work.
    return value, lambda weights: pullback(weights)


def _checked(value: Any) -> Array:
    if isinstance(value, Result | Named):
        raise ModelError('f must return a number or an array, such as lna(net).fano["P"]')
    if not is_traced(value):
        raise ModelError("f must compute its value from the network that it is given")
    return jnp.asarray(value, float)


def _scaled_gradient(net: Network, value: Array, pullback: Callable) -> list[Array]:
    (gradient,) = jax.vmap(pullback)(np.eye(value.size).reshape(value.size, *value.shape))
    return _scaled(net, gradient, value)


@jit
def _scaled(net: Network, gradient: Network, value: Array) -> list[Array]:
    pairs = ((net.parameters, gradient.parameters), (_others(net), _others(gradient)))
    # Whatever the derivative at zero is, or if there is none, 1% of zero changes nothing.
    scaled = (jnp.where(x.array == 0, 0.0, x.array * d.array) for x, d in pairs)
    return [x.reshape(*value.shape, x.shape[-1]) for x in scaled]


def _same(first: tuple[Array, ...], second: tuple[Array, ...]) -> bool:
    """Whether two samples are known to agree to the last digit, and not for want of any slope."""
    if is_traced(first, second) or not np.nan_to_num(first[1]).any():
        return False
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))


def _with_error(value: float, stderr: float) -> str:
    """`value ± stderr`, both to the second digit of the error."""
    if not 0 < stderr < np.inf:
        return f"{value:.6g}"
    decimals = 1 - int(np.floor(np.log10(stderr)))
    style = f".{max(decimals, 0)}f" if decimals < 7 else ".6g"
    return " ± ".join(format(round(x, decimals), style) for x in (value, stderr))
