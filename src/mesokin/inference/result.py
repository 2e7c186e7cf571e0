"""The result of a fit."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError, listing
from mesokin.inference import figures
from mesokin.inference.intervals.combinations import combination_note, determined_products
from mesokin.inference.intervals.profiles import Intervals, Side
from mesokin.inference.likelihoods.experiment import with_values
from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.network.named import ByName, Named
from mesokin.network.network import Network
from mesokin.process.status import Status
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# Starts whose log-likelihoods are this close count as having reached one optimum.
_SAME_OPTIMUM = 0.5


class Profile(NamedTuple):
    """The highest log-likelihood, with any log-prior added, at each value of one parameter."""

    values: Float[np.ndarray, " points"]
    log_likelihood: Float[np.ndarray, " points"]


class _OnDemand(Mapping[str, Any]):
    """Values by name that are worked out when they are read."""

    def __init__(self, names: Named, find: Callable[[int], Any]) -> None:
        self._names, self._find = names, find

    def __getitem__(self, name: str) -> Any:
        return self._find(self._names.position(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))


class Fit(ByName):
    """Estimates and their uncertainty. An interval is worked out when it is first needed.

    Attributes:
        parameters: The estimate of each free name, which indexing the fit gives too.
        values: The same with any weights, as `likelihood` takes them.
        interval: `(low, high)` by name. A side that the data leave open is at its bound.
        stderr: By name. It is infinite for an undetermined parameter.
        log_likelihood: At the estimates, without any prior.
        likelihood: The function that was maximised.
        converged: Whether an optimum was reached. If not, the uncertainties are NaN.
        starts: The log-likelihood that each of several starts led to, best first.
    """

    def __init__(
        self,
        model: Any,
        observation: Any,
        likelihood: Likelihood,
        intervals: Intervals,
        level: float,
        steps: int,
        starts: list[float],
        fault: str | None,
        key: PRNGKeyArray,
    ) -> None:
        self._model, self._intervals, self._fault, self._key = model, intervals, fault, key
        self._transform, self._best = intervals.objective.transform, intervals.best
        self.likelihood, self.level, self.steps = likelihood, level, steps
        self.log_likelihood, self.converged = self._best.log_likelihood, fault is None
        # The best start's descent was only the beginning of the search.
        self.starts = np.array([self.log_likelihood, *starts[1:]])
        self.values = self._transform.values(self._best.x)
        estimates = jnp.asarray(self._transform.scalars(self._best.x))
        self.parameters = Named(self._transform.names, estimates)
        self.observation = with_values(observation, self.values)
        self.interval = _OnDemand(self.parameters, self._interval)
        self.stderr = _OnDemand(self.parameters, self._stderr)

    @property
    def _by_name(self) -> Named:
        return self.parameters

    @property
    def status(self) -> Status:
        return Status.OK if self.converged else Status.NOT_CONVERGED

    @property
    def ok(self) -> bool:
        return self.converged

    @functools.cached_property
    def network(self) -> Any:
        """The model at the estimates, with the inputs that one experiment's columns gave it."""
        model, (first, *others) = with_values(self._model, self.values), self.likelihood.conditions
        if others or not isinstance(model, Network):
            return model
        rows = DataRows(first.term.data, first.term.wiring)
        return model.set(rows.common_inputs(model, strict=False))

    @functools.cached_property
    def start(self) -> Any:
        """Where cells start at the estimates, for `start=` of any method. For a list, a list."""
        found = [condition.setting(self.values).start for condition in self.likelihood.conditions]
        return found if self.likelihood.listed else found[0]

    @property
    def aic(self) -> float:
        """Akaike's criterion, to compare models of the same data under the same method."""
        return 2 * len(self._best.x) - 2 * self.log_likelihood

    @functools.cached_property
    def residuals(self) -> Any:
        """The data less their prediction in sds, by name. For a list of experiments, a list."""
        return self.likelihood.residuals(self.values, key=self._key)

    @property
    def chi_square(self) -> float:
        """The sum of the squared residuals."""
        return float(sum(np.nansum(np.square(x)) for x in jax.tree.leaves(self.residuals)))

    def _sides(self, i: int) -> tuple[Side, Side]:
        known = self._intervals.better
        sides = self._intervals.sides(i)
        if self._intervals.better is not known:
            warnings.warn(self._better_note()[0], MesokinWarning, stacklevel=4)
        return sides

    def _interval(self, i: int) -> tuple[float, float]:
        if not self.converged:
            return math.nan, math.nan
        low, high = (
            float(bound if side.end is None else self._value(i, side.end))
            for side, bound in zip(self._sides(i), self._transform.unknowns.bounds[i], strict=True)
        )
        return low, high

    def _value(self, i: int, coordinate: float) -> float:
        return self._transform.scalars(np.full(len(self._best.x), coordinate))[i]

    def _stderr(self, i: int) -> float:
        if not self.converged:
            return math.nan
        if any(side.end is None for side in self._sides(i)):
            return math.inf
        return float(self._intervals.errors[i, i] ** 0.5 * self._transform.slopes(self._best.x)[i])

    @property
    def undetermined(self) -> tuple[str, ...]:
        """The names whose interval is open on one side or both."""
        return tuple(name for name, error in self.stderr.items() if error == math.inf)

    @property
    def combinations(self) -> tuple[str, ...]:
        """The products of undetermined parameters that the data do determine."""
        names, covariance = self.undetermined, self._intervals.unbounded_covariance
        sides = (side for name in names for side in self._sides(self.parameters.position(name)))
        ridge = [point.x for side in sides for point in side.points]
        return tuple(determined_products(self._transform, covariance, names, ridge))

    @property
    def information(self) -> Float[np.ndarray, "names names"]:
        """The observed Fisher information, in the order and the units of `parameters`."""
        slopes, named = self._transform.slopes(self._best.x), slice(len(self.parameters))
        return self._intervals.hessian[named, named] / np.outer(slopes, slopes)

    @property
    def correlation(self) -> Float[np.ndarray, "names names"]:
        """Of the estimates, in the order of `parameters`."""
        errors, named = self._intervals.errors, slice(len(self.parameters))
        return (errors / np.sqrt(np.outer(np.diag(errors), np.diag(errors))))[named, named]

    @property
    def covariance(self) -> Float[np.ndarray, "names names"]:
        errors = np.array(list(self.stderr.values()))
        with np.errstate(invalid="ignore"):
            return self.correlation * np.outer(errors, errors)

    def profile(self, name: str) -> Profile:
        """The profile likelihood, to a little beyond the interval."""
        i = self.parameters.position(name)
        if not self.converged:
            raise ModelError(
                f"profiles need an optimum, and the fit did not converge: {self._fault}"
            )
        points = self._intervals.curve(i)
        values = np.array([self._value(i, point.x[i]) for point in points])
        return Profile(values, -np.array([point.cost for point in points]))

    def plot(self) -> "Figure":
        """Draw the data and the fitted model."""
        return figures.fit(self.likelihood, self.values, self._key)

    def plot_residuals(self) -> "Figure":
        """Draw the residuals along time, and their histogram over a standard normal."""
        listed = self.residuals if self.likelihood.listed else [self.residuals]
        return figures.residuals(self.likelihood, listed)

    def plot_profiles(self, names: plots.Names = None) -> "Figure":
        """Draw each profile, with the drop in log-likelihood that ends its interval."""
        names = plots.chosen(names, self.parameters.names)
        profiles = {name: self.profile(name) for name in names}
        logged = [name for name in names if self._transform.logged[self.parameters.position(name)]]
        drops = dict(zip(self.parameters, self._intervals.z**2 / 2, strict=False))
        return figures.profiles(self.likelihood, profiles, logged, -self._best.cost, drops)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each parameter: its estimate, standard error and interval."""
        import pandas as pd

        rows = [(float(x), self.stderr[k], *self.interval[k]) for k, x in self.parameters.items()]
        columns = pd.Index(["estimate", "stderr", "low", "high"])
        return tables.keeping_text(pd.DataFrame(rows, pd.Index(self.parameters.names), columns))

    def _open_notes(self) -> list[str]:
        notes, unbounded = [], []
        for name in self.undetermined:
            i = self.parameters.position(name)
            below, above = sides = self._sides(i)
            if below.end is None and above.end is None:
                unbounded.append(name)
            else:
                side = "above" if below.end is None else "below"
                notes.append(f"{name} is bounded only from {side}.")
            lasts = (self._value(i, side.points[-1].x[i]) for side in sides if side.lost)
            notes += [f"The profile of {name} could not be followed past {x:.3g}." for x in lasts]
        notes += [f"The data do not determine {listing(unbounded)}."] if unbounded else []
        return notes + combination_note(self.combinations)

    def _better_note(self) -> list[str]:
        if (better := self._intervals.better) is None:
            return []
        return [
            f"A profile found a better optimum, of log-likelihood {better.log_likelihood:.6g}: "
            "fit again with several starts=."
        ]

    def __repr__(self) -> str:
        table = self.to_dataframe().to_string(float_format="{:.5g}".format)
        kind = self._intervals.title
        kind += " and the scatter of the cells" if self.likelihood.approximate else ""
        quality = f"log-likelihood {self.log_likelihood:.8g}, AIC {self.aic:.8g}"
        lines = [f"Fit by the {self.likelihood.title}: {quality}"]
        if not self.converged:
            return "\n".join([*lines, table, f"It did not converge: {self._fault}."])
        intervals = f"{100 * self.level:g}% intervals from the {kind}"
        lines += [table, f"Converged in {self.steps} steps. {intervals}."]
        if len(self.starts) > 1:
            reached = np.sum(np.abs(self.starts - self.starts[0]) < _SAME_OPTIMUM)
            lines.append(f"{reached} of {len(self.starts)} starts reached this optimum.")
        lines += self.likelihood.notes()
        return "\n".join([*lines, *self._open_notes(), *self._better_note()])
