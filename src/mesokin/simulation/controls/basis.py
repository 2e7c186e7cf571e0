"""The functions of the counts that serve as control variates, and the jumps that change them."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.deterministic.steady.multistability import is_linear
from mesokin.network.draws import source_of
from mesokin.network.influence import changed_species, upstream
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import subsystem
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel

# Powers above the second are added as far as this degree, and up to so many functions.
_HIGHEST_DEGREE, _MOST_WITH_HIGH_POWERS = 6, 35
# Squares and products serve 12 species. Beyond that the algebra would cost more than the runs.
_MOST_FUNCTIONS = 90
# Each function needs so many samples, and the fits of all times may hold so many numbers.
_SAMPLES_EACH, _MOST_FITTED = 8, 2**21
# The jumps times the functions, and so the work for each sample.
_MOST_CHANGES = 2**13
# High powers are taken of counts that level off at so many standard deviations.
_LEVEL = 5.0


@dataclasses.dataclass(frozen=True)
class Basis:
    """The monomials in some species up to a degree, the lowest first."""

    layout: ReactionLayout
    species: tuple[int, ...]
    degree: int

    @property
    def size(self) -> int:
        return math.comb(len(self.species) + self.degree, self.degree) - 1

    @property
    def quadratic(self) -> "Basis":
        """The first of them, which make up the means, variances and covariances."""
        return dataclasses.replace(self, degree=min(self.degree, 2))

    @functools.cached_property
    def _factors(self) -> np.ndarray:
        """The places of each monomial's factors among 1, the counts, and those that level off."""
        count, rows = len(self.species), []
        for power in range(1, self.degree + 1):
            first = 1 if power <= 2 else 1 + count
            terms = itertools.combinations_with_replacement(range(first, first + count), power)
            rows += [term + (0,) * (self.degree - power) for term in terms]
        return np.array(rows, np.uint32).T

    def __call__(self, z: Float[Array, "species *samples"]) -> Float[Array, "size *samples"]:
        """At counts that have been standardised."""
        levelled = [z * lax.rsqrt(1 + (z / _LEVEL) ** 2)] if self.degree > 2 else []
        factors = jnp.concatenate([jnp.ones_like(z[:1]), z, *levelled])
        return functools.reduce(jnp.multiply, (factors[places] for places in self._factors))

    @functools.cached_property
    def jumps(self) -> dict[tuple[float, ...], list["_Cause"]]:
        """Each change in the species, with what causes it.

        For a quadratic, a burst of any size acts as a signed mixture of the sizes 0, 1 and 2.
        """
        structure, found = self.layout.structure, defaultdict(list)
        for j, fixed in enumerate(structure.stoichiometry[list(self.species)].T):
            bursts = [
                (i, np.equal(self.species, burst.species))
                for i, burst in enumerate(structure.bursts)
                if burst.reaction == j and burst.species in self.species
            ]
            for sizes in itertools.product(range(3), repeat=len(bursts)):
                sized = list(zip(bursts, sizes, strict=True))
                change = fixed + sum(size * made for (_, made), size in sized)
                if change.any():
                    found[tuple(change)].append(_Cause(j, [(i, size) for (i, _), size in sized]))
        return dict(found)

    def rates(self, model: JumpModel, state: State) -> Float[Array, " jumps"]:
        """The rate of each of the `jumps`."""
        layout = self.layout
        propensities = model.unrolled(state)
        propensities = [*propensities[0]] if layout.stacked else propensities
        propensities += [*model.tabled(state.amounts)] if layout.sparse else []

        @functools.cache
        def shares(burst: int) -> tuple[Array, ...]:
            size = source_of(layout.structure.bursts[burst].size, model.scope(state))
            pairs = (size.variance + size.mean * (size.mean - 1)) / 2  # pyright: ignore[reportAttributeAccessIssue]
            return 1 - size.mean + pairs, size.mean - 2 * pairs, pairs

        def rate(cause: _Cause) -> Array:
            firing = jnp.maximum(propensities[layout.numbers[cause.reaction]], 0.0)
            share = math.prod(shares(burst)[size] for burst, size in cause.sizes)
            # A size may be undefined where its reaction cannot fire.
            return jnp.where(firing > 0, firing * share, 0.0)

        return jnp.stack([sum(map(rate, causes)) for causes in self.jumps.values()])


class _Cause(NamedTuple):
    """A reaction, and a size for each of its bursts."""

    reaction: int
    sizes: list[tuple[int, int]]


@functools.lru_cache(maxsize=128)
def basis_for(
    layout: ReactionLayout, names: tuple[str, ...], alike: bool, samples: int, fits: int
) -> Basis | None:
    """The richest basis for `names` that the samples of each fit can support, if there is any.

    Args:
        alike: Whether all runs start from the same counts, and so share their conserved totals.
    """
    structure = layout.structure
    causes = upstream(structure, names)
    changing = np.asarray(changed_species(structure).any(axis=0))
    chosen = tuple(k for k, i in structure.index.items() if changing[i] and k in causes)
    if not 0 < len(chosen) <= 2 * _MOST_FUNCTIONS or not _only_reactions_change(layout, causes):
        return None
    tied = subsystem(structure, chosen).ties[0] if alike else ()
    species = tuple(structure.index[k] for k in chosen if structure.index[k] not in tied)
    bursting = any(burst.species in species for burst in structure.bursts)
    for degree in range(2 if bursting or is_linear(structure) else _HIGHEST_DEGREE, 0, -1):
        basis = Basis(layout, species, degree)
        most = _MOST_WITH_HIGH_POWERS if degree > 2 else _MOST_FUNCTIONS
        most = min(most, samples / _SAMPLES_EACH, math.sqrt(_MOST_FITTED / fits))
        if basis.size <= most and 0 < basis.size * len(basis.jumps) <= _MOST_CHANGES:
            return basis
    return None


def _only_reactions_change(layout: ReactionLayout, names: set[str]) -> bool:
    """Whether the reactions are all of the generator, as far as these names can tell."""
    structure: Structure = layout.structure
    assigned = {target for event in structure.events for target, _ in event.assignments}
    others = structure.steps or structure.ruled or structure.division or layout.halts
    return not others and assigned.isdisjoint(names & structure.index.keys())
