"""The LNA's estimated error, from the network as far out as its noise reaches.

The next order of the expansion knows only derivatives at the steady state. A law that is flat there
can switch a few standard deviations away, or whenever a promoter does, and the restoring pull
can fade. So each species is moved over its range, and the estimate is withdrawn where that shows.
The limits below keep it within a factor of 3 on networks like those of `benchmarks/error_bars.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.deterministic.steady.multistability import Roots, differ
from mesokin.network.influence import downstream
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import State
from mesokin.network.subsystem import Coordinates
from mesokin.noise.accuracy.expansion import Fluctuations
from mesokin.noise.jumps import Jumps, jump_moments
from mesokin.noise.spectrum import Process
from mesokin.numerics.linalg import congruence, inverse
from mesokin.numerics.lyapunov import lyapunov
from mesokin.results.moments import ratio

Function = Callable[[Float[Array, " species"]], Float[Array, " values"]]

# The bulk of a distribution, in standard deviations. The outermost points weigh 1e-6.
_BULK = np.array([-5.0, -4.0, -3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0])
_BULK_WEIGHTS = np.exp(-(_BULK**2) / 2) / np.sqrt(2 * np.pi)
# Rare jumps, in units of the size that the skew implies. Their lengths scatter as lifetimes do.
_JUMPS = np.array([1.0, 2.0, 4.0, 8.0])
_JUMP_WEIGHTS = np.exp(1 - _JUMPS) / _JUMPS
# There is no estimate beyond these sizes, relative to the mean and variance: of the next order,
_LARGEST_CORRECTION = np.array([[0.5], [0.5]])
# of what the cubics leave out,
_LARGEST_MISFIT = np.array([[0.1], [0.3]])
# or of the mean's correction in standard deviations.
_LARGEST_SHIFT = 0.25
# Nor if a fading pull adds this much to a variance, or a third of it and twice the estimate.
_LARGEST_WIDENING = 0.3
# The pull is followed for so many species, over so many points, to at least so many sds.
_MOST_PATHS, _PATH_POINTS, _PATH_LENGTH = 16, 32, 25.0


class Expansion(NamedTuple):
    """The LNA at a steady state, with its next order.

    Attributes:
        moments: The mean and the variance of each name, in model units.
        added: What the next order adds to them.
    """

    kinetics: Kinetics
    levels: Float[Array, " species"]
    coordinates: Coordinates
    process: Process
    spread: Fluctuations
    moments: Named
    added: Float[Array, "2 names"]

    @property
    def jumps(self) -> Float[Array, "rank reactions"]:
        return self.coordinates.pick @ self.sizes.mean

    @property
    def sizes(self) -> Jumps:
        return jump_moments(self.kinetics, State.initial(self.levels))

    @property
    def gains(self) -> Float[Array, "rank reactions"]:
        """How far a lasting change in each rate moves the steady state."""
        return -inverse(self.process.drift) @ self.jumps

    @property
    def covariance(self) -> Float[Array, "species species"]:
        return congruence(self.coordinates.link, self.process.covariance)

    @property
    def third(self) -> Float[Array, " species"]:
        """The third cumulant of each species."""
        return jnp.einsum("ia,ib,ic,abc->i", *[self.coordinates.link] * 3, self.spread.third)

    def read(self, levels: Float[Array, " species"]) -> Float[Array, " names"]:
        return self.kinetics.read(self.moments.names, State.initial(levels))


def estimated_errors(lna: Expansion, roots: Roots | None) -> Float[Array, "2 names"]:
    """The LNA's relative errors in the mean and the variance, infinite where they are unknown.

    `roots` are the network's steady states, unless it is linear.
    """
    structure, names, moments = lna.kinetics.structure, lna.moments.names, lna.moments.array
    correction, left_out = _relative(lna.added, moments), _relative(_left_out(lna), moments)
    errors = jnp.maximum(correction, left_out)
    lost = ((correction > _LARGEST_CORRECTION) | (left_out > _LARGEST_MISFIT)).any(axis=0)
    if roots is not None:
        lna, of_species = lax.stop_gradient(lna), np.array(structure.species)[:, None] == names
        shifted = lna.added[0] ** 2 > _LARGEST_SHIFT**2 * jnp.abs(moments[1])
        estimate = of_species @ jnp.nan_to_num(lax.stop_gradient(errors[1]))
        elsewhere = jnp.any(roots.stable[:, None] & differ(roots.levels, lna.levels), axis=0)
        astray = of_species @ (lost | shifted) | _widens(lna, estimate) | elsewhere
        # The probes follow the laws of rates, and not those of bursts.
        unprobed = [burst.species for burst in structure.bursts if structure.changes(burst.size)]
        astray |= np.isin(np.arange(len(structure.species)), unprobed)
        lost |= jnp.matmul(astray, downstream(structure, names))
    return jnp.where(lost, jnp.inf, errors)


def _relative(change: Array, base: Array) -> Array:
    return jnp.abs(ratio(change, base, 0.0)) + jnp.where((base == 0) & (change != 0), jnp.inf, 0.0)


def _left_out(lna: Expansion) -> Float[Array, "2 names"]:
    """How far what their cubics leave out of the laws and formulas can move each moment."""
    structure, volume = lna.kinetics.structure, lna.kinetics.volume
    probes = Probes.of(lna.levels, lna.covariance, lna.third, 1 / volume)
    shift = slope = size = variance = jnp.zeros(len(lna.moments))
    if structure.formulas:
        shift, slope, size = misfit(lna.read, lna.levels, probes)
    orders = (sum(count for _, count in r.reactants) for r in structure.reactions)
    if structure.varying or max(orders, default=0) > 3:
        rates = misfit(lambda x: lna.kinetics.rates(State.initial(x)), lna.levels, probes)
        readout = jax.jacfwd(lna.read)(lna.levels) @ lna.coordinates.link
        gains = jnp.abs(readout @ lna.gains)
        shift, slope, size = (
            x + gains @ y for x, y in zip((shift, slope, size), rates, strict=True)
        )
        diffusion = (lna.jumps * rates.mean) @ lna.jumps.T
        if structure.bursts:
            diffusion += lna.sizes.scatter(rates.mean, lna.coordinates.pick)
        noise = lyapunov(lna.process.drift, diffusion / volume)
        variance = jnp.sum((readout @ noise) * readout, axis=1)
    return jnp.stack([shift, variance + 2 * _root(lna.moments.array[1]) * slope + size**2])


def _root(square: Array) -> Array:
    return jnp.sqrt(jnp.where(square > 0, square, 1.0)) * (square > 0)


class Probes(NamedTuple):
    """For each species, points along its line: their shift, weight and length in sds."""

    shifts: Float[Array, "lines points species"]
    weights: Float[Array, "lines points"]
    lengths: Float[Array, "lines points"]

    @classmethod
    def of(
        cls,
        levels: Float[Array, " species"],
        covariance: Float[Array, "species species"],
        third: Float[Array, " species"],
        molecule: Float[Array, ""],
    ) -> "Probes":
        """From the covariance, each species' third cumulant, and the level of one molecule."""
        noisy = jnp.diag(covariance) > 1e-30 * molecule**2
        variance = jnp.where(noisy, jnp.diag(covariance), 1.0)[:, None]
        size = jnp.maximum(jnp.abs(third[:, None]) / variance, molecule)
        jumps = jnp.where(third < 0, -1.0, 1.0)[:, None] * size * _JUMPS
        distances = jnp.hstack([jnp.sqrt(variance) * _BULK, jumps])
        chance = jnp.minimum(variance / size**2, 0.25) * _JUMP_WEIGHTS
        weights = jnp.hstack([jnp.tile(_BULK_WEIGHTS, (len(levels), 1)), chance]) * noisy[:, None]
        shifts = distances[:, :, None] * (covariance * noisy[:, None] / variance)[:, None]
        return cls(jnp.maximum(shifts, -levels), weights, distances / jnp.sqrt(variance))


class Misfit(NamedTuple):
    """What a function's cubic leaves out, along whichever line it is most.

    Attributes:
        mean: The size of its mean.
        slope: That of its covariance with a species, per standard deviation.
        size: Its root mean square.
    """

    mean: Float[Array, " values"]
    slope: Float[Array, " values"]
    size: Float[Array, " values"]


def misfit(function: Function, levels: Float[Array, " species"], probes: Probes) -> Misfit:
    """How far `function` is from its cubic about `levels`, at the probes."""

    def remainder(shift: Array) -> Array:
        along, cubic = lambda s: function(levels + s * shift), function(levels)
        value = along(1.0)
        for order in (1, 2, 6):
            along = jax.jacfwd(along)
            cubic += along(0.0) / order
        # A formula such as a ratio can be undefined where a count is zero.
        rounding = jnp.abs(value - cubic) <= 1e-9 * jnp.abs(value)
        return jnp.where(rounding | ~jnp.isfinite(value), 0.0, value - cubic)

    def along_line(line: Probes) -> Misfit:
        left = jax.vmap(remainder)(line.shifts)
        mean, slope = line.weights @ left, (line.weights * line.lengths) @ left
        return Misfit(jnp.abs(mean), jnp.abs(slope), _root(line.weights @ left**2))

    return Misfit(*(x.max(axis=0) for x in lax.map(along_line, probes)))


def _widens(lna: Expansion, estimate: Float[Array, " species"]) -> Bool[Array, " species"]:
    """Whether a fading pull widens each species' distribution by more than its `estimate` allows.

    That happens beside a state that is almost stable. The species most in doubt are looked at.
    """
    if not len(lna.process.drift):
        return jnp.zeros(len(estimate), bool)
    doubt, chosen = lax.top_k(estimate, min(len(estimate), _MOST_PATHS))
    widening = jax.vmap(lambda i: _widening(lna, i))(chosen)
    wide = widening > jnp.clip(2 * doubt, _LARGEST_WIDENING / 3, _LARGEST_WIDENING)
    return jnp.zeros(len(estimate), bool).at[chosen].set(wide)


def _widening(lna: Expansion, species: Array) -> Float[Array, ""]:
    """By what share the true pull raises one species' mean square over what a linear one gives.

    The species diffuses along the path on which the others' drift keeps the direction that it has
    near the mean. If the species never changes, this is NaN.
    """
    link, jacobian = jnp.asarray(lna.coordinates.link), lna.process.drift
    row, variance = link[species], lna.covariance[species, species]
    line = lna.process.covariance @ row / jnp.sqrt(variance)
    shares = (row @ lna.gains) ** 2
    if lna.kinetics.structure.bursts:
        shares += (row @ inverse(jacobian) @ lna.coordinates.pick) ** 2 @ lna.sizes.variance
    jump = jnp.maximum(jnp.abs(lna.third[species]) / variance, 1 / lna.kinetics.volume)
    length = jnp.maximum(_PATH_LENGTH, 2 * jump / jnp.sqrt(variance))
    z = 0.2 * (length / 0.2) ** np.linspace(0, 1, _PATH_POINTS)

    def rates(y: Array) -> Array:
        return lna.kinetics.rates(State.initial(jnp.maximum(lna.levels + link @ y, 0.0)))

    def newton(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        slopes = jnp.column_stack([lna.jumps @ jax.jacfwd(rates)(state[0]), -jacobian @ line])
        step = inverse(jnp.vstack([slopes, jnp.append(row, 0.0)]))[:, :-1] @ lna.jumps
        step = -step @ rates(state[0])
        return state[0] + step[:-1], step[-1]

    def advance(y: Array, distance: Array) -> tuple[Array, tuple[Array, Array]]:
        y, pull = lax.fori_loop(0, 2, newton, (y + distance * line, jnp.zeros(())))
        # The path ends where a species runs out.
        y = jnp.where(jnp.all(lna.levels + link @ y >= 0), y, jnp.nan)
        return y, (pull, shares @ rates(y) / (shares @ rates(0 * line)) + 0 * y.sum())

    sides, steps = np.array([[-1.0], [1.0]]), jnp.diff(z, prepend=0.0)
    pull, noise = jax.vmap(lambda x: lax.scan(advance, 0 * line, x)[1])(sides * steps)

    def mean_square(pull: Array) -> Array:
        slopes = jnp.pad(pull / noise, ((0, 0), (1, 0)))
        potential = jnp.cumsum(steps * (slopes[:, 1:] + slopes[:, :-1]) / 2, axis=1)
        density = jnp.exp(-jnp.maximum(potential, -200.0)) / jnp.maximum(noise, 0.01)
        weights = jnp.nan_to_num(density) * (steps + jnp.append(steps[1:], 0.0)) / 2
        return jnp.sum(weights * z**2) / (weights.sum() + steps[0])

    return mean_square(pull * sides) / mean_square(jnp.asarray(z)) - 1
