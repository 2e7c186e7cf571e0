"""The cost that a fit minimises, compiled once and evaluated from Python."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import MesokinError, ModelError, SolveError, listing
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.experiment import WEIGHTS, with_values
from mesokin.inference.likelihoods.likelihood import Experiments, Likelihood, as_experiments, pose
from mesokin.inference.likelihoods.term import Outcome
from mesokin.inference.transform import ParameterTransform, Vector, unknowns_of
from mesokin.numerics.compiled import jit
from mesokin.process.driver import Visible
from mesokin.process.status import Status

Keys = Iterator[PRNGKeyArray]

OUTGROWN = (Status.TOO_FEW_SUBSTEPS, Status.TRUNCATED)
# Forward mode compiles twice as fast, and for up to this many coordinates it runs as fast.
_MOST_FORWARD = 6
# Each new choice of sub-steps or states compiles anew.
_MOST_CHOICES = 12
# Choosing silences warnings, whose filters all threads share.
_CHOOSING = threading.Lock()


class Point(NamedTuple):
    """The cost is the negative of the log-likelihood and log-prior, and infinite for a failure."""

    x: Vector
    cost: float
    gradient: Vector
    log_likelihood: float
    status: Status

    @property
    def ok(self) -> bool:
        return self.cost < np.inf

    @property
    def outgrown(self) -> bool:
        """Whether only the choice of sub-steps or states made it fail."""
        return not self.ok and self.status in OUTGROWN


def keys_from(key: PRNGKeyArray) -> Keys:
    return (jax.random.fold_in(key, i) for i in itertools.count())


def cost(
    x: Array, likelihood: Likelihood, transform: ParameterTransform, key: PRNGKeyArray
) -> tuple[Float[Array, ""], Outcome]:
    outcome = likelihood.evaluate(transform.values(x), key)
    return -outcome.log_likelihood - transform.log_prior(x), outcome


def goes_forward(x: Any) -> bool:
    """Whether to differentiate in forward mode."""
    return len(x) <= _MOST_FORWARD


@functools.partial(jit, static_argnums=0)
def _derivatives(forward: bool, x: Array, *given: Any) -> tuple[tuple, tuple[Array, Outcome]]:
    """The gradient and, in `forward` mode, the pointwise ones; then the cost and the outcome."""

    def twice(x: Array) -> tuple[tuple, tuple[Array, Outcome]]:
        value, outcome = cost(x, *given)
        pointwise = outcome.pointwise if forward else ()
        return (value, pointwise), (value, outcome._replace(pointwise=()))

    return (jax.jacfwd if forward else jax.jacrev)(twice, has_aux=True)(x)


class Objective:
    """A likelihood in some coordinates. Its choices are made again on demand, a few times.

    Attributes:
        driver: What counts the evaluations, while it is `showing` them.
    """

    def __init__(self, likelihood: Likelihood, transform: ParameterTransform) -> None:
        self.likelihood, self.transform = likelihood.unlabelled(), transform
        self.limits = transform.limits
        self.driver: Visible | None = None
        self._on_device, self._key = jax.device_put(transform), jax.random.key(0)
        self._choices, self._lenient = _MOST_CHOICES, True

    def __call__(self, x: Vector, key: PRNGKeyArray | None = None) -> Point:
        key = self._key if key is None else key
        found = _derivatives(goes_forward(x), x, self.likelihood, self._on_device, key)
        (gradient, _), (value, outcome) = jax.device_get(found)
        value, gradient, status = float(value), np.asarray(gradient), Status(int(outcome.status))
        finite = np.isfinite([value, *gradient]).all()
        if status == Status.OK and not finite:
            status = Status.NOT_FINITE
        # A filter with too few sub-steps gives no value, but a master equation's mesh does.
        rough = status == Status.TOO_FEW_SUBSTEPS or (self._lenient and status == Status.TRUNCATED)
        value = value if status == Status.OK or (rough and finite) else np.inf
        if self.driver is not None:
            self.driver.count(note=f"log-likelihood {outcome.log_likelihood:.8g}")
        return Point(x, value, gradient, float(outcome.log_likelihood), status)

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

    def scores(self, x: Vector) -> tuple[Float[np.ndarray, "cells times coordinates"], ...]:
        """The pointwise gradients of an approximate log-likelihood. An exact one has none."""
        if not self.likelihood.approximate:
            return ()
        (_, scores), _ = _derivatives(True, x, self.likelihood, self._on_device, self._key)
        return tuple(map(np.nan_to_num, jax.device_get(scores)))

    def choose(self, x: Vector) -> bool:
        """Make the choices suffice at `x`, and say whether that changed them."""
        if not self._choices:
            return False
        try:
            with _CHOOSING:
                chosen = self.likelihood.chosen(self.transform.values(x))
        except MesokinError:
            self._choices -= 1
            return False
        changed = jax.tree.structure(chosen) != jax.tree.structure(self.likelihood)
        self.likelihood, self._choices = chosen, self._choices - changed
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

    @contextlib.contextmanager
    def showing(self, task: str) -> Iterator[Visible]:
        """Count the evaluations on a progress bar, unless one is counting them already."""
        outer = self.driver
        with contextlib.nullcontext(outer) if outer else Visible(task) as self.driver:
            try:
                yield self.driver
            finally:
                self.driver = outer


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
    return likelihood.chosen(), transform
