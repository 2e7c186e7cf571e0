"""Measured statistics with their standard errors."""

from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, unknown_name
from mesokin.inference.likelihoods.residuals import Residuals
from mesokin.inference.likelihoods.term import ForwardModel, Outcome, Setting, SolvedTerm, Times
from mesokin.network.network import Network
from mesokin.observation.wiring import Wiring
from mesokin.process.arguments import as_times

Measured = Mapping[str, tuple[Any, Any]] | None


class Statistics(eqx.Module):
    """Statistics of species or formulas, each as a pair (value, standard error).

    ```python
    Statistics(mean={"P": (200.0, 3.0)}, fano={"P": (11.2, 0.4)})
    ```

    They are stationary, unless `ts` is given and each has a value for every time. A spectrum has
    one for every angular frequency in `omega`. NaN is missing, and errors are taken as independent.

    Attributes:
        values: By labels such as `"fano P"`, which also index residuals.
        errors: Likewise.
    """

    values: dict[str, Float[Array, "*points"]]
    errors: dict[str, Float[Array, "*points"]]
    ts: Times
    omega: Float[Array, " frequencies"] | None

    def __init__(
        self,
        *,
        mean: Measured = None,
        variance: Measured = None,
        fano: Measured = None,
        cv: Measured = None,
        spectrum: Measured = None,
        ts: ArrayLike | None = None,
        omega: ArrayLike | None = None,
    ) -> None:
        if (spectrum is None) != (omega is None) or (spectrum is not None and ts is not None):
            raise ModelError(
                "a spectrum needs its frequencies as omega=, and no ts: it is stationary"
            )
        self.ts = None if ts is None else as_times(ts)
        self.omega = None if omega is None else jnp.asarray(np.asarray(omega, float))
        self.values, self.errors = {}, {}
        kinds = {"mean": mean, "variance": variance, "fano": fano, "cv": cv, "spectrum": spectrum}
        for kind, measured in kinds.items():
            if not isinstance(measured, Mapping | None):
                raise ModelError(f'{kind}= takes a mapping such as {{"P": (value, error)}}')
            for name, pair in (measured or {}).items():
                label = f"{kind} {name}"
                shape = np.shape(self.along(label))
                self.values[label], self.errors[label] = _checked(label, pair, shape)
        if not self.values:
            raise ModelError('give at least one statistic, such as mean={"P": (200.0, 3.0)}')

    def along(self, label: str) -> Any:
        """The frequencies or times of a statistic, or None if it is one number."""
        return self.omega if label.startswith("spectrum ") else self.ts

    def __getitem__(self, label: str) -> Array:
        return self.values[label]


def _checked(label: str, pair: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ModelError(f"the {label} must be a pair (value, standard error), not {pair!r}")
    value, error = (np.asarray(x, float) for x in pair)
    if value.shape != shape or error.shape not in ((), shape):
        raise ModelError(
            f"the {label} must have the shape {shape}, not {value.shape} with errors of "
            f"{error.shape}: a time course needs ts=, and a spectrum omega="
        )
    usable = (error > 0) & (error < np.inf)
    if np.isinf(value).any() or not np.all(usable | np.isnan(value)):
        raise ModelError(f"the {label} must be finite, and its standard error positive")
    return jnp.asarray(value), jnp.broadcast_to(np.where(usable, error, np.inf), shape)


class StatisticsTerm(SolvedTerm):
    """Each statistic is normal about the model's value."""

    @classmethod
    def of(cls, forward: ForwardModel, net: Network, data: Statistics) -> Self:
        kinds, names = zip(*(label.split() for label in data.values), strict=True)
        for name in {*names}.difference(net.structure.outputs):
            raise unknown_name(name, net.structure.outputs, "species or formula")
        for kind in {*kinds}.difference(forward.statistics):
            raise ModelError(f"this method ({forward.title}) gives no {kind}: use LNA() or SSLNA()")
        return cls(data, Wiring((), (), (), False), forward.watching(net, names), data.ts, False)

    def padded(self) -> Self:
        return self

    def predicted(self, setting: Setting) -> tuple[dict[str, Array], Int[Array, ""]]:
        """The model's value of each statistic, and the status."""
        found = self.solve(setting)

        def value(kind: str, name: str) -> Array:
            if kind == "spectrum":
                return found.spectrum(self.data.omega)[name]
            return (found if kind == "mean" else getattr(found, kind))[name]

        shapes = {label: x.shape for label, x in self.data.values.items()}
        predicted = {k: jnp.broadcast_to(value(*k.split()), shape) for k, shape in shapes.items()}
        return predicted, found.status

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        def log_density(y: Array, mean: Array, error: Array) -> Array:
            present = ~jnp.isnan(y)
            y, mean, sd = (jnp.where(present, x, 1.0) for x in (y, mean, error))
            return jnp.where(present, stats.norm.logpdf(y, mean, sd), 0.0)

        predicted, status = self.predicted(setting)
        logs = jax.tree.map(log_density, self.data.values, predicted, self.data.errors)
        pointwise = jnp.hstack(list(logs.values()))[:, None]

        def residuals() -> Residuals:
            deviates = jnp.hstack(list(self._deviates(predicted).values()))
            return Residuals(jnp.zeros(len(deviates)), deviates[:, None])

        return Outcome(pointwise.sum(), status, (pointwise,), (self._root(predicted),), residuals)

    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        return self._deviates(self.predicted(setting)[0])

    def _deviates(self, predicted: dict[str, Array]) -> dict[str, Array]:
        data = self.data
        return {label: (data[label] - predicted[label]) / data.errors[label] for label in predicted}

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Statistics:
        drawn = {}
        for i, (label, mean) in enumerate(sorted(self.predicted(setting)[0].items())):
            error = self.data.errors[label]
            noise = error * jax.random.normal(jax.random.fold_in(key, i), mean.shape)
            drawn[label] = jnp.where(error < jnp.inf, mean + noise, jnp.nan)
        return eqx.tree_at(lambda data: data.values, self.data, drawn)

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        return self._root(self.predicted(setting)[0])

    def _root(self, predicted: dict[str, Array]) -> Float[Array, " entries"]:
        return jnp.hstack([predicted[label] / self.data.errors[label] for label in predicted])
