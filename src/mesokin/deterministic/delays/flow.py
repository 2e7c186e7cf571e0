"""The rate equations within one step of the solver, during which completions are a given input."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mesokin.deterministic.bursts import bursts_as_reactions
from mesokin.deterministic.delays.kernels import Kernel, gauss_legendre, kernels_of
from mesokin.deterministic.delays.transit import (
    at_division,
    completing,
    extended,
    hazards,
    in_transit,
    per_firing,
    whole_law,
    with_transit,
)
from mesokin.deterministic.flow import RateFlow, Vector
from mesokin.network.expression import call
from mesokin.network.kinetics import Kinetics
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure
from mesokin.numerics.rosenbrock import combined

# Within a step, a flux is the polynomial through its values at these fractions.
NODES, WEIGHTS = gauss_legendre(6)
_TO_POWERS = np.linalg.inv(np.vander(2 * NODES - 1, increasing=True))


def fitted(values: Float[Array, "*batch nodes"]) -> Float[Array, "*batch nodes"]:
    """The coefficients of the polynomial on -1 to 1 through `values` at the `NODES`."""
    first = values[..., :1]
    return combined(values - first, _TO_POWERS.T) + first * (np.arange(len(NODES)) == 0)


def horner(coefficients: Float[Array, " powers"], x: Any) -> Array:
    return functools.reduce(lambda total, c: total * x + c, list(coefficients)[::-1], 0 * x)


class Polynomial(NamedTuple):
    """An input that is one polynomial for good. It is scaled to the step from `start`."""

    start: Float[Array, ""]
    length: Float[Array, ""]
    coefficients: Float[Array, " powers"]

    @property
    def end(self) -> Array:
        return jnp.array(jnp.inf)

    def __call__(self, t: ArrayLike) -> Array:
        return horner(self.coefficients, 2 * (t - self.start) / self.length - 1)

    def piece_at(self, t: ArrayLike) -> "Polynomial":
        return self


class Forcing(NamedTuple):
    """Each step's completions: `share` × starts + `rest` × exp(`trend` - its cumulative hazard).

    For a delay far shorter than the solver's step the share is near 1, which lets an implicit step
    see the feedback. The trend keeps the rest a polynomial where waiting molecules are removed.
    """

    share: Float[Array, "steps 1"]
    rest: Float[Array, "steps nodes"]
    trend: Float[Array, "steps 2"]

    def as_inputs(self, start: Array, length: Array) -> dict[str, Polynomial]:
        return {
            _input(part, i): Polynomial(start, length, coefficients)
            for part, rows in self._asdict().items()
            for i, coefficients in enumerate(rows)
        }


def _input(part: str, step: int) -> str:
    return f"#completions {part} {step}"


def _cumulative_hazard(reaction: int) -> str:
    return f"#hazard {reaction}"


@functools.lru_cache(maxsize=128)
def _forced(structure: Structure) -> Structure:
    counted = with_transit(structure)
    reactions, sums = list(counted.reactions), []
    for i, j in enumerate(structure.steps):
        at_once = whole_law(structure.reactions[j], _input("share", i), per_firing(j))
        rest = _input("rest", i)
        if hazards(structure, j) or structure.division:
            sums.append(name := _cumulative_hazard(j))
            reactions += [Reaction((), [name], law=law) for law in hazards(structure, j)]
            rest = call("*", rest, call("exp", call("+", _input("trend", i), call("neg", name))))
        reactions += [completing(structure, j, law) for law in (at_once, rest)]
    inputs = [_input(part, i) for part in Forcing._fields for i in range(len(structure.steps))]
    forced = dataclasses.replace(
        counted,
        species=(*counted.species, *sums),
        reactions=tuple(reactions),
        inputs=(*structure.inputs, *inputs),
        events=at_division(counted, {name: call("+", name, math.log(2)) for name in sums}),
    )
    return bursts_as_reactions(forced)


class DelayFlow(RateFlow):
    """The levels, then the steps under way, then the cumulative hazards of those that have one.

    Attributes:
        residue: The rounding error of what each step starts and completes in a step of the solver.
        stated: The network's own structure.
    """

    kernels: tuple[Kernel, ...] = eqx.field(kw_only=True)
    residue: Float[Array, " steps"] = eqx.field(kw_only=True)
    stated: Structure = eqx.field(static=True, kw_only=True)

    @classmethod
    def of(cls, kinetics: Kinetics) -> "DelayFlow":
        stated, count = kinetics.structure, len(kinetics.structure.steps)
        forced, kernels = extended(kinetics, _forced(stated)), kernels_of(kinetics)
        flow = cls(forced, kernels=kernels, residue=jnp.zeros(count), stated=stated)
        none = Forcing(*(jnp.zeros((count, size)) for size in (1, len(NODES), 2)))
        return flow.given(none.as_inputs(jnp.zeros(()), jnp.ones(())))

    def given(self, inputs: dict[str, Polynomial]) -> "DelayFlow":
        inputs = self.kinetics.inputs | inputs  # pyright: ignore[reportAssignmentType]
        return self.with_kinetics(dataclasses.replace(self.kinetics, inputs=inputs))

    def _selecting(self, names: list[list[str]]) -> Float[np.ndarray, "steps size"]:
        return np.array([np.isin(self.kinetics.structure.species, row) for row in names], float)

    @property
    def hazard_rows(self) -> Float[np.ndarray, "steps size"]:
        """What picks each step's cumulative hazard from the state, or 0 if it has none."""
        return self._selecting([[_cumulative_hazard(j)] for j in self.stated.steps])

    @property
    def waiting_rows(self) -> Float[np.ndarray, "steps size"]:
        """Likewise all that starts add to and completions take from."""
        steps = self.stated.steps.items()
        return self._selecting([[in_transit(j), *dict(step.reactants)] for j, step in steps])

    def rounding(self, y: Vector, change: Vector) -> ArrayLike:
        return super().rounding(y, change) + combined(self.residue, self.waiting_rows)

    def magnitude(self, y: Vector) -> Vector:
        # It is the absolute error of a hazard that makes the relative error of a survival.
        return jnp.where(self.hazard_rows.any(axis=0), 1.0, jnp.abs(y))

    def largest(self, magnitude: Vector) -> ArrayLike:
        return super().largest(magnitude * ~self.hazard_rows.any(axis=0))
