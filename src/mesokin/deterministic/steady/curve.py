"""The curve of steady states along a parameter, and Newton's method for a point on it.

Its coordinates are the species that move and then the parameter. Each is logarithmic down to a
floor and linear through zero, so that a step means the same at every scale.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Complex, Float

from mesokin.deterministic.delays import rest
from mesokin.deterministic.delays.characteristic import Response
from mesokin.deterministic.steady.relaxation import Balance, Levels
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.network.subsystem import Subsystem, non_accumulating, subsystem
from mesokin.numerics.compiled import jit
from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.linalg import inverse
from mesokin.numerics.product import product

Place = Float[Any, " coordinates"]

# Newton's method converges quadratically, so after a change this small only rounding is left.
_CONVERGED, _MOST_ITERATIONS = 1e-10, 8
# Beside fast reactions, or close to a branch point, rounding keeps the change up to this large.
_NOISY, _SAME_DIRECTION = 1e-7, 0.99
# The e-folds of a species that count as much as the whole range of the parameter.
_LEAST_SPAN, _MOST_SPAN = 1.0, 10.0


class Scale(NamedTuple):
    """The map between values and coordinates."""

    floors: Place
    spans: Place

    @classmethod
    def of_parameter(cls, low: float, high: float) -> "Scale":
        """One in which the range has length 1."""
        sizes = np.abs([low, high])
        floor = 0.01 * (sizes.min() if np.sign(low) == np.sign(high) else sizes.max())
        return cls(floor, np.arcsinh(high / floor) - np.arcsinh(low / floor))

    @classmethod
    def of_species(cls, levels: Float[np.ndarray, "states members"]) -> "Scale":
        """One that resolves all these states."""
        sizes = np.abs(levels)
        least = np.min(sizes, axis=0, where=sizes > 1e-15 * sizes.max(axis=0), initial=np.inf)
        fallback = least.min() if np.isfinite(least).any() else 1.0
        floors = 0.1 * np.where(np.isfinite(least), least, fallback)
        return cls(
            floors, np.ptp(np.arcsinh(levels / floors), axis=0).clip(_LEAST_SPAN, _MOST_SPAN)
        )

    def place(self, values: Any) -> np.ndarray:
        return np.arcsinh(values / self.floors) / self.spans

    def values(self, place: Any, xp: Any = np) -> Any:
        return self.floors * xp.sinh(place * self.spans)


def equations_of(kinetics: Kinetics) -> tuple[Kinetics, Subsystem]:
    """Ordinary rate equations with the network's steady states, and their species that settle."""
    structure = kinetics.structure
    if structure.steps:
        return rest.resting(kinetics)
    return kinetics, subsystem(structure, non_accumulating(structure))


class Curve(eqx.Module):
    """The steady states of a network as the value called `name` changes."""

    net: Network
    scale: Scale
    name: str = eqx.field(static=True)

    def network(self, place: Place) -> Network:
        return self.net.set({self.name: self.scale.values(place, jnp)[-1]})

    def at(self, place: Place) -> tuple[Balance, Subsystem, Levels]:
        """The equations at this place, and the levels of all their species."""
        kinetics, moving = equations_of(self.network(place).kinetics())
        balance = Balance(kinetics, kinetics.at_start)
        positions = np.maximum(np.cumsum(moving.mask) - 1, 0)
        own = self.scale.values(place, jnp)[positions]
        return balance, moving, jnp.where(moving.mask, own, balance.start)

    def imbalance(self, place: Place) -> Float[Array, " equations"]:
        """The drift of each species, and then the excess in each conserved total."""
        balance, moving, levels = self.at(place)
        excess = moving.laws @ (levels - balance.start)[moving.members]
        return jnp.concatenate([balance.drift(levels)[moving.members], excess])

    def jacobian(self, place: Place) -> Float[Array, "rank rank"]:
        """That of the independent species, whose eigenvalues decide the stability."""
        balance, moving, levels = self.at(place)
        pick, link = moving.coordinates_at(levels)
        return product(product(pick, balance.slopes(levels)), link)

    def resting(self, place: Place) -> tuple[Network, Levels]:
        """The network at this place, and the levels of its own species."""
        return self.network(place), self.at(place)[2][: len(self.net.species)]

    def characteristic(self, place: Place, s: Array, delayed: bool) -> Complex[Array, "rank rank"]:
        """The matrix that is singular if departures can grow as exp(s t)."""
        if not delayed:
            jacobian = self.jacobian(place)
            return s * np.eye(len(jacobian)) - jacobian
        net, levels = self.resting(place)
        response = Response.at(net.kinetics(), levels)
        return response.matrix(s, response.transforms(s)[1])

    def newton_system(self, place: Place, last_row: Array, last: Any) -> tuple[Array, Array]:
        """The matrix and the residual, with one more equation to single out a point of the curve.

        Each conserved total makes one drift redundant, so it also gets an unknown to take up the
        slack. Unlike leaving out a species, that keeps the sign of the determinant along a branch.
        """
        fixed, laws = lax.stop_gradient((self, place)), self.at(place)[1].laws
        slopes = jax.jacfwd(fixed[0].imbalance)(fixed[1])
        sizes = jnp.abs(slopes).max(axis=1) + 1e-300
        slack = np.pad(laws.T, ((0, len(laws) + 1), (0, 0)))
        matrix = jnp.hstack([jnp.vstack([slopes / sizes[:, None], last_row]), slack])
        return matrix, jnp.append(self.imbalance(place) / sizes, last)


class Corrected(NamedTuple):
    """Where Newton's method ended, with its last matrix and the direction of the curve there."""

    place: Place
    tangent: Place
    matrix: Float[Any, "unknowns unknowns"]
    jacobian: Float[Any, "rank rank"]
    converged: Bool[Any, ""]


@jit
def corrected(curve: Curve, guess: Place, normal: Place) -> Corrected:
    """The curve's point in the plane through `guess`. Its tangent is on the `normal`'s side."""
    size = len(guess)

    def iterate(state: tuple) -> tuple:
        place, count = state[0], state[-1]
        matrix, residual = curve.newton_system(place, normal, 0.0)
        response = inverse(matrix)[:size]
        change = response @ residual
        # An extinct species stays at exactly zero, below which its laws may have no value.
        place = jnp.where(jnp.abs(place - change) < 1e-15, 0.0, place - change)
        tangent = response[:, -1] / jnp.linalg.norm(response[:, -1])
        return place, tangent, state[1], matrix, jnp.abs(change).max(), count + 1

    def going(state: tuple) -> Array:
        return (state[-2] > _CONVERGED) & (state[-1] < _MOST_ITERATIONS)

    def solve() -> tuple:
        unknowns = size + len(curve.at(guess)[1].laws)
        start = guess, normal, normal, jnp.zeros((unknowns, unknowns)), jnp.array(np.inf), 0
        return lax.while_loop(going, iterate, start)

    place, tangent, earlier, matrix, change, _ = in_one_kernel(solve)
    jacobian = curve.jacobian(place)
    # Just beyond a corner of the curve, the method hops between its two sides by as little.
    noisy = (change <= _NOISY) & (tangent @ earlier > _SAME_DIRECTION)
    finite = jnp.isfinite(jacobian).all() & jnp.isfinite(tangent).all()
    return Corrected(place, tangent, matrix, jacobian, ((change <= _CONVERGED) | noisy) & finite)


@jit
def delayed_roots(curve: Curve, place: Place) -> tuple[Array, Array]:
    """The `growing_roots` of the delay equations."""
    net, levels = curve.resting(place)
    return rest.growing_roots(net.kinetics(), levels)
