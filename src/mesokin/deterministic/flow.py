"""The rate equations in the form that the stiff solver takes."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.deterministic import jacobian
from mesokin.deterministic.jacobian import LinearSolver
from mesokin.deterministic.steady.relaxation import Levels, relax_to_steady_state
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import Regime, State
from mesokin.network.subsystem import Subsystem, subsystem
from mesokin.numerics.linalg import inverse
from mesokin.numerics.sparse import times
from mesokin.process.status import Status

Vector = Float[Array, " size"]
Flags = Bool[Array, " size"]


class Flow(eqx.Module):
    """Equations M y' = f(t, y) for a state that begins with the levels of all species."""

    kinetics: eqx.AbstractVar[Kinetics]

    def with_kinetics(self, kinetics: Kinetics) -> Self:
        return dataclasses.replace(self, kinetics=kinetics)

    def levels(self, y: Float[Array, "*batch size"]) -> Float[Array, "*batch species"]:
        return y[..., : len(self.kinetics.structure.species)]

    def rounding(self, y: Vector, change: Vector) -> ArrayLike:
        """The error that no shorter step removes, in a step that changes the state by this much.

        A species that a conservation law ties to others changes by a difference of their changes,
        and those make up for the rounding of their own levels.
        """
        structure = self.kinetics.structure
        tied, laws = subsystem(structure, structure.species).ties
        if not len(tied):
            return 0.0
        weights = np.zeros((len(y), laws.shape[1]))
        weights[tied] = np.abs(laws)
        weights[tied, tied] = 0.0
        return times(weights, self.levels(1e-13 * abs(change) + 1e-15 * abs(y)))

    @property
    def can_leak(self) -> bool:
        """Whether a step can put rounding error into a species that nothing makes."""
        return True

    @property
    def implicit_cost(self) -> float:
        """About how many explicit steps take as long as an implicit one."""
        return 2.5

    def dormant(self, t: Array, y: Vector, seen: Flags, regime: Regime) -> Flags:
        """The species that have never been `seen` above zero, and that the others do not make."""
        levels, seen = self.levels(y), self.levels(seen)
        idle = ~seen & (self.kinetics.drift(State(t, levels * seen, regime)) == 0)
        return jnp.pad(idle, (0, len(y) - len(levels)))

    @property
    @abc.abstractmethod
    def mass(self) -> np.ndarray:
        """The diagonal of M."""

    @abc.abstractmethod
    def velocity(self, t: Array, y: Vector, regime: Regime) -> Vector:
        """f(t, y)."""

    @abc.abstractmethod
    def motion(self, t: Array, y: Vector, regime: Regime) -> Vector:
        """y', also for the components that have an algebraic equation."""

    @abc.abstractmethod
    def linear_solver(self, t: Array, y: Vector, regime: Regime) -> LinearSolver:
        """What `rosenbrock_step` needs at this point."""

    @abc.abstractmethod
    def settle(self, t: Array, y: Vector, regime: Regime) -> tuple[Vector, Int[Array, ""]]:
        """`y` with its algebraic equations solved, and a status."""

    @abc.abstractmethod
    def moved(self, y: Vector, move: Callable[[Levels], Levels]) -> Vector:
        """The state after an event has mapped the levels by `move`."""

    def fired(self, y: Vector, fire: Callable[..., Levels]) -> Vector:
        """Likewise for events, whose map also takes a `Drawer` after the levels."""
        return self.moved(y, fire)

    @abc.abstractmethod
    def magnitude(self, y: Vector) -> Vector:
        """What the error of each component is measured against."""

    @abc.abstractmethod
    def largest(self, magnitude: Vector) -> ArrayLike:
        """For each component, the largest magnitude among those of its kind."""


class RateFlow(Flow):
    """The rate equations, with the `fast` species, if any, held at their quasi-steady state."""

    kinetics: Kinetics
    fast: Subsystem | None = eqx.field(static=True, default=None)

    @property
    def mass(self) -> np.ndarray:
        return np.ones(len(self.kinetics.initial)) if self.fast is None else 1.0 - self.fast.mask

    @property
    def _totals(self) -> Subsystem:
        structure = self.kinetics.structure
        return self.fast or subsystem(structure, structure.species)

    @property
    def can_leak(self) -> bool:
        return jacobian.can_leak(self.kinetics.structure, self._totals, self.mass > 0)

    def velocity(self, t: Array, y: Vector, regime: Regime) -> Vector:
        return self.kinetics.drift(State(t, y, regime))

    def motion(self, t: Array, y: Vector, regime: Regime) -> Vector:
        slow = self.mass * self.velocity(t, y, regime)
        if self.fast is None:
            return jnp.asarray(slow)
        pick, link = self.fast.coordinates
        ageing, slopes = jax.jacfwd(self.velocity, (0, 1))(t, y, regime)
        return slow - link @ inverse(pick @ slopes @ link) @ pick @ (ageing + slopes @ slow)

    def linear_solver(self, t: Array, y: Vector, regime: Regime) -> LinearSolver:
        state = State(t, y, regime)
        return jacobian.linear_solver(self.kinetics, state, self._totals, self.mass > 0)

    def settle(self, t: Array, y: Vector, regime: Regime) -> tuple[Vector, Int[Array, ""]]:
        if self.fast is None:
            return y, jnp.array(Status.OK, jnp.int32)
        y, status = relax_to_steady_state(self.kinetics, self.fast, State(t, y, regime))
        return y, jnp.where(status == Status.OK, status, jnp.int32(Status.FAST_UNSTABLE))

    def moved(self, y: Vector, move: Callable[[Levels], Levels]) -> Vector:
        return move(y)

    def magnitude(self, y: Vector) -> Vector:
        return jnp.abs(y)

    def largest(self, magnitude: Vector) -> ArrayLike:
        structure = self.kinetics.structure
        if not structure.ruled:
            return magnitude.max(initial=0.0)
        # A rule's variable has a unit of its own, as a size of 1e-15 litres has beside counts.
        # Only one that rises from zero needs to borrow a scale.
        ruled = np.isin(structure.species, structure.ruled)
        own = jnp.where(self.kinetics.initial == 0, magnitude.max(), 0.0)
        return jnp.where(ruled, own, jnp.max(magnitude * ~ruled))
