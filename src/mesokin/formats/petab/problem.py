"""A PEtab problem, and what can be asked of it."""

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.deterministic.solver.integrate import RTOL
from mesokin.errors import ModelError, listing, unknown_name
from mesokin.formats.petab.conditions import as_periods, read_experiments
from mesokin.formats.petab.files import Files, read_files, validate
from mesokin.formats.petab.measurements import read_measurements, read_observables
from mesokin.formats.petab.model import read_network
from mesokin.formats.petab.parameters import Prior, read_parameters
from mesokin.inference.fit import fit
from mesokin.inference.likelihoods.experiment import Experiment, Values
from mesokin.inference.likelihoods.likelihood import likelihood
from mesokin.inference.likelihoods.rate_equations import RateEquations
from mesokin.inference.posterior import Posterior, posterior
from mesokin.inference.result import Fit
from mesokin.inference.transform import host_generator
from mesokin.numerics.compiled import jit
from mesokin.process.arguments import as_count, as_key
from mesokin.process.status import raise_if_concrete

if TYPE_CHECKING:
    import pandas as pd


class PEtabProblem:
    """A fitting problem from `load_petab`. All values are on the linear scale.

    Attributes:
        network: The model, at the nominal values.
        observation: The observables and their noise.
        experiment: The measurements, with an individual and its periods for each experiment.
        method: The rate equations, with their tolerance.
        nominal: The nominal value of each estimated parameter.
        bounds: `(low, high)` for each of those.
        likelihood: The log-likelihood, as a JAX function of the values that differ from nominal.
    """

    def __init__(self, files: Files, method: RateEquations) -> None:
        parameters, observables = read_parameters(files), read_observables(files)
        experiments, labels = read_experiments(files)
        observed = {name for observable in observables.values() for name in observable.reads}
        self.network = net = read_network(files, parameters, experiments, observed)
        known = {*net.structure.outputs, *net.structure.constants, *net.structure.readouts, "t"}
        own = {name: x.nominal for name, x in parameters.items() if name not in known}
        self.observation, data, self._places = read_measurements(
            files.tables["measurement"], labels, experiments, observables, known, own
        )
        periods = [as_periods(x, net, files.version) for x in experiments.values()]
        self.experiment, self.method = Experiment(data, periods=periods), method
        self._files, self._observables = files, observables
        self._estimated = {name: x for name, x in parameters.items() if x.estimated}
        self.nominal = {name: x.nominal for name, x in self._estimated.items()}
        self.bounds = {name: x.bounds for name, x in self._estimated.items()}
        self.likelihood = likelihood(*self._arguments, method=method, inputs={})

    @property
    def _arguments(self) -> tuple[Any, Any, Experiment]:
        return self.network, self.observation, self.experiment

    @functools.cached_property
    def priors(self) -> dict[str, Any]:
        """A NumPyro distribution for each parameter that the table gives a prior."""
        return {k: x.prior.distribution() for k, x in self._estimated.items() if x.prior}

    def _all_priors(self) -> dict[str, Prior]:
        priors = {name: x.prior or x.flat for name, x in self._estimated.items()}
        if endless := [k for k, x in priors.items() if not np.isfinite(x.numbers).all()]:
            raise ModelError(f"{listing(endless)} needs a prior or finite bounds in the table")
        return priors

    def log_prior(self, values: Values | None = None, /) -> Float[Array, ""]:
        """The log-density of all estimated parameters, with each prior cut off at the bounds.

        One without a prior is even on its scale.
        """
        for name in (values or {}).keys() - self.nominal.keys():
            raise unknown_name(name, self.nominal, "estimated parameter")
        values, total = self.nominal | dict(values or {}), jnp.zeros(())
        for name, prior in self._all_priors().items():
            host, (low, high), x = prior.on_host(), self.bounds[name], values[name]
            low, high = max(low, host.support()[0]), min(high, host.support()[1])
            inside = (low <= x) & (x <= high)
            density = prior.distribution().log_prob(jnp.where(inside, x, host.median()))
            total += jnp.where(inside, density, -jnp.inf) - math.log(host.cdf(high) - host.cdf(low))
        return total

    def simulate(self, values: Values | None = None, /) -> "pd.DataFrame":
        """The measurement table, with the columns `simulation` and `residual`.

        A residual is the measurement less the simulation, on the observable's scale and in units
        of its noise parameter. Their squares add up to PEtab's χ².
        """
        import pandas as pd

        for name in (values or {}).keys() - {*self.likelihood.names}:
            raise unknown_name(name, self.likelihood.names, "parameter")
        given = {name: np.float64(x) for name, x in (values or {}).items()}
        signals, residuals, status = jax.device_get(
            _simulated(self.likelihood.conditions[0], given)
        )
        raise_if_concrete(status, ())
        rows = self._files.tables["measurement"]
        table = pd.DataFrame([row.cells for row in rows]).astype(
            {"time": float, "measurement": float}
        )
        laplace = [
            2**0.5 if x.noise.endswith("laplace") else 1.0 for x in self._observables.values()
        ]
        places = tuple(self._places)
        return table.assign(simulation=signals[places], residual=(residuals * laplace)[places])

    def random_starts(self, n: int, *, key: PRNGKeyArray) -> list[dict[str, float]]:
        """Values from the initialisation priors, or else even on each scale between the bounds."""
        quantiles = host_generator(as_key(key)).uniform(size=(as_count(n), len(self.nominal)))
        drawn = [x.drawn(own) for x, own in zip(self._estimated.values(), quantiles.T, strict=True)]
        return [dict(zip(self.nominal, row, strict=True)) for row in np.transpose(drawn).tolist()]

    def fit(self, starts: Any = 1, *, key: PRNGKeyArray | None = None, **options: Any) -> Fit:
        """Estimate the parameters within their bounds, and under any priors of the table.

        Args:
            starts: How many. The first is at the nominal values, and the others are
                `random_starts`. Or a list of starting values. They run on all cores.
            key: A JAX random key, for random starts.
            options: `level`, `max_steps` or `max_seconds`, as in `mesokin.fit`.
        """
        if not isinstance(starts, list | tuple):
            others = as_count(starts, "starts") - 1
            starts = [self.nominal, *(self.random_starts(others, key=key) if others else ())]  # pyright: ignore[reportArgumentType]
        given: dict[str, Any] = {
            "free": list(self.nominal),
            "bounds": self.bounds,
            "priors": self.priors,
        }
        return fit(
            *self._arguments, method=self.method, inputs={}, starts=starts, **given | options
        )

    def posterior(self, *, key: PRNGKeyArray, **options: Any) -> Posterior:
        """Draw from the posterior under `log_prior`. The `options` are those of `posterior`."""
        priors = {name: prior.distribution() for name, prior in self._all_priors().items()}
        given: dict[str, Any] = {"priors": priors, "bounds": self.bounds}
        return posterior(
            *self._arguments, method=self.method, inputs={}, key=key, **given | options
        )

    def __repr__(self) -> str:
        counts: Mapping[str, int] = {
            "species": len(self.network.species),
            "observables": len(self._observables),
            "experiments": len(self.experiment.periods or ()),
            "measurements": self._places.shape[1],
            "estimated parameters": len(self.nominal),
        }
        lines = (f"  {name:<21}{count:>6,}" for name, count in counts.items())
        return "\n".join(
            [f"PEtab problem {self._files.path.name} (version {self._files.version})", *lines]
        )


@jit
def _simulated(condition: Any, values: Values) -> tuple[Array, Array, Array]:
    term, setting = condition.term, condition.setting(values)
    signal, spread, status = term.signals(setting)
    measurement, shape = setting.observation.measurement, (*term.data.ts.shape, -1)
    residual = (measurement.scaled(term.rows.measured) - measurement.scaled(signal)) / spread
    return signal.reshape(shape), residual.reshape(shape), status


def load_petab(path: str | os.PathLike[str], *, rtol: float = RTOL) -> PEtabProblem:
    """Read a problem in version 1 or 2 of PEtab. It needs the extra `petab`.

    ```python
    problem = load_petab("problem.yaml")
    problem.likelihood(problem.nominal), problem.fit(starts=20, key=key)
    ```

    Args:
        path: The problem's YAML file.
        rtol: The relative tolerance of each step of the solver.

    Raises:
        ModelError: A file is malformed, or uses what is not supported.
    """
    files = read_files(Path(path))
    problem = PEtabProblem(files, RateEquations(rtol))
    validate(files)
    return problem
