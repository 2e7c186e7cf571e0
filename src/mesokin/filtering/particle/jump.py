"""The particle filter that moves by exact simulation."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.dynamics import NetworkDynamics
from mesokin.filtering.particle.cloud import Cloud, ParticleFilter
from mesokin.filtering.particle.twist import Guide
from mesokin.filtering.rows import Row
from mesokin.filtering.stepping import Stepper
from mesokin.filtering.system import System
from mesokin.network.expression import call, substitute
from mesokin.network.functions import Function
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.numerics.derivatives import spoil
from mesokin.numerics.gaussian import Gaussian
from mesokin.simulation.simulate import simulate

_ELAPSED = "_elapsed_time"


@dataclasses.dataclass(frozen=True)
class JumpFilter(ParticleFilter):
    """A bootstrap particle filter on the jump process itself, for low counts.

    It approximates nothing but the expectation. Takes `particles`, `alpha` and `resample_below` as
    `RBPF` does.
    """

    title: ClassVar[str] = "Particle filter by exact simulation"
    exact: ClassVar[bool] = True

    def begin(self, system: System, stepper: Stepper, key: PRNGKeyArray, earlier: Any) -> Cloud:
        kinetics = _dynamics(system).kinetics
        values, log_density = jax.vmap(lambda key: system.problem.start.draw(kinetics, key))(
            jax.random.split(key, self.particles)
        )
        levels = values * kinetics.relative_volumes
        particles = Gaussian(lax.stop_gradient(levels), jnp.zeros((system.size,) * 2))
        return Cloud(particles, log_density + _unknown_derivative(values).sum(axis=1))

    def move(
        self,
        system: System,
        stepper: Stepper,
        cloud: Cloud,
        row: Row,
        guide: Guide | None,
        key: PRNGKeyArray,
    ) -> tuple[Cloud, ArrayLike]:
        dynamics, (mean, covariance) = _dynamics(system), cloud.particles
        species, scale = system.problem.states, dynamics.kinetics.relative_volumes
        values = lax.stop_gradient(mean[:, : system.size] / scale)
        runs = simulate(
            _resumed(dynamics, row.start),
            (row.end - row.start)[None],
            key=key,
            n=self.particles,
            vary=dict(zip(species, values.T, strict=True)),
            keep=species,
        )
        # A path has no derivative of its own: that of its probability goes into its weight.
        levels = lax.stop_gradient(runs._values.array[:, 0]) * scale
        score = 0.0 if runs._log_weight is None else runs._log_weight[:, 0]
        moved = Gaussian(mean.at[:, : system.size].set(levels), covariance)
        return Cloud(moved, cloud.log_weights + score + jnp.where(runs.ok, 0.0, jnp.nan)), 0.0


def _dynamics(system: System) -> NetworkDynamics:
    assert isinstance(system.dynamics, NetworkDynamics)
    return system.dynamics


@jax.custom_jvp
def _unknown_derivative(x: Array) -> Array:
    """Zeros whose derivative is NaN wherever `x` has one, as rounding to molecules loses it."""
    return jnp.zeros_like(x)


_unknown_derivative.defjvps(lambda tangent, *_: spoil(tangent))


def _resumed(dynamics: NetworkDynamics, elapsed: Array) -> Network:
    """The network whose t = 0 is `elapsed`, with the derived values that it had at the start."""
    kinetics, structure = dynamics.kinetics, dynamics.net.structure
    if any(isinstance(rate, Function) and "t" in rate.reads for rate in structure.rates):
        raise ModelError("JumpFilter cannot resume a rate function of t: read t through a formula")
    clock = {"t": call("+", "t", _ELAPSED)}
    inputs = {k: Input(u.ts - elapsed, u.values, u.kind) for k, u in kinetics.inputs.items()}  # pyright: ignore[reportArgumentType]
    return Network(
        [
            r if callable(r.rate) else r.with_rate(substitute(r.rate, clock))
            for r in dynamics.net.reactions
        ],
        {**kinetics.constants, **inputs, _ELAPSED: elapsed},
        volume=kinetics.volume,
        species=structure.species,
        formulas={name: substitute(expr, clock) for name, expr in structure.running.items()},
        units=structure.units,
    )
