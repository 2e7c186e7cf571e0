"""State-space models written as JAX functions, with no network behind them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mesokin.errors import ModelError, unknown_name
from mesokin.network.named import Named, as_names
from mesokin.network.text.syntax import check_name
from mesokin.numerics.tracing import is_traced

Law: TypeAlias = Callable[[Array, Array, Mapping[str, Array]], ArrayLike]


class StateSpace(eqx.Module):
    """A model with Gaussian process noise, in discrete or continuous time, for the filters.

    ```python
    StateSpace(["x"], transition=lambda x, t, p: p["a"] * x, noise=1.0, parameters={"a": 0.9})
    ```

    Each function takes the state vector, the time and a mapping of the parameters. A covariance is
    a matrix, or the variances as one number, a vector or a mapping from names.

    Args:
        states: The name of each coordinate, for observables and results.
        transition: The mean of the state at time `t`, given the state at `t - dt`.
        drift: Instead, the drift of a stochastic differential equation.
        noise: The covariance that one transition adds, or that a unit of time does; or a function.
        mean: The mean of the state at t = 0.
        covariance: Its covariance.
        parameters: Numbers by name. They are leaves, so they have gradients.
        dt: The time between transitions.
    """

    parameters: Named
    mean: Float[Array, " states"]
    covariance: Float[Array, "states states"]
    constant_noise: Float[Array, "states states"] | None
    noise: Law | None = eqx.field(static=True)
    law: Law = eqx.field(static=True)
    states: tuple[str, ...] = eqx.field(static=True)
    dt: float | None = eqx.field(static=True)

    def __init__(
        self,
        states: Sequence[str],
        *,
        transition: Law | None = None,
        drift: Law | None = None,
        noise: Any,
        mean: Any = 0.0,
        covariance: Any = 0.0,
        parameters: Mapping[str, ArrayLike] | None = None,
        dt: float = 1.0,
    ) -> None:
        law, values = transition or drift, dict(parameters or {})
        if law is None or (transition and drift):
            raise ModelError("a state-space model takes either transition= or drift=")
        self.states = as_names(states)
        names, size = (*self.states, *values), len(self.states)
        for name in names:
            check_name(name)
            if names.count(name) > 1:
                raise ModelError(f"{name} is named twice among the states and parameters")
        if not dt > 0:
            raise ModelError(f"dt must be positive, not {dt}")
        if np.shape(mean) not in ((), (size,)):
            raise ModelError(f"mean must give one value for each of {self.states}")
        self.parameters = Named(tuple(values), jnp.array(list(values.values()), float))
        self.mean = jnp.broadcast_to(jnp.asarray(mean, float), (size,))
        self.covariance = as_covariance(covariance, self.states, "covariance")
        self.noise = noise if callable(noise) else None  # pyright: ignore[reportAttributeAccessIssue]
        self.constant_noise = None if self.noise else as_covariance(noise, self.states, "noise")
        self.law, self.dt = law, float(dt) if transition else None
        found = jax.eval_shape(lambda *a: jnp.asarray(law(*a)), self.mean, 0.0, self.parameters)
        if found.shape != (size,):
            raise ModelError(f"the model's function must return {size} values, not {found.shape}")

    def set(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> "StateSpace":
        """A new model with other values of its parameters."""
        changes = {**(values or {}), **more}
        for name in changes.keys() - {*self.parameters}:
            raise unknown_name(name, self.parameters, "parameter")
        new, merged = copy.copy(self), {**self.parameters, **changes}
        array = jnp.array(list(merged.values()), float)
        object.__setattr__(new, "parameters", self.parameters.like(array))
        return new


def as_covariance(given: Any, names: tuple[str, ...], option: str) -> Float[Array, "names names"]:
    """A matrix from a matrix, or from variances as a number, a vector or a mapping."""
    if isinstance(given, Mapping):
        for name in given.keys() - {*names}:
            raise unknown_name(name, names, f"name in {option}=,")
        given = [given.get(name, 0.0) for name in names]
    size, traced = len(names), is_traced(given)
    matrix = (jnp if traced else np).asarray(given, float)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ModelError(
            f"{option}= takes a variance, one for each of {names} or a matrix over them, "
            f"not an array of shape {matrix.shape}"
        )
    matrix = matrix if matrix.ndim == 2 else matrix * np.eye(size)
    if not traced:
        rounding = 1e-12 * np.abs(matrix).max()
        symmetric = np.isfinite(rounding) and np.abs(matrix - matrix.T).max() <= rounding
        if not symmetric or np.linalg.eigvalsh(matrix)[0] < -rounding:
            raise ModelError(f"{option}= must be finite, symmetric and have no negative variance")
    return jnp.asarray(matrix)
