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
from mesokin.simulation.exact.ssa import Exact
from mesokin.simulation.particles import JumpProcess, Particles


@dataclasses.dataclass(frozen=True)
class JumpFilter(ParticleFilter):
    """A bootstrap particle filter on the jump process itself, for low counts.

    It approximates nothing but the expectation. Takes `particles`, `alpha` and `resample_below` as
    `RBPF` does, and `queue` as `Exact` does. Dividing cells are followed as lineages.
    """

    # Resampling copies every queue, so they start shorter than those of an ensemble.
    queue: int = dataclasses.field(default=1023, kw_only=True)

    title: ClassVar[str] = "Particle filter by exact simulation"
    exact: ClassVar[bool] = True

    def plan(self, problem: FilterProblem) -> FilterPlan:
        return FilterPlan(self, Split(problem.states, ()))

    def begin(self, system: System, key: PRNGKeyArray, earlier: Any) -> Cloud:
        certain = Gaussian(jnp.zeros((self.particles, system.size)), jnp.zeros((system.size,) * 2))
        cells = self._process(system).begin(system.problem.start, self.particles, key)
        return _cloud(system, cells, certain)

    def move(
        self, system: System, cloud: Cloud, row: DataRow, guide: Lookahead | None, key: PRNGKeyArray
    ) -> Cloud:
        (amounts, regime, *history), status = cloud.cells, jnp.asarray(cloud.status)
        before = Particles(row.leg.start, amounts, regime, cloud.log_weights, key, status, *history)
        return _cloud(system, travel(self._process(system), before, row.leg), cloud.particles)

    def _process(self, system: System) -> JumpProcess:
        assert isinstance(system.sde, NetworkSde)
        return JumpProcess(system.sde.net, Exact(queue=self.queue))


def _cloud(system: System, cells: Particles, points: Gaussian) -> Cloud:
    """With the cells in the first coordinates of the `points`. A smoother's copies stay."""
    assert isinstance(system.sde, NetworkSde)
    assigned, own = cells.regime.assigned, cells.own or {}
    carried = [own[name][:, None] for name in system.carried[len(assigned) :]]
    z: Array = jnp.hstack([cells.amounts / system.sde.kinetics.volume, assigned.array, *carried])
    points = points._replace(mean=points.mean.at[:, : z.shape[1]].set(z))
    resumed = (cells.amounts, cells.regime, cells.own, cells.queues)
    return Cloud(points, cells.log_weight, resumed, cells.status)
