"""How cells differ: what `start=` and `vary=` mean, for every method.

`start` replaces the amounts of some species at t = 0, and nothing else. It is a stationary result,
a NumPyro distribution over all species, or a mapping from species to numbers or distributions.
`vary` gives each cell a network of its own, as `net.set` would, so that derived values follow. So
does each `~` of the network, by a draw.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.division import CYCLE
from mesokin.network.draws import is_draw, source_of
from mesokin.network.expression import Expr, names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.numerics import streams, variates
from mesokin.numerics.distributions import Continuous, Count, Source
from mesokin.numerics.lattice import nearest_count
from mesokin.numerics.streams import Stream
from mesokin.numerics.widening import widened
from mesokin.process.cycles import growth_rate_of
from mesokin.process.stages import shown_species
from mesokin.process.starts import (
    Counts,
    Distributed,
    Draw,
    Equilibrated,
    Mask,
    Moments,
    Part,
    Sharp,
    StationaryResult,
    draw_from,
    is_distribution,
    places_of,
    product,
    rescaled,
)

Start: TypeAlias = Any
# A species whose sd is within this share of its mean varies by rounding error alone.
_CONSTANT = 1e-9


class _Joint(eqx.Module):
    """A distribution over some of the species."""

    distribution: Any
    names: tuple[str, ...] = eqx.field(static=True)


class Population(eqx.Module):
    """The cells that a method follows, as moments, as draws, or as probabilities on states."""

    start: Start
    vary: dict[str, Any]

    @classmethod
    def of(cls, start: Start) -> "Population":
        """From `start=`. Numbers become arrays, so that new ones recompile nothing."""
        if isinstance(start, Population):
            return start
        if start is None:
            return _ALIKE
        if isinstance(start, str):
            raise ModelError(
                'only a fit takes start="stationary": here pass a stationary result, such as '
                "lna(net), master_equation(net) or fit.start"
            )
        if isinstance(start, StationaryResult):
            start = Equilibrated.of(start)
        elif isinstance(start, Mapping):
            start = dict(start)
        elif not is_distribution(start):
            raise ModelError(
                "start takes a stationary result, a distribution, or a mapping from species to "
                f"numbers or distributions, not {type(start).__name__}"
            )
        return cls(jax.tree.map(_as_array, start), {})

    def varying(
        self, net: Network, vary: Mapping[str, Any] | None, n: int
    ) -> tuple[Network, "Population"]:
        """With `vary=` for `n` cells; and first the network with every varied name made free."""
        vary = {} if vary is None else dict(vary)  # which also takes the columns of a DataFrame
        checked, declared = {}, net.declared_values() if vary else {}
        for name, source in vary.items():
            if name not in declared:
                raise unknown_name(name, declared)
            if name == "volume" or name in net.inputs:
                raise ModelError(
                    f"{name} cannot differ between runs: vary a parameter that scales it"
                )
            if name in self.given(net.structure):
                raise ModelError(f"both start= and vary= give {name}: leave it out of one")
            checked[name] = _checked_source(name, source, n)
        derived = {name: net[name] for name in checked if name in net.structure.derived}
        return net.set(derived) if derived else net, Population(self.start, checked)

    def in_stages(self, staged: Structure) -> "Population":
        """For a network `in_stages`. Molecules that are there at the start wait for nothing."""
        species = shown_species(staged)
        if (start := self.start) is None or tuple(species) == staged.species:
            return self
        own = {name: next(iter(parts)) for name, parts in species.items()}
        if isinstance(start, Equilibrated):
            start = dataclasses.replace(start, names=tuple(own.get(k, k) for k in start.names))
        elif is_distribution(start):
            _check_shape(start, (len(own),), f"one value for each of {tuple(own)}")
            start = _Joint(start, tuple(own.values()))
        elif isinstance(start, Mapping):
            start = {own.get(name, name): value for name, value in start.items()}
        return Population(start, self.vary)

    def parts(self, structure: Structure) -> list[Part]:
        """The start, as groups of species that are independent of each other."""
        start = self.start
        parts: list[Part] = []
        if isinstance(start, Equilibrated):
            parts = [start]
        elif isinstance(start, _Joint):
            parts = [Distributed(start.names, start.distribution, None)]
        elif is_distribution(start):
            _check_shape(
                start, (len(structure.species),), f"one value for each of {structure.species}"
            )
            parts = [Distributed(structure.species, start, None)]
        elif start is not None:
            for name, value in start.items():
                _check_shape(value, (), f"one value for {name}")
            sharp = {name: x for name, x in start.items() if not is_distribution(x)}
            parts = [Sharp(tuple(sharp), list(sharp.values()))]
            parts += [
                Distributed((k,), x, i) for i, (k, x) in enumerate(start.items()) if k not in sharp
            ]
        for name in (name for part in parts for name in part.names):
            if name not in structure.index:
                raise unknown_name(name, shown_species(structure), "species")
        return parts

    def given(self, structure: Structure) -> tuple[str, ...]:
        """The species that do not start at the network's own values."""
        return tuple(name for part in self.parts(structure) for name in part.names)

    def varied(self, structure: Structure) -> tuple[str, ...]:
        """The names that differ between cells from the start."""
        spread = (part for part in self.parts(structure) if not isinstance(part, Sharp))
        return (*self.vary, *(name for part in spread for name in part.names))

    def moments(self, kinetics: Kinetics) -> Moments:
        """The mean and covariance of the starting levels."""
        scale = kinetics.relative_volumes
        mean, covariance = jnp.asarray(kinetics.initial), jnp.zeros((len(scale),) * 2)
        for part in self.parts(kinetics.structure):
            places, (own_mean, own_covariance) = places_of(kinetics, part), part.moments(kinetics)
            mean = mean.at[places].set(own_mean)
            covariance = covariance.at[np.ix_(places, places)].set(own_covariance)
        return rescaled((mean, covariance), scale)

    def mean(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The mean of the starting levels, also where their covariance is not known."""
        mean = kinetics.initial
        for part in self.parts(kinetics.structure):
            mean = mean.at[places_of(kinetics, part)].set(part.mean(kinetics))
        return mean * kinetics.relative_volumes

    def molecules(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The mean in molecules."""
        return self.mean(kinetics) * kinetics.volume

    def counts(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The same, in whole molecules for the species that react."""
        molecules = self.molecules(kinetics)
        return jnp.where(kinetics.structure.whole, nearest_count(molecules), molecules)

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        """One cell's initial values, in model units."""
        values, log_density = kinetics.initial, jnp.zeros(())
        for part in self.parts(kinetics.structure):
            own, term = part.draw(kinetics, key)
            values, log_density = values.at[places_of(kinetics, part)].set(own), log_density + term
        return values, log_density

    def cell(
        self,
        net: Network,
        number: Int[Array, ""],
        key: PRNGKeyArray,
        tilted: bool = False,
        wide: bool = False,
    ) -> tuple[Kinetics, Draw]:
        """The numbers of one cell's own network, and its initial values. See `draw_own`."""
        values, log_density = {}, jnp.zeros(())
        for i, (name, source) in enumerate(self.vary.items()):
            if is_distribution(source):
                values[name], term = draw_from(source, jax.random.fold_in(key, i + 1))
                log_density += term
            else:
                values[name] = jnp.take(source, number, mode="clip")
        net, own = net.set(values) if values else net, {}
        if own_draws(net.structure):
            own, term = draw_own(net, key, tilted, wide)
            log_density += term
        kinetics = net.kinetics(own)
        initial, term = self.draw(kinetics, jax.random.fold_in(key, 0))
        return kinetics, (initial, log_density + term)

    def probabilities(self, kinetics: Kinetics, counts: Counts, known: Mask) -> Array:
        """The chance that a draw rounds to each of these states.

        A state has the molecules of the `known` species that react, and 0 for the others.
        """
        p = jnp.where(self._varied_constants(kinetics, known).any(), 0.0, jnp.ones(len(counts)))
        for part, places, counted in self._counted_parts(kinetics, known):
            p *= part.probabilities(kinetics, counts[:, places], counted)
        return p

    def support(self, kinetics: Kinetics, known: Mask, most: int) -> Counts:
        """The states that hold all the `probabilities`, for `kinetics` on the host."""
        species = np.array(kinetics.structure.species)
        if varied := species[np.asarray(self._varied_constants(kinetics, known))].tolist():
            raise ModelError(
                f"{listing(varied)} is in no reaction, so the master equation needs one value for "
                "it in the start: give a number, or use simulate"
            )
        counts = np.zeros((1, len(species)))
        for part, places, counted in self._counted_parts(kinetics, known):
            counts = product(counts, places, part.support(kinetics, counted, most), most)
        return counts

    def _counted_parts(self, kinetics: Kinetics, known: Mask) -> Iterator[tuple[Part, Any, Mask]]:
        """Each part that a state shows, the network's own values too; where, and which species."""
        structure, given = kinetics.structure, self.given(kinetics.structure)
        others = tuple(name for name in structure.species if name not in given)
        own = Sharp(others, Named(structure.species, kinetics.initial).select(others).array)
        for part in (own, *self.parts(structure)):
            places = places_of(kinetics, part)
            if (counted := (known & structure.whole)[places]).any():
                yield part, places, counted

    def _varied_constants(self, kinetics: Kinetics, known: Mask) -> Any:
        """The `known` species that differ between cells, but are in no reaction and so no state."""
        structure = kinetics.structure
        suspects = known & ~structure.whole & np.isin(structure.species, self.varied(structure))
        if not suspects.any():
            return suspects
        mean, covariance = self.moments(kinetics)
        return suspects & (jnp.diag(covariance) > (_CONSTANT * mean) ** 2)


def own_draws(structure: Structure) -> dict[str, Expr]:
    """What the network draws for each cell at the start: every `~`, and then its first cycle."""
    cycle = structure.derived.get(CYCLE)
    return {**structure.varied, CYCLE: cycle} if is_draw(cycle) else {**structure.varied}


def draw_own(
    net: Network, key: PRNGKeyArray, tilted: bool = False, wide: bool = False
) -> tuple[dict[str, Array], Float[Array, ""]]:
    """One cell's `own_draws`, and a zero that has the derivative of their log-likelihood.

    Args:
        tilted: Whether the cycle is drawn as a past one of a growing population.
        wide: Whether half of all cells draw from a tail. The zero is then the log of a weight.
    """
    own, log_density, start = {}, jnp.zeros(()), net.scope()
    for label, (name, draw) in enumerate(own_draws(net.structure).items()):
        scope, stream = start.with_known(dict(own)), streams.fork(streams.root_of(key), label)
        source, per_unit = source_of(draw, scope), 1.0
        if isinstance(source, Count):
            per_unit = scope.value(net.structure.molecules_per_unit(name))
            source = type(source)(source[0] * per_unit, *source[1:])
        if wide:
            value, log_weight = widened(source, stream, True, 0.5 / len(own_draws(net.structure)))
            value = as_cycle(value) if name == CYCLE else value
            log_density += log_weight
        elif name == CYCLE:
            assert isinstance(source, Continuous)
            rate = growth_rate_of(lax.stop_gradient(source)) if tilted else None
            value = sample_cycle(source, rate, stream)
        else:
            value = variates.sample(source, stream)
        value, term = variates.with_derivative(source, value)
        own[name], log_density = value / per_unit, log_density + term
    return own, log_density


def sample_cycle(
    length: Source, growth_rate: Array | None, stream: Stream, wanted: ArrayLike = True
) -> Array:
    """A cycle of a lineage or, given a population's `growth_rate`, one of its past cycles.

    Those are the half of a lineage's that pass a test of chance exp(-λτ). A negative one is NaN.
    """
    if growth_rate is None:
        value = variates.sample(length, stream, wanted)
    else:

        def attempt(stream: Stream) -> tuple[Array, Array]:
            value = variates.sample(length, streams.fork(stream, 0), wanted)
            return value, ~(streams.exponential(stream) < growth_rate * value)

        value = variates.by_rejection(attempt, stream, jnp.broadcast_to(wanted, stream.shape))
    return as_cycle(value)


def as_cycle(length: Array) -> Array:
    """NaN if it is negative."""
    return jnp.where(length >= 0, length, jnp.nan)


def reached_from(structure: Structure, varied: Iterable[str]) -> set[str]:
    """These names and the network's own varied ones, with all that is derived from them."""
    names, definitions = {*varied, *structure.varied}, {**structure.derived, **structure.formulas}
    for name in structure.evaluation_order:
        if not names.isdisjoint(names_in(definitions[name])):
            names.add(name)
    return names


def _as_array(leaf: Any) -> Any:
    return jnp.asarray(leaf, float) if isinstance(leaf, int | float) else leaf


def _check_shape(value: Any, shape: tuple[int, ...], expected: str) -> None:
    found = value.shape() if is_distribution(value) else np.shape(value)
    if found != shape:
        raise ModelError(f"start must give {expected}, not values of shape {found}")


def _checked_source(name: str, source: Any, n: int) -> Any:
    if not is_distribution(source) and hasattr(source, "rvs"):
        raise ModelError(f"vary takes NumPyro's distributions: for {name}, pass its .rvs({n})")
    source = source if is_distribution(source) else jnp.asarray(source, float)
    shape, wanted = (source.shape(), ()) if is_distribution(source) else (source.shape, (n,))
    if shape != wanted:
        raise ModelError(
            f"vary takes a scalar distribution or one value for each of the {n} runs, "
            f"but {name} has shape {shape}"
        )
    return source


_ALIKE = Population(None, {})
