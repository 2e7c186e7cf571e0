"""One experiment: what the user says of it, and the form that a likelihood computes with."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning
from mesokin.inference.likelihoods.forward import ForwardModel
from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.inference.likelihoods.term import LikelihoodTerm, Outcome, Setting
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import parameters_of
from mesokin.process.population import Start
from mesokin.process.status import Status, first_failure
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

# The name under which the arrays of all rate functions are free.
WEIGHTS = "weights"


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
    """

    data: "Data | pd.DataFrame | Statistics"
    conditions: Mapping[str, Any] | None = None
    _: dataclasses.KW_ONLY
    observation: Observation | None = None
    start: Start = None
    before: Mapping[str, Any] | None = None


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


def assigned(owner: Any, values: Mapping[str, Any], held: tuple[str, ...] = ()) -> Any:
    """A model or an observation with those of the `values` that are its own and not `held`."""
    names = set(settable(owner)).difference(held)
    own = {name: value for name, value in values.items() if name in names}
    if WEIGHTS in own and isinstance(own[WEIGHTS], tuple):
        owner = eqx.tree_at(lambda net: net.modules, owner, own.pop(WEIGHTS))
    return owner.set(own) if own else owner


class PreEquilibration(eqx.Module):
    """The network as it was until t = 0, whose stationary distribution is the start.

    Attributes:
        stepped: The parameters that step from their values here at t = 0, if data precede it.
    """

    net: Network
    forward: ForwardModel
    held: tuple[str, ...] = eqx.field(static=True)
    stepped: tuple[str, ...] = eqx.field(static=True)

    def at(self, values: Mapping[str, Any]) -> tuple[Network, None, None]:
        return assigned(self.net, values, self.held), None, None

    def preceding(self, model: Network, values: Mapping[str, Any]) -> Network:
        """The `model`, with the conditions that held before t = 0."""
        before, ts = self.at(values)[0], jnp.array([-1.0, 0.0])
        steps = {k: Input(ts, jnp.stack([before[k], model[k]]), "step") for k in self.stepped}
        return model.set(steps) if steps else model


class Condition(eqx.Module):
    """An experiment under its conditions, whose names are `held`.

    Attributes:
        start: A fixed start, or the `Rest` that it is the stationary distribution of.
        find_start: Instead, the user's function from the model to its start.
    """

    term: LikelihoodTerm
    model: Any
    observation: Observation | None
    start: Any
    find_start: Callable[[Any], Start] | None = eqx.field(static=True)
    held: tuple[str, ...] = eqx.field(static=True)

    @property
    def names(self) -> set[str]:
        """Those that values can be given for."""
        return {*settable(self.model), *settable(self.observation)}.difference(self.held)

    def setting(self, values: Mapping[str, Any]) -> Setting:
        model, start = assigned(self.model, values, self.held), self.start
        if self.find_start is not None:
            start = self.find_start(model)
        elif isinstance(start, PreEquilibration):
            model, start = start.preceding(model, values), start.forward.solve(*start.at(values))
        return Setting(model, assigned(self.observation, values, self.held), start)

    def chosen(self, values: Mapping[str, Any]) -> Self:
        condition, rest = self, self.start
        if isinstance(rest, PreEquilibration):
            rest = dataclasses.replace(rest, forward=rest.forward.chosen(*rest.at(values)))
            condition = dataclasses.replace(self, start=rest)
        with warnings.catch_warnings():
            # An approximation may well be poor at a guess: `review` judges it at the optimum.
            warnings.simplefilter("ignore", MesokinWarning)
            return dataclasses.replace(
                condition, term=condition.term.chosen(condition.setting(values))
            )

    def review(self, values: Mapping[str, Any], key: PRNGKeyArray) -> None:
        if isinstance(self.start, PreEquilibration):
            self.start.forward.review(*self.start.at(values))
        self.term.review(self.setting(values), key)

    def evaluate(self, values: Mapping[str, Any], key: PRNGKeyArray) -> Outcome:
        setting = self.setting(values)
        value, status, terms = self.term.evaluate(setting, key)
        return Outcome(
            value,
            first_failure(
                setting.start.status if isinstance(setting.start, Result) else Status.OK,
                status,
                (~(value < jnp.inf), Status.NOT_FINITE),
                (value == -jnp.inf, Status.IMPOSSIBLE_DATA),
            ),
            terms,
        )
