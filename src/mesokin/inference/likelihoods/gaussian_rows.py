"""The term of snapshots in which each cell is a draw from the LNA's Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, listing
from mesokin.inference.likelihoods.residuals import Residuals, standardised
from mesokin.inference.likelihoods.rows import RowTerm, Table, names_read
from mesokin.inference.likelihoods.term import Outcome, Setting
from mesokin.network.division import AGE
from mesokin.network.draws import is_draw
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.noise.result import Noise
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Affine, Gaussian
from mesokin.numerics.linalg import psd_factor
from mesokin.numerics.product import product
from mesokin.observation.data import Data
from mesokin.observation.measurement import log_term
from mesokin.observation.observables import Observation
from mesokin.process.cycles import recurring_events
from mesokin.process.population import Population


class LinearNoiseTerm(RowTerm):
    """Observables are linearised about the mean, and counting noise is taken as normal."""

    @property
    def approximate(self) -> bool:
        return True

    def laws(self, setting: Setting) -> tuple[Gaussian, Table, Int[Array, ""]]:
        """The distribution of each row on its normal scale, its signals, and the status."""
        net, observation, start = setting
        noise, kinetics, rows = self.solve(setting), net.kinetics(), self.rows
        if fast := sorted(names_read(net, observation).intersection(noise.fast)):
            raise ModelError(
                f"the {self.title} gives no noise for the fast species {listing(fast)}, which an "
                "observable can read: choose other fast species, or use LNA()"
            )
        if (division := net.structure.division) and (self.settled or is_draw(division.after)):
            _require_ageless(net, observation)

        def initial() -> Gaussian:
            if isinstance(start, Noise) and start.stages and start.species == noise.species:
                return Gaussian(start.mean.select(start.species).array, start.covariance)
            levels, covariance = Population.of(start).moments(kinetics)
            slow = np.array([net.structure.index[name] for name in noise.species])
            scale = kinetics.relative_volumes[slow]
            covariance = covariance[np.ix_(slow, slow)] / jnp.outer(scale, scale)
            return Gaussian(levels[slow] / scale, covariance)

        def row(law: Gaussian, t: Array, regime: Regime, covariates: Array) -> tuple:
            def expected(x: Array) -> tuple[Array, tuple[Array, ...]]:
                scope = kinetics.scope(State(t, Named(noise.species, x), regime))
                signal, spread = rows.signals(observation, scope, covariates)
                spread = jnp.where(spread < 0, jnp.nan, spread)
                mean, variance = observation.measurement.moments(signal, spread)
                return mean, (mean, variance, signal)

            slope, (mean, variance, signal) = jax.jacfwd(expected, has_aux=True)(law.mean)
            covariance = product(product(slope, law.covariance), slope.T) + jnp.diag(variance)
            return Gaussian(mean, covariance), signal

        solved = Gaussian(noise.mean.select(noise.species).array, noise.covariance)
        laws, regimes = self.by_row(solved, initial), self.regimes(kinetics, noise.regime)
        return *jax.vmap(row)(laws, rows.times, regimes, rows.covariates), noise.status

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        laws, signal, status = self.laws(setting)
        return self.outcome(setting, self.log_densities(setting, laws, signal), laws, status)

    def outcome(
        self, setting: Setting, logs: Float[Array, " rows"], laws: Gaussian, status: Array
    ) -> Outcome:
        roots = jax.vmap(_root)(laws, ~jnp.isnan(self.rows.measured))

        def residuals() -> Residuals:
            moments = laws.mean, jax.vmap(jnp.diag)(laws.covariance)
            measurement = setting.observation.measurement
            return standardised(self.data, measurement, self.rows.measured, *moments)

        return Outcome(logs.sum(), status, (logs[:, None],), (roots,), residuals)

    def log_densities(self, setting: Setting, laws: Gaussian, signal: Table) -> Array:
        """Of each row."""
        measurement, present = setting.observation.measurement, ~jnp.isnan(self.rows.measured)
        y = jnp.where(present, self.rows.measured, 1.0)
        normal = jax.vmap(_log_density)(laws, measurement.scaled(y), present)
        logged = present & measurement.has("lognormal")
        stretch = jnp.where(logged, log_term("lognormal", jnp.where(logged, y, 1.0), signal, y), 0)
        return normal + stretch.sum(axis=1)

    def moments(self, setting: Setting) -> tuple[Table, Table]:
        mean, covariance = self.laws(setting)[0]
        return mean, jax.vmap(jnp.diag)(covariance)

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        return self.drawn(setting, self.laws(setting)[0], key)

    def drawn(self, setting: Setting, laws: Gaussian, key: PRNGKeyArray) -> Data:
        (mean, covariance), measurement = laws, setting.observation.measurement
        normals = jax.random.normal(key, mean.shape)
        y = mean + jax.vmap(lambda c, z: product(psd_factor(c), z))(covariance, normals)
        y = jnp.where(measurement.has("lognormal"), jnp.exp(y), y)
        counts = measurement.has("poisson", "binomial")
        return self.rows.filled(jnp.where(counts, jnp.maximum(jnp.round(y), 0.0), y))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        return jax.vmap(_root)(self.laws(setting)[0], self.rows.wanted).ravel()


def _require_ageless(net: Network, observation: Observation) -> None:
    cycling = (name for x in recurring_events(net.structure) for name, _ in x.assignments)
    if not names_read(net, observation).isdisjoint({AGE, *cycling}.difference(net.species)):
        raise ModelError(
            "an observable can read the age or a parameter that changes with it, and a snapshot "
            "of dividing cells has all ages: write it as a formula, and fit its Statistics"
        )


def _root(law: Gaussian, measured: Array) -> Float[Array, " entries"]:
    covariance = law.covariance * jnp.outer(measured, measured)
    whiten = gaussian.whitener(psd_factor(lax.stop_gradient(covariance)))
    return jnp.append(whiten @ law.mean, whiten @ covariance @ whiten.T / 2**0.5)


def _log_density(law: Gaussian, y: Array, present: Array) -> Float[Array, ""]:
    nothing = Gaussian(jnp.zeros(0), jnp.zeros((0, 0)))
    reading = Affine(law.mean, jnp.zeros((len(y), 0)), law.covariance)
    return gaussian.observe(nothing, reading, y, present)[1]
