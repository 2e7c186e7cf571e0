"""A filtering problem as the user gave it."""

import dataclasses
from collections.abc import Collection
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.text.syntax import is_hidden
from mesokin.noise.mixture import as_cells, own_start, resting_cells
from mesokin.noise.pooled import Pooled
from mesokin.noise.reduction import reduction
from mesokin.noise.sde import FunctionSde, NetworkSde, Sde, SlowScaleSde
from mesokin.numerics import kernel
from mesokin.numerics.padding import rounded_up
from mesokin.numerics.product import LARGEST_WRITTEN_OUT
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.padding import padded_courses, round_size
from mesokin.observation.wiring import Wiring, column_input
from mesokin.process.population import Population, Start
from mesokin.process.priors import Prior
from mesokin.process.stages import (
    Stages,
    as_stage_counts,
    in_stages,
    shown_outputs,
    shown_species,
    stages_in,
)
from mesokin.process.state_space import StateSpace
from mesokin.simulation.particles import own_constants

# Spare rows and individuals are skipped, so all small data sets share one size.
_FEWEST_TIMES, _FEWEST_IN_TURN = 64, 32
# But side by side a spare individual costs as much as another, so many are rounded up less.
_FEWEST_SIDE_BY_SIDE, _MANY = 8, 64


def shared_shape(shape: tuple[int, ...], in_turn: bool) -> tuple[int, ...]:
    """The shape to which times are padded, so that many data sets share a compilation."""
    *individuals, times = shape

    def rounded(count: int) -> int:
        if in_turn:
            return rounded_up(count, _FEWEST_IN_TURN)
        return round_size(count) if count > _MANY else rounded_up(count, _FEWEST_SIDE_BY_SIDE)

    return *(n if n == 1 else rounded(n) for n in individuals), rounded_up(times, _FEWEST_TIMES)


def runs_in_turn(states: int) -> bool:
    """Whether a Kalman filter's individuals run faster one after another than side by side."""
    return kernel.on_cpu() and (kernel.TAKES_ANYTHING or states > LARGEST_WRITTEN_OUT)


class FilterProblem(eqx.Module):
    """Everything that a filter computes from.

    Attributes:
        times: How many the data had, if they have been padded.
        rest: The resting cells of a start in which each has values of its own.
        own: For one of the cells that differ, the names that it has values of its own for.
    """

    model: Network | StateSpace
    observation: Observation
    data: Data
    key: PRNGKeyArray | None
    start: Population
    process_noise: Float[Array, "states states"] | None
    priors: tuple[Prior, ...]
    estimated: tuple[str, ...] = eqx.field(static=True)
    wiring: Wiring = eqx.field(static=True)
    times: Int[np.ndarray, ""] | None = None
    rest: Pooled | None = None
    own: tuple[str, ...] = eqx.field(static=True, default=())

    def starting(self, start: Start, exact: bool, stages: Stages) -> Self:
        """With its `start=`, and unless the filter is `exact` with its gamma delays in stages."""
        if exact or not isinstance(model := self.model, Network):
            return dataclasses.replace(self, start=Population.of(start))
        if model.structure.steps:
            model = in_stages(model, as_stage_counts(model, stages))
        rest = resting_cells(start, model)
        cells = as_cells(own_start(rest or start, None), model)
        return dataclasses.replace(self, model=model, start=cells, rest=rest)

    @property
    def stages(self) -> tuple[int, ...] | None:
        return (
            (stages_in(self.model.structure) or None) if isinstance(self.model, Network) else None
        )

    def mixes(self, exact: bool) -> bool:
        """Whether it takes a filter for each node of the values with a `~`."""
        return not exact and isinstance(self.model, Network) and bool(self.model.structure.varied)

    @property
    def shown(self) -> dict[str, Collection[str]]:
        """The states as the user names them, each with those that it is the sum of."""
        if isinstance(self.model, Network):
            return dict(shown_species(self.model.structure))
        return {name: [name] for name in self.states}

    @property
    def states(self) -> tuple[str, ...]:
        return self.model.species if isinstance(self.model, Network) else self.model.states

    @property
    def assigned(self) -> tuple[str, ...]:
        """The parameters that events change."""
        return self.model.structure.assigned if isinstance(self.model, Network) else ()

    @property
    def carried(self) -> tuple[str, ...]:
        """Those, and then the others that can differ between simulated cells."""
        own = own_constants(self.model.structure) if isinstance(self.model, Network) else ()
        return tuple(dict.fromkeys((*self.assigned, *own, *self.own)))

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names that results give, but for the observables."""
        own = (
            shown_outputs(self.model.structure) if isinstance(self.model, Network) else self.states
        )
        return (*own, *(name for name in self.carried if not is_hidden(name)), *self.estimated)

    def padded(self, random: bool = False) -> Self:
        """For a Kalman filter or a `random` one, whose individuals always run in turn."""
        shape = self.data.ts.shape
        in_turn = random or bool(self.estimated) or runs_in_turn(len(self.states))
        data = padded_courses(self.data, shared_shape(shape, in_turn))
        return dataclasses.replace(self, data=data, times=np.array(shape[-1]))

    def sde(self, ts: Array, columns: Named, fast: tuple[str, ...] = ()) -> Sde:
        """The equations of the individual with these times and columns."""
        model = self.model
        if isinstance(model, StateSpace):
            sde, kinds = FunctionSde(model, {}), {}
        else:
            sde = NetworkSde(model, model.kinetics(), self.process_noise)
            kinds = {name: course.kind for name, course in model.inputs.items()}
            if fast:
                slow_scale = reduction(model.structure, "ssLNA", fast, False)
                sde = SlowScaleSde(model, sde.kinetics, None, slow_scale)
        inputs = {
            name: column_input(ts, columns[column], kinds.get(name, "linear"))
            for name, column in self.wiring.inputs
        }
        return sde.set(inputs)
