"""The cells that a block of paths starts from, where each has drawn values of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from mesokin.network.draws import source_of
from mesokin.numerics.distributions import Gamma, LogNormal, Source
from mesokin.rare.estimator.weights import Vector
from mesokin.simulation.engine.gradient import undifferentiable
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.engine.score import flat
from mesokin.simulation.ensemble.problem import EnsembleProblem, Runs, prepare


class Founders(NamedTuple):
    """One to a lane. The derivatives are by the network's leaves, and None unless runs are scored.

    Attributes:
        deviations: Roughly the normal score of each parameter that differs between cells.
        numbers: The derivative of each one's model. It is NaN where a score cannot use it.
        draws: That of the log-likelihood of its own values.
    """

    deviations: dict[str, Vector]
    numbers: Float[Array, "numbers lanes leaves"] | None
    draws: Float[Array, "lanes leaves"] | None

    @classmethod
    def of(cls, plan: BlockPlan, paths: EnsembleProblem, runs: Runs) -> "Founders":
        structure, own, scope = paths.net.structure, runs.kinetics.constants, paths.net.scope()
        deviations = {
            name: _deviation(source_of(draw, scope), own[name])
            for name, draw in structure.varied.items()
            if name not in structure.index
        }
        if not plan.scored:
            return cls(deviations, None, None)
        (leaves, rebuilt), chunk = ravel_pytree(paths.net), runs.chunk

        def drawn(leaves: Array) -> tuple[Array, Array]:
            runs = prepare(plan, paths._replace(net=rebuilt(leaves)), chunk.first, chunk.size)
            numbers = runs.chunk.model.per_lane(lambda one, _: flat(one), runs.log_density)
            return numbers, runs.log_density

        numbers, draws = jax.jacfwd(drawn)(leaves)
        missing = undifferentiable(chunk.model, plan.lanes)[:, None, None]
        return cls(deviations, jnp.where(missing & (numbers != 0), jnp.nan, numbers), draws)

    def by_network(
        self, scores: Float[Array, "numbers lanes"], founder: Int[Array, " lanes"]
    ) -> Float[Array, "leaves lanes"]:
        """The whole score of each path, from that by the numbers of its founder's model."""
        assert self.numbers is not None
        assert self.draws is not None
        numbers = self.numbers[:, founder]
        terms = jnp.where(numbers == 0, 0.0, scores[..., None] * numbers)
        return (terms.sum(axis=0) + self.draws[founder]).T


def _deviation(source: Source, values: Vector) -> Vector:
    if isinstance(source, Gamma | LogNormal):
        offsets, variance = jnp.log(values / source.mean), jnp.log1p(source.cv**2)
    else:
        offsets, variance = values - source.mean, source.variance
    return jnp.where(variance > 0, offsets / jnp.sqrt(variance), 0.0)
