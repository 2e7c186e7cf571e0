"""What all particle filters do at a row: weigh, resample, and carry the MOP-α gradient."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.filter import Filter, Record, standardised, with_copy
from mesokin.filtering.individuals import DataRow
from mesokin.filtering.particle.genealogy import History, genealogy_smoother
from mesokin.filtering.particle.lookahead import Lookahead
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
    """

    particles: Gaussian
    log_weights: Float[Array, " particles"]
    cells: Any = None
    status: Int[ArrayLike, ""] = 0


def shares_covariance(particles: Gaussian) -> bool:
    return particles.covariance.ndim == 2


def axes_of(particles: Gaussian) -> Any:
    """The axis along which `vmap` finds the particles."""
    return Gaussian(0, None if shares_covariance(particles) else 0)  # pyright: ignore[reportArgumentType]


def reference_of(particles: Gaussian) -> Array | None:
    """Where a shared covariance takes its slopes. They are the same at every particle."""
    return particles.mean[0] if shares_covariance(particles) else None


def systematic(key: PRNGKeyArray, weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """The ancestors of systematic resampling, by counting, which needs no search."""
    count, cumulative = len(weights), jnp.cumsum(weights)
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
    ) -> tuple[Cloud, ArrayLike]:
        """The cloud at the end of the row, and the log-weights that undo the guide's pull."""

    def guides(self, system: System, cloud: Cloud, rows: DataRow) -> Lookahead | None:
        """What steers the particles over these rows, if anything does."""
        return None

    def rejuvenate(
        self, system: System, cloud: Cloud, ess: ArrayLike, key: PRNGKeyArray
    ) -> Gaussian:
        """The particles after a resampling from this effective sample size."""
        return cloud.particles

    def take_in(
        self, system: System, belief: Any, rows: DataRow, key: PRNGKeyArray, smooth: bool
    ) -> tuple[Cloud, Record]:
        def step(cloud: Cloud, item: tuple[DataRow, Lookahead | None]) -> tuple[Cloud, Record]:
            row, guide = item
            keys = jax.random.split(jax.random.fold_in(key, row.number), 3)
            if smooth:
                cloud = cloud._replace(particles=with_copy(cloud.particles))
            prior, correction = self.move(system, cloud, row, guide, keys[0])
            posterior, weights, record = jax.checkpoint(_weigh)(
                system, prior, correction, row, guide
            )
            informed = row.present.any()
            uneven = (self.resample_below == 1) | (
                record.ess < self.resample_below * self.particles
            )
            cloud, ancestors = self._resample(posterior, informed & uneven, keys[1])
            cloud = cloud._replace(particles=cloud.particles.part(slice(system.size)))
            if system.problem.estimated:
                pair = self.rejuvenate(system, cloud, record.ess, keys[2]), cloud.particles
                moved = jax.tree.map(lambda a, b: jnp.where(informed, a, b), *pair)
                cloud = cloud._replace(particles=moved)
            history = History(posterior.particles, weights, ancestors) if smooth else None
            return cloud, record._replace(history=history)

        return lax.scan(step, belief, (rows, self.guides(system, belief, rows)))

    def _resample(self, cloud: Cloud, due: Array, key: PRNGKeyArray) -> tuple[Cloud, Array]:
        (mean, covariance), log_weights, cells, status = cloud
        chosen = systematic(key, jnp.exp(lax.stop_gradient(log_weights)))
        ancestors = jnp.where(due, chosen, jnp.arange(self.particles))
        # Resampling levels the weights' values but keeps their derivatives, discounted by α.
        finite = jnp.where(log_weights == -jnp.inf, 0.0, log_weights)
        carried = self.alpha * (finite - lax.stop_gradient(finite))[ancestors]
        covariance = covariance if shares_covariance(cloud.particles) else covariance[ancestors]
        particles = Gaussian(mean[ancestors], covariance)
        cells = jax.tree.map(lambda x: x[ancestors], cells)
        return Cloud(particles, jnp.where(due, carried, log_weights), cells, status), ancestors

    def smooth(self, system: System, history: History, rows: DataRow) -> tuple[Array, Array]:
        return genealogy_smoother(system, history, rows)


def _weigh(
    system: System, prior: Cloud, correction: ArrayLike, row: DataRow, guide: Lookahead | None
) -> tuple[Cloud, Float[Array, " particles"], Record]:
    """The cloud after the row's data, and its weights without the guide's view of later data."""
    (y, present), axes = system.measured(row), axes_of(prior.particles)
    reference = reference_of(prior.particles) if system.split.linear_readings else None
    certain = not (system.split.linear or system.split.linear_readings or system.problem.estimated)

    def update(x: Gaussian) -> tuple[Gaussian, Array, Array, Array]:
        z = x.mean[: system.size]
        updated, density, forecast = gaussian.observe(
            x, system.reading(z, row, reference), y, present
        )
        density += system.log_weight(z, row)
        return x if certain else updated, density, forecast.mean, jnp.diag(forecast.covariance)

    particles, densities, *forecast = jax.vmap(update, (axes,), (axes, 0, 0, 0))(prior.particles)
    # If no particle can explain the data the likelihood is zero, and the weights stay as they were.
    impossible = jnp.all(prior.log_weights + densities == -jnp.inf)
    before = prior.log_weights + correction
    after = before + jnp.where(impossible, 0.0, densities)
    twisted = after if guide is None else after + guide.after(particles.mean)
    before, after, total = jax.nn.softmax(before), jax.nn.softmax(after), logsumexp(twisted)
    read = jax.vmap(system.read, (axes, None))
    record = Record(
        log_likelihood=jnp.where(impossible, -jnp.inf, total - logsumexp(prior.log_weights)),
        filtered=gaussian.mixture(after, *read(particles, row)),
        predicted=gaussian.mixture(before, *read(prior.particles, row)),
        residuals=standardised(y, *gaussian.mixture(before, *forecast), row),
        status=prior.status,
        ess=jnp.where(impossible, 0.0, 1 / jnp.sum(jnp.exp(2 * (twisted - total)))),
    )
    return prior._replace(particles=particles, log_weights=twisted - total), after, record
