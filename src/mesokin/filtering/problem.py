"""A filtering problem as the user gave it, and how its names tie the data to the model."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.filtering.priors import Prior
from mesokin.network.network import Network
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.process.population import Population
from mesokin.process.state_space import StateSpace


class Wiring(NamedTuple):
    """The column of the data behind each name.

    Attributes:
        measured: The column of each observable.
        covariates: A name that an observable or its noise reads point by point, and its column.
        inputs: A parameter that follows a column, and that column.
        baseline: Whether some times are known to lie before t = 0.
    """

    measured: tuple[str, ...]
    covariates: tuple[tuple[str, str], ...]
    inputs: tuple[tuple[str, str], ...]
    baseline: bool


class Problem(eqx.Module):
    """Everything that a filter computes from."""

    model: Network | StateSpace
    observation: Observation
    data: Data
    key: PRNGKeyArray | None
    start: Population
    process_noise: Float[Array, "states states"] | None
    priors: tuple[Prior, ...]
    estimated: tuple[str, ...] = eqx.field(static=True)
    wiring: Wiring = eqx.field(static=True)

    @property
    def states(self) -> tuple[str, ...]:
        return self.model.species if isinstance(self.model, Network) else self.model.states

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names that results give, but for the observables."""
        own = self.model.structure.outputs if isinstance(self.model, Network) else self.states
        return (*own, *self.estimated)


def parameters_of(model: Network | StateSpace) -> tuple[str, ...]:
    """The names that can be estimated or follow a column."""
    if isinstance(model, StateSpace):
        return model.parameters.names
    structure = model.structure
    derived = (name for name in structure.derived if name not in (*structure.species, "volume"))
    return (*structure.parameters, *derived, *structure.inputs)


def wire(
    model: Network | StateSpace,
    observation: Observation,
    data: Data,
    inputs: Mapping[str, str] | None,
) -> Wiring:
    """Match names with columns. By default a parameter follows the column of its name, if any."""
    parameters = parameters_of(model)
    outputs = (*model.structure.outputs, "volume") if isinstance(model, Network) else model.states
    own = {*outputs, *parameters, "t"}
    for name in own.intersection(observation.parameters):
        raise ModelError(f"{name} is a name of both the model and the observation: rename one")
    measured = tuple(_column(data, name, "the observable") for name in observation.names)
    covariates = {}
    for channel in observation.channels:
        for name in (k for k in channel.reads if k not in own and k not in observation.parameters):
            if data.find(name) is None:
                if name in (f"{channel.name}_sd", f"{channel.name}_probability"):
                    option = name.rpartition("_")[2]
                    raise ModelError(
                        f"{channel.name} has no {option}: give {option}= to the Observation, "
                        f"or add the column {name} to the data"
                    )
                raise unknown_name(name, (*own, *observation.parameters, *data.columns))
            covariates[name] = _column(data, name, "the name")
    if inputs is None:
        inputs = _default_inputs(model, data, {*measured, *covariates.values(), *outputs})
    for name in inputs.keys() - {*parameters}:
        raise unknown_name(name, parameters, "parameter in inputs=,")
    bound = tuple((name, _column(data, column, "the input")) for name, column in inputs.items())
    baseline = not is_traced(data.ts) and bool(np.any(np.asarray(data.ts) < 0))
    return Wiring(measured, tuple(covariates.items()), bound, baseline)


def _default_inputs(model: Network | StateSpace, data: Data, taken: set[str]) -> dict[str, str]:
    """The columns that have a parameter's name, and are not `taken` as something else."""
    parameters, inputs = parameters_of(model), {}
    reactions = model.structure.reactions if isinstance(model, Network) else ()
    constants = [reaction.rate for reaction in reactions if reaction.mass_action]
    for name in parameters:
        column = data.find(name)
        if column is None or column in taken or (column != name and column in parameters):
            continue
        if column == name or name in getattr(model, "inputs", ()):
            inputs[name] = column
        # G is not the rate constant g, but U may be the input u, and Dose the dose.
        elif len(name) > 1 or name not in constants:
            raise ModelError(
                f"the column {column} and the parameter {name} differ only in letter case: pass "
                f'inputs={{"{name}": "{column}"}} if it follows that column, or else inputs={{}}'
            )
    return inputs


def inputs_note(inputs: Iterable[tuple[str, str]]) -> list[str]:
    """The line of a summary that names the parameters which follow a column."""
    names = [k if k == column else f"{k} (column {column})" for k, column in dict.fromkeys(inputs)]
    return [f"Inputs from the data: {', '.join(names)}."] if names else []


def as_data(data: Any) -> Any:
    """A DataFrame as `read_data` reads it, and anything else as it is."""
    if isinstance(data, Data):
        return data
    import pandas as pd

    from mesokin.observation.tables.read import read_data

    return read_data(data) if isinstance(data, pd.DataFrame) else data


def _column(data: Data, name: str, role: str) -> str:
    column = data.find(name)
    if column is None:
        raise ModelError(
            f"the data have no column for {role} {name}, only {listing(data.columns, 6)}: use a "
            f"column's name or, if each is a cell, read them with observable={name!r}"
        )
    data.values.position(column)
    return column


def data_faults(observation: Observation, data: Data, wiring: Wiring) -> list[tuple[Any, str]]:
    """Each way in which the data can be unusable: a mask of where they are, and the cause."""
    xp = jnp if is_traced(data) else np
    ts, table = xp.asarray(data.ts), xp.asarray(data.values.array)
    columns = {name: table[..., i] for i, name in enumerate(data.columns)}
    gaps = xp.diff(ts, axis=-1, prepend=-np.inf)
    faults: list[tuple[Any, str]] = [(gaps < 0, "the times are out of order")]
    if not wiring.baseline:
        faults.append((ts < 0, "times before 0 must be concrete"))
    if not data.replicates:
        cause = (
            "a time is repeated: if the rows are different cells, name their column with cell= in "
            "read_data; if they measure one state several times, pass replicates=True there"
        )
        faults.append((gaps == 0, cause))
    for channel, column in zip(observation.channels, wiring.measured, strict=True):
        y, name = columns[column], channel.name
        faults.append((xp.isinf(y), f"{name} is infinite"))
        if channel.noise == "lognormal":
            faults.append((y <= 0, f"{name} has log-normal noise, so it must be positive"))
        if channel.counts:
            faults.append(((y < 0) | (y > xp.floor(y)), f"{name} must be a count: 0, 1, 2, ..."))
        for read, source in wiring.covariates:
            if read in channel.reads:
                lacking = ~xp.isnan(y) & ~xp.isfinite(columns[source])
                faults.append((lacking, f"{name} has a value but {source} has none"))
            if read == channel.spread:
                faults.append((columns[source] < 0, f"{source} is negative"))
    for _, column in wiring.inputs:
        empty = xp.isnan(columns[column]).all(axis=-1, keepdims=True)
        faults.append((empty, f"the input {column} has no values"))
    return faults


def require_usable_data(observation: Observation, data: Data, wiring: Wiring) -> None:
    """Raise for the first fault in concrete data, and say where it is."""
    for mask, cause in [] if is_traced(data) else data_faults(observation, data, wiring):
        if mask.any():
            raise ModelError(f"{locate(data, tuple(np.argwhere(mask)[0]))}, {cause}")


def locate(data: Data, place: tuple[int, ...]) -> str:
    """How a message refers to one row of the data."""
    who = "" if data.individuals is None else f" of individual {data.individuals[place[0]]}"
    return f"at t = {np.asarray(data.ts)[place]:g}{who}"
