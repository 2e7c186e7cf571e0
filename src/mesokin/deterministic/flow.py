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

from mesokin.deterministic import large_systems
from mesokin.deterministic.steady.relaxation import Levels, relax_to_steady_state
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import Regime, State
from mesokin.network.subsystem import Coordinates, Subsystem, subsystem
from mesokin.numerics.linalg import inverse
from mesokin.process.status import Status

Vector = Float[Array, " size"]
Flags = Bool[Array, " size"]
LinearSolver = Callable[[Array], Callable[[Vector], Vector]]

_LARGEST_DENSE = 100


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
        pick, link = subsystem(structure, structure.species).coordinates
        if not (tied := np.flatnonzero(~pick.any(axis=0))).size:
            return 0.0
        terms = np.abs(link[tied] @ pick) @ self.levels(1e-13 * abs(change) + 1e-15 * abs(y))
        return jnp.zeros_like(change).at[tied].set(terms)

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
    def _coordinates(self) -> Coordinates:
        structure = self.kinetics.structure
        if self.fast is None:
            return subsystem(structure, structure.species).coordinates
        slow, (pick, link) = np.eye(self.fast.size)[~self.fast.mask], self.fast.coordinates
        return Coordinates(np.vstack([slow, pick]), np.hstack([slow.T, link]))

    def velocity(self, t: Array, y: Vector, regime: Regime) -> Vector:
        return self.kinetics.drift(State(t, y, regime))

    def motion(self, t: Array, y: Vector, regime: Regime) -> Vector:
        slow = self.mass * self.velocity(t, y, regime)
        if self.fast is None:
            return jnp.asarray(slow)
        pick, link = self.fast.coordinates
        ageing, jacobian = jax.jacfwd(self.velocity, (0, 1))(t, y, regime)
        return slow - link @ inverse(pick @ jacobian @ link) @ pick @ (ageing + jacobian @ slow)

    def linear_solver(self, t: Array, y: Vector, regime: Regime) -> LinearSolver:
        # In independent coordinates the matrix stays regular however long the step, and every
        # increment respects the conservation laws.
        pick, link = self._coordinates
        kept = np.nonzero(pick)[1]
        if len(kept) > _LARGEST_DENSE:

            def rates(y: Vector) -> Array:
                return self.kinetics.rates(State(t, y, regime))

            structure = self.kinetics.structure
            return large_systems.linear_solver(
                structure, rates, y, self.mass, Coordinates(pick, link)
            )
        tangent = jax.linearize(lambda y: self.velocity(t, y, regime)[kept], y)[1]
        jacobian = jax.vmap(tangent, 1, 1)(link)

        def for_shift(shift: Array) -> Callable[[Vector], Vector]:
            solution = inverse(shift * np.diag(self.mass[kept]) - jacobian)
            return lambda b: link @ (solution @ b[kept])

        return for_shift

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
