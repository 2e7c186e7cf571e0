"""The expected Fisher information of a planned experiment."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, SolveError, listing
from mesokin.inference.intervals.combinations import combination_note, determined_products
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.experiment import Experiment
from mesokin.inference.likelihoods.likelihood import Experiments, Likelihood
from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.inference.objective import set_up
from mesokin.inference.optimisers.curvature import whitening
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import as_data
from mesokin.process.arguments import Sampling, as_count, as_key, as_times
from mesokin.process.population import Start
from mesokin.process.state_space import StateSpace
from mesokin.process.status import Status
from mesokin.results import plots, tables
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# A parameter whose logarithm has a larger sd is undetermined.
_LARGEST_SD = 3.0
# A direction without information is given this much, which makes its sd far larger than that.
_FLAT = 1e-6


class Information(Result):
    """What an experiment would tell of the parameters, if they have these values.

    Attributes:
        matrix: The Fisher information, in the order and the units of `parameters`.
        stderr: The smallest standard errors possible. An undetermined parameter's is infinite.
        combinations: The products of undetermined parameters that would be determined.
    """

    parameters: Named
    matrix: Float[Array, "names names"]
    stderr: Named
    status: Int[Array, ""]
    undetermined: tuple[str, ...] = eqx.field(static=True)
    combinations: tuple[str, ...] = eqx.field(static=True)

    @property
    def relative(self) -> Named:
        """Each standard error over its parameter's size."""
        return self.stderr.like(jax.device_put(np.divide(self.stderr, np.abs(self.parameters))))

    def _title(self) -> str:
        return "Expected Fisher information"

    def _table(self) -> "pd.DataFrame":
        columns = {"value": self.parameters, "stderr": self.stderr, "relative": self.relative}
        return tables.statistics(None, columns)

    def _notes(self) -> list[str]:
        names = self.undetermined
        notes = [f"The data would not determine {listing(names)}."] if names else []
        return notes + combination_note(self.combinations)

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars of the relative standard errors, by default of the determined parameters."""
        names = plots.chosen(names, [k for k in self.parameters if k not in self.undetermined])
        return plots.bars(self.relative.select(names), ax, "relative standard error", style)


def fisher_information(
    net: Network | StateSpace,
    observation: Observation | None,
    design: "ArrayLike | Experiments",
    *,
    free: Iterable[str] | str,
    method: Any = None,
    n: int = 1,
    key: PRNGKeyArray | None = None,
    start: Start = None,
    sampling: Sampling | None = None,
    inputs: Mapping[str, str] | None = None,
    process_noise: Any = None,
    substeps: Any = None,
) -> Information:
    """The information that data would hold if the model's own values were true.

    ```python
    fisher_information(net, seen, ts, n=200, free=["k", "g"], method=MasterEquation()).stderr["k"]
    ```

    Args:
        design: The times of measurement, or data as `fit` takes them, whose values are ignored.
        n: How often the design is repeated: for times alone, the cells that are measured at each.
        key: For the simulations that time courses and noisy counts need. By default it is fixed.

    The other arguments are those of `fit`.
    """
    options = LikelihoodOptions(method, start, inputs, process_noise, substeps, sampling)
    n = as_count(n)
    likelihood, transform = set_up(net, observation, _planned(design, observation), options, free)
    key = jax.random.key(0) if key is None else as_key(key)
    matrix = n * np.asarray(_information(likelihood, transform, transform.start, key))
    if not np.isfinite(matrix).all():
        likelihood(key=key)  # Raises if a solve failed.
        raise SolveError(
            "the information is not finite: a parameter has no derivative, or an sd is 0"
        )
    basis, named = whitening(matrix, np.ones(len(matrix), bool), _FLAT), slice(len(transform.names))
    covariance, slopes = basis @ basis.T, transform.slopes(transform.start)
    sd = np.sqrt(np.diag(covariance))[named]
    undetermined = tuple(k for k, x in zip(transform.names, sd, strict=True) if x > _LARGEST_SD)
    return Information(
        Named(transform.names, transform.scalars(transform.start)),
        jax.device_put(matrix[named, named] / np.outer(slopes, slopes)),
        Named(transform.names, jax.device_put(np.where(sd > _LARGEST_SD, np.inf, sd * slopes))),
        jnp.int32(Status.OK),
        undetermined,
        tuple(determined_products(transform, covariance, undetermined)),
    )


def _planned(design: Any, observation: Observation | None) -> Any:
    """The design with empty data in place of times."""
    design = as_data(design)
    if isinstance(design, Data | Statistics):
        return design
    if isinstance(design, Experiment):
        data = _planned(design.data, design.observation or observation)
        return dataclasses.replace(design, data=data)
    if isinstance(design, list | tuple) and any(
        isinstance(as_data(x), Data | Statistics | Experiment) for x in design
    ):
        return [_planned(x, observation) for x in design]
    if not isinstance(observation, Observation):
        raise ModelError("a design of times needs an Observation")
    ts = as_times(np.asarray(design))
    return Data(ts, dict.fromkeys(observation.names, np.full(len(ts), np.nan)))


@jit
def _information(likelihood: Likelihood, transform: Any, x: Array, key: PRNGKeyArray) -> Array:
    def root(x: Array) -> Array:
        values, keys = transform.values(x), jax.random.split(key, len(likelihood.conditions))
        pairs = zip(likelihood.conditions, keys, strict=True)
        return jnp.concatenate([each.root(values, key) for each, key in pairs])

    jacobian = jax.jacfwd(root)(x)
    return jacobian.T @ jacobian
