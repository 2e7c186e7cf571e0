"""The cost that a fit minimises, compiled once and evaluated from Python."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import MesokinError
from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.likelihoods.term import Outcome
from mesokin.inference.transform import ParameterTransform, Vector
from mesokin.numerics.compiled import jit
from mesokin.process.driver import progress_bar
from mesokin.process.status import Status

_MOST_FORWARD = 6
OUTGROWN = (Status.TOO_FEW_SUBSTEPS, Status.TRUNCATED)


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


def cost(
    x: Float[Array, " coordinates"],
    likelihood: Likelihood,
    transform: ParameterTransform,
    key: PRNGKeyArray,
) -> tuple[Float[Array, ""], Outcome]:
    outcome = likelihood.evaluate(transform.values(x), key)
    return -outcome.log_likelihood - transform.log_prior(x), outcome


def goes_forward(x: Any) -> bool:
    """Whether to differentiate in forward mode, which compiles twice as fast."""
    return len(x) <= _MOST_FORWARD


@functools.partial(jit, static_argnums=0)
def _derivatives(forward: bool, x: Array, *given: Any) -> tuple[tuple, tuple[Array, Outcome]]:
    """The gradient and, in `forward` mode, that of each term; then the cost and the outcome."""

    def twice(x: Array) -> tuple[tuple, tuple[Array, Outcome]]:
        value, outcome = cost(x, *given)
        return (value, outcome.terms if forward else ()), (value, outcome._replace(terms=()))

    return (jax.jacfwd if forward else jax.jacrev)(twice, has_aux=True)(x)


class Objective:
    """A likelihood over a space. Its choices are made again on demand, at most `choices` times.

    Attributes:
        lenient: Whether a master equation on too few states still counts. That bounds the
            likelihood from below, which serves on the way to an optimum.
    """

    def __init__(
        self, likelihood: Likelihood, transform: ParameterTransform, choices: int = 12
    ) -> None:
        self.likelihood, self.transform, self._choices = likelihood.unlabelled(), transform, choices
        self._on_device, self._key = jax.device_put(transform), jax.random.key(0)
        self._bar: Any = None
        self.lenient = True

    def __call__(self, x: Vector, key: PRNGKeyArray | None = None) -> Point:
        key = self._key if key is None else key
        found = _derivatives(goes_forward(x), x, self.likelihood, self._on_device, key)
        (gradient, _), (value, outcome) = jax.device_get(found)
        value, gradient, status = float(value), np.asarray(gradient), Status(int(outcome.status))
        finite = np.isfinite([value, *gradient]).all()
        if status == Status.OK and not finite:
            status = Status.NOT_FINITE
        # A filter with too few sub-steps gives no value, but a master equation's mesh does.
        rough = status == Status.TOO_FEW_SUBSTEPS or (self.lenient and status == Status.TRUNCATED)
        value = value if status == Status.OK or (rough and finite) else np.inf
        point = Point(x, value, gradient, float(outcome.log_likelihood), status)
        if self._bar is not None:
            self._bar.set_postfix_str(f"log-likelihood {point.log_likelihood:.8g}", refresh=False)
            self._bar.update()
        return point

    def scores(self, x: Vector) -> tuple[Float[np.ndarray, "cells times coordinates"], ...]:
        """The gradient of each term of an approximate log-likelihood. An exact one has none."""
        if not self.likelihood.approximate:
            return ()
        (_, scores), _ = _derivatives(True, x, self.likelihood, self._on_device, self._key)
        return tuple(map(np.nan_to_num, jax.device_get(scores)))

    def choose(self, x: Vector) -> bool:
        """Make the choices suffice at `x`, and say whether that changed them."""
        if not self._choices:
            return False
        try:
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

    def branch(self, choices: int, lenient: bool = False) -> "Objective":
        """A copy whose further choices, which may be costly, are its own."""
        other = copy.copy(self)
        other._choices, other.lenient = choices, lenient
        return other

    @contextlib.contextmanager
    def showing(self, task: str) -> Iterator[None]:
        """Count the evaluations on a progress bar, unless one is counting them already."""
        if self._bar is not None:
            yield
            return
        with progress_bar(task, unit=" evaluations") as self._bar:
            try:
                yield
            finally:
                self._bar = None
