"""A split into slow and fast species, and the linear noise of the slow ones.

The methods differ in one thing only: the jump in the slow species that each reaction is held
responsible for. With no fast species they are all the full LNA.
"""

import dataclasses
import functools
import warnings
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import MesokinWarning, ModelError, listing, unknown_name
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import Subsystem, accumulating, non_accumulating, subsystem
from mesokin.noise.jumps import jump_moments
from mesokin.noise.sources.weights import Weights
from mesokin.numerics.exact import column_basis
from mesokin.numerics.linalg import inverse
from mesokin.numerics.product import product
from mesokin.process.stages import pools_of, shown, shown_species

MethodName: TypeAlias = Literal["LNA", "ssLNA", "hLNA", "Pahlajani"]


class Linearisation(NamedTuple):
    """The slow species' fluctuations about one state, in levels.

    Attributes:
        jacobian: Of the rate equations with the fast species at their quasi-steady state.
        jumps: The effective stoichiometry, with the mean of each burst.
        diffusion: `jumps` diag(rates) `jumps`ᵀ, and what the variance of bursts adds.
        rates: The rate of each reaction.
        fast_jacobian: Of the independent fast species, the slow ones held fixed.
        storage: J_sf J_f⁻² J_fs, how much of each slow species the fast ones hold.
        transfer: W, the lasting change in the slow species that a displaced fast one causes.
    """

    jacobian: Float[Array, "slow slow"]
    jumps: Float[Array, "slow reactions"]
    diffusion: Float[Array, "slow slow"]
    rates: Float[Array, " reactions"]
    fast_jacobian: Float[Array, "fast fast"]
    storage: Float[Array, "slow slow"]
    transfer: Float[Array, "slow species"]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A method and the split that it uses.

    Attributes:
        fast_names: The fast species, in the network's order.
        stationary: Whether the accumulating species are left out.
    """

    structure: Structure
    method: MethodName
    fast_names: tuple[str, ...]
    stationary: bool

    @functools.cached_property
    def species(self) -> tuple[str, ...]:
        """The species that have a mean."""
        return non_accumulating(self.structure) if self.stationary else self.structure.species

    @functools.cached_property
    def slow_names(self) -> tuple[str, ...]:
        """The species that have a variance."""
        return tuple(name for name in self.species if name not in self.fast_names)

    @functools.cached_property
    def shown_fast(self) -> tuple[str, ...]:
        """The fast species as the user names them, where delays have become stages."""
        species = shown_species(self.structure).items()
        return tuple(
            name for name, parts in species if not parts.keys().isdisjoint(self.fast_names)
        )

    @functools.cached_property
    def shown_slow(self) -> tuple[str, ...]:
        """Likewise the slow ones."""
        slow = set(self.slow_names)
        return tuple(k for k, parts in shown_species(self.structure).items() if slow >= set(parts))

    @functools.cached_property
    def has_stages(self) -> bool:
        return tuple(shown_species(self.structure)) != self.structure.species

    def shown(self, covariance: Float[Array, "*times slow slow"]) -> Array:
        """The covariance of the `shown_slow` species, each of which sums its stages."""
        if not self.has_stages:
            return covariance
        parts = shown_species(self.structure)
        sums = np.array([[parts[k].get(x, 0.0) for x in self.slow_names] for k in self.shown_slow])
        return jnp.matmul(sums, covariance) @ sums.T

    @property
    def fast(self) -> Subsystem:
        """The fast species, with the laws that involve no slow one."""
        return subsystem(self.structure, self.fast_names)

    @functools.cached_property
    def slow(self) -> Subsystem:
        """The slow species. Of a law that mixes both kinds, they conserve the slow part."""
        whole = subsystem(self.structure, self.species)
        is_slow = ~self.fast.mask[whole.members]
        parts = whole.laws[:, is_slow]
        return Subsystem(whole.members[is_slow], parts[column_basis(parts.T)[0]], whole.size)

    @functools.cached_property
    def reversible(self) -> np.ndarray:
        """Which reactions are undone by another."""
        changes = [frozenset(r.change.items()) for r in self.structure.reactions]
        opposites = {frozenset((name, -count) for name, count in change) for change in changes}
        return np.array([change in opposites for change in changes], bool)

    @functools.cached_property
    def heuristic_jumps(self) -> Float[np.ndarray, "slow reactions"]:
        """The stoichiometry of the reduced network that one would write down by hand.

        Each fast species counts as the slow molecules that went into making it, by binding
        reactions where possible. Binding and unbinding then change nothing.
        """
        stoichiometry = self.structure.stoichiometry
        order = np.argsort(~self.reversible, kind="stable")
        makers, weights = column_basis(stoichiometry[self.fast.members][:, order])
        slow = stoichiometry[self.slow.members]
        jumps = slow - slow[:, order[makers]] @ weights[:, np.argsort(order)]
        return np.where(np.abs(jumps - jumps.round()) < 1e-9, jumps.round(), jumps) + 0.0

    def warn_if_heuristic_is_ambiguous(self) -> None:
        """Warn where the hand-made reduction is only one convention among several."""
        changes_fast = self.structure.stoichiometry[self.fast.members].any(axis=0)
        leftover = np.nonzero(self.reversible & changes_fast & self.heuristic_jumps.any(axis=0))[0]
        if len(leftover):
            labels = listing((self.structure.reactions[j].label for j in leftover), 2)
            warnings.warn(
                f"the reversible steps {labels} survive the heuristic reduction, so its noise "
                "depends on the order of the reactions; the ssLNA has no such ambiguity",
                MesokinWarning,
                stacklevel=2,
            )

    def effect(self, transfer: Float[Array, "slow species"]) -> Float[Any, "slow species"]:
        """The change in the slow species that one more molecule of each species is held to make."""
        own = np.eye(self.slow.size)[self.slow.members]
        return own + transfer if self.method == "ssLNA" else own

    def linearise(
        self, kinetics: Kinetics, state: State, weights: Weights | None = None
    ) -> Linearisation:
        """The fluctuations about a state whose fast species are at their quasi-steady state."""
        slow, sizes, levels = self.slow.members, jump_moments(kinetics, state), state.amounts
        stoichiometry = sizes.mean
        slopes, rates = jax.jacfwd(lambda x: (kinetics.rates(state.holding(x)),) * 2, has_aux=True)(
            levels
        )
        full = product(stoichiometry, slopes)
        if any(self.structure.changes(burst.size) for burst in self.structure.bursts):
            full = jax.jacfwd(lambda x: kinetics.drift(state.holding(x)))(levels)
        jacobian = full if len(slow) == len(full) else full[np.ix_(slow, slow)]
        jumps = self.heuristic_jumps if self.method == "hLNA" else stoichiometry[slow]
        if self.method == "hLNA" and self.structure.bursts:
            jumps = jumps + (stoichiometry - self.structure.stoichiometry)[slow]
        fast_jacobian, storage = jnp.zeros((0, 0)), jnp.zeros_like(jacobian)
        transfer = jnp.zeros((len(slow), len(full)))
        if self.fast_names:
            pick, link = self.fast.coordinates_at(levels)
            fast_jacobian = product(product(pick, full), link)
            relaxation = product(link, product(inverse(fast_jacobian), pick))
            transfer = -product(full[slow], relaxation)
            jacobian += product(transfer, full[:, slow])
            storage = -product(product(transfer, relaxation), full[:, slow])
        if self.method == "ssLNA":
            jumps = jumps + product(transfer, stoichiometry)
        strengths = rates if weights is None else rates * weights.reactions
        diffusion = product(jumps * strengths, jumps.T)
        if self.structure.bursts:
            diffusion += sizes.scatter(strengths, self.effect(transfer))
        return Linearisation(
            jacobian, jnp.asarray(jumps), diffusion, rates, fast_jacobian, storage, transfer
        )


@functools.lru_cache(maxsize=128)
def reduction(
    structure: Structure, method: MethodName, fast: tuple[str, ...], stationary: bool
) -> Reduction:
    """The checked reduction with these fast species."""
    given, fast = fast, pools_of(structure, fast)
    for name in fast:
        if name not in structure.index:
            raise unknown_name(name, shown_species(structure), "species")
        if name in accumulating(structure):
            raise ModelError(f"{shown(name)} only accumulates, so it cannot be a fast species")
    split = Reduction(
        structure, method, tuple(k for k in structure.species if k in fast), stationary
    )
    if not split.slow_names:
        raise ModelError("every species is fast: leave at least one slow species out of fast=")
    if method != "LNA" and not split.fast.rank:
        raise ModelError(
            f"fast={list(given)} names no species that reacts: leave it out to have the fast "
            "species chosen, or use lna"
        )
    for r in structure.reactions if method == "hLNA" else ():
        if r.bursts and not set(r.changed).isdisjoint(fast):
            raise ModelError(
                "a reaction that has a burst changes a fast species, for which there is no "
                "heuristic reduction: use sslna"
            )
    return split
