"""Snapshots of large numbers: each cell is a draw from the LNA's Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, listing
from mesokin.inference.likelihoods.rows import RowTerm, signals, species_read
from mesokin.inference.likelihoods.term import Outcome, Setting
from mesokin.network.named import Named
from mesokin.network.state import UNCHANGED, State
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Affine, Gaussian
from mesokin.numerics.linalg import product, psd_factor
from mesokin.observation.data import Data
from mesokin.observation.measurement import log_term
from mesokin.process.population import Population


class LinearNoiseTerm(RowTerm):
    """Observables are linearised about the mean, and counting noise is taken as normal."""

    @property
    def approximate(self) -> bool:
        return True

    def _states(self, setting: Setting) -> tuple[tuple[str, ...], Gaussian, Int[Array, ""]]:
        """The species that have a variance, their distribution in each row, and the status."""
        noise, places = self.solve(setting), self.rows.places
        size = len(noise.species)
        if fast := [k for k in species_read(setting.model, setting.observation) if k in noise.fast]:
            raise ModelError(
                f"the {self.title} gives no noise for the fast species {listing(fast)}, which an "
                "observable can read: choose other fast species, or use LNA()"
            )
        mean = noise.mean.select(noise.species).array.reshape(-1, size)
        covariance = noise.covariance.reshape(-1, size, size)
        states = Gaussian(mean[places], covariance[places])
        if self.baseline and not self.settled:
            # The solution at t = 0 already shows any event at that time.
            early, first = self.rows.times[:, None] < 0, _first_state(setting, noise.species)
            states = Gaussian(
                jnp.where(early, first.mean, states.mean),
                jnp.where(early[..., None], first.covariance, states.covariance),
            )
        return noise.species, states, noise.status

    def _signals(self, setting: Setting, state: Named, t: Array, covariates: Array) -> tuple:
        scope = setting.model.kinetics().scope(State(t, state, UNCHANGED))
        return signals(setting.observation, self.rows.wiring, covariates, scope)

    def _laws(self, setting: Setting) -> tuple[Gaussian, Array, Int[Array, ""]]:
        """The distribution of each row on its normal scale, its signals, and the status."""
        species, states, status = self._states(setting)

        def row(state: Gaussian, *at: Array) -> tuple[Gaussian, Array]:
            def expected(x: Array) -> tuple[Array, tuple[Array, ...]]:
                signal, spread = self._signals(setting, Named(species, x), *at)
                spread = jnp.where(spread < 0, jnp.nan, spread)
                mean, variance = setting.observation.measurement.moments(signal, spread)
                return mean, (mean, variance, signal)

            slope, (mean, variance, signal) = jax.jacfwd(expected, has_aux=True)(state.mean)
            covariance = product(product(slope, state.covariance), slope.T) + jnp.diag(variance)
            return Gaussian(mean, covariance), signal

        return *jax.vmap(row)(states, self.rows.times, self.rows.covariates), status

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        laws, signal, status = self._laws(setting)
        measurement, present = setting.observation.measurement, ~jnp.isnan(self.rows.measured)
        y = jnp.where(present, self.rows.measured, 1.0)
        normal = jax.vmap(_log_density)(laws, measurement.scaled(y), present)
        logged = present & measurement.has("lognormal")
        stretch = jnp.where(logged, log_term("lognormal", jnp.where(logged, y, 1.0), signal, y), 0)
        terms = normal[:, None] + stretch.sum(axis=1, keepdims=True)
        return Outcome(terms.sum(), status, (terms,))

    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        mean, covariance = self._laws(setting)[0]
        return self.rows.residuals(setting.observation, mean, jax.vmap(jnp.diag)(covariance))

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        (mean, covariance), measurement = self._laws(setting)[0], setting.observation.measurement
        normals = jax.random.normal(key, mean.shape)
        y = mean + jax.vmap(lambda c, z: product(psd_factor(c), z))(covariance, normals)
        y = jnp.where(measurement.has("lognormal"), jnp.exp(y), y)
        counts = measurement.has("poisson", "binomial")
        return self.rows.filled(jnp.where(counts, jnp.maximum(jnp.round(y), 0.0), y))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        def row(law: Gaussian, wanted: Array) -> Array:
            covariance = law.covariance * jnp.outer(wanted, wanted)
            whiten = gaussian.whitener(psd_factor(lax.stop_gradient(covariance)))
            return jnp.append(whiten @ law.mean, whiten @ covariance @ whiten.T / 2**0.5)

        return jax.vmap(row)(self._laws(setting)[0], self.rows.wanted).ravel()


def _first_state(setting: Setting, species: tuple[str, ...]) -> Gaussian:
    kinetics = setting.model.kinetics()
    levels, covariance = Population.of(setting.start).moments(kinetics)
    places, scale = (
        np.array([kinetics.structure.index[k] for k in species]),
        kinetics.relative_volumes,
    )
    covariance = covariance / jnp.outer(scale, scale)
    return Gaussian((levels / scale)[places], covariance[np.ix_(places, places)])


def _log_density(law: Gaussian, y: Array, present: Array) -> Float[Array, ""]:
    nothing = Gaussian(jnp.zeros(0), jnp.zeros((0, 0)))
    reading = Affine(law.mean, jnp.zeros((len(y), 0)), law.covariance)
    return gaussian.observe(nothing, reading, y, present)[1]
