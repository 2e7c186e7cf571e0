"""The result of a fit."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from mesokin.errors import MesokinWarning, ModelError, listing
from mesokin.inference import figures
from mesokin.inference.cells import CellEstimates
from mesokin.inference.checks.check import Check, check_at
from mesokin.inference.estimation import Estimate, Search, deadline_in, estimate
from mesokin.inference.intervals.combinations import combination_note, determined_products
from mesokin.inference.intervals.normal import NoIntervals, Side
from mesokin.inference.likelihoods.experiment import with_values
from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.inference.measured import sample_size
from mesokin.inference.objective import Objective
from mesokin.inference.problem import InferenceProblem
from mesokin.network.named import ByName, Named
from mesokin.network.network import Network
from mesokin.process.status import Status
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# Starts whose log-likelihoods are this close count as having reached one optimum.
_SAME_OPTIMUM = 0.5

# The two ends of an interval, as far as they are known.
_Sides = tuple[Side | None, Side | None]
_UNKNOWN = (None, None)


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
    """Estimates and their uncertainty. A profile is worked out when it is first read.

    Printing shows the intervals that are at hand, and says where each comes from.

    Attributes:
        parameters: The estimate of each free name, which indexing the fit gives too.
        values: The same with any weights, as `likelihood` takes them.
        interval: `(low, high)` by name. A side that the data leave open is at its bound.
        stderr: By name. It is infinite for an undetermined parameter.
        log_likelihood: At the estimates, without any prior.
        converged: Whether an optimum was reached. If not, the uncertainties are NaN.
        starts: The log-likelihood that each of several starts led to, best first.
    """

    def __init__(self, problem: InferenceProblem, search: Search, found: Estimate) -> None:
        self.problem, self.search, self.estimate = problem, search, found
        self._intervals, self._fault, self._key = found.intervals, found.fault, found.key
        self._objective, self._best = found.intervals.objective, found.intervals.best
        self._transform, self.level, self.steps = (
            self._objective.transform,
            search.level,
            found.steps,
        )
        self.log_likelihood, self.converged = self._best.log_likelihood, found.fault is None
        # The best start's descent was only the beginning of the search.
        self.starts = np.array([self.log_likelihood, *found.ends[1:]])
        self.values = self._transform.values(self._best.x)
        estimates = jax.device_put(self._transform.scalars(self._best.x))
        self.parameters = Named(self._transform.names, estimates)
        self.observation = with_values(problem.observation, self.values)
        self.interval = _OnDemand(self.parameters, self._interval)
        self.stderr = _OnDemand(self.parameters, self._stderr)

    def reviewed(self) -> Self:
        """Itself, after a warning to the caller's caller if it did not converge."""
        if self._fault:
            warnings.warn(f"the fit did not converge: {self._fault}", MesokinWarning, stacklevel=3)
        return self

    def resume(self, *, max_seconds: float | None = None, max_steps: int | None = None) -> "Fit":
        """A new fit that goes on from this one's best point, and with any unfinished starts.

        Args:
            max_seconds: A new time budget. By default there is none.
            max_steps: The most further steps. By default, as many as before.
        """
        deadline, search = deadline_in(max_seconds), self.search
        search = search if max_steps is None else search._replace(max_steps=max_steps).checked()
        objective = Objective(self._objective.likelihood, self._transform)
        found = estimate(objective, search, deadline, self.estimate)
        return Fit(self.problem, search, found).reviewed()

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        """The function that was maximised."""
        # On its way, a search makes do with too few states.
        outgrown = isinstance(self._intervals, NoIntervals) and self._best.status != Status.OK
        likelihood = self._objective.likelihood
        return likelihood.chosen(self.values) if outgrown else likelihood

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
        model = with_values(self.problem.model, self.values)
        first, *others = self._objective.likelihood.conditions
        if others or not isinstance(model, Network):
            return model
        rows = DataRows(first.term.data, first.term.wiring)
        return model.set(rows.common_inputs(model, strict=False))

    @functools.cached_property
    def start(self) -> Any:
        """Where cells start at the estimates, for `start=` of any method. For a list, a list."""
        found = [condition.setting(self.values).start for condition in self.likelihood.conditions]
        return found if self.likelihood.listed else found[0]

    @functools.cached_property
    def cells(self) -> Any:
        """Each cell's own values with a `~`, from its time course. For a list, a list."""
        found = [CellEstimates.of(x, self.values, self._key) for x in self.likelihood.conditions]
        return found if self.likelihood.listed else found[0]

    @property
    def size(self) -> int:
        """How many numbers were estimated, with any weights."""
        return len(self._best.x)

    @property
    def has_priors(self) -> bool:
        """Whether the estimates are a posterior's mode."""
        return bool(self._transform.unknowns.priors)

    @property
    def aic(self) -> float:
        """Akaike's criterion. `compare` ranks fits of the same data by it."""
        return 2 * self.size - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion, for the number of statistics or of rows with a measurement."""
        return (
            self.size * math.log(sample_size(self._objective.likelihood)) - 2 * self.log_likelihood
        )

    @functools.cached_property
    def residuals(self) -> Any:
        """The data less their prediction in sds, by name. For a list of experiments, a list."""
        return self.likelihood.residuals(self.values, key=self._key)

    @property
    def chi_square(self) -> float:
        """The sum of the squared residuals."""
        return float(sum(np.nansum(np.square(x)) for x in jax.tree.leaves(self.residuals)))

    def check(self) -> Check:
        """Test whether the data could have come from the fitted model.

        A fit that converges has done so already, and its summary and intervals go by the verdict.
        """
        if self.converged and self.estimate.check:
            return self.estimate.check
        return check_at(Objective(self.likelihood, self._transform), self._best.x, converged=False)

    def _sides(self, i: int) -> tuple[Side, Side]:
        known = self._intervals.better
        sides = self._intervals.sides(i)
        if self._intervals.better is not known:
            warnings.warn(self._better_note()[0], MesokinWarning, stacklevel=4)
        return sides

    def _interval(self, i: int) -> tuple[float, float]:
        return self._ends(i, self._sides(i) if self.converged else _UNKNOWN)

    def _ends(self, i: int, sides: _Sides) -> tuple[float, float]:
        low, high = (
            math.nan
            if side is None
            else float(bound if side.end is None else self._value(i, side.end))
            for side, bound in zip(sides, self._transform.unknowns.bounds[i], strict=True)
        )
        return low, high

    def _value(self, i: int, coordinate: float) -> float:
        return self._transform.scalars(np.full(len(self._best.x), coordinate))[i]

    def _stderr(self, i: int) -> float:
        return self._error(i, self._sides(i) if self.converged else _UNKNOWN)

    def _error(self, i: int, sides: _Sides) -> float:
        if _is_open(sides):
            return math.inf
        if None in sides:
            return math.nan
        return float(self._intervals.errors[i, i] ** 0.5 * self._transform.slopes(self._best.x)[i])

    @property
    def undetermined(self) -> tuple[str, ...]:
        """The names whose interval is open on one side or both."""
        return tuple(name for name, error in self.stderr.items() if error == math.inf)

    @property
    def combinations(self) -> tuple[str, ...]:
        """The products of undetermined parameters that the data do determine."""
        return self._combinations(
            {name: self._sides(self.parameters.position(name)) for name in self.undetermined}
        )

    def _combinations(self, undetermined: Mapping[str, _Sides]) -> tuple[str, ...]:
        ridge = [
            p.x for sides in undetermined.values() for side in sides if side for p in side.points
        ]
        covariance = self._intervals.unbounded_covariance
        return tuple(determined_products(self._transform, covariance, tuple(undetermined), ridge))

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
        key = jax.random.key(0) if self._key is None else self._key
        return figures.fit(self.likelihood, self.values, key)

    def plot_residuals(self) -> "Figure":
        """Draw the residuals along time, and their histogram over a standard normal."""
        listed = self.residuals if self.likelihood.listed else [self.residuals]
        return figures.residuals(self.likelihood, listed)

    def plot_starts(self) -> "Figure":
        """Draw the waterfall of the log-likelihoods that the `starts` reached."""
        return figures.waterfall(self._objective.likelihood, self.starts)

    def plot_profiles(self, names: plots.Names = None) -> "Figure":
        """Draw each profile, with the drop in log-likelihood that ends its interval."""
        names = plots.chosen(names, self.parameters.names)
        profiles = {name: self.profile(name) for name in names}
        logged = [name for name in names if self._transform.logged[self.parameters.position(name)]]
        drops = dict(zip(self.parameters, self._intervals.z**2 / 2, strict=False))
        return figures.profiles(self.likelihood, profiles, logged, -self._best.cost, drops)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each parameter: its estimate, standard error and interval."""
        names = range(len(self.parameters))
        return self._table([self._sides(i) if self.converged else _UNKNOWN for i in names])

    def _table(self, sides: list[_Sides]) -> "pd.DataFrame":
        import pandas as pd

        estimates = enumerate(np.asarray(self.parameters))
        rows = [(x, self._error(i, sides[i]), *self._ends(i, sides[i])) for i, x in estimates]
        columns = pd.Index(["estimate", "stderr", "low", "high"])
        return tables.keeping_text(pd.DataFrame(rows, pd.Index(self.parameters.names), columns))

    def _open_notes(self, at_hand: list[_Sides]) -> list[str]:
        notes, unbounded = [], []
        undetermined = {
            k: sides for k, sides in zip(self.parameters, at_hand, strict=True) if _is_open(sides)
        }
        for name, (below, above) in undetermined.items():
            i, side = self.parameters.position(name), "below" if _is_open([below]) else "above"
            if _is_open([below]) and _is_open([above]):
                unbounded.append(name)
            elif below and above:
                notes.append(
                    f"{name} is bounded only from {'above' if side == 'below' else 'below'}."
                )
            else:
                notes.append(f"{name} is not bounded from {side}.")
            lasts = (self._value(i, x.points[-1].x[i]) for x in (below, above) if x and x.lost)
            notes += [f"The profile of {name} could not be followed past {x:.3g}." for x in lasts]
        notes += [f"The data do not determine {listing(unbounded)}."] if unbounded else []
        return notes + combination_note(self._combinations(undetermined))

    def _profile_notes(self, at_hand: list[_Sides]) -> list[str]:
        unknown = [k for k, sides in zip(self.parameters, at_hand, strict=True) if None in sides]
        notes, name = [], (unknown or self.parameters.names)[0]
        if unknown:
            notes.append(
                f"The curvature gives no reliable interval for {listing(unknown)}, which the data "
                "may leave open."
            )
        profiled = not unknown and all(_source(sides) == "profile" for sides in at_hand)
        if not (profiled or self.likelihood.random):
            notes.append(f'Read fit.interval["{name}"] or fit.to_dataframe() for the profiles.')
        return notes

    def _verdict_notes(self) -> list[str]:
        check, intervals = self.check(), f"{100 * self.level:g}% intervals"
        if check.rejected:
            return [
                f"{check.verdict} See fit.check().",
                f"Converged in {self.steps} steps. The {intervals} allow for the misfit (sandwich "
                "errors), but not for the bias of a wrong model.",
            ]
        scatter = ", allowing for the scatter of the cells" if self.likelihood.approximate else ""
        return [f"Converged in {self.steps} steps. {intervals}{scatter}.", check.verdict]

    def _better_note(self) -> list[str]:
        if (better := self._intervals.better) is None:
            return []
        return [
            f"A profile found a better optimum, of log-likelihood {better.log_likelihood:.6g}: "
            "fit again with several starts=."
        ]

    def __repr__(self) -> str:
        quality = f"log-likelihood {self.log_likelihood:.8g}, AIC {self.aic:.8g}"
        lines = [f"Fit by the {self._objective.likelihood.title}: {quality}"]
        names, show = range(len(self.parameters)), "{:.5g}".format
        if not self.converged:
            table = self.to_dataframe().to_string(float_format=show)
            return "\n".join([*lines, table, f"It did not converge: {self._fault}."])
        at_hand = [self._intervals.at_hand(i) for i in names]
        table = self._table(at_hand).assign(interval=list(map(_source, at_hand)))
        lines += [table.to_string(na_rep="?", float_format=show), *self._verdict_notes()]
        if len(self.starts) > 1:
            reached = np.sum(np.abs(self.starts - self.starts[0]) < _SAME_OPTIMUM)
            lines.append(f"{reached} of {len(self.starts)} starts reached this optimum.")
        lines += self.likelihood.notes() + self._open_notes(at_hand)
        return "\n".join(lines + self._profile_notes(at_hand) + self._better_note())


def _is_open(sides: Iterable[Side | None]) -> bool:
    return any(side is not None and side.end is None for side in sides)


def _source(sides: _Sides) -> str:
    """Where an interval comes from."""
    known = [side for side in sides if side is not None]
    return "?" if not known else "profile" if known[0].points else "curvature"
