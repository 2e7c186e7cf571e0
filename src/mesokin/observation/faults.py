"""What makes data unusable with an observation, and where in them it is."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mesokin.errors import ModelError
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.measurement import LAPLACE, LOGGED
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import Wiring


def data_faults(
    observation: Observation, data: Data, wiring: Wiring, averages: bool = False
) -> list[tuple[Any, str]]:
    """Each way in which the data can be unusable: a mask of where they are, and the cause.

    Args:
        averages: Whether they are for the rate equations, which take more than other methods do.
    """
    for channel in (c for c in observation.channels if c.noise in LAPLACE and not averages):
        raise ModelError(f"Laplace noise on {channel.name} needs method=RateEquations()")
    xp = jnp if is_traced(data) else np
    ts, table = xp.asarray(data.ts), xp.asarray(data.values.array)
    columns = {name: table[..., i] for i, name in enumerate(data.columns)}
    gaps = xp.diff(xp.minimum(ts, 1e300), axis=-1, prepend=-np.inf)
    faults: list[tuple[Any, str]] = [(gaps < 0, "the times are out of order")]
    if not averages:
        cause = 'only RateEquations() takes such a time: for cells at rest, use start="stationary"'
        faults.append((xp.isinf(ts), cause))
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
        if channel.noise in LOGGED:
            kind = "log-Laplace" if channel.noise in LAPLACE else "log-normal"
            faults.append((y <= 0, f"{name} has {kind} noise, so it must be positive"))
        if channel.counts:
            faults.append(((y < 0) | (y > xp.floor(y)), f"{name} must be a count: 0, 1, 2, ..."))
        for read, source in wiring.covariates:
            if read in channel.reads:
                lacking = ~xp.isnan(y) & ~xp.isfinite(columns[source])
                faults.append((lacking, f"{name} has a value but {source} has none"))
            if read == channel.spread:
                faults.append((columns[source] < 0, f"{source} is negative"))
    for name, options in observation.choices:
        which = columns[dict(wiring.covariates)[name]]
        stray = (which < 0) | (which >= len(options)) | (which > xp.floor(which))
        faults.append((stray, f"{name} must be a whole number from 0 to {len(options) - 1}"))
    for _, column in wiring.inputs:
        empty = xp.isnan(columns[column]).all(axis=-1, keepdims=True)
        faults.append((empty, f"the input {column} has no values"))
    return faults


def require_usable_data(
    observation: Observation, data: Data, wiring: Wiring, averages: bool = False
) -> None:
    """Raise for the first fault in concrete data, and say where it is."""
    for mask, cause in [] if is_traced(data) else data_faults(observation, data, wiring, averages):
        if mask.any():
            raise ModelError(f"{locate(data, tuple(np.argwhere(mask)[0]))}, {cause}")


def locate(data: Data, place: tuple[int, ...]) -> str:
    """How a message refers to one row of the data."""
    who = "" if data.individuals is None else f" of individual {data.individuals[place[0]]}"
    return f"at t = {np.asarray(data.ts)[place]:g}{who}"
