"""What the user says of an experiment, and the names that it can give values to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx

from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.network.network import Network
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import parameters_of
from mesokin.process.arguments import Sampling
from mesokin.process.population import Start

if TYPE_CHECKING:
    import pandas as pd

# The name under which the arrays of all rate functions are free.
WEIGHTS = "weights"
Values = Mapping[str, Any]
Periods = Mapping[float, Values]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Data with conditions of their own. The experiments in a list share all other parameters.

    Args:
        data: The measurements.
        conditions: Parameters and initial values that differ here: numbers, inputs, or expressions
            in other parameters. They stay as given even if their name is free.
        observation: What was measured, if it differs.
        start: Where cells start, if it differs.
        before: The conditions until t = 0, under which cells had become stationary.
        sampling: Which dividing cells were measured, if it differs.
        periods: For the rate equations, the changes at each time, as in
            `{0: {"dose": 1}, 10: {"dose": 0, "P": "P / 2"}}`. The first time is the start, and a
            period from `-inf` lasts until nothing moves. A list has those of each individual.
    """

    data: "Data | pd.DataFrame | Statistics"
    conditions: Mapping[str, Any] | None = None
    _: dataclasses.KW_ONLY
    observation: Observation | None = None
    start: Start = None
    before: Mapping[str, Any] | None = None
    sampling: Sampling | None = None
    periods: Periods | Sequence[Periods] | None = None


def settable(owner: Any) -> tuple[str, ...]:
    """The names of a model or an observation that can be given a value."""
    if owner is None:
        return ()
    if isinstance(owner, Observation):
        return owner.parameters.names
    if not isinstance(owner, Network):
        return parameters_of(owner)
    names = (*parameters_of(owner), *owner.species, "volume")
    return (*names, WEIGHTS) if owner.modules and WEIGHTS not in names else names


def with_values(owner: Any, values: Values, held: tuple[str, ...] = ()) -> Any:
    """A model or an observation with those of the `values` that are its own and not `held`."""
    names = set(settable(owner)).difference(held)
    own = {name: value for name, value in values.items() if name in names}
    if WEIGHTS in own and isinstance(own[WEIGHTS], tuple):
        owner = eqx.tree_at(lambda net: net.modules, owner, own.pop(WEIGHTS))
    return owner.set(own) if own else owner
