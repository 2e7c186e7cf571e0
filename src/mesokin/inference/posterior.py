"""Sampling a posterior: the one call, and its draws with their diagnostics."""

import itertools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError, listing
from mesokin.inference import figures
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.experiment import WEIGHTS, settable
from mesokin.inference.likelihoods.likelihood import Experiments, Likelihood
from mesokin.inference.objective import keys_from
from mesokin.inference.problem import InferenceProblem
from mesokin.inference.samplers.chains import MOST_FAILED, Chains
from mesokin.inference.samplers.metropolis import metropolis
from mesokin.inference.samplers.modes import find_modes
from mesokin.inference.samplers.nuts import nuts
from mesokin.inference.transform import ParameterTransform, Unconstrained
from mesokin.network.named import ByName, Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.observation.observables import Observation
from mesokin.process.arguments import Sampling, as_count, as_key
from mesokin.process.population import Start
from mesokin.process.state_space import StateSpace
from mesokin.process.status import Status
from mesokin.results import plots, tables
from mesokin.simulation.simulate import simulate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# The usual limit, at which the chains' means differ by a third of an sd.
_LARGEST_R_HAT = 1.05


class Posterior(ByName):
    """Index it by name for an array of shape (chains, draws).

    Attributes:
        draws: Those arrays.
        mean: By name, as are `sd`, the split `r_hat` and the effective sample size `ess`.
        interval: The central 95% of the draws, as `(low, high)` by name.
        sampler: `"NUTS"` or `"PMMH"`.
        divergences: The divergent transitions, or the proposals that needed more sub-steps.
        faults: What is wrong with the chains, if anything.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        likelihood: Likelihood,
        transform: ParameterTransform,
        chains: Chains,
        values: Any,
    ) -> None:
        from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

        self.problem, self.likelihood = problem, likelihood
        self._transform, self.chains = transform, chains
        x = chains.x[..., : len(transform.names)]
        self.draws = Named(transform.names, jax.device_get(values))
        self.mean, self.sd = (self.draws.like(f(values, axis=(0, 1))) for f in (np.mean, np.std))
        ends = np.quantile(values, [0.025, 0.975], axis=(0, 1)).T.tolist()
        self.interval = dict(zip(transform.names, map(tuple, ends), strict=True))
        with np.errstate(invalid="ignore", divide="ignore"):
            self.r_hat = self.draws.like(jax.device_put(split_gelman_rubin(x)))
            self.ess = self.draws.like(jax.device_put(effective_sample_size(x)))
        self.sampler = "PMMH" if likelihood.random else "NUTS"
        self.divergences = int(chains.failed.sum())
        self.acceptance = float(chains.acceptance.mean())

    @property
    def _by_name(self) -> Named:
        return self.draws

    @property
    def faults(self) -> list[str]:
        more, failure = "more", "diverged: narrow the priors"
        if self.likelihood.random:
            more, failure = "more particles,", "needed more sub-steps: raise substeps="
        faults = []
        if unmixed := listing(
            itertools.compress(self.r_hat, ~(np.asarray(self.r_hat) < _LARGEST_R_HAT))
        ):
            faults += [f"the chains disagree on {unmixed} (see r_hat): use {more} draws or warmup"]
        if self.chains.failed.mean() > MOST_FAILED:
            count = self.divergences
            faults += [f"part of the posterior may be missing, as {count} steps {failure}"]
        return faults

    @property
    def converged(self) -> bool:
        return not self.faults

    @property
    def status(self) -> Status:
        return Status.OK if self.converged else Status.NOT_CONVERGED

    @property
    def ok(self) -> bool:
        return self.converged

    def _some(self, key: PRNGKeyArray, n: int) -> np.ndarray:
        x = self.chains.x.reshape(-1, self.chains.x.shape[-1])
        return x[np.asarray(jax.random.randint(key, (as_count(n),), 0, len(x)))]

    def predictive(self, *, key: PRNGKeyArray, n: int = 200) -> Any:
        """Replicates of the data, each at a random draw: by name, arrays with a first axis of n.

        For a list of experiments, a list of them.
        """
        first, second = jax.random.split(as_key(key))
        x = self._some(first, n)
        found = _replicates(self.likelihood, self._transform, x, jax.random.split(second, len(x)))
        return found if self.likelihood.listed else found[0]

    def simulate(self, ts: ArrayLike, *, key: PRNGKeyArray, n: int = 200, **options: Any) -> Any:
        """`mesokin.simulate`, with each run at a random draw."""
        if (
            not isinstance(self.problem.model, Network)
            or self._transform.unknowns.weights is not None
        ):
            raise ModelError("simulate needs a network whose weights are fixed: use predictive")
        first, second = jax.random.split(as_key(key))
        values = self.draws.like(self._transform.scalars(self._some(first, n)))
        vary = {name: values[name] for name in values if name in settable(self.problem.model)}
        return simulate(self.problem.model, ts, key=second, n=n, vary=vary, **options)

    def to_arviz(self) -> Any:
        """ArviZ's own form of the draws. It needs the extra `mesokin[arviz]`."""
        import arviz

        chains, draws = self.chains, dict(self.draws)
        if self._transform.unknowns.weights is not None:
            draws[WEIGHTS] = chains.x[..., len(self.draws) :]  # pyright: ignore[reportArgumentType]
        statistics = {"lp": chains.log_density, "acceptance_rate": chains.acceptance}
        groups = {"posterior": draws, "sample_stats": {**statistics, "diverging": chains.failed}}
        from_dict: Any = arviz.from_dict
        return from_dict(**groups) if arviz.__version__.startswith("0.") else from_dict(groups)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each draw."""
        import pandas as pd

        chains, draws, names = self.draws.array.shape
        index = pd.MultiIndex.from_product([range(chains), range(draws)], names=["chain", "draw"])
        table = pd.DataFrame(self.draws.array.reshape(-1, names), index, pd.Index(self.draws.names))
        return tables.keeping_text(table)

    def summary(self) -> "pd.DataFrame":
        """A row for each parameter."""
        import pandas as pd

        low, high = np.reshape(list(self.interval.values()), (-1, 2)).T
        columns = {"mean": self.mean, "sd": self.sd, "low": low, "high": high}
        columns |= {"ess": self.ess, "r_hat": self.r_hat}
        table = {title: np.asarray(column) for title, column in columns.items()}
        return tables.keeping_text(pd.DataFrame(table, pd.Index(self.draws.names)))

    def plot(self, names: plots.Names = None) -> "Figure":
        """Draw each parameter's histogram, chain by chain."""
        names = plots.chosen(names, self.draws.names)
        return figures.marginals({name: np.asarray(self[name]) for name in names})

    def __repr__(self) -> str:
        chains, draws = self.chains.failed.shape
        title = self.likelihood.title
        return "\n".join([
            f"Posterior by {self.sampler} on the {title}: {chains} chains of {draws:,} draws",
            self.summary().to_string(float_format="{:.5g}".format),
            f"95% intervals. Acceptance {self.acceptance:.2f}, {self.divergences} divergences.",
            *self.likelihood.notes(),
            *(f"Warning: {fault}." for fault in self.faults),
        ])  # fmt: skip


@jit
def _replicates(
    likelihood: Likelihood, transform: ParameterTransform, x: Array, keys: PRNGKeyArray
) -> list[dict]:
    def one(draw: tuple[Array, PRNGKeyArray]) -> list[dict]:
        found = likelihood.sample(transform.values(draw[0]), key=draw[1])
        pairs = zip(likelihood.conditions, found if likelihood.listed else [found], strict=True)
        return [
            {name: data[name] for name in (c.observation.names if c.observation else data.values)}
            for c, data in pairs
        ]

    return lax.map(one, (jnp.asarray(x), keys))


def posterior(
    net: Network | StateSpace,
    observation: Observation | None,
    data: Experiments,
    *,
    priors: Mapping[str, Any],
    key: PRNGKeyArray,
    method: Any = None,
    start: Start = None,
    sampling: Sampling | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int = 4,
    inputs: Mapping[str, str] | None = None,
    process_noise: Any = None,
    substeps: Any = None,
) -> Posterior:
    """Draw from the posterior by NUTS or, for a particle filter, by particle marginal Metropolis.

    ```python
    found = posterior(net, seen, data, priors={"k": LogNormal(0, 1)}, method=EKF(), key=key)
    found["k"], found.interval["k"], found.r_hat["k"]
    ```

    Args:
        priors: The names to estimate, each with a NumPyro distribution or a range `(low, high)`.
        bounds: `(low, high)` for some names, at which their priors are cut off.
        draws: Of each chain: by default 500, or 2,500 for a particle filter.
        warmup: The steps of each chain before them: by default 300, or 750 for a particle filter.
        chains: Their number.

    The other arguments are those of `fit`.
    """
    if not isinstance(priors, Mapping):
        raise ModelError('priors= takes a prior for each name to estimate, such as {"k": (0.5, 2)}')
    keys = keys_from(as_key(key))
    options = LikelihoodOptions(method, start, inputs, process_noise, substeps, sampling)
    problem = InferenceProblem(
        net, observation, data, options, list(priors), bounds, priors
    ).frozen()
    objective = problem.objective(Unconstrained)
    likelihood, transform = objective.likelihood, objective.transform
    usual_warmup, usual_draws = (750, 2500) if likelihood.random else (300, 500)
    warmup = as_count(usual_warmup if warmup is None else warmup, "warmup")
    draws = as_count(usual_draws if draws is None else draws, "draws")
    chains = as_count(chains, "chains")
    if draws < 4:
        raise ModelError("R-hat needs at least 4 draws")
    if likelihood.random:
        found = metropolis(objective, chains, warmup, draws, keys)
    else:
        with objective.showing("finding the modes"):
            modes = find_modes(objective, keys)
        objective = objective.branch(lenient=False)
        found = nuts(objective, modes, chains, warmup, draws, keys)
    likelihood = objective.likelihood
    likelihood.review(transform.values(found.x.mean(axis=(0, 1))), next(keys))
    result = Posterior(problem, likelihood, transform, found, transform.scalars(found.x))
    for fault in result.faults:
        warnings.warn(fault, MesokinWarning, stacklevel=2)
    return result
