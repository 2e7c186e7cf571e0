"""What all particle filters do at a row: weigh, resample, and carry the MOP-α gradient."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.filter import Filter, Keep, Record, standardised, with_copy
from mesokin.filtering.individuals import DataRow
from mesokin.filtering.loops import scan_needed
from mesokin.filtering.particle.genealogy import History, genealogy_smoother
from mesokin.filtering.particle.lookahead import Lookahead, Steering
from mesokin.filtering.system import System
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Gaussian
from mesokin.process.arguments import as_count

# Below this effective sample size, or a quarter of a very small cloud, a cloud has collapsed.
_FEWEST_PARTICLES = 5.0


class Cloud(NamedTuple):
    """Weighted Gaussians. Where all have the same covariance, it is held once.

    Attributes:
        log_weights: Their derivatives are those of the probability of each particle's ancestry.
        cells: The amounts and the regime of each, where a simulator is to resume from them.
        status: Of that simulator.
        steering: Where there is a guide. The weights do not yet correct for it.
    """

    particles: Gaussian
    log_weights: Float[Array, " particles"]
    cells: Any = None
    status: Int[ArrayLike, ""] = 0
    steering: Steering | None = None


def shares_covariance(particles: Gaussian) -> bool:
    return particles.covariance.ndim == 2


def axes_of(particles: Gaussian) -> Any:
    """The axis along which `vmap` finds the particles."""
    return Gaussian(0, None if shares_covariance(particles) else 0)  # pyright: ignore[reportArgumentType]


def reference_of(particles: Gaussian) -> Array | None:
    """Where a shared covariance takes its slopes. They are the same at every particle."""
    return particles.mean[0] if shares_covariance(particles) else None


def systematic(
    key: PRNGKeyArray, weights: Float[Array, " n"], count: int | None = None
) -> Int[Array, " count"]:
    """The ancestors of systematic resampling, by counting, which needs no search."""
    count, cumulative = count or len(weights), jnp.cumsum(weights)
    ends = jnp.ceil(cumulative / cumulative[-1] * count - jax.random.uniform(key)).astype(int)
    return jnp.cumsum(jnp.zeros(count, int).at[ends].add(1, mode="drop"))


@dataclasses.dataclass(frozen=True)
class ParticleFilter(Filter):
    """A filter whose belief is a `Cloud`. Its kinds differ in how particles move."""

    particles: int = 500
    _: dataclasses.KW_ONLY
    alpha: float = 0.9
    resample_below: float = 1.0

    random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "particles", as_count(self.particles, "particles"))
        for name in ("alpha", "resample_below"):
            if not 0 <= getattr(self, name) <= 1:
                raise ModelError(f"{name} must be between 0 and 1, not {getattr(self, name)}")

    def effective_sizes(self, records: Record) -> Array:
        if records.ess is not None:
            return records.ess
        # One Kalman filter has stood in for identical particles.
        return jnp.where(records.log_likelihood == -jnp.inf, 0.0, self.particles)

    @property
    def fewest_particles(self) -> float:
        return min(_FEWEST_PARTICLES, self.particles / 4)

    @abc.abstractmethod
    def move(
        self,
        system: System,
        cloud: Cloud,
        row: DataRow,
        guide: Lookahead | None,
        key: PRNGKeyArray,
    ) -> Cloud:
        """The cloud at the end of the row."""

    @property
    def plain_share(self) -> float:
        """Of the particles, those that no guide steers."""
        return 1.0

    @property
    def for_likelihood_alone(self) -> bool:
        """Whether the effective sample size is to judge the likelihood, and not the states."""
        return False

    def corrected(self, cloud: Cloud) -> Float[Array, " particles"]:
        """The log-weights with which the cloud is the filtered distribution."""
        if cloud.steering is None:
            return cloud.log_weights
        return cloud.log_weights + cloud.steering.correction(self.plain_share)

    def guides(self, system: System, cloud: Cloud, rows: DataRow) -> Lookahead | None:
        """What steers the particles over these rows, if anything does."""
        return None

    def rejuvenate(
        self, system: System, cloud: Cloud, ess: ArrayLike, key: PRNGKeyArray
    ) -> Gaussian:
        """The particles after a resampling from this effective sample size."""
        return cloud.particles

    def take_in(
        self, system: System, belief: Any, rows: DataRow, key: PRNGKeyArray, keep: Keep
    ) -> tuple[Cloud, Record]:
        smooth = keep == Keep.HISTORY

        def step(cloud: Cloud, item: tuple[DataRow, Lookahead | None]) -> tuple[Cloud, Record]:
            row, guide = item
            keys = jax.random.split(jax.random.fold_in(key, row.number), 3)
            if smooth:
                cloud = cloud._replace(particles=with_copy(cloud.particles))
            prior = self.move(system, cloud, row, guide, keys[0])
            weigh = jax.checkpoint(functools.partial(_weigh, keep=keep))
            posterior, log_weights, record = weigh(system, prior, self.corrected(prior), row)
            tilt = None
            if guide is not None:
                tilt = guide.twist(posterior.particles.mean)
                tilt -= logsumexp(log_weights + tilt)
                if self.for_likelihood_alone:
                    ess = jnp.where(record.ess > 0, _effective_size(log_weights + tilt), 0.0)
                    record = record._replace(ess=ess)
            informed = row.present.any()
            uneven = (self.resample_below == 1) | (
                record.ess < self.resample_below * self.particles
            )
            cloud, ancestors = self._resample(posterior, tilt, informed & uneven, keys[1])
            cloud = cloud._replace(particles=cloud.particles.part(slice(system.size)))
            if system.problem.estimated:
                pair = self.rejuvenate(system, cloud, record.ess, keys[2]), cloud.particles
                moved = jax.tree.map(lambda a, b: jnp.where(informed, a, b), *pair)
                cloud = cloud._replace(particles=moved)
            history = (
                History(posterior.particles, jnp.exp(log_weights), ancestors) if smooth else None
            )
            return cloud, record._replace(history=history)

        items = rows, self.guides(system, belief, rows)
        return scan_needed(system.steps, step, belief, items, rows.spare)

    def _resample(
        self, cloud: Cloud, tilt: Array | None, due: Array, key: PRNGKeyArray
    ) -> tuple[Cloud, Array]:
        """Guided particles pick ancestors with a `tilt` towards later data; plain ones do not."""
        count, share, chances = self.particles, self.plain_share, self.corrected(cloud)
        if tilt is not None:
            plain = [chances + np.log(share)] if share else []
            chances = jnp.concatenate([chances + tilt + np.log1p(-share), *plain])
        chosen = systematic(key, jnp.exp(lax.stop_gradient(chances)), count)
        ancestors = jnp.where(due, chosen % count, jnp.arange(count))
        # Resampling levels the weights' values but keeps their derivatives, discounted by α.
        finite = jnp.where(chances == -jnp.inf, 0.0, chances)
        carried = self.alpha * (finite - lax.stop_gradient(finite))[chosen]
        steering = (
            None if tilt is None else Steering(chosen >= count, tilt[ancestors], logsumexp(carried))
        )
        fresh, kept = (carried, steering), (cloud.log_weights, cloud.steering)
        log_weights, steering = jax.tree.map(lambda a, b: jnp.where(due, a, b), fresh, kept)
        mean, covariance = cloud.particles
        covariance = covariance if shares_covariance(cloud.particles) else covariance[ancestors]
        particles = Gaussian(mean[ancestors], covariance)
        cells = jax.tree.map(lambda x: x[ancestors], cloud.cells)
        return Cloud(particles, log_weights, cells, cloud.status, steering), ancestors

    def smooth(self, system: System, history: History, rows: DataRow) -> tuple[Array, Array]:
        return genealogy_smoother(system, history, rows)


def _effective_size(log_weights: Float[Array, " particles"]) -> Float[Array, ""]:
    """Of weights that add up to 1."""
    return 1 / jnp.sum(jnp.exp(2 * log_weights))


def _weigh(
    system: System, prior: Cloud, before: Float[Array, " particles"], row: DataRow, keep: Keep
) -> tuple[Cloud, Float[Array, " particles"], Record]:
    """The cloud after the row's data, and its corrected log-weights, given those `before`."""
    (y, present), axes = system.measured(row), axes_of(prior.particles)
    reference = reference_of(prior.particles) if system.split.linear_readings else None
    certain = not (system.split.linear or system.split.linear_readings or system.problem.estimated)

    def update(x: Gaussian) -> tuple[Gaussian, Array, Array, Array]:
        z = x.mean[: system.size]
        seen = gaussian.observe(x, system.reading(z, row, reference), y, present)
        density = seen.log_density + system.log_weight(z, row)
        forecast = seen.forecast.mean, gaussian.diagonal(seen.forecast.covariance)
        return x if certain else seen.posterior, density, *forecast

    particles, densities, *forecast = jax.vmap(update, (axes,), (axes, 0, 0, 0))(prior.particles)
    # If no particle can explain the data the likelihood is zero, and the weights stay as they were.
    impossible = jnp.all(before + densities == -jnp.inf)
    densities = jnp.where(impossible, 0.0, densities)
    total, steering = logsumexp(before + densities), prior.steering
    earlier = logsumexp(before) if steering is None else steering.log_total
    after = before + densities - total
    record = Record(
        log_likelihood=jnp.where(impossible, -jnp.inf, total - earlier),
        ess=jnp.where(impossible, 0.0, _effective_size(after)),
        status=prior.status,
    )
    if keep != Keep.LIKELIHOOD:
        read, weights = jax.vmap(system.read, (axes, None)), jax.nn.softmax(before)
        record = record._replace(
            filtered=gaussian.mixture(jnp.exp(after), *read(particles, row)),
            predicted=gaussian.mixture(weights, *read(prior.particles, row)),
            residuals=standardised(y, *gaussian.mixture(weights, *forecast), row),
        )
    posterior = prior._replace(
        particles=particles,
        log_weights=prior.log_weights + densities - total,
        steering=steering and steering._replace(log_total=jnp.zeros(())),
    )
    return posterior, after, record
