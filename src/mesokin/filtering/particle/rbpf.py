"""The Rao-Blackwellised particle filter (Schön, Gustafsson and Nordlund 2005).

A particle is a Gaussian over the whole state. A sub-step first draws its sampled coordinates, and
then predicts all together. The last prediction of a row is left undrawn where the data are linear
in the state, so that the draw follows the data and the resampling: the adapted order.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.dynamics import NetworkDynamics
from mesokin.filtering.particle.cloud import Cloud, ParticleFilter, axes_of, reference_of
from mesokin.filtering.particle.twist import Guide, build_guide
from mesokin.filtering.priors import draw_prior
from mesokin.filtering.rows import Row
from mesokin.filtering.stepping import Stepper
from mesokin.filtering.system import System
from mesokin.network.expression import names_in
from mesokin.network.named import as_names
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Gaussian
from mesokin.numerics.linalg import psd_factor
from mesokin.process.population import is_distribution
from mesokin.process.state_space import StateSpace


@dataclasses.dataclass(frozen=True, kw_only=True)
class RBPF(ParticleFilter):
    """A particle filter that samples only what the model is not linear in.

    Args:
        particles: Their number.
        sampled: The species to sample, and any estimated parameters to sample though they are
            linear; `"all"` for an ordinary particle filter. By default, as few as possible.
        alpha: The MOP-α discount of the gradient. At 1 it is consistent and noisiest, and at 0 it
            is the naive one, whose bias no number of particles removes.
        resample_below: Resample when the effective sample size is below this fraction.
        adapted: Whether to draw after seeing the data, where they are linear in the state.
        guided: Whether to steer the draws towards later data, for a likelihood and gradient that
            need far fewer particles. Filtered states then need more.
        discount: The δ of the Liu-West moves of sampled parameters.
    """

    sampled: Iterable[str] | str | None = None
    adapted: bool = True
    guided: bool = False
    discount: float = 0.5

    title: ClassVar[str] = "Rao-Blackwellised particle filter"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 / 3 <= self.discount <= 1:
            raise ModelError(f"discount must be between 1/3 and 1, not {self.discount}")
        if self.sampled is not None and self.sampled != "all":
            object.__setattr__(self, "sampled", as_names(self.sampled))

    def begin(self, system: System, stepper: Stepper, key: PRNGKeyArray, earlier: Any) -> Cloud:
        def one(key: PRNGKeyArray, earlier: Gaussian | None) -> tuple[Gaussian, Array]:
            first, second = jax.random.split(key)
            if earlier is None:
                return _start(system, _draw_parameters(system, first), second)
            return _start(system, earlier.part(slice(system.states, None)), second)

        axes = Gaussian(0, None if _covariance_is_shared(system, stepper) else 0)  # pyright: ignore[reportArgumentType]
        particles, log_weights = jax.vmap(one, out_axes=(axes, 0))(
            jax.random.split(key, self.particles), earlier and earlier.particles
        )
        if earlier:
            return Cloud(particles, log_weights + earlier.log_weights)
        key = jax.random.fold_in(key, self.particles)
        particles = self.rejuvenate(system, Cloud(particles, log_weights), self.particles, key)
        return Cloud(particles, log_weights)

    def guides(self, system: System, stepper: Stepper, cloud: Cloud, rows: Row) -> Guide | None:
        if not self.guided:
            return None
        if not (self.adapted and system.split.linear_readings) or system.problem.estimated:
            raise ModelError(
                "guided=True needs observables that are linear in the species, normal noise and "
                "the adapted order, and takes no estimate="
            )
        (means, own), weights = lax.stop_gradient(
            (cloud.particles, jax.nn.softmax(cloud.log_weights))
        )
        own = own if own.ndim == 2 else jnp.tensordot(weights, own, 1)
        deviations = means - weights @ means
        whole = Gaussian(weights @ means, own + (deviations.T * weights) @ deviations)
        return build_guide(system, stepper, _sampled_states(system), whole, own, rows)

    def move(
        self,
        system: System,
        stepper: Stepper,
        cloud: Cloud,
        row: Row,
        guide: Guide | None,
        key: PRNGKeyArray,
    ) -> tuple[Cloud, ArrayLike]:
        sampled = _sampled_states(system)
        linear = np.setdiff1d(np.arange(system.size), sampled)
        axes = axes_of(cloud.particles)
        draw = jax.vmap(lambda x, normals: gaussian.draw(x, sampled, normals), (axes, 0), axes)

        def normals(i: ArrayLike) -> Array:
            return jax.random.normal(jax.random.fold_in(key, i), (self.particles, len(sampled)))

        def substep(carry: tuple[Gaussian, Array], i: Array, t: Array, h: Array) -> tuple:
            (particles, correction), draws = carry, normals(i)
            if guide is not None:
                proposal = jax.tree.map(lambda x: x[i], guide.proposals)
                choice = jax.random.fold_in(key, stepper.count + 1 + i)
                draws, ratio = proposal(particles.mean, draws, choice)
                correction += ratio
            particles = draw(particles, draws)
            reference = reference_of(particles.part(slice(system.size)))

            def predict(x: Gaussian) -> Gaussian:
                step = stepper.transition(system, x.mean[: system.size], t, h, linear, reference)
                return gaussian.propagate(x, step, linear)

            return jax.vmap(predict, (axes,), axes)(particles), correction

        untwist = (
            jnp.zeros(self.particles) if guide is None else -guide.before(cloud.particles.mean)
        )
        start = cloud.particles, untwist
        end = stepper.cross(row, substep, start)
        # Data at the start meet the starting distribution itself, before any of it is drawn.
        moved, correction = jax.tree.map(lambda a, b: jnp.where(row.moved, a, b), end, start)
        if not (self.adapted and system.split.linear_readings):
            moved = draw(moved, normals(stepper.count))
        return cloud._replace(particles=moved), correction

    def rejuvenate(
        self, system: System, cloud: Cloud, ess: ArrayLike, key: PRNGKeyArray
    ) -> Gaussian:
        """The move of Liu and West (2001), which keeps the cloud's mean and covariance.

        The state follows the parameters by its regression on them. Their kernel stays undrawn until
        the next data have moved it, or one telling measurement would leave a single value alive.
        """
        places = _sampled_parameters(system)
        if not len(places):
            return cloud.particles
        first, second = jax.random.split(key)
        means, own = _drawn(cloud.particles, places, first)
        weights, kept = jax.nn.softmax(cloud.log_weights), (3 - 1 / self.discount) / 2
        deviations = means - weights @ means
        covariance = (deviations.T * weights) @ deviations[:, places]
        whiten = gaussian.whitener(psd_factor(covariance[places]))
        loading = covariance @ whiten.T
        explained = deviations[:, places] @ whiten.T @ loading.T
        # A weighted sample lacks 1 / ESS of the variance, and as much again is its mean's error.
        kernel = 1 - kept**2 + 2 / jnp.maximum(ess, 1.0)
        moved = Gaussian(means - (1 - kept) * explained, own + kernel * loading @ loading.T)
        return _drawn(moved, np.intersect1d(places, _noise_parameters(system)), second)


def _drawn(particles: Gaussian, places: np.ndarray, key: PRNGKeyArray) -> Gaussian:
    if not len(places):
        return particles
    normals = jax.random.normal(key, (len(particles.mean), len(places)))
    return jax.vmap(lambda x, z: gaussian.draw(x, places, z))(particles, normals)


def _noise_parameters(system: System) -> np.ndarray:
    """Those that a Kalman update may not learn from, as they set some noise or a count's mean."""
    model, observation = system.problem.model, system.problem.observation
    read = {k for c in observation.channels for k in (c.reads if c.counts else names_in(c.spread))}
    if isinstance(model, StateSpace) and model.noise is not None:
        read.update(model.parameters)
    if any(channel.counts and callable(channel.signal) for channel in observation.channels):
        read.update(system.problem.estimated)
    return system.places(tuple(read))


def _sampled_parameters(system: System) -> np.ndarray:
    return np.setdiff1d(system.places(system.split.sampled), _sampled_states(system))


def _sampled_states(system: System) -> np.ndarray:
    places = system.places(system.split.sampled)
    return places[places < system.states]


def _covariance_is_shared(system: System, stepper: Stepper) -> bool:
    """Whether one Riccati recursion serves all particles."""
    problem, split = system.problem, system.split
    model = problem.model
    noise = model.constant_noise if isinstance(model, StateSpace) else problem.process_noise
    constant = stepper.dt is not None and noise is not None and not problem.estimated
    return constant and split.separable and (split.linear_readings or not split.linear)


def _draw_parameters(system: System, key: PRNGKeyArray) -> Gaussian:
    """One particle's estimated parameters: a value of each sampled one, the prior of the rest."""
    (mean, covariance), problem = system.prior(), system.problem
    for i, (name, prior) in enumerate(zip(problem.estimated, problem.priors, strict=True)):
        if name in system.split.sampled:
            drawn = draw_prior(prior, jax.random.fold_in(key, i))
            mean = mean.at[i].set(system.bounds[i].coordinate(drawn))
            covariance = covariance.at[i, i].set(0.0)
    return Gaussian(mean, covariance)


def _start(system: System, theta: Gaussian, key: PRNGKeyArray) -> tuple[Gaussian, Array]:
    """One particle at t = 0, and its log-weight. What is sampled need not start Gaussian."""
    x, cells = system.initial(theta), system.problem.start
    start = cells.start
    independent = isinstance(start, Mapping) or is_distribution(start)
    if not (independent and any(map(is_distribution, _sources(start)))) or hasattr(
        start, "covariance_matrix"
    ):
        return x, jnp.zeros(())
    dynamics = system.at(theta.mean)[0]
    assert isinstance(dynamics, NetworkDynamics)
    values, log_density = cells.draw(dynamics.kinetics, key)
    sampled, levels = _sampled_states(system), values * dynamics.kinetics.relative_volumes
    covariance = x.covariance.at[sampled, sampled].set(0.0)
    return Gaussian(x.mean.at[sampled].set(levels[sampled]), covariance), log_density


def _sources(start: Any) -> list[Any]:
    return list(start.values()) if isinstance(start, Mapping) else [start]
