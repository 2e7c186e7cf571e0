"""The particle filter that moves by exact simulation."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mesokin.filtering.filter import FilterPlan
from mesokin.filtering.individuals import DataRow
from mesokin.filtering.particle.cloud import Cloud, ParticleFilter
from mesokin.filtering.particle.lookahead import Lookahead
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import Split
from mesokin.filtering.system import System
from mesokin.noise.sde import NetworkSde
from mesokin.numerics.gaussian import Gaussian
from mesokin.process.method import travel
from mesokin.simulation.particles import JumpProcess, Particles


@dataclasses.dataclass(frozen=True)
class JumpFilter(ParticleFilter):
    """A bootstrap particle filter on the jump process itself, for low counts.

    It approximates nothing but the expectation. Takes `particles`, `alpha` and `resample_below` as
    `RBPF` does.
    """

    title: ClassVar[str] = "Particle filter by exact simulation"
    exact: ClassVar[bool] = True

    def plan(self, problem: FilterProblem) -> FilterPlan:
        return FilterPlan(self, Split(problem.states, ()))

    def begin(self, system: System, key: PRNGKeyArray, earlier: Any) -> Cloud:
        certain = Gaussian(jnp.zeros((self.particles, system.size)), jnp.zeros((system.size,) * 2))
        process = _process(system)
        return _cloud(process, process.begin(system.problem.start, self.particles, key), certain)

    def move(
        self, system: System, cloud: Cloud, row: DataRow, guide: Lookahead | None, key: PRNGKeyArray
    ) -> Cloud:
        process, (amounts, regime) = _process(system), cloud.cells
        status = jnp.asarray(cloud.status)
        before = Particles(row.leg.start, amounts, regime, cloud.log_weights, key, status)
        return _cloud(process, travel(process, before, row.leg), cloud.particles)


def _process(system: System) -> JumpProcess:
    assert isinstance(system.sde, NetworkSde)
    return JumpProcess(system.sde.kinetics)


def _cloud(process: JumpProcess, cells: Particles, points: Gaussian) -> Cloud:
    """With the cells in the first coordinates of the `points`. A smoother's copies stay."""
    z: Array = jnp.hstack([cells.amounts / process.kinetics.volume, cells.regime.assigned.array])
    points = points._replace(mean=points.mean.at[:, : z.shape[1]].set(z))
    return Cloud(points, cells.log_weight, (cells.amounts, cells.regime), cells.status)
