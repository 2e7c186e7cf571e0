"""Time courses of cells that each have values of their own: a mixed-effects likelihood."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from mesokin.errors import MesokinWarning, listing
from mesokin.filtering.loops import skipping
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values
from mesokin.inference.likelihoods.mixed.cell import Cell
from mesokin.inference.likelihoods.mixed.marginal import Checked, Choice, checked, marginal
from mesokin.inference.likelihoods.mixed.modes import hops_along
from mesokin.inference.likelihoods.mixed.rules import first_sample, ladder
from mesokin.inference.likelihoods.residuals import Residuals
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.inference.likelihoods.term import LikelihoodTerm, Outcome, Setting
from mesokin.inference.likelihoods.time_series import SIMULATED_CELLS, TimeSeriesTerm
from mesokin.network.named import Named
from mesokin.numerics.compiled import jit
from mesokin.numerics.padding import padded, rounded_up
from mesokin.observation.data import Data
from mesokin.process.driver import Visible
from mesokin.process.status import Status, first_failure
from mesokin.process.switches import event_switches, rate_switches

# The error allowed in a cell's log-likelihood, for one name. It grows with their square.
_TOLERANCE = 2e-3
# A rule that was chosen elsewhere is kept up to this multiple, so that a search comes to an end.
_SLACK = 2.0
_FEWEST_CELLS, _MOST_COARSE = 64, 4


class MixedCourses(Condition):
    """Each individual is solved by itself, and integrated over its values with a `~`.

    Attributes:
        properties: The parameters that a column gives for each cell, and those columns.
        choice: Of each cell, padded.
        hops: Which starts the search for each cell's modes tries.
        rungs: How many of the ladder's rules there is room for.
        taken: The cells that it evaluates: every so many, from the one with the first number on.
    """

    properties: tuple[tuple[str, str], ...] = eqx.field(static=True)
    choice: Choice
    hops: Bool[np.ndarray, " hops"]
    rungs: int = eqx.field(static=True)
    taken: Int[np.ndarray, "2"] = eqx.field(default_factory=lambda: np.array([0, 1]))

    @classmethod
    def of(cls, plain: Condition, properties: dict[str, str]) -> Self:
        parts = plain.term, plain.model, plain.observation, plain.rule
        structure, held = plain.model.structure, (*plain.held, *properties)
        switching = structure.reads([*rate_switches(structure), *event_switches(structure)])
        hops = hops_along([name in switching for name in structure.varied])
        # More room would be compiled anew, and kinks nearly always need the second sample.
        rungs = first_sample(len(structure.varied)) + 1 + bool(hops[1:].any())
        cells = rounded_up(len(plain.term.data.ts), _FEWEST_CELLS)
        choice = Choice(np.zeros(cells, int), np.full((cells, 2, len(structure.varied)), np.nan))
        return cls(*parts, held, tuple(properties.items()), choice, hops, rungs)

    @property
    def varied(self) -> tuple[str, ...]:
        return tuple(self.model.structure.varied)

    @property
    def rugged(self) -> bool:
        return bool(self.hops[1:].any())

    def part(self, number: int, count: int) -> Self:
        return dataclasses.replace(self, taken=np.array([number, count]))

    @property
    def _own_choice(self) -> Choice:
        """Without the padding."""
        return Choice(*(np.array(x[: len(self.term.data.ts)]) for x in self.choice))

    def _cell(self, values: Values, data: Data) -> Cell:
        return Cell.of(self, values, data, self.properties)

    def _each(self, work: Callable[[Cell, Choice], Any], values: Values, extras: Choice) -> Any:
        """Over the cells, with zeros for those that have no measurement."""
        data = self.term.data
        measured = DataRows(data, self.term.wiring).measured.reshape(len(data.ts), -1)

        def step(_: None, item: tuple[Data, Choice]) -> tuple[None, Any]:
            return None, work(self._cell(values, item[0]), item[1])

        others = jnp.arange(len(measured)) % self.taken[1] != self.taken[0]
        items, spare = (data, extras), jnp.isnan(measured).all(axis=1) | others
        return lax.scan(skipping(step, None, items), None, (items, spare))[1]

    def evaluate(self, values: Values, key: PRNGKeyArray, checking: Any = None) -> Outcome:
        ts = self.term.data.ts
        choice = Choice(*(jnp.take(x, np.arange(len(ts)), 0, mode="clip") for x in self.choice))
        work = functools.partial(
            marginal,
            rungs=self.rungs,
            hops=self.hops,
            checking=False if checking is None else checking,
        )
        found, deviates = self._each(work, values, choice)
        failed = found.status[jnp.argmax(found.status != Status.OK)]
        status = first_failure(failed, (~jnp.isfinite(found.log).all(), Status.NOT_FINITE))
        missing = jnp.isnan(DataRows(self.term.data, self.term.wiring).measured)
        deviates = jnp.where(missing, jnp.nan, deviates.reshape(missing.shape))
        residuals = None if checking is None else Residuals(ts, deviates.reshape(*ts.shape, -1))
        return Outcome(found.log.sum(), status, (found.log[:, None],), (found.roots,), residuals)

    def residuals(self, values: Values, key: PRNGKeyArray) -> dict[str, Array]:
        outcome = _evaluated(self, values)
        deviates = jnp.where(outcome.status == Status.OK, outcome.residuals.deviates, jnp.nan)
        return dict(Named(self.observation.names, deviates))  # pyright: ignore[reportOptionalMemberAccess]

    def sample(self, values: Values, key: PRNGKeyArray, **options: Any) -> Data:
        data, wiring = self.term.data, self.term.wiring
        wanted = DataRows(data, wiring)

        def one(item: tuple[Data, PRNGKeyArray]) -> Array:
            # A cell with no value at all is drawn at every time.
            blank = DataRows(item[0], wiring).filled(jnp.nan)
            return DataRows(self._cell(values, blank).sample(item[1], **options), wiring).measured

        drawn = lax.map(one, (data, jax.random.split(key, len(data.ts))))
        return wanted.filled(drawn.reshape(data.ts.size, -1))

    def root(self, values: Values, key: PRNGKeyArray) -> Array:
        repeats = math.ceil(SIMULATED_CELLS / len(self.term.data.ts))

        def repeat(key: PRNGKeyArray) -> Array:
            term = dataclasses.replace(self.term, data=self.sample(lax.stop_gradient(values), key))
            outcome = dataclasses.replace(self, term=term).evaluate(values, key)
            return outcome.pointwise[0] * jnp.where(outcome.status == Status.OK, 1.0, jnp.nan)

        return lax.map(repeat, jax.random.split(key, repeats)).ravel() / repeats**0.5

    def typical(self, values: Values) -> tuple[LikelihoodTerm, Setting]:
        blank = DataRows(self.term.data, self.term.wiring).filled(jnp.nan)
        central = self._numbered(values, 0).at(jnp.zeros(len(self.varied)))
        return dataclasses.replace(self.term, data=blank), central.setting({})

    def _numbered(self, values: Values, number: int) -> Cell:
        return self._cell(values, jax.tree.map(lambda x: np.asarray(x)[number], self.term.data))

    def _chosen_for(self, values: Values, number: int, scores: Any) -> Self:
        """With the sub-steps of one cell."""
        if not self.term.chooses:
            return self
        cell = self._numbered(values, number)
        found = cell.condition.chosen_for(values, cell.own(scores))
        term = dataclasses.replace(found.term, data=self.term.data)
        return dataclasses.replace(self, term=term, rule=found.rule)

    def for_search(self) -> Self:
        """With the cheapest rule: where the model misses the data, better ones would be wasted."""
        return self._chosen_for({}, 0, np.zeros(len(self.varied)))

    def chosen(self, values: Values) -> Self:
        """Sub-steps for the most extreme cells, and for each cell a rule that passes its check."""
        condition = self._chosen_for(values, 0, np.zeros(len(self.varied)))
        checked = condition.checked(values)
        columns = (np.nanmax(self.term.data[column], axis=1) for _, column in self.properties)
        places = np.column_stack([np.nan_to_num(checked.scores), *columns])
        coarse = np.flatnonzero(checked.status == Status.TOO_FEW_SUBSTEPS)[:_MOST_COARSE]
        for i in sorted({*places.argmin(axis=0), *places.argmax(axis=0), *coarse}):
            condition = condition._chosen_for(values, i, np.nan_to_num(checked.scores[i]))
        hops, (levels, anchors) = self.hops | checked.hops.any(axis=0), self._own_choice
        if hops[1:].any() and checked.moved.any():
            anchors = checked.anchors
        choice = condition._sufficient(values, Choice(levels, anchors), checked.error)
        rungs = max(int(choice.level.max()) + 1, self.rungs)
        choice = Choice(*(padded(x, len(self.choice.level)) for x in choice))
        return dataclasses.replace(condition, choice=choice, hops=hops, rungs=rungs)

    @property
    def _tolerance(self) -> float:
        return _TOLERANCE * len(self.varied) ** 2

    @property
    def _last(self) -> int:
        return len(ladder(len(self.varied))) - 2 if self.varied else 0

    def _sufficient(self, values: Values, choice: Choice, errors: np.ndarray) -> Choice:
        if not np.any((errors > _SLACK * self._tolerance) & (choice.level < self._last)):
            return choice
        while (poor := (errors > self._tolerance) & (choice.level < self._last)).any():
            choice = choice._replace(level=choice.level + poor)
            errors[poor] = self.checked(values, choice, np.flatnonzero(poor)).error
        return choice

    def checked(self, values: Values, choice: Choice | None = None, numbers: Any = None) -> Checked:
        """Of these cells, by default all, with their own `choice` or another."""
        levels, anchors = choice or self._own_choice
        numbers = range(len(self.term.data.ts)) if numbers is None else numbers
        # Without what the choices change, all cells and all choices share one program.
        whole = jax.device_get(self.term.data)
        shared = dataclasses.replace(
            self, choice=None, hops=None, rungs=0, term=_flexible(self.term)
        )

        def one(i: int) -> Checked:
            data = jax.tree.map(lambda x: x[i], whole)
            data = Data(data.ts, data.values, replicates=data.replicates)
            found = jax.device_get(_checked(shared, values, data, Choice(levels[i], anchors[i])))
            driver.count()
            return found

        with Visible("checking each cell", len(numbers)) as driver:
            return jax.tree.map(lambda *x: np.stack(x), *driver.each(one, numbers))

    def review(self, values: Values, key: Any) -> None:
        self._numbered(values, 0).at(np.zeros(len(self.varied))).review({}, key)
        cells = len(self.term.data.ts)
        if not self.varied or not (doubtful := self._own_choice.level == self._last).any():
            return
        errors = self.checked(values, None, np.flatnonzero(doubtful)).error
        if poor := np.sum(errors > _SLACK * self._tolerance):
            warnings.warn(
                f"in {poor} of {cells} cells the integral over {listing(self.varied)} is in doubt, "
                f"by {errors.sum():.2g} in all: their data allow many explanations",
                MesokinWarning,
                stacklevel=6,
            )

    def notes(self) -> list[str]:
        levels, notes = self._own_choice.level, property_notes(self.properties)
        if not self.varied:
            return notes
        sampled = np.sum(levels >= first_sample(len(self.varied)))
        corrected = f", which corrects {sampled} of them" if sampled else ""
        return [
            *notes,
            f"Each of {len(levels)} cells has its own {listing(self.varied)}: see fit.cells. "
            f"Their integrals are checked by sampling{corrected}.",
        ]


def property_notes(properties: tuple[tuple[str, str], ...]) -> list[str]:
    names = [k if k == column else f"{k} (column {column})" for k, column in properties]
    return [f"Each cell has its own {listing(names)} from the data, at all times."] * bool(names)


def _flexible(term: LikelihoodTerm) -> LikelihoodTerm:
    """Without its data, and with sub-steps that are arrays."""
    if isinstance(term, TimeSeriesTerm):
        return dataclasses.replace(term, data=None, substeps=term.substeps.fixed().flexible())
    return dataclasses.replace(term, data=None, ts=None, places=None)


@jit
def _evaluated(condition: MixedCourses, values: Values) -> Outcome:
    return condition.evaluate(values, jax.random.key(0), checking=True)


@jit
def _checked(condition: MixedCourses, values: Values, data: Data, choice: Choice) -> Checked:
    return checked(condition._cell(values, data), choice)
