"""What the user asked to have estimated. A result keeps it, so that it can be saved."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.experiment import Experiment
from mesokin.inference.likelihoods.likelihood import Experiments
from mesokin.inference.objective import Objective, set_up
from mesokin.inference.transform import ParameterTransform
from mesokin.observation.tables.read import as_data


class InferenceProblem(NamedTuple):
    """The arguments that `fit` and `posterior` share."""

    model: Any
    observation: Any
    data: Experiments
    options: LikelihoodOptions
    free: Any
    bounds: Any = None
    priors: Any = None

    def frozen(self) -> Self:
        """With tables read and containers copied, so that the user's later edits leave it alone."""
        options = self.options._replace(
            start=_copied(self.options.start), inputs=_copied(self.options.inputs)
        )
        several = isinstance(self.free, Iterable) and not isinstance(self.free, str | Mapping)
        return self._replace(
            data=_frozen(self.data),
            options=options,
            free=list(self.free) if several else self.free,
            bounds=_copied(self.bounds),
            priors=_copied(self.priors),
        )

    def objective(self, coordinates: type[ParameterTransform] = ParameterTransform) -> Objective:
        """With its choices made at the model's own values."""
        return Objective(*set_up(*self, coordinates=coordinates))


def _copied(given: Any) -> Any:
    return dict(given) if isinstance(given, Mapping) else given


def _frozen(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_frozen(each) for each in data]
    if not isinstance(data, Experiment):
        return as_data(data)
    mappings = {name: _copied(getattr(data, name)) for name in ("conditions", "start", "before")}
    periods = copy.deepcopy(data.periods)
    return dataclasses.replace(data, data=as_data(data.data), periods=periods, **mappings)
