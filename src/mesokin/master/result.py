"""The solution of a master equation."""

import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.errors import ModelError, listing
from mesokin.master.condition import parse_condition
from mesokin.master.independence import varied_behind
from mesokin.master.parts import LARGEST_TABLE, Part, joint
from mesokin.master.pools import pooling
from mesokin.master.truncation import Truncation, Truncations
from mesokin.network.division import AGE, BIRTH
from mesokin.network.expression import holds, names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.network.text.syntax import is_hidden
from mesokin.numerics.lattice import quotient, snapped
from mesokin.process.starts import Sample
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.moments import Moments
from mesokin.results.result import Result
from mesokin.results.units import Units, aligned, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Distribution(Result, Moments):
    """The probability of every state, stationary or along a time course.

    `mean`, `variance`, `sd`, `fano` and `cv` are indexed by name. Along a time course everything
    gains a first axis of times.

    Attributes:
        ts: The output times, or None if stationary.
        parts: The distributions of the network's independent parts, whose product this is.
        error_bound: The most by which the probability of any set of states is off, at any time.
        states: The choices made. Pass them back as `states=` under `jit` or `vmap`.
    """

    ts: Float[Array, " times"] | None
    parts: tuple[Part, ...]
    error_bound: Float[Array, ""]
    units: Units
    status: Int[Array, ""]
    _mean: Named
    _variance: Named
    _passed: Float[Array, "*times"]
    _passing: Float[Array, "*times"]
    _kinetics: Kinetics
    states: Truncation | Truncations = eqx.field(static=True)
    # What conversions have multiplied each value by.
    _factors: Named | None = None

    @property
    def probabilities(self) -> Float[Array, "*times states"]:
        """One for each state. Those that only pad the set have 0."""
        return joint(self.parts).probabilities

    @property
    def initial(self) -> Float[Array, " states"]:
        """The probabilities at the start, before the events of t = 0."""
        return joint(self.parts).initial

    def over(self, names: Collection[str]) -> Self:
        """With the states of only those parts in which these species or parameters vary."""
        if len(self.parts) == 1:
            return self
        parts = [part if part.holds_any(names) else part.pinned() for part in self.parts]
        return dataclasses.replace(self, parts=(joint(parts),))

    @property
    def mean(self) -> Named:
        return self._mean

    @property
    def variance(self) -> Named:
        return self._variance

    @property
    def species(self) -> tuple[str, ...]:
        """The species that were followed."""
        return tuple(name for name in self._kinetics.structure.species if name in self._mean)

    @property
    def molecules(self) -> Named:
        """The molecule count of each species in each state."""
        every = joint(self.parts).molecules.select(self.species)
        return Named(self.species, every.array, self._mean.absent)

    @property
    def assigned(self) -> Named:
        """The value in each state of the parameters that events assign."""
        reason = "was left out: nothing that is kept depends on what events assign to it"
        parameters = [k for k in self._kinetics.structure.assigned if not is_hidden(k)]
        held = joint(self.parts).assigned
        absent = tuple((name, reason) for name in parameters if name not in held)
        names = [name for name in parameters if name in held]
        return Named(names, held.select(names).array, absent)

    @property
    def _values(self) -> Float[Array, "states species"]:
        return self.molecules.array / aligned(self.units.molecules, self.species, 2)

    @property
    def covariance(self) -> Float[Array, "*times species species"]:
        """The covariance matrix, in the order of `species`."""
        self._require_single()
        mean, sizes = (x.select(self.species).array for x in (self._mean, self.units.molecules))

        def within(part: Part) -> Array:
            places = np.equal.outer(part.molecules.names, self.species).astype(float)
            values = part.molecules.array @ places / sizes
            offsets = (values - mean[..., None, :]) * places.sum(axis=0)
            return jnp.einsum("...n,...ni,...nj->...ij", part.probabilities, offsets, offsets)

        total = sum(map(within, self.parts[1:]), within(self.parts[0]))
        # The states do not say what a species in no reaction is, if that differs between cells.
        structure = self._kinetics.structure
        unknown = np.array(
            [k not in self._counted and bool(varied_behind(structure, [k])) for k in self.species]
        )
        return jnp.where(unknown | unknown[:, None], jnp.nan, total) if unknown.any() else total

    def cov(self, first: str, second: str) -> Float[Array, "*times"]:
        """The covariance of two species."""
        order = self._mean.select(self.species)
        return self.covariance[..., order.position(first), order.position(second)]

    def marginal(self, *names: str) -> Float[Array, "*times_and_counts"]:
        """The probability of 0, 1, 2, ... molecules, with a last axis for each species named."""
        structure = self._kinetics.structure
        if not names:
            raise ModelError('marginal needs the name of a species, as in marginal("P")')
        for name in names:
            self._mean.position(name)
            if name not in self._counted:
                raise ModelError(
                    f"{name} is not a species that reacts, so it has no molecule count: "
                    f'use probability("{name} >= 1") or the like'
                )
        chosen = self.states.parts if isinstance(self.states, Truncations) else [self.states]
        pairs = [x for x in zip(self.parts, chosen, strict=True) if x[0].holds_any(names)]
        # A part has no molecules of the others' species, so its table has a length of 1 for them.
        columns = [structure.index[name] for name in names]
        counts = [
            (x.graph.counts[: part.size] @ pooling(x.structure)[:, columns]).astype(int)
            for part, x in pairs
        ]
        shapes, batch = [x.max(axis=0) + 1 for x in counts], self.parts[0].probabilities.shape[:-1]
        if math.prod([*batch, *(shape := tuple(np.max(shapes, axis=0).tolist()))]) > LARGEST_TABLE:
            raise ModelError(
                f"a table from 0 up to {shape} molecules is too large: "
                "read probabilities beside molecules instead"
            )
        first, *others = (
            jnp.zeros((*batch, *shape)).at[(..., *own.T)].add(part.probabilities)
            for (part, _), own, shape in zip(pairs, counts, shapes, strict=True)
        )
        return math.prod(others, start=first)

    @property
    def _counted(self) -> list[str]:
        structure = self._kinetics.structure
        return [name for name in self.species if structure.whole[structure.index[name]]]

    def states_at(self, t: ArrayLike) -> State:
        """Every state as a cell at time `t`, in the model's own units, as one batch.

        `net.kinetics().scope` reads any expression from it, with the values that events have
        assigned in each state. A parameter that `keep` left out is NaN.
        """
        structure, molecules = self._kinetics.structure, self.molecules
        sizes = Named(structure.species, self._kinetics.molecules_per_unit).select(self.species)
        species, size = molecules.like(quotient(molecules.array, sizes.array)), len(molecules.array)
        unknown = dict.fromkeys(structure.assigned, jnp.full(size, jnp.nan))
        return State(
            t + jnp.zeros(size),
            species,
            Regime(
                {**unknown, **{k: x for k, x in joint(self.parts).assigned.items() if k in unknown}}
            ),
        )

    def probability(self, condition: str) -> Float[Array, "*times"]:
        """The probability that a condition such as `"A + 2 * B >= 40"` holds.

        Species and formulas are in the units of this result: after `counts()`, in molecules.
        """
        self._require_single()
        structure = self._kinetics.structure
        expr = parse_condition(structure, condition)
        read = structure.reads([expr])
        self.require_in_states(read, "a condition")
        within = self.over(read)
        # Asking for a name that was left out raises with the reason.
        for name in read:
            if name in structure.index:
                self._mean.position(name)
            elif name in structure.assigned and not is_hidden(name):
                within.assigned.position(name)
        # A network with a stationary distribution does not read the time.
        scope = self._kinetics.scope(within.states_at(0.0 if self.ts is None else self.ts[:, None]))
        values = {name: self._converted(name, scope[name]) for name in names_in(expr)}
        return jnp.sum(within.probabilities * holds(expr, values).astype(float), axis=-1)

    def require_in_states(self, read: Collection[str], reader: str) -> None:
        """Refuse the names whose spread between cells the states have summed over."""
        structure = self._kinetics.structure
        if structure.division and AGE in read and not any(BIRTH in x.assigned for x in self.parts):
            raise ModelError(
                f"{reader} cannot read the age here, since the master equation has summed over it: "
                "use simulate"
            )
        for name in sorted({*read}.difference(structure.formulas, self._counted_names)):
            values = (x for event in structure.events for k, x in event.assignments if k == name)
            if varied := varied_behind(
                structure,
                structure.reads([name, *values]) - self._counted_names - {*structure.formulas},
            ):
                raise ModelError(
                    f"{reader} cannot read {name} here, since the master equation has summed over "
                    f"the values of {listing(sorted(varied))} in different cells: use simulate"
                )

    @property
    def _counted_names(self) -> set[str]:
        structure = self._kinetics.structure
        return {name for name, i in structure.index.items() if structure.whole[i]}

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
        structure = self._kinetics.structure
        histories = {
            "the steps that are under way": structure.steps,
            "the age of each cell": structure.division,
            "each cell's own values": structure.varied,
        }
        for history in (what for what, present in histories.items() if present):
            raise ModelError(
                f"this stationary result cannot be a start, since it does not hold {history}: "
                "start earlier instead, and let the network settle before any stimulus"
            )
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
        left_out = [name for name in self._kinetics.structure.species if name not in self._mean]
        notes = [f"{repr(self.states)[1:-1]}, error bound {float(self.error_bound):.1e}"]
        return notes + ([f"Left out: {listing(left_out)}"] if left_out else [])

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the stationary marginals, the mean along time with ± one sd, or the passage."""
        if self.ts is not None and self.states.until is not None and names is None:
            return plots.time_course(self.ts, {"passed": self._passed}, ax, "probability", style)
        if self.ts is not None:
            names = plots.chosen(names, self._mean.names)
            return plots.mean_and_sd(self.ts, self._mean.select(names), self.sd, ax, style)
        ax, names = plots.axes(ax), plots.chosen(names, self._counted)
        for name in names:
            p = np.asarray(self.marginal(name))
            first, last = np.nonzero(p > 1e-4 * p.max())[0][[0, -1]]
            edges = (np.arange(first, last + 2) - 0.5) / float(self.units.molecules[name])
            ax.stairs(p[first : last + 1], edges, **plots.styled(name, len(names), style))
        ax.set(xlabel=plots.axis_label("value", names), ylabel="probability")
        return plots.with_legend(ax)
