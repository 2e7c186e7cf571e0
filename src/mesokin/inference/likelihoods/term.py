"""What every kind of data gives a likelihood."""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.inference.likelihoods.forward import ForwardModel, Times
from mesokin.observation.observables import Observation
from mesokin.process.population import Start


class Setting(NamedTuple):
    """The model of one experiment, at some values of the parameters."""

    model: Any
    observation: Observation
    start: Start


class Outcome(NamedTuple):
    """An approximate log-likelihood also gives the `terms` that it is the sum of."""

    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]
    terms: tuple[Float[Array, "cells times"], ...] = ()


class _HasData:
    # Declared outside the dataclass, so that a term holds the data itself or in another field.
    data: Any


class LikelihoodTerm(eqx.Module, _HasData):
    """One experiment's data, and the way in which they are compared with a model."""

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
    def baseline(self) -> bool:
        """Whether some of the data precede t = 0."""
        return False

    @property
    def driven(self) -> dict[str, str]:
        """The column of the data that each of some parameters follows."""
        return {}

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

    def solve(self, setting: Setting) -> Any:
        if self.settled:
            return setting.start
        return self.forward.solve(setting.model, self.ts, setting.start)

    def chosen(self, setting: Setting) -> Self:
        if self.settled:
            return self
        forward = self.forward.chosen(setting.model, self.ts, setting.start)
        return dataclasses.replace(self, forward=forward)

    def review(self, setting: Setting, key: PRNGKeyArray) -> None:
        if not self.settled:
            self.forward.review(setting.model, self.ts, setting.start)


def normal_root(mean: Array, variance: Array) -> tuple[Array, Array]:
    """The entries of `Term.root` for independent normal values."""
    return mean * lax.rsqrt(lax.stop_gradient(variance)), jnp.log(variance) / 2**0.5
