"""Each kind of model as a stochastic differential equation: a drift, a diffusion and jumps."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.deterministic.steady.relaxation import relax_to_steady_state
from mesokin.network.draws import Drawer
from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.state import State
from mesokin.noise.jumps import jump_moments
from mesokin.noise.reduction import Linearisation, Reduction
from mesokin.noise.stepping import Vector
from mesokin.numerics.gaussian import Gaussian
from mesokin.numerics.linalg import congruence, inverse
from mesokin.numerics.lyapunov import lyapunov
from mesokin.numerics.product import LARGEST_WRITTEN_OUT, product
from mesokin.process.population import Population
from mesokin.process.schedule import Schedule
from mesokin.process.state_space import StateSpace, as_covariance
from mesokin.process.status import Status

Covariance = Float[Array, "size size"]

# Newton's method starts beside the root, so one that needs more steps than this has lost it.
_NEWTON_STEPS = 50
# It stops at a change of this share of each level, or at the rounding error of the largest.
_SETTLED, _ROUNDING = 1e-9, 1e-15


class Sde(eqx.Module):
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
    def drift(self, state: State) -> Vector: ...

    @property
    def timed(self) -> bool:
        """Whether the drift may depend on the time."""
        return True

    def nearest(self, amounts: Vector) -> Vector:
        """The nearest amounts at which the laws of the drift hold as they are written."""
        return amounts

    def drift_within(self, state: State) -> Vector:
        """The drift at such amounts, which takes less work."""
        return self.drift(state)

    @abc.abstractmethod
    def diffusion(self, state: State) -> Covariance: ...

    @abc.abstractmethod
    def scope(self, state: State) -> Mapping[str, Any]:
        """Every name that an observable can read."""


class FunctionSde(Sde):
    """A `StateSpace`. A transition is the drift whose Euler step of `dt` reproduces it."""

    model: StateSpace
    changes: dict[str, Array | Input]

    def set(self, values: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, changes={**self.changes, **values})

    @property
    def valid(self) -> Bool[Array, ""]:
        return ~jnp.isnan(self.model.parameters.array).any()

    def _parameters(self, t: Any) -> Mapping[str, Array]:
        changes = {k: v(t) if isinstance(v, Input) else v for k, v in self.changes.items()}
        return Scope((changes, self.model.parameters), {})

    def _arguments(self, state: State) -> tuple:
        t = state.t + (self.model.dt or 0.0)
        return state.amounts, t, self._parameters(t)

    def initial(self, start: Population) -> Gaussian:
        return Gaussian(self.model.mean, self.model.covariance)

    def drift(self, state: State) -> Vector:
        value = jnp.asarray(self.model.law(*self._arguments(state)), float)
        return value if self.model.dt is None else (value - state.amounts) / self.model.dt

    def diffusion(self, state: State) -> Covariance:
        model = self.model
        noise = model.noise(*self._arguments(state)) if model.noise else model.constant_noise
        return as_covariance(noise, model.states, "noise") / (model.dt or 1.0)

    def scope(self, state: State) -> Mapping[str, Any]:
        values = Named(self.model.states, state.amounts)
        return Scope((values, {"t": state.t}, self._parameters(state.t)), {})


class NetworkSde(Sde):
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

    @property
    def timed(self) -> bool:
        return bool(self.net.structure.clocks)

    def _physical(self, state: State) -> State:
        """With no level below zero, except those of species that may have either sign."""
        least = np.where(self.net.structure.signed, -np.inf, 0.0)
        # `maximum` would halve the derivative at zero, where many species start.
        return state.holding(lax.select(state.amounts < least, least, state.amounts))

    def nearest(self, amounts: Vector) -> Vector:
        return self._physical(State.initial(amounts)).amounts

    def drift_within(self, state: State) -> Vector:
        if self.net.structure.bursts:
            return self.kinetics.drift(state)
        rates = self.kinetics.rates(state)
        if len(rates) > LARGEST_WRITTEN_OUT:
            return self.kinetics.net_change(rates)
        return product(self.net.stoichiometry.astype(float), rates)

    def drift(self, state: State) -> Vector:
        # Gaussian noise reaches negative levels, where a rate law may have a pole or the wrong
        # sign. Its tangent at zero continues it, which leaves a first-order rate as it is.
        inside = self._physical(state).amounts
        bursts = self.net.structure.bursts
        laws = self.kinetics.drift if bursts else self.kinetics.rates
        at, excess = jax.jvp(lambda x: laws(state.holding(x)), (inside,), (state.amounts - inside,))
        return at + excess if bursts else self.kinetics.net_change(at + excess)

    def diffusion(self, state: State) -> Covariance:
        if self.additive is not None:
            scale = self.kinetics.relative_volumes
            return self.additive * jnp.outer(scale, scale)
        state = self._physical(state)
        jumps, rates = jump_moments(self.kinetics, state).mean, self.kinetics.rates(state)
        return self._langevin(state, jumps, rates, lambda: np.eye(len(jumps)))

    def _langevin(self, state: State, jumps: Any, rates: Array, effect: Callable[[], Any]) -> Array:
        """For reactions with these mean `jumps`, and the `effect` of each molecule of a burst."""
        rates = jnp.where(rates < 0, 0.0, rates) / self.kinetics.volume
        noise = product(rates * jumps, jumps.T.astype(float))
        if not self.net.structure.bursts:
            return noise
        return noise + jump_moments(self.kinetics, state).scatter(rates, effect())

    def scope(self, state: State) -> Mapping[str, Any]:
        return self.kinetics.scope(state)

    def after(self, schedule: Schedule, jump: Array, before: State, drawer: Drawer | None) -> State:
        """A cell just after the events of one of the schedule's jumps."""
        return schedule.across(self.kinetics, jump, before, drawer)


class SlowScaleSde(NetworkSde):
    """The slow-scale LNA. The fast species in a state are only a guess at their resting levels."""

    reduction: Reduction = eqx.field(static=True)

    def _relaxed(self, state: State) -> Vector:
        levels, status = relax_to_steady_state(self.kinetics, self.reduction.fast, state)
        return levels * jnp.where(status == Status.OK, 1.0, jnp.nan)

    def initial(self, start: Population) -> Gaussian:
        levels, covariance = super().initial(start)
        return Gaussian(self._relaxed(State.initial(levels)), covariance)

    def after(self, schedule: Schedule, jump: Array, before: State, drawer: Drawer | None) -> State:
        # An event can leave the fast species too far from rest for `settle` to find the way.
        state = super().after(schedule, jump, self.settle(before), drawer)
        frozen, guess = lax.stop_gradient((self, state.changed(triggers=None)))
        return state.holding(state.amounts + (frozen._relaxed(guess) - guess.amounts))

    def settle(self, state: State) -> State:
        """With the fast species at rest, by Newton's method, as they are never far from it."""
        pick, link = self.reduction.fast.coordinates
        frozen, guess = lax.stop_gradient((self, state))

        def imbalance(x: Vector, sde: NetworkSde = frozen, state: State = guess) -> Array:
            return pick @ NetworkSde.drift(sde, state.holding(x))

        def response(x: Vector) -> Array:
            return link @ inverse(jax.jacfwd(imbalance)(x) @ link)

        def newton(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            x, _, steps = search
            change = response(x) @ imbalance(x)
            moving = jnp.abs(change) > _SETTLED * jnp.abs(x) + _ROUNDING * jnp.abs(x).max()
            return x - change, moving.any(), steps + 1

        rest, moving, _ = lax.while_loop(
            lambda search: search[1] & (search[2] < _NEWTON_STEPS),
            newton,
            (guess.amounts, jnp.array(True), jnp.array(0)),
        )
        # Each further step makes one more order of derivatives exact: the Jacobian is the first,
        # and the likelihood's gradient the second.
        x, chord = state.amounts + (rest - guess.amounts), response(rest)
        for _ in range(2):
            x = x - chord @ imbalance(x, self, state)
        return state.holding(x * jnp.where(moving, jnp.nan, 1.0))

    def linearise(self, settled: State) -> Linearisation:
        return self.reduction.linearise(self.kinetics, self._physical(settled))

    def drift(self, state: State) -> Vector:
        return super().drift(self.settle(state)) * ~self.reduction.fast.mask

    def nearest(self, amounts: Vector) -> Vector:
        return amounts

    def drift_within(self, state: State) -> Vector:
        return self.drift(state)

    def diffusion(self, state: State) -> Covariance:
        state = self._physical(self.settle(state))
        local = self.reduction.linearise(self.kinetics, state)
        embed = np.eye(len(state.amounts))[:, self.reduction.slow.members]
        return self._langevin(
            state,
            embed @ local.jumps,
            local.rates,
            lambda: embed @ self.reduction.effect(local.transfer),
        )

    def fast_noise(self, settled: State) -> Covariance:
        """The stationary covariance of the fast species while the slow ones stand still."""
        pick, link = self.reduction.fast.coordinates_at(settled.amounts)
        source = congruence(pick, super().diffusion(settled))
        return congruence(link, lyapunov(self.linearise(settled).fast_jacobian, source))
