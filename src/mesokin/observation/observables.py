"""What is measured, and with what noise."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.expression import Call, Expr, evaluate, names_in
from mesokin.network.named import Named, as_names
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values, stack_wanted
from mesokin.network.text.syntax import as_expression, format_expression
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.measurement import Measurement
from mesokin.process.arguments import as_key
from mesokin.results.ensemble import Ensemble
from mesokin.results.readouts import Readouts
from mesokin.results.solution import Solution

Signal = Expr | Callable[[Mapping[str, Array]], ArrayLike]

# Each kind of noise, with the option that says how much of it there is.
_SPREAD: dict[str, str | None] = dict.fromkeys(
    ("normal", "lognormal", "laplace", "loglaplace"), "sd"
)
_SPREAD |= {"poisson": None, "binomial": "probability"}


class Channel(NamedTuple):
    """One observable: its signal, its kind of noise, and that noise's sd or probability."""

    name: str
    signal: Signal
    noise: str
    spread: Expr

    @property
    def counts(self) -> bool:
        return self.noise in ("poisson", "binomial")

    @property
    def reads(self) -> tuple[str, ...]:
        """The names in its expressions. What a function reads is not known."""
        return (*(() if callable(self.signal) else names_in(self.signal)), *names_in(self.spread))


class Observation(eqx.Module):
    """Observables and their measurement noise: a pytree whose one leaf is `parameters`.

    ```python
    Observation({"signal": "gain * P"}, sd={"signal": 0.5}, parameters={"gain": 1.0})
    Observation({"spots": "M"}, noise="binomial", probability=0.8)
    ```

    `sd`, `noise` and `probability` take one value for all observables, or a mapping.

    Args:
        observables: For each column of the data, an expression in species, formulas, parameters,
            `t` and other columns, or a JAX function of a mapping of the model's names. Plain names
            stand for species that are measured as they are.
        sd: The standard deviation, of the logarithm for log-normal noise. A number becomes the
            parameter `NAME_sd`; an expression may read what an observable can. Without one, the
            data's column `NAME_sd` gives it point by point.
        noise: `"normal"`, `"lognormal"` (the observable is the median), `"poisson"` (the mean) or
            `"binomial"` (the number of trials). The rate equations also take `"laplace"` and
            `"loglaplace"`, which heed outliers less.
        probability: The chance of success of binomial noise, given like `sd`.
        parameters: The values of names that are not the model's.
        choices: Names that stand for different parameters or numbers in different rows, as in
            `{"gain": ["gain_gel1", "gain_gel2"]}`. The data's column `gain` says which, from 0.
    """

    parameters: Named
    channels: tuple[Channel, ...] = eqx.field(static=True)
    choices: tuple[tuple[str, tuple[str | float, ...]], ...] = eqx.field(static=True)

    def __init__(
        self,
        observables: Mapping[str, Signal] | Iterable[str] | str,
        sd: Any = None,
        parameters: Mapping[str, ArrayLike] | None = None,
        *,
        noise: str | Mapping[str, str] = "normal",
        probability: Any = None,
        choices: Mapping[str, Sequence[str | float]] | None = None,
    ) -> None:
        names = list(as_names(observables))
        if not names:
            raise ModelError("an observation needs at least one observable")
        signals = observables if isinstance(observables, Mapping) else {k: k for k in names}
        kinds = dict.fromkeys(names, "normal") | _for_each(noise, names)
        for kind in set(kinds.values()) - _SPREAD.keys():
            raise unknown_name(kind, _SPREAD, "noise")
        spreads: dict[str, Any] = {}
        for option, given in (("sd", sd), ("probability", probability)):
            takers = [name for name in names if _SPREAD[kinds[name]] == option]
            if not isinstance(given, Mapping) and given is not None and not takers:
                raise ModelError(f"{option}= does not apply to {listing({*kinds.values()})} noise")
            spreads |= _for_each(given, takers, f"observable with {option}=,")
        values, channels = dict(parameters or {}), []
        for name in names:
            option, spread = _SPREAD[kinds[name]], spreads.get(name)
            if not isinstance(spread, str | Call):
                if spread is not None:
                    values[f"{name}_{option}"] = spread
                spread = f"{name}_{option}" if option else 0.0
            else:
                spread = as_expression(spread)
            signal: Any = signals[name]
            signal = signal if callable(signal) else as_expression(signal)
            channels.append(Channel(name, signal, kinds[name], spread))
        self.channels = tuple(channels)
        self.parameters = _checked(self.channels, values)
        self.choices = tuple((k, self._options(k, x)) for k, x in (choices or {}).items())

    def _options(self, name: str, given: Any) -> tuple[str | float, ...]:
        if name in self.parameters or not any(name in channel.reads for channel in self.channels):
            raise ModelError(f"{name} is in choices=, so it must be read, and be no parameter")
        plain = isinstance(given, list | tuple) and given
        if not (plain and all(isinstance(x, str | numbers.Real) for x in given)):
            raise ModelError(f"the choices of {name} must be a list of parameters or numbers")
        return tuple(x if isinstance(x, str) else float(x) for x in given)

    @property
    def reads(self) -> tuple[str, ...]:
        """The names in its expressions, and among its choices."""
        options = (x for _, options in self.choices for x in options if isinstance(x, str))
        return tuple(dict.fromkeys((*(k for c in self.channels for k in c.reads), *options)))

    @property
    def names(self) -> tuple[str, ...]:
        """The observables."""
        return tuple(channel.name for channel in self.channels)

    @property
    def measurement(self) -> Measurement:
        return Measurement(tuple(channel.noise for channel in self.channels))

    def set(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> "Observation":
        """A new observation with other values of its parameters."""
        changes = {**(values or {}), **more}
        for name in changes.keys() - {*self.parameters}:
            raise unknown_name(name, self.parameters, "parameter")
        new = copy.copy(self)
        object.__setattr__(
            new, "parameters", _checked(self.channels, {**self.parameters, **changes})
        )
        return new

    def evaluate(
        self, *sources: Mapping[str, Any]
    ) -> tuple[Float[Array, " observables"], Float[Array, " observables"]]:
        """The signals, and their sds or probabilities, given the values of all other names."""
        scope = self._chosen(Scope((self.parameters, *sources), {}))
        signals = [
            jnp.reshape(c.signal(scope), ()) if callable(c.signal) else evaluate(c.signal, scope)
            for c in self.channels
        ]
        spreads = [evaluate(c.spread, scope) for c in self.channels]
        return jnp.array(signals, float), jnp.array(spreads, float)

    def evaluate_wanted(self, scope: Scope, wanted: Array) -> tuple[Array, Array]:
        """Likewise from a whole `scope`, for rows in which most observables may be undefined."""
        scope, exprs = self._chosen(scope), [c.signal for c in self.channels]
        functions = {f"#signal {j}": x(scope) for j, x in enumerate(exprs) if callable(x)}
        exprs = [f"#signal {j}" if callable(x) else x for j, x in enumerate(exprs)]
        exprs += [c.spread for c in self.channels]
        values = stack_wanted(exprs, scope.with_known(functions), jnp.tile(wanted, 2))
        return values[: len(wanted)], values[len(wanted) :]

    def _chosen(self, scope: Scope) -> Scope:
        """With each of the `choices` in the place of the number that says which it is."""
        if not self.choices:
            return scope
        names, options = zip(*self.choices, strict=True)
        counts = np.array(list(map(len, options)))
        places = jnp.clip(stack_values(names, scope).astype(int), 0, counts - 1)
        values = stack_values([x for own in options for x in own], scope)
        return scope.with_known(Named(names, values[counts.cumsum() - counts + places]))

    def sample(
        self, runs: Ensemble | Solution, *, key: PRNGKeyArray, net: Network | None = None
    ) -> Data:
        """Synthetic data: an individual for each simulated run, or one from the rate equations.

        Observables read each run's own parameters and inputs at each time, and its species and
        formulas in the units of the result. A `net` stands in for the network of the runs.
        """
        if not isinstance(runs, Ensemble | Solution) or runs.ts is None:
            raise ModelError("sample takes the result of simulate or ode, with output times")
        values = _draw_all(self, runs.ts, runs.values, runs.readouts, net, as_key(key))
        if not is_traced(values):
            for name, column in zip(
                self.names, np.moveaxis(np.asarray(values), -1, 0), strict=True
            ):
                if not np.isfinite(column).all():
                    raise ModelError(
                        f"{name} cannot be drawn: an sd and a Poisson mean must not be negative, a "
                        "log-normal signal must be positive, and a number of trials must be whole"
                    )
        return Data(runs.ts, Named(self.names, values), replicates=True)

    def __repr__(self) -> str:
        def line(c: Channel) -> str:
            signal = "<function>" if callable(c.signal) else format_expression(c.signal)
            option = _SPREAD[c.noise]
            spread = f", {option}={format_expression(c.spread)}" if option else ""
            return f"{c.name} ~ {c.noise}({signal}{spread})"

        choices = (f"{k}: one of {listing(map(format_expression, x))}" for k, x in self.choices)
        return "\n".join([*map(line, self.channels), *choices, f"parameters: {self.parameters!r}"])


def _for_each(given: Any, names: list[str], kind: str = "observable") -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    for name in given.keys() - {*names}:
        raise unknown_name(name, names, kind)
    return dict(given)


def _checked(channels: tuple[Channel, ...], values: Mapping[str, Any]) -> Named:
    for name, value in values.items():
        if not isinstance(value, numbers.Real | np.ndarray | jax.Array) or getattr(
            value, "ndim", 0
        ):
            raise ModelError(
                f"{name} must be one number, not {value!r}: put values that differ from point to "
                "point in a column of the data"
            )
        if is_traced(value):
            continue
        if not np.isfinite(float(value)):
            raise ModelError(f"{name} must be finite, not {value}")
        for channel in (c for c in channels if c.spread == name):
            if float(value) < 0 or (channel.noise == "binomial" and float(value) > 1):
                limits = "between 0 and 1" if channel.noise == "binomial" else "zero or more"
                raise ModelError(f"{name} must be {limits}, not {value}")
    if is_traced(values):
        return Named(tuple(values), jnp.array(list(values.values()), float))
    return Named(tuple(values), jax.device_put(np.array(list(values.values()), float)))


@jit
def _draw_all(
    observation: Observation,
    ts: Array,
    paths: Named,
    own: Readouts,
    net: Network | None,
    key: PRNGKeyArray,
) -> Float[Array, "*runs times observables"]:
    readouts = own if net is None else Readouts.of(net.kinetics(), ts, own.parameters)

    def point(key: PRNGKeyArray, values: Named, changing: dict[str, Any]) -> Array:
        scope = dataclasses.replace(readouts, **changing).scope(values)
        for name in (name for channel in observation.channels for name in channel.reads):
            if name not in observation.parameters and name not in scope:
                raise ModelError(
                    f"sample has no value for {name}: give it in sd= or parameters=, or, if it is "
                    "one of the network's, keep= it or pass net="
                )
        return observation.measurement.draw(key, *observation.evaluate(scope))

    def run(number: ArrayLike, path: Named, changing: dict[str, Any]) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, number), len(ts))
        return jax.vmap(point)(keys, path, changing)

    points = paths.array.shape[:-1]
    changing = {"clock": readouts.clock, "parameters": dict(own.parameters)}
    changing = jax.tree.map(lambda x: jnp.broadcast_to(x, points), changing)
    changing["unconverted"] = own.unconverted
    if len(points) == 1:
        return run(0, paths, changing)
    return jax.vmap(run)(jnp.arange(points[0]), paths, changing)
