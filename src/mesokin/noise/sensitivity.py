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
from mesokin.network.requirements import as_count, as_key, require_network
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots, tables
from mesokin.results.result import Result
from mesokin.results.status import Status, first_failure

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Sensitivity(Result):
    """d ln f / d ln k: the percentage by which f changes when k changes by 1%.

    It reads as a mapping over the parameters. NaN marks a derivative that does not exist.

    Attributes:
        value: f itself.
        parameters: The sensitivity to each parameter.
        initial: The sensitivity to each initial value, and so to the conserved totals.
        stderr: The standard errors of `parameters`, if f is estimated by simulation.
    """

    value: Array
    parameters: Named
    initial: Named
    stderr: Named | None
    status: Int[Array, ""]

    def __getitem__(self, name: str) -> Array:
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
        return "d ln f / d ln k" + (
            f" at f = {float(self.value):.6g}" if not self.value.ndim else ""
        )

    def _table(self) -> "pd.DataFrame":
        ranked = self.largest()
        columns = {"sensitivity": ranked}
        if self.stderr is not None:
            columns["stderr"] = self.stderr.select(ranked.names)
        if not self.value.ndim:
            return tables.statistics(None, columns)
        rows = {k: v.like(v.array.reshape(-1, len(v))) for k, v in columns.items()}
        return tables.statistics(np.arange(self.value.size), rows).rename_axis(index="entry")

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars, by default of the largest sensitivities."""
        self._require_single()
        if self.value.ndim:
            raise ModelError("bars show the sensitivities of one number: have f return one")
        names = plots.chosen(names, self.largest().names)
        values = {name: self[name] for name in names}
        return plots.bars(values, ax, "d ln f / d ln k", style, self.stderr)


def sensitivity(
    f: Callable[..., Array], net: Network, *, key: PRNGKeyArray | None = None, replicas: int = 16
) -> Sensitivity:
    """d ln f / d ln k for every parameter k.

    ```python
    sensitivity(lambda net: lna(net).fano["P"], net)
    sensitivity(lambda net, key: simulate(net, ts, key=key, n=1000).fano["P"][-1], net, key=key)
    ```

    Args:
        f: Any statistic of the network. With `key` it is called as `f(net, key)`.
        net: The network.
        key: For a statistic that is estimated by simulation.
        replicas: How many independent estimates then give the result and its standard error.
    """
    require_network(net)
    if key is None:
        calls: list[tuple] = [()]
    elif as_count(replicas, "replicas") < 2:
        raise ModelError("a standard error needs at least 2 replicas")
    else:
        calls = [(part,) for part in jax.random.split(as_key(key), replicas)]

    def scaled_gradient(*args: Any) -> tuple[Array, ...]:
        def statistic(net: Network) -> tuple[Array, Array]:
            value = f(net, *args)
            if isinstance(value, Result | Named):
                raise ModelError('f must return a number or an array, such as lna(net).fano["P"]')
            if not is_traced(value):
                raise ModelError("f must compute its value from the network that it is given")
            value = jnp.asarray(value, float)
            return value, value

        gradient, value = jax.jacrev(statistic, has_aux=True)(net)
        # Whatever the derivative at zero is, or if there is none, 1% of zero changes nothing.
        pairs = ((net.parameters, gradient.parameters), (net.initial, gradient.initial))
        return value, *(jnp.where(x.array == 0, 0.0, x.array * d.array) for x, d in pairs)

    samples = jax.tree.map(lambda *xs: jnp.stack(xs), *(scaled_gradient(*args) for args in calls))
    value = samples[0].mean(axis=0)
    if not is_traced(value) and jnp.isnan(value).all():
        f(net, *calls[0])  # outside the derivative, a failure raises and names its cause
    parameters, initial = (x.mean(axis=0) / value[..., None] for x in samples[1:])
    stderr = None
    if key is not None:
        # The result is a ratio of two means, so each replica counts by its residual.
        residuals = (samples[1] - parameters * samples[0][..., None]) / value[..., None]
        stderr = net.parameters.like(residuals.std(axis=0, ddof=1) / np.sqrt(len(calls)))
    undefined = jnp.all(~jnp.isfinite(value) | (value == 0))
    status = first_failure((undefined, Status.NO_LOGARITHM))
    named = (net.parameters.like(parameters), net.initial.like(initial))
    return Sensitivity(value, *named, stderr, status).checked()
