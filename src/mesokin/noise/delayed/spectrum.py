"""The spectrum of the fluctuations about a steady state of the delay equations.

A firing changes the counts now, and again when its steps are completed. One that removes a waiting
molecule takes back a completion. At each frequency that is one random jump, whose second moments
drive the linearised equations as the stoichiometry does without delays.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from mesokin.deterministic.delays.characteristic import Response
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.network.draws import is_draw, source_of
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.noise.jumps import jump_moments
from mesokin.noise.sources.weights import Weights
from mesokin.numerics import filon
from mesokin.numerics.linalg import inverse
from mesokin.results.moments import ratio


class WhiteNoises(NamedTuple):
    """Independent white noises: the firings of each reaction, and then the size of each burst.

    Attributes:
        strengths: Their variance per time, times the volume.
        jumps: What one unit of each changes at once.
        started: The steps that it starts.
        removed: For each step, the share of the species that waits in it that it removes.
        pooled: For two steps in which one species waits, its hazard over its level.
        fates: A factor on the chance in how each step ends, if it is weighted.
    """

    strengths: Float[Array, " sources"]
    jumps: Float[Array, "rank sources"]
    started: Float[Any, "steps sources"]
    removed: Float[Any, "steps sources"]
    pooled: Float[Any, "steps steps"]
    fates: Float[Array, " steps"] | None = None

    @classmethod
    def at(cls, kinetics: Kinetics, levels: Levels, response: Response) -> "WhiteNoises":
        structure, state = kinetics.structure, State.initial(levels)
        rates, scope = kinetics.rates(state), kinetics.scope(state)
        bursts = [(species, rates[j], size) for j, species, size in structure.bursts]
        for step, rate in zip(structure.steps.values(), response.completions, strict=True):
            bursts += [(structure.index[name], rate, size) for name, size in step.bursts]
        sizes = [rate * source_of(size, scope).variance for _, rate, size in bursts]
        made = np.eye(len(levels))[:, [species for species, *_ in bursts]]
        jumps = jnp.hstack([jump_moments(kinetics, state).mean, made])

        waits = _waiting(structure)
        origins = [*range(len(rates)), *(burst.reaction for burst in structure.bursts)]
        origins += [-1] * (jumps.shape[1] - len(origins))
        # Where nothing waits, a firing starts one step whatever its bursts are.
        each = np.outer(~waits.any(axis=1), np.arange(len(origins)) < len(rates))
        started = np.equal.outer(list(structure.steps), origins) * (waits @ jumps + each)
        some = jnp.maximum(np.sign(waits) @ levels, 1e-100)[:, None]
        taken = np.sign(waits) @ np.maximum(-structure.stoichiometry, 0)
        return cls(
            strengths=jnp.append(rates, jnp.array(sizes, float)),
            jumps=response.coordinates.pick @ jumps,
            started=started,
            removed=np.pad(taken, ((0, 0), (0, len(bursts)))) / some,
            pooled=(waits @ waits.T > 0) * response.hazards[:, None] / some,
        )

    def weighted(self, structure: Structure, weights: Weights) -> "WhiteNoises":
        """A fixed delay has no chance of its own: only in which molecule a reaction removes."""
        steps = structure.steps.values()
        bursts = [burst.reaction for burst in structure.bursts]
        later = [i for i, step in enumerate(steps) for _ in step.bursts]
        own = weights.reactions[np.array([*range(len(structure.reactions)), *bursts])]
        factors = jnp.append(own, weights.steps[np.array(later, int)])
        removals = self.removed * self.strengths
        removers = ratio(removals @ factors, removals.sum(axis=1), 1.0)
        fates = jnp.where(np.array([is_draw(x.after) for x in steps]), weights.steps, removers)
        return self._replace(strengths=self.strengths * factors, fates=fates)


def _waiting(structure: Structure) -> Float[np.ndarray, "steps species"]:
    """The steps for each molecule of the first species that waits in each."""
    waits = np.zeros((len(structure.steps), len(structure.species)))
    for row, step in zip(waits, structure.steps.values(), strict=True):
        for name, count in step.reactants[:1]:
            row[structure.index[name]] = 1 / count
    return waits


def density(
    response: Response, sources: WhiteNoises, omega: Array, turns: Any = None
) -> Complex[Array, "rank rank"]:
    """2π times the spectral matrix, at a frequency above zero."""
    s, changes, starts, p = 1j * omega, response.changes, response.starts, response.completed
    transforms, g = response.transforms(s, turns)
    later = transforms[:, None] * sources.started - (starts * g)[:, None] * sources.removed
    spread = inverse(response.matrix(s, g))
    effects, completions = spread @ (sources.jumps + changes @ later), spread @ changes
    # Each step has a delay and a fate of its own. This is p - |F|², with no digits lost near 0.
    own = p * (1 - p) + 2 * p * (s * g).real - (s * g * (s * g).conj()).real
    scatter = jnp.diag(starts * own) - sources.pooled * jnp.outer(starts * g, starts * g.conj())
    if sources.fates is not None:
        scatter *= (sources.fates + sources.fates[:, None]) / 2
    firings = (effects * sources.strengths) @ effects.conj().T
    return firings + completions @ scatter @ completions.conj().T


class DelayedProcess(NamedTuple):
    """Stationary fluctuations with a memory. `readout` gives each name's from the coordinates.

    Attributes:
        panels: Those on which the spectrum can be integrated.
        band: The frequencies between which it has its features.
    """

    response: Response
    sources: WhiteNoises
    panels: filon.Panels
    band: Float[Array, " 2"]
    readout: Float[Array, "names rank"]

    def named_density(self, omega: Array, turns: Any = None) -> Float[Array, " names"]:
        matrix = density(self.response, self.sources, omega, turns)
        return jnp.sum((self.readout @ matrix) * self.readout, axis=1).real


def power(process: DelayedProcess, omega: Float[Array, ""]) -> Float[Array, " names"]:
    """The two-sided spectrum at one angular frequency."""
    # At 0 a total that counts steps under way makes Δ singular. This near it, the spectrum is flat.
    return process.named_density(jnp.maximum(abs(omega), 1e-5 * process.band[0])) / (2 * np.pi)


def autocovariance(process: DelayedProcess, lag: Float[Array, ""]) -> Float[Array, " names"]:
    """Each name's covariance with itself `lag` earlier."""
    periods = process.response.periods
    return filon.integral(process.named_density, periods, process.panels, jnp.abs(lag)) / np.pi
