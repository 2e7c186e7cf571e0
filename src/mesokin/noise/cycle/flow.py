"""The mean and covariance equations, with the response of the mean to where it started."""

import equinox as eqx

from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.tangents import TangentFlow
from mesokin.noise.flow import NoiseFlow
from mesokin.noise.reduction import Reduction
from mesokin.noise.sources.weights import Weights


class ResponseFlow(TangentFlow):
    """A `NoiseFlow`, and then its tangents."""

    reduction: Reduction = eqx.field(static=True)
    weights: Weights | None

    @property
    def own(self) -> NoiseFlow:
        return NoiseFlow(self.kinetics, self.reduction, self.weights)

    @property
    def mean(self) -> RateFlow:
        return self.own.mean
