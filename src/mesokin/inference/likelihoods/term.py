"""What every kind of data gives a likelihood, and the forward models that solve the network."""

import abc
import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.network.network import Network
from mesokin.observation.observables import Observation
from mesokin.observation.padding import padded, padded_data
from mesokin.observation.wiring import Wiring
from mesokin.process.arguments import Sampling
from mesokin.process.population import Start

Times = Float[Array, " times"] | None


class Setting(NamedTuple):
    """The model of one experiment, at some values of the parameters."""

    model: Any
    observation: Observation
    start: Start


class Outcome(NamedTuple):
    """A log-likelihood, and what a fit reads of its structure.

    Attributes:
        pointwise: The terms of the sum.
        roots: Finite arrays whose Jacobian J estimates the information in these data as JᵀJ. It
            guides a search and enters no result, so it may be rough. Without any, L-BFGS searches.
        residuals: From a term, a function that gives its `Residuals`. A condition calls it.
    """

    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]
    pointwise: tuple[Float[Array, "cells times"], ...] = ()
    roots: tuple[Array, ...] = ()
    residuals: Any = None


def scatter_root(
    logs: Float[Array, "times outcomes"], cells: Float[Array, "times outcomes"]
) -> Array:
    """A root from the scatter of the scores of `cells`, each of which has the log-chance `logs`.

    Far from the optimum the scores share a large mean, which says nothing of the curvature. Only
    one cell's worth of it is kept, so that a lone cell still counts.
    """
    logs, count = jnp.where(cells > 0, logs, 0.0), jnp.maximum(cells.sum(axis=1, keepdims=True), 1)
    mean = jnp.sum(cells * logs, axis=1, keepdims=True) / count
    return jnp.sqrt(cells) * (logs - mean * (1 - count**-0.5))


class ForwardModel(eqx.Module):
    """A way to solve a network at the times `ts` or, without them, for its stationary state.

    Attributes:
        sampling: Which dividing cells it describes, as the user gave it.
        statistics: The kinds of `Statistics` that its solutions give.
        snapshots: Whether each row of a table is one cell, which has the network's own noise.
        chooses: Whether it has anything to choose or to review, which takes a concrete start.
    """

    sampling: Sampling | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    title: ClassVar[str]
    statistics: ClassVar[tuple[str, ...]]
    snapshots: ClassVar[bool] = True
    chooses: ClassVar[bool] = True

    @abc.abstractmethod
    def solve(self, net: Network, ts: Times, start: Start) -> Any: ...

    @abc.abstractmethod
    def term(self, net: Network, observation: Observation, rows: Any, settled: bool) -> Any:
        """The `RowTerm` that compares its solution with these `DataRows`."""

    def sampled(self, sampling: Sampling | None) -> Self:
        """The same for these cells. Subclasses have constructors of their own, so it is copied."""
        new = copy.copy(self)
        object.__setattr__(new, "sampling", sampling)
        return new

    def watching(self, net: Network, names: Iterable[str]) -> Self:
        """One that need only be right for these names."""
        return self

    def at_equilibrium(self, net: Network) -> Self:
        """The one that finds the stationary start of its time courses."""
        return self

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        """With choices that suffice for these concrete values. Those that still do are kept."""
        return self

    def review(self, net: Network, ts: Times, start: Start) -> None:
        """Warn if the approximation is poor at these concrete values."""


class LikelihoodTerm(eqx.Module):
    """One experiment's data, and the way in which they are compared with a model.

    Attributes:
        follows_cells: Whether it follows each cell from one measurement to the next.
    """

    data: Any
    wiring: Wiring = eqx.field(static=True)

    follows_cells: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def title(self) -> str: ...

    @property
    def random(self) -> bool:
        """Whether the log-likelihood is a Monte Carlo estimate."""
        return False

    @property
    def approximate(self) -> bool:
        """Whether it takes the network's noise for Gaussian, so that its curvature misleads."""
        return False

    @property
    def chooses(self) -> bool:
        """Whether it has anything to choose or to review. A setting may take a solve to find."""
        return True

    def padded(self) -> Self:
        """With empty measurements up to round sizes, so that other data share its compilation."""
        return dataclasses.replace(self, data=padded_data(self.data, self.wiring))

    def flexible(self) -> Self:
        """The same for forward mode alone, where new choices may need no new compilation."""
        return self

    @abc.abstractmethod
    def at_equilibrium(self, net: Network) -> ForwardModel:
        """What finds a stationary start for it."""

    @abc.abstractmethod
    def chosen(self, setting: Setting) -> Self:
        """With choices that suffice for a concrete setting. Those that still do are kept."""

    @abc.abstractmethod
    def review(self, setting: Setting, key: PRNGKeyArray) -> None:
        """Warn if the approximation is poor in a concrete setting."""

    @abc.abstractmethod
    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome: ...

    @abc.abstractmethod
    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        """The data less their prediction, in standard deviations."""

    @abc.abstractmethod
    def sample(self, setting: Setting, key: PRNGKeyArray) -> Any:
        """New data of the same design."""

    @abc.abstractmethod
    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        """A vector whose Jacobian J gives the expected Fisher information as JᵀJ."""


class SolvedTerm(LikelihoodTerm):
    """A term that solves the network once, at the times `ts`.

    Without times the solution is stationary. If it is `settled` too, the start is that solution.
    """

    forward: ForwardModel
    ts: Times
    settled: bool = eqx.field(static=True)

    @property
    def title(self) -> str:
        return self.forward.title

    @property
    def chooses(self) -> bool:
        return self.forward.chooses and not self.settled

    def padded(self) -> Self:
        return dataclasses.replace(self, ts=None if self.ts is None else padded(self.ts))

    def at_equilibrium(self, net: Network) -> ForwardModel:
        return self.forward.at_equilibrium(net)

    def solve(self, setting: Setting) -> Any:
        if self.settled:
            return setting.start
        return self.forward.solve(setting.model, self.ts, setting.start)

    def chosen(self, setting: Setting) -> Self:
        forward = self.forward.chosen(setting.model, self.ts, setting.start)
        return dataclasses.replace(self, forward=forward)

    def review(self, setting: Setting, key: PRNGKeyArray) -> None:
        self.forward.review(setting.model, self.ts, setting.start)
