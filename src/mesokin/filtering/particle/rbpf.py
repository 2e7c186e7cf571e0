"""The Rao-Blackwellised particle filter (Schön, Gustafsson and Nordlund 2005).

A particle is a Gaussian over the whole state. A sub-step first draws its sampled coordinates, and
then predicts all together. The last prediction of a row is left undrawn where the data are linear
in the state, so that the draw follows the data and the resampling: the adapted order.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.filtering.filter import FilterPlan
from mesokin.filtering.individuals import DataRow
from mesokin.filtering.kalman import EKF
from mesokin.filtering.particle.cloud import Cloud, ParticleFilter, axes_of, reference_of
from mesokin.filtering.particle.lookahead import Lookahead, Steering, look_ahead
from mesokin.filtering.priors import draw_prior, is_bounded
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import Split, find_split
from mesokin.filtering.system import System
from mesokin.network.expression import names_in
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.noise.sde import NetworkSde
from mesokin.numerics import gaussian, streams
from mesokin.numerics.gaussian import Gaussian
from mesokin.numerics.linalg import psd_factor
from mesokin.numerics.normals import normal
from mesokin.numerics.sparse import entry
from mesokin.process.events import count_draws
from mesokin.process.starts import Distributed
from mesokin.process.state_space import StateSpace

# The shares of the particles that ignore the guide. With half, neither the likelihood nor the
# states can be much worse than with half as many of the particles that suit them best.
_PLAIN_BY_DEFAULT, _PLAIN_IF_GUIDED = 0.5, 0.1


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
        guided: Whether to steer the draws towards later data, for a likelihood that needs far fewer
            particles. By default half of them are, where that is possible. `True` steers nearly
            all, which suits the likelihood alone: filtered states then need more particles.
        discount: The δ of the Liu-West moves of sampled parameters.
    """

    sampled: Iterable[str] | str | None = None
    adapted: bool = True
    guided: bool | None = None
    discount: float = 0.5

    title: ClassVar[str] = "Rao-Blackwellised particle filter"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 / 3 <= self.discount <= 1:
            raise ModelError(f"discount must be between 1/3 and 1, not {self.discount}")
        if self.sampled is not None and self.sampled != "all":
            object.__setattr__(self, "sampled", as_names(self.sampled))

    def plan(self, problem: FilterProblem) -> FilterPlan:
        names = (*problem.states, *problem.estimated) if self.sampled == "all" else self.sampled
        names = names and [part for name in names for part in problem.shown.get(name, [name])]
        priors = zip(problem.estimated, problem.priors, strict=True)
        bounded = [name for name, prior in priors if is_bounded(prior)]
        split = find_split(problem.model, problem.observation, problem.estimated, names, bounded)
        if not (split.sampled or any(channel.counts for channel in problem.observation.channels)):
            # With nothing to sample, every particle would be the same Kalman filter.
            return FilterPlan(EKF(), Split((), split.linear))
        if self.adapted and split.linear_readings and not problem.estimated:
            return FilterPlan(self, split, curved=split.sampled)
        if self.guided:
            raise ModelError(
                "guided=True needs observables that are linear in the species, normal noise and "
                "the adapted order, and takes no estimate="
            )
        return FilterPlan(dataclasses.replace(self, guided=False), split, curved=split.sampled)

    @property
    def plain_share(self) -> float:
        if not self.guided:
            return _PLAIN_BY_DEFAULT if self.guided is None else 1.0
        # A cloud too small to spare a whole particle would only get noisier.
        return _PLAIN_IF_GUIDED if _PLAIN_IF_GUIDED * self.particles >= 1 else 0.0

    @property
    def for_likelihood_alone(self) -> bool:
        return bool(self.guided)

    def begin(self, system: System, key: PRNGKeyArray, earlier: Any) -> Cloud:
        def one(key: PRNGKeyArray, earlier: Gaussian | None) -> tuple[Gaussian, Array]:
            first, second = jax.random.split(key)
            if earlier is None:
                return _start(system, _draw_parameters(system, first), second)
            return _start(system, earlier.part(slice(system.states, None)), second)

        axes = Gaussian(0, None if _covariance_is_shared(system) else 0)  # pyright: ignore[reportArgumentType]
        particles, log_weights = jax.vmap(one, out_axes=(axes, 0))(
            jax.random.split(key, self.particles), earlier and earlier.particles
        )
        if earlier:
            return Cloud(particles, log_weights + earlier.log_weights)
        key = jax.random.fold_in(key, self.particles)
        if self.plain_share < 1:
            steering = Steering.at_start(log_weights, self.plain_share, key)
            return Cloud(particles, log_weights, steering=steering)
        particles = self.rejuvenate(system, Cloud(particles, log_weights), self.particles, key)
        return Cloud(particles, log_weights)

    def guides(self, system: System, cloud: Cloud, rows: DataRow) -> Lookahead | None:
        if cloud.steering is None:
            return None
        if not self.guided:
            # Any guide gives a right gradient. That of a moving one is less noisy only where nearly
            # all particles follow it, and is NaN wherever the EKF fails.
            arrays, rest = eqx.partition((system, rows), eqx.is_inexact_array)
            system, rows = eqx.combine(lax.stop_gradient(arrays), rest)
        weights = jax.nn.softmax(self.corrected(cloud))
        (means, own), weights = lax.stop_gradient((cloud.particles, weights))
        own = own if own.ndim == 2 else jnp.tensordot(weights, own, 1)
        deviations = means - weights @ means
        whole = Gaussian(weights @ means, own + (deviations.T * weights) @ deviations)
        return look_ahead(system, _sampled_states(system), whole, own, rows)

    def move(
        self,
        system: System,
        cloud: Cloud,
        row: DataRow,
        guide: Lookahead | None,
        key: PRNGKeyArray,
    ) -> Cloud:
        transition, leg, sampled = system.transition, row.leg, _sampled_states(system)
        axes, moves = axes_of(cloud.particles), leg.end > leg.start
        # A leg with no length leaves the particles undrawn, to meet its data as they are. After a
        # jump or a knot it must still be stepped over, as its length has a derivative by that time.
        cut = system.schedule is not None or bool(getattr(system.problem.model, "inputs", ()))
        inputs = None if cut else np.setdiff1d(np.arange(system.size), sampled)

        def normals(i: ArrayLike) -> Array:
            places = jnp.arange(self.particles * len(sampled)).reshape(self.particles, len(sampled))
            return normal(streams.seeds(key, places + i * places.size))

        def draw(particles: Gaussian, draws: Array, due: ArrayLike = True) -> Gaussian:
            each = jax.vmap(lambda x, z: gaussian.draw(x, sampled, z, due), (axes, 0), axes)
            return each(particles, draws)

        def predict(particles: Gaussian, local: Callable, inputs: np.ndarray | None) -> Gaussian:
            reference = reference_of(particles.part(slice(system.size)))

            def one(x: Gaussian) -> Gaussian:
                return gaussian.propagate(x, local(x.mean[: system.size], reference), inputs)

            return jax.vmap(one, (axes,), axes)(particles)

        def substep(cloud: Cloud, i: Array, t: Array, h: Array) -> Cloud:
            draws, steering = normals(i), cloud.steering
            if guide is not None and steering is not None:
                proposal = jax.tree.map(lambda x: entry(x, i), guide.proposals)
                draws, log_ratio = proposal(cloud.particles.mean, draws, steering.plain)
                steering = steering._replace(log_ratio=steering.log_ratio + log_ratio)
            particles = draw(cloud.particles, draws, moves if cut else True)
            local = functools.partial(transition.step, t, h, leg.epoch, inputs)
            return cloud._replace(particles=predict(particles, local, inputs), steering=steering)

        end = system.steps.along(leg, substep, cloud)
        cloud = jax.tree.map(lambda a, b: jnp.where(moves | cut, a, b), end, cloud)
        moved = cloud.particles
        last = normals(system.steps.count)
        if transition.has_events:
            if not system.split.linear_events:
                moved = draw(moved, last, leg.following > leg.epoch)
                last = normals(2 * system.steps.count + 1)
            moved = predict(moved, functools.partial(transition.jump, leg), None)
        if not (self.adapted and system.split.linear_readings):
            moved = draw(moved, last)
        return cloud._replace(particles=moved)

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
    return system.places(read)


def _sampled_parameters(system: System) -> np.ndarray:
    return np.setdiff1d(system.places(system.split.sampled), _sampled_states(system))


def _sampled_states(system: System) -> np.ndarray:
    places = system.places(system.split.sampled)
    return places[places < system.states]


def _covariance_is_shared(system: System) -> bool:
    """Whether one Riccati recursion serves all particles."""
    problem, split = system.problem, system.split
    model = problem.model
    noise = model.constant_noise if isinstance(model, StateSpace) else problem.process_noise
    constant = system.steps.dt is not None and noise is not None and not problem.estimated
    constant &= not (isinstance(model, Network) and count_draws(model.structure))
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
    x, start, sde = system.initial(theta), system.problem.start, system.sde
    if not isinstance(sde, NetworkSde):
        return x, jnp.zeros(())
    parts = (part for part in start.parts(sde.net.structure) if isinstance(part, Distributed))
    skewed = (part for part in parts if not hasattr(part.distribution, "covariance_matrix"))
    places = system.places({k for part in skewed for k in part.names} & {*system.split.sampled})
    if not len(places):
        return x, jnp.zeros(())
    kinetics = system.transition.at(x.mean, jnp.zeros(()), jnp.array(0))[0].kinetics
    values, log_density = start.draw(kinetics, key)
    drawn = (values * kinetics.relative_volumes)[places]
    columns, covariance = gaussian.loadings(x.covariance, places)
    mean = x.mean + columns @ gaussian.whitener(columns[places]) @ (drawn - x.mean[places])
    return Gaussian(mean.at[places].set(drawn), covariance), log_density
