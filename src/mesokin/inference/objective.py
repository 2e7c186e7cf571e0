"""The cost that a fit minimises, compiled once and evaluated from Python."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import operator
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import MesokinError, MesokinWarning, ModelError, SolveError, listing
from mesokin.inference.likelihoods.condition import Condition, LikelihoodOptions
from mesokin.inference.likelihoods.experiment import WEIGHTS, Values, with_values
from mesokin.inference.likelihoods.likelihood import Experiments, Likelihood, as_experiments, pose
from mesokin.inference.likelihoods.residuals import Residuals
from mesokin.inference.likelihoods.term import Outcome
from mesokin.inference.transform import Matrix, ParameterTransform, Vector, unknowns_of
from mesokin.numerics.compiled import jit
from mesokin.process.devices import available_threads
from mesokin.process.driver import Visible, at_once
from mesokin.process.status import Status

Keys = Iterator[PRNGKeyArray]

OUTGROWN = (Status.TOO_FEW_SUBSTEPS, Status.TRUNCATED, Status.TOO_FEW_NODES)
# Forward mode compiles twice as fast, and for up to this many coordinates it runs as fast.
_MOST_FORWARD = 6
# The information needs forward mode, whose cost grows with the coordinates. Up to this many, the
# steps that it saves make up for that.
_MOST_INFORMED = 50
# Sub-steps or states are chosen again only for a point this near: one far off may be very costly.
NEAR = 0.3
# Each new choice of sub-steps or states compiles anew.
_MOST_CHOICES = 12
# Its square, summed over any number of rows, is still finite.
_LARGEST_SLOPE = 1e100
# The jumps of a rugged likelihood are about this high. So much gain is a move of 0.14 sds.
_RIPPLE = 0.01
# Choosing silences warnings, whose filters all threads share.
CHOOSING = threading.Lock()


class Point(NamedTuple):
    """The cost is the negative of the log-likelihood and log-prior, and infinite for a failure.

    Attributes:
        information: An estimate of the Hessian, or an empty matrix if the objective gives none.
    """

    x: Vector
    cost: float
    gradient: Vector
    log_likelihood: float
    status: Status
    information: Matrix

    @property
    def ok(self) -> bool:
        return self.cost < np.inf

    @property
    def outgrown(self) -> bool:
        """Whether only the choice of sub-steps or states made it fail."""
        return not self.ok and self.status in OUTGROWN


class ExhaustedError(Exception):
    """An objective has used up its budget."""


class OutOfTimeError(Exception):
    """A search has passed its deadline."""


class Progress:
    """The best that each start of a search has met, for when it is stopped.

    Attributes:
        begun: How far each start had come in an earlier search, by its number.
        lowest: By that number, a point and the likelihood whose choices gave it.
        steps: How often a start has improved on its lowest point.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline, self.steps = deadline, 0
        self.begun: dict[int, Vector] = {}
        self.lowest: dict[int, tuple[Point, Likelihood]] = {}

    def record(self, objective: "Objective", point: Point) -> None:
        known = self.lowest.get(objective.start_number)
        # A probe of the curvature may lie beyond a bound.
        allowed = np.array_equal(objective.limits.clip(point.x), point.x)
        if allowed and point.cost < (known[0].cost if known else np.inf):
            self.lowest[objective.start_number] = point, objective.likelihood
            self.steps += known is not None
        if self.lowest and time.monotonic() > self.deadline:
            raise OutOfTimeError

    def best(self) -> tuple[Point, Likelihood]:
        return min(self.lowest.values(), key=lambda found: found[0].cost)

    def positions(self) -> dict[int, Vector]:
        return self.begun | {number: point.x for number, (point, _) in self.lowest.items()}


def keys_from(key: PRNGKeyArray) -> Keys:
    return (jax.random.fold_in(key, i) for i in itertools.count())


def cost(
    x: Array,
    likelihood: Likelihood,
    transform: ParameterTransform,
    key: PRNGKeyArray | None,
    checking: Any = None,
) -> tuple[Float[Array, ""], Outcome]:
    outcome = likelihood.evaluate(transform.values(x), key, checking)
    return -outcome.log_likelihood - transform.log_prior(x), outcome


def goes_forward(x: Any) -> bool:
    """Whether to differentiate in forward mode."""
    return len(x) <= _MOST_FORWARD


class _Slopes(NamedTuple):
    """The derivatives of the cost, and of the parts of an `Outcome`, along a last axis."""

    gradient: Array
    pointwise: tuple[Array, ...] = ()
    roots: tuple[Array, ...] = ()


@functools.partial(jit, static_argnums=0)
def _derivatives(
    forward: bool,
    x: Array,
    likelihood: Likelihood,
    transform: ParameterTransform,
    key: Any,
    checking: Any,
    share: Any,
) -> tuple[_Slopes, tuple[Array, Outcome]]:
    """The one program of a fit, with a `share` of the prior. Reverse mode gives only a gradient."""

    def parts(x: Array) -> tuple[_Slopes, tuple[Array, Outcome]]:
        value, outcome = cost(x, likelihood, transform, key, checking)
        pointwise, roots = outcome.pointwise, outcome.roots
        if transform.unknowns.priors:
            value += (1 - share) * transform.log_prior(x)
            roots = roots and (*roots, share * transform.prior_root(x))
        wanted = _Slopes(value, pointwise, roots) if forward else _Slopes(value)
        return wanted, (value, outcome._replace(pointwise=(), roots=()))

    return (jax.jacfwd if forward else jax.jacrev)(parts, has_aux=True)(x)


class Objective:
    """A likelihood in some coordinates. Its choices are made again on demand, a few times.

    Attributes:
        informed: Whether its points have their information, which takes a likelihood with roots.
        lowest: The lowest point that it has met since it was `limited`.
        driver: What counts the evaluations, while it is `showing` them.
        start_number: Which of several starts it serves.
    """

    def __init__(self, likelihood: Likelihood, transform: ParameterTransform) -> None:
        self.likelihood, self.transform, self.limits = likelihood, transform, transform.limits
        self.informed = not likelihood.random and len(transform.start) <= _MOST_INFORMED
        self.lowest: Point | None = None
        self.driver: Visible | None = None
        self.start_number = 0
        self._progress: Progress | None = None
        self._on_device = jax.device_put(transform)
        self._choices, self._lenient, self._budget = _MOST_CHOICES, True, math.inf

    @property
    def likelihood(self) -> Likelihood:
        return self._likelihood

    @likelihood.setter
    def likelihood(self, likelihood: Likelihood) -> None:
        padded = likelihood.padded()
        self._likelihood, self._for_reverse = likelihood, jax.device_put(padded)
        self._for_forward = jax.device_put(padded.flexible())
        self._parts, self._is_compiled = self._for_forward.parts(available_threads()), False

    @property
    def ripple(self) -> float:
        """A change in the cost that is too small to mean anything."""
        return _RIPPLE if self.likelihood.rugged else 0.0

    def _run(self, forward: bool, x: Vector, key: PRNGKeyArray | None, checking: bool) -> Any:
        key = (jax.random.key(0) if key is None else key) if self.likelihood.random else None
        likelihood = self._for_forward if forward else self._for_reverse
        return _derivatives(forward, x, likelihood, self._on_device, key, np.bool_(checking), 1.0)

    def _run_in_parts(self, x: Vector) -> Any:
        def run(part: Likelihood) -> Any:
            found = _derivatives(True, x, part, self._on_device, None, np.False_, 1 / len(parts))
            return jax.device_get(found)

        parts = self._parts
        found = at_once(run, parts) if self._is_compiled else list(map(run, parts))
        self._is_compiled = True
        slopes, (value, outcome) = jax.tree.map(lambda *each: sum(each), *found)
        return slopes, (value, outcome._replace(status=max(x.status for _, (_, x) in found)))

    def _evaluated(self, forward: bool, x: Vector, key: PRNGKeyArray | None) -> Any:
        split = forward and len(self._parts) > 1
        found = self._run_in_parts(x) if split else self._run(forward, x, key, checking=False)
        slopes, (value, outcome) = found
        return jax.device_get((slopes, (value, outcome._replace(residuals=None))))

    def residuals(self, x: Vector) -> list[Residuals]:
        """Of each experiment. A term whose `Outcome` has none, as with particles, takes a pass."""
        found, values = {}, self.transform.values(x)
        if not self.likelihood.random:
            _, (_, outcome) = self._run(self.informed or goes_forward(x), x, None, checking=True)
            for numbers, stacked in jax.device_get(outcome.residuals).items():
                for i, number in enumerate(numbers):
                    found[number] = jax.tree.map(operator.itemgetter(i), stacked)
        conditions = enumerate(self.likelihood.conditions)
        return [found.get(i) or _by_a_pass(condition, values) for i, condition in conditions]

    def __call__(self, x: Vector, key: PRNGKeyArray | None = None) -> Point:
        slopes, (value, outcome) = self._evaluated(self.informed or goes_forward(x), x, key)
        value, gradient, status = float(value), slopes.gradient, Status(int(outcome.status))
        finite = np.isfinite([value, *gradient]).all()
        if status == Status.OK and not finite:
            status = Status.NOT_FINITE
        # A filter with too few sub-steps gives no value, but a master equation's mesh does.
        rough = status == Status.TOO_FEW_SUBSTEPS or (self._lenient and status == Status.TRUNCATED)
        value = value if status == Status.OK or (rough and finite) else np.inf
        if self.driver is not None:
            self.driver.count(note=f"log-likelihood {outcome.log_likelihood:.8g}")
        self.informed &= bool(slopes.roots)
        information = _gram(slopes.roots, len(x)) if self.informed else np.zeros((0, 0))
        point = Point(x, value, gradient, float(outcome.log_likelihood), status, information)
        if self._progress is not None:
            self._progress.record(self, point)
        if self._budget < math.inf:
            self._spend(point)
        return point

    def _spend(self, point: Point) -> None:
        self._budget -= 1
        if self.lowest is None or point.cost < self.lowest.cost:
            self.lowest = point
        if self._budget < 0 or point.outgrown:
            raise ExhaustedError

    def first(self, key: PRNGKeyArray | None = None) -> Point:
        """The starting point, which must not fail."""
        point, names = self(self.transform.start, key), (*self.transform.names, WEIGHTS)
        if np.isfinite(point.log_likelihood) and point.status == Status.NOT_FINITE:
            places = np.minimum(np.flatnonzero(~np.isfinite(point.gradient)), len(names) - 1)
            lacking = listing(names[i] for i in np.unique(places))
            raise ModelError(
                f"this likelihood has no derivative by {lacking} at the starting values: whole "
                "numbers of molecules have none, nor has a root at zero"
            )
        require_possible(point.status)
        return point

    def scores(
        self, x: Vector, rejected: bool = False
    ) -> tuple[Float[np.ndarray, "cells times coordinates"], ...]:
        """The pointwise gradients of a log-likelihood that is approximate or `rejected`."""
        if not (self.likelihood.approximate or rejected):
            return ()
        scores = map(np.nan_to_num, self._evaluated(True, x, None)[0].pointwise)
        # Without the cells and times that only pad the data.
        return tuple(each[each.any(axis=(1, 2))][:, each.any(axis=(0, 2))] for each in scores)

    def choose(self, x: Vector) -> bool:
        """Make the choices suffice at `x`, and say whether that changed them."""
        if not self._choices:
            return False
        try:
            with CHOOSING:
                chosen = self.likelihood.chosen(self.transform.values(x))
        except MesokinError:
            self._choices -= 1
            return False
        if changed := not _same(chosen, self.likelihood):
            self.likelihood, self._choices = chosen, self._choices - 1
        return changed

    def reach(self, x: Vector, key: PRNGKeyArray | None = None) -> Point:
        """The point at `x`, with new choices if it needs them."""
        point = self(x, key)
        return self(x, key) if point.outgrown and self.choose(x) else point

    def branch(self, choices: int = _MOST_CHOICES, lenient: bool = False) -> "Objective":
        """A copy with so many further choices of its own.

        Args:
            lenient: Whether a master equation on too few states still counts, as it does at first.
                That bounds the likelihood from below, which serves on the way to an optimum.
        """
        other = copy.copy(self)
        other._choices, other._lenient = choices, lenient
        return other

    def limited(self, evaluations: int) -> "Objective":
        """A copy that raises `ExhaustedError` if it needs more evaluations, or new choices."""
        other = self.branch(choices=0)
        other._budget = evaluations
        return other

    @contextlib.contextmanager
    def showing(self, task: str) -> Iterator[Visible]:
        """Count the evaluations on a progress bar, unless one is counting them already."""
        outer = self.driver
        with contextlib.nullcontext(outer) if outer else Visible(task) as self.driver:
            try:
                yield self.driver
            finally:
                self.driver = outer

    @contextlib.contextmanager
    def recording(self, progress: Progress) -> Iterator[None]:
        """Report each point, and raise `OutOfTimeError` after the deadline. Copies do so too."""
        self._progress = progress
        try:
            yield
        finally:
            self._progress = None


def _by_a_pass(condition: Condition, values: Values) -> Residuals:
    # The fit's own review gives the warnings.
    with warnings.catch_warnings(action="ignore", category=MesokinWarning):
        by_name = condition.residuals(values, jax.random.key(0))
    return Residuals(np.asarray(condition.term.data.ts), np.stack([*by_name.values()], axis=-1))


def _gram(jacobians: tuple[np.ndarray, ...], size: int) -> Matrix:
    """JᵀJ over the rows of all, but for those that would overflow or have no derivative."""
    rows = np.vstack([np.zeros((0, size)), *(each.reshape(-1, size) for each in jacobians)])
    rows = rows[np.abs(rows).max(axis=1) < _LARGEST_SLOPE]
    return rows.T @ rows


def _same(first: Any, second: Any) -> bool:
    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    pairs = zip(ours, theirs, strict=False)
    return structure == other and all(a is b or np.array_equal(a, b, True) for a, b in pairs)


def require_possible(status: Status) -> None:
    """Raise for a failure at the starting values."""
    if status == Status.IMPOSSIBLE_DATA:
        raise SolveError(
            "the data are impossible at the starting values: look for an sd of zero, a count that "
            "the network cannot reach or a log-normal signal of zero, or start nearer the data"
        )
    if status != Status.OK:
        raise SolveError(f"at the starting values, {status.message}")


def set_up(
    model: Any,
    observation: Any,
    data: Experiments,
    options: LikelihoodOptions,
    free: Any,
    bounds: Any = None,
    priors: Any = None,
    coordinates: type[ParameterTransform] = ParameterTransform,
) -> tuple[Likelihood, ParameterTransform]:
    """The likelihood with its choices made at the start, and the coordinates of what is free."""
    listed, experiments = pose(model, observation, data, options).listed, as_experiments(data)
    owners = [model, observation, *(x.observation for x in experiments)]
    transform = coordinates(unknowns_of(owners, free, bounds, priors))
    # A derived value gives way to its number here, which changes the network's structure.
    values = transform.values(transform.start)
    model, observation, *own = (with_values(owner, values) for owner in owners)
    given = [dataclasses.replace(x, observation=o) for x, o in zip(experiments, own, strict=True)]
    likelihood = pose(model, observation, given if listed else given[0], options)
    if held := [name for name in values if name not in likelihood.names]:
        raise ModelError(
            f"{listing(held)} cannot be estimated: it follows a column of the data, or is a "
            "condition of every experiment"
        )
    return likelihood.for_search(), transform
