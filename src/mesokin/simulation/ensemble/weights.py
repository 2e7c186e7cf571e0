"""A growing population from single lineages: each stands for all the cells of its generation.

Following one daughter at random, a lineage with D divisions has the weight 2^D. With drawn cycles
those weights soon spread without bound, so the cycles are drawn as a population's past cycles are,
from g = 2 exp(-λτ) f. Each finished cycle then weighs 2 f / g = exp(λτ), and the one under way the
chance of lasting so long under f over that under g. What is left depends only on the age.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special, stats
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError, UnreliableError
from mesokin.network.division import BIRTH, CYCLE, Division
from mesokin.network.draws import is_draw
from mesokin.network.expression import call
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.numerics import variates
from mesokin.numerics.distributions import Continuous, Gamma
from mesokin.numerics.tracing import is_traced
from mesokin.process.arguments import as_sampling
from mesokin.process.cycles import Cycle
from mesokin.process.status import Status, first_failure

_GENERATION = "#generation"
# A Gauss-Legendre rule of this order, over so many standard deviations, has ten digits.
_ORDER, _REACH = 48, 8.0
# Weights that rest on fewer runs than this say little about their own spread, or about errors.
_FEWEST_EFFECTIVE = 100


def can_tilt(structure: Structure) -> bool:
    """Whether every cycle of a run is a draw from one distribution."""
    after = structure.division and structure.division.after
    return is_draw(after) and not structure.changes(after)


def counting_generations(net: Network) -> Network:
    """The network with what its `log_weights` need to know."""
    division = net.structure.division
    assert division is not None
    if can_tilt(net.structure):
        return net
    assignments = {**dict(division.stated), _GENERATION: call("+", _GENERATION, 1.0)}
    when = division.condition if division.after is None else None
    counting = Division(after=division.after, when=when, assignments=assignments)
    events = [counting if event is division else event for event in net.structure.events]
    return net.rebuilt({**net.declared_values(), _GENERATION: 0.0}, events=events)


def require_lineage(sampling: object, structure: Structure, what: str) -> None:
    if as_sampling(sampling, structure, at_rest=False) == "population":
        raise ModelError(
            f'{what} follows one cell through its divisions, so it cannot take "population": '
            "leave sampling= out, or use simulate"
        )


def log_weights(
    kinetics: Kinetics, assigned: Float[Array, "times assigned"], ts: Float[Array, " times"]
) -> Float[Array, " times"]:
    """The cells that one run stands for at each time, given what its events have assigned."""
    parameters = Named(kinetics.structure.assigned, lax.stop_gradient(assigned))
    if _GENERATION in parameters:
        return parameters[_GENERATION] * math.log(2)
    length, growth_rate, _ = Cycle.of(kinetics, "population")
    assert isinstance(length, Continuous)
    age, rate = ts - parameters[BIRTH], lax.stop_gradient(growth_rate)
    # A cycle with no spread, or of age zero, lasts for certain. Any finite stand-in will do there.
    doubtful = (age > 0) & (length.variance > 0)
    spread = type(length)(length[0], length[1] + (length.variance == 0))
    age = jnp.where(doubtful, age, lax.stop_gradient(length.mean))
    lasting = jnp.log(spread.survival(age))
    tilted = jnp.log(_tilted_survival(*lax.stop_gradient((spread, age)), rate))
    # The score has the whole length of the cycle under way, of which only the age is to count.
    whole = jax.vmap(lambda x: variates.with_derivative(length, x)[1])(parameters[CYCLE])
    return rate * parameters[BIRTH] + jnp.where(doubtful, lasting - tilted, 0.0) - whole


def _tilted_survival(length: Continuous, age: Array, rate: Array) -> Array:
    if isinstance(length, Gamma):
        return Gamma(1 / (1 / length.mean + rate / length.shape), length.cv).survival(age)
    points, weights = np.polynomial.legendre.leggauss(_ORDER)
    first = jnp.maximum(-special.ndtri(length.survival(age)), -_REACH)
    half = (jnp.maximum(first, 0.0) + _REACH - first) / 2
    scores = first[:, None] + half[:, None] * (1 + points)
    terms = stats.norm.pdf(scores) * jnp.exp(-rate * length.at_score(scores)[0])
    return 2 * half * jnp.sum(terms * weights, axis=1)


def verdict(effective: Float[Any, " times"], n: int, ts: Array) -> Int[Array, ""]:
    """Whether the weights rest on enough of the `n` runs. If they are concrete, it raises."""
    too_few = effective < min(n / 4, max(_FEWEST_EFFECTIVE, math.sqrt(n)))
    if not is_traced(too_few) and too_few.any():
        first = int(np.argmax(too_few))
        raise UnreliableError(
            f"at t = {float(ts[first]):g} the population rests on the equivalent of "
            f"{float(effective[first]):.3g} of the {n:,} runs, since a few lineages have divided "
            f"far more often than the others: {Status.FEW_LINEAGES.remedy}",
            effective,
        )
    return first_failure((too_few.any(), Status.FEW_LINEAGES))
