"""The drift and diffusion of each kind of model, behind one interface."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.deterministic.steady.relaxation import relax_to_steady_state
from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.state import UNCHANGED
from mesokin.network.state import State as Cell
from mesokin.noise.reduction import Linearisation, Reduction
from mesokin.numerics.gaussian import Gaussian
from mesokin.numerics.linalg import congruence, inverse
from mesokin.numerics.lyapunov import lyapunov
from mesokin.process.population import Population
from mesokin.process.state_space import StateSpace, as_covariance
from mesokin.process.status import Status

State = Float[Array, " states"]
Covariance = Float[Array, "states states"]

_NEWTON_STEPS = 50


class Dynamics(eqx.Module):
    """dx = drift dt + noise, whose covariance is diffusion dt."""

    @abc.abstractmethod
    def set(self, values: Mapping[str, Any]) -> Self:
        """With other numbers or inputs for some parameters."""

    @property
    @abc.abstractmethod
    def valid(self) -> Bool[Array, ""]: ...

    @abc.abstractmethod
    def initial(self, start: Population) -> Gaussian: ...

    @abc.abstractmethod
    def drift(self, x: State, t: Array) -> State: ...

    @abc.abstractmethod
    def diffusion(self, x: State, t: Array) -> Covariance: ...

    @abc.abstractmethod
    def scope(self, x: State, t: Array) -> Mapping[str, Any]:
        """Every name that an observable can read."""


class FunctionDynamics(Dynamics):
    """A `StateSpace`. A transition is the drift whose Euler step of `dt` reproduces it."""

    model: StateSpace
    changes: dict[str, Array | Input]

    def set(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, changes={**self.changes, **values})

    @property
    def valid(self) -> Bool[Array, ""]:
        return ~jnp.isnan(self.model.parameters.array).any()

    def _parameters(self, t: Array) -> Mapping[str, Array]:
        changes = {k: v(t) if isinstance(v, Input) else v for k, v in self.changes.items()}
        return Scope((changes, self.model.parameters), {})

    def initial(self, start: Population) -> Gaussian:
        return Gaussian(self.model.mean, self.model.covariance)

    def drift(self, x: State, t: Array) -> State:
        dt = self.model.dt
        t = t + (dt or 0.0)
        value = jnp.asarray(self.model.law(x, t, self._parameters(t)), float)
        return value if dt is None else (value - x) / dt

    def diffusion(self, x: State, t: Array) -> Covariance:
        model, t = self.model, t + (self.model.dt or 0.0)
        noise = (
            model.constant_noise if model.noise is None else model.noise(x, t, self._parameters(t))
        )
        return as_covariance(noise, model.states, "noise") / (model.dt or 1.0)

    def scope(self, x: State, t: Array) -> Mapping[str, Any]:
        return Scope((Named(self.model.states, x), {"t": t}, self._parameters(t)), {})


class NetworkDynamics(Dynamics):
    """A network in levels, with its Langevin noise or else an `additive` one in model units."""

    net: Network
    kinetics: Kinetics
    additive: Covariance | None

    def set(self, values: Mapping[str, Any]) -> Self:
        if not values:
            return self
        net = self.net.set(values)
        return dataclasses.replace(self, net=net, kinetics=net.kinetics())

    @property
    def valid(self) -> Bool[Array, ""]:
        return self.kinetics.valid

    def initial(self, start: Population) -> Gaussian:
        return Gaussian(*start.moments(self.kinetics))

    def drift(self, x: State, t: Array) -> State:
        # Gaussian noise reaches negative levels, where a rate law may have a pole or the wrong
        # sign. Its tangent at zero continues it, which leaves a first-order rate as it is.
        inside = _not_negative(x)
        rates, excess = jax.jvp(
            lambda x: self.kinetics.rates(Cell(t, x, UNCHANGED)), (inside,), (x - inside,)
        )
        return self.kinetics.net_change(rates + excess)

    def diffusion(self, x: State, t: Array) -> Covariance:
        if self.additive is not None:
            scale = self.kinetics.relative_volumes
            return self.additive * jnp.outer(scale, scale)
        return self._langevin(
            self.net.stoichiometry, self.kinetics.rates(Cell(t, _not_negative(x), UNCHANGED))
        )

    def _langevin(self, jumps: Array | np.ndarray, rates: Array) -> Array:
        return (_not_negative(rates) / self.kinetics.volume * jumps) @ jumps.T

    def scope(self, x: State, t: Array) -> Mapping[str, Any]:
        return self.kinetics.scope(Cell(t, x, UNCHANGED))


class SlowDynamics(NetworkDynamics):
    """The slow-scale LNA. The fast species in a state are only a guess at their resting levels."""

    reduction: Reduction = eqx.field(static=True)

    def initial(self, start: Population) -> Gaussian:
        levels, covariance = super().initial(start)
        levels, status = relax_to_steady_state(
            self.kinetics, self.reduction.fast, Cell.initial(levels)
        )
        return Gaussian(levels * jnp.where(status == Status.OK, 1.0, jnp.nan), covariance)

    def settle(self, x: State, t: Array) -> State:
        """`x` with the fast species at rest, by Newton's method, as they are never far from it."""
        pick, link = self.reduction.fast.coordinates
        frozen, guess, now = lax.stop_gradient((self, x, t))

        def imbalance(dynamics: NetworkDynamics, x: State, t: Array) -> Array:
            return pick @ NetworkDynamics.drift(dynamics, x, t)

        def response(x: State) -> Array:
            return link @ inverse(jax.jacfwd(imbalance, 1)(frozen, x, now) @ link)

        def newton(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            x, _, steps = search
            change = response(x) @ imbalance(frozen, x, now)
            moving = jnp.abs(change) > 1e-9 * jnp.abs(x) + 1e-15 * jnp.abs(x).max()
            return x - change, moving.any(), steps + 1

        rest, moving, _ = lax.while_loop(
            lambda search: search[1] & (search[2] < _NEWTON_STEPS),
            newton,
            (guess, jnp.array(True), jnp.array(0)),
        )
        # Each further step makes one more order of derivatives exact: the Jacobian is the first,
        # and the likelihood's gradient the second.
        x, chord = x + (rest - guess), response(rest)
        for _ in range(2):
            x = x - chord @ imbalance(self, x, t)
        return x * jnp.where(moving, jnp.nan, 1.0)

    def linearise(self, settled: State, t: Array) -> Linearisation:
        return self.reduction.linearise(self.kinetics, Cell(t, _not_negative(settled), UNCHANGED))

    def drift(self, x: State, t: Array) -> State:
        return super().drift(self.settle(x, t), t) * ~self.reduction.fast.mask

    def diffusion(self, x: State, t: Array) -> Covariance:
        local = self.linearise(self.settle(x, t), t)
        embed = np.eye(len(x))[:, self.reduction.slow.members]
        return self._langevin(embed @ local.jumps, local.rates)

    def fast_noise(self, settled: State, t: Array) -> Covariance:
        """The stationary covariance of the fast species while the slow ones stand still."""
        pick, link = self.reduction.fast.coordinates
        jacobian = pick @ jax.jacfwd(super().drift)(settled, t) @ link
        source = congruence(jnp.asarray(pick), super().diffusion(settled, t))
        return congruence(jnp.asarray(link), lyapunov(jacobian, source))


def _not_negative(x: Array) -> Array:
    # `maximum` would halve the derivative at zero, where many species start.
    return jnp.where(x < 0, 0.0, x)
