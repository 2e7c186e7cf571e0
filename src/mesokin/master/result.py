"""The solution of a master equation."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.errors import ModelError, listing
from mesokin.master.condition import parse_condition
from mesokin.master.truncation import Truncation
from mesokin.network.expression import holds, names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.numerics.lattice import quotient, snapped
from mesokin.process.starts import Sample
from mesokin.results import plots, tables
from mesokin.results.moments import Moments
from mesokin.results.result import Result
from mesokin.results.units import Units, aligned, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# The numbers in 800 MB.
_LARGEST_MARGINAL = 1e8


class Distribution(Result, Moments):
    """The probability of every state, stationary or along a time course.

    `mean`, `variance`, `sd`, `fano` and `cv` are indexed by name. Along a time course everything
    gains a first axis of times.

    Attributes:
        ts: The output times, or None if stationary.
        probabilities: One for each state. Truncation that only pad the set have 0.
        initial: The same for the start, before the events of t = 0.
        error_bound: The most by which the probability of any set of states is off, at any time.
        states: The choices made. Pass them back as `states=` under `jit` or `vmap`.
    """

    ts: Float[Array, " times"] | None
    probabilities: Float[Array, "*times states"]
    initial: Float[Array, " states"]
    error_bound: Float[Array, ""]
    units: Units
    status: Int[Array, ""]
    _mean: Named
    _variance: Named
    _counts: Float[Array, "states species"]
    _assigned: Named
    _passed: Float[Array, "*times"]
    _passing: Float[Array, "*times"]
    _kinetics: Kinetics
    states: Truncation = eqx.field(static=True)
    # What conversions have multiplied each value by.
    _factors: Named | None = None

    @property
    def mean(self) -> Named:
        return self._mean

    @property
    def variance(self) -> Named:
        return self._variance

    @property
    def species(self) -> tuple[str, ...]:
        """The species that were followed."""
        return tuple(name for name in self.states.structure.species if name in self._mean)

    @property
    def molecules(self) -> Named:
        """The molecule count of each species in each state."""
        every = Named(self.states.structure.species, self._counts, self._mean.absent)
        return every.select(self.species)

    @property
    def assigned(self) -> Named:
        """The value in each state of the parameters that events assign."""
        reason = "was left out: nothing that is kept depends on what events assign to it"
        parameters = self.states.structure.assigned
        absent = tuple((name, reason) for name in parameters if name not in self._assigned)
        names = [name for name in parameters if name in self._assigned]
        return Named(names, self._assigned.select(names).array, absent)

    @property
    def _values(self) -> Float[Array, "states species"]:
        return self.molecules.array / aligned(self.units.molecules, self.species, 2)

    @property
    def covariance(self) -> Float[Array, "*times species species"]:
        """The covariance matrix, in the order of `species`."""
        self._require_single()
        offsets = self._values - self._mean.select(self.species).array[..., None, :]
        return jnp.einsum("...n,...ni,...nj->...ij", self.probabilities, offsets, offsets)

    def cov(self, first: str, second: str) -> Float[Array, "*times"]:
        """The covariance of two species."""
        order = self.molecules
        return self.covariance[..., order.position(first), order.position(second)]

    def marginal(self, *names: str) -> Float[Array, "*times_and_counts"]:
        """The probability of 0, 1, 2, ... molecules, with a last axis for each species named."""
        structure, graph = self.states.structure, self.states.graph
        if not names:
            raise ModelError('marginal needs the name of a species, as in marginal("P")')
        for name in names:
            self._mean.position(name)
            if (
                name not in structure.index
                or not self.states.transitions.counted[structure.index[name]]
            ):
                raise ModelError(
                    f"{name} is not a species that reacts, so it has no molecule count: "
                    f'use probability("{name} >= 1") or the like'
                )
        counts = graph.counts[:, [structure.index[name] for name in names]].astype(int)
        shape, batch = tuple(counts.max(axis=0) + 1), self.probabilities.shape[:-1]
        if np.prod([*batch, *shape], dtype=float) > _LARGEST_MARGINAL:
            raise ModelError(
                f"a table from 0 up to {shape} molecules is too large: "
                "read probabilities beside molecules instead"
            )
        table = jnp.zeros((*batch, *shape))
        return table.at[(..., *counts.T)].add(self.probabilities)

    def states_at(self, t: ArrayLike) -> State:
        """Every state as a cell at time `t`, in the model's own units, as one batch.

        `net.kinetics().scope` reads any expression from it, with the values that events have
        assigned in each state. A parameter that `keep` left out is NaN.
        """
        structure, size = self.states.structure, len(self._counts)
        values = quotient(self._counts, self._kinetics.molecules_per_unit)
        species = Named(structure.species, values, self._mean.absent).select(self.species)
        unknown = dict.fromkeys(structure.assigned, jnp.full(size, jnp.nan))
        return State(t + jnp.zeros(size), species, Regime({**unknown, **self.assigned}))

    def probability(self, condition: str) -> Float[Array, "*times"]:
        """The probability that a condition such as `"A + 2 * B >= 40"` holds.

        Species and formulas are in the units of this result: after `counts()`, in molecules.
        """
        self._require_single()
        structure = self.states.structure
        expr = parse_condition(structure, condition)
        # Asking for a name that was left out raises with the reason.
        for name in structure.reads([expr]):
            if name in structure.index:
                self._mean.position(name)
            elif name in structure.assigned:
                self.assigned.position(name)
        # A network with a stationary distribution does not read the time.
        scope = self._kinetics.scope(self.states_at(0.0 if self.ts is None else self.ts[:, None]))
        values = {name: self._converted(name, scope[name]) for name in names_in(expr)}
        return jnp.sum(self.probabilities * holds(expr, values).astype(float), axis=-1)

    def _converted(self, name: str, values: Array) -> Array:
        """From the model's own units to those of this result."""
        if self._factors is None or name not in self._factors:
            return values
        return snapped(values * self._factors[name])

    @property
    def passed(self) -> Float[Array, " times"]:
        """The probability that `until` has held by each time."""
        self._require_until()
        return self._passed

    @property
    def passage_density(self) -> Float[Array, " times"]:
        """The probability density of the first time at which `until` holds."""
        self._require_until()
        return self._passing

    def _require_until(self) -> None:
        if self.states.until is None:
            raise ModelError('a first passage needs a condition: pass until="P >= 80" or the like')

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        if self.ts is not None:
            return super().as_start()
        return self._mean.select(self.species), self.covariance, self.units

    def as_sample(self) -> Sample:
        return self._values, self.probabilities

    def _rescaled(self, factors: Named) -> Self:
        mean, variance = scaled(self._mean, factors), scaled(self._variance, factors, 2)
        units = self.units.after(factors)
        total = factors if self._factors is None else scaled(self._factors, factors)
        return dataclasses.replace(
            self, units=units, _mean=mean, _variance=variance, _factors=total
        )

    def _title(self) -> str:
        return f"Master equation, {'stationary' if self.ts is None else 'along a time course'}"

    def _table(self) -> "pd.DataFrame":
        columns = {"mean": self.mean, "variance": self.variance, "fano": self.fano, "cv": self.cv}
        if self.states.until is not None:
            both = jnp.stack([self._passed, self._passing], axis=-1)
            columns["passage"] = Named(("passed", "density"), both)
        return tables.statistics(self.ts, columns)

    def _notes(self) -> list[str]:
        left_out = [name for name in self.states.structure.species if name not in self._mean]
        notes = [f"{len(self.states):,} states, error bound {float(self.error_bound):.1e}"]
        return notes + ([f"Left out: {listing(left_out)}"] if left_out else [])

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the stationary marginals, the mean along time with ± one sd, or the passage."""
        self._require_single()
        if self.ts is not None and self.states.until is not None and names is None:
            return plots.time_course(self.ts, {"passed": self._passed}, ax, "probability", style)
        if self.ts is not None:
            names = plots.chosen(names, self._mean.names)
            return plots.mean_and_sd(self.ts, self._mean.select(names), self.sd, ax, style)
        ax, counted = plots.axes(ax), self.states.transitions.counted
        names = plots.chosen(names, np.array(self.states.structure.species)[counted].tolist())
        for name in names:
            p = np.asarray(self.marginal(name))
            first, last = np.nonzero(p > 1e-4 * p.max())[0][[0, -1]]
            edges = (np.arange(first, last + 2) - 0.5) / float(self.units.molecules[name])
            ax.stairs(p[first : last + 1], edges, **plots.styled(name, len(names), style))
        ax.set(xlabel="value", ylabel="probability")
        ax.legend(frameon=False)
        return ax
