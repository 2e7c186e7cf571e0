"""The log-likelihood of any data, as a pure JAX function of named values."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError, unknown_name
from mesokin.filtering.gradients import unless_failed
from mesokin.inference.likelihoods.condition import Condition, LikelihoodOptions
from mesokin.inference.likelihoods.experiment import Experiment, Values
from mesokin.inference.likelihoods.mixed.posing import condition_of
from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.inference.likelihoods.term import LikelihoodTerm, Outcome
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import inputs_note
from mesokin.process.arguments import Sampling, as_key
from mesokin.process.population import Start
from mesokin.process.state_space import StateSpace
from mesokin.process.status import Status, first_failure, raise_if_concrete
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

_One: TypeAlias = "Data | pd.DataFrame | Statistics | Experiment"
Experiments: TypeAlias = "_One | Sequence[_One]"


class Likelihood(eqx.Module):
    """A log-likelihood, called with a mapping of the values that differ from the model's own.

    It composes with `jit`, `grad` and `vmap`, under which a failed solve gives −∞ and a NaN
    gradient. Where the data were a list, `residuals` and `sample` give a list.
    """

    conditions: tuple[Condition, ...]
    listed: bool = eqx.field(static=True)

    # `jax.jit` looks a function up by its hash, which arrays do not have.
    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]

    @property
    def approximate(self) -> bool:
        """Whether it takes the network's noise for Gaussian."""
        return any(condition.term.approximate for condition in self.conditions)

    @property
    def random(self) -> bool:
        """Whether it is a particle filter's estimate, which needs a key."""
        return self.conditions[0].term.random

    @property
    def rugged(self) -> bool:
        """Whether it can jump between values for which no choices were made."""
        return any(condition.rugged for condition in self.conditions)

    @property
    def title(self) -> str:
        return self.conditions[0].term.title

    @property
    def names(self) -> list[str]:
        """Those that can be given values."""
        return sorted({name for condition in self.conditions for name in condition.names})

    def __call__(
        self, values: Values | None = None, /, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, ""]:
        value, status = _evaluate(self.unlabelled(), self._checked(values), self._key(key))
        raise_if_concrete(status, value)
        return value

    def residuals(self, values: Values | None = None, /, *, key: PRNGKeyArray | None = None) -> Any:
        """The data less their prediction in standard deviations, by observable or statistic."""
        return self._each(_residuals, values, self._key(key))

    def sample(self, values: Values | None = None, /, *, key: PRNGKeyArray) -> Any:
        """Simulated data with the times, cells, inputs and missing values of the real ones."""
        return self._each(_sample, values, as_key(key))

    def chosen(self, values: Values | None = None, /) -> Self:
        """With sub-steps or states that suffice at these concrete values."""
        known = concrete(self._checked(values))
        if known is None:
            raise ModelError(
                "a likelihood makes its choices from concrete values: build it outside jit"
            )
        return self._choosing(lambda condition: condition.chosen(known))

    def for_search(self) -> Self:
        """With the choices that a search needs at its start."""
        return self._choosing(lambda condition: condition.for_search())

    def _choosing(self, choose: Callable[[Condition], Condition]) -> Self:
        pairs = zip(self.conditions, self.unlabelled().conditions, strict=True)
        chosen = (_with_term(choose(x), data=own.term.data) for own, x in pairs)
        return dataclasses.replace(self, conditions=tuple(chosen))

    def review(self, values: Values, key: PRNGKeyArray | None) -> None:
        """Warn of any approximation that is poor at these concrete values."""
        for condition in self.conditions:
            condition.review(values, key)

    def evaluate(self, values: Values, key: PRNGKeyArray | None, checking: Any = None) -> Outcome:
        """The status, and a log-likelihood that may be finite although that is not OK.

        Args:
            checking: Whether to find the residuals too. They come stacked, by the numbers of their
                conditions.
        """
        key = jax.random.key(0) if key is None else key
        alike: dict[Any, list[int]] = {}
        for number, condition in enumerate(self.conditions):
            leaves, structure = jax.tree.flatten(condition)
            alike.setdefault((structure, *map(jnp.shape, leaves)), []).append(number)
        outcomes = [
            _together(
                [self.conditions[k] for k in numbers], values, jax.random.fold_in(key, i), checking
            )
            for i, numbers in enumerate(alike.values())
        ]
        status = first_failure(*(outcome.status for outcome in outcomes))
        total = jnp.stack([outcome.log_likelihood for outcome in outcomes]).sum()
        pointwise = tuple(x for outcome in outcomes for x in outcome.pointwise)
        roots = tuple(x for outcome in outcomes for x in outcome.roots)
        residuals = {tuple(k): x.residuals for k, x in zip(alike.values(), outcomes, strict=True)}
        return Outcome(total, status, pointwise, roots, residuals)

    def unlabelled(self) -> Self:
        """Without the individuals' labels, which would call for a compilation of their own."""

        def numbered(x: Any) -> Any:
            if not isinstance(x, Data) or x.individuals is None:
                return x
            x = copy.copy(x)
            object.__setattr__(x, "individuals", tuple(range(len(x.ts))))
            return x

        return jax.tree.map(numbered, self, is_leaf=lambda x: isinstance(x, Data))

    def padded(self) -> Self:
        """Unlabelled and with data of round sizes, unless particles make each row costly."""
        return self.unlabelled()._with_terms(lambda term: term if term.random else term.padded())

    def flexible(self) -> Self:
        """The same for forward mode alone, where new choices may need no new compilation."""
        return self._with_terms(lambda term: term.flexible())

    def parts(self, count: int) -> list[Self]:
        """So many that share its cells between them, or else itself."""
        parts = [tuple(x.part(i, count) for x in self.conditions) for i in range(count)]
        if any(x is None for x in parts[0]):
            return [self]
        return [dataclasses.replace(self, conditions=conditions) for conditions in parts]

    def _with_terms(self, change: Callable[[LikelihoodTerm], LikelihoodTerm]) -> Self:
        conditions = (dataclasses.replace(x, term=change(x.term)) for x in self.conditions)
        return dataclasses.replace(self, conditions=tuple(conditions))

    def notes(self) -> list[str]:
        """What a summary must say of how the data were read."""
        notes = inputs_note(pair for x in self.conditions for pair in x.term.wiring.inputs)
        if any(isinstance(x.rule.start, Result) for x in self.conditions):
            notes += ['The start stayed as given: start="stationary" would follow the parameters.']
        return notes + list(dict.fromkeys(note for x in self.conditions for note in x.notes()))

    def _checked(self, values: Values | None) -> dict[str, Any]:
        if not isinstance(values, Mapping | None):
            raise ModelError(
                f'expected a mapping such as {{"k": 2.0}}, not {type(values).__name__}'
            )
        for name in (values or {}).keys() - {*self.names}:
            raise unknown_name(name, self.names, "parameter")
        return jax.tree.map(_as_float, dict(values or {}))

    def _key(self, key: PRNGKeyArray | None) -> PRNGKeyArray | None:
        return as_key(key) if self.random else None

    def _each(self, function: Any, values: Values | None, key: PRNGKeyArray | None) -> Any:
        values = self._checked(values)
        keys = (None if key is None else jax.random.fold_in(key, i) for i in itertools.count())
        found = [function(x, values, next(keys)) for x in self.conditions]
        if not is_traced(found) and any(np.isnan(x).any() for x in jax.tree.leaves(found)):
            self(values, key=key)  # Raises if the cause is a failed solve, not a missing value.
        return found if self.listed else found[0]

    def __repr__(self) -> str:
        return (
            f"<Likelihood of {len(self.conditions)} experiment{'s' * (len(self.conditions) > 1)}>"
        )


def _as_float(value: Any) -> Any:
    return jnp.asarray(value, float) if is_traced(value) else np.asarray(value, float)


def _with_term(condition: Condition, **fields: Any) -> Condition:
    return dataclasses.replace(condition, term=dataclasses.replace(condition.term, **fields))


def _together(
    conditions: list[Condition], values: Values, key: PRNGKeyArray, checking: Any
) -> Outcome:
    """Conditions of one shape share a loop, and so the time that it takes to compile."""
    if len(conditions) == 1:
        only = conditions[0].evaluate(values, key, checking)
        return only._replace(residuals=jax.tree.map(lambda x: x[None], only.residuals))
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *conditions)
    keys = jax.random.split(key, len(conditions))
    each = lax.map(lambda x: x[0].evaluate(values, x[1], checking), (stacked, keys))
    pointwise = tuple(x.reshape(-1, x.shape[-1]) for x in each.pointwise)
    status = each.status[jnp.argmax(each.status != Status.OK)]
    return Outcome(each.log_likelihood.sum(), status, pointwise, each.roots, each.residuals)


@jit
def _evaluate(likelihood: Likelihood, values: Values, key: Any) -> tuple[Array, Array]:
    """The log-likelihood, and the status. Impossible data are an answer and no failure."""
    value, status, *_ = likelihood.evaluate(values, key)
    value = unless_failed(value, status != Status.OK, values)
    return value, jnp.where(status == Status.IMPOSSIBLE_DATA, Status.OK, status)


@jit
def _residuals(condition: Condition, values: Values, key: PRNGKeyArray) -> dict[str, Array]:
    return condition.residuals(values, key)


@jit
def _sample(condition: Condition, values: Values, key: PRNGKeyArray) -> Any:
    return condition.sample(values, key)


def likelihood(
    net: Network | StateSpace,
    observation: Observation | None,
    data: Experiments,
    *,
    method: Any = None,
    start: Start = None,
    sampling: Sampling | None = None,
    inputs: Mapping[str, str] | None = None,
    process_noise: Any = None,
    substeps: Any = None,
) -> Likelihood:
    """The log-likelihood that `fit` maximises, for your own optimiser or NumPyro model.

    ```python
    log_likelihood = likelihood(net, seen, data, method=EKF())
    jax.grad(log_likelihood)({"k": 2.0, "gain": 1.1})
    ```

    It takes the arguments of `fit`, and chooses sub-steps or states at the model's own values.
    """
    options = LikelihoodOptions(method, start, inputs, process_noise, substeps, sampling)
    return pose(net, observation, data, options).chosen()


def pose(model: Any, observation: Any, data: Experiments, options: LikelihoodOptions) -> Likelihood:
    """The checked likelihood, with its choices still to be made."""
    if concrete((model, observation)) is None:
        raise ModelError(
            "a fit or a likelihood makes choices from concrete values: call likelihood(...) "
            "outside jit and vmap, and use the function that it returns inside them"
        )
    conditions = tuple(condition_of(model, observation, x, options) for x in as_experiments(data))
    return Likelihood(conditions, listed=isinstance(data, list | tuple))


def as_experiments(data: Experiments) -> list[Experiment]:
    given: Any = data if isinstance(data, list | tuple) else [data]
    if not given:
        raise ModelError("the list of experiments is empty")
    return [x if isinstance(x, Experiment) else Experiment(x) for x in given]
