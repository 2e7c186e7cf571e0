"""Which column of the data stands behind each name of a model and an observation."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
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
    for name, options in observation.choices:
        if name in own:
            raise ModelError(f"{name} is a name of both the model and the observation: rename one")
        known = (*parameters, *observation.parameters)
        for option in (x for x in options if isinstance(x, str) and x not in known):
            raise unknown_name(option, known, f"choice of {name},")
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


def _column(data: Data, name: str, role: str) -> str:
    column = data.find(name)
    if column is None:
        raise ModelError(
            f"the data have no column for {role} {name}, only {listing(data.columns, 6)}: use a "
            f"column's name or, if each is a cell, read them with observable={name!r}"
        )
    data.values.position(column)
    return column


def column_input(ts: Float[Array, " times"], values: Float[Array, " times"], kind: str) -> Input:
    """A column as an input. A missing value is bridged from the present ones."""
    present = ~jnp.isnan(values) & ~jnp.isnan(ts)
    # Each gap repeats the knot before it, which changes neither kind of input.
    knots = lax.cummax(jnp.where(present, jnp.arange(len(ts)), jnp.argmax(present)))
    return Input(ts[knots], values[knots], "step" if kind == "step" else "linear")
