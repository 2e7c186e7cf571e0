"""One cell from its birth on, as if it never divided, and what a division at any age would give."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.solver.integrate import integrate
from mesokin.deterministic.steady.relaxation import Levels
from mesokin.errors import ModelError
from mesokin.network.division import AGE
from mesokin.network.draws import Drawer, draws_in, realised
from mesokin.network.event import Event
from mesokin.network.expression import holds, substitute
from mesokin.network.kinetics import Kinetics, build_kinetics
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import is_hidden
from mesokin.noise.cycle.ages import Ages, ages_of, own_cuts
from mesokin.noise.cycle.flow import ResponseFlow
from mesokin.noise.draws import curved_draws
from mesokin.noise.reduction import Reduction
from mesokin.noise.sources.weights import Weights
from mesokin.numerics.gaussian import with_slope
from mesokin.process.arguments import Sampling
from mesokin.process.cycles import Cycle
from mesokin.process.findings import Feature, features_of
from mesokin.process.schedule import Schedule, certain_room, timed_switches

# For the jumps in one cycle, where they cannot be counted. With more, the rule fails its check.
_ROOM = 8


class Lifetime(NamedTuple):
    """A cell at each age, given its levels at birth, and its mean daughter.

    Attributes:
        gained: The covariance of the slow species' levels.
        response: The derivative of the levels by those at birth.
        heredity: That of the `daughter`.
    """

    states: State
    gained: Float[Array, "ages slow slow"]
    response: Float[Array, "ages species species"]
    daughter: Levels
    heredity: Float[Array, "species species"]


class Life(eqx.Module):
    """The equations from one birth on, in which the time is the age.

    Attributes:
        first: The levels of the first cell.
    """

    flow: ResponseFlow
    rule: Ages
    first: Levels
    rtol: Float[Array, ""]
    max_steps: int | None = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        net: Network,
        sampling: Sampling,
        rtol: Any,
        max_steps: int | None,
        reduction: Reduction,
        weights: Weights | None,
    ) -> Self:
        whole = net.kinetics()
        kinetics, cycle = undivided(net), Cycle.of(whole, sampling)
        rule = ages_of(cycle, _jumps(kinetics, own_cuts(cycle)[-1]))
        flow = ResponseFlow(kinetics, reduction, weights)
        return cls(flow, rule, whole.initial_levels, jnp.asarray(rtol, float), max_steps)

    def lived(self, birth: Levels) -> tuple[Lifetime, Int[Array, ""]]:
        flow, ages = self.flow, self.rule.ages
        course = integrate(
            flow, flow.starting(birth), ages, rtol=self.rtol, max_steps=self.max_steps
        )
        own, tangents = jax.vmap(flow.split)(course.states)
        levels, spread = jax.vmap(flow.own.split)(own)
        states, response = State(ages, levels, Regime(course.parameters)), tangents.mT
        daughters, heredity = jax.vmap(self.inherited)(*self.at_ends((states, response)))
        means = (jnp.tensordot(self.rule.past[0], x, 1) for x in (daughters, heredity))
        gained = (spread + spread.mT) / (2 * flow.kinetics.volume)
        return Lifetime(states, gained, response, *means), course.status

    def at_ends(self, by_age: Any) -> Any:
        """At those of the ages at which a cycle can end."""
        return jax.tree.map(lambda x: x[-self.rule.past.shape[1] :], by_age)

    def inherited(self, mother: State, response: Array) -> tuple[Levels, Array]:
        """A daughter's mean levels, and their derivative by her mother's at birth."""
        levels, slope = with_slope(lambda x: self.divided(mother.holding(x)), mother.amounts)
        return levels, slope @ response

    def divided(self, mother: State, drawer: Drawer | None = None) -> Levels:
        return divided(self.flow.reduction.structure, self.flow.kinetics, mother, drawer)

    def fires_at(self, birth: Levels) -> Bool[Array, ""]:
        """Whether the condition of some event holds at birth."""
        kinetics = self.flow.kinetics
        scope = kinetics.scope(State.initial(birth))
        return jnp.array([holds(x.condition, scope) for x in kinetics.structure.events], bool).any()


def divided(
    structure: Structure, kinetics: Kinetics, mother: State, drawer: Drawer | None = None
) -> Levels:
    """A daughter's levels. Each draw comes to its mean, or to what the `drawer` says."""
    assert structure.division is not None
    scope, levels, drawn = kinetics.scope(mother), list(mother.amounts), 0
    for target, value in structure.division.assignments:
        if target in structure.index:
            own = structure.as_drawn(target, value)
            new = realised(own, scope, drawer or (lambda _, source: source.mean), drawn)
            levels[structure.index[target]] = new * kinetics.per_unit(target)
        drawn += len(draws_in(value))
    return jnp.stack(levels)


def require_cycles(structure: Structure) -> None:
    """Refuse dividing cells whose long run the moments at birth do not determine."""
    assert structure.division is not None
    restored = _restored(structure)
    for name in (k for k in structure.assigned if not is_hidden(k) and k not in restored):
        raise ModelError(
            f"an event changes {name}, which then carries over from cycle to cycle: give it a "
            f"constant value at birth, as in `divide after T: {name} = 1`, or use stationary"
        )
    require_linear_noise(structure)
    for feature, place, _ in features_of(structure):
        if feature is Feature.STATE_SWITCHES:
            raise ModelError(
                f"{place}, which linear noise cannot follow through a cell cycle: write a smooth "
                "law, or use stationary"
            )


def require_linear_noise(structure: Structure) -> None:
    """Refuse draws whose noise, summed over cells, does not follow from their mean."""
    for event in curved_draws(structure):
        raise ModelError(
            f"the noise of `{event}` grows faster than the amounts, which linear noise cannot take "
            "for cells of all ages: draw with binomial or poisson, or simulate"
        )


def _restored(structure: Structure) -> Mapping[str, Any]:
    """The parameters to which each division gives the same value."""
    assert structure.division is not None
    stated = structure.division.stated
    return {k: v for k, v in stated if k not in structure.index and not structure.changes(v)}


def undivided(net: Network) -> Kinetics:
    """Of a cell that has the parameters of a newborn, and never divides."""
    whole = net.kinetics()
    scope = whole.scope(whole.at_start)
    born = {name: scope.value(value) for name, value in _restored(net.structure).items()}
    start = net.scope().with_known(whole.constants).with_known(born)
    return build_kinetics(_undivided(net.structure), start, net.inputs)


@functools.lru_cache(maxsize=128)
def _undivided(structure: Structure) -> Structure:
    clock = {AGE: "t"}

    def timed(event: Event) -> Event:
        event = copy.copy(event)
        object.__setattr__(event, "condition", substitute(event.condition, clock))
        return event

    reactions = (
        r if callable(r.rate) else r.with_rate(substitute(r.rate, clock))
        for r in structure.reactions
    )
    return dataclasses.replace(
        structure,
        reactions=tuple(reactions),
        formulas={name: substitute(x, clock) for name, x in structure.formulas.items()} | clock,
        events=tuple(timed(x) for x in structure.events if x is not structure.division),
    )


def _jumps(kinetics: Kinetics, end: Array) -> Float[Array, " jumps"]:
    """The ages at which an event fires or a rate switches."""
    structure = kinetics.structure
    if certain_room(structure) is None:
        return Schedule.of(kinetics, kinetics.initial_levels, end, _ROOM).times[1:]
    thresholds = dict.fromkeys(x.args[x.args[0] == "t"] for x in timed_switches(structure))
    return jnp.array(list(map(kinetics.scope(kinetics.at_start).value, thresholds)), float)
